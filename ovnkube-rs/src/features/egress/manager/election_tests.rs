//! Which node hosts an EgressService, and in which order its status and its label are written.

use serde_json::{Value, json};

use super::assignment_tests::FLAGS;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{
    endpoint_slice, labelled, readiness, ready_node, service, with_spec,
};

const PREFIX: &str = "egress-service.k8s.ovn.org/";

/// An EgressService and its Service.
fn pair(key: &str, spec: Value) -> [Value; 2] {
    let mut service = service(key, &format!("172.30.0.{}", key.bytes().last().unwrap()));
    service["spec"]["type"] = "LoadBalancer".into();
    let ingress = format!("192.0.2.{}", key.bytes().last().unwrap());
    service["status"]["loadBalancer"]["ingress"] = json!([{"ip": ingress}]);
    [with_spec("EgressService", key, spec), service]
}

/// Three nodes that have passed a probe. Only `node2` has a label.
fn cluster_of(pairs: impl IntoIterator<Item = [Value; 2]>) -> Simulation {
    let nodes = [
        ready_node(0),
        ready_node(1),
        labelled(ready_node(2), json!({"edge": "yes"})),
    ];
    let mut cluster = Simulation::new(FLAGS, nodes.into_iter().chain(pairs.into_iter().flatten()));
    for node in ["node0", "node1", "node2"] {
        cluster.judge(node, true);
    }
    cluster.settle_writes();
    cluster
}

