//! Starting on what each recorded release stored: see `tests/data/releases/README.md`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::key_of;
use ovnkube_e2e::policy::Evaluator;
use ovnkube_e2e::recording::{Database, Recording, Row, Traced};
use ovnkube_e2e::{ControlPlane, Databases, Kind, Ovn};
use serde_json::{Value, json};

use crate::expect::add_pod;
use crate::observer::{ByRow, Observer, RowChange};
use crate::sample_cluster::{IN_SYNC, rows, wait_for_rows};

/// The rows that must keep their UUID, and the columns that must keep their value. With another
/// row or tunnel key, a port would be unbound for a moment, and its connections would be flushed.
const STABLE_COLUMNS: [(&str, &[&str]); 7] = [
    ("Logical_Switch", &["name"]),
    ("Logical_Router", &["name"]),
    (
        "Logical_Switch_Port",
        &["name", "addresses", "port_security"],
    ),
    ("Logical_Router_Port", &["name", "mac", "networks"]),
    ("Datapath_Binding", &["tunnel_key"]),
    (
        "Port_Binding",
        &["logical_port", "datapath", "tunnel_key", "chassis"],
    ),
    ("Chassis", &["name", "encaps"]),
];

#[test]
fn a_central_cluster_of_each_release_keeps_its_addresses_ports_and_verdicts() -> Result<()> {
    upgrade_each_release("central", 0)
}

/// From 17 nodes on, policies and node ports have other rows.
#[test]
fn so_does_a_central_cluster_of_many_nodes() -> Result<()> {
    upgrade_each_release("central", 16)
}

#[test]
fn a_zone_of_each_release_keeps_its_addresses_ports_and_verdicts() -> Result<()> {
    upgrade_each_release("zone", 0)
}

fn upgrade_each_release(cluster: &str, more_nodes: u16) -> Result<()> {
    let mut releases = 0;
    for entry in fs::read_dir(Recording::releases())? {
        let release = entry?.path();
        if release.is_dir() {
            let folder = release.join(cluster);
            upgrade(&folder, more_nodes)
                .with_context(|| format!("upgrading {}", folder.display()))?;
            releases += 1;
        }
    }
    ensure!(releases > 0, "no release is recorded");
    Ok(())
}

fn upgrade(folder: &Path, more_nodes: u16) -> Result<()> {
    let mut recording = Recording::read(folder)?;
    let mut plane = ControlPlane::start()?;
    recording.create_objects(&plane.api)?;
    (100..100 + more_nodes).try_for_each(|index| plane.add_node(index).map(drop))?;
    recording.insert_rows(&plane.ovn)?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;

    // The recorded Leases are still held, and last longer than this test waits.
    let start = |flags: &String| Recording::start_controller(&plane, flags, &plane.ovn);
    let mut controllers: Vec<_> =
        (recording.controllers.iter().map(start)).collect::<Result<_>>()?;
    (controllers.last().context("there is no controller")?).wait_for_log(IN_SYNC)?;
    ensure_each_commit_is_safe(&recording, nb.commits()?)?;

    plane.databases.start_northd()?;
    ensure_in_sync_with_the_plan(&plane, &recording)?;
    ensure_same_verdicts(&plane.ovn, &recording).context("at the end")?;
    ensure_rows_are_kept(&plane.ovn, &recording).context("at the end")?;
    ensure_new_pods_get_free_addresses(&plane)?;
    ensure_annotations_are_kept(&plane, &recording)?;
    controllers
        .iter_mut()
        .try_for_each(|it| it.ensure_running())
}

/// Replays the commits one by one on a copy, so that ovn-northd processes every intermediate state.
fn ensure_each_commit_is_safe(recording: &Recording, commits: Vec<ByRow<RowChange>>) -> Result<()> {
    let mut copy = Databases::start()?;
    let ovn = copy.ovn();
    recording.insert_rows(&ovn)?;
    copy.start_northd()?;
    ensure_same_verdicts(&ovn, recording).context("with the release's own rows")?;
    let mut writer = Observer::without_monitor(&ovn.nb)?;
    for commit in commits {
        writer.transact(operations(&commit))?;
        if commit.keys().any(|table| table != "NB_Global") {
            ensure_same_verdicts(&ovn, recording)
                .and_then(|()| ensure_rows_are_kept(&ovn, recording))
                .with_context(|| format!("after a commit to {:?}", commit.keys()))?;
        }
    }
    Ok(())
}

