//! The recorded cluster: one of everything that the controller stores something for.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use ovnkube_e2e::objects::{self, With, app};
use ovnkube_e2e::{Api, ControlPlane, Kind};
use serde_json::{Value, json};

/// Creates the objects and statuses that users, kubelets and agents would. The controllers must be
/// running.
pub fn create(plane: &ControlPlane, zones: bool) -> Result<()> {
    let api = &plane.api;
    add_nodes(plane, zones)?;
    api.create(&objects::namespace("front"))?;
    let logging = json!({"k8s.ovn.org/acl-logging": r#"{"deny": "alert"}"#});
    api.create(&objects::namespace("back").with(json!({"metadata": {"annotations": logging}})))?;

    // The pods are created out of name order and one is deleted, so that a controller which
    // allocated afresh would give other addresses.
    for (key, node, label) in [
        ("front/web-0", "node0", "web"),
        ("front/gone", "node0", "job"),
        ("front/done", "node0", "job"),
        ("front/client", "node0", "client"),
        ("back/db-0", "node0", "db"),
        ("front/web-1", "node1", "web"),
        ("back/db-1", "node1", "db"),
        ("front/web-win", "win", "web"),
    ] {
        let labels = json!({"metadata": {"labels": {"app": label}}});
        api.create(&objects::pod(key, node).with(labels))?;
        api.patch_status(Kind::POD, key, &objects::running(&addresses(api, key)?))?;
    }
    api.delete(Kind::POD, "front/gone")?;
    api.patch_status(Kind::POD, "front/done", &json!({"phase": "Succeeded"}))?;
    let on_host = json!({"spec": {"hostNetwork": true}});
    api.create(&objects::pod("back/host", "node1").with(on_host))?;
    let node1 = objects::running(&["172.18.0.11", "fd00:172:18::b"]);
    api.patch_status(Kind::POD, "back/host", &node1)?;

    add_policies(api)?;
    add_services(api)
}

/// `node0` runs the kernel datapath, `node1` the userspace one, and `win` Windows.
fn add_nodes(plane: &ControlPlane, zones: bool) -> Result<()> {
    let api = &plane.api;
    for index in [1, 0] {
        let (name, address) = (format!("node{index}"), format!("172.18.0.1{index}"));
        let node = objects::node(&name, index, plane.families);
        let gateway = node["metadata"]["annotations"]["k8s.ovn.org/l3-gateway-config"].as_str();
        let gateway: Value = gateway.context("the node has no gateway")?.parse()?;
        let datapath = json!({"default": {"userspace-datapath": (index == 1).then_some(true)}});
        api.create(&node.with(json!({"metadata": {
            "labels": {"topology.kubernetes.io/zone": format!("rack{index}")},
            "annotations": {
                "k8s.ovn.org/l3-gateway-config": gateway.with(datapath).to_string(),
                "k8s.ovn.org/node-encap-ips": json!([address]).to_string(),
                "k8s.ovn.org/zone-name": if zones { &name } else { "global" },
            },
        }})))?;
        api.wait_for_annotation(Kind::NODE, &name, "k8s.ovn.org/node-subnets")?;
        if index == 0 || !zones {
            let chassis = format!("chassis-{name}");
            (plane.ovn).sbctl(&["chassis-add", &chassis, "geneve", &address])?;
        }
    }
    let mac = "k8s.ovn.org/hybrid-overlay-distributed-router-gateway-mac";
    let windows = objects::named(Kind::NODE, "win").with(json!({
        "metadata": {"labels": {"kubernetes.io/os": "windows"}, "annotations": {mac: "00:15:5d:00:00:01"}},
        "status": {"addresses": [{"type": "InternalIP", "address": "172.18.0.20"}]},
    }));
    api.create(&windows).map(drop)
}

fn addresses(api: &Api, pod: &str) -> Result<Vec<String>> {
    let mut networks = api.wait_for_annotation(Kind::POD, pod, "k8s.ovn.org/pod-networks")?;
    let all: Vec<IpNetwork> = serde_json::from_value(networks["default"]["ip_addresses"].take())?;
    Ok(all.iter().map(|address| address.ip().to_string()).collect())
}

fn add_policies(api: &Api) -> Result<()> {
    let blocks = json!([
        {"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.0.2.128/25"]}},
        {"ipBlock": {"cidr": "2001:db8::/32", "except": ["2001:db8:1::/48"]}},
    ]);
    let front = json!({"matchLabels": {"kubernetes.io/metadata.name": "front"}});
    let web = json!([{"namespaceSelector": front, "podSelector": app("web")}]);
    let db = json!([{"podSelector": app("db")}]);
    let dns = json!([{"protocol": "UDP", "port": 53, "endPort": 54}]);
    let policies = json!({
        "back/deny-all": {"podSelector": {}, "policyTypes": ["Ingress", "Egress"]},
        "back/from-web": {"podSelector": app("db"), "ingress": [{"from": web, "ports": [{"port": "http"}]}]},
        "back/from-outside": {"podSelector": app("db"), "ingress": [{"from": blocks, "ports": dns}]},
        "back/replication": {"podSelector": app("db"), "ingress": [{"from": db}], "egress": [{"to": db}]},
        "front/client": {
            "podSelector": app("client"),
            "policyTypes": ["Egress"],
            "egress": [{"to": web, "ports": [{"port": "http"}]}, {"to": blocks}],
        },
    });
    (policies.as_object().into_iter().flatten()).try_for_each(|(key, spec)| {
        (api.create(&objects::network_policy(key, spec.clone()))).map(drop)
    })
}

