//! Which selections the policies use, and whose plans a change to a policy, a namespace or a pod
//! makes stale.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use foldhash::HashMap;
use smol_str::SmolStr;

use super::catalog::Catalog;
use super::presence::Presence;
use super::rules;
use super::selection::{Group, Role, Scope, Selection, SelectionId};
use crate::config::Config;
use crate::net::Labels;
use crate::objects::cluster::Cluster;
use crate::objects::network_policy::{Direction, NetworkPolicy};
use crate::objects::store::Delta;
use crate::objects::{Namespace, ObjectKey, Pod};
use crate::topology::Owner;

#[derive(Debug, Default)]
pub(crate) struct PolicyIndex {
    presence: Presence,
    catalog: Catalog,
    users: HashMap<SelectionId, BTreeSet<ObjectKey>>,
    /// How many selections feed each deny group.
    isolations: HashMap<(SmolStr, Direction), usize>,
    /// How many pods give a selection's named port each number.
    numbered: BTreeMap<Group, usize>,
    /// What each pod has added to `numbered`.
    counted: HashMap<ObjectKey, Vec<Group>>,
    /// The selections that came or went since [`Self::settle`].
    changed: Catalog,
    hosts_changed: bool,
    stale: BTreeSet<Owner>,
}

fn labels_of<'a>(namespace: &str, cluster: &'a Cluster) -> Option<&'a Labels> {
    cluster
        .namespace(namespace)
        .map(|namespace| &namespace.labels)
}

impl PolicyIndex {
    pub(super) fn isolates(&self, namespace: &SmolStr, direction: Direction) -> bool {
        self.isolations
            .contains_key(&(namespace.clone(), direction))
    }

    /// `None` for a group that should not exist.
    pub(super) fn selection_behind(&self, group: Group) -> Option<&Selection> {
        let selection = self.catalog.get(group.selection)?;
        (selection.port.is_none() || self.numbered.contains_key(&group)).then_some(selection)
    }

    /// A selection's one group or, for a named port, one for each number that is in use.
    pub(super) fn groups(&self, selection: &Selection) -> Vec<Group> {
        let first = Group::from(selection.id());
        if selection.port.is_none() {
            return vec![first];
        }
        let last = Group {
            port: Some(u16::MAX),
            ..first
        };
        self.numbered
            .range(first..=last)
            .map(|(group, _)| *group)
            .collect()
    }

