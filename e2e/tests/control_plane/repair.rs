//! The northbound database is repaired after any damage, and is otherwise not written to.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use ovnkube_e2e::{ControlPlane, Daemon, Dump, Kind, Relay, Run, objects, program, scratch_dir};
use serde_json::{Value, json};

use crate::damage::{self, filled_columns};
use crate::expect::{add_pod, addresses_of, wait_for_event};
use crate::isolation::open_ports;
use crate::observer::{Observer, elements, entry, table};
use crate::sample_cluster::{
    self, IN_SYNC, converge, count_in_log, rows, versions, wait_for_more, wait_for_rows,
};
use crate::southbound::{ensure_northd_commits, with_northd_paused};

fn populated(plane: ControlPlane) -> Result<(ControlPlane, Daemon, Dump)> {
    let controller = sample_cluster::start(&plane, &["--loglevel=5"])?;
    sample_cluster::populate(&plane)?;
    let right = converge(&plane)?;
    Ok((plane, controller, right))
}

/// A row's filled columns and map keys. Rows with the same shape are damaged only once.
fn shape(row: &Value) -> Vec<String> {
    let describe = |(column, datum): (&String, &Value)| {
        let keyed = datum[0] == "map" && column != "vips";
        let keys = elements(datum)
            .iter()
            .filter(|_| keyed)
            .map(|pair| &pair[0]);
        format!("{column}{}", keys.cloned().collect::<Value>())
    };
    filled_columns(row).map(describe).collect()
}

#[test]
fn every_column_of_every_kind_of_row_is_repaired() -> Result<()> {
    let (mut plane, controller, right) = populated(ControlPlane::with_northd()?)?;
    ensure_northd_commits(&plane)?;
    let before = versions(&plane)?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let kinds: BTreeSet<_> = (right.0.keys())
        .flat_map(|name| table(&nb.rows, name).map(move |(_, row)| (name, shape(row))))
        .collect();
    let mut repairs = Vec::new();
    for (name, kind) in kinds {
        let damage_in_every_way = |plane: &mut ControlPlane| {
            for turn in 0.. {
                // Look the row up again, since a recreated row has another UUID.
                nb.commits()?;
                let row = table(&nb.rows, name).find(|(_, row)| shape(row) == kind);
                let (uuid, _) = row.context("a kind of row is gone")?;
                let Some(damage) = damage::of_row(&nb, name, uuid).into_iter().nth(turn) else {
                    break;
                };
                let what = json!(damage);
                let start = Instant::now();
                nb.transact(damage).context(what.clone())?;
                wait_for_rows(&plane.ovn, &right).context(what.clone())?;
                repairs.push(start.elapsed());
                assert!(nb.commits()?.len() >= 2, "{what} did no harm");
            }
            Ok(())
        };
        with_northd_paused(&mut plane, damage_in_every_way).context(name.clone())?;
    }
    repairs.sort();
    let count = repairs.len();
    let log = controller.log()?;
    assert!(!log.contains("did not take its rows"), "{log}");
    assert!(count > 100, "only {count} repairs were tried");
    println!(
        "{count} repairs: median {:?}, slowest {:?}",
        repairs[count / 2],
        repairs[count - 1]
    );
    assert_eq!(versions(&plane)?, before);
    Ok(())
}

#[test]
fn additions_duplicates_and_a_lost_epoch_are_repaired() -> Result<()> {
    let (plane, _controller, right) = populated(ControlPlane::with_northd()?)?;
    let balancer = right.names("Load_Balancer")[0];
    for command in [
        "set Logical_Switch_Port default_web enabled=false type=localport tag_request=5",
        // ovn-northd leaves this behind when a VLAN is given up.
        "set Logical_Switch_Port breth0_node0 tag=5",
        "set Logical_Router ovn_cluster_router enabled=false",
        "set Logical_Router_Port rtos-node0 enabled=false peer=elsewhere",
        "add Logical_Router_Port rtos-node0 networks \"192.0.2.1/24\"",
        "lrp-set-gateway-chassis rtos-node0 elsewhere",
        "lsp-add node0 default_nobody -- set Logical_Switch_Port default_nobody external_ids:pod=true",
        "lsp-del default_web -- lsp-add node1 default_web",
        &format!("set Load_Balancer {balancer} vips:\"192.0.2.1:80\"=\"192.0.2.2:80\""),
        "create Logical_Switch name=node0",
        "create Logical_Router name=ovn_cluster_router",
        &format!("create Load_Balancer name={balancer}"),
        "clear NB_Global . external_ids -- lsp-del default_web",
        "destroy NB_Global . -- lsp-del default_web",
    ] {
        let words: Vec<&str> = command.split(' ').collect();
        plane.ovn.nbctl(&words)?;
        wait_for_rows(&plane.ovn, &right).context(command.to_owned())?;
    }
    ensure_northd_commits(&plane)?;
    wait_for_rows(&plane.ovn, &right)
}

