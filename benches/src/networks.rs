//! Many tenants, each with a primary network and two pods, and the cost of one more.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::workload::Workload;
use ovnkube_e2e::{ApiServer, Daemon, Databases, Families, Kind, Usage, product, scratch_dir};
use serde_json::{Value, json};

use crate::cluster::wait_until_idle;
use crate::figures::{Column, Figure};
use crate::observer::{Milestone, Observer};
use crate::requests::{Sender, create, progress};

const FEW: usize = 10;
/// How many networks are added one at a time for each figure.
const SAMPLES: usize = 20;
const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Settings {
    /// How many networks there are in the end
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(50..=4000))]
    networks: u16,
    /// How many nodes their pods are spread over
    #[arg(long, default_value_t = 250, value_parser = clap::value_parser!(u16).range(2..=5000))]
    nodes: u16,
}

/// A tenant's namespace, network and pods. All tenants have the same range.
fn tenant(index: usize, nodes: usize) -> [Value; 4] {
    let name = format!("t{index}");
    let label = json!({"metadata": {"labels": {"k8s.ovn.org/primary-user-defined-network": ""}}});
    let layer3 = json!({"role": "Primary", "subnets": [{"cidr": "10.0.0.0/16", "hostSubnet": 24}]});
    let spec = json!({"spec": {"topology": "Layer3", "layer3": layer3}});
    let pod = |number: usize| {
        let node = Workload::node_name((2 * index + number) % nodes);
        objects::pod(&format!("{name}/p{number}"), &node)
    };
    [
        objects::namespace(&name).with(label),
        objects::named(Kind::USER_DEFINED_NETWORK, &format!("{name}/net")).with(spec),
        pod(0),
        pod(1),
    ]
}

pub fn measure(&Settings { networks, nodes }: &Settings, column: &mut Column) -> Result<()> {
    let (server, databases, logs) = (ApiServer::start(&[])?, Databases::start()?, scratch_dir()?);
    let (api, ovn, networks) = (&server.api, databases.ovn(), usize::from(networks));
    api.install_crds(&[
        Kind::USER_DEFINED_NETWORK,
        Kind::CLUSTER_NETWORK,
        Kind::ATTACHMENT_DEFINITION,
    ])?;
    let sender = Sender::new(api)?;
    let node = |index: u16| objects::node(&Workload::node_name(index.into()), index, Families::V4);
    sender.send_all(
        (0..nodes).map(node).map(create),
        &progress("Nodes", nodes.into())?,
    )?;
    let observer = Observer::start(&sender.runtime, api, &ovn.nb)?;
    let flags = [
        "--init-master=master".to_owned(),
        "--enable-network-segmentation".to_owned(),
        "--gateway-v4-masquerade-subnet=169.254.0.0/17".to_owned(),
        format!("--k8s-kubeconfig={}", api.kubeconfig().display()),
        format!("--nb-address={}", ovn.nb),
        format!("--sb-address={}", ovn.sb),
    ];
    let flags = flags.into_iter().chain(Workload::FLAGS.map(String::from));
    let controller = Daemon::spawn(
        logs.path().join("controller.log"),
        &product("ovnkube-rs")?,
        flags,
    )?;
    let usage = Usage::of(&controller);
    let add = |tenants: Range<usize>| {
        for part in [0..1, 1..4] {
            let objects = (tenants.clone())
                .flat_map(|index| tenant(index, nodes.into())[part.clone()].to_vec());
            sender.send_all(objects.map(create), &indicatif::ProgressBar::hidden())?;
        }
        for (index, pod) in tenants.flat_map(|index| [(index, 0), (index, 1)]) {
            let port = Milestone::PortRow(format!("t{index}.net_t{index}_p{pod}"));
            (observer.wait(&port, TIMEOUT))
                .with_context(|| format!("waited {TIMEOUT:?} for {port:?}"))?;
        }
        anyhow::Ok(())
    };
    let one_more = |column: &mut Column, first: usize, [cpu, time]: [&'static str; 2]| {
        wait_until_idle(&usage)?;
        let (before, started) = (usage.cpu()?, Instant::now());
        (first..first + SAMPLES).try_for_each(|index| add(index..index + 1))?;
        column.record_time(Figure(time, "ms"), started.elapsed() / SAMPLES as u32);
        wait_until_idle(&usage)?;
        column.record_time(Figure(cpu, "ms"), (usage.cpu()? - before) / SAMPLES as u32);
        anyhow::Ok(())
    };
    add(0..FEW)?;
    one_more(
        column,
        FEW,
        [
            "Controller CPU for one more network beside 10",
            "Time to its pods' ports",
        ],
    )?;
    column.record(
        Figure("Peak RSS with 30 networks", "MiB"),
        usage.peak_mebibytes()?,
    );
    add(FEW + SAMPLES..networks - SAMPLES)?;
    one_more(
        column,
        networks - SAMPLES,
        ["The same CPU beside all", "The same time beside all"],
    )?;
    column.record(
        Figure("Peak RSS with all networks", "MiB"),
        usage.peak_mebibytes()?,
    );
    column.record_time(Figure("Controller CPU in all", "s"), usage.cpu()?);

    let switches = ovn.nbctl(&["--bare", "--columns=name", "list", "Logical_Switch"])?;
    let of_nodes = |name: &&str| name.starts_with('t') && name.contains("_net_node");
    let placed = switches.lines().filter(of_nodes).count();
    ensure!(
        placed == 2 * networks,
        "{networks} networks with two pods each are on {placed} nodes"
    );
    column.record_count(Figure("Tenants' node switches", ""), placed);
    Ok(())
}
