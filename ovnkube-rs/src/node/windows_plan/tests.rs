use std::collections::BTreeMap;

use ovnkube_cni::{Call, Code, Request, Sandbox};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, from_value, json};

use super::Overlay;
use super::network::{self, Peers, PolicyChange};
use super::sandbox::{self, SandboxRecord};
use super::schema::{Guid, HcnEndpoint, LoadBalancer, Policy};
use super::services::{self, HcnChange, LocalNode, ServicePlan};
use crate::config::Config;
use crate::net::Mac;
use crate::objects::annotations::{HYBRID_ROUTER_MAC, HYBRID_SUBNET};
use crate::objects::{EndpointSlice, Node, Service};

const NAMESPACE: &str = "{C0FFEE00-1111-2222-3333-000000000001}";

fn overlay() -> Overlay {
    Overlay {
        id: Guid::from_u128(1),
        subnet: "10.128.2.0/23".parse().unwrap(),
        address: [172, 18, 0, 50].into(),
        host_mac: Mac([2, 0, 0, 0, 0, 7]),
        pod_mtu: 1450,
    }
}

fn node(name: &str, subnet: &str, address: &str) -> Node {
    let annotations = json!({HYBRID_SUBNET: subnet, HYBRID_ROUTER_MAC: "00-15-5D-00-00-01"});
    let addresses = ["fd00::1", address].map(|ip| json!({"type": "InternalIP", "address": ip}));
    let metadata = json!({"name": name, "annotations": annotations});
    from_value(json!({"metadata": metadata, "status": {"addresses": addresses}})).unwrap()
}

fn record(netns: &str, runtime: Value) -> Result<SandboxRecord, ovnkube_cni::Error> {
    let variable = |name: &str| {
        Some(String::from(match name {
            "CNI_COMMAND" => "ADD",
            "CNI_CONTAINERID" => "c_1",
            "CNI_IFNAME" => "eth0",
            "CNI_NETNS" => netns,
            _ => "K8S_POD_NAMESPACE=default;K8S_POD_NAME=a",
        }))
    };
    let config = json!({"cniVersion": "1.0.0", "runtimeConfig": runtime});
    let sandbox: Sandbox = match Request::new(variable, config.to_string().into()).call()? {
        Call::Add(sandbox) => sandbox,
        other => panic!("{other:?}"),
    };
    let network = json!({"ip_addresses": ["fd00::4/64", "10.128.2.4/23"], "mac_address": "0a:58:0a:80:02:04"});
    SandboxRecord::new(&sandbox, &from_value(network).unwrap())
}

#[test]
fn a_record_names_its_pod_under_the_keys_that_every_release_stores() {
    let record = record(NAMESPACE, Value::Null).unwrap();
    assert_eq!(record.pod().to_string(), "default/a");
    let stored = json!(record);
    assert_eq!(
        [&stored["podNamespace"], &stored["podName"]],
        ["default", "a"]
    );
}

fn pod_endpoint() -> HcnEndpoint {
    let record = record(NAMESPACE, Value::Null).unwrap();
    record.endpoint(&overlay(), &Config::for_test(""))
}

/// The HCN objects of a simulated host, on which every change succeeds.
#[derive(Default)]
struct Host {
    endpoints: BTreeMap<Guid, HcnEndpoint>,
    balancers: BTreeMap<Guid, LoadBalancer>,
    changes: u128,
}

impl Host {
    fn apply(&mut self, changes: Vec<HcnChange>) {
        for change in changes {
            self.changes += 1;
            let id = Guid::from_u128(self.changes);
            match change {
                HcnChange::CreateEndpoint(new) => {
                    assert!(
                        self.endpoints
                            .values()
                            .all(|it| it.address() != new.address())
                    );
                    self.endpoints.insert(id, *new);
                }
                HcnChange::CreateBalancer(new) => drop(self.balancers.insert(id, new)),
                HcnChange::DeleteEndpoint(id) => drop(self.endpoints.remove(&id).unwrap()),
                HcnChange::DeleteBalancer(id) => drop(self.balancers.remove(&id).unwrap()),
            }
        }
    }

