//! Writes this process's health report: soon after each change, and regularly to show that it lives.

use std::convert::Infallible;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::Readiness;
use super::health::Roles;
use super::reports::{HealthReport, KEY, ReportedProblem, Reporter, reason};
use crate::api_server::api::{Api, ApiError};
use crate::api_server::lease;
use crate::config::Config;
use crate::objects::patch::PatchMethod;
use crate::report::Report;

/// Half as often as a kubelet renews its own Lease.
const RENEWAL_PERIOD: Duration = Duration::from_secs(20);
/// Long enough for one lost renewal and its retry, and short enough to be named within a minute.
const LEASE_SECONDS: u32 = 45;
/// The least time between two writes.
const MIN_INTERVAL: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// The pause after a refusal that only an administrator can cure.
const REFUSED_PAUSE: Duration = Duration::from_secs(60);
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PROBLEMS: usize = 50;

pub(crate) struct Publisher {
    api: Api,
    collection: String,
    lease_name: String,
    reporter: Reporter,
    /// All but the problems.
    report: HealthReport,
    roles: &'static [&'static str],
}

impl Publisher {
    /// `roles` are those whose problems go into `report`.
    pub fn new(
        api: Api,
        config: &Config,
        reporter: Reporter,
        report: HealthReport,
        roles: &'static [&'static str],
    ) -> Self {
        Self {
            api,
            collection: lease::collection(&config.kubernetes.config_namespace),
            lease_name: reporter.lease_name(&report.name),
            reporter,
            report,
            roles,
        }
    }

    /// `owners` gives the Lease's `ownerReferences`, or `None` while no Lease should be written.
    pub async fn run(
        &self,
        Readiness(mut roles): Readiness,
        owners: impl Fn() -> Option<Value>,
    ) -> Infallible {
        let mut is_failing = false;
        loop {
            sleep(MIN_INTERVAL).await;
            let Some(owners) = owners() else {
                sleep(RETRY_PAUSE).await;
                continue;
            };
            let lease = self.lease(&roles.borrow_and_update(), owners);
            let (cause, pause) = match timeout(WRITE_TIMEOUT, self.write(&lease)).await {
                Ok(Ok(())) => {
                    if std::mem::take(&mut is_failing) {
                        info!("the health report is published again");
                    }
                    let _ = timeout(RENEWAL_PERIOD, roles.changed()).await;
                    continue;
                }
                // The namespace is missing until the first leader has made it.
                Ok(Err(error)) if error.is_not_found() => {
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
                Ok(Err(error)) if error.is_transient() => (Report(&error).to_string(), RETRY_PAUSE),
                Ok(Err(error)) => (Report(&error).to_string(), REFUSED_PAUSE),
                Err(_) => ("the API server is slow to answer".to_owned(), RETRY_PAUSE),
            };
            if !std::mem::replace(&mut is_failing, true) {
                warn!("cannot publish the health report that `status` reads, will retry: {cause}");
            }
            sleep(pause).await;
        }
    }

    /// Deletes the report if that can be done quickly. Otherwise it expires.
    pub async fn withdraw(&self) {
        let _ = timeout(WITHDRAWAL_TIMEOUT, self.api.delete(&self.path())).await;
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection, self.lease_name)
    }

    async fn write(&self, lease: &Value) -> Result<(), ApiError> {
        let (api, path) = (&self.api, self.path());
        match api.patch(&path, &PatchMethod::MergeObject, lease).await {
            Err(error) if error.is_not_found() => {
                (api.patch(&self.collection, &PatchMethod::Create, lease)).await
            }
            outcome => outcome,
        }
    }

    fn lease(&self, roles: &Roles, owners: Value) -> Value {
        let report = HealthReport {
            problems: self.problems(roles),
            ..self.report.clone()
        };
        json!({
            "metadata": {
                "name": self.lease_name,
                "labels": {KEY: self.reporter.label()},
                "annotations": {KEY: json!(report).to_string()},
                "ownerReferences": owners,
            },
            "spec": {
                "holderIdentity": report.name,
                "leaseDurationSeconds": LEASE_SECONDS,
                "renewTime": MicroTime(Timestamp::now()),
            },
        })
    }

    fn problems(&self, roles: &Roles) -> Vec<ReportedProblem> {
        let mut all = Vec::new();
        for (&role, state) in (roles.iter().flatten()).filter(|it| self.roles.contains(it.0)) {
            let not_ready = match role {
                "node" => reason::AGENT_NOT_READY,
                _ => reason::CONTROLLER_NOT_READY,
            };
            all.extend(state.waiting.iter().map(|why| ReportedProblem {
                reason: not_ready.into(),
                message: why.clone(),
                ..ReportedProblem::default()
            }));
            all.extend(state.problems.iter().map(|problem| ReportedProblem {
                reason: problem.reason.into(),
                node: problem.node.clone(),
                message: problem.message.clone(),
                seconds: Some(problem.since.elapsed().as_secs()),
            }));
        }
        if let Some(first_omitted) = all.get(MAX_PROBLEMS) {
            let summary = ReportedProblem {
                reason: first_omitted.reason.clone(),
                message: format!("and {} more; its log has all", all.len() - MAX_PROBLEMS),
                ..ReportedProblem::default()
            };
            all.truncate(MAX_PROBLEMS);
            all.push(summary);
        }
        all
    }
}
