//! The controller: stands by until it holds the lease, then leads until it loses it.

mod annotator;
mod leader;
mod observer;
mod patches;
mod standby;
#[cfg(test)]
mod tests;
mod warnings;

use std::sync::Arc;

use smol_str::SmolStr;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::cluster::api::Api;
use crate::cluster::lease::{self, Candidate, Term};
use crate::config::Config;
use crate::connection::AddressError;
use crate::northbound::NorthboundError;
use crate::telemetry::ControllerMetrics;
#[cfg(test)]
pub(crate) use patches::patch_for;
use standby::{Databases, Standby};

/// A zone that is named after the node on which its controller runs can have no other. Thousands of
/// those spare the API server their leases.
fn is_uncontested(Config { roles, network, .. }: &Config) -> bool {
    !roles.duties.manages_cluster && roles.node.as_ref() == Some(&network.zone)
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ControllerError {
    #[error(transparent)]
    Northbound(#[from] NorthboundError),
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("the controller crashed")]
    Crashed(#[source] tokio::task::JoinError),
}

pub(crate) async fn run(
    name: SmolStr,
    config: Arc<Config>,
    api: Api,
    metrics: ControllerMetrics,
    shutdown: CancellationToken,
) -> Result<(), ControllerError> {
    let namespace = config.kubernetes.config_namespace.clone();
    let mut candidate = Candidate::new(
        api.clone(),
        config.election,
        namespace,
        lease::name((!config.roles.duties.manages_cluster).then_some(&config.network.zone)),
        name.clone(),
    );
    let outcome = shutdown
        .run_until_cancelled(serve(&name, &config, &api, &metrics, &mut candidate))
        .await;
    candidate.release().await;
    outcome.unwrap_or(Ok(()))
}

async fn serve(
    name: &str,
    config: &Arc<Config>,
    api: &Api,
    metrics: &ControllerMetrics,
    candidate: &mut Candidate,
) -> Result<(), ControllerError> {
    loop {
        metrics.set_leading(false);
        (metrics.health).not_ready("waiting for the API server and the northbound database");
        let databases = Databases::new(name, config)?;
        // Also keeps a controller that cannot reach the database from taking the lease.
        databases.vet(config).await?;
        if is_uncontested(config) {
            let standby = Standby::start(databases, api, metrics.clone());
            let leader = standby.take_over(config.clone(), api.clone(), Term::UNCONTESTED, false);
            leader.await.lead().await;
            return Ok(());
        }
        // Won before the watches start, the lease leaves them nothing to catch up on.
        let won_at_once = candidate.try_acquire().await;
        let mut standby = Standby::start(databases, api, metrics.clone());
        let won = match won_at_once {
            Some(won) => won,
            None => standby.await_lease(candidate, config).await?,
        };
        info!("{name} is the leader");
        let (term, renewing) = candidate.hold(won);
        // In a task of its own, so that no amount of planning delays a renewal.
        let (config, api) = (config.clone(), api.clone());
        let leading = AbortOnDropHandle::new(tokio::spawn(async move {
            standby
                .take_over(config, api, term, won.has_predecessor)
                .await
                .lead()
                .await;
        }));
        tokio::select! {
            () = renewing => warn!("{name} lost the lease; standing by"),
            Err(crash) = leading => return Err(ControllerError::Crashed(crash)),
        }
    }
}
