//! The cluster's state with its allocations, and which owners' plans each change makes stale.
//!
//! Like the allocators and planners that it joins, it does no I/O.

#[cfg(test)]
mod golden;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::net::IpAddr;
use std::sync::Arc;

use smol_str::SmolStr;

use crate::config::Config;
use crate::features::services::depends_on_nodes;
use crate::ipam::{ExistingPorts, NodeAllocator, PodAllocator};
use crate::net::selector::Selector;
use crate::objects::cluster::{Cluster, ClusterChange, ClusterDelta};
use crate::objects::placement::Placement;
use crate::objects::store::Delta;
use crate::objects::{EndpointSlice, HostPort, NetworkPolicy, Node, ObjectKey, Pod};
use crate::ovn::release::OvnRelease;
use crate::topology::{Index, Inputs, Owner};

#[derive(Debug)]
pub(crate) struct Model {
    config: Arc<Config>,
    cluster: Cluster,
    nodes: NodeAllocator,
    pods: PodAllocator,
    index: Index,
    ovn: OvnRelease,
    changed_nodes: BTreeSet<SmolStr>,
    changed_pods: BTreeSet<ObjectKey>,
    /// The Services whose plans a change to a node can change.
    services_on_nodes: BTreeSet<ObjectKey>,
    node_left_zone: bool,
    stale: BTreeSet<Owner>,
}

impl Model {
    /// `cluster` must be complete, since what it does not hold is free to hand out.
    pub fn new(config: Arc<Config>, cluster: Cluster) -> Self {
        let mut model = Self {
            nodes: NodeAllocator::new(config.clone()),
            pods: PodAllocator::new(config.clone()),
            config,
            cluster,
            index: Index::default(),
            ovn: OvnRelease::default(),
            changed_nodes: BTreeSet::new(),
            changed_pods: BTreeSet::new(),
            services_on_nodes: BTreeSet::new(),
            node_left_zone: false,
            stale: BTreeSet::from([Owner::Cluster]),
        };
        for delta in model.cluster.contents() {
            model.note(delta);
        }
        model
    }

