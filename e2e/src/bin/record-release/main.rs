//! `record-release COMMIT` runs the controller on a small cluster, and writes down what it stored.

mod cluster;
mod probes;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::recording::Recording;
use ovnkube_e2e::{ApiServer, ControlPlane, Daemon, Databases, Run, eventually, program};

fn main() -> Result<()> {
    let commit = (std::env::args().nth(1)).context("usage: record-release COMMIT")?;
    Daemon::keep_quiet();
    let northd = Command::new(program("ovn-northd")?).arg("-V").run()?;
    let northd = northd.lines().next().unwrap_or_default().to_owned();
    let about = [format!("commit {commit}"), northd];
    for (name, zones) in [("central", false), ("zone", true)] {
        let folder = Recording::releases().join(&commit).join(name);
        ensure!(!folder.exists(), "{} exists already", folder.display());
        record(zones)?.write(&folder, &about)?;
        println!("wrote {}", folder.display());
    }
    Ok(())
}

/// With `zones`, each node is a zone, and the databases are those of `node0`.
fn record(zones: bool) -> Result<Recording> {
    let server = ApiServer::start(&[])?;
    let mut plane = ControlPlane::on(&server)?;
    plane.databases.start_northd()?;
    let common = format!(
        "--cluster-subnets={} --k8s-service-cidrs={} --gateway-mode=shared --nodeport",
        plane.families.cluster_subnets(),
        plane.families.service_cidrs()
    );
    // The empty `--init-master=` overrides the role that the harness gives by default.
    let role = |role: &str| format!("--init-master= {role} --enable-interconnect {common}");
    let zone = |node| role(&format!("--init-ovnkube-controller={node} --zone={node}"));
    let flags = match zones {
        true => vec![role("--init-cluster-manager=master"), zone("node0")],
        false => vec![format!("--init-master=master {common}")],
    };
    let start = || -> Result<Vec<Daemon>> {
        let start = |flags: &String| Recording::start_controller(&plane, flags, &plane.ovn);
        flags.iter().map(start).collect()
    };

    let (first_run, other_databases) = (start()?, Databases::start()?);
    let other_zone = zones
        .then(|| Recording::start_controller(&plane, &zone("node1"), &other_databases.ovn()))
        .transpose()?;
    cluster::create(&plane, zones)?;
    drop((first_run, other_zone));

    // The controllers are restarted, because only one that has just started logs that it is in
    // sync.
    let second_run = start()?;
    let writer = second_run.last().context("there is no controller")?;
    writer.wait_for_log("the northbound database is in sync")?;
    plane.ovn.nbctl(&["--wait=sb", "sync"])?;
    if zones {
        eventually("the remote port to be bound", || {
            let ask = ["get", "Port_Binding", "tstor-node1", "chassis"];
            ensure!(plane.ovn.sbctl(&ask)? != "[]");
            Ok(())
        })?;
    }
    // They are killed, so their Leases stay held.
    drop(second_run);
    let verdicts = probes::trace(&plane)?;
    Recording::of(&plane, flags, verdicts)
}
