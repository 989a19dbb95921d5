//! `explain --trace` on primary networks, and what no policy can open.

use anyhow::Result;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Families, Kind, eventually, side_by_side};
use serde_json::json;

use super::{FLAGS, OWN, address_on, labelled_namespace, layer2, layer3, with_two_nodes};
use crate::expect::{add_pod, addresses_of};
use crate::sample_cluster;
use crate::trace::check;

const AGREES: &str = "OVN agrees";
const LOCKED: &str = "the lock on a tenant's interface on the default network denies it";

#[test]
fn ovn_agrees_with_explain_on_tenants_their_open_ports_and_the_tunnels() -> Result<()> {
    let mut plane = ControlPlane::with_northd()?;
    plane.families = Families::V4;
    let plane = with_two_nodes(plane)?;
    let api = &plane.api;
    api.install_crds(&[Kind::ADMIN_POLICY])?;
    let flags = [&FLAGS[..], &["--enable-admin-network-policy"]].concat();
    let _controller = sample_cluster::start(&plane, &flags)?;
    add_pod(&plane, "default/p", "node0")?;
    let allow = json!({"action": "Allow", "from": [{"namespaces": {}}]});
    let everyone = json!({"priority": 0, "subject": {"namespaces": {}}, "ingress": [allow]});
    api.put_spec(Kind::ADMIN_POLICY, "open", everyone)?;
    let open = json!({"k8s.ovn.org/open-default-ports": "[{protocol: tcp, port: 8080}]"});
    for (name, cluster_ip, spec) in [
        ("red", "172.30.0.9", layer3("Primary", "10.5.0.0/16")),
        ("blue", "172.30.0.8", layer2("Primary", &["10.5.0.0/24"])),
    ] {
        let key = |object: &str| format!("{name}/{object}");
        api.create(&labelled_namespace(
            name,
            "k8s.ovn.org/primary-user-defined-network",
        ))?;
        api.put_spec(OWN, &key("net"), spec)?;
        api.create(&objects::pod(&key("p"), "node0"))?;
        let annotations = json!({"annotations": (name == "red").then_some(&open)});
        api.create(&objects::pod(&key("q"), "node1").with(json!({"metadata": annotations})))?;
        let mut backends = Vec::new();
        for pod in ["p", "q"] {
            address_on(&plane, &key(pod), &key("net"))?;
            backends.extend(addresses_of(&plane, &key(pod))?);
        }
        let ports = json!([{"name": "http", "port": 80, "nodePort": 30_000 + name.len()}]);
        let node_port = json!({"spec": {"type": "NodePort", "ports": ports}});
        api.create(&objects::service(&key("web"), &[cluster_ip]).with(node_port))?;
        api.create(&objects::endpoint_slice(&key("web-1"), "web", &backends))?;
    }
    let cases: [(&str, i32, &[&str]); 11] = [
        (
            "blue/p svc/blue/web -p 80",
            0,
            &[
                "switch of the network blue_net from pod blue/p",
                "delivered to pod blue/q",
                AGREES,
            ],
        ),
        (
            "red/p red/q -p 80",
            0,
            &[
                "node0 from pod red/p",
                "switch of node node1",
                "delivered to pod red/q",
                AGREES,
            ],
        ),
        (
            "red/p 198.51.100.1 -p 80",
            0,
            &[
                "gateway router of node node0",
                "leaves the network red_net",
                AGREES,
            ],
        ),
        (
            "blue/p 172.18.0.11 -p 30003",
            0,
            &[
                "leaves the network blue_net",
                "delivered to pod red/",
                AGREES,
            ],
        ),
        (
            "blue/p svc/red/web -p 80",
            1,
            &["no load balancer serves", AGREES],
        ),
        ("red/p default/p -p 80", 1, &[LOCKED, AGREES]),
        ("default/p blue/q -p 8080", 1, &[LOCKED, AGREES]),
        (
            "default/p svc/red/web -p 80",
            0,
            &[
                "opens this port",
                "its only backend",
                "delivered to pod red/q",
                AGREES,
            ],
        ),
        (
            "default/p svc/blue/web -p 80",
            1,
            &["no load balancer serves", AGREES],
        ),
        (
            "default/p 172.18.0.11 -p 6081/udp",
            1,
            &["nodes' tunnels", "DROPPED", AGREES],
        ),
        (
            "red/p 198.51.100.1 -p 6081/udp",
            1,
            &["nodes' tunnels", "OVN alone does not decide"],
        ),
    ];
    let ask =
        |(question, status, parts): (&str, i32, &[&str])| check(&plane, question, status, parts);
    eventually("the last objects to be programmed", || ask(cases[0]))?;
    side_by_side(&cases[1..], |&case| ask(case))
}
