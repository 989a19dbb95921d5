//! Starts each role once its address ranges are known.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{RunError, RunErrorKind};
use crate::api_server::api::Api;
use crate::api_server::ranges::{self, RangesCache, stranded};
use crate::config::{Config, FoundRanges};
use crate::ovn::database_ports;
use crate::telemetry::{ControllerMetrics, NodeMetrics};
use crate::{controller, node};

/// How long an agent waits for the API server before it starts with the ranges cached on disk.
const API_SERVER_WAIT: Duration = Duration::from_secs(3);
const AWAITING_RANGES: &str = "waiting for the API server to tell the address ranges";

#[derive(Clone)]
pub(super) struct Roles {
    pub config: Arc<Config>,
    pub api: Api,
    pub stop: CancellationToken,
}

impl Roles {
    pub async fn controller(
        self,
        name: SmolStr,
        metrics: ControllerMetrics,
    ) -> Result<(), RunError> {
        metrics.health.not_ready(AWAITING_RANGES);
        let Some(found) = self.find_ranges().await? else {
            return Ok(());
        };
        let config = self.apply_found_ranges(&found)?;
        let ports = async {
            if config.roles.net_controller && config.roles.duties.programs_zone {
                database_ports::open(&config).await;
            }
            pending().await
        };
        let role = controller::run(name, config.clone(), self.api, metrics, self.stop);
        tokio::select! {
            outcome = role => outcome.map_err(RunError::of(RunErrorKind::Controller)),
            never = ports => never,
        }
    }

    pub async fn node(self, name: SmolStr, metrics: NodeMetrics) -> Result<(), RunError> {
        let run = async |config| {
            let (api, stop) = (self.api.clone(), self.stop.clone());
            let role = node::run(name.clone(), config, api, metrics.clone(), stop);
            role.await.map_err(RunError::of(RunErrorKind::Agent))
        };
        if !self.config.defaulted.any() {
            let config = self.apply_found_ranges(&FoundRanges::default())?;
            self.check_running_pods(&name, &config).await?;
            return run(config).await;
        }
        metrics.health.not_ready(AWAITING_RANGES);
        let cache = RangesCache::of(&self.config);
        let mut finding = pin!(self.find_ranges());
        let found = match (timeout(API_SERVER_WAIT, &mut finding).await, cache.load()) {
            (Ok(found), _) => found,
            (Err(_), None) => finding.await,
            (Err(_), Some(cached)) => {
                warn!("the API server does not answer; starting on the ranges that it last gave");
                let changed_ranges = async {
                    match finding.await {
                        Ok(Some(found)) if found == cached => pending().await,
                        other => other,
                    }
                };
                let config = self.apply_found_ranges(&cached)?;
                tokio::select! {
                    outcome = run(config) => return outcome,
                    found = changed_ranges => found,
                }
            }
        };
        let Some(found) = found? else {
            return Ok(());
        };
        let config = self.apply_found_ranges(&found)?;
        self.check_running_pods(&name, &config).await?;
        cache.store(&found);
        run(config).await
    }

    /// Fails if running pods lie outside the configured ranges, since the agent would remove their
    /// routes and masquerading. If the API server does not answer the check is skipped: reaching it
    /// may need the bridge that the agent sets up.
    async fn check_running_pods(&self, node: &SmolStr, config: &Config) -> Result<(), RunError> {
        match timeout(
            API_SERVER_WAIT,
            stranded::list_own_node(&self.api, node, config),
        )
        .await
        {
            Ok(Ok(cluster)) => {
                stranded::check(&cluster, config, None).map_err(RunError::of(RunErrorKind::Ranges))
            }
            _ => {
                warn!("cannot compare the pod ranges with this node's pods; starting all the same");
                Ok(())
            }
        }
    }

    /// `None` if the roles were stopped first.
    async fn find_ranges(&self) -> Result<Option<FoundRanges>, RunError> {
        let finding = ranges::read_with_retries(&self.config, &self.api);
        let found = self.stop.run_until_cancelled(finding).await;
        found
            .transpose()
            .map_err(RunError::of(RunErrorKind::Ranges))
    }

    fn apply_found_ranges(&self, found: &FoundRanges) -> Result<Arc<Config>, RunError> {
        let config = self
            .config
            .with_ranges(found)
            .map_err(RunError::of(RunErrorKind::Config))?;
        let wanted = self.config.defaulted;
        for (flag, wanted, origin) in [
            ("--cluster-subnets", wanted.cluster_subnets, &found.pods),
            ("--k8s-service-cidrs", wanted.service_cidrs, &found.services),
        ] {
            match origin {
                _ if !wanted => {}
                Some(origin) => info!("{flag} is {}, from {}", origin.ranges, origin.source),
                None => {
                    warn!("{flag} is not given and the cluster does not say; using its default")
                }
            }
        }
        Ok(Arc::new(config))
    }
}
