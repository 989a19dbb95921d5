//! How a Service's rows are laid out. The lab shows what packets then do.

mod many_nodes;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::SERVICE;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, endpoint_slice, node, service};
use crate::networks::Subject;
use crate::objects::ObjectKey;
use crate::objects::annotations::GATEWAY_CONFIG;
use crate::ovn::plan::Plan;
use crate::ovn::release::OvnRelease;
use crate::ovn::rows::Element;
use crate::ovn::tables::LoadBalancer;

const FLAGS: &str = "--cluster-subnets=10.128.0.0/14/23 --k8s-service-cidrs=172.30.0.0/16 --gateway-mode=shared --nodeport";

fn web(spec: Value) -> Value {
    let mut web = service("a/web", "172.30.0.9");
    for (field, value) in spec.as_object().unwrap() {
        web["spec"][field] = value.clone();
    }
    web
}

fn node_port() -> Value {
    web(json!({"ports": [{"port": 80, "nodePort": 30080}]}))
}

fn one_pod() -> Value {
    json!([{"addresses": ["10.128.0.5"], "nodeName": "node0"}])
}

fn cluster(nodes: impl IntoIterator<Item = Value>, service: Value, endpoints: Value) -> Simulation {
    Simulation::new(
        FLAGS,
        nodes
            .into_iter()
            .chain([service, endpoint_slice("a/web-1", "web", endpoints)]),
    )
}

fn plan_of(cluster: &Simulation) -> Plan {
    let owner = SERVICE.subject(ObjectKey::new("a", "web"));
    cluster.plans.get(&owner).cloned().unwrap_or_default()
}

/// Each load balancer as `scope on holders: vip>backends ...`, with `!` where it skips SNAT.
fn layout(cluster: &Simulation) -> Vec<String> {
    let (plan, table) = (plan_of(cluster), LoadBalancer::TABLE);
    let balancers = plan.rows.iter().filter(|row| row.key.table == table);
    let lines = balancers.map(|row| {
        let column = |name| &row.values[table.column_index(name).unwrap()];
        let members = plan
            .members
            .iter()
            .filter(|member| member.element == Element::Row(row.key.clone()));
        let holders: Vec<_> = members.map(|member| member.set.row.id.as_str()).collect();
        let vips = column("vips").pairs().iter();
        let vips: Vec<_> = vips
            .map(|(vip, to)| format!("{}>{}", vip.as_str().unwrap(), to.as_str().unwrap()))
            .collect();
        let skips_snat = column("options").get("skip_snat").unwrap().as_str() == Some("true");
        let scope = row.key.id.strip_prefix("Service_a/web_TCP_").unwrap();
        format!(
            "{scope}{} on {}: {}",
            if skips_snat { "!" } else { "" },
            holders.join(" "),
            vips.join(" ")
        )
    });
    lines.collect()
}

#[test]
fn a_node_port_costs_each_node_one_row_with_its_own_addresses() {
    let expected = [
        "cluster on clusterLBGroup: 172.30.0.9:80>10.128.0.5:8080",
        "node_both_node0 on GR_node0 node0: 172.18.0.10:30080>10.128.0.5:8080",
        "node_both_node1 on GR_node1 node1: 172.18.0.11:30080>10.128.0.5:8080",
    ];
    assert_eq!(
        layout(&cluster((0..2).map(node), node_port(), one_pod())),
        expected
    );
}

fn node_with_gateway(field: &str, value: Value) -> Value {
    let text = node(0)["metadata"]["annotations"][GATEWAY_CONFIG].clone();
    let mut gateway: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
    gateway["default"][field] = value;
    annotated(node(0), GATEWAY_CONFIG, gateway)
}

#[test]
fn node_ports_follow_the_gateways_mode() {
    let with = |field, value| {
        layout(&cluster(
            [node_with_gateway(field, value)],
            node_port(),
            one_pod(),
        ))
    };
    let cluster_ip_alone = ["cluster on clusterLBGroup: 172.30.0.9:80>10.128.0.5:8080"];
    let for_pods = "node_switch_node0 on node0: 172.18.0.10:30080>10.128.0.5:8080";
    assert_eq!(
        with("mode", "local".into()),
        [cluster_ip_alone[0], for_pods]
    );
    assert_eq!(with("node-port-enable", "false".into()), cluster_ip_alone);
}

