//! The leader's probes of ovn-northd and the databases.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::{ControlPlane, Run, eventually, eventually_eq, program};

use crate::commands;
use crate::metrics::ControllerWithMetrics;
use crate::observer::{Observer, table};
use crate::southbound::northd;

/// How often ovn-northd has recomputed its topology, and its flows.
fn recomputes(plane: &mut ControlPlane) -> Result<Vec<String>> {
    let pid = northd(plane)?.pid();
    let socket = format!("--target=/proc/{pid}/cwd/ovn-northd.{pid}.ctl");
    let mut command = Command::new(program("ovn-appctl")?);
    let stats = command.args([&socket, "inc-engine/show-stats"]).run()?;
    let nodes = stats
        .split("Node: ")
        .filter(|it| it.starts_with("northd\n") || it.starts_with("lflow\n"));
    Ok(nodes
        .filter_map(|it| it.lines().nth(1))
        .map(str::to_owned)
        .collect())
}

#[test]
fn an_idle_cluster_notices_a_paused_northd_by_one_write_that_costs_ovn_nothing() -> Result<()> {
    let mut plane = ControlPlane::with_northd()?;
    let controller = ControllerWithMetrics::start(&plane, "master")?;
    let confirmed = ["get", "NB_Global", ".", "sb_cfg"];
    eventually_eq("the first probe's answer", "1", || {
        plane.ovn.nbctl(&confirmed)
    })?;
    let before = recomputes(&mut plane)?;
    ensure!(
        before.len() == 2 && before.iter().all(|it| it.contains("recompute")),
        "{before:?}"
    );
    let mut nb = Observer::connect(&plane.ovn.nb)?;

    northd(&mut plane)?.pause()?;
    assert!(controller.probe("/readyz", 503)?.contains("ovn-northd"));
    let value = |series| controller.value(series)?.context("no such series");
    assert!(value("controller_southbound_lag_seconds")? >= 15.0);
    assert!(value("controller_nb_e2e_timestamp")? >= value("controller_sb_e2e_timestamp")? + 10.0);
    let mut written = Vec::new();
    nb.replay(|commit, _| {
        let changes = commit.keys().flat_map(|name| table(&commit, name));
        let columns = changes.filter_map(|(_, change)| change.old.as_ref()?.as_object());
        written.extend(columns.flat_map(|old| old.keys().cloned()));
        Ok(())
    })?;
    written.retain(|column| column != "_version");
    assert_eq!(written, ["sb_cfg"]);
    eventually("diff to tell", || {
        let lag = &commands::json(&plane, "diff", 0)?["lag"];
        ensure!(lag[0]["reason"] == "NorthdBehind", "{lag}");
        Ok(())
    })?;

    northd(&mut plane)?.resume()?;
    controller.probe("/readyz", 200)?;
    controller.expect("controller_southbound_lag_seconds", 0.0)?;
    assert_eq!(recomputes(&mut plane)?, before);
    assert_eq!(plane.ovn.sbctl(&["get", "SB_Global", ".", "nb_cfg"])?, "1");
    Ok(())
}

#[test]
fn a_paused_northbound_database_is_not_blamed_on_northd() -> Result<()> {
    let mut plane = ControlPlane::with_northd()?;
    let controller = ControllerWithMetrics::start(&plane, "master")?;
    controller.probe("/readyz", 200)?;
    plane.databases.nb.pause()?;
    assert!(
        controller
            .probe("/readyz", 503)?
            .contains("northbound database")
    );
    let log = controller.daemon.log()?;
    assert!(
        log.contains("NorthboundUnreachable") && !log.contains("NorthdBehind"),
        "{log}"
    );
    plane.databases.nb.resume()?;
    controller.probe("/readyz", 200).map(drop)
}
