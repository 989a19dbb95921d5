//! The rows of primary networks. The lab shows what they do to packets.

use serde_json::{Value, json};

use crate::fixtures::Simulation;
use crate::fixtures::objects::{definition, isolated_namespace, labelled, node, pod, with_spec};
use crate::networks::host_link::egress_mark;
use crate::objects::egress_node::ASSIGNABLE_LABEL;
use crate::offline::plain_columns;

const FLAGS: &str = "--enable-network-segmentation --gateway-v4-masquerade-subnet=169.254.0.0/17 \
    --enable-egress-ip --egressip-reachability-total-timeout=0 --gateway-mode=shared";
const ADDRESS: &str = "172.18.0.100";

/// The tenant's one pod is on `node0`, and only `node1` may hold addresses.
fn cluster_of(flags: &str, topology: &str, subnets: &str) -> Simulation {
    let network = json!({"topology": topology, "subnets": subnets, "role": "primary"});
    let mut egress_node = labelled(node(1), json!({ASSIGNABLE_LABEL: ""}));
    egress_node["status"]["conditions"] = json!([{"type": "Ready", "status": "True"}]);
    let objects = [
        node(0),
        egress_node,
        node(2),
        isolated_namespace("t"),
        definition("t/own", "t_own", network),
        pod("t/p", "node0"),
    ];
    let mut cluster = Simulation::new(&format!("{FLAGS} {flags}"), objects);
    cluster.settle_networks();
    cluster
}

fn egress_ip() -> Value {
    let spec = json!({"egressIPs": [ADDRESS], "namespaceSelector": {}});
    with_spec("EgressIP", "e", spec)
}

/// The columns of the tenant's rows in `table` whose ids hold `text`.
fn rows(cluster: &Simulation, table: &str, text: &str) -> Vec<Value> {
    let rows = cluster.other_plans.values().flat_map(|plan| &plan.rows);
    let rows = rows.filter(|it| it.key.table.name == table && it.key.id.contains(text));
    rows.map(|it| json!(plain_columns(it))).collect()
}

fn has_gateway(cluster: &Simulation) -> [bool; 3] {
    ["node0", "node1", "node2"].map(|it| !rows(cluster, "Logical_Router", it).is_empty())
}

#[test]
fn a_network_is_on_the_egress_nodes_while_an_egress_ip_selects_it_and_it_has_pods() {
    for (topology, subnets) in [("layer3", "10.5.0.0/16/24"), ("layer2", "10.5.0.0/24")] {
        let mut cluster = cluster_of("", topology, subnets);
        assert_eq!(has_gateway(&cluster), [true, false, false]);
        cluster.put(egress_ip()).settle_networks();
        assert_eq!(has_gateway(&cluster), [true, true, false]);

        let policies = rows(&cluster, "Logical_Router_Policy", "egressips/e");
        let [reroute, mark] = &policies[..] else {
            panic!("{policies:?}");
        };
        assert_eq!(reroute["action"], "reroute");
        let expected = egress_mark(ADDRESS.parse().unwrap()).to_string();
        assert_eq!(mark["options"]["pkt_mark"], expected);
        assert!(mark["match"].to_string().contains("node1"), "{mark}");

        cluster.delete("Pod", "t/p").settle_networks();
        assert_eq!(has_gateway(&cluster), [false; 3]);
        cluster.put(pod("t/q", "node2")).settle_networks();
        assert_eq!(has_gateway(&cluster), [false, true, true]);
        cluster.delete("EgressIP", "e").settle_networks();
        assert_eq!(has_gateway(&cluster), [false, false, true]);
    }
}

#[test]
fn gateways_refuse_the_nodes_address_only_while_pods_may_not_fall_back_to_it() {
    for (flags, expected) in [("", 2), ("--egress-fall-back-to-node", 0)] {
        let mut cluster = cluster_of(flags, "layer2", "10.5.0.0/24");
        let guards = |cluster: &Simulation| {
            ["no-address", ":other:"].map(|it| rows(cluster, "Logical_Router_Policy", it).len())
        };
        assert_eq!(guards(&cluster), [0; 2]);
        assert_eq!(
            guards(cluster.put(egress_ip()).settle_networks()),
            [expected; 2]
        );
    }
}
