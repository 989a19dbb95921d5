//! `check`: whether this host can be a node, or whether the cluster's network carries traffic.

mod connectivity;

use std::fmt;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use serde_json::Value;

use super::databases;
use super::output::{Findings, Output, table};
use crate::api_server::api::Api;
use crate::api_server::client;
use crate::config::Config;
use crate::controller::southbound;
use crate::node::{self, Check, Verdict};
use crate::report::Report;

const NOTES: &str = "Run it on a node as root, with the agent's flags. With --connectivity it runs \
    anywhere, and needs the right to make a namespace with pods in it.\n\n\
    The exit status is 0 if no check failed, 1 if one did, and 2 if there is no answer.";
const KUBE_PROXY: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/kube-proxy";

#[derive(Debug, Args)]
#[command(after_help = NOTES)]
pub(super) struct Arguments {
    /// Send traffic between test pods, through a Service and against a policy; then remove them
    #[arg(long)]
    connectivity: bool,
    #[command(flatten)]
    options: connectivity::ConnectivityOptions,
    #[command(flatten)]
    format: Output,
}

#[derive(Serialize)]
struct Answer {
    checks: Vec<Check>,
}

pub(super) async fn run(
    arguments: Arguments,
    config: Config,
    interrupt: impl Future<Output = ()>,
) -> Result<Findings> {
    let api = client::connect(&config.api_access).map(Api::new);
    let checks = if arguments.connectivity {
        let api = api?;
        let mut checks = arguments.options.run(&api, interrupt).await?;
        checks.extend(kube_proxy(&api).await);
        checks
    } else {
        let mut checks = node::prerequisites(&config).await;
        checks.extend(southbound_servers(&config).await);
        match api {
            Ok(api) => {
                checks.push(api_server(&api).await);
                checks.extend(kube_proxy(&api).await);
            }
            Err(error) => checks.push(Check::new("API server", Err(Report(&error)))),
        }
        checks
    };
    let answer = Answer { checks };
    let failed = answer.count(Verdict::Failed) > 0;
    arguments.format.render(&answer, failed.into())
}

async fn api_server(api: &Api) -> Check {
    let outcome = match api.get::<Value>("/version").await {
        Ok(version) => Ok(version["gitVersion"]
            .as_str()
            .unwrap_or_default()
            .to_owned()),
        Err(error) => Err(Report(&error).to_string()),
    };
    Check::new("API server", outcome)
}

async fn southbound_servers(config: &Config) -> Vec<Check> {
    // A Windows node does not use the southbound database.
    if cfg!(windows) {
        return Vec::new();
    }
    let servers = databases::servers(&southbound::KIND, &config.southbound).await;
    let checks = servers.into_iter().map(|server| {
        let name = format!("southbound database at {}", server.address);
        Check::new(name, server.role.ok_or(server.problem.unwrap_or_default()))
    });
    checks.collect()
}

/// Checks for kube-proxy. `None` if the credentials, such as an agent's, do not allow looking.
async fn kube_proxy(api: &Api) -> Option<Check> {
    let outcome = match api.get::<Value>(KUBE_PROXY).await {
        Ok(set) if set["status"]["desiredNumberScheduled"] != 0 => {
            Err("kube-system/kube-proxy still has pods, whose rules compete with ours; delete it")
        }
        Err(error) if !error.is_not_found() => return None,
        _ => Ok("none".to_owned()),
    };
    Some(Check::new("kube-proxy DaemonSet", outcome))
}

impl Answer {
    fn count(&self, verdict: Verdict) -> usize {
        self.checks.iter().filter(|it| it.result == verdict).count()
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.checks.iter().map(|check| {
            let result = match check.result {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Failed => "FAILED",
            };
            [result.to_owned(), check.check.clone(), check.detail.clone()]
        });
        table(f, ["RESULT", "CHECK", "DETAIL"], rows)?;
        match self.count(Verdict::Failed) {
            0 => writeln!(f, "No check failed."),
            failed => writeln!(f, "{failed} of {} checks failed.", self.checks.len()),
        }
    }
}
