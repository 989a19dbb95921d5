//! Which networks exist, with which ids, and which attachment definitions lead to them.
//!
//! Several definitions may name one network. A user-defined network outranks one that is made by
//! hand, and a definition that is in use outranks a new one, whatever their ages.

mod wanted;

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;

use foldhash::HashMap;
use sha2::{Digest, Sha256};
use smol_str::{SmolStr, format_smolstr};

use super::{Network, NetworkId, prefix_of};
use crate::config::Config;
use crate::objects::attachment_definition::{NETWORK_NAME, NetworkConfig};
use crate::objects::cluster::{Cluster, ClusterDelta};
use crate::objects::store::Delta;
use crate::objects::user_defined_network::CLUSTER_NETWORK_PREFIX;
use crate::objects::{AttachmentDefinition, ObjectKey};

#[derive(Debug, Default)]
pub(crate) struct Catalog {
    /// By the prefix of their rows, since two names with one prefix cannot both be built.
    entries: HashMap<SmolStr, Entry>,
    /// The prefix of the network that has, or is offered, each id.
    ids: BTreeMap<u16, SmolStr>,
    verdicts: HashMap<ObjectKey, Verdict>,
    changed: BTreeSet<SmolStr>,
    /// The prefixes that wait for a free id.
    waiting: BTreeSet<SmolStr>,
    /// The definitions that have changed, or whose verdict has, in this batch of changes.
    reviewed: BTreeSet<ObjectKey>,
}

#[derive(Debug, Default)]
struct Entry {
    definitions: BTreeSet<ObjectKey>,
    config: Option<NetworkConfig>,
    id: Option<u16>,
    /// `None` until its id is recorded, since a restart could choose another.
    network: Option<Network>,
}

/// Why a definition leads to no network, if it does not.
type Verdict = Result<Admission, String>;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Admission {
    /// `None` until the cluster manager has chosen one.
    pub id: Option<NetworkId>,
    /// Whether a definition records that id, so that the network is built.
    pub is_built: bool,
    pub is_user_defined: bool,
    /// False once its ClusterUserDefinedNetwork no longer selects the namespace. Pods there stay,
    /// and no new one joins.
    pub is_open: bool,
}

/// A definition that may lead to a network. The one that sorts first defines a new network.
struct Candidate<'a> {
    definition: &'a AttachmentDefinition,
    config: &'a NetworkConfig,
    is_user_defined: bool,
    is_open: bool,
}

impl<'a> Candidate<'a> {
    fn of(
        definition: &'a AttachmentDefinition,
        cluster: &Cluster,
        settings: &Config,
    ) -> Result<Self, String> {
        let (key, config) = (&definition.key, definition.network().ok_or("")?);
        Network::defined_by(config, NetworkId::DEFAULT, settings).check(settings)?;
        let mut candidate = Self {
            definition,
            config,
            is_user_defined: cluster.user_defined_networks.get(key).is_some()
                && ['_', '.']
                    .iter()
                    .any(|it| config.name == format_smolstr!("{}{it}{}", key.namespace, key.name)),
            is_open: true,
        };
        if let Some(name) = config.name.strip_prefix(CLUSTER_NETWORK_PREFIX) {
            let owner = cluster
                .cluster_networks
                .get(&ObjectKey::cluster_scoped(name));
            let owner = owner.filter(|_| name == key.name).ok_or_else(|| {
                format!("only a ClusterUserDefinedNetwork's own definitions may have a name that starts with {CLUSTER_NETWORK_PREFIX}")
            })?;
            let selected = owner
                .namespaces
                .as_ref()
                .zip(cluster.namespace(&key.namespace));
            candidate.is_user_defined = true;
            candidate.is_open = selected.is_some_and(|(selector, it)| selector.matches(&it.labels));
        }
        Ok(candidate)
    }

    fn rank(&self) -> impl Ord + use<'a> {
        let AttachmentDefinition { created, key, .. } = self.definition;
        let is_new = self.definition.recorded_id().is_none();
        (!self.is_user_defined, !self.is_open, is_new, created, key)
    }
}