fn operations(commit: &ByRow<RowChange>) -> Vec<Value> {
    let mut operations = Vec::new();
    for (table, changes) in commit {
        for (uuid, RowChange { old, new }) in changes {
            let this_row = json!([["_uuid", "==", ["uuid", uuid]]]);
            let mut row = new.as_ref().and_then(Value::as_object).cloned();
            if let Some(row) = &mut row {
                let changed = |column: &str| old.as_ref().is_none_or(|old| !old[column].is_null());
                row.retain(|column, _| column != "_version" && changed(column));
            }
            operations.push(match (old, row) {
                (_, None) => json!({"op": "delete", "table": table, "where": this_row}),
                (None, row) => json!({"op": "insert", "table": table, "uuid": uuid, "row": row}),
                (_, row) => json!({"op": "update", "table": table, "where": this_row, "row": row}),
            });
        }
    }
    operations
}

/// Checks that no verdict has changed. A newly denied path is a failure too, since it would cut
/// established connections.
fn ensure_same_verdicts(ovn: &Ovn, recording: &Recording) -> Result<()> {
    let mut tracer = ovn.tracer(recording.verdicts.len())?;
    let mut changed = Vec::new();
    for recorded in &recording.verdicts {
        let now = Traced::by(&mut tracer, &recorded.port, recorded.probe)?.fate;
        if now != recorded.fate {
            changed.push(format!("{recorded}, but now {now}"));
        }
    }
    ensure!(changed.is_empty(), "{}", changed.join("\n"));
    let dropped = recording.verdicts.iter().filter(|it| it.fate == "dropped");
    ensure!(
        (1..recording.verdicts.len()).contains(&dropped.count()),
        "the recorded verdicts are all alike"
    );
    Ok(())
}

fn ensure_rows_are_kept(ovn: &Ovn, recording: &Recording) -> Result<()> {
    let lasting = |rows: [&[Row]; 2]| -> BTreeSet<String> {
        let describe = |row: &Row| {
            let (table, columns) = STABLE_COLUMNS
                .iter()
                .find(|(table, _)| *table == row.table)?;
            let values = columns.iter().map(|&column| row.columns[column].clone());
            Some(format!("{table} {} {}", row.uuid, Value::from_iter(values)))
        };
        rows.into_iter().flatten().filter_map(describe).collect()
    };
    let (nb, sb) = (Database::northbound(ovn), Database::southbound(ovn));
    let now = lasting([&nb.rows()?, &sb.rows()?]);
    let before = lasting([&recording.nb, &recording.sb]);
    let lost = Vec::from_iter(before.difference(&now));
    ensure!(lost.is_empty(), "gone or changed: {lost:#?}");
    Ok(())
}

/// The rows equal those that the same controller writes to an empty database.
fn ensure_in_sync_with_the_plan(plane: &ControlPlane, recording: &Recording) -> Result<()> {
    let empty = Databases::start()?;
    let flags = (recording.controllers.last()).context("there is no controller")?;
    let own_lease = format!("{flags} --ovn-config-namespace=kube-public");
    let mut controller = Recording::start_controller(plane, &own_lease, &empty.ovn())?;
    controller.wait_for_log(IN_SYNC)?;
    controller.stop()?;
    wait_for_rows(&plane.ovn, &rows(&empty.ovn())?)
}

fn ensure_new_pods_get_free_addresses(plane: &ControlPlane) -> Result<()> {
    let running = Evaluator::of(&plane.api)?;
    for node in ["node0", "win"] {
        for address in add_pod(plane, &format!("default/new-{node}"), node)? {
            let holder = running.pod_at(address.parse()?).map(key_of);
            ensure!(holder.is_none(), "{address} belongs to {holder:?}");
        }
    }
    Ok(())
}

/// An annotation that holds a JSON object may gain keys. Nothing else may change.
fn ensure_annotations_are_kept(plane: &ControlPlane, recording: &Recording) -> Result<()> {
    let parsed = |value: &Value| value.as_str()?.parse::<Value>().ok();
    for kind in [Kind::NODE, Kind::POD] {
        for object in recording.objects.iter().filter(|it| it["kind"] == kind.1) {
            let key = key_of(object);
            let now = &plane.api.get(kind, &key)?["metadata"]["annotations"];
            let annotations = object["metadata"]["annotations"].as_object();
            for (name, old) in annotations.into_iter().flatten() {
                let new = &now[name];
                let both = parsed(new).zip(parsed(old));
                ensure!(
                    new == old || both.is_some_and(|(new, old)| includes(&new, &old)),
                    "{name} of {key} was {old}, and is {new}"
                );
            }
        }
    }
    Ok(())
}

fn includes(new: &Value, old: &Value) -> bool {
    match old.as_object() {
        Some(fields) => fields.iter().all(|(key, old)| includes(&new[key], old)),
        None => new == old,
    }
}