#[test]
fn the_userspace_datapath_gets_the_kernels_node_ports() {
    let userspace = node_with_gateway("userspace-datapath", true.into());
    let on_userspace = cluster([userspace], node_port(), one_pod());
    let on_kernel = cluster([node(0)], node_port(), one_pod());
    assert_eq!(plan_of(&on_userspace), plan_of(&on_kernel));
}

fn claiming(key: &str, year: u16, ip: &str, port: u16) -> Value {
    let mut claimant = service(key, &format!("172.30.1.{}", year % 100));
    claimant["metadata"]["creationTimestamp"] = format!("{year}-01-01T00:00:00Z").into();
    claimant["spec"]["externalIPs"] = json!([ip]);
    claimant["spec"]["ports"][0]["port"] = port.into();
    claimant
}

#[test]
fn no_service_takes_what_the_control_plane_a_node_or_an_older_service_has() {
    let mut api_servers = endpoint_slice(
        "default/kubernetes",
        "kubernetes",
        json!([{"addresses": ["192.0.2.1"]}]),
    );
    api_servers["ports"][0]["port"] = 8443.into();
    let mut node_port = service("b/web", "172.30.0.10");
    node_port["spec"]["ports"][0]["nodePort"] = 30_080.into();
    let older = claiming("b/web", 2020, "192.0.2.2", 80);
    for (ip, port, holder, kind, name) in [
        (
            "192.0.2.1",
            8443,
            api_servers,
            "EndpointSlice",
            "default/kubernetes",
        ),
        ("172.18.0.11", 10_250, node(1), "Node", "node1"),
        ("172.18.0.11", 22, node(1), "Node", "node1"),
        ("172.18.0.10", 30_080, node_port, "Service", "b/web"),
        (
            "10.96.0.1",
            80,
            service("b/web", "10.96.0.1"),
            "Service",
            "b/web",
        ),
        ("192.0.2.2", 80, older, "Service", "b/web"),
    ] {
        let mut cluster = cluster([node(0)], claiming("a/web", 2021, ip, port), one_pod());
        let has_it =
            |cluster: &Simulation| layout(cluster).concat().contains(&format!("{ip}:{port}>"));
        assert!(has_it(&cluster));
        cluster.put(holder).settle();
        for cluster in [&cluster, &cluster.restarted()] {
            assert!(!has_it(cluster), "{ip}:{port}");
            assert_eq!(cluster.warnings(), ["a/web: ExternalAddressTaken"]);
        }
        assert!(has_it(cluster.delete(kind, name).settle()), "{ip}:{port}");
        assert_eq!(cluster.warnings(), [""; 0]);
    }
}

