//! Which node gets which address, and in which order that is recorded.

use std::collections::BTreeSet;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixtures::objects::{
    annotated, labelled, node, pod, readiness, ready_node, windows_node, with_spec,
};
use crate::fixtures::{Simulation, seeded};
use crate::objects::annotations::HOST_CIDRS;
use crate::objects::egress_ip::MARK;
use crate::objects::egress_node::ASSIGNABLE_LABEL;

pub const FLAGS: &str = "--enable-egress-ip --enable-egress-service --gateway-mode=shared \
                         --cluster-subnets=10.0.0.0/16/24,fd01::/48 --k8s-service-cidrs=172.30.0.0/16,fd02::/112";

pub fn egress_node(index: u16) -> Value {
    labelled(ready_node(index), json!({ASSIGNABLE_LABEL: ""}))
}

/// An address is written as its last part, if it is on the nodes' IPv4 subnet.
fn in_full(address: &str) -> String {
    match address.parse::<u8>() {
        Ok(host) => format!("172.18.1.{host}"),
        Err(_) => address.to_owned(),
    }
}

/// `addresses` are separated by spaces. `ADDRESS@NODE` is one that the status records.
pub fn egress_ip(name: &str, addresses: &str) -> Value {
    let pairs = addresses.split_whitespace();
    let pairs = pairs.map(|it| it.split_once('@').unwrap_or((it, "")));
    let addresses = Vec::from_iter(pairs.clone().map(|it| in_full(it.0)));
    let spec = json!({"egressIPs": addresses, "namespaceSelector": {}});
    let mut object = with_spec("EgressIP", name, spec);
    object["status"]["items"] = (pairs.filter(|it| !it.1.is_empty()))
        .map(|(address, node)| json!({"egressIP": in_full(address), "node": node}))
        .collect();
    object
}

/// An object's status, as [`egress_ip`] takes it.
pub fn held(cluster: &Simulation, name: &str) -> String {
    let objects = cluster.inputs().cluster.egress_ips.iter();
    let items = (objects.filter(|it| it.name() == name)).flat_map(|it| &it.assignments);
    let items = Vec::from_iter(items.map(|it| format!("{}@{}", it.address, it.node)));
    items.join(" ").replace("172.18.1.", "")
}

/// Egress nodes that have all passed a probe, and `objects`, to which nothing is written yet.
fn cluster_of(nodes: u16, objects: impl IntoIterator<Item = Value>) -> Simulation {
    let mut cluster = Simulation::new(FLAGS, (0..nodes).map(egress_node).chain(objects));
    for index in 0..nodes {
        cluster.judge(&format!("node{index}"), true);
    }
    cluster
}

#[test]
fn the_least_loaded_node_wins_and_choices_count_before_they_are_recorded() {
    let mut cluster = cluster_of(3, [egress_ip("old", "1@node0")]);
    let mut under_way = Vec::new();
    for (name, address) in [("d", "2"), ("c", "3"), ("b", "4"), ("a", "5")] {
        under_way.extend(cluster.put(egress_ip(name, address)).take_patches());
    }
    for patch in under_way {
        cluster.write(patch);
    }
    let all = ["old", "d", "c", "b", "a"].map(|name| held(cluster.settle_writes(), name));
    assert_eq!(all, ["1@node0", "2@node1", "3@node2", "4@node0", "5@node1"]);
}

#[test]
fn a_node_holds_one_address_of_an_object_in_each_family() {
    let mut cluster = cluster_of(1, [egress_ip("e", "1 2 fd00:18::100")]);
    assert_eq!(
        held(cluster.settle_writes(), "e"),
        "1@node0 fd00:18::100@node0"
    );
    assert_eq!(cluster.warnings(), ["e: UnassignedRequest"]);
    cluster
        .put(egress_node(1))
        .settle()
        .judge("node1", true)
        .settle_writes();
    assert_eq!(held(&cluster, "e"), "1@node0 2@node1 fd00:18::100@node0");
    assert_eq!(cluster.warnings(), [""; 0]);
}