#[test]
fn a_restart_writes_only_the_epoch_and_keeps_foreign_rows() -> Result<()> {
    let (plane, mut controller, _) = populated(ControlPlane::start()?)?;
    let theirs = [
        "ls-add theirs -- lsp-add theirs their_port -- lr-add their-router",
        "lrp-add their-router their-link 02:00:00:00:00:01 192.0.2.1/24",
        "lrp-add ovn_cluster_router their-uplink 02:00:00:00:00:02 198.51.100.1/24",
        "lsp-add node0 their_vm -- acl-add node0 to-lport 5 udp drop",
        "lr-route-add ovn_cluster_router 203.0.113.0/24 198.51.100.2",
        "--policy=src-ip lr-route-add ovn_cluster_router 10.128.0.64/26 198.51.100.2",
        "lr-route-add ovn_cluster_router 192.0.2.128/25 100.64.0.2",
        "lr-route-add GR_node0 203.0.113.0/24 172.18.0.99 rtoe-GR_node0",
        "lr-nat-add GR_node0 snat 172.18.0.200 10.128.0.64/26",
        "lr-nat-add GR_node0 dnat 172.18.0.201 10.128.0.3",
        "qos-add node0 to-lport 5 udp dscp=4 -- create Chassis_Template_Var chassis=theirs",
        "lr-policy-add ovn_cluster_router 5 udp drop",
        "lr-nat-add their-router snat 192.0.2.1 10.0.0.0/8",
        "lb-add their-balancer 192.0.2.9:80 192.0.2.10:80 -- ls-lb-add node0 their-balancer",
        "pg-add their_group default_web -- create Address_Set name=their_set addresses=192.0.2.7",
        "meter-add their-meter drop 5 pktps",
        "set Logical_Switch_Port default_web external_ids:theirs=yes options:theirs=yes",
        "set Logical_Switch node0 other_config:theirs=yes -- set NB_Global . external_ids:theirs=yes",
    ];
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    for command in theirs {
        plane.ovn.nbctl(&Vec::from_iter(command.split(' ')))?;
    }
    let with_theirs = rows(&plane.ovn)?;
    // Once it has added and removed a pod, the controller has seen all of those changes.
    let pass_a_pod = || {
        add_pod(&plane, "default/passing", "node0")?;
        plane.api.delete(Kind::POD, "default/passing")?;
        wait_for_rows(&plane.ovn, &with_theirs)
    };
    pass_a_pod()?;
    assert_eq!(nb.commits()?.len(), theirs.len() + 2);

    let before = versions(&plane)?;
    let batches = count_in_log(&controller, "committing")?;
    controller.restart()?;
    wait_for_more(&controller, IN_SYNC, 1)?;
    assert_eq!(nb.changed_tables()?, [["NB_Global"]]);
    let (_, global) = table(&nb.rows, "NB_Global")
        .next()
        .context("no NB_Global")?;
    assert_eq!(entry(&global["external_ids"], "theirs"), Some("yes"));
    pass_a_pod()?;
    assert_eq!(versions(&plane)?, before);

    for (kind, key) in [
        (Kind::POD, "default/web"),
        (Kind::NODE, "node0"),
        (Kind::SERVICE, "default/web"),
    ] {
        plane
            .api
            .annotate(kind, key, "example.com/note", Some("irrelevant"))?;
    }
    let before = versions(&plane)?;
    pass_a_pod()?;
    assert_eq!(versions(&plane)?, before);
    assert_eq!(count_in_log(&controller, "committing")?, batches + 4);
    Ok(())
}

