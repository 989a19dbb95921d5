//! Sorts the cluster's objects, and their changes, into the networks other than the default one.
//!
//! A change reaches only the networks that it concerns, so its cost does not grow with their number,
//! unless it is that of a policy for the whole cluster.

mod nodes;
mod users;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use foldhash::HashMap;
use smol_str::SmolStr;

use self::nodes::NetworksByNode;
use self::users::Users;
use super::other_network::{OtherNetwork, applies_across_namespaces, follows_namespace};
use super::{CommitState, Feature, Marks};
use crate::ipam::ExistingPorts;
use crate::networks::{Catalog, Network, NetworkId, NetworkRole, Owner, Subject};
use crate::objects::cluster::ClusterDelta;
use crate::objects::store::Delta;
use crate::objects::{IpamClaim, Node, ObjectId, ObjectKey};
use crate::topology::Inputs;

#[derive(Debug, Default)]
pub(super) struct OtherNetworks<F> {
    networks: BTreeMap<NetworkId, Box<OtherNetwork<F>>>,
    /// The networks that have something to allocate or to plan.
    dirty: BTreeSet<NetworkId>,
    pods: Users,
    policies: Users,
    /// Each namespace's primary network.
    primary: HashMap<SmolStr, NetworkId>,
    changed_namespaces: BTreeSet<SmolStr>,
    with_idle_nodes: BTreeSet<NetworkId>,
    nodes: NetworksByNode,
}

impl<F: Feature> OtherNetworks<F> {
    pub fn active(&self, id: NetworkId) -> Option<&OtherNetwork<F>> {
        self.networks
            .get(&id)
            .map(Box::as_ref)
            .filter(|it| it.is_active)
    }

    fn each(
        &mut self,
        ids: impl IntoIterator<Item = NetworkId>,
        mut change: impl FnMut(&mut OtherNetwork<F>),
    ) {
        for id in ids {
            if let Some(network) = self.networks.get_mut(&id) {
                self.dirty.insert(id);
                change(network);
                self.nodes.follow_extent(network);
            }
        }
    }

    fn all(&self) -> Vec<NetworkId> {
        self.networks.keys().copied().collect()
    }

    pub fn note(&mut self, delta: &ClusterDelta, default: Inputs) {
        let (
            Inputs {
                cluster,
                catalog,
                config,
                ..
            },
            key,
        ) = (default, delta.key());
        let by_name = |name: &str| catalog.named(name).map(|it| it.id);
        let mut concerned = BTreeSet::new();
        match delta {
            ClusterDelta::Pod(Delta { old, .. }) => {
                let asks = old
                    .as_deref()
                    .into_iter()
                    .chain(cluster.pods.get(key))
                    .any(|it| it.attachments.is_some());
                if asks || self.primary.contains_key(&key.namespace) {
                    self.pods.changed.insert(key.clone());
                }
            }
            ClusterDelta::MultiNetworkPolicy(_) => drop(self.policies.changed.insert(key.clone())),
            ClusterDelta::Namespace(_) => {
                self.changed_namespaces.insert(key.name.clone());
                let onward = self
                    .pods
                    .by_object
                    .range(ObjectKey::new(key.name.clone(), "")..);
                let within = onward.take_while(|(pod, _)| pod.namespace == key.name);
                concerned.extend(within.flat_map(|(_, (_, networks))| networks));
                let policies = cluster.multi_network_policies.in_namespace(&key.name);
                concerned.extend(policies.flat_map(|it| self.policies.networks_of(&it.key)));
                concerned.extend(self.primary.get(&key.name));
            }
            ClusterDelta::IpamClaim(Delta { old, .. }) => {
                let versions = old
                    .as_deref()
                    .into_iter()
                    .chain(cluster.ipam_claims.get(key));
                let ids = versions.filter_map(|it| by_name(&it.network));
                self.each(ids, |it| it.state.members.attachments.queue_claim(key));
            }
            ClusterDelta::Node(delta) => concerned.extend(self.note_node(delta, default)),
            ClusterDelta::Service(_)
                if (key.namespace.clone(), key.name.clone()) == config.networks.dns_service =>
            {
                self.each(self.all(), |it| {
                    let pods = it.state.members.attachments.machine_pods();
                    it.marks.stale.extend(pods.map(Subject::Pod));
                });
            }
            _ if applies_across_namespaces(delta) => concerned.extend(self.primary.values()),
            _ => {}
        }
        concerned.extend(
            self.primary
                .get(&key.namespace)
                .filter(|_| follows_namespace(delta)),
        );
        self.each(concerned, |it| it.notify(delta, default));
    }