#[test]
fn an_address_that_only_one_node_can_hold_gets_that_node() {
    let two_nics = json!(["172.18.0.10/16", "172.19.0.10/24"]);
    let objects = [
        annotated(egress_node(0), HOST_CIDRS, two_nics),
        egress_ip("e", "1 172.19.0.9"),
    ];
    let mut cluster = cluster_of(2, objects);
    assert_eq!(
        held(cluster.settle_writes(), "e"),
        "1@node1 172.19.0.9@node0"
    );
}

#[test]
fn a_new_leader_keeps_what_is_recorded_and_gives_nothing_before_a_probe() {
    let marked = |object, mark| annotated(object, MARK, mark);
    let objects = [
        egress_node(0),
        egress_node(1),
        marked(egress_ip("a", "2@node1 1@node0"), 50_007),
        marked(egress_ip("b", "3@node0"), 50_000),
        marked(egress_ip("c", "4@node0"), 54_999),
        marked(egress_ip("d", "5"), 50_001),
    ];
    let mut cluster = Simulation::new(FLAGS, objects);
    assert_eq!(
        (cluster.take_patches(), cluster.warnings()),
        (vec![], vec![])
    );
    assert_eq!(
        cluster
            .judge("node0", true)
            .judge("node1", true)
            .take_patches()
            .len(),
        1
    );
}

#[test]
fn a_node_that_awaits_its_subnet_keeps_its_addresses_and_gets_no_more() {
    let mut cluster = Simulation::new(FLAGS, []);
    cluster.put(egress_node(0)).judge("node0", true);
    cluster
        .put(egress_ip("a", "1@node0"))
        .put(egress_ip("b", "2"));
    let patches = cluster.take_patches();
    assert!(patches.iter().all(|(_, it)| it.body["status"].is_null()));
    assert_eq!(cluster.warnings(), [""; 0]);
    assert_eq!(held(cluster.settle().settle_writes(), "b"), "2@node0");
}