#[test]
fn a_wiped_or_restored_database_is_rebuilt_with_the_same_addresses() -> Result<()> {
    let (mut plane, mut controller, _) = populated(ControlPlane::with_northd()?)?;
    let folder = scratch_dir()?;
    let backup = folder.path().join("backup.db");
    let mut client = Command::new(program("ovsdb-client")?);
    fs::write(
        &backup,
        client.args(["backup", &plane.ovn.nb]).run()? + "\n",
    )?;

    plane.add_node(2)?;
    add_pod(&plane, "guarded/late", "node2")?;
    for (kind, key) in [
        (Kind::POD, "default/other"),
        (Kind::POD, "guarded/db"),
        (Kind::NODE, "node1"),
        (Kind::SERVICE, "default/web"),
    ] {
        plane.api.delete(kind, key)?;
    }
    let right = converge(&plane)?;
    let before = versions(&plane)?;
    ensure_northd_commits(&plane)?;
    for contents in [None, Some(&*backup)] {
        with_northd_paused(&mut plane, |plane| {
            plane.databases.replace_nb(contents)?;
            wait_for_rows(&plane.ovn, &right)
        })?;
    }
    controller.ensure_running()?;
    assert_eq!(count_in_log(&controller, "is the leader")?, 1);
    assert_eq!(versions(&plane)?, before);
    Ok(())
}

#[test]
fn a_pod_that_the_database_refuses_fails_alone_until_it_is_taken() -> Result<()> {
    const REFUSED: &str = "default/has-a-name-that-is-too-long-for-this-database";
    let plane = ControlPlane::start()?;
    let folder = scratch_dir()?;
    let convert = |schema: &Value| {
        let file = folder.path().join("schema");
        fs::write(&file, schema.to_string())?;
        let mut client = Command::new(program("ovsdb-client")?);
        client.args(["convert", &plane.ovn.nb]).arg(file).run()
    };
    let usual = Observer::connect(&plane.ovn.nb)?.schema;
    let mut strict = usual.clone();
    strict["tables"]["Logical_Switch_Port"]["columns"]["name"]["type"] =
        json!({"key": {"type": "string", "maxLength": 40}});
    convert(&strict)?;

    // The pods are created before their node, so that they all come in one batch.
    let others: Vec<_> = ('a'..='p').map(|name| format!("default/{name}")).collect();
    for key in others.iter().map(String::as_str).chain([REFUSED]) {
        plane.api.create(&objects::pod(key, "node0"))?;
    }
    plane.add_node(0)?;
    let _controller = sample_cluster::start(&plane, &[])?;
    for key in &others {
        addresses_of(&plane, key)?;
    }
    let message = wait_for_event(&plane, Kind::POD, REFUSED, "NorthboundRefused")?;
    assert!(message.contains("maximum allowed length"), "{message}");
    add_pod(&plane, "default/later", "node0")?;
    assert_eq!(
        plane
            .api
            .list(Kind::EVENT)?
            .iter()
            .filter(|event| event["reason"] == "NorthboundRefused")
            .count(),
        1
    );

    convert(&usual)?;
    addresses_of(&plane, REFUSED)?;
    converge(&plane).map(drop)
}

#[test]
fn a_port_in_flight_is_not_committed_once_its_deny_group_is_deleted() -> Result<()> {
    let plane = ControlPlane::start()?;
    let relay = Relay::in_front_of(&plane.ovn.nb)?;
    let through_relay = format!("--nb-address={}", relay.ovsdb_address());
    let controller = sample_cluster::start(&plane, &[&through_relay, "--loglevel=5"])?;
    sample_cluster::populate(&plane)?;
    converge(&plane)?;

    relay.stall();
    let sent = count_in_log(&controller, "committing")?;
    plane.api.create(&objects::pod("guarded/new", "node0"))?;
    wait_for_more(&controller, "committing", sent)?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    nb.transact([json!({"op": "delete", "table": "Port_Group", "where": []})])?;
    relay.heal();
    addresses_of(&plane, "guarded/new")?;
    converge(&plane)?;
    nb.replay(|_, rows| {
        assert!(!open_ports(rows, sample_cluster::GUARDED, "to-lport").contains("guarded_new"));
        Ok(())
    })?;
    assert_eq!(plane.api.events(Kind::POD, "guarded/new")?.len(), 0);
    Ok(())
}