    pub fn inputs(&self) -> Inputs<'_> {
        Inputs {
            config: &self.config,
            cluster: &self.cluster,
            nodes: &self.nodes,
            pods: &self.pods,
            index: &self.index,
            ovn: self.ovn,
        }
    }

    /// OVN can be upgraded under a running controller.
    pub fn set_ovn_release(&mut self, ovn: OvnRelease) {
        if replace(&mut self.ovn, ovn) != ovn {
            let nodes = self.index.local_nodes.iter().cloned().map(Owner::Node);
            let services = self.services_on_nodes.iter().cloned().map(Owner::Service);
            self.stale.extend(nodes.chain(services));
        }
    }

    pub fn apply(&mut self, change: impl Into<ClusterChange>) {
        for delta in self.cluster.apply(change.into()) {
            self.note(delta);
        }
    }

    /// The northbound database has let go of `address`, so a waiting pod may have it.
    pub fn address_released(&mut self, address: IpAddr) {
        if let Some(node) = self.nodes.node_of(address) {
            self.changed_pods
                .extend(self.pods.waiting_on(node).cloned());
            self.pods.relieve_overlay(node);
        }
    }

    pub fn into_cluster(self) -> Cluster {
        self.cluster
    }

    /// Allocates for what has changed, and returns every owner whose plan may now be different.
    pub fn settle(&mut self, ports: &impl ExistingPorts) -> BTreeSet<Owner> {
        let mut pods = take(&mut self.changed_pods);
        self.pods.enrol(&mut pods, &self.cluster);

        let had_overlay = self.nodes.has_hybrid();
        let mut reviewed = self.changed_nodes.clone();
        let recorded_addresses = |node: &str| {
            let pods = self
                .pods
                .on_node(node)
                .filter_map(|key| self.cluster.pods.get(key));
            let on_pod_network = pods.filter(|pod| pod.annotated_addresses().is_some());
            on_pod_network.flat_map(Pod::proven_ips).copied().collect()
        };
        for node in self.nodes.update(
            take(&mut self.changed_nodes),
            &self.cluster,
            recorded_addresses,
        ) {
            self.pods.reset_node(&node, self.nodes.get(&node).is_none());
            pods.extend(self.pods.on_node(&node).cloned());
            reviewed.insert(node.clone());
            self.stale.insert(Owner::Node(node));
        }
        if self.nodes.has_hybrid() != had_overlay {
            self.stale.insert(Owner::Cluster);
            reviewed.extend(self.cluster.nodes.iter().map(|node| node.name().clone()));
        }
        self.pods.review_overlay(reviewed);

        self.pods
            .update(&mut pods, &self.cluster, &self.nodes, ports);
        self.stale.extend(pods.into_iter().map(Owner::Pod));
        let reviewed = self.pods.take_reviewed();
        self.stale.extend(reviewed.into_iter().map(Owner::Node));
        (self.index.policies).settle(&mut self.stale, &self.cluster, &self.config);
        self.mark_affected_by_claims();
        self.spread_from_nodes_to_services();
        take(&mut self.stale)
    }

    /// The Services and host ports that may have gained or lost an address to another object.
    fn mark_affected_by_claims(&mut self) {
        let services = self.index.claims.take_affected();
        self.stale.extend(services.into_iter().map(Owner::Service));
        let ports = self.index.claims.take_changed_ports();
        if !ports.is_empty() {
            let is_changed = |port: &HostPort| ports.contains(&(port.protocol, port.host_port));
            let pods = self.index.pods_with_host_ports.iter().filter(|key| {
                (self.cluster.pods.get(key))
                    .is_some_and(|pod| pod.host_ports.iter().any(is_changed))
            });
            self.stale.extend(pods.cloned().map(Owner::Pod));
        }
    }

    fn spread_from_nodes_to_services(&mut self) {
        for owner in &self.stale {
            let Owner::Service(key) = owner else { continue };
            if depends_on_nodes(self.inputs(), key) {
                self.services_on_nodes.insert(key.clone());
            } else {
                self.services_on_nodes.remove(key);
            }
        }
        let is_local = |owner: &Owner| matches!(owner, Owner::Node(name) if self.index.local_nodes.contains(name));
        if take(&mut self.node_left_zone) || self.stale.iter().any(is_local) {
            self.stale
                .extend(self.services_on_nodes.iter().cloned().map(Owner::Service));
        }
    }

    fn note(&mut self, delta: ClusterDelta) {
        match delta {
            ClusterDelta::Node(delta) => self.note_node(delta),
            ClusterDelta::Pod(Delta { key, .. }) => {
                match self
                    .cluster
                    .pods
                    .get(&key)
                    .is_some_and(|pod| !pod.host_ports.is_empty())
                {
                    true => self.index.pods_with_host_ports.insert(key.clone()),
                    false => self.index.pods_with_host_ports.remove(&key),
                };
                self.changed_pods.insert(key);
            }
            ClusterDelta::Service(Delta { key, old }) => {
                let versions = [old.as_deref(), self.cluster.services.get(&key)];
                self.index.claims.update_service(versions, &self.config);
                self.stale.insert(Owner::Service(key));
            }
            ClusterDelta::EndpointSlice(delta) => self.note_slice(delta),
            ClusterDelta::Namespace(delta) => {
                (self.index.policies).note_namespace(delta, &self.cluster, &self.config)
            }
            ClusterDelta::NetworkPolicy(delta) => {
                self.note_policy_on_hybrid_pods(&delta);
                (self.index.policies).note_policy(delta, &self.cluster, &self.config)
            }
        }
    }

    fn note_node(&mut self, Delta { key, old }: Delta<Node>) {
        let versions = [old.as_deref(), self.cluster.nodes.get(&key)];
        self.index.claims.update_node(versions);
        let [before, after] = versions.map(|node| node.map(|node| &node.host_addresses));
        if before != after {
            let pods = self.pods.on_node(&key.name);
            let with_ports = pods.filter(|pod| self.index.pods_with_host_ports.contains(pod));
            self.stale.extend(with_ports.cloned().map(Owner::Pod));
        }
        let [before, after] = versions
            .map(|node| node.map(|node| (node.chassis_id(), Placement::of(node, &self.config))));
        if before != after {
            self.changed_pods
                .extend(self.pods.on_node(&key.name).cloned());
        } else if let [Some(old), Some(new)] = versions
            && old.differs_only_in_labels(new)
        {
            return;
        }
        if after.is_some_and(|(_, placement)| placement == Placement::Local) {
            self.index.local_nodes.insert(key.name.clone());
        } else {
            self.node_left_zone |= self.index.local_nodes.remove(&key.name);
        }
        let has_switch = after.is_some_and(|(_, placement)| placement.has_switch());
        let rivals = (self.index.chassis).update(&key.name, versions[1].filter(|_| has_switch));
        self.stale.extend(rivals.into_iter().map(Owner::Node));
        // Only a node that enters this zone costs a look at every pod.
        if versions.map(|node| self.pods.follows(node)) == [false, true] {
            let pods = self.cluster.pods.iter().filter(|pod| pod.node == key.name);
            self.changed_pods.extend(pods.map(|pod| pod.key.clone()));
        }
        for gateway in versions
            .into_iter()
            .flatten()
            .filter_map(Node::gateway_config)
        {
            let namesake = gateway
                .interface_id
                .rsplit_once('_')
                .map(|(namespace, name)| ObjectKey::new(namespace, name));
            self.stale.extend(
                namesake
                    .filter(|pod| self.cluster.pods.get(pod).is_some())
                    .map(Owner::Pod),
            );
        }
        self.stale.insert(Owner::Node(key.name.clone()));
        self.changed_nodes.insert(key.name);
    }

    /// Their warnings name the policies that select them.
    fn note_policy_on_hybrid_pods(&mut self, Delta { key, old }: &Delta<NetworkPolicy>) {
        let versions = [old.as_deref(), self.cluster.network_policies.get(key)];
        let [before, after] = versions.map(|policy| Some(&policy?.subjects));
        if before == after || !self.nodes.has_hybrid() {
            return;
        }
        let selects = |subjects: Option<&Selector>, pod: &Pod| {
            subjects.is_some_and(|it| it.matches(&pod.labels))
        };
        let affected = (self.cluster.pods.in_namespace(&key.namespace))
            .filter(|pod| self.nodes.is_hybrid(&pod.node))
            .filter(|pod| selects(before, pod) != selects(after, pod));
        self.stale
            .extend(affected.map(|pod| Owner::Pod(pod.key.clone())));
    }

    fn note_slice(&mut self, Delta { key, old }: Delta<EndpointSlice>) {
        let versions = [old.as_deref(), self.cluster.endpoint_slices.get(&key)];
        self.index.claims.update_slice(versions);
        let [from, to] = versions.map(|slice| slice?.service.as_ref());
        self.index.move_slice(&key, from, to);
        self.stale.extend(
            [from, to]
                .into_iter()
                .flatten()
                .cloned()
                .map(Owner::Service),
        );
    }
}
