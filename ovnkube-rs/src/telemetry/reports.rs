//! Health reports. Each process keeps one in a Lease of its own, as a kubelet does with its
//! heartbeat, so that no watcher of Nodes is woken and the API server is all that a reader needs.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::List;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::api_server::api::{Api, ApiError};
use crate::api_server::lease;
use crate::config::Config;

/// The label that says who reports, and the annotation with the report.
pub(super) const KEY: &str = "k8s.ovn.org/health-report";

/// The reasons that readers of reports tell apart. docs/health.md lists all.
pub(crate) mod reason {
    pub const CONTROLLER_NOT_READY: &str = "ControllerNotReady";
    pub const AGENT_NOT_READY: &str = "AgentNotReady";
    pub const NORTHBOUND_UNREACHABLE: &str = "NorthboundUnreachable";
    pub const SOUTHBOUND_UNREACHABLE: &str = "SouthboundUnreachable";
    pub const NORTHD_BEHIND: &str = "NorthdBehind";
    pub const NODE_BEHIND: &str = "NodeBehind";
    pub const TUNNEL_DOWN: &str = "TunnelDown";

    /// What a leader reports when its changes do not reach the nodes.
    pub const LAG: [&str; 4] = [
        NORTHBOUND_UNREACHABLE,
        SOUTHBOUND_UNREACHABLE,
        NORTHD_BEHIND,
        NODE_BEHIND,
    ];
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Reporter {
    /// It also reports for a zone's controller that runs in the same process and needs no election.
    Agent,
    Controller,
}

impl Reporter {
    pub(super) fn label(self) -> &'static str {
        match self {
            Self::Agent => "node",
            Self::Controller => "controller",
        }
    }

    pub(super) fn lease_name(self, name: &str) -> String {
        format!("ovnkube-{}-{}", self.label(), name.to_lowercase())
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct HealthReport {
    /// The name of the agent's node, or of the controller.
    pub name: SmolStr,
    /// The Lease that a controller competes for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub election: Option<String>,
    /// A cluster manager's [`Config::cluster_settings`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<BTreeMap<String, String>>,
    pub problems: Vec<ReportedProblem>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ReportedProblem {
    pub reason: SmolStr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<SmolStr>,
    pub message: String,
    /// How long it had been known when the report was written. A time of day would depend on the
    /// node's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds: Option<u64>,
}

/// A report as it was read from the API server.
pub(crate) struct Published {
    pub reporter: Reporter,
    pub report: HealthReport,
    /// Seconds since it was written.
    pub age: u64,
    /// Its process is dead, paused, or cut off from the API server.
    pub is_expired: bool,
}

/// A problem with the object that it is about.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Finding {
    /// Such as `Node n1`.
    pub object: String,
    pub reason: SmolStr,
    pub cause: String,
    /// For how long it has been known.
    pub seconds: Option<u64>,
}

#[cfg_attr(
    windows,
    expect(dead_code, reason = "a Windows node's `check` reads no report")
)]
pub(crate) enum Selection<'a> {
    All,
    Controllers,
    Agent(&'a str),
}

pub(crate) async fn read(
    api: &Api,
    config: &Config,
    selection: Selection<'_>,
) -> Result<Vec<Published>, ApiError> {
    let (parameter, selector) = match selection {
        Selection::All => ("labelSelector", KEY.to_owned()),
        Selection::Controllers => {
            let label = Reporter::Controller.label();
            ("labelSelector", format!("{KEY}={label}"))
        }
        Selection::Agent(node) => {
            let name = Reporter::Agent.lease_name(node);
            ("fieldSelector", format!("metadata.name={name}"))
        }
    };
    let query = form_urlencoded::Serializer::new(String::new())
        .append_pair(parameter, &selector)
        .finish();
    let leases = lease::collection(&config.kubernetes.config_namespace);
    let (list, date): (List<Lease>, _) = api.get_dated(&format!("{leases}?{query}")).await?;
    let now = date.unwrap_or_else(Timestamp::now);
    let leases = list.items.into_iter();
    Ok(leases.filter_map(|it| Published::of(it, now)).collect())
}