fn add_services(api: &Api) -> Result<()> {
    let ports = ["TCP", "UDP", "SCTP"].map(|protocol| {
        let name = protocol.to_lowercase().replace("tcp", "http");
        json!({"name": name, "protocol": protocol, "port": 80, "targetPort": 8080})
    });
    let balancer = json!({
        "type": "LoadBalancer",
        "externalIPs": ["198.51.100.1", "2001:db8:2::1"],
        "loadBalancerSourceRanges": ["192.0.2.0/24", "2001:db8::/48"],
    });
    // Each Service's key, with its spec and its backends.
    let services = json!({
        "front/web": [{}, ["front/web-1"]],
        "front/affinity": [{"sessionAffinity": "ClientIP"}, ["front/web-0"]],
        "front/balancer": [balancer, ["front/web-0", "front/web-1"]],
        "front/external-local": [{"type": "LoadBalancer", "externalTrafficPolicy": "Local"}, ["front/web-0", "front/web-1"]],
        "front/hinted": [{"trafficDistribution": "PreferClose"}, ["front/web-0", "front/web-1"]],
        "front/windows": [{"type": "NodePort"}, ["front/web-win"]],
        "back/db": [{"type": "NodePort", "ports": ports}, ["back/db-0"]],
        "back/internal-local": [{"internalTrafficPolicy": "Local"}, ["back/db-0", "back/db-1"]],
        "back/host": [{"type": "NodePort"}, ["back/host"]],
        "back/no-endpoints": [{}, []],
        "back/headless": [{"clusterIP": "None", "clusterIPs": null}, ["back/db-0"]],
    });
    let services: BTreeMap<String, (Value, Vec<String>)> = serde_json::from_value(services)?;
    for (number, (key, (spec, backends))) in (10..).zip(services) {
        let (v4, v6) = (
            format!("172.30.0.{number}"),
            format!("fd00:172:30::{number}"),
        );
        let service = objects::service(&key, &[&v4, &v6]).with(json!({"spec": spec}));
        let service = api.create(&service)?;
        if service["spec"]["type"] == "LoadBalancer" {
            let ips = [
                format!("203.0.113.{number}"),
                format!("2001:db8:3::{number}"),
            ];
            let ingress = ips.map(|ip| json!({"ip": ip}));
            api.patch_status(
                Kind::SERVICE,
                &key,
                &json!({"loadBalancer": {"ingress": ingress}}),
            )?;
        }
        add_slices(api, &service, &backends)?;
    }
    let alias = json!({"spec": {"type": "ExternalName", "externalName": "db.example.com"}});
    (api.create(&objects::named(Kind::SERVICE, "back/alias").with(alias))).map(drop)
}

fn add_slices(api: &Api, service: &Value, backends: &[String]) -> Result<()> {
    let hinted = service["spec"]["trafficDistribution"].is_string();
    let ports = (service["spec"]["ports"].as_array().into_iter().flatten())
        .map(|port| json!({"name": port["name"], "protocol": port["protocol"], "port": 8080}));
    let ports: Value = ports.collect();
    for (family, is_ipv4) in [("IPv4", true), ("IPv6", false)] {
        let mut endpoints = Vec::new();
        for key in backends {
            let pod = api.get(Kind::POD, key)?;
            let node = pod["spec"]["nodeName"].as_str().unwrap_or_default();
            let hints = json!({"forZones": [{"name": node.replace("node", "rack")}]});
            for entry in pod["status"]["podIPs"].as_array().into_iter().flatten() {
                let ip: IpAddr = serde_json::from_value(entry["ip"].clone())?;
                endpoints.extend((ip.is_ipv4() == is_ipv4).then(|| {
                    json!({"addresses": [ip], "nodeName": node, "conditions": {"ready": true}})
                        .with(json!({"hints": hinted.then_some(&hints)}))
                }));
            }
        }
        let key = format!("{}-{}", objects::key_of(service), family.to_lowercase());
        api.create(&objects::named(Kind::ENDPOINT_SLICE, &key).with(json!({
            "metadata": {"labels": {"kubernetes.io/service-name": service["metadata"]["name"]}},
            "addressType": family,
            "ports": ports,
            "endpoints": endpoints,
        })))?;
    }
    Ok(())
}
