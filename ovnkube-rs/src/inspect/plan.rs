//! `plan`: the rows that a controller would write for some manifests.

mod ranges;

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use anyhow::Result;
use clap::{Args, ValueEnum};
use serde::Serialize;
use serde_json::{Value, json};

use super::output::{self, Findings};
use super::source::{Source, live_cluster};
use crate::api_server;
use crate::api_server::watch::Kinds;
use crate::config::{Config, FoundRanges};
use crate::objects::cluster::Cluster;
use crate::offline::{PlannedRow, Planner};
use crate::ovn::tables::{Router, RouterPort, Switch, SwitchPort};

const NOTES: &str = "Without -f, it plans for the live cluster's objects. It takes the \
    controller's flags, such as --cluster-subnets and --gateway-mode.\n\n\
    The exit status is 0 if every object can be programmed, 1 if one has a problem, and 2 if there \
    is no answer.";

#[derive(Debug, Args)]
#[command(after_help = NOTES)]
pub(super) struct Arguments {
    #[command(flatten)]
    objects: Source,
    /// Text for people, JSON for scripts, or the topology for Graphviz
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    #[arg(ignore_case = true)]
    output: Format,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
    Dot,
}

#[derive(Serialize)]
struct Answer {
    rows: Vec<PlannedRow>,
    problems: Vec<String>,
    notes: Vec<String>,
}

pub(super) async fn run(arguments: Arguments, config: Config) -> Result<Findings> {
    let (cluster, mut found) = match arguments.objects.manifests()? {
        Some(manifests) => (manifests.cluster()?, FoundRanges::default()),
        None => {
            let (api, cluster) = live_cluster(&config, Kinds::Enabled).await?;
            (cluster, api_server::ranges::read(&config, &api).await?)
        }
    };
    let mut notes = ranges::complete(&mut found, &cluster, &config);
    notes.extend(notes_on_skipped_objects(&cluster));
    let planner = Planner::of(&config, &found, cluster)?;
    let answer = Answer {
        rows: planner.rows(),
        problems: planner.problems().iter().map(ToString::to_string).collect(),
        notes,
    };
    let text = match arguments.output {
        Format::Text => answer.to_string(),
        Format::Json => output::json(&answer)?,
        Format::Dot => graphviz(&answer.rows)?,
    };
    Ok(Findings::new(text, u8::from(!answer.problems.is_empty())))
}

/// Notes on the pods and Services that get no rows, because only a live cluster would schedule them
/// or give them a cluster IP.
fn notes_on_skipped_objects(cluster: &Cluster) -> Vec<String> {
    let pods = (cluster.pods.iter())
        .filter(|pod| !pod.host_network && !pod.finished && cluster.node(&pod.node).is_none())
        .map(|pod| format!("Pod {} has no port: it is on no known Node.", pod.key));
    let services = (cluster.services.iter())
        .filter(|service| service.cluster_ips.is_empty())
        .map(|it| format!("Service {} has no rows: it has no cluster IP.", it.key));
    pods.chain(services).collect()
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in &self.rows {
            writeln!(f, "{} {}  (for {})", row.table, row.name, row.owner)?;
            for (column, value) in row.columns.iter().filter(|(name, _)| **name != "name") {
                writeln!(f, "    {column}: {value}")?;
            }
        }
        writeln!(f, "\n{} rows.", self.rows.len())?;
        (self.notes.iter()).try_for_each(|note| writeln!(f, "Note: {note}"))?;
        (self.problems.iter()).try_for_each(|problem| writeln!(f, "Problem: {problem}"))
    }
}

/// A Graphviz graph of the routers, the switches, the links between them, and every other port.
fn graphviz(rows: &[PlannedRow]) -> Result<String, fmt::Error> {
    let of = |table| rows.iter().filter(move |row| row.table == table);
    let by_name = |table| BTreeMap::from_iter(of(table).map(|row| (row.name.as_str(), row)));
    let (switch_ports, router_ports) = (
        by_name(SwitchPort::TABLE.name),
        by_name(RouterPort::TABLE.name),
    );
    // Graphviz accepts JSON's string quoting.
    let id = |row: &PlannedRow| json!(format!("{} {}", row.table, row.name));
    let mut dot = String::from("graph network {\n    rankdir=LR\n");
    let mut routers = BTreeMap::new();
    for router in of(Router::TABLE.name) {
        let label = json!(router.name);
        writeln!(dot, "    {} [label={label}, shape=hexagon]", id(router))?;
        routers.extend(texts(router, "ports").map(|port| (port, router)));
    }
    for switch in of(Switch::TABLE.name) {
        let (from, label) = (id(switch), json!(switch.name));
        writeln!(dot, "    {from} [label={label}, shape=box]")?;
        for port in texts(switch, "ports").filter_map(|name| switch_ports.get(name)) {
            // An anchor carries no traffic.
            if port.columns.get("enabled") == Some(&Value::Bool(false)) {
                continue;
            }
            let options = port.columns.get("options").unwrap_or(&Value::Null);
            let peer = options["router-port"].as_str().unwrap_or_default();
            if let Some((router, peer)) = routers.get(peer).zip(router_ports.get(peer)) {
                let label = json!(Vec::from_iter(texts(peer, "networks")).join("\n"));
                writeln!(dot, "    {} -- {from} [label={label}]", id(router))?;
            } else {
                let addresses = texts(port, "addresses").flat_map(|it| it.split(' ').skip(1));
                let lines = Vec::from_iter([port.name.as_str()].into_iter().chain(addresses));
                let (to, label) = (id(port), json!(lines.join("\n")));
                writeln!(dot, "    {to} [label={label}]\n    {from} -- {to}")?;
            }
        }
    }
    Ok(dot + "}\n")
}

fn texts<'a>(row: &'a PlannedRow, column: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let values = match row.columns.get(column) {
        Some(Value::Array(values)) => values.as_slice(),
        value => value.map_or(&[][..], std::slice::from_ref),
    };
    values.iter().filter_map(Value::as_str)
}