impl Published {
    /// `None` unless the Lease has a report, and is named after the process that the report names.
    /// Admission can then keep an agent from reporting for another node.
    fn of(lease: Lease, now: Timestamp) -> Option<Self> {
        let (metadata, spec) = (lease.metadata, lease.spec?);
        let report: HealthReport = serde_json::from_str(metadata.annotations?.get(KEY)?).ok()?;
        let is_named = |it: &Reporter| metadata.name == Some(it.lease_name(&report.name));
        let mut reporters = [Reporter::Agent, Reporter::Controller].into_iter();
        // The API server stamps each write, so the writer's clock does not matter.
        let writes = metadata.managed_fields.into_iter().flatten();
        let written = writes.filter_map(|write| Some(write.time?.0)).max();
        let written = written.or(spec.renew_time.map(|time| time.0))?;
        let age = now.as_second() - written.as_second();
        Some(Self {
            reporter: reporters.find(is_named)?,
            report,
            age: age.try_into().unwrap_or(0),
            is_expired: age > spec.lease_duration_seconds?.into(),
        })
    }

    /// An expired report has none, since its problems may be long over.
    pub fn findings(&self) -> impl Iterator<Item = Finding> {
        let problems = self.report.problems.iter().filter(|_| !self.is_expired);
        problems.map(|problem| {
            let object = match (&problem.node, self.reporter) {
                (Some(node), _) => format!("Node {node}"),
                (None, Reporter::Agent) => format!("Node {}", self.report.name),
                (None, Reporter::Controller) => format!("controller {}", self.report.name),
            };
            // The text goes to a terminal.
            let plain = |text: &str| text.replace(char::is_control, " ");
            Finding {
                object: plain(&object),
                reason: plain(&problem.reason).into(),
                cause: plain(&problem.message),
                seconds: problem.seconds.map(|it| it.saturating_add(self.age)),
            }
        })
    }
}

impl Finding {
    pub fn is_lag(&self) -> bool {
        reason::LAG.contains(&self.reason.as_str())
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.reason)?;
        (self.seconds.iter()).try_for_each(|&seconds| write!(f, " for {}", Age(seconds)))?;
        write!(f, ": {}", self.cause)
    }
}

/// Seconds, shown in one unit as kubectl does.
pub(crate) struct Age(pub u64);

impl fmt::Display for Age {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            seconds @ ..120 => write!(f, "{seconds}s"),
            seconds @ 120..7200 => write!(f, "{}m", seconds / 60),
            seconds @ 7200..172_800 => write!(f, "{}h", seconds / 3600),
            seconds => write!(f, "{}d", seconds / 86_400),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read_at(lease_name: &str, now: &str) -> Option<Published> {
        let problem = json!({"reason": "New", "message": "a\u{1b}[2Jb", "seconds": 100});
        let report = json!({"name": "n1", "problems": [problem], "later": true});
        let lease = json!({
            "metadata": {
                "name": lease_name,
                "annotations": {KEY: report.to_string()},
                "managedFields": [{"time": "2030-01-01T00:00:00Z"}],
            },
            "spec": {"renewTime": "2001-01-01T00:00:00.000000Z", "leaseDurationSeconds": 50},
        });
        Published::of(serde_json::from_value(lease).unwrap(), now.parse().unwrap())
    }

    #[test]
    fn a_report_ages_by_the_servers_clock_and_speaks_only_under_its_own_name() {
        let fresh = read_at("ovnkube-node-n1", "2030-01-01T00:00:50Z").unwrap();
        let lines = Vec::from_iter(fresh.findings().map(|it| it.to_string()));
        assert_eq!(lines, ["Node n1: New for 2m: a [2Jb"]);
        let old = read_at("ovnkube-node-n1", "2030-01-01T00:00:51Z").unwrap();
        assert!(old.is_expired && old.findings().next().is_none());
        assert!(read_at("ovnkube-node-n2", "2030-01-01T00:00:00Z").is_none());
    }
}
