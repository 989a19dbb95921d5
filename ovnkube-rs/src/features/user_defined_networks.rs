//! UserDefinedNetwork and ClusterUserDefinedNetwork, in the cluster manager.
//!
//! Each gets a NetworkAttachmentDefinition of its own name in each of its namespaces, and the rest
//! of the model builds the network from those. The unit of work is the key of one such definition,
//! so a change costs nothing in the namespaces that it does not concern.

mod conditions;
mod definitions;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use foldhash::HashMap;
use smol_str::SmolStr;

use crate::model::{CommitStates, Feature, Marks};
use crate::networks::{Subject, SubjectKind};
use crate::objects::cluster::{Cluster, ClusterDelta};
use crate::objects::patch::Patch;
use crate::objects::store::Delta;
use crate::objects::user_defined_network::Declaration;
use crate::objects::warning::{ObjectRef, Warning};
use crate::objects::{
    AttachmentDefinition, ClusterUserDefinedNetwork, Kind, ObjectId, ObjectKey, UserDefinedNetwork,
};
use crate::ovn::plan::Plan;
use crate::topology::Inputs;

static NETWORK: SubjectKind = SubjectKind {
    label: UserDefinedNetwork::KIND,
    object: |cluster, key| cluster.user_defined_networks.get(key).map(ObjectRef::of),
};

static CLUSTER_NETWORK: SubjectKind = SubjectKind {
    label: ClusterUserDefinedNetwork::KIND,
    object: |cluster, key| cluster.cluster_networks.get(key).map(ObjectRef::of),
};

/// How far a network has got in one namespace.
#[derive(Debug, Clone, PartialEq)]
enum Progress {
    /// A write is due, or under way.
    Pending,
    Created,
    /// Its definition is to go, and pods still use it.
    InUse,
    Failed(String),
}

#[derive(Debug, Default)]
pub(crate) struct UserDefinedNetworks {
    /// For each network, the namespaces where it has a definition or should have one.
    progress: HashMap<ObjectId, BTreeMap<SmolStr, Progress>>,
    /// The keys of the definitions that ClusterUserDefinedNetworks ask for.
    selected: BTreeSet<ObjectKey>,
    /// The keys at which some network's progress is not `Created`.
    unsettled: BTreeSet<ObjectKey>,
    changed: BTreeSet<ObjectKey>,
}

fn is_enabled(inputs: Inputs) -> bool {
    inputs.config.networks.segmentation && inputs.config.roles.duties.manages_cluster
}

fn in_namespace<'a>(
    keys: &'a BTreeSet<ObjectKey>,
    namespace: &'a SmolStr,
) -> impl Iterator<Item = &'a ObjectKey> {
    let onward = keys.range(ObjectKey::new(namespace.clone(), "")..);
    onward.take_while(move |it| it.namespace == *namespace)
}

/// Has a network's warning and its conditions looked at again.
fn mark(id: ObjectId, marks: &mut Marks) {
    let kind = match id.key_of::<UserDefinedNetwork>() {
        Some(_) => &NETWORK,
        None => &CLUSTER_NETWORK,
    };
    marks.stale.insert(kind.subject(id.key.clone()));
    marks.write(id);
}

impl UserDefinedNetworks {
    /// Notes whether a ClusterUserDefinedNetwork asks for the definition `key`.
    fn select(&mut self, key: ObjectKey, owner: Option<&Declaration>, cluster: &Cluster) {
        let is_concerned = match owner.is_some_and(|it| it.is_for(&key.namespace, cluster)) {
            true => {
                self.selected.insert(key.clone());
                true
            }
            false => {
                self.selected.remove(&key) || cluster.attachment_definitions.get(&key).is_some()
            }
        };
        self.changed.extend(is_concerned.then_some(key));
    }

    fn review(&mut self, key: ObjectKey, inputs: Inputs, marks: &mut Marks) {
        let ids = [
            ObjectId::new::<UserDefinedNetwork>(key.clone()),
            ObjectId::new::<ClusterUserDefinedNetwork>(ObjectKey::cluster_scoped(key.name.clone())),
        ];
        let mut is_settled = true;
        for id in ids {
            let owner = (inputs.cluster.declarations_named(&key)).find(|it| it.id == id);
            let now = owner.and_then(|owner| self.judge(owner, &key, inputs));
            is_settled &= now.as_ref().is_none_or(|it| *it == Progress::Created);
            let mut all = self.progress.remove(&id).unwrap_or_default();
            let before = match now.clone() {
                Some(now) => all.insert(key.namespace.clone(), now),
                None => all.remove(&key.namespace),
            };
            self.progress
                .extend((!all.is_empty()).then(|| (id.clone(), all)));
            if before.is_some() || now.is_some() {
                mark(id, marks);
            }
        }
        marks.write(ObjectId::new::<AttachmentDefinition>(key.clone()));
        match is_settled {
            true => self.unsettled.remove(&key),
            false => self.unsettled.insert(key),
        };
    }
}

