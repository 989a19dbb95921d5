//! `status`: who leads, which databases answer, and what is stuck.

mod egress;
mod leaders;
mod stuck;

use std::fmt;
use std::sync::Arc;

use anyhow::Result;
use clap::Args;
use ipnetwork::IpNetwork;
use serde::Serialize;
use smol_str::SmolStr;

use self::egress::Egress;
use self::leaders::Leader;
use self::stuck::{Bindings, Stuck};
use super::databases::{self, ServerStatus};
use super::output::{Findings, Output, table};
use super::source::Live;
use crate::api_server::watch::Kinds;
use crate::config::Config;
use crate::controller::{northbound, southbound};
use crate::features::Model;
use crate::ipam::{NoPorts, Usage};
use crate::objects::Node;
use crate::objects::placement::Placement;
use crate::topology::Inputs;

const NOTES: &str = "Give it the controller's flags. In a cluster of zones it lists every zone, \
    and looks into the databases of the one that --zone names.\n\n\
    The exit status is 0 if all is well, 1 if something is stuck or does not answer, and 2 if \
    the API server cannot be read.";
/// The most stuck objects that the text output lists.
const MAX_SHOWN: usize = 50;

#[derive(Debug, Args)]
#[command(after_help = NOTES)]
pub(super) struct Arguments {
    #[command(flatten)]
    format: Output,
}

#[derive(Serialize)]
struct Status {
    leaders: Vec<Leader>,
    databases: Vec<ServerStatus>,
    nodes: Vec<NodeStatus>,
    #[serde(flatten)]
    egress: Egress,
    stuck: Vec<Stuck>,
}

#[derive(Serialize)]
struct NodeStatus {
    name: SmolStr,
    zone: Option<SmolStr>,
    subnets: Vec<IpNetwork>,
    pods: Option<Usage>,
    chassis: Option<SmolStr>,
}

pub(super) async fn run(arguments: Arguments, config: Config) -> Result<Findings> {
    let Live {
        api,
        mut config,
        cluster,
    } = Live::read(&config, Kinds::InEffect).await?;
    // Act as the cluster manager, so that the pods of every zone are counted.
    config.roles.duties.manages_cluster = true;
    let leaders = leaders::read(&api, &config, &cluster).await?;
    let is_local = |node| Placement::of(node, &config) == Placement::Local;
    let has_databases = !config.network.interconnect || cluster.nodes.iter().any(is_local);

    let (mut databases, mut stuck) = (Vec::new(), Vec::new());
    let (mut northbound, mut bindings) = (None, None);
    if has_databases {
        let (north, south) = tokio::join!(
            databases::servers(&northbound::KIND, &config.northbound),
            databases::servers(&southbound::KIND, &config.southbound),
        );
        let mut unavailable = |error| stuck.push(Stuck::without_database(&error));
        northbound = (databases::northbound(&config)
            .await
            .map_err(&mut unavailable))
        .ok();
        bindings = (Bindings::read(&config, &south).await.map_err(unavailable)).ok();
        databases.extend(north.into_iter().chain(south));
    }

    let mut model = Model::new(Arc::new(config), cluster);
    let owners = match &northbound {
        Some(northbound) => model.allocate_and_take_stale(&northbound.ports(model.network())),
        None => model.allocate_and_take_stale(&NoPorts),
    };
    let inputs = model.inputs();
    for owner in owners {
        let mut plan = model.plan(&owner);
        let warnings = std::mem::take(&mut plan.warnings);
        let programmed =
            (northbound.as_mut()).is_none_or(|it| it.reconciler.want(owner.clone(), plan));
        stuck.extend(Stuck::of(
            &owner.subject,
            inputs,
            warnings,
            programmed,
            bindings.as_ref(),
        ));
    }
    let egress = Egress::read(&model, &mut stuck);
    stuck::add_events(&mut stuck, &api).await;

    let nodes = inputs.cluster.nodes.iter();
    let status = Status {
        nodes: nodes.map(|node| NodeStatus::of(node, inputs)).collect(),
        leaders,
        databases,
        egress,
        stuck,
    };
    arguments
        .format
        .render(&status, (!status.is_healthy()).into())
}

impl NodeStatus {
    fn of(node: &Node, inputs: Inputs) -> Self {
        let network = &inputs.config.network;
        let allocation = inputs.nodes.get(node.name());
        let zone = match network.interconnect {
            true => node.zone.clone(),
            false => Some(network.zone.clone()),
        };
        Self {
            name: node.name().clone(),
            zone: zone.filter(|_| Placement::of(node, inputs.config).has_switch()),
            subnets: allocation.iter().flat_map(|it| it.subnets()).collect(),
            pods: inputs.pods.usage(node, inputs.nodes),
            chassis: node.chassis_id().cloned(),
        }
    }
}

impl Status {
    fn is_healthy(&self) -> bool {
        self.stuck.is_empty()
            && self.leaders.iter().all(|leader| leader.problem.is_none())
            && self.databases.iter().all(|server| server.problem.is_none())
    }
}

fn cell(value: Option<impl ToString>) -> String {
    let text = value.map(|it| it.to_string()).filter(|it| !it.is_empty());
    text.unwrap_or_else(|| "-".to_owned())
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let leaders = self.leaders.iter().map(|leader| {
            let state = leader.problem.as_deref().unwrap_or("ok").to_owned();
            [leader.of.clone(), cell(leader.holder.as_ref()), state]
        });
        table(f, ["LEADER OF", "HOLDER", "STATE"], leaders)?;
        let servers = self.databases.iter().map(|server| {
            let state = cell(server.problem.as_ref().or(server.role.as_ref()));
            [server.database.to_owned(), server.address.clone(), state]
        });
        table(f, ["DATABASE", "ADDRESS", "STATE"], servers)?;
        let nodes = self.nodes.iter().map(|node| {
            let subnets = Vec::from_iter(node.subnets.iter().map(IpNetwork::to_string));
            [
                node.name.to_string(),
                cell(node.zone.as_ref()),
                cell(Some(subnets.join(","))),
                cell(node.pods.map(|it| format!("{}/{}", it.used, it.capacity))),
                cell(node.chassis.as_ref()),
            ]
        });
        table(f, ["NODE", "ZONE", "SUBNETS", "PODS", "CHASSIS"], nodes)?;
        self.egress.fmt(f)?;
        (self.stuck.iter().take(MAX_SHOWN)).try_for_each(|stuck| stuck.fmt(f))?;
        match self.stuck.len() {
            0 => writeln!(f, "Nothing is stuck."),
            1..=MAX_SHOWN => Ok(()),
            all => writeln!(f, "... and {} more; -o json has all.", all - MAX_SHOWN),
        }
    }
}