    fn with_pod() -> Self {
        let mut host = Self::default();
        host.apply(vec![HcnChange::CreateEndpoint(Box::new(pod_endpoint()))]);
        host
    }

    fn reconcile(&mut self, service_plan: &ServicePlan) {
        self.apply(service_plan.endpoint_changes(&self.endpoints));
        self.apply(service_plan.balancer_changes(&self.endpoints, &self.balancers));
    }

    /// Every object, with addresses in place of ids, sorted.
    fn contents(&self) -> (Vec<String>, Vec<String>) {
        let balancer = |it: &LoadBalancer| {
            let backends = it.host_compute_endpoints.iter();
            let mut backends: Vec<_> = backends
                .filter_map(|id| self.endpoints[id].address())
                .collect();
            backends.sort();
            let (vips, port) = (&it.frontend_vips, it.port_mappings[0]);
            let flags = [it.flags, port.flags, port.distribution_type];
            let (outer, inner, source) = (port.external_port, port.internal_port, &it.source_vip);
            format!("{vips:?}:{outer} -> {backends:?}:{inner} from {source} {flags:?}")
                .replace('"', "")
        };
        let mut balancers: Vec<_> = self.balancers.values().map(balancer).collect();
        let mut endpoints: Vec<_> = self
            .endpoints
            .values()
            .map(|it| json!(it).to_string())
            .collect();
        balancers.sort();
        endpoints.sort();
        (balancers, endpoints)
    }
}

/// One NodePort Service, whose backends are `(address, port)`. The peer has 10.129.0.0/23.
fn service_plan(extra: Value, backends: &[(&str, u16)], peer: &str) -> ServicePlan {
    let mut spec = json!({"clusterIPs": ["fd02::1", "172.16.1.9"], "ports": [{"port": 80, "nodePort": 30080}]});
    for (key, value) in extra.as_object().into_iter().flatten() {
        spec[key] = value.clone();
    }
    let service: Service = from_value(json!({"metadata": {"name": "web"}, "spec": spec})).unwrap();
    let slice = |&(ip, port): &(&str, u16)| -> EndpointSlice {
        let node = if ip.starts_with("10.128.") {
            "win"
        } else {
            "peer"
        };
        from_value(json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "web"}},
            "ports": [{"port": port}],
            "endpoints": [{"addresses": [ip], "nodeName": node}],
        }))
        .unwrap()
    };
    let slices: Vec<_> = backends.iter().map(slice).collect();
    let here = LocalNode {
        node: &node("win", "10.128.2.0/23", "172.18.0.50"),
        peers: &Peers::new([&node("peer", "10.129.0.0/23", peer)], overlay().subnet),
        node_ports: true,
    };
    ServicePlan::new(overlay(), &here, [&service], &slices)
}

fn balancers(extra: Value, backends: &[(&str, u16)]) -> Vec<String> {
    let mut host = Host::with_pod();
    host.reconcile(&service_plan(extra, backends, "172.18.0.11"));
    host.contents().0
}

#[test]
fn only_a_difference_that_matters_replaces_a_network() {
    let subnet = overlay().subnet;
    let service_plan = network::overlay(subnet, "Ethernet", 4789);
    assert_eq!(
        Policy::setting(&service_plan.policies, "VxlanPort", "Port"),
        None
    );
    let mut shown = network::overlay(subnet, "vEthernet (Ethernet)", 4789);
    shown.r#type = "overlay".to_owned();
    shown.policies.extend([
        Policy::new("VxlanPort", json!({"Port": 4789})),
        Policy::new("DrMacAddress", json!({"Address": "00-15-5D-00-00-01"})),
    ]);
    assert!(network::is_compatible(&shown, &service_plan));
    assert_eq!(
        network::router_mac(&shown),
        Some(Mac([0, 0x15, 0x5d, 0, 0, 1]))
    );
    for other in [
        network::overlay(subnet, "Ethernet", 9898),
        network::overlay("10.128.4.0/23".parse().unwrap(), "Ethernet", 4789),
        network::base("Ethernet", 4789),
    ] {
        assert!(!network::is_compatible(&other, &service_plan));
    }
}

