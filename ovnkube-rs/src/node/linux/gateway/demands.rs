//! Follows the Services, EndpointSlices and pods, and keeps what they ask of this node.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::FutureExt;
use smol_str::SmolStr;

use super::entrances::{Demands, Entrances, HealthCheck, Here, UdpPath};
use crate::cluster::events::Warning;
use crate::cluster::limit::MOST_WARNINGS;
use crate::cluster::store::Store;
use crate::cluster::watch::{Change, Scope, Watch};
use crate::cluster::{EndpointSlice, ObjectKey, Service};
use crate::config::Config;
use crate::net::Protocol;
use crate::node::linux::Agent;
use crate::node::pods::{Pod, Pods};

pub(super) struct Follower {
    /// A node without a gateway serves only host ports.
    watches: Option<(Watch<Service>, Watch<EndpointSlice>)>,
    pods: Pods,
    pub known: Known,
}

impl Follower {
    pub fn start(agent: &Agent) -> Self {
        let mut known = Known::new(agent.name.clone(), agent.config.clone());
        let watches = (agent.config.gateway.mode).map(|_| {
            (
                Watch::start(&agent.api, Scope::All),
                Watch::start(&agent.api, Scope::All),
            )
        });
        if watches.is_none() {
            known.apply_service(Change::Listed(Vec::new()));
            known.apply_slice(Change::Listed(Vec::new()));
        }
        Self {
            watches,
            pods: agent.pods.clone(),
            known,
        }
    }

    /// Waits until the demands on this node change, which few events in a cluster do. Cancel safe.
    pub async fn changed(&mut self) {
        let before = self.known.version;
        while self.known.version == before {
            self.follow_one().await;
        }
    }

    /// Takes in the events that are waiting, so that a burst costs one pass.
    pub fn catch_up(&mut self) {
        while tokio::task::unconstrained(self.follow_one())
            .now_or_never()
            .is_some()
        {}
    }

    async fn follow_one(&mut self) {
        let known = &mut self.known;
        match &mut self.watches {
            Some((services, slices)) => tokio::select! {
                change = services.next() => return known.apply_service(change),
                change = slices.next() => return known.apply_slice(change),
                () = self.pods.changed() => {}
            },
            None => self.pods.changed().await,
        }
        known.set_pods(self.pods.with_host_ports());
    }
}

pub(super) struct Known {
    node: SmolStr,
    config: Arc<Config>,
    services: Store<Service>,
    /// Only this node's endpoints and those that serve UDP, which are few even in a large cluster.
    slices: Store<EndpointSlice>,
    pods: Option<Vec<Arc<Pod>>>,
    demands: BTreeMap<ObjectKey, Demands>,
    /// Kept event by event: OVN may have used a path that came and went between two passes.
    path_changes: BTreeMap<UdpPath, bool>,
    /// Rises whenever what is asked of this node changes.
    pub version: u64,
}

impl Known {
    pub fn new(node: SmolStr, config: Arc<Config>) -> Self {
        Self {
            node,
            config,
            services: Store::default(),
            slices: Store::default(),
            pods: None,
            demands: BTreeMap::new(),
            path_changes: BTreeMap::new(),
            version: 0,
        }
    }

    /// Until everything has been listed, a rule that nothing asks for may still be needed.
    pub fn is_complete(&self) -> bool {
        self.services.is_listed() && self.slices.is_listed() && self.pods.is_some()
    }

    /// Where two ask for the same frontend, Services come before pods, and then names decide.
    pub fn entrances(&self) -> Entrances {
        let services = self
            .demands
            .values()
            .flat_map(|demands| demands.entrances.iter().cloned());
        let pods = self
            .pods
            .iter()
            .flatten()
            .flat_map(|pod| Here::host_ports_of(pod).0);
        let mut entrances = Entrances::new();
        for (frontend, entrance) in services.chain(pods) {
            entrances.entry(frontend).or_insert(entrance);
        }
        entrances
    }

    pub fn health_checks(&self) -> impl Iterator<Item = (&ObjectKey, HealthCheck)> {
        self.demands
            .iter()
            .filter_map(|(key, demands)| Some((key, demands.health_check?)))
    }

    /// Each path that has come or gone since the last call, and whether it is there now.
    pub fn take_path_changes(&mut self) -> BTreeMap<UdpPath, bool> {
        std::mem::take(&mut self.path_changes)
    }

    pub fn service(&self, key: &ObjectKey) -> Option<&Service> {
        self.services.get(key)
    }

    pub fn pod_warnings(&self) -> impl Iterator<Item = Warning> {
        self.pods.iter().flatten().flat_map(|pod| {
            let warning = |text| {
                Warning::about(
                    &**pod,
                    "InvalidHostIP",
                    format!("hostIP {text:?} is not an address, so its hostPort stays closed"),
                )
            };
            Here::host_ports_of(pod)
                .1
                .into_iter()
                .take(MOST_WARNINGS)
                .map(warning)
        })
    }

    pub fn apply_service(&mut self, change: Change<Service>) {
        self.version += u64::from(!self.services.is_listed());
        for delta in self.services.apply(change) {
            self.reconsider(delta.key);
        }
    }

    pub fn apply_slice(&mut self, change: Change<EndpointSlice>) {
        self.version += u64::from(!self.slices.is_listed());
        let narrow = |mut slice: EndpointSlice| {
            let serves_udp = slice.serves(Protocol::Udp);
            slice
                .endpoints
                .retain(|endpoint| serves_udp || endpoint.node == self.node);
            slice.endpoints.shrink_to_fit();
            if slice.endpoints.is_empty() {
                Err(slice.key)
            } else {
                Ok(slice)
            }
        };
        let change = match change {
            Change::Listed(slices) => Change::Listed(
                slices
                    .into_iter()
                    .filter_map(|slice| narrow(slice).ok())
                    .collect(),
            ),
            Change::Applied(slice) => narrow(slice).map_or_else(Change::Deleted, Change::Applied),
            deletion @ Change::Deleted(_) => deletion,
        };
        let mut services = BTreeSet::new();
        for delta in self.slices.apply(change) {
            let versions = [delta.old.as_deref(), self.slices.get(&delta.key)];
            services.extend(
                versions
                    .into_iter()
                    .filter_map(|slice| slice?.service.clone()),
            );
        }
        for service in services {
            self.reconsider(service);
        }
    }

    pub fn set_pods(&mut self, mut pods: Option<Vec<Arc<Pod>>>) {
        pods.iter_mut()
            .for_each(|pods| pods.sort_by(|a, b| a.key.cmp(&b.key)));
        self.version += u64::from(pods != self.pods);
        self.pods = pods;
    }

    fn reconsider(&mut self, key: ObjectKey) {
        let here = Here {
            node: &self.node,
            config: &self.config,
        };
        let slices: Vec<_> = self
            .slices
            .in_namespace(&key.namespace)
            .filter(|slice| slice.service.as_ref() == Some(&key))
            .collect();
        let demands = self
            .services
            .get(&key)
            .map(|service| here.demands_of(service, &slices));
        let demands = demands.filter(|demands| *demands != Demands::default());
        let before = self.demands.remove(&key);
        self.version += u64::from(before != demands);
        let none = BTreeSet::new();
        let [old, new] =
            [&before, &demands].map(|it| it.as_ref().map_or(&none, |it| &it.udp_paths));
        let changes = old.symmetric_difference(new);
        (self.path_changes).extend(changes.map(|path| (*path, new.contains(path))));
        self.demands.extend(demands.map(|demands| (key, demands)));
    }
}
