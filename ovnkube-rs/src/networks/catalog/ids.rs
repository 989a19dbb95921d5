//! Which network has which id.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

use super::candidate::Candidate;
use super::{Catalog, Review};
use crate::config::Config;
use crate::networks::{Network, NetworkId};
use crate::objects::cluster::Cluster;

/// The ids that a network asks for. Every network is served from one list before any from the next.
const LISTS: usize = 4;

impl Catalog {
    /// Gives the networks, in their order, the ids that their pods or their definitions record. A
    /// network keeps its id when the annotation is lost. Returns the ids that were or are now built.
    pub(super) fn read_ids(
        &mut self,
        all: &mut [Review],
        cluster: &Cluster,
        config: &Config,
    ) -> BTreeSet<NetworkId> {
        let (mut built, mut wishes) = (BTreeSet::new(), Vec::new());
        for Review {
            prefix,
            entry,
            admitted,
        } in all
        {
            let before = entry.network.take().map(|it| it.id);
            built.extend(before);
            let held = (entry.id.take()).filter(|id| self.ids.get(id) == Some(&*prefix));
            held.and_then(|id| self.ids.remove(&id));
            let Some(definition) = &entry.config else {
                continue;
            };
            let definitions = admitted.iter().map(|it| it.definition);
            let mut recorded =
                Vec::from_iter(definitions.clone().filter_map(|it| it.recorded_id()));
            if recorded.is_empty() {
                let mut nodes = cluster.nodes.iter();
                recorded.extend(nodes.find_map(|node| node.id_of_network(&definition.name)));
            }
            let proven = BTreeSet::from_iter(definitions.flat_map(|it| self.uses.ids(it)));
            let mut proven = Vec::from_iter(proven);
            proven.sort_by_key(|id| !recorded.contains(id));
            let still_recorded = Vec::from_iter(held.filter(|id| recorded.contains(id)));
            let lists: [_; LISTS] = [proven, still_recorded, recorded, Vec::from_iter(held)];
            let network = Network::defined_by(definition, NetworkId::DEFAULT, config);
            wishes.push((prefix, entry, network, before.is_some(), lists));
        }
        for list in 0..LISTS {
            for (prefix, entry, network, was_built, lists) in &mut wishes {
                let last = network.last_id(config);
                let is_usable = |id: &u16| (1..=last).contains(id) && !self.ids.contains_key(id);
                let Some(id) =
                    (lists[list].iter().copied().find(is_usable)).filter(|_| entry.id.is_none())
                else {
                    continue;
                };
                entry.id = Some(id);
                self.ids.insert(id, prefix.clone());
                // The last list has an id that nothing records, which a restart could not know.
                if list + 1 < LISTS || *was_built {
                    network.id = NetworkId(id);
                    built.insert(network.id);
                    entry.network = Some(network.clone());
                }
            }
        }
        built
    }

    /// The search starts at a hash, so that the id of a network that has just been deleted is not the
    /// next one's: a zone that lags would join the two.
    pub(super) fn free_id(&self, candidate: &Candidate, config: &Config) -> Option<u16> {
        let last =
            Network::defined_by(&candidate.config, NetworkId::DEFAULT, config).last_id(config);
        let digest = Sha256::digest(candidate.definition.revision.uid.as_bytes());
        let start = u16::from_be_bytes([digest[0], digest[1]]).checked_rem(last)? + 1;
        let mut ids = (start..=last).chain(1..start);
        ids.find(|id| !self.ids.contains_key(id))
    }
}