#[test]
fn affinity_by_hash_covers_ipv6_where_ovn_can() {
    let forever = json!({"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 86_400}}});
    let mut cluster = cluster([node(0)], web(forever), one_pod());
    let column = LoadBalancer::TABLE
        .column_index("selection_fields")
        .unwrap();
    for (release, fields) in [(OvnRelease::V24_09, 2), (OvnRelease::V25_03, 4)] {
        let rows = plan_of(cluster.on_ovn(release)).rows;
        assert_eq!(rows[0].values[column].atoms().len(), fields);
    }
}

#[test]
fn affinity_under_the_local_policy_has_a_timeout_once_sessions_keep_the_client() {
    let service = web(json!({
        "ports": [{"port": 80, "nodePort": 30080}],
        "externalTrafficPolicy": "Local",
        "sessionAffinity": "ClientIP",
    }));
    let mut cluster = cluster([node(0)], service, one_pod());
    let options = LoadBalancer::TABLE.column_index("options").unwrap();
    for (release, has_timeout) in [(OvnRelease::V23_03, false), (OvnRelease::V23_09, true)] {
        let rows = plan_of(cluster.on_ovn(release)).rows;
        let row = rows.iter().find(|row| row.key.id.contains("local_router"));
        let mut keys = row.unwrap().values[options].pairs().iter();
        assert_eq!(
            keys.any(|(key, _)| key.as_str() == Some("affinity_timeout")),
            has_timeout
        );
    }
}

#[test]
fn a_host_backend_costs_a_row_only_on_its_own_router() {
    let expected = [
        "cluster_switch on clusterSwitchLBGroup: 172.30.0.9:80>172.18.0.11:8080",
        "node_router_node1 on GR_node1: 172.30.0.9:80>169.254.169.2:8080",
        "other_router on GR_node0 GR_node2: 172.30.0.9:80>172.18.0.11:8080",
    ];
    let endpoints = json!([{"addresses": ["172.18.0.11"]}]);
    assert_eq!(
        layout(&cluster((0..3).map(node), web(json!({})), endpoints)),
        expected
    );
}

#[test]
fn hints_cost_a_row_for_each_zone_and_each_switch_that_may_hairpin() {
    let zoned = |index| {
        let mut node = node(index);
        node["metadata"]["labels"] =
            json!({"topology.kubernetes.io/zone": if index < 3 { "east" } else { "west" }});
        node
    };
    let hinted = |ip, node, zone| json!({"addresses": [ip], "nodeName": node, "hints": {"forZones": [{"name": zone}]}});
    let endpoints = json!([
        hinted("10.128.0.5", "node0", "east"),
        hinted("10.128.6.5", "node3", "west")
    ]);
    let expected = [
        "node_switch_node0 on node0: 172.30.0.9:80>10.128.0.5:8080",
        "node_switch_node3 on node3: 172.30.0.9:80>10.128.6.5:8080",
        "zone_router_east on GR_node0 GR_node1 GR_node2: 172.30.0.9:80>10.128.0.5:8080",
        "zone_router_west on GR_node3: 172.30.0.9:80>10.128.6.5:8080",
        "zone_switch_east on node1 node2: 172.30.0.9:80>10.128.0.5:8080",
    ];
    let mut cluster = cluster((0..4).map(zoned), web(json!({})), endpoints);
    assert_eq!(layout(&cluster), expected);

    let by_zone_alone = [
        expected[2],
        expected[3],
        "zone_switch_east on node0 node1 node2: 172.30.0.9:80>10.128.0.5:8080",
        "zone_switch_west on node3: 172.30.0.9:80>10.128.6.5:8080",
    ];
    assert_eq!(layout(cluster.on_ovn(OvnRelease::V25_09)), by_zone_alone);
}

#[test]
fn a_port_without_backends_is_refused_without_snat_beside_one_that_has_them() {
    let service = web(json!({"ports": [{"port": 80}, {"name": "spare", "port": 81}]}));
    let expected = [
        "cluster on clusterLBGroup: 172.30.0.9:80>10.128.0.5:8080",
        "cluster_empty! on clusterLBGroup: 172.30.0.9:81>",
    ];
    assert_eq!(layout(&cluster([node(0)], service, one_pod())), expected);
}

#[test]
fn a_joining_node_replans_only_the_services_that_depend_on_nodes() {
    let mut cluster = cluster([node(0)], node_port(), one_pod());
    cluster.put(service("a/plain", "172.30.0.10")).settle();
    cluster.planned.clear();
    let planned = &cluster.put(node(1)).settle().planned;
    let expected = [
        Subject::Node("node1".into()),
        SERVICE.subject(ObjectKey::new("a", "web")),
    ];
    assert_eq!(*planned, BTreeSet::from(expected));
}

#[test]
fn services_that_are_not_ours_get_neither_rows_nor_warnings() {
    let mut foreign = node_port();
    foreign["metadata"]["labels"] = json!({"service.kubernetes.io/service-proxy-name": "other"});
    let headless = web(json!({"clusterIP": "None", "externalIPs": ["192.0.2.1", "010.0.0.1"]}));
    for service in [foreign, headless, web(json!({"type": "ExternalName"}))] {
        let plan = plan_of(&cluster([node(0)], service, one_pod()));
        assert_eq!((plan.rows, plan.warnings), (vec![], vec![]));
    }
}

#[test]
fn what_cannot_be_programmed_is_left_out_with_a_reason() {
    let cases = [
        (
            json!({"externalIPs": ["010.0.0.1"]}),
            "InvalidServiceAddress",
        ),
        (
            json!({"externalIPs": ["::ffff:172.30.0.1"]}),
            "InvalidServiceAddress",
        ),
        (
            json!({"externalIPs": ["fd00::1"]}),
            "UnusableExternalAddress",
        ),
        (
            json!({"externalIPs": ["172.30.0.1"]}),
            "UnusableExternalAddress",
        ),
        (
            json!({"externalIPs": ["0.0.0.0"]}),
            "UnusableExternalAddress",
        ),
        (
            json!({"clusterIPs": ["172.30.0.9", "fd02::9"]}),
            "UnsupportedIPFamily",
        ),
    ];
    for (spec, reason) in cases {
        let cluster = cluster([node(0)], web(spec), one_pod());
        let reasons = Vec::from_iter(
            plan_of(&cluster)
                .warnings
                .iter()
                .map(|warning| warning.reason),
        );
        assert_eq!(reasons, [reason]);
        assert_eq!(
            layout(&cluster),
            ["cluster on clusterLBGroup: 172.30.0.9:80>10.128.0.5:8080"]
        );
    }
    let stray = plan_of(&cluster(
        [node(0)],
        service("a/web", "10.96.0.9"),
        one_pod(),
    ));
    // Agents follow the further ServiceCIDRs by themselves.
    assert_eq!((stray.warnings.len(), stray.rows.len()), (0, 1));
}

fn many(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

fn ports(count: usize, with_node_ports: bool) -> Value {
    many(count, |n| {
        let node_port = with_node_ports.then_some(30_000 + n);
        json!({"name": format!("p{n}"), "port": 1 + n, "nodePort": node_port})
    })
}

fn outer_ips(count: usize) -> Value {
    many(count, |n| format!("198.18.{}.{}", n / 256, n % 256).into())
}

/// One endpoint on each of `count` nodes, with every port of `service`.
fn slice_for(service: &Value, count: usize) -> Value {
    let endpoint = |n| json!({"addresses": [format!("10.128.{}.{}", n / 256, n % 256)], "nodeName": format!("node{n}")});
    let mut slice = endpoint_slice("a/web-1", "web", many(count, endpoint));
    slice["ports"] = service["spec"]["ports"].clone();
    slice
}

#[test]
fn a_service_past_a_limit_refuses_connections_until_it_fits() {
    let mut filtered = web(json!({"type": "LoadBalancer", "ports": ports(100, false)}));
    filtered["spec"]["loadBalancerSourceRanges"] = outer_ips(1001);
    filtered["status"] = json!({"loadBalancer": {"ingress": [{"ip": "203.0.113.1"}]}});
    let outer = |count| web(json!({"ports": ports(100, false), "externalIPs": outer_ips(count)}));
    for (service, endpoints, limit) in [
        (outer(100), 1000, "times endpoints"),
        (outer(250), 1, "frontends"),
        (
            web(json!({"ports": ports(100, true)})),
            1001,
            "on each node",
        ),
        (filtered, 1, "source ranges"),
    ] {
        let slice = slice_for(&service, endpoints);
        let mut cluster = Simulation::new(FLAGS, [node(0), service, slice]);
        let plan = plan_of(&cluster);
        assert_eq!(cluster.warnings(), ["a/web: ServiceTooLarge"]);
        assert!(
            plan.warnings[0].message.contains(limit),
            "{:?}",
            plan.warnings
        );
        assert_eq!(plan.rows.len(), 1);
        let row = layout(&cluster).remove(0);
        assert!(row.starts_with("cluster! on clusterLBGroup: 172.30.0.9:"));
        assert_eq!((row.matches('>').count(), row.contains(">1")), (100, false));
        assert_eq!(plan_of(&cluster.restarted()), plan);

        cluster.put(web(json!({"ports": ports(1, false)}))).settle();
        assert!(cluster.warnings().is_empty());
        assert!(layout(&cluster)[0].contains(">10.128.0.0:1"));
    }
}

#[test]
fn a_local_load_balancer_with_five_thousand_endpoints_is_served() {
    let service = web(json!({
        "ports": ports(5, true),
        "externalIPs": outer_ips(4),
        "externalTrafficPolicy": "Local",
    }));
    let slice = slice_for(&service, 5000);
    let cluster = Simulation::new(FLAGS, (0..20).map(node).chain([service, slice]));
    assert!(cluster.warnings().is_empty());
    assert_eq!(plan_of(&cluster).rows.len(), 3 + 2 * 20);
}

#[test]
fn an_endpoint_that_cannot_be_used_is_left_out_with_an_event() {
    let at = |address| json!([{"addresses": [address]}]);
    for (field, value) in [
        ("endpoints", at("010.128.0.5")),
        ("endpoints", at("::ffff:10.128.0.5")),
        ("ports", json!([{"port": 0}])),
        ("ports", json!([{"port": 65_536}])),
        ("addressType", json!("FQDN")),
    ] {
        let mut slice = endpoint_slice("a/web-1", "web", one_pod());
        slice[field] = value;
        let cluster = Simulation::new(FLAGS, [node(0), web(json!({})), slice]);
        assert_eq!(cluster.warnings(), ["a/web: InvalidEndpoint"]);
        assert_eq!(
            layout(&cluster),
            ["cluster! on clusterLBGroup: 172.30.0.9:80>"]
        );
    }
}
