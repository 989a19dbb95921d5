//! The cluster manager's part of EgressIP and EgressService, with real probes on loopback.

mod cloud;
pub mod nodes;
mod services;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::{
    ControlPlane, Daemon, Dump, Kind, Ovn, ReservedPort, eventually, eventually_eq, members, scrape,
};
use serde_json::{Value, json};

use self::nodes::Nodes;
use crate::commands;
use crate::election::LONG_LEASE;
use crate::expect::{add_pod, subnets_of, wait_for_event};
use crate::observer::{Observer, table};
use crate::sample_cluster::{self, IN_SYNC, api_relay_and_flag, wait_for_more};

pub const FEATURES: [&str; 2] = ["--enable-egress-ip", "--enable-egress-service"];
const MARK: &str = "k8s.ovn.org/egressip-mark";
const NOBODY_ANSWERS: &str = "no other node answers egress probes";

/// A cluster of `count` nodes that may hold addresses, with no controller yet.
fn cluster(count: u16) -> Result<(ControlPlane, Nodes)> {
    let (plane, nodes) = (ControlPlane::start()?, Nodes::new()?);
    let kinds = [Kind::EGRESS_IP, Kind::EGRESS_SERVICE, Kind::CLOUD_ADDRESS];
    plane.api.install_crds(&kinds)?;
    for index in 0..count {
        plane.api.create(&nodes::egress_node(&plane, index))?;
    }
    Ok((plane, nodes))
}

fn start(plane: &ControlPlane, nodes: &Nodes, flags: &[&str]) -> Result<Daemon> {
    let port = nodes.port_flag();
    sample_cluster::start(
        plane,
        &[&FEATURES[..], &LONG_LEASE, &[&port], flags].concat(),
    )
}

/// An object that selects every pod.
pub fn egress_ip(name: &str, addresses: &[&str]) -> Value {
    let spec = json!({"egressIPs": addresses, "namespaceSelector": {}});
    objects::named(Kind::EGRESS_IP, name).with(json!({"spec": spec}))
}

/// An object as Go ovnkube leaves it.
fn assigned(name: &str, address: &str, node: &str, mark: usize) -> Value {
    egress_ip(name, &[address]).with(json!({
        "metadata": {"annotations": {MARK: mark.to_string()}},
        "status": {"items": [{"egressIP": address, "node": node}]},
    }))
}

/// The node of each assigned address. It fails if two statuses have one address.
pub fn holders(plane: &ControlPlane) -> Result<BTreeMap<String, String>> {
    let mut holders = BTreeMap::new();
    for object in plane.api.list(Kind::EGRESS_IP)? {
        for item in members(&object["status"]["items"]) {
            let text = |field| item[field].as_str().map(str::to_owned).context(field);
            let other = holders.insert(text("egressIP")?, text("node")?);
            ensure!(other.is_none(), "{item} is also on {other:?}");
        }
    }
    Ok(holders)
}

/// The node whose gateway router translates to each egress address. It fails if two do.
pub fn translators(dump: &Dump) -> Result<BTreeMap<String, String>> {
    let mut translators = BTreeMap::new();
    for router in dump.rows("Logical_Router") {
        let node = router["name"]
            .as_str()
            .unwrap_or_default()
            .trim_start_matches("GR_");
        let rules = members(&router["nat"]).iter();
        for rule in rules.filter(|it| it["external_ids"]["k8s.ovn.org/owner-type"] == "EgressIP") {
            let address = rule["external_ip"].as_str().context("no address")?;
            let other = translators.insert(address.to_owned(), node.to_owned());
            ensure!(
                other.as_ref().is_none_or(|it| it == node),
                "{address} is on {node} and {other:?}"
            );
        }
    }
    Ok(translators)
}

/// Waits until the statuses, in the order of the addresses, name these nodes.
fn wait_for_holders(plane: &ControlPlane, wanted: &[&str]) -> Result<()> {
    let nodes = || Ok(Vec::from_iter(holders(plane)?.into_values()));
    eventually_eq("the addresses' nodes", wanted, nodes)
}

