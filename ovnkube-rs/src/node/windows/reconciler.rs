//! The loop that reconciles the host's HCN objects with the cluster.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tracing::info;

use super::{Agent, AgentError, Readiness, hcn};
use crate::api_server::api::Api;
use crate::api_server::watch::{Scope, Watch};
use crate::node::cni::config_file;
use crate::node::reconcile::{self, Reconciler};
use crate::node::windows_plan::Overlay;
use crate::node::windows_plan::network::{self, Peers};
use crate::node::windows_plan::sandbox::SandboxRecord;
use crate::node::windows_plan::services::{self, HcnChange, LocalNode, ServicePlan};
use crate::objects::annotations::{HYBRID_ROUTER_MAC, HYBRID_SUBNET};
use crate::objects::store::Store;
use crate::objects::{EndpointSlice, Kind, Node, ObjectKey, Service};
use crate::report::Report;

/// The longest time between passes. It bounds how late a lost HCN object or a failure is repaired.
const RECHECK: Duration = Duration::from_secs(5);

pub(super) async fn run(
    agent: Agent,
    readiness_sender: watch::Sender<Readiness>,
) -> Result<(), AgentError> {
    let (node, serves) = (agent.node.clone(), !agent.config.has_kube_proxy);
    let reconciler = HostReconciler {
        nodes: WatchedStore::new(&agent.api, true),
        services: WatchedStore::new(&agent.api, serves),
        slices: WatchedStore::new(&agent.api, serves),
        agent,
        readiness_sender,
        problems: BTreeSet::new(),
    };
    reconcile::run(reconciler, &node).await
}

struct HostReconciler {
    agent: Agent,
    nodes: WatchedStore<Node>,
    services: WatchedStore<Service>,
    slices: WatchedStore<EndpointSlice>,
    readiness_sender: watch::Sender<Readiness>,
    /// What went wrong in this pass.
    problems: BTreeSet<String>,
}

impl Reconciler for HostReconciler {
    const EVENT_REASON: &'static str = "HostNetworkProblem";

    async fn reconcile(&mut self) -> Result<(), AgentError> {
        self.nodes.apply_pending();
        self.services.apply_pending();
        self.slices.apply_pending();
        let health = self.agent.proxy_health.clone();
        let outcome = health.track("HCN objects", self.sync_host()).await;
        outcome.inspect_err(|error| self.report_not_ready(error))
    }

    async fn changed(&mut self) {
        tokio::select! {
            () = self.nodes.changed() => {}
            () = self.services.changed() => {}
            () = self.slices.changed() => {}
            () = self.agent.recheck.notified() => {}
            () = tokio::time::sleep(RECHECK) => {}
        }
    }

    fn take_problems(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.problems)
    }
}

impl HostReconciler {
    async fn sync_host(&mut self) -> Result<(), AgentError> {
        let waiting = |what: String| AgentError::Waiting(what);
        let Agent { name, host, .. } = self.agent.clone();
        if !self.nodes.store.is_listed() {
            return Err(waiting("the API server".to_owned()));
        }
        let node = self
            .nodes
            .store
            .get(&ObjectKey::cluster_scoped(name.clone()));
        let node = (node.cloned()).ok_or_else(|| waiting(format!("kubelet to register {name}")))?;
        let subnet = node.hybrid_subnet.clone()?.ok_or_else(|| {
            waiting(format!(
                "the controller to write {HYBRID_SUBNET} on node {name}"
            ))
        })?;
        let address = network::tunnel_address(&node)
            .ok_or_else(|| waiting(format!("node {name} to have an IPv4 InternalIP")))?;

        let ensured = host.with(move |host| host.networks.ensure(subnet, address));
        let (overlay, network) = ensured.await?;
        let mac = network::router_mac(&network)
            .ok_or_else(|| waiting("Windows to give the network a router MAC".to_owned()))?;
        (self.agent.node).publish([(HYBRID_ROUTER_MAC, Some(mac.to_string()))]);

        let peers = Peers::new(self.nodes.store.iter(), subnet);
        for change in peers.changes(&network) {
            let changed = host.with(move |_| Ok(hcn::change_policy(overlay.id, &change)?));
            self.record_problems(changed.await.err());
        }
        let unplanned = self.agent.acls.borrow().as_ref().err().cloned();
        self.restore_pods(overlay).await?;
        if let Some(awaited) = unplanned {
            // Running pods still need their Services.
            self.report_not_ready(&waiting(awaited));
        } else {
            config_file::write(&self.agent.config.node)?;
            if self.readiness_sender.send_replace(Ok(overlay)) != Ok(overlay) {
                info!("node {name} is ready with subnet {subnet} and router MAC {mac}");
            }
        }
        self.sync_services(overlay, &node, &peers).await
    }