    /// Builds or removes the `changed` networks, and gives each its namespaces, pods and policies.
    /// Returns the pods whose plans on the default network may have changed with that.
    pub fn sort_members(
        &mut self,
        changed: BTreeSet<NetworkId>,
        default: Inputs,
        stale: &mut BTreeSet<Owner>,
        writes: &mut BTreeSet<ObjectId>,
    ) -> BTreeSet<ObjectKey> {
        let Inputs {
            cluster,
            catalog,
            config,
            ..
        } = default;
        for id in changed {
            self.replace_network(id, default, stale, writes);
        }
        for definition in catalog.reviewed() {
            for users in [&mut self.pods, &mut self.policies] {
                let affected = Vec::from_iter(users.of_definition(definition).cloned());
                users.changed.extend(affected);
            }
            self.changed_namespaces.insert(definition.namespace.clone());
        }
        for namespace in take(&mut self.changed_namespaces) {
            let definition = catalog.primary_definition(&namespace, cluster, config);
            let now = definition.and_then(|it| catalog.id_behind(&it.key));
            let before = match now {
                Some(id) => self.primary.insert(namespace.clone(), id),
                None => self.primary.remove(&namespace),
            };
            if before != now {
                self.each(before, |it| it.set_namespace(&namespace, false, default));
                self.each(now, |it| it.set_namespace(&namespace, true, default));
            }
            // A pod that waits for its network is not known by any definition yet.
            if before != now || Catalog::is_isolated(&namespace, cluster, config) {
                (self.pods.changed).extend(
                    cluster
                        .pods
                        .in_namespace(&namespace)
                        .map(|it| it.key.clone()),
                );
            }
        }
        for key in take(&mut self.policies.changed) {
            self.sort_policy(&key, default);
        }
        let pods = take(&mut self.pods.changed);
        for key in &pods {
            self.sort_pod(key, default);
        }
        pods
    }

    fn replace_network(
        &mut self,
        id: NetworkId,
        default: Inputs,
        stale: &mut BTreeSet<Owner>,
        writes: &mut BTreeSet<ObjectId>,
    ) {
        let wanted = default.catalog.network(id);
        if wanted == self.networks.get(&id).map(|it| &it.state.network) {
            return;
        }
        if let Some(mut old) = self.networks.remove(&id) {
            stale.extend(old.take_planned().into_iter().map(|subject| Owner {
                network: id,
                subject,
            }));
            let nodes = old.state.nodes.holders().cloned();
            writes.extend(nodes.map(|name| ObjectId::new::<Node>(ObjectKey::cluster_scoped(name))));
            let members = old.state.members;
            self.pods
                .changed
                .extend(members.attachments.pods().cloned());
            self.policies.changed.extend(members.policies);
            for namespace in members.namespaces {
                self.primary.remove(&namespace);
                self.changed_namespaces.insert(namespace);
            }
            self.with_idle_nodes.remove(&id);
            self.nodes.forget(id);
        }
        if let Some(network) = wanted {
            self.networks
                .insert(id, OtherNetwork::new(network.clone(), default).into());
            self.dirty.insert(id);
        }
    }

    fn sort_policy(&mut self, key: &ObjectKey, default: Inputs) {
        let policy = default.cluster.multi_network_policies.get(key);
        let definitions = policy.map(|it| it.definitions.clone()).unwrap_or_default();
        let is_secondary = |id: &NetworkId| {
            default
                .catalog
                .network(*id)
                .is_some_and(|it| it.role == NetworkRole::Secondary)
        };
        let ids = BTreeSet::from_iter(
            definitions
                .iter()
                .filter_map(|it| default.catalog.id_behind(it))
                .filter(is_secondary),
        );
        let concerned = self.policies.replace(key, definitions, ids.clone());
        self.each(concerned, |network| {
            match ids.contains(&network.state.network.id) {
                true => network.state.members.policies.insert(key.clone()),
                false => network.state.members.policies.remove(key),
            };
            network.notify(
                &ClusterDelta::MultiNetworkPolicy(Delta::addition(key)),
                default,
            );
        });
    }

