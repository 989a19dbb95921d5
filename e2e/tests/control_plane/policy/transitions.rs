//! Checks that no commit opens traffic that both the old and the new policies deny.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, app, network_policy};
use ovnkube_e2e::{ControlPlane, Kind};
use serde_json::{Value, json};

use crate::expect::addresses_of;
use crate::isolation::{missing_sets, open_ports};
use crate::observer::{ByRow, Observer, elements, table};
use crate::sample_cluster::{self, GUARDED, labelled_pod};

/// Enough rows for a change to all of them to take several transactions.
const BULK: usize = 400;

/// Isolates every pod both ways, by a selector that no other `version` has.
fn deny_all(name: &str, version: usize) -> Value {
    let absent = json!({"key": format!("absent{version}"), "operator": "DoesNotExist"});
    let spec = json!({"podSelector": {"matchExpressions": [absent]}, "policyTypes": ["Ingress", "Egress"]});
    network_policy(&format!("{GUARDED}/{name}"), spec)
}

/// Opens port 81 among the pods of app `a`, or port 82 among those of app `b`.
fn within_app(name: &str) -> Value {
    let port = if name == "a" { 81 } else { 82 };
    let rule = json!({"from": [{"podSelector": app(name)}], "ports": [{"port": port}]});
    json!({"podSelector": app(name), "ingress": [rule]})
}

fn add_pod(plane: &ControlPlane, name: &str) -> Result<()> {
    let key = format!("{GUARDED}/{name}");
    plane.api.create(&labelled_pod(&key, "node0", &name[..1]))?;
    addresses_of(plane, &key).map(drop)
}

fn check(rows: &ByRow<Value>) -> Result<()> {
    for direction in ["to-lport", "from-lport"] {
        let open = open_ports(rows, GUARDED, direction);
        ensure!(open.is_empty(), "{open:?} are open for {direction}");
    }
    let missing = missing_sets(rows);
    ensure!(missing.is_empty(), "ACLs name {missing:?}");
    let named = |name, reference: &Value| &rows[name][reference[1].as_str().unwrap_or_default()];
    let groups = table(rows, "Port_Group").map(|(_, group)| (group["name"].as_str(), group));
    let groups = HashMap::<_, _>::from_iter(groups);
    for (_, acl) in table(rows, "ACL") {
        // An ACL applies to the port group that its match names, whichever group holds the ACL.
        let text = acl["match"].as_str().unwrap_or_default();
        if let Some(group) = groups.get(&text.rsplit('@').next()) {
            for (port, prefix) in [("dst==81 ", "guarded_a"), ("dst==82 ", "guarded_b")] {
                let subjects = elements(&group["ports"]).iter();
                let mut names =
                    subjects.map(|port| named("Logical_Switch_Port", port)["name"].to_string());
                ensure!(
                    !text.contains(port)
                        || names.all(|name| name.contains(prefix) || name.contains("ANCHOR-")),
                    "{text} applies to another app's pods"
                );
            }
        }
    }
    Ok(())
}

/// Checks every commit until the database is right, and returns how many there were.
fn follow(plane: &ControlPlane, observer: &mut Observer) -> Result<usize> {
    sample_cluster::converge(plane)?;
    let mut commits = 0;
    observer.replay(|_, rows| {
        commits += 1;
        check(rows)
    })?;
    Ok(commits)
}

#[test]
fn pods_stay_isolated_through_edits_new_pods_and_restarts() -> Result<()> {
    let plane = ControlPlane::start()?;
    let api = &plane.api;
    plane.add_node(0)?;
    api.create(&objects::namespace(GUARDED))?;
    api.create(&deny_all("deny", 0))?;
    api.create(&network_policy("guarded/flip", within_app("a")))?;
    let flip = |name| {
        api.patch(
            Kind::NETWORK_POLICY,
            "guarded/flip",
            &json!({"spec": within_app(name)}),
        )
    };
    let mut observer = Observer::connect(&plane.ovn.nb)?;
    let mut controller = sample_cluster::start(&plane, &[])?;
    for version in 1..=10 {
        flip(["a", "b"][version % 2])?;
        api.patch(
            Kind::NETWORK_POLICY,
            "guarded/deny",
            &deny_all("deny", version),
        )?;
        add_pod(&plane, &format!("{}{version}", ["a", "b"][version % 2]))?;
    }
    ensure!(follow(&plane, &mut observer)? >= 10);

    // While no controller runs, the isolating policy is replaced, and more policies change than one
    // batch holds.
    let bulk = |index: usize, version| {
        let peer = json!({"podSelector": app(&format!("peer{index}-{version}"))});
        let spec = json!({"podSelector": app(&format!("app{index}-{version}")), "ingress": [{"from": [peer]}]});
        (format!("{GUARDED}/bulk{index}"), spec)
    };
    controller.kill()?;
    api.delete(Kind::NETWORK_POLICY, "guarded/deny")?;
    for (key, spec) in (0..BULK).map(|index| bulk(index, 0)) {
        api.create(&network_policy(&key, spec))?;
    }
    api.create(&deny_all("successor", 11))?;
    flip("b")?;
    controller.restart()?;
    ensure!(
        follow(&plane, &mut observer)? > 2,
        "the epoch and one batch"
    );

    // The same again, as a backlog that a paused controller finds when it resumes.
    controller.pause()?;
    for (key, spec) in (0..BULK).map(|index| bulk(index, 1)) {
        api.patch(Kind::NETWORK_POLICY, &key, &json!({"spec": spec}))?;
    }
    api.create(&deny_all("deny", 12))?;
    api.delete(Kind::NETWORK_POLICY, "guarded/successor")?;
    flip("a")?;
    controller.resume()?;
    ensure!(follow(&plane, &mut observer)? > 1);

    // Creating and deleting pods changes only ports and set members, never an ACL.
    add_pod(&plane, "a99")?;
    api.delete(Kind::POD, "guarded/a2")?;
    sample_cluster::converge(&plane)?;
    let mut changed = observer.changed_tables()?.concat();
    changed.sort();
    changed.dedup();
    changed.retain(|table| table != "NB_Global");
    assert_eq!(
        changed,
        [
            "Address_Set",
            "Logical_Switch",
            "Logical_Switch_Port",
            "Port_Group"
        ]
    );
    Ok(())
}
