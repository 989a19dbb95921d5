//! Which attachment definitions pods are using, and on which networks.
//!
//! Whoever may write a definition can write its annotations too, and can make it out of an older one.
//! Only the pods' statuses show which of two rivals has the network that is in use.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::config::Config;
use crate::objects::pod_attachments::{JoinedNetwork, definition_of};
use crate::objects::{AttachmentDefinition, ObjectKey, Pod};

/// A definition, with the network that a pod's status names for it. That is `None` for a running pod
/// that has only an annotation which counts.
type Use = (ObjectKey, Option<JoinedNetwork>);

/// How pods' statuses tie a definition to the network that it names now. The strongest comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Proof {
    /// A pod is on that network by this version of the definition.
    ThisVersion,
    /// A pod joined a network of that name before the definition was edited or made again.
    EarlierVersion,
    None,
}

/// The number of attachments of each use.
#[derive(Debug, Default)]
pub(super) struct Uses(HashMap<ObjectKey, BTreeMap<Option<JoinedNetwork>, usize>>);

fn uses_of(pod: Option<&Pod>, config: &Config) -> Vec<Use> {
    let Some((pod, own)) = pod
        .filter(|it| it.is_on_pod_network())
        .and_then(|it| Some((it, it.attachments.as_ref()?)))
    else {
        return Vec::new();
    };
    let uses = own.granted_keys().filter_map(|key| {
        let joined = own.confirmed_networks.get(key).cloned();
        let runs = || !pod.running_ips.is_empty() && own.grant(key, config).is_some();
        (joined.is_some() || runs()).then_some((definition_of(key)?, joined))
    });
    uses.collect()
}

impl Uses {
    /// Follows a change of a pod, and returns the uses that have begun or ended with it.
    pub fn replace(&mut self, old: Option<&Pod>, new: Option<&Pod>, config: &Config) -> Vec<Use> {
        let mut changed = Vec::new();
        for (definition, joined) in uses_of(new, config) {
            let counts = self.0.entry(definition.clone()).or_default();
            let count = counts.entry(joined.clone()).or_default();
            *count += 1;
            changed.extend((*count == 1).then_some((definition, joined)));
        }
        for (definition, joined) in uses_of(old, config) {
            let Some(counts) = self.0.get_mut(&definition) else {
                continue;
            };
            if let Some(count) = counts.get_mut(&joined).filter(|it| **it > 1) {
                *count -= 1;
                continue;
            }
            counts.remove(&joined);
            if counts.is_empty() {
                self.0.remove(&definition);
            }
            changed.push((definition, joined));
        }
        changed
    }

    /// The records of pods on the network that `definition` names now.
    fn records<'a>(
        &'a self,
        definition: &'a AttachmentDefinition,
    ) -> impl Iterator<Item = &'a JoinedNetwork> {
        let name = definition.network().map(|it| &it.name);
        let all = self.0.get(&definition.key).into_iter();
        (all.flat_map(BTreeMap::keys).flatten()).filter(move |it| Some(&it.name) == name)
    }

    pub fn proof(&self, definition: &AttachmentDefinition) -> Proof {
        let proofs = self.records(definition).map(|it| {
            match it.definition_version.as_ref() == Some(&definition.version) {
                true => Proof::ThisVersion,
                false => Proof::EarlierVersion,
            }
        });
        proofs.min().unwrap_or(Proof::None)
    }

    /// The ids that the network had when its pods joined it by `definition`.
    pub fn ids<'a>(&'a self, definition: &'a AttachmentDefinition) -> impl Iterator<Item = u16> {
        self.records(definition).filter_map(|it| it.id)
    }

    /// Whether a pod runs on `definition` with no status that says on which network.
    pub fn has_annotated_pod(&self, definition: &ObjectKey) -> bool {
        (self.0.get(definition)).is_some_and(|it| it.contains_key(&None))
    }
}