#[test]
fn routes_are_compared_by_meaning_and_no_node_takes_our_subnet() {
    let nodes = [
        node("win", "10.128.2.0/23", "172.18.0.50"),
        node("greedy", "10.128.0.0/16", "172.18.0.12"),
        node("peer", "10.129.0.0/23", "172.18.0.11"),
    ];
    let peers = Peers::new(&nodes, overlay().subnet);
    let route = |host| {
        let settings = json!({
            "DestinationPrefix": "10.129.0.0/23",
            "IsolationId": 4097,
            "ProviderAddress": host,
            "DistributedRouterMacAddress": "00-15-5D-00-00-01",
        });
        Policy::new("RemoteSubnetRoute", settings)
    };
    let mut actual = network::overlay(overlay().subnet, "Ethernet", 4789);
    actual
        .policies
        .extend([route("172.18.0.99"), route("172.18.0.11")]);
    let changes = [
        PolicyChange::Remove(route("172.18.0.99")),
        PolicyChange::Add(Policy::new("HostRoute", json!({}))),
    ];
    assert_eq!(peers.changes(&actual), changes);
}

#[test]
fn a_pod_has_outbound_nat_and_services_too() {
    let runtime = json!({
        "dns": {"Servers": ["172.16.1.10"], "Searches": null},
        "portMappings": [{"hostPort": 8080, "containerPort": 80, "hostIP": "172.18.0.50"}],
    });
    let record = record(NAMESPACE, runtime).unwrap();
    assert_eq!(from_value::<SandboxRecord>(json!(record)).unwrap(), record);
    // Its own subnet is never translated, even if the agent was given the wrong range.
    let config = Config::for_test("--cluster-subnets=10.0.0.0/16");
    let endpoint = record.endpoint(&overlay(), &config);
    let setting = |kind, key| Policy::setting(&endpoint.policies, kind, key).unwrap();
    let inside = json!(["10.0.0.0/16", "10.128.2.0/23", "172.16.1.0/24"]);
    assert_eq!(setting("OutBoundNAT", "Exceptions"), &inside);
    assert_eq!(setting("SDNRoute", "DestinationPrefix"), "172.16.1.0/24");
    assert_eq!(setting("PortMapping", "Protocol"), 6);
    assert_eq!(setting("PortMapping", "VIP"), "172.18.0.50");
    assert_eq!(json!(endpoint.dns), json!({"ServerList": ["172.16.1.10"]}));
    assert_eq!(sandbox::attachment_of(&endpoint), Some(record.attachment()));
}

#[test]
fn what_windows_cannot_do_is_refused() {
    let code = |netns, runtime| record(netns, runtime).unwrap_err().code;
    assert_eq!(code("none", Value::Null), Code::INVALID_ENVIRONMENT);
    for (key, value) in [
        ("protocol", "sctp"),
        ("protocol", "x"),
        ("hostIP", "fd00::1"),
    ] {
        let mapping = json!({"hostPort": 1, "containerPort": 1, key: value});
        assert_eq!(
            code(NAMESPACE, json!({"portMappings": [mapping]})),
            Code::INVALID_CONFIG
        );
    }
    let sctp = json!({"ports": [{"port": 80, "protocol": "SCTP"}]});
    let problems = service_plan(sctp, &[], "172.18.0.11").problems;
    assert_eq!(
        problems,
        ["Service web, port 80: Windows cannot balance SCTP"]
    );
}

