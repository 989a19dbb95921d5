//! The checks that `ovnkube-rs check` makes on a Linux node.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use tokio::time::timeout;

use super::ovs::Ovs;
use super::{firewall, program};
use crate::config::Config;
use crate::node::{Check, spawn};

const TIMEOUT: Duration = Duration::from_secs(3);

pub(in crate::node) async fn prerequisites(config: &Config) -> Vec<Check> {
    let running = running_programs();
    let runs = |name: &str| match running.contains(name) {
        true => Check::new(name, Ok::<_, String>("it runs".to_owned())),
        false => Check::new(name, Err("no process has this name; start it")),
    };
    let is_root = nix::unistd::geteuid().is_root().then(|| "yes".to_owned());
    let mut checks = vec![
        Check::new("root", is_root.ok_or("the agent and this check need root")),
        tool("nft", &["list", "tables"]).await,
        tool("ovs-ofctl", &["--version"]).await,
        runs("ovs-vswitchd"),
        runs("ovn-controller"),
    ];
    checks.extend(open_vswitch(&config.node.ovs_run_dir).await);
    let firewall = match firewall::blocking_rules().await {
        Ok(blocking_rules) => match blocking_rules.first() {
            Some(blocking_rule) => Err(format!(
                "{}. A running agent tries that itself",
                firewall::advice(blocking_rule)
            )),
            None => Ok("nothing is in the way".to_owned()),
        },
        Err(error) => Err(format!("cannot read it: {error}")),
    };
    checks.push(Check::new("firewall", firewall));
    let kube_proxy = match running.contains("kube-proxy") {
        true => Err("kube-proxy runs here, and its rules compete with ours; remove it"),
        false => Ok("none".to_owned()),
    };
    checks.push(Check::new("kube-proxy process", kube_proxy));
    checks
}

async fn tool(name: &str, arguments: &[&str]) -> Check {
    let outcome = program::run(name, arguments, "").await;
    Check::new(name, outcome.map(|_| "it works".to_owned()))
}

async fn open_vswitch(run_dir: &Path) -> Vec<Check> {
    const DATABASE: &str = "Open vSwitch database";
    let (ovs, task) = Ovs::new(run_dir);
    let _task = spawn(task);
    let facts = ovs.until(|rows| {
        let system_id = rows.setting("system-id").map(str::to_owned);
        Some((system_id, rows.is_userspace()))
    });
    let place = run_dir.display();
    let Ok((system_id, is_userspace)) = timeout(TIMEOUT, facts).await else {
        let advice =
            format!("nothing answers in {place}; start ovsdb-server, or see --ovs-run-dir");
        return vec![Check::new(DATABASE, Err(advice))];
    };
    let datapath = if is_userspace {
        Ok("userspace".to_owned())
    } else if Path::new("/sys/module/openvswitch").exists() {
        Ok("kernel".to_owned())
    } else {
        Err("the kernel's module is not loaded; run `modprobe openvswitch`")
    };
    let no_id = "Open vSwitch has no external_ids:system-id; `ovs-ctl --system-id=random` sets one";
    vec![
        Check::new(DATABASE, Ok::<_, String>(place.to_string())),
        Check::new("system-id", system_id.ok_or(no_id)),
        Check::new("datapath", datapath),
    ]
}

fn running_programs() -> BTreeSet<String> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let names = processes.filter_map(|process| {
        let stat = fs::read_to_string(process.path().join("stat")).ok()?;
        let (name, state) = stat.split_once(" (")?.1.rsplit_once(") ")?;
        (!state.starts_with('Z')).then(|| name.to_owned())
    });
    names.collect()
}