fn wait_for_rows(plane: &ControlPlane, ovn: &Ovn) -> Result<()> {
    eventually_eq("the NAT rows", holders(plane)?, || {
        translators(&ovn.dump()?)
    })
}

/// The version of each EgressIP, which any write changes.
fn versions(plane: &ControlPlane) -> Result<BTreeMap<String, Value>> {
    let objects = plane.api.list(Kind::EGRESS_IP)?.into_iter();
    Ok(objects
        .map(|it| (key_of(&it), it["metadata"]["resourceVersion"].clone()))
        .collect())
}

/// Shows that the controller has probed and decided again, and that it wrote to no other object.
fn ensure_nothing_moved(plane: &ControlPlane, before: &BTreeMap<String, Value>) -> Result<()> {
    plane.api.create(&egress_ip("witness", &["172.18.9.9"]))?;
    eventually("a new assignment", || {
        holders(plane)?
            .remove("172.18.9.9")
            .context("there is none")
    })?;
    plane.api.delete(Kind::EGRESS_IP, "witness")?;
    ensure!(versions(plane)? == *before, "{:?}", holders(plane)?);
    Ok(())
}

#[test]
fn addresses_are_balanced_and_marked_and_fail_over_when_a_node_falls_silent() -> Result<()> {
    let (plane, mut nodes) = cluster(3)?;
    let metrics = ReservedPort::reserve()?;
    let flag = format!("--metrics-bind-address={}", metrics.address());
    let controller = start(&plane, &nodes, &[&flag])?;
    add_pod(&plane, "default/a", "node0")?;
    let note = json!({"metadata": {"annotations": {"example.com/note": "kept"}}});
    plane
        .api
        .create(&egress_ip("e1", &["172.18.1.1"]).with(note))?;
    for index in 0..3 {
        controller.wait_for_log(&format!("node node{index} answers egress probes"))?;
    }
    for index in 2..=6 {
        let address = format!("172.18.1.{index}");
        plane
            .api
            .create(&egress_ip(&format!("e{index}"), &[&address]))?;
    }
    let loads = || {
        let holders = holders(&plane)?;
        let load = |node| holders.values().filter(|it| *it == node).count();
        Ok(["node0", "node1", "node2"].map(load))
    };
    eventually_eq("the loads", [2, 2, 2], loads)?;
    eventually_eq("six marks", 6, || {
        let objects = plane.api.list(Kind::EGRESS_IP)?;
        let marks = objects
            .iter()
            .filter_map(|it| it["metadata"]["annotations"][MARK].as_str());
        Ok(BTreeSet::from_iter(marks).len())
    })?;
    let annotations = plane.api.get(Kind::EGRESS_IP, "e1")?["metadata"]["annotations"].take();
    assert_eq!(annotations["example.com/note"], "kept");
    wait_for_rows(&plane, &plane.ovn)?;

    let mut before = holders(&plane)?;
    nodes.silence(0)?;
    eventually_eq("the loads", [0, 3, 3], loads)?;
    wait_for_rows(&plane, &plane.ovn)?;
    let after = holders(&plane)?;
    before.retain(|address, node| after[address] != *node);
    assert_eq!(Vec::from_iter(before.values()), ["node0", "node0"]);
    for (name, value) in [
        ("num_egress_ips", 6.0),
        ("egress_ips_node_unreachable_total", 1.0),
        ("egress_ips_rebalance_total", 2.0),
    ] {
        let series = format!("ovnkube_clustermanager_{name}");
        eventually_eq(name, Some(value), || {
            Ok(scrape(metrics.address())?.remove(&series))
        })?;
    }

    // The node comes back with an agent that listens. It gets only what is new.
    nodes.listen(0)?;
    wait_for_more(&controller, "node node0 answers egress probes", 1)?;
    plane
        .api
        .create(&egress_ip("e7", &["172.18.1.7", "fd00:172:18::7:7"]))?;
    eventually_eq("the loads", [2, 3, 3], loads)
}