    fn sort_pod(
        &mut self,
        key: &ObjectKey,
        Inputs {
            cluster,
            catalog,
            config,
            ..
        }: Inputs,
    ) {
        let pod = cluster.pods.get(key);
        let wanted = pod
            .map(|pod| catalog.attachments_of(pod, cluster, config))
            .unwrap_or_default();
        let definitions = wanted
            .iter()
            .map(|it| it.request.definition.clone())
            .collect();
        let ids = wanted
            .iter()
            .filter_map(|it| *it.network.as_ref().ok()?)
            .collect();
        let concerned = self.pods.replace(key, definitions, ids);
        self.each(concerned, |network| {
            let here = wanted
                .iter()
                .filter(|it| it.network == Ok(Some(network.state.network.id)));
            let requests = here.map(|it| it.request.clone()).collect();
            let attachments = &mut network.state.members.attachments;
            let nodes = attachments.set_requests(key, pod, requests);
            // Only a node's first pod and its last can change whether the network is placed there.
            let may_move = |node: &SmolStr| {
                attachments.on_node(node).nth(1).is_none()
                    || network.state.nodes.get(node).is_none()
            };
            network
                .changed_nodes
                .extend(nodes.into_iter().filter(may_move));
        });
    }

    /// Allocates on every network that has changed. `marks` are the default network's.
    pub fn allocate(
        &mut self,
        default: Inputs,
        ports: &impl ExistingPorts,
        marks: &mut Marks,
        stale: &mut BTreeSet<Owner>,
    ) {
        if self.networks.is_empty() {
            return self.dirty.clear();
        }
        self.follow_default_network(marks);
        let services = default.claims.affected().iter();
        self.dirty
            .extend(services.filter_map(|it| self.primary.get(&it.namespace)));
        for id in take(&mut self.dirty) {
            let Some(network) = self.networks.get_mut(&id) else {
                continue;
            };
            let mut nodes = network.nodes_to_place(default);
            let subjects = network.allocate(default, ports);
            stale.extend(subjects.into_iter().map(|subject| Owner {
                network: id,
                subject,
            }));
            for object in take(&mut network.marks.writes) {
                nodes.extend(object.key_of::<Node>().map(|it| it.name.clone()));
                marks.write(object);
            }
            self.nodes.follow(network, nodes);
            match network.has_idle() {
                true => self.with_idle_nodes.insert(id),
                false => self.with_idle_nodes.remove(&id),
            };
        }
    }

    pub fn set_commit_state(
        &mut self,
        owner: &Owner,
        state: CommitState,
        default: Inputs,
        writes: &mut BTreeSet<ObjectId>,
    ) {
        if let Some(network) = self
            .networks
            .get_mut(&owner.network)
            .filter(|it| it.is_active)
        {
            network.set_commit_state(&owner.subject, state, default);
            writes.extend(take(&mut network.marks.writes));
            self.dirty
                .extend(network.has_stale().then_some(owner.network));
        }
    }

    pub fn has_stale(&self) -> bool {
        !self.dirty.is_empty()
    }

    pub fn rebuild_all(&mut self) {
        self.each(self.all(), |it| it.needs_rebuild = true);
    }

    pub fn address_released(&mut self, network: Option<&Network>) {
        self.each(network.map(|it| it.id), |it| {
            it.state.members.attachments.retry_waiting()
        });
    }

    pub fn has_idle(&self) -> bool {
        !self.with_idle_nodes.is_empty()
    }

    pub fn age_idle(&mut self) {
        self.each(self.with_idle_nodes.clone(), OtherNetwork::age_idle);
    }

    fn inputs_of<'a>(
        &'a self,
        ids: impl Iterator<Item = NetworkId>,
        default: Inputs<'a>,
    ) -> Vec<Inputs<'a>> {
        ids.filter_map(|id| Some(self.networks.get(&id)?.inputs(default)))
            .collect()
    }

    pub fn of_pod<'a>(&'a self, pod: &ObjectKey, default: Inputs<'a>) -> Vec<Inputs<'a>> {
        self.inputs_of(self.pods.networks_of(pod), default)
    }

    /// The network that says what `object`'s status should be, unless that is the default one.
    pub fn writer_of(&self, object: &ObjectId, default: Inputs) -> Option<&OtherNetwork<F>> {
        if let Some(key) = object.key_of::<IpamClaim>() {
            let network = default
                .catalog
                .named(&default.cluster.ipam_claims.get(key)?.network)?;
            return self.networks.get(&network.id).map(Box::as_ref);
        }
        let primary = self.primary.get(&object.key.namespace)?;
        self.active(*primary)
            .filter(|_| object.is_applied_on_primary_network())
    }
}
