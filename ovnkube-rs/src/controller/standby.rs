//! A controller that keeps its view of the cluster and the database warm, and writes nothing.

#[cfg(test)]
mod tests;

use std::pin::pin;
use std::sync::Arc;

use futures::future::OptionFuture;
use futures::{StreamExt, stream};
use serde_json::json;
use tracing::warn;

use super::leader::Leader;
use super::patches::{ALLOCATION_EPOCH, lacks_allocation};
use crate::backoff::Backoff;
use crate::cluster::api::Api;
use crate::cluster::lease::{Candidate, Term, Victory};
use crate::cluster::state::{Cluster, Watches};
use crate::cluster::{Kind, Node, Pod};
use crate::config::Config;
use crate::connection::{AddressError, Connection};
use crate::ipam::NodeAllocator;
use crate::model::Model;
use crate::northbound::{self, Northbound, NorthboundError};
use crate::placement::Placement;
use crate::report::Report;
use crate::southbound::{self, Southbound};
use crate::telemetry::ControllerMetrics;

/// A cluster manager has neither.
pub(super) struct Databases {
    northbound: Option<Northbound>,
    southbound: Option<Connection>,
}

impl Databases {
    pub fn new(name: &str, config: &Config) -> Result<Self, AddressError> {
        let has_zone = config.roles.duties.programs_zone;
        let northbound =
            has_zone.then(|| Connection::new(&northbound::KIND, &config.northbound, name));
        Ok(Self {
            northbound: northbound.transpose()?,
            southbound: southbound::connection(name, config)?,
        })
    }

    pub fn vet(
        &self,
        config: &Config,
    ) -> impl Future<Output = Result<(), NorthboundError>> + use<> {
        let vetting = self
            .northbound
            .as_ref()
            .map(|northbound| northbound.vet(&config.network));
        async { OptionFuture::from(vetting).await.unwrap_or(Ok(())) }
    }
}

pub(super) struct Standby {
    watches: Watches,
    cluster: Cluster,
    databases: Databases,
    /// Whether another may have led since the watches started.
    has_waited: bool,
    metrics: ControllerMetrics,
}

impl Standby {
    pub fn start(databases: Databases, api: &Api, metrics: ControllerMetrics) -> Self {
        Self {
            databases,
            watches: Watches::start(api),
            cluster: Cluster::default(),
            has_waited: false,
            metrics,
        }
    }

    /// Takes the lease once it is free, unless its holder has left what we cannot take over.
    pub async fn await_lease(
        &mut self,
        candidate: &mut Candidate,
        config: &Config,
    ) -> Result<Victory, NorthboundError> {
        self.has_waited = true;
        loop {
            self.follow_until(candidate.until_free()).await;
            self.follow_until(self.databases.vet(config)).await?;
            if let Some(won) = self.follow_until(candidate.try_acquire()).await {
                return Ok(won);
            }
        }
    }

    /// Takes in one change. Cancel safe.
    async fn follow(&mut self) {
        tokio::select! {
            change = self.watches.next() => drop(self.cluster.apply(change)),
            Some(()) = OptionFuture::from(self.databases.northbound.as_mut().map(Connection::follow)) => {}
        }
        let connected = self
            .databases
            .northbound
            .as_ref()
            .map(Connection::is_connected);
        (self.metrics).assess(connected, self.has_waited && self.cluster.is_listed());
    }

    async fn follow_until<T>(&mut self, end: impl Future<Output = T>) -> T {
        let mut end = pin!(end);
        loop {
            tokio::select! {
                value = &mut end => return value,
                () = self.follow() => {}
            }
        }
    }

    /// Shuts the previous leader out, and then learns all that it did.
    pub async fn take_over(
        mut self,
        config: Arc<Config>,
        api: Api,
        term: Term,
        has_predecessor: bool,
    ) -> Leader {
        self.metrics.set_leading(true);
        if let Some(northbound) = &mut self.databases.northbound {
            northbound.lead(term.clone());
        }
        while !self.cluster.is_listed()
            || !self
                .databases
                .northbound
                .as_ref()
                .is_none_or(Connection::is_fenced)
        {
            self.follow().await;
        }
        if self.has_waited {
            self.catch_up().await;
        }
        if has_predecessor && config.roles.duties.manages_cluster {
            let mut contested = contested_nodes(&self.cluster, &config);
            contested.extend(contested_pods(&self.cluster, &config));
            if !contested.is_empty() {
                let at_once = config.kubernetes.write_concurrency;
                let voiding = stream::iter(contested)
                    .for_each_concurrent(at_once, |path| void_pending_patch(&api, path));
                self.follow_until(voiding).await;
                self.catch_up().await;
            }
        }
        Leader::new(
            Model::new(config, self.cluster),
            self.watches,
            self.databases.northbound,
            self.databases.southbound.map(|connection| {
                Southbound::start(connection, term.clone(), self.metrics.clone())
            }),
            api,
            term,
            self.metrics,
        )
    }

    async fn catch_up(&mut self) {
        self.follow_until(self.watches.catch_up()).await;
        self.watches
            .drain(|change| drop(self.cluster.apply(change)));
    }
}

/// The paths of the nodes for which an earlier leader may have chosen what we are about to hand out.
fn contested_nodes(cluster: &Cluster, config: &Arc<Config>) -> Vec<String> {
    let nodes = cluster.nodes.iter();
    let unserved: Vec<&Node> = nodes
        .filter(|node| lacks_allocation(node, config))
        .collect();
    let mut trial = NodeAllocator::new(config.clone());
    let names = cluster.nodes.iter().map(|node| node.name().clone());
    trial.update(names.collect(), cluster, |_| Vec::new());
    let gets_something = |node: &&Node| {
        trial.get(node.name()).is_some_and(|allocation| {
            allocation.subnets_to_record(node).is_some() || allocation.id_to_record(node).is_some()
        })
    };
    // Nodes that nobody can serve are not written to at every restart.
    if !unserved.iter().any(gets_something) {
        return Vec::new();
    }
    unserved
        .into_iter()
        .map(|node| Node::path(&node.key))
        .collect()
}

/// The same for the pods of hybrid nodes. Other pods' addresses are in their ports first.
fn contested_pods(cluster: &Cluster, config: &Config) -> impl Iterator<Item = String> {
    let is_hybrid = |node: &Node| Placement::of(node, config) == Placement::Hybrid;
    (cluster.pods.iter())
        .filter(|pod| pod.is_on_pod_network() && pod.proven_ips().is_empty())
        .filter(move |pod| cluster.node(&pod.node).is_some_and(is_hybrid))
        .map(|pod| Pod::path(&pod.key))
}

/// A paused leader may yet send what it chose for this object, after we have given that to another.
/// Its patch is conditional on the object's version, so changing that voids it.
async fn void_pending_patch(api: &Api, path: String) {
    let patch = json!({"metadata": {"annotations": {ALLOCATION_EPOCH: format!("{:016x}", fastrand::u64(..))}}});
    let mut backoff = Backoff::default();
    while let Err(error) = api.patch_status_at(&path, &patch).await {
        warn!("cannot mark {path} for a new leader: {}", Report(&error));
        if !error.is_transient() {
            break;
        }
        backoff.wait().await;
    }
}