#[test]
fn a_take_over_a_restart_a_stall_and_outages_move_nothing() -> Result<()> {
    let (plane, mut nodes) = cluster(3)?;
    for index in 0..4 {
        let (name, address) = (format!("e{index}"), format!("172.18.1.{index}"));
        plane
            .api
            .create(&assigned(&name, &address, "node2", 50_010 + index))?;
    }
    let (before, (relay, through_relay)) = (versions(&plane)?, api_relay_and_flag(&plane)?);

    // Pods do not wait for probes, and a silence of all nodes is taken for the controller's own.
    (0..3).try_for_each(|index| nodes.silence(index))?;
    let mut controller = start(&plane, &nodes, &[&through_relay])?;
    add_pod(&plane, "default/a", "node0")?;
    controller.wait_for_log(NOBODY_ANSWERS)?;
    wait_for_rows(&plane, &plane.ovn)?;
    (0..3).rev().for_each(|index| nodes.revive(index));
    ensure_nothing_moved(&plane, &before).context("after the take-over")?;

    controller.kill()?;
    controller.restart()?;
    ensure_nothing_moved(&plane, &before).context("after a restart")?;

    // Both last longer than a node may be silent.
    let outage = std::time::Duration::from_millis(2500);
    controller.pause()?;
    std::thread::sleep(outage);
    controller.resume()?;
    ensure_nothing_moved(&plane, &before).context("after a stall")?;

    relay.cut();
    let set_ready = |node: &str, status: &str| {
        let conditions = json!({"conditions": [{"type": "Ready", "status": status}]});
        plane
            .api
            .patch_status(Kind::NODE, node, &conditions)
            .map(drop)
    };
    for node in ["node0", "node1", "node2"] {
        set_ready(node, "Unknown")?;
    }
    // Once this node has its subnets, the controller has seen the others' conditions.
    let unready = json!({"status": {"conditions": null}});
    plane
        .api
        .create(&nodes::egress_node(&plane, 3).with(unready))?;
    std::thread::sleep(outage);
    relay.heal();
    subnets_of(&plane, "node3")?;
    plane.api.create(&egress_ip("late", &["172.18.1.9"]))?;
    let message = wait_for_event(&plane, Kind::EGRESS_IP, "late", "NoMatchingNodeFound")?;
    assert!(message.contains("is not Ready"), "{message}");
    plane.api.delete(Kind::EGRESS_IP, "late")?;
    // Other nodes find the API server again before the holder does.
    for node in ["node0", "node1", "node2"] {
        set_ready(node, "True")?;
    }
    ensure_nothing_moved(&plane, &before).context("after an outage of the API server")?;

    set_ready("node2", "False")?;
    eventually_eq(
        "the addresses to leave a node that stays unready",
        [false; 4],
        || {
            Ok(Vec::from_iter(
                holders(&plane)?.values().map(|it| it == "node2"),
            ))
        },
    )
}

/// A machine that is busy enough can stretch any one burst of statuses past its bound, so the test
/// goes on until it has seen a whole one. Applied as they came, they would take several transactions.
#[test]
fn a_fail_over_is_one_transaction_in_a_zone() -> Result<()> {
    const COUNT: usize = 10;
    let (plane, mut nodes) = cluster(2)?;
    for index in 0..COUNT {
        let (name, address) = (format!("e{index}"), format!("172.18.1.{index}"));
        plane
            .api
            .create(&assigned(&name, &address, "node0", 50_000 + index))?;
    }
    let zones = ["--init-master=", "--enable-interconnect"];
    let manager = ["--init-cluster-manager=m", "--nb-address=unix:/nonexistent"];
    let _manager = start(&plane, &nodes, &[zones, manager].concat())?;
    let _zone = start(
        &plane,
        &nodes,
        &[zones[0], zones[1], "--init-ovnkube-controller=c"],
    )?;
    add_pod(&plane, "default/a", "node0")?;
    wait_for_rows(&plane, &plane.ovn)?;

    let (mut observer, mut holder) = (Observer::connect(&plane.ovn.nb)?, 0);
    eventually_eq("the new NAT rows of each transaction", [COUNT], || {
        nodes.revive(1 - holder);
        nodes.silence(holder)?;
        holder = 1 - holder;
        wait_for_holders(&plane, &[format!("node{holder}").as_str(); COUNT])?;
        wait_for_rows(&plane, &plane.ovn)?;
        let commits = observer.commits()?;
        let inserts = commits.iter().map(|it| {
            table(it, "NAT")
                .filter(|(_, row)| row.old.is_none())
                .count()
        });
        Ok(Vec::from_iter(inserts.filter(|it| *it > 0)))
    })
}

