//! The rows and the planning of policies among many nodes, and among many policies.

use serde_json::{Value, json};

use super::{allow, app, cluster_of, matches};
use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, labelled, node, object, pod, policy};
use crate::ovn::release::OvnRelease;

fn db_pod(index: usize) -> Value {
    let pod = pod(&format!("a/db{index}"), &format!("node{index}"));
    labelled(pod, json!({"app": "db"}))
}

fn among_nodes(nodes: u16) -> Simulation {
    let policy = allow("a/p", "db", json!({"podSelector": app("web")}));
    cluster_of((1..nodes).map(node).chain([policy, db_pod(1), db_pod(2)]))
}

/// The switches that have the policy's ACLs of their own, and how many memberships the anchors have.
fn reach(cluster: &Simulation) -> (Vec<&str>, usize) {
    let members = || cluster.plans.values().flat_map(|plan| &plan.members);
    let acls = members().filter(|it| it.element.name().contains(":NetworkPolicy:"));
    let switches = acls.filter(|it| it.set.row.table.name == "Logical_Switch");
    let anchors = members().filter(|it| {
        it.element.name().starts_with("ANCHOR-") && it.set.row.table.name == "Port_Group"
    });
    let switches = switches.map(|it| it.set.row.id.as_str());
    (switches.collect(), anchors.count())
}

#[test]
fn among_few_nodes_every_group_is_on_every_switch_where_ovn_needs_that() {
    let mut cluster = among_nodes(16);
    assert_eq!(reach(&cluster), (vec![], 2 * 16));
    for release in [OvnRelease::V23_03, OvnRelease::V25_09] {
        assert_eq!(reach(cluster.on_ovn(release)), (vec![], 0));
    }
}

#[test]
fn among_many_nodes_a_policys_acls_follow_its_pods_until_those_are_many_too() {
    let mut cluster = among_nodes(20);
    assert_eq!(reach(&cluster), (vec!["node1", "node2"], 20));
    let by_address = matches(&cluster);
    assert!(by_address.values().all(|it| it.contains("eth.dst == {$")));

    cluster.delete("Pod", "a/db1").delete("Pod", "a/db2");
    assert_eq!(reach(cluster.settle()), (vec![], 20));
    for index in 0..8 {
        assert_eq!(matches(cluster.put(db_pod(index)).settle()), by_address);
    }
    assert_eq!(reach(cluster.put(db_pod(8)).settle()), (vec![], 2 * 20));
    assert_eq!(matches(cluster.delete("Pod", "a/db0").settle()), by_address);
}

#[test]
fn a_policy_that_admits_broadcasts_matches_ports_and_is_anchored_while_such_are_few() {
    let admitting = |key: &str, ports: Value| {
        let spec = json!({"podSelector": app("db"), "ingress": [{"ports": ports}]});
        policy(key, spec)
    };
    let by_port = |cluster: &Simulation| matches(cluster).values().all(|it| it.contains('@'));
    let mut cluster = among_nodes(257);
    for (ports, needs_port) in [
        (json!([{"port": 80}, {"protocol": "SCTP"}]), false),
        (json!([{"port": 80}, {"protocol": "UDP"}]), true),
        (json!([]), true),
    ] {
        cluster.put(admitting("a/p", ports)).settle();
        assert_eq!(by_port(&cluster), needs_port);
    }
    for index in 1..128 {
        cluster.put(admitting(&format!("a/p{index}"), json!([])));
    }
    assert_eq!(reach(cluster.settle()).1, (128 + 1) * 257);
    cluster.put(admitting("a/last", json!([]))).settle();
    assert!(by_port(&cluster));
    assert_eq!(reach(&cluster).1, 257);
}

#[test]
fn a_namespace_that_logs_keeps_its_own_groups() {
    let mut cluster = among_nodes(20);
    let logging = r#"{"allow": "info", "deny": "alert"}"#;
    let namespace = annotated(object("Namespace", "a"), "k8s.ovn.org/acl-logging", logging);
    let by_address = (vec!["node1", "node2"], 20);
    assert_eq!(reach(cluster.put(namespace).settle()), by_address);
    assert_eq!(cluster.acls("NetpolNamespace").len(), 1);
    assert!(cluster.acls("NetpolIsolation").is_empty());
}

#[test]
fn a_label_or_a_policy_plans_as_many_owners_among_1000_policies_as_among_100() {
    let policy = |index: usize| {
        let others = json!({"key": "team", "operator": "NotIn", "values": [format!("t{index}")]});
        let from = json!({"namespaceSelector": {"matchExpressions": [others]}});
        allow(&format!("a/p{index}"), &format!("server{index}"), from)
    };
    let planned = [100, 1000].map(|policies| {
        let pods = (0..5).map(|index| pod(&format!("a/{index}"), "node0"));
        let mut cluster = cluster_of((0..policies).map(policy).chain(pods));
        let namespace = |labels| labelled(object("Namespace", "a"), labels);
        [
            namespace(json!({"colour": "red"})),
            namespace(json!({"team": "unknown"})),
            namespace(json!({"team": "t7"})),
            policy(policies),
        ]
        .map(|event| {
            cluster.planned.clear();
            cluster.put(event).settle().planned.len()
        })
    });
    // The namespace, and its pods only if they leave a set. The policy, its anchors, its two
    // selections, and the pods that those select.
    assert_eq!(planned, [[1, 1, 6, 9]; 2]);
}
