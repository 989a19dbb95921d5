//! What is asked of a cloud, and what waits for its answer.

use serde_json::{Value, json};

use super::assignment_tests::{FLAGS, egress_ip, egress_node, held};
use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, with_spec};
use crate::objects::cloud_address::OWNER;
use crate::objects::{CloudAddress, Kind};

const KIND: &str = CloudAddress::KIND;

fn cloud_node(index: u16, capacity: Value) -> Value {
    let subnets = json!({"ipv4": "172.18.0.0/16", "ipv6": "fd00:18::/64"});
    let interfaces = json!([{"interface": "eni-0", "ifaddr": subnets, "capacity": capacity}]);
    annotated(
        egress_node(index),
        "cloud.network.openshift.io/egress-ipconfig",
        interfaces,
    )
}

fn cloud(capacity: Value, objects: impl IntoIterator<Item = Value>) -> Simulation {
    let nodes = [0, 1].map(|index| cloud_node(index, capacity.clone()));
    let all = nodes.into_iter().chain([egress_node(2)]).chain(objects);
    let mut cluster = Simulation::new(&format!("{FLAGS} --platform-type=AWS"), all);
    for node in ["node0", "node1", "node2"] {
        cluster.judge(node, true);
    }
    cluster.settle_writes();
    cluster
}

/// Each request as `NAME OWNER NODE`.
fn requests(cluster: &Simulation) -> Vec<String> {
    let all = cluster.inputs().cluster.cloud_addresses.iter();
    let line = |it: &CloudAddress| {
        format!(
            "{} {} {}",
            it.key,
            it.owner.as_deref().unwrap_or("-"),
            it.node
        )
    };
    all.map(line).collect()
}

fn answer(node: &str, assigned: &str) -> Value {
    let condition = json!({"type": "Assigned", "status": assigned, "message": "no quota"});
    json!({"status": {"node": node, "conditions": [condition]}})
}

#[test]
fn an_address_is_in_the_status_only_while_the_cloud_routes_it_to_that_node() {
    let (mut cluster, name) = (cloud(json!({}), [egress_ip("e", "1")]), "172.18.1.1");
    assert_eq!(
        (requests(&cluster), held(&cluster, "e")),
        (vec![format!("{name} e node0")], "".into())
    );
    cluster
        .edit(KIND, name, answer("node0", "False"))
        .settle_writes();
    assert_eq!(cluster.warnings(), ["e: CloudAssignmentFailed"]);
    cluster
        .edit(KIND, name, answer("node0", "True"))
        .settle_writes();
    assert_eq!(
        (held(&cluster, "e"), cluster.warnings()),
        ("1@node0".into(), vec![])
    );

    cluster.judge("node0", false).settle_writes();
    assert_eq!(
        (requests(&cluster), held(&cluster, "e")),
        (vec![format!("{name} e node1")], "".into())
    );
    let mut cluster = cluster.restarted();
    assert_eq!(cluster.judge("node0", true).take_patches(), []);
    cluster
        .edit(KIND, name, answer("node1", "True"))
        .settle_writes();
    assert_eq!(held(&cluster, "e"), "1@node1");
    assert_eq!(
        requests(cluster.delete("EgressIP", "e").settle_writes()),
        [""; 0]
    );
}

#[test]
fn an_interface_takes_no_more_than_its_capacity() {
    let objects = || {
        let v6 = egress_ip("a", "fd00:18::54");
        [
            v6,
            egress_ip("b", "1"),
            egress_ip("c", "2"),
            egress_ip("d", "3"),
        ]
    };
    let by_family = cloud(json!({"ipv4": 1, "ipv6": 1}), objects());
    let v6 = "fd00.0018.0000.0000.0000.0000.0000.0054 a node0";
    assert_eq!(
        requests(&by_family),
        ["172.18.1.1 b node1", "172.18.1.2 c node0", v6]
    );
    assert_eq!(by_family.warnings(), ["d: UnassignedRequest"]);
    assert_eq!(
        requests(&cloud(json!({"ip": 1}), objects())),
        ["172.18.1.1 b node1", v6]
    );
}

#[test]
fn a_start_deletes_what_was_orphaned_and_leaves_what_is_not_ours() {
    let request = |name| with_spec(KIND, name, json!({"node": "node1"}));
    let objects = [
        annotated(request("172.18.1.1"), OWNER, "gone"),
        annotated(request("172.18.1.2"), OWNER, "gone"),
        request("172.18.1.3"),
        request("172.18.1.4"),
        egress_ip("heir", "2"),
        egress_ip("rival", "3"),
        egress_ip("unrequested", "5@node1"),
    ];
    let cluster = cloud(json!({}), objects);
    let wanted = [
        "172.18.1.2 heir node0",
        "172.18.1.3 - node1",
        "172.18.1.4 - node1",
        "172.18.1.5 unrequested node1",
    ];
    assert_eq!(requests(&cluster), wanted);
    assert_eq!(cluster.warnings(), ["rival: UnsupportedRequest"]);
    assert_eq!(held(&cluster, "unrequested"), "");
}

#[test]
fn an_address_is_requested_again_only_once_the_cloud_has_released_it() {
    let (mut cluster, name) = (cloud(json!({}), [egress_ip("e", "1")]), "172.18.1.1");
    cluster
        .edit(KIND, name, answer("node0", "True"))
        .settle_writes();
    let deleting = json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}});
    assert_eq!(
        held(cluster.edit(KIND, name, deleting).settle_writes(), "e"),
        ""
    );
    assert!(
        cluster
            .inputs()
            .cluster
            .cloud_addresses
            .iter()
            .all(|it| it.is_being_deleted)
    );
    assert_eq!(
        requests(cluster.delete(KIND, name).settle_writes()),
        [format!("{name} e node0")]
    );
}
