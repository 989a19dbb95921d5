//! The cluster's state with its allocations, and which owners' plans each change makes stale.
//!
//! Like the allocators and planners that it joins, it does no I/O. It is generic over its features,
//! and knows none of them.

mod commit_states;
pub(crate) mod explain;
mod feature;
#[cfg(test)]
mod golden;
mod local_namespaces;
pub(crate) mod status;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::sync::Arc;

use smol_str::SmolStr;

use crate::config::Config;
use crate::ipam::{ExistingPorts, NetworkAddress, NodeAllocator, PodAllocator};
use crate::networks::{Network, NetworkRole, Owner, Subject};
use crate::objects::cluster::{Cluster, ClusterChange, ClusterDelta};
use crate::objects::patch::Patch;
use crate::objects::placement::Placement;
use crate::objects::store::Delta;
use crate::objects::{Node, ObjectId, ObjectKey, Pod};
use crate::ovn::plan::Plan;
use crate::ovn::release::OvnRelease;
use crate::selections::Selections;
use crate::topology::dns_names::InheritedAddresses;
use crate::topology::{Inputs, NodeIndex, records};
pub(crate) use commit_states::{CommitState, CommitStates};
pub(crate) use feature::{Feature, Marks};
pub(crate) use local_namespaces::LocalNamespaces;

#[derive(Debug)]
pub(crate) struct Model<F> {
    state: State,
    features: F,
    changed_nodes: BTreeSet<SmolStr>,
    changed_pods: BTreeSet<ObjectKey>,
    marks: Marks,
    commits: CommitStates,
}

/// What [`Inputs`] borrows. It is a field of its own, so that a feature can read it while mutating itself.
#[derive(Debug)]
struct State {
    config: Arc<Config>,
    cluster: Cluster,
    network: Arc<Network>,
    nodes: NodeAllocator,
    pods: PodAllocator,
    selections: Selections,
    index: NodeIndex,
    inherited: InheritedAddresses,
    ovn: OvnRelease,
}

impl State {
    fn inputs(&self) -> Inputs<'_> {
        Inputs {
            config: &self.config,
            cluster: &self.cluster,
            network: &self.network,
            nodes: &self.nodes,
            pods: &self.pods,
            selections: &self.selections,
            index: &self.index,
            inherited: &self.inherited,
            ovn: self.ovn,
        }
    }
}

impl<F: Feature> Model<F> {
    /// Models the default network. Every kind of `cluster` must be listed, since any address that
    /// it does not show is handed out.
    pub fn new(config: Arc<Config>, cluster: Cluster) -> Self {
        Self::of_network(Network::default_of(&config), config, cluster)
    }

    fn of_network(network: Network, config: Arc<Config>, cluster: Cluster) -> Self {
        // The allocators read the default network's entries of the annotations.
        let NetworkRole::Default = network.role;
        let mut model = Self {
            state: State {
                nodes: NodeAllocator::new(config.clone(), &network),
                pods: PodAllocator::new(config.clone(), &network)
                    .with_reservations(F::reservations()),
                config,
                cluster,
                network: Arc::new(network),
                selections: Selections::default(),
                index: NodeIndex::default(),
                inherited: InheritedAddresses::new(),
                ovn: OvnRelease::default(),
            },
            features: F::default(),
            changed_nodes: BTreeSet::new(),
            changed_pods: BTreeSet::new(),
            marks: Marks::default(),
            commits: CommitStates::default(),
        };
        model.marks.stale.insert(Subject::Network);
        for delta in model.state.cluster.contents() {
            model.handle_delta(delta);
        }
        model
    }