    async fn restore_pods(&mut self, overlay: Overlay) -> Result<(), AgentError> {
        let pods = self.agent.pods.clone();
        // Until the pods are known, every one would seem to be gone.
        pods.all().await;
        let is_current = move |record: &SandboxRecord| {
            let pod = pods.get(&record.pod());
            let network = pod.and_then(|pod| pod.network.clone().ok()?);
            overlay.subnet.contains(record.address.ip())
                && network.is_some_and(|it| it.addresses.contains(&record.address))
        };
        let failures = self.agent.host.with(move |host| {
            host.endpoints.refresh()?;
            Ok(host.restore(&overlay, is_current))
        });
        let failures = failures.await?;
        self.record_problems(failures);
        Ok(())
    }

    async fn sync_services(
        &mut self,
        overlay: Overlay,
        node: &Node,
        peers: &Peers,
    ) -> Result<(), AgentError> {
        let Agent { config, host, .. } = self.agent.clone();
        let (services, slices) = (&self.services.store, &self.slices.store);
        let service_plan = if config.has_kube_proxy {
            let are_programmed_by_us =
                host.with(|host| Ok(services::are_programmed_by_us(&host.endpoints.objects)));
            are_programmed_by_us
                .await?
                .then(|| ServicePlan::empty(overlay))
        } else {
            let local_node = LocalNode {
                node,
                peers,
                node_ports: config.gateway.node_port,
            };
            (services.is_listed() && slices.is_listed())
                .then(|| ServicePlan::new(overlay, &local_node, services.iter(), slices.iter()))
        };
        let Some(service_plan) = service_plan.map(Arc::new) else {
            return Ok(());
        };
        self.problems.extend(service_plan.problems.iter().cloned());

        let plan = service_plan.clone();
        let changes = host.with(move |host| Ok(plan.endpoint_changes(&host.endpoints.objects)));
        self.apply(changes.await?).await;
        let changes = host.with(move |host| {
            host.balancers.refresh()?;
            Ok(service_plan.balancer_changes(&host.endpoints.objects, &host.balancers.objects))
        });
        self.apply(changes.await?).await;
        Ok(())
    }

    async fn apply(&mut self, changes: Vec<HcnChange>) {
        for change in changes {
            let applied = self.agent.host.with(|host| host.apply(change)).await;
            self.record_problems(applied.err());
        }
    }

    fn record_problems(&mut self, failures: impl IntoIterator<Item = AgentError>) {
        let failures = failures.into_iter();
        (self.problems).extend(failures.map(|error| Report(&error).to_string()));
    }

    /// Publishes why the node is not ready yet. A ready node stays ready, because ADD detects a
    /// lost network by itself.
    fn report_not_ready(&self, error: &AgentError) {
        let message = Report(error).to_string();
        self.readiness_sender
            .send_if_modified(|readiness| match readiness {
                Err(reason) => std::mem::replace(reason, message.clone()) != message,
                Ok(_) => false,
            });
    }
}

/// A watch and its store. Without a watch, the store stays empty.
struct WatchedStore<K> {
    watch: Option<Watch<K>>,
    store: Store<K>,
}

impl<K: Kind + PartialEq> WatchedStore<K> {
    fn new(api: &Api, is_needed: bool) -> Self {
        Self {
            watch: is_needed.then(|| Watch::start(api, Scope::All)),
            store: Store::default(),
        }
    }

    /// Waits for the first list, or for a change in a field that the agent uses. Cancel safe.
    async fn changed(&mut self) {
        let Some(watch) = &mut self.watch else {
            return std::future::pending().await;
        };
        let was_listed = self.store.is_listed();
        while self.store.apply(watch.next().await).is_empty() && was_listed {}
    }

    fn apply_pending(&mut self) {
        for change in self.watch.iter_mut().flat_map(Watch::waiting) {
            self.store.apply(change);
        }
    }
}
