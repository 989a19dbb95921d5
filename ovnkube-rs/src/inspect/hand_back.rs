//! `hand-back`: our part of the way back to Go ovnkube.
//!
//! Go ovnkube deletes our policies' port groups as it starts, so that none can keep a revoked rule
//! open. While the marker, a NetworkPolicy, exists, it leaves them. They then hold until it has
//! written its own, and this command removes them.

mod awaited;
mod rows;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Args, Subcommand};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::source::live_cluster;
use super::{Findings, databases};
use crate::api_server::api::Api;
use crate::api_server::client;
use crate::api_server::watch::Kinds;
use crate::config::Config;
use crate::controller::northbound::{self, Northbound};
use crate::objects::admin_policy::AdminKind;
use crate::objects::cluster::Cluster;
use crate::objects::{Kind, NetworkPolicy, ObjectKey};
use crate::ovn::names::HAND_BACK_MARKER;
use crate::ovn::rows::joined;

const NOTES: &str = "docs/migration.md gives the order of the steps. Each can be run again.\n\n\
    The exit status is 0 if the step is done, 1 if it was not safe and nothing was changed, and 2 if \
    there is no answer.";
/// Go ovnkube ignores an AdminNetworkPolicy with a higher one.
const GOS_LAST_PRIORITY: u16 = 99;
/// Go ovnkube fills a group just after it has created it, so all must look complete twice, this far
/// apart.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Args)]
#[command(after_help = NOTES)]
pub(super) struct Arguments {
    #[command(subcommand)]
    step: Step,
}

#[derive(Debug, Subcommand)]
enum Step {
    /// Before Go ovnkube starts: keep our policies in force until it has written its own
    Begin {
        /// Go on although Go ovnkube will not enforce some objects
        #[arg(long)]
        force: bool,
    },
    /// On each node, between our agent's end and the start of Go ovnkube's: release the egress addresses
    #[cfg(target_os = "linux")]
    Addresses,
    /// For each northbound database: wait until Go ovnkube has written its rows, and remove ours
    Database {
        /// How long to wait for Go ovnkube
        #[arg(long, value_name = "SECONDS", default_value_t = 600)]
        timeout: u32,
        /// When the time is up, go on although Go ovnkube has no rows for some objects
        #[arg(long)]
        force: bool,
    },
    /// On each node, once Go ovnkube's agent is ready there: remove our rules from the host
    #[cfg(target_os = "linux")]
    Node,
    /// After the last database: undo `begin`
    End,
}

pub(super) async fn run(arguments: Arguments, config: Config) -> Result<Findings> {
    match arguments.step {
        Step::Begin { force } => begin(&config, force).await,
        #[cfg(target_os = "linux")]
        Step::Addresses => {
            crate::node::release_egress_addresses().await?;
            Ok(done("Start Go ovnkube's agent on this host."))
        }
        Step::Database { timeout, force } => {
            database(&config, Duration::from_secs(timeout.into()), force).await
        }
        #[cfg(target_os = "linux")]
        Step::Node => Ok(match crate::node::hand_back().await? {
            true => done("This host has none of our rules."),
            false => refused("Go ovnkube's agent has not started on this host yet", &[]),
        }),
        Step::End => match connect(&config)?.delete(&marker_path()).await {
            Err(error) if !error.is_not_found() => Err(error.into()),
            _ => Ok(done("The hand-back has ended.")),
        },
    }
}

fn done(text: &str) -> Findings {
    Findings::new(format!("{text}\n"), 0)
}

fn refused(why: &str, objects: &[String]) -> Findings {
    let objects = joined(objects.iter().map(|it| format!("  {it}\n")), "");
    Findings::new(format!("Nothing was changed. {why}.\n{objects}"), 1)
}

fn connect(config: &Config) -> Result<Api> {
    Ok(Api::new(client::connect(&config.api_access)?))
}

fn marker_path() -> String {
    NetworkPolicy::path(&ObjectKey::new(HAND_BACK_MARKER.0, HAND_BACK_MARKER.1))
}

