//! What the controllers and agents say of their health, read from the API server alone.

use anyhow::{Context, Result};
use foldhash::HashMap;
use smol_str::SmolStr;

use super::leaders;
use crate::api_server::api::Api;
use crate::config::Config;
use crate::objects::cluster::Cluster;
use crate::objects::placement::Placement;
use crate::report::Report;
use crate::telemetry::reports::{self, Finding, Published, Reporter, Selection, reason};

const SILENT: &str = "its agent has stopped reporting; it is dead, paused, or cut off from the API \
    server, or the node is down";
const NEVER_REPORTED: &str = "its agent has not reported, although others do; it is not running, \
    or is of an older release";

pub(in crate::inspect) struct Reports {
    all: Vec<Published>,
    /// Why none could be read.
    refusal: Option<String>,
}

impl Reports {
    /// Lacking the right to read them is no error.
    pub async fn read(api: &Api, config: &Config) -> Result<Self> {
        let (all, refusal) = match reports::read(api, config, Selection::All).await {
            Err(error) if !error.is_transient() => (Vec::new(), Some(Report(&error).to_string())),
            all => (
                all.context("cannot read the cluster (see --kubeconfig)")?,
                None,
            ),
        };
        Ok(Self { all, refusal })
    }

    fn of(&self, reporter: Reporter) -> impl Iterator<Item = &Published> {
        self.all.iter().filter(move |it| it.reporter == reporter)
    }

    /// `config`, with the cluster manager's settings where it has none of its own.
    pub fn complete(&self, config: Config, notes: &mut Vec<String>) -> Config {
        let managers = self.of(Reporter::Controller);
        let settings = managers.filter_map(|it| Some((it.age, it.report.settings.as_ref()?)));
        match settings
            .min()
            .map(|(_, it)| config.with_cluster_settings(it))
        {
            Some(Ok(completed)) => return completed,
            Some(Err(error)) => notes.push(format!("The cluster's settings are not used: {error}")),
            None if config.defaulted.cluster_subnets => {
                notes.push("No controller tells its settings, so defaults are assumed.".to_owned());
            }
            None => {}
        }
        config
    }

    /// The live controllers that compete for this Lease.
    pub(super) fn candidates(&self, election: &str) -> impl Iterator<Item = &SmolStr> {
        let live = self.of(Reporter::Controller).filter(|it| !it.is_expired);
        live.filter(move |it| it.report.election.as_deref() == Some(election))
            .map(|it| &it.report.name)
    }

    /// What the reports do not cover.
    pub(super) fn gap(&self) -> Option<String> {
        let unchecked = match [Reporter::Controller, Reporter::Agent].map(|it| self.of(it).count())
        {
            [0, 0] => "OVN's lag and the nodes' daemons are",
            [0, _] => "The controllers' health is",
            [_, 0] => "The nodes' daemons and tunnels are",
            _ => return None,
        };
        let cause = self.refusal.as_deref().unwrap_or("none is published");
        Some(format!(
            "{unchecked} not checked, for lack of health reports: {cause}."
        ))
    }

    /// The controllers' problems come first, since they often cause the nodes'.
    pub fn findings(&self, config: &Config, cluster: &Cluster) -> Vec<Finding> {
        let mut findings =
            Vec::from_iter(self.of(Reporter::Controller).flat_map(Published::findings));
        let agents = HashMap::from_iter(self.of(Reporter::Agent).map(|it| (&it.report.name, it)));
        for node in cluster.nodes.iter() {
            if !Placement::of(node, config).has_switch() {
                continue;
            }
            let (cause, seconds) = match agents.get(node.name()) {
                Some(agent) if agent.is_expired => (SILENT, Some(agent.age)),
                Some(agent) => {
                    findings.extend(agent.findings());
                    continue;
                }
                // A node that no agent has announced is listed as stuck.
                None if agents.is_empty() || node.chassis_id().is_none() => continue,
                None => (NEVER_REPORTED, None),
            };
            findings.push(Finding {
                object: format!("Node {}", node.name()),
                reason: "AgentSilent".into(),
                cause: cause.to_owned(),
                seconds,
            });
        }
        findings
    }
}

/// A sentence for `explain`, if something keeps the cluster's objects from reaching the nodes.
pub(in crate::inspect) async fn not_in_force(
    api: &Api,
    config: &Config,
    cluster: &Cluster,
) -> Option<String> {
    let reports = Reports::read(api, config).await.ok()?;
    let leaders = leaders::read(api, config, cluster, &reports).await;
    let leaderless = (leaders.into_iter().flatten())
        .filter_map(|it| Some(format!("the leader of the {}: {}", it.of, it.problem?)));
    let findings = reports.findings(config, cluster).into_iter();
    let findings = findings.filter(|it| it.reason != reason::TUNNEL_DOWN);
    let mut causes = leaderless.chain(findings.map(|it| it.to_string()));
    let first = causes.next()?;
    let others = match causes.count() {
        0 => String::new(),
        count => format!(" `status` lists {count} more."),
    };
    Some(format!(
        "This verdict may not be in force yet: {first}.{others}"
    ))
}