    pub(super) fn groups_of<'a>(
        &'a self,
        pod: &'a Pod,
        cluster: &'a Cluster,
    ) -> impl Iterator<Item = (&'a Selection, Group)> {
        let matching = self
            .catalog
            .matching(pod, labels_of(&pod.key.namespace, cluster));
        matching.filter_map(|(id, selection)| {
            let port = match &selection.port {
                Some(name) => Some(pod.port_number(name)?),
                None => None,
            };
            Some((
                selection,
                Group {
                    selection: id,
                    port,
                },
            ))
        })
    }

    pub(crate) fn groups_of_hosts(&self, config: &Config, cluster: &Cluster) -> Vec<Group> {
        let name = config.policy.host_network_namespace.as_ref();
        let Some(Namespace { key, labels, .. }) = name.and_then(|name| cluster.namespace(name))
        else {
            return Vec::new();
        };
        let mut candidates = self.catalog.candidates(&key.name, Some(labels), None);
        candidates.retain(|_, selection| {
            selection.hosts && selection.scope.contains(&key.name, Some(labels))
        });
        candidates.into_keys().map(Group::from).collect()
    }

    pub fn note_policy(
        &mut self,
        Delta { key, old }: Delta<NetworkPolicy>,
        cluster: &Cluster,
        config: &Config,
    ) {
        if self.has_rows(&key, config) {
            let versions = [old.as_deref(), cluster.network_policies.get(&key)];
            self.replace_policy(key, versions, config);
        }
    }

    pub(super) fn has_rows(&self, policy: &ObjectKey, config: &Config) -> bool {
        self.presence.covers(&policy.namespace, config)
    }

    fn follow_presence(&mut self, stale: &BTreeSet<Owner>, cluster: &Cluster, config: &Config) {
        let pods = stale.iter().filter_map(|owner| match owner {
            Owner::Pod(key) => Some(key),
            _ => None,
        });
        for namespace in self.presence.update(pods, cluster, config) {
            for policy in cluster.network_policies.in_namespace(&namespace) {
                let versions = match self.has_rows(&policy.key, config) {
                    true => [None, Some(policy)],
                    false => [Some(policy), None],
                };
                self.replace_policy(policy.key.clone(), versions, config);
            }
        }
    }

    fn replace_policy(
        &mut self,
        key: ObjectKey,
        versions: [Option<&NetworkPolicy>; 2],
        config: &Config,
    ) {
        let [before, after] = versions.map(|policy| {
            let used = policy
                .into_iter()
                .flat_map(|policy| rules::selections(policy, config));
            BTreeMap::from_iter(used.map(|selection| (selection.id(), selection)))
        });
        for &id in before.keys().filter(|id| !after.contains_key(id)) {
            self.release(id, &key);
        }
        for (id, selection) in after.into_iter().filter(|(id, _)| !before.contains_key(id)) {
            self.acquire(id, selection, &key);
        }
        self.stale.insert(Owner::Policy(key));
    }

    fn acquire(&mut self, id: SelectionId, selection: Selection, policy: &ObjectKey) {
        self.users.entry(id).or_default().insert(policy.clone());
        if self.catalog.get(id).is_none() {
            if let Some(isolation) = isolation(&selection) {
                *self.isolations.entry(isolation).or_default() += 1;
            }
            self.catalog.insert(id, selection.clone());
            self.note_selection(id, selection);
        }
    }

    fn release(&mut self, id: SelectionId, policy: &ObjectKey) {
        let users = self.users.entry(id).or_default();
        users.remove(policy);
        if !users.is_empty() {
            return;
        }
        self.users.remove(&id);
        let Some(selection) = self.catalog.remove(id) else {
            return;
        };
        if let Some(isolation) = isolation(&selection) {
            match self.isolations.get_mut(&isolation) {
                Some(count @ 2..) => *count -= 1,
                _ => drop(self.isolations.remove(&isolation)),
            }
        }
        self.note_selection(id, selection);
    }

    fn note_selection(&mut self, id: SelectionId, selection: Selection) {
        self.stale.insert(match isolation(&selection) {
            Some((namespace, direction)) => Owner::Isolation(namespace, direction),
            None => Owner::Group(id.into()),
        });
        self.hosts_changed |= selection.hosts;
        self.changed.insert(id, selection);
    }

    pub fn note_namespace(
        &mut self,
        Delta { key, old }: Delta<Namespace>,
        cluster: &Cluster,
        config: &Config,
    ) {
        let name = key.name;
        let versions = [old.as_deref(), cluster.namespace(&name)];
        let [before, after] = versions.map(|namespace| Some(&namespace?.labels));
        if before != after {
            let pods = cluster.pods.in_namespace(&name);
            self.stale
                .extend(pods.map(|pod| Owner::Pod(pod.key.clone())));
            self.hosts_changed |= config.policy.host_network_namespace.as_ref() == Some(&name);
        }
        let [before, after] =
            versions.map(|namespace| namespace.map(|it| it.logging).unwrap_or_default());
        if before != after {
            let policies = cluster.network_policies.in_namespace(&name);
            self.stale
                .extend(policies.map(|policy| Owner::Policy(policy.key.clone())));
            self.stale
                .extend(Direction::ALL.map(|direction| Owner::Isolation(name.clone(), direction)));
        }
        self.stale.insert(Owner::Namespace(name));
    }

    /// Adds to `stale`, which holds every pod and node that has changed, all that follows for policies.
    pub fn settle(&mut self, stale: &mut BTreeSet<Owner>, cluster: &Cluster, config: &Config) {
        self.follow_presence(stale, cluster, config);
        stale.extend(take(&mut self.stale));
        let changed = take(&mut self.changed);
        for namespace in namespaces_in_reach(&changed, cluster) {
            let labels = labels_of(namespace, cluster);
            let pods = cluster.pods.in_namespace(namespace);
            let matched = pods.filter(|pod| changed.matching(pod, labels).next().is_some());
            stale.extend(matched.map(|pod| Owner::Pod(pod.key.clone())));
        }
        if take(&mut self.hosts_changed) {
            stale.extend(
                cluster
                    .nodes
                    .iter()
                    .map(|node| Owner::Host(node.name().clone())),
            );
        }
        for owner in stale.iter() {
            match owner {
                Owner::Pod(key) => self.count_numbers(key, cluster),
                Owner::Node(name) if config.policy.host_network_namespace.is_some() => {
                    self.stale.insert(Owner::Host(name.clone()));
                }
                _ => {}
            }
        }
        stale.extend(take(&mut self.stale));
    }

    fn count_numbers(&mut self, key: &ObjectKey, cluster: &Cluster) {
        let pod = (cluster.pods.get(key))
            .filter(|pod| pod.is_on_pod_network() && !pod.named_ports.is_empty());
        let groups = pod.into_iter().flat_map(|pod| self.groups_of(pod, cluster));
        let now = Vec::from_iter(
            groups
                .map(|(_, group)| group)
                .filter(|group| group.port.is_some()),
        );
        for &group in &now {
            let count = self.numbered.entry(group).or_default();
            *count += 1;
            if *count == 1 {
                self.note_number(group);
            }
        }
        let before = match now.is_empty() {
            true => self.counted.remove(key),
            false => self.counted.insert(key.clone(), now),
        };
        for group in before.into_iter().flatten() {
            if let Some(count @ 2..) = self.numbered.get_mut(&group) {
                *count -= 1;
            } else {
                self.numbered.remove(&group);
                self.note_number(group);
            }
        }
    }

    fn note_number(&mut self, group: Group) {
        let users = self.users.get(&group.selection).into_iter().flatten();
        self.stale.extend(users.cloned().map(Owner::Policy));
        self.stale.insert(Owner::Group(group));
    }
}

fn isolation(selection: &Selection) -> Option<(SmolStr, Direction)> {
    match (selection.role, &selection.scope) {
        (Role::Isolated(direction), Scope::Named(namespace)) => {
            Some((namespace.clone(), direction))
        }
        _ => None,
    }
}

/// Each is searched once, however many selections have changed.
fn namespaces_in_reach<'a>(changed: &'a Catalog, cluster: &'a Cluster) -> BTreeSet<&'a SmolStr> {
    let named = changed.iter().map(|selection| match &selection.scope {
        Scope::Named(name) => Some(name),
        Scope::Labelled(_) => None,
    });
    named.collect::<Option<_>>().unwrap_or_else(|| {
        let all = cluster.pods.namespaces();
        all.filter(|name| changed.may_reach(name, labels_of(name, cluster)))
            .collect()
    })
}