async fn begin(config: &Config, force: bool) -> Result<Findings> {
    let (api, cluster) = live_cluster(config, Kinds::InEffect).await?;
    let primary = cluster
        .attachment_definitions
        .iter()
        .filter(|it| it.is_primary());
    let primary =
        Vec::from_iter(primary.map(|it| format!("NetworkAttachmentDefinition {}", it.key)));
    if !primary.is_empty() {
        let why =
            "Go ovnkube cannot take over our primary networks; delete them and their pods first";
        return Ok(refused(why, &primary));
    }
    let unenforced = unenforced_by_go(&cluster);
    if !force && !unenforced.is_empty() {
        let why = "Go ovnkube will not enforce these; change them, or give --force";
        return Ok(refused(why, &unenforced));
    }
    let (namespace, name) = HAND_BACK_MARKER;
    // No pod both has and lacks a label.
    let nobody = ["Exists", "DoesNotExist"].map(|test| json!({"key": name, "operator": test}));
    let marker = json!({
        "metadata": {"name": name},
        "spec": {"podSelector": {"matchExpressions": nobody}, "policyTypes": ["Ingress"]},
    });
    let path = NetworkPolicy::collection_path(namespace);
    match api.create::<IgnoredAny>(&path, &marker).await {
        Err(error) if !error.is_conflict() => Err(error.into()),
        _ => Ok(done(
            "Start Go ovnkube, and run `hand-back database` for each northbound database.",
        )),
    }
}

fn unenforced_by_go(cluster: &Cluster) -> Vec<String> {
    let policies = cluster.all_admin_policies().filter_map(|it| match it.kind {
        AdminKind::ClusterNetworkPolicy => Some(format!("{it}: it does not know the kind")),
        AdminKind::AdminNetworkPolicy if it.spec.priority > GOS_LAST_PRIORITY => {
            Some(format!("{it}: its priority is above {GOS_LAST_PRIORITY}"))
        }
        _ => None,
    });
    let firewalls = cluster.egress_firewalls.iter().filter_map(|it| {
        let problem = it.spec.problems.first()?;
        Some(format!("EgressFirewall {}: {problem}", it.key))
    });
    let services = cluster.services.iter().filter_map(|it| {
        it.source_ranges.as_ref()?;
        Some(format!("Service {}: its loadBalancerSourceRanges", it.key))
    });
    policies.chain(firewalls).chain(services).collect()
}

async fn database(config: &Config, patience: Duration, force: bool) -> Result<Findings> {
    let (api, deadline) = (connect(config)?, Instant::now() + patience);
    if !awaited::exists(&api, &marker_path()).await? {
        return Ok(refused("Run `hand-back begin` first", &[]));
    }
    // With zones the database restarts with Go ovnkube's pod, so it may be away at first.
    let mut northbound = Northbound::new(&northbound::KIND, &config.northbound, "")?;
    let mut was_complete = false;
    loop {
        let next_check = Instant::now() + CHECK_INTERVAL;
        while timeout_at(next_check, northbound.follow()).await.is_ok() {}
        let (actual, is_late) = (northbound.reconciler.actual(), Instant::now() >= deadline);
        if !northbound.is_connected() || !awaited::go_has_started(actual) {
            was_complete = false;
            if !is_late {
                continue;
            }
            ensure!(
                northbound.is_connected(),
                "cannot read the northbound database (see --nb-address)"
            );
            return Ok(refused("Go ovnkube does not lead in this database", &[]));
        }
        let missing = awaited::missing(actual, &api).await?;
        if missing.is_empty() && was_complete || is_late && force {
            break;
        } else if is_late && !missing.is_empty() {
            let why =
                "Go ovnkube has no rows for these; see its log and its flags, or give --force";
            return Ok(refused(why, &missing));
        }
        was_complete = missing.is_empty();
    }
    let mut outcome = Err(anyhow!("it has no address"));
    for endpoint in config.northbound.endpoints() {
        let removal = rows::removal(northbound.reconciler.actual());
        outcome = databases::select(&config.northbound, &endpoint, removal).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome.context("cannot remove our rows from the northbound database")?;
    Ok(done("This database holds only what Go ovnkube maintains."))
}