impl Catalog {
    /// Notes which networks the next [`Self::review`] must look at.
    pub fn note(&mut self, delta: &ClusterDelta, cluster: &Cluster) {
        // A definition with a typo still counts for its network, whose node subnets must stay.
        let prefix = |it: &AttachmentDefinition| match &it.plugin {
            Ok(_) => Some(prefix_of(&it.network()?.name)),
            Err(_) => Some(prefix_of(it.annotations.get(NETWORK_NAME)?)),
        };
        let definitions = &cluster.attachment_definitions;
        match delta {
            ClusterDelta::AttachmentDefinition(Delta { key, old }) => {
                self.reviewed.insert(key.clone());
                self.verdicts.remove(key);
                if let Some(before) = old.as_deref().and_then(prefix) {
                    self.entries
                        .entry(before.clone())
                        .or_default()
                        .definitions
                        .remove(key);
                    self.changed.insert(before);
                }
                if let Some(now) = definitions.get(key).and_then(prefix) {
                    self.entries
                        .entry(now.clone())
                        .or_default()
                        .definitions
                        .insert(key.clone());
                    self.changed.insert(now);
                }
            }
            // A namespace that is no longer selected stays on its network until its last pod there ends.
            ClusterDelta::Pod(Delta {
                key,
                old: Some(old),
            }) if old.attachments.is_some() => {
                let is_closed = |it: &&AttachmentDefinition| matches!(self.verdicts.get(&it.key), Some(Ok(it)) if !it.is_open);
                let closed = definitions.in_namespace(&key.namespace).filter(is_closed);
                self.reviewed.extend(closed.map(|it| it.key.clone()));
            }
            ClusterDelta::UserDefinedNetwork(Delta { key, .. }) => {
                self.changed.extend(definitions.get(key).and_then(prefix));
            }
            ClusterDelta::ClusterUserDefinedNetwork(Delta { key, .. }) => {
                (self.changed).insert(prefix_of(&format!("{CLUSTER_NETWORK_PREFIX}{}", key.name)));
            }
            ClusterDelta::Namespace(Delta { key, .. }) => {
                for definition in definitions.in_namespace(&key.name) {
                    self.changed.extend(prefix(definition));
                    self.reviewed.insert(definition.key.clone());
                }
            }
            _ => {}
        }
    }

    /// Judges the changed definitions, and returns the ids whose network may have come, gone or changed.
    pub fn review(&mut self, cluster: &Cluster, config: &Config) -> BTreeSet<NetworkId> {
        let mut changed = take(&mut self.changed);
        if !changed.is_empty() {
            changed.append(&mut self.waiting);
        }
        let mut all = Vec::new();
        for prefix in changed {
            let mut entry = self.entries.remove(&prefix).unwrap_or_default();
            let admitted = self.admit(&mut entry, cluster, config);
            all.push((prefix, entry, admitted));
        }
        // Every recorded id is known before any is offered, and two networks that record one id
        // have the same winner on every start.
        all.sort_by_key(|(.., admitted)| admitted.first().map(Candidate::rank));
        let mut ids = BTreeSet::new();
        for (prefix, entry, admitted) in &mut all {
            ids.extend(entry.network.as_ref().map(|it| it.id));
            self.read_id(prefix, entry, admitted, cluster, config);
            ids.extend(entry.network.as_ref().map(|it| it.id));
        }
        for (prefix, mut entry, admitted) in all {
            if entry.id.is_none() && config.roles.duties.manages_cluster {
                entry.id = admitted.first().and_then(|it| self.free_id(it, config));
                self.ids.extend(entry.id.map(|id| (id, prefix.clone())));
            }
            let lacks_id = entry.id.is_none() && !admitted.is_empty();
            self.waiting.extend(lacks_id.then(|| prefix.clone()));
            for Candidate {
                definition,
                is_user_defined,
                is_open,
                ..
            } in admitted
            {
                let verdict = match lacks_id && config.roles.duties.manages_cluster {
                    true => Err(
                        "no network id is free; delete a network, or widen the masquerade subnet"
                            .to_owned(),
                    ),
                    false => Ok(Admission {
                        id: entry.id.map(NetworkId),
                        is_built: entry.network.is_some(),
                        is_user_defined,
                        is_open,
                    }),
                };
                self.set_verdict(&definition.key, verdict);
            }
            if !entry.definitions.is_empty() {
                self.entries.insert(prefix, entry);
            }
        }
        ids
    }