#[test]
fn traffic_policies_and_affinity_shape_the_load_balancers() {
    let both = [("10.128.2.4", 81), ("10.129.1.5", 81)];
    let external = json!({"externalTrafficPolicy": "Local", "sessionAffinity": "ClientIP"});
    let service_plan = [
        "[172.16.1.9]:80 -> [10.128.2.4, 10.129.1.5]:81 from 10.128.2.2 [1, 0, 2]",
        "[]:30080 -> [10.128.2.4]:81 from 10.128.2.2 [1, 2, 2]",
    ];
    assert_eq!(balancers(external, &both), service_plan);
    let internal = json!({"internalTrafficPolicy": "Local"});
    let service_plan = ["[]:30080 -> [10.129.1.5]:81 from 10.128.2.2 [0, 2, 0]"];
    assert_eq!(balancers(internal, &both[1..]), service_plan);
}

#[test]
fn the_commonest_target_port_wins_and_a_host_is_reached_from_the_nodes_address() {
    let backends = [("10.128.2.4", 81), ("10.129.2.5", 81), ("10.129.1.5", 82)];
    let service_plan = "[172.16.1.9]:80 -> [10.128.2.4, 10.129.2.5]:81 from 172.18.0.50 [1, 0, 0]";
    assert_eq!(balancers(Value::Null, &backends)[0], service_plan);
}

#[test]
fn other_programs_objects_are_left_alone() {
    let foreign = HcnEndpoint {
        host_compute_network: Some(Guid::from_u128(2)),
        flags: HcnEndpoint::REMOTE,
        ..pod_endpoint()
    };
    let theirs = LoadBalancer {
        host_compute_endpoints: [Guid::from_u128(1)].into(),
        ..LoadBalancer::default()
    };
    let mut host = Host::default();
    host.apply(vec![
        HcnChange::CreateEndpoint(Box::new(foreign)),
        HcnChange::CreateBalancer(theirs),
    ]);
    host.reconcile(&service_plan(
        Value::Null,
        &[("10.129.1.5", 81)],
        "172.18.0.11",
    ));
    assert!(services::are_programmed_by_us(&host.endpoints));
    host.reconcile(&ServicePlan::empty(overlay()));
    assert!(!services::are_programmed_by_us(&host.endpoints));
    assert_eq!((host.endpoints.len(), host.balancers.len()), (1, 1));
}

fn any_service() -> impl Strategy<Value = (bool, Vec<(&'static str, u16)>, &'static str)> {
    let addresses = [
        "10.128.2.4",
        "10.128.2.5",
        "10.129.0.4",
        "10.129.1.5",
        "192.0.2.1",
    ];
    let backends =
        prop::collection::vec((prop::sample::select(addresses.to_vec()), 81..83_u16), 0..5);
    let peer = prop::sample::select(vec!["172.18.0.11", "172.18.0.12"]);
    (any::<bool>(), backends, peer)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(7), ..Default::default() })]

    #[test]
    fn one_pass_from_any_past_gives_what_a_fresh_host_gets(past in prop::collection::vec(any_service(), 1..4)) {
        let mut host = Host::with_pod();
        for (is_local, backends, peer) in past {
            let policy = if is_local { "Local" } else { "Cluster" };
            let service_plan = service_plan(json!({"externalTrafficPolicy": policy}), &backends, peer);
            let mut fresh = Host::with_pod();
            fresh.reconcile(&service_plan);
            host.reconcile(&service_plan);
            prop_assert_eq!(host.contents(), fresh.contents());
            let changes = host.changes;
            host.reconcile(&service_plan);
            prop_assert_eq!(host.changes, changes);
        }
    }
}

#[test]
fn a_service_that_is_too_large_gets_no_balancer() {
    let ips = Value::from_iter((0..25_000).map(|n| format!("198.18.{}.{}", n / 256, n % 256)));
    let (spec, backends) = (json!({"externalIPs": ips}), [("10.129.0.5", 80)]);
    assert!(balancers(spec.clone(), &backends).is_empty());
    let problems = service_plan(spec, &backends, "172.18.0.11").problems;
    assert!(problems[0].contains("more than 25000 frontends"));
}