#[test]
fn a_node_needs_the_label_readiness_a_switch_and_the_subnet() {
    let mut windows = annotated(windows_node(0), HOST_CIDRS, r#"["172.18.0.50/16"]"#);
    windows["metadata"]["labels"][ASSIGNABLE_LABEL] = "".into();
    windows["status"] = readiness(true)["status"].take();
    let elsewhere = annotated(egress_node(0), HOST_CIDRS, r#"["172.19.0.10/24"]"#);
    let unready = labelled(node(0), json!({ASSIGNABLE_LABEL: ""}));
    for unfit in [ready_node(0), unready, windows, elsewhere] {
        let flags = format!("{FLAGS} --egressip-reachability-total-timeout=0");
        let mut cluster = Simulation::new(&flags, [unfit.clone(), egress_ip("e", "1")]);
        assert_eq!(held(cluster.settle_writes(), "e"), "", "{unfit}");
        assert_eq!(cluster.warnings(), ["e: NoMatchingNodeFound"]);
        assert_eq!(
            held(cluster.put(egress_node(1)).settle_writes(), "e"),
            "1@node1"
        );
        assert_eq!(cluster.probed(), [""; 0]);
    }
}

#[test]
fn a_dead_node_loses_its_addresses_in_one_write_each_and_does_not_get_them_back() {
    let objects = [egress_ip("a", "1@node0"), egress_ip("b", "2@node0 3@node1")];
    let mut cluster = cluster_of(2, objects);
    for patch in cluster.settle_writes().judge("node0", false).take_patches() {
        cluster.write(patch);
    }
    assert_eq!(
        [held(&cluster, "a"), held(&cluster, "b")],
        ["1@node1", "3@node1"]
    );
    assert_eq!(cluster.warnings(), ["b: NoMatchingNodeFound"]);
    cluster.judge("node0", true).settle_writes();
    assert_eq!(
        [held(&cluster, "a"), held(&cluster, "b")],
        ["1@node1", "2@node0 3@node1"]
    );
}

#[test]
fn a_node_that_stays_unready_loses_only_what_a_steady_one_can_take() {
    let objects = [egress_ip("a", "1@node0"), egress_ip("b", "2@node0 3@node1")];
    let mut cluster = cluster_of(2, objects);
    cluster.settle_writes();
    // The API server is lost by one node after the other, and found again by the second.
    for (node, is_ready) in [("node0", false), ("node1", false)] {
        assert_eq!(
            cluster
                .edit("Node", node, readiness(is_ready))
                .take_patches(),
            []
        );
    }
    assert_eq!(
        cluster
            .judge("node0", true)
            .judge("node1", true)
            .take_patches(),
        []
    );
    assert_eq!(
        cluster
            .edit("Node", "node1", readiness(true))
            .take_patches(),
        []
    );
    cluster.judge("node1", true).settle_writes();
    assert_eq!(
        [held(&cluster, "a"), held(&cluster, "b")],
        ["1@node1", "2@node0 3@node1"]
    );
}

#[test]
fn an_address_that_something_else_needs_is_refused_and_harms_no_other() {
    for (address, reason) in [
        ("172.18.0.10", "EgressIPConflict"),
        ("172.18.0.15", "EgressIPConflict"),
        ("fd00:18::1", "EgressIPConflict"),
        ("172.18.0.1@node0", "EgressIPConflict"),
        ("172.18.0.0", "InvalidEgressIP"),
        ("172.18.255.255@node0", "InvalidEgressIP"),
        ("fd00:18::", "InvalidEgressIP"),
        ("10.0.9.9", "InvalidEgressIP"),
        ("100.64.0.9", "InvalidEgressIP"),
        ("172.30.0.9", "InvalidEgressIP"),
        ("192.0.2.9", "NoMatchingNodeFound"),
    ] {
        let mut cluster = cluster_of(2, [node(5), egress_ip("e", &format!("{address} 1"))]);
        assert_eq!(held(cluster.settle_writes(), "e"), "1@node0", "{address}");
        assert_eq!(cluster.warnings(), [format!("e: {reason}")], "{address}");
    }
    let ipv4_only = Simulation::new(
        "--enable-egress-ip",
        [egress_node(0), egress_ip("e", "fd00:18::100")],
    );
    assert_eq!(ipv4_only.warnings(), ["e: InvalidEgressIP"]);
}

#[test]
fn a_node_that_joins_with_an_address_takes_it_but_a_cloud_providers_listing_does_not() {
    let mut cluster = cluster_of(1, [egress_ip("e", "172.18.0.15@node0")]);
    let listed =
        ["172.18.0.10", "172.18.0.15"].map(|it| json!({"type": "InternalIP", "address": it}));
    cluster.edit("Node", "node0", json!({"status": {"addresses": listed}}));
    assert_eq!(held(cluster.settle_writes(), "e"), "172.18.0.15@node0");
    assert_eq!(held(cluster.put(node(5)).settle_writes(), "e"), "");
    assert_eq!(
        held(cluster.delete("Node", "node5").settle_writes(), "e"),
        "172.18.0.15@node0"
    );
}

#[test]
fn a_contested_address_stays_with_its_record_and_else_goes_to_the_lower_rank() {
    for (a, b, wanted) in [
        ("1", "1", ["1@node0", ""]),
        ("1", "1@node0", ["", "1@node0"]),
        ("1@node0", "1@node0", ["1@node0", ""]),
    ] {
        let mut cluster = cluster_of(1, [egress_ip("a", a), egress_ip("b", b)]);
        assert_eq!(
            ["a", "b"].map(|it| held(cluster.settle_writes(), it)),
            wanted
        );
        assert!(cluster.warnings()[0].ends_with("UnsupportedRequest"));
    }
}

#[test]
fn marks_are_unique_and_kept_and_leave_other_annotations_alone() {
    let objects = [
        annotated(egress_ip("a", ""), "example.com/note", "kept"),
        annotated(egress_ip("b", ""), MARK, 50_000),
        annotated(egress_ip("copy", ""), MARK, 50_000),
        annotated(egress_ip("d", ""), MARK, "junk"),
    ];
    let mut cluster = cluster_of(0, objects);
    cluster.settle_writes();
    let annotations =
        |name| cluster.object("EgressIP", name).unwrap()["metadata"]["annotations"].take();
    assert_eq!(annotations("a")["example.com/note"], "kept");
    let marks = ["a", "b", "copy", "d"].map(|name| annotations(name)[MARK].take());
    assert_eq!(marks, ["50001", "50000", "50002", "50003"]);
    assert_eq!(cluster.restarted().take_patches(), []);
}

#[test]
fn only_nodes_that_an_object_needs_are_probed_with_two_witnesses() {
    let others = [node(2), ready_node(3), ready_node(4), ready_node(5)];
    let mut cluster = cluster_of(2, others);
    assert_eq!(cluster.settle().probed(), [""; 0]);
    cluster.put(egress_ip("e", "1")).settle_writes();
    assert_eq!(cluster.probed(), ["node0", "node1", "node3", "node4"]);
    cluster.delete("Node", "node3").settle();
    assert_eq!(cluster.probed(), ["node0", "node1", "node4", "node5"]);
    assert_eq!(cluster.delete("EgressIP", "e").settle().probed(), [""; 0]);
}

#[test]
fn a_pod_or_another_node_causes_no_decision() {
    let mut cluster = cluster_of(1, [egress_ip("e", "1")]);
    assert_eq!(cluster.take_patches().len(), 1);
    // Each decision asks again for the write that is still due.
    let patches = cluster.put(pod("a/p", "node0")).put(node(7)).take_patches();
    assert!(patches.iter().all(|(object, _)| object.is_on_a_pods_path()));
}

#[test]
fn a_zone_decides_nothing() {
    let flags = format!("{FLAGS} --init-ovnkube-controller=c --enable-interconnect");
    let mut zone = Simulation::new(&flags, [egress_node(0), egress_ip("e", "1@gone")]);
    assert_eq!((zone.take_patches(), zone.probed()), (vec![], vec![]));
}

proptest! {
    #![proptest_config(seeded(150))]

    /// Writes land late and in any order, unless their object has changed since they were sent.
    #[test]
    fn no_address_is_ever_in_two_statuses_and_all_end_assigned(
        steps in prop::collection::vec((0..8, 0..3usize, 0..8u8), 1..60),
    ) {
        let (mut cluster, names) = (cluster_of(3, []), ["a", "b", "c"]);
        let mut under_way = [None, None, None];
        for (step, index, bits) in steps {
            let (name, node) = (names[index], format!("node{index}"));
            match step {
                0..3 => {
                    let chosen = (0..3).filter(|bit| bits >> bit & 1 == 1).map(|it| it.to_string());
                    let mut object = egress_ip(name, &Vec::from_iter(chosen).join(" "));
                    object["status"] = cluster.object("EgressIP", name).unwrap_or_default()["status"].take();
                    cluster.put(object);
                    under_way[index] = None;
                }
                3 => drop(cluster.judge(&node, bits % 2 == 0)),
                4 => drop(cluster.edit("Node", &node, readiness(bits % 2 == 0)).judge(&node, true)),
                _ => drop(under_way[index].take().map(|patch| cluster.write(patch))),
            }
            for patch in cluster.take_patches() {
                if let Some(index) = names.iter().position(|it| *it == patch.0.key.name) {
                    under_way[index].get_or_insert(patch);
                }
            }
            let objects = cluster.inputs().cluster.egress_ips.iter();
            let mut seen = BTreeSet::new();
            prop_assert!(objects.flat_map(|it| &it.assignments).all(|it| seen.insert(it.address)));
        }
        for node in ["node0", "node1", "node2"] {
            cluster.judge(node, true).edit("Node", node, readiness(true));
        }
        for patch in under_way.into_iter().flatten() {
            cluster.write(patch);
        }
        let objects = &cluster.settle_writes().inputs().cluster.egress_ips;
        let wanted = BTreeSet::from_iter(objects.iter().flat_map(|it| it.addresses.iter().copied()));
        let mut assigned = Vec::from_iter(objects.iter().flat_map(|it| &it.assignments).map(|it| it.address));
        assigned.sort();
        prop_assert_eq!(assigned, Vec::from_iter(wanted));
    }
}