    pub fn inputs(&self) -> Inputs<'_> {
        self.state.inputs()
    }

    pub fn features(&self) -> &F {
        &self.features
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.state.network
    }

    pub fn into_cluster(self) -> Cluster {
        self.state.cluster
    }

    /// Marks stale what depends on the release, since OVN can be upgraded under a running controller.
    pub fn set_ovn_release(&mut self, ovn: OvnRelease) {
        if replace(&mut self.state.ovn, ovn) != ovn {
            let nodes = self.state.index.local_nodes.iter().cloned();
            self.marks.stale.extend(nodes.map(Subject::Node));
            self.features.on_ovn_change(&mut self.marks);
        }
    }

    /// Takes the addresses of DNS names that the database holds from Go ovnkube. They count until
    /// the DNS proxy of every node in this zone is warm.
    pub fn inherit(&mut self, addresses: InheritedAddresses) {
        self.state.inherited = addresses;
    }

    pub fn apply(&mut self, change: impl Into<ClusterChange>) {
        for delta in self.state.cluster.apply(change.into()) {
            self.handle_delta(delta);
        }
    }

    /// The northbound database no longer holds `address`, so a waiting pod may have it.
    pub fn address_released(&mut self, (network, address): NetworkAddress) {
        if network.as_ref() != self.state.network.row_label() {
            return;
        }
        let State { nodes, pods, .. } = &mut self.state;
        if let Some(node) = nodes.node_of(address) {
            self.changed_pods.extend(pods.waiting_on(node).cloned());
            pods.retry_waiting_reservations(node);
        }
    }

    /// Allocates for what has changed, and returns every owner whose plan may now be different.
    pub fn allocate_and_take_stale(&mut self, ports: &impl ExistingPorts) -> BTreeSet<Owner> {
        self.allocate(ports);
        let inputs = self.state.inputs();
        let is_warm = |node: &SmolStr| inputs.dns_proxy_of(node).is_some_and(|it| it.is_warm);
        if !inputs.inherited.is_empty() && inputs.index.local_nodes.iter().all(is_warm) {
            self.state.inherited.clear();
        }
        (self.features).on_allocated(self.state.inputs(), &mut self.marks);
        self.apply_declarations();
        let (state, mut stale) = (&mut self.state, take(&mut self.marks.stale));
        (state.selections).add_affected(&mut stale, &state.cluster, &state.config);
        self.commits.set_pending(&stale);
        BTreeSet::from_iter(stale.into_iter().map(|it| state.network.owner(it)))
    }

    /// All that `owner` wants in the northbound database. An owner of another network wants nothing.
    pub fn plan(&self, owner: &Owner) -> Plan {
        if owner.network != self.state.network.id {
            return Plan::default();
        }
        let mut plan = self.inputs().plan_topology(&owner.subject);
        self.features.plan(&owner.subject, self.inputs(), &mut plan);
        plan
    }

    /// Allocates, and plans every stale owner. For callers that have no database to wait for.
    pub fn plan_stale(&mut self, ports: &impl ExistingPorts) -> Vec<(Owner, Plan)> {
        let mut planned = Vec::new();
        loop {
            for owner in self.allocate_and_take_stale(ports) {
                let plan = self.plan(&owner);
                self.set_commit_state(&owner, CommitState::Committed);
                planned.push((owner, plan));
            }
            if !self.has_stale() {
                return planned;
            }
        }
    }

    /// Whether a change of commit state has left an owner to be planned again.
    pub fn has_stale(&self) -> bool {
        !self.marks.stale.is_empty() || self.state.selections.has_stale()
    }

    /// Records how far the rows of `owner`'s latest plan have got, and notes the writes now due.
    pub fn set_commit_state(&mut self, Owner { subject, .. }: &Owner, state: CommitState) {
        if state == CommitState::Committed {
            self.state.selections.release_retired(subject);
        }
        let inputs = self.state.inputs();
        if let Subject::Feature(..) = subject {
            self.commits.set(subject, state);
            (self.features).on_commit_state(subject, inputs, &self.commits, &mut self.marks);
        } else {
            let is_committed = state == CommitState::Committed;
            (self.marks.writes).extend(records::object_to_write(subject, inputs, is_committed));
        }
    }

    /// The objects that may need a write, since the last call.
    pub fn take_writes(&mut self) -> BTreeSet<ObjectId> {
        take(&mut self.marks.writes)
    }

    /// The write that `object` needs now, given the committed `ports`.
    pub fn patch_for(&self, object: &ObjectId, ports: &impl ExistingPorts) -> Option<Patch> {
        let inputs = self.state.inputs();
        if let Some(key) = object.key_of::<Node>() {
            let node = inputs.cluster.nodes.get(key)?;
            let mut edits = records::node_edits(node, inputs)?;
            self.features.edit_node(node, inputs, ports, &mut edits);
            edits.into_patch(node)
        } else if let Some(key) = object.key_of::<Pod>() {
            let pod = inputs.cluster.pods.get(key)?;
            records::pod_edits(pod, inputs, ports)?.into_patch(pod)
        } else {
            self.features.patch(object, inputs, &self.commits)
        }
    }

    fn allocate(&mut self, ports: &impl ExistingPorts) {
        let State {
            cluster,
            nodes,
            pods,
            ..
        } = &mut self.state;
        let mut changed_pods = take(&mut self.changed_pods);
        pods.sync_tracked_pods(&mut changed_pods, cluster);

        let mut changed_nodes = take(&mut self.changed_nodes);
        let recorded_addresses = |node: &str| {
            let on_node = pods.on_node(node).filter_map(|key| cluster.pods.get(key));
            let annotated = on_node.filter(|pod| pod.annotated_addresses().is_some());
            annotated.flat_map(Pod::proven_ips).copied().collect()
        };
        for node in nodes.update(changed_nodes.clone(), cluster, recorded_addresses) {
            pods.reset_node(&node, nodes.get(&node).is_none());
            changed_pods.extend(pods.on_node(&node).cloned());
            changed_nodes.insert(node.clone());
            self.marks.stale.insert(Subject::Node(node));
        }
        pods.review_reservations(changed_nodes, cluster, nodes);

        pods.update(&mut changed_pods, cluster, nodes, ports);
        let stale = &mut self.marks.stale;
        stale.extend(changed_pods.into_iter().map(Subject::Pod));
        stale.extend(pods.take_reviewed().into_iter().map(Subject::Node));
    }

    fn apply_declarations(&mut self) {
        for (user, selections, release) in self.marks.declared.drain(..) {
            self.state.selections.declare(&user, selections, release);
        }
    }

    fn handle_delta(&mut self, delta: ClusterDelta) {
        // The feature marks into an empty set, so that only its new marks are looked at.
        let earlier = take(&mut self.marks.stale);
        (self.features).on_change(&delta, self.state.inputs(), &mut self.marks);
        let marked = replace(&mut self.marks.stale, earlier);
        self.commits.set_pending(&marked);
        self.marks.stale.extend(marked);
        self.apply_declarations();
        let state = &mut self.state;
        match delta {
            ClusterDelta::Node(delta) => {
                state.selections.note_node(&delta.key.name);
                self.handle_node_delta(delta);
            }
            ClusterDelta::Pod(delta) => drop(self.changed_pods.insert(delta.key)),
            ClusterDelta::Namespace(delta) => {
                let versions = [
                    delta.old.as_deref(),
                    state.cluster.namespaces.get(&delta.key),
                ];
                if versions.iter().flatten().any(|it| it.names_gateways) {
                    self.marks.stale.insert(Subject::Network);
                }
                let [before, after] = versions.map(|it| it.map(|it| it.wants_own_network()));
                if before != after {
                    let pods = state.cluster.pods.in_namespace(&delta.key.name);
                    let new = pods.filter(|pod| pod.proven_ips().is_empty());
                    self.changed_pods.extend(new.map(|pod| pod.key.clone()));
                }
                (state.selections).note_namespace(&delta, &state.cluster, &state.config);
            }
            _ => {}
        }
    }

    fn handle_node_delta(&mut self, Delta { key, old }: Delta<Node>) {
        let State {
            config,
            cluster,
            pods,
            index,
            ..
        } = &mut self.state;
        let stale = &mut self.marks.stale;
        let versions = [old.as_deref(), cluster.nodes.get(&key)];
        let [before, after] =
            versions.map(|node| node.map(|node| (node.chassis_id(), Placement::of(node, config))));
        if before != after {
            self.changed_pods.extend(pods.on_node(&key.name).cloned());
        } else if let [Some(old), Some(new)] = versions
            && old.differs_only_in_labels_or_readiness(new)
        {
            return;
        }
        match after.is_some_and(|(_, placement)| placement == Placement::Local) {
            true => index.local_nodes.insert(key.name.clone()),
            false => index.local_nodes.remove(&key.name),
        };
        let has_switch = after.is_some_and(|(_, placement)| placement.has_switch());
        let rivals = (index.chassis).update(&key.name, versions[1].filter(|_| has_switch));
        stale.extend(rivals.into_iter().map(Subject::Node));
        // Pods are not indexed by node until they are tracked, so a node that enters this zone needs a scan.
        let [was_tracked, is_tracked] = versions.map(|node| pods.tracks_pods_of(node));
        if !was_tracked && is_tracked {
            let on_node = cluster.pods.iter().filter(|pod| pod.node == key.name);
            self.changed_pods.extend(on_node.map(|pod| pod.key.clone()));
        }
        // A pod gets no port while its port's name would be that of this node's localnet port.
        for gateway in versions
            .into_iter()
            .flatten()
            .filter_map(Node::gateway_config)
        {
            let pod = gateway.interface_id.rsplit_once('_');
            let pod = pod.map(|(namespace, name)| ObjectKey::new(namespace, name));
            (self.changed_pods).extend(pod.filter(|pod| cluster.pods.get(pod).is_some()));
        }
        stale.insert(Subject::Node(key.name.clone()));
        self.changed_nodes.insert(key.name);
    }
}