    /// Chooses the network's configuration, refuses the definitions that differ, and returns the rest.
    fn admit<'a>(
        &mut self,
        entry: &mut Entry,
        cluster: &'a Cluster,
        config: &Config,
    ) -> Vec<Candidate<'a>> {
        let mut candidates = Vec::new();
        for definition in
            (entry.definitions.iter()).filter_map(|key| cluster.attachment_definitions.get(key))
        {
            match Candidate::of(definition, cluster, config) {
                Ok(candidate) => candidates.push(candidate),
                Err(problem) => self.set_verdict(&definition.key, Err(problem)),
            }
        }
        candidates.sort_by_key(Candidate::rank);
        let standing = |it: &Candidate| (it.is_user_defined, it.is_open);
        let best = candidates.first().map(standing);
        let mut equals = candidates
            .iter()
            .take_while(|it| Some(standing(it)) == best);
        // A tenant's edit of one such definition is soon undone, and must not rebuild the network meanwhile.
        let incumbent =
            equals.find(|it| it.is_user_defined && Some(it.config) == entry.config.as_ref());
        let Some(&Candidate {
            definition,
            config: chosen,
            is_user_defined,
            ..
        }) = incumbent.or(candidates.first())
        else {
            entry.config = None;
            return candidates;
        };
        entry.config = Some(chosen.clone());
        candidates.retain(|candidate| {
            let problem = if is_user_defined && !candidate.is_user_defined {
                "its name is that of a user-defined network; choose another".to_owned()
            } else if candidate.config.name != chosen.name {
                format!(
                    "its rows would be named like those of the network {}; choose another name",
                    chosen.name
                )
            } else if candidate.config != chosen {
                format!(
                    "it differs from {}, which has the same network name; make them agree",
                    definition.key
                )
            } else {
                return true;
            };
            self.set_verdict(&candidate.definition.key, Err(problem));
            false
        });
        candidates
    }

    /// Takes the id that the definitions record. A network keeps its id when the annotation is lost.
    fn read_id(
        &mut self,
        prefix: &SmolStr,
        entry: &mut Entry,
        admitted: &[Candidate],
        cluster: &Cluster,
        config: &Config,
    ) {
        let was_built = entry.network.take().is_some();
        let held = (entry.id.take()).filter(|id| self.ids.get(id) == Some(prefix));
        held.and_then(|id| self.ids.remove(&id));
        let Some(definition) = &entry.config else {
            return;
        };
        let mut network = Network::defined_by(definition, NetworkId::DEFAULT, config);
        let last = network.last_id(config);
        let is_usable = |id: &u16| (1..=last).contains(id) && !self.ids.contains_key(id);
        let mut recorded =
            Vec::from_iter(admitted.iter().filter_map(|it| it.definition.recorded_id()));
        if recorded.is_empty() {
            recorded.extend(
                (cluster.nodes.iter()).find_map(|node| node.id_of_network(&definition.name)),
            );
        }
        let held = held.filter(is_usable);
        let still_recorded = held.filter(|id| recorded.contains(id));
        let recorded = still_recorded.or_else(|| recorded.iter().copied().find(is_usable));
        entry.id = recorded.or(held);
        self.ids.extend(entry.id.map(|id| (id, prefix.clone())));
        if let Some(id) = entry.id.filter(|_| recorded.is_some() || was_built) {
            network.id = NetworkId(id);
            entry.network = Some(network);
        }
    }

    /// The search starts at a hash, so that the id of a network that has just been deleted is not the
    /// next one's: a zone that lags would join the two.
    fn free_id(&self, candidate: &Candidate, config: &Config) -> Option<u16> {
        let last =
            Network::defined_by(candidate.config, NetworkId::DEFAULT, config).last_id(config);
        let digest = Sha256::digest(candidate.definition.revision.uid.as_bytes());
        let start = u16::from_be_bytes([digest[0], digest[1]]).checked_rem(last)? + 1;
        let mut ids = (start..=last).chain(1..start);
        ids.find(|id| !self.ids.contains_key(id))
    }

    fn set_verdict(&mut self, key: &ObjectKey, verdict: Verdict) {
        if self.verdicts.get(key) != Some(&verdict) {
            self.verdicts.insert(key.clone(), verdict);
            self.reviewed.insert(key.clone());
        }
    }

    pub fn reviewed(&self) -> &BTreeSet<ObjectKey> {
        &self.reviewed
    }

    /// Ends the batch of changes that [`Self::reviewed`] shows.
    pub fn end_batch(&mut self) {
        self.reviewed.clear();
    }

    /// `None` for a definition that is not of one of our networks.
    pub fn verdict(&self, definition: &ObjectKey) -> Option<&Verdict> {
        self.verdicts.get(definition)
    }

    /// The id of the network that a definition leads to, once that is built.
    pub fn id_behind(&self, definition: &ObjectKey) -> Option<NetworkId> {
        let admission = self.verdict(definition)?.as_ref().ok()?;
        admission.id.filter(|_| admission.is_built)
    }

    pub fn network(&self, id: NetworkId) -> Option<&Network> {
        self.entries.get(self.ids.get(&id.0)?)?.network.as_ref()
    }

    pub fn named(&self, name: &str) -> Option<&Network> {
        let network = self.entries.get(&prefix_of(name))?.network.as_ref();
        network.filter(|it| it.name == name)
    }

    /// Whether any definition has this name, whether or not its network is built.
    pub fn is_defined(&self, name: &str) -> bool {
        self.entries.contains_key(&prefix_of(name))
    }
}