#[test]
fn a_refused_address_gets_an_event_and_status_says_why() -> Result<()> {
    let (plane, mut nodes) = cluster(2)?;
    let _controller = start(&plane, &nodes, &[])?;
    nodes.silence(1)?;
    plane
        .api
        .create(&egress_ip("first", &["172.18.1.1", "172.18.1.2"]))?;
    let silent = wait_for_event(&plane, Kind::EGRESS_IP, "first", "NoMatchingNodeFound")?;
    assert!(silent.contains("node1 answers no probe"), "{silent}");
    for (name, address, reason) in [
        ("own", "172.18.0.10", "EgressIPConflict"),
        ("inner", "10.128.0.9", "InvalidEgressIP"),
        ("second", "172.18.1.1", "UnsupportedRequest"),
    ] {
        plane.api.create(&egress_ip(name, &[address]))?;
        let message = wait_for_event(&plane, Kind::EGRESS_IP, name, reason)?;
        assert!(message.starts_with(address), "{message}");
    }
    wait_for_holders(&plane, &["node0"])?;

    let words = format!("status {}", FEATURES.join(" "));
    let status = commands::json(&plane, &words, 1)?;
    let lines = commands::lines(
        &status["egressIPs"],
        &["object", "address", "node", "problem"],
    );
    let lines = Vec::from_iter(
        lines
            .iter()
            .map(|it| it.split([';', ',']).next().unwrap_or(it)),
    );
    let wanted = [
        "first 172.18.1.1 node0",
        "first 172.18.1.2 172.18.1.2 waits for a node to pass a probe",
        "inner 10.128.0.9 10.128.0.9 is not assigned: it is in 10.128.0.0/14",
        "own 172.18.0.10 172.18.0.10 is not assigned: it is an address of node node0",
        "second 172.18.1.1 172.18.1.1 is not assigned: EgressIP first has it",
    ];
    assert_eq!(lines, wanted);
    let (_, text) = commands::run(&plane, &words)?;
    let has_line = |words: &str| {
        text.lines()
            .any(|it| it.split_whitespace().eq(words.split(' ')))
    };
    assert!(has_line("first 172.18.1.1 node0 ok"), "{text}");
    assert!(has_line(&format!("last Event: {silent}")), "{text}");

    plane.api.delete(Kind::EGRESS_IP, "first")?;
    eventually_eq(
        "the heir",
        json!([{"egressIP": "172.18.1.1", "node": "node0"}]),
        || Ok(plane.api.get(Kind::EGRESS_IP, "second")?["status"]["items"].take()),
    )
}

#[test]
fn a_new_leader_voids_its_predecessors_patch_for_a_contested_address() -> Result<()> {
    let (plane, mut nodes) = cluster(1)?;
    nodes.silence(0)?;
    let mut controller = start(&plane, &nodes, &[])?;
    controller.wait_for_log(IN_SYNC)?;
    plane.api.create(&egress_ip("a", &["172.18.1.1"]))?;
    plane.api.create(&egress_ip("b", &["172.18.1.1"]))?;
    for name in ["a", "b"] {
        plane.api.wait_for_annotation(Kind::EGRESS_IP, name, MARK)?;
    }
    controller.kill()?;
    let late = json!({
        "metadata": {"resourceVersion": versions(&plane)?["b"]},
        "status": {"items": [{"egressIP": "172.18.1.1", "node": "node0"}]},
    });
    nodes.revive(0);
    controller.restart()?;
    wait_for_holders(&plane, &["node0"])?;
    let refusal = plane.api.patch(Kind::EGRESS_IP, "b", &late).unwrap_err();
    assert!(
        format!("{refusal:#}").contains("has been modified"),
        "{refusal:#}"
    );
    Ok(())
}