impl Feature for UserDefinedNetworks {
    fn on_change(&mut self, delta: &ClusterDelta, inputs: Inputs, marks: &mut Marks) {
        let cluster = inputs.cluster;
        match delta {
            _ if !is_enabled(inputs) => {}
            ClusterDelta::UserDefinedNetwork(Delta { key, old }) => {
                let now = cluster.user_defined_networks.get(key);
                if old.as_ref().map(|it| &it.declaration) != now.map(|it| &it.declaration) {
                    self.changed.insert(key.clone());
                }
                mark(ObjectId::new::<UserDefinedNetwork>(key.clone()), marks);
            }
            ClusterDelta::ClusterUserDefinedNetwork(Delta { key, old }) => {
                let now = cluster.cluster_networks.get(key).map(|it| &it.declaration);
                if old.as_ref().map(|it| &it.declaration) != now {
                    for namespace in cluster.namespaces.iter() {
                        let definition =
                            ObjectKey::new(namespace.key.name.clone(), key.name.clone());
                        self.select(definition, now, cluster);
                    }
                }
                mark(
                    ObjectId::new::<ClusterUserDefinedNetwork>(key.clone()),
                    marks,
                );
            }
            ClusterDelta::Namespace(Delta { key, .. }) => {
                let own = cluster.user_defined_networks.in_namespace(&key.name);
                self.changed.extend(own.map(|it| it.key.clone()));
                for network in cluster.cluster_networks.iter() {
                    let definition = ObjectKey::new(key.name.clone(), network.key.name.clone());
                    self.select(definition, Some(&network.declaration), cluster);
                }
            }
            // A pod matters only to a definition that is on its way out.
            ClusterDelta::Pod(Delta { key, old }) => {
                let versions = old.as_deref().into_iter().chain(cluster.pods.get(key));
                let used = versions.flat_map(|pod| definitions::used_by(pod, inputs.config));
                let is_leaving = |key: &ObjectKey| {
                    let definition = cluster.attachment_definitions.get(key);
                    self.unsettled.contains(key)
                        || definition.is_some_and(|it| it.lifecycle.is_deleted)
                };
                let leaving = Vec::from_iter(used.filter(is_leaving));
                self.changed.extend(leaving);
            }
            _ => {}
        }
    }

    fn on_allocated(&mut self, inputs: Inputs, marks: &mut Marks) {
        if !is_enabled(inputs) {
            return;
        }
        let mut changed = take(&mut self.changed);
        changed.extend(inputs.catalog.reviewed().iter().cloned());
        // A namespace has one primary network, so a change may let another be that, or end its turn.
        for namespace in BTreeSet::from_iter(changed.iter().map(|it| it.namespace.clone())) {
            let definitions = inputs
                .cluster
                .attachment_definitions
                .in_namespace(&namespace);
            let primary = definitions.filter(|it| it.is_primary()).map(|it| &it.key);
            changed.extend(
                primary
                    .chain(in_namespace(&self.unsettled, &namespace))
                    .cloned(),
            );
        }
        for key in changed {
            self.review(key, inputs, marks);
        }
    }

    fn plan(&self, subject: &Subject, inputs: Inputs, plan: &mut Plan) {
        let Cluster {
            user_defined_networks,
            cluster_networks,
            ..
        } = inputs.cluster;
        let own = (NETWORK.key_of(subject)).and_then(|key| user_defined_networks.get(key));
        let cluster_wide =
            (CLUSTER_NETWORK.key_of(subject)).and_then(|key| cluster_networks.get(key));
        let owner = (own.map(|it| &it.declaration)).or(cluster_wide.map(|it| &it.declaration));
        if let Some(problem) = owner.and_then(|it| self.problem_of(it, inputs))
            && let Some(object) = subject.object(inputs.cluster)
        {
            (plan.warnings).push(Warning::new(object, "InvalidNetwork", problem));
        }
    }

    fn patch(&self, object: &ObjectId, inputs: Inputs, _: &CommitStates) -> Option<Patch> {
        if !is_enabled(inputs) {
            None
        } else if let Some(key) = object.key_of::<UserDefinedNetwork>() {
            let network = inputs.cluster.user_defined_networks.get(key)?;
            self.owner_patch(network, &network.declaration, inputs)
        } else if let Some(key) = object.key_of::<ClusterUserDefinedNetwork>() {
            let network = inputs.cluster.cluster_networks.get(key)?;
            self.owner_patch(network, &network.declaration, inputs)
        } else {
            self.definition_patch(object.key_of::<AttachmentDefinition>()?, inputs)
        }
    }
}
