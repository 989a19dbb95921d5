//! `diff`: what a start would change in a live northbound database.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::databases;
use super::output::{Findings, Output};
use super::source::Live;
use super::status::Reports;
use crate::api_server::api::ID_NAMESPACE;
use crate::api_server::ranges::stranded;
use crate::api_server::watch::Kinds;
use crate::config::Config;
use crate::controller::northbound::{NorthboundError, Unsupported, inherited_pods};
use crate::networks::{Network, Owner};
use crate::offline::{Projection, plain, plain_columns};
use crate::ovn::connection::ClusterRecord;
use crate::ovn::reconcile::Step;
use crate::report::Report;
use crate::telemetry::reports::Finding;

const NOTES: &str = "Give it the flags that the controller would get. It writes nothing.\n\n\
    The exit status is 0 if a start would change nothing, 1 if it would change something or be \
    refused, and 2 if there is no answer.";

#[derive(Debug, Args)]
#[command(after_help = NOTES)]
pub(super) struct Arguments {
    #[command(flatten)]
    format: Output,
}

#[derive(Default, Serialize)]
struct Answer {
    /// Why a controller would not take this database.
    refusal: Option<String>,
    changes: Vec<Change>,
    /// Why rows that the database holds may not be in force on the nodes.
    lag: Vec<Finding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Insert,
    Update,
    Add,
    Remove,
    Delete,
}

#[derive(Serialize)]
struct Change {
    action: Action,
    table: &'static str,
    row: SmolStr,
    owner: Option<String>,
    /// The set that `member` joins or leaves.
    set: Option<&'static str>,
    member: Option<SmolStr>,
    /// A new row's values, or each changed column's `from` and `to`.
    columns: BTreeMap<&'static str, Value>,
}

pub(super) async fn run(arguments: Arguments, config: Config) -> Result<Findings> {
    let Live {
        api,
        config,
        cluster,
    } = Live::read(&config, Kinds::Enabled).await?;
    let mut northbound = databases::northbound(&config).await?;
    let mut answer = Answer::default();
    if let Ok(reports) = Reports::read(&api, &config).await {
        answer.lag = reports.findings(&config, &cluster);
        answer.lag.retain(Finding::is_lag);
    }
    let id = cluster
        .namespace(ID_NAMESPACE)
        .map(|it| it.revision.uid.clone());
    let id = id.with_context(|| format!("the cluster has no namespace {ID_NAMESPACE}"))?;
    northbound.set_cluster(ClusterRecord::new(id, &config));
    let take_over_check = databases::with_timeout(northbound.check_take_over(&config)).await?;
    let checked = || -> Result<()> {
        take_over_check?;
        northbound.check_cluster(&cluster)?;
        let mut features = northbound.unsupported_features(&cluster, &config);
        if northbound.recorded_pod_ranges().is_none() {
            features.extend(inherited_pods::losses(&cluster, &config));
        }
        Unsupported::check(features).map_err(NorthboundError::from)?;
        Ok(stranded::check(
            &cluster,
            &config,
            northbound.recorded_pod_ranges(),
        )?)
    };
    match checked() {
        Err(refusal) => answer.refusal = Some(Report(&*refusal).to_string()),
        Ok(()) => {
            let network = Arc::new(Network::default_of(&config));
            let projection = Projection::new(
                config,
                cluster,
                &northbound.ports(&network),
                northbound.ovn_release(),
            );
            for (owner, plan) in projection.plans() {
                northbound.reconciler.want(owner.clone(), plan);
            }
            let steps = northbound.reconciler.preview().into_iter();
            answer.changes = steps
                .map(|(owner, step)| Change::new(owner, step))
                .collect();
            answer
                .changes
                .sort_by(|a, b| a.sort_key().cmp(&b.sort_key()));
            answer.changes.dedup_by(|a, b| a.sort_key() == b.sort_key());
        }
    }
    let differs = answer.refusal.is_some() || !answer.changes.is_empty();
    arguments.format.render(&answer, differs.into())
}

impl Change {
    fn new(owner: Option<Owner>, step: Step) -> Self {
        let mut columns = BTreeMap::new();
        let (action, row, membership) = match step {
            Step::Insert(row) => {
                columns = plain_columns(&row);
                (Action::Insert, row.key, None)
            }
            Step::Update(row, edits) => {
                for (column, from, to) in edits {
                    columns.insert(column, json!({"from": plain(&from), "to": plain(&to)}));
                }
                (Action::Update, row, None)
            }
            Step::Delete(row) => (Action::Delete, row, None),
            Step::Add(set, member) => (Action::Add, set.row, Some((set.column, member))),
            Step::Remove(set, member) => (Action::Remove, set.row, Some((set.column, member))),
        };
        let (set, member) = membership.unzip();
        Self {
            action,
            table: row.table.name,
            set: set.map(|column| row.table.columns[column].name),
            row: row.id,
            owner: owner.map(|owner| owner.to_string()),
            member,
            columns,
        }
    }

    fn sort_key(&self) -> impl Ord {
        (self.table, &self.row, self.action, self.set, &self.member)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { table, row, .. } = self;
        let set = self.set.unwrap_or_default();
        let member = self.member.as_deref().unwrap_or_default();
        match self.action {
            Action::Insert => writeln!(f, "+ {table} {row}"),
            Action::Delete => writeln!(f, "- {table} {row}"),
            Action::Update => writeln!(f, "~ {table} {row}"),
            Action::Add => writeln!(f, "~ {table} {row}: {set} + {member}"),
            Action::Remove => writeln!(f, "~ {table} {row}: {set} - {member}"),
        }?;
        for (column, value) in &self.columns {
            match self.action {
                Action::Update => writeln!(f, "    {column}: {} -> {}", value["from"], value["to"]),
                _ => writeln!(f, "    {column}: {value}"),
            }?;
        }
        Ok(())
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in &self.lag {
            writeln!(f, "Rows may not be in force yet. {finding}")?;
        }
        if let Some(refusal) = &self.refusal {
            return writeln!(f, "A start would end with: {refusal}");
        } else if self.changes.is_empty() {
            return writeln!(f, "A start would change nothing.");
        }
        self.changes.iter().try_for_each(|change| change.fmt(f))?;
        let count = |action| self.changes.iter().filter(|it| it.action == action).count();
        writeln!(
            f,
            "\nA start would insert {} rows, update {} and delete {}; sets would gain {} members \
             and lose {}.",
            count(Action::Insert),
            count(Action::Update),
            count(Action::Delete),
            count(Action::Add),
            count(Action::Remove),
        )
    }
}
