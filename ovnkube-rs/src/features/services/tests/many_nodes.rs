//! The rows and the planning of Services in a zone of many nodes.

use serde_json::json;

use super::{FLAGS, cluster, layout, node_port, one_pod, web};
use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, endpoint_slice, node, service};
use crate::objects::annotations::HOST_CIDRS;
use crate::offline::plain_columns;
use crate::ovn::release::OvnRelease;
use crate::ovn::tables::TemplateVariables;

const CLUSTER_IP: &str = "cluster on clusterLBGroup: 172.30.0.9:80>10.128.0.5:8080";
const TEMPLATE: &str = "cluster_nodeport4 on clusterLBGroup: ^NODEIP_IPv4_0:30080>10.128.0.5:8080";

#[test]
fn a_node_port_is_one_row_from_seventeen_nodes_on() {
    let mut cluster = cluster((0..16).map(node), node_port(), one_pod());
    assert_eq!(layout(&cluster).len(), 17);
    cluster.put(node(16)).settle();
    assert_eq!(layout(&cluster), [CLUSTER_IP, TEMPLATE]);

    let mut rows = cluster.plans.values().flat_map(|plan| &plan.rows);
    let row = rows.find(|it| it.key == TemplateVariables::TABLE.key("chassis16"));
    let variables = &plain_columns(row.unwrap())["variables"];
    assert_eq!(variables["NODEIP_IPv4_0"], "172.18.0.26");
    assert_eq!(variables["NODEIP_IPv4_1"], "0.0.0.0");

    assert_eq!(layout(cluster.on_ovn(OvnRelease::V23_03)).len(), 18);
}

#[test]
fn one_nodes_further_address_adds_nothing_to_the_others() {
    let mut cluster = cluster((0..20).map(node), node_port(), one_pod());
    let addresses = json!(["172.18.0.2/16", "172.18.0.13/16"]);
    let floating = annotated(
        cluster.object("Node", "node3").unwrap(),
        HOST_CIDRS,
        addresses,
    );
    let own = "node_both_node3 on nodeRouterLBGroup_node3 nodeSwitchLBGroup_node3: \
               172.18.0.2:30080>10.128.0.5:8080";
    assert_eq!(
        layout(cluster.put(floating).settle()),
        [CLUSTER_IP, TEMPLATE, own]
    );
}

#[test]
fn a_local_node_port_has_rows_only_for_the_nodes_with_a_backend() {
    let ports = json!([{"port": 80, "nodePort": 30080}]);
    let local = web(json!({"ports": ports, "externalTrafficPolicy": "Local"}));
    let mut cluster = cluster((0..40).map(node), local, one_pod());
    let scopes = |cluster: &Simulation| {
        let lines = layout(cluster).into_iter();
        Vec::from_iter(lines.map(|it| it.split(' ').next().unwrap().to_owned()))
    };
    let before = scopes(&cluster);
    let starts = [
        "cluster",
        "cluster_switch_nodeport4",
        "node_local_router_node0!",
        "node_switch_node0",
        "other_host_s",
        "other_router_nodeport4_s",
    ];
    assert_eq!(before.len(), starts.len(), "{before:?}");
    for (scope, start) in before.iter().zip(starts) {
        assert!(scope.starts_with(start), "{before:?}");
    }

    // A row whose nodes change is replaced, since ovn-northd would recompute if it were moved.
    let moved = json!([{"addresses": ["10.128.2.5"], "nodeName": "node1"}]);
    let after = scopes(
        cluster
            .put(endpoint_slice("a/web-1", "web", moved))
            .settle(),
    );
    assert!(
        after[2..].iter().all(|it| !before.contains(it)),
        "{after:?}"
    );
}

#[test]
fn a_nodes_joining_plans_as_many_owners_among_200_nodes_as_among_20() {
    let planned = [20, 200].map(|nodes| {
        let services = (0..200).map(|index| {
            let mut service = service(&format!("a/s{index}"), &format!("172.30.1.{index}"));
            service["spec"]["ports"][0]["nodePort"] = (30_000 + index).into();
            service
        });
        let mut cluster = Simulation::new(FLAGS, (0..nodes).map(node).chain(services));
        cluster.planned.clear();
        cluster.put(node(nodes)).settle().planned.len()
    });
    assert_eq!(planned, [2, 2], "the Node and its load balancers' groups");
}

#[test]
fn one_endpoint_plans_one_row_among_5000_as_among_500() {
    for slices in [5, 50] {
        let slice = |index: usize, first: usize| {
            let endpoint = |host| json!({"addresses": [format!("10.129.{index}.{host}")]});
            let endpoints = (first..first + 100).map(endpoint).collect();
            endpoint_slice(&format!("a/web-{index}"), "web", endpoints)
        };
        let objects = (0..slices).map(|index| slice(index, 3));
        let objects = objects.chain([web(json!({}))]).chain((0..20).map(node));
        let mut cluster = Simulation::new(FLAGS, objects);
        cluster.planned.clear();
        cluster.put(slice(0, 4)).settle();
        assert_eq!((cluster.planned.len(), layout(&cluster).len()), (1, 1));
    }
}