fn host(cluster: &Simulation, key: &str) -> String {
    let object = cluster.object("EgressService", key).unwrap();
    object["status"]["host"]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

/// Each label with our prefix, as `NAME@NODE`.
fn labels(cluster: &Simulation) -> Vec<String> {
    let nodes = cluster.inputs().cluster.nodes.iter();
    let all = nodes.flat_map(|node| {
        node.labels
            .iter()
            .map(move |(label, _)| (label, node.name()))
    });
    all.filter_map(|(label, node)| Some(format!("{}@{node}", label.strip_prefix(PREFIX)?)))
        .collect()
}

#[test]
fn hosts_are_spread_over_the_nodes_that_match_and_never_rebalanced() {
    let on_edge = json!({"nodeSelector": {"matchLabels": {"edge": "yes"}}});
    let mut cluster = cluster_of([
        pair("a/r", on_edge),
        pair("a/s", json!({})),
        pair("a/t", json!({})),
    ]);
    assert_eq!(labels(&cluster), ["a-s@node0", "a-t@node1", "a-r@node2"]);
    assert_eq!(cluster.restarted().take_patches(), []);
    cluster
        .judge("node0", false)
        .settle_writes()
        .judge("node0", true)
        .settle_writes();
    assert_eq!(
        ["a/r", "a/s", "a/t"].map(|it| host(&cluster, it)),
        ["node2", "node1", "node1"]
    );

    cluster.edit(
        "Node",
        "node2",
        json!({"metadata": {"labels": {"edge": null}}}),
    );
    assert_eq!(labels(cluster.settle_writes()), ["a-s@node1", "a-t@node1"]);
    assert_eq!(host(&cluster, "a/r"), "");
    assert_eq!(cluster.warnings(), ["a/r: NoMatchingNodeFound"]);
}

#[test]
fn the_label_leaves_the_old_host_before_it_comes_to_the_new() {
    let mut cluster = cluster_of([pair("a/s", json!({}))]);
    let mut patches = cluster.judge("node0", false).take_patches();
    let targets = Vec::from_iter(patches.iter().map(|it| it.0.to_string()));
    assert_eq!(targets, ["EgressService a/s", "Node node0"]);
    let again = cluster.write(patches.remove(0)).take_patches();
    assert_eq!(again, patches, "the new host waits");
    cluster.write(patches.remove(0));
    assert_eq!(labels(cluster.settle_writes()), ["a-s@node1"]);
}

#[test]
fn only_hosts_and_nominees_are_probed_and_a_dead_nominee_is_passed_over() {
    let mut cluster = Simulation::new(FLAGS, (0..6).map(ready_node).chain(pair("a/s", json!({}))));
    assert_eq!(
        cluster.settle_writes().probed(),
        ["node0", "node1", "node2"]
    );
    assert_eq!(
        (host(&cluster, "a/s"), cluster.warnings()),
        (String::new(), vec![])
    );
    cluster.judge("node0", false).settle_writes();
    assert_eq!(cluster.probed(), ["node0", "node1", "node2", "node3"]);
    assert_eq!(
        host(cluster.judge("node1", true).settle_writes(), "a/s"),
        "node1"
    );
    cluster.delete("Service", "a/s").settle_writes();
    assert_eq!(
        (host(&cluster, "a/s"), labels(&cluster)),
        (String::new(), vec![])
    );
    assert_eq!(cluster.probed(), [""; 0]);
}

#[test]
fn a_host_that_stays_unready_stays_until_a_steady_node_can_take_over() {
    let mut cluster = cluster_of([pair("a/s", json!({}))]);
    for node in ["node0", "node1", "node2"] {
        assert_eq!(
            cluster.edit("Node", node, readiness(false)).take_patches(),
            []
        );
    }
    assert_eq!(
        cluster
            .judge("node0", true)
            .judge("node2", true)
            .take_patches(),
        []
    );
    assert_eq!(
        cluster
            .edit("Node", "node2", readiness(true))
            .take_patches(),
        []
    );
    assert_eq!(
        labels(cluster.judge("node2", true).settle_writes()),
        ["a-s@node2"]
    );
}

#[test]
fn under_a_local_traffic_policy_the_host_has_an_endpoint() {
    let [object, mut service] = pair("a/s", json!({}));
    service["spec"]["externalTrafficPolicy"] = "Local".into();
    let mut cluster = cluster_of([[object, service]]);
    assert_eq!(cluster.warnings(), ["a/s: NoMatchingNodeFound"]);
    let on = |index: u8, ready: bool| {
        let (address, node) = (format!("10.0.{index}.3"), format!("node{index}"));
        json!({"addresses": [address], "nodeName": node, "conditions": {"ready": ready}})
    };
    for (endpoints, wanted) in [
        (json!([on(1, false)]), "node1"),
        (json!([on(1, false), on(2, true)]), "node2"),
        (json!([on(1, true), on(2, true)]), "node2"),
        (json!([]), ""),
    ] {
        cluster
            .put(endpoint_slice("a/s", "s", endpoints))
            .settle_writes();
        assert_eq!(host(&cluster, "a/s"), wanted);
    }
}

#[test]
fn by_network_every_node_is_the_host_and_shared_mode_is_reported() {
    let mut cluster = cluster_of([pair("a/s", json!({}))]);
    cluster.edit(
        "EgressService",
        "a/s",
        json!({"spec": {"sourceIPBy": "Network"}}),
    );
    assert_eq!(host(cluster.settle_writes(), "a/s"), "ALL");
    assert_eq!((labels(&cluster), cluster.probed()), (vec![], vec![]));
    assert_eq!(cluster.warnings(), [""; 0]);
    let endpoints = json!([{"addresses": ["10.0.1.3"], "nodeName": "node1"}]);
    cluster.put(endpoint_slice("a/s", "s", endpoints)).settle();
    assert_eq!(cluster.warnings(), ["a/s: UnsupportedGatewayMode"]);
}

#[test]
fn a_label_that_cannot_be_set_is_reported_and_a_stale_one_is_removed() {
    let long = format!("a/{}", "x".repeat(62));
    let mut cluster = cluster_of(["a-b/c", "a/b-c", &long].map(|key| pair(key, json!({}))));
    let mut warnings = cluster.warnings();
    warnings.retain(|it| it.contains("Label"));
    assert_eq!(
        warnings,
        [
            format!("{long}: InvalidHostLabel"),
            "a-b/c: HostLabelConflict".into()
        ]
    );
    assert_eq!(
        ["a/b-c", &long, "a-b/c"].map(|it| host(&cluster, it)),
        ["node0", "node1", "node2"]
    );
    let stale = json!({format!("{PREFIX}a-b-c"): "", format!("{PREFIX}long-gone"): ""});
    cluster.edit("Node", "node1", json!({"metadata": {"labels": stale}}));
    assert_eq!(labels(cluster.settle_writes()), ["a-b-c@node0"]);
}
