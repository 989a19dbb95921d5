//! What one attachment definition would make of its network, and with whose authority.

use std::borrow::Cow;

use smol_str::format_smolstr;

use super::Catalog;
use super::uses::{Proof, Uses};
use crate::config::Config;
use crate::networks::{Network, NetworkId};
use crate::objects::attachment_definition::NetworkConfig;
use crate::objects::cluster::Cluster;
use crate::objects::user_defined_network::{CLUSTER_NETWORK_PREFIX, Declaration};
use crate::objects::{AttachmentDefinition, ObjectKey};

pub(super) const NAME_IS_TAKEN: &str = "its name is that of a user-defined network; choose another";

/// A definition that may lead to a network. The one that sorts first defines a new network.
pub(super) struct Candidate<'a> {
    pub definition: &'a AttachmentDefinition,
    pub config: Cow<'a, NetworkConfig>,
    pub is_user_defined: bool,
    pub is_open: bool,
    /// It is made by hand, and a UserDefinedNetwork has its network's name.
    pub has_taken_name: bool,
    pub proof: Proof,
    pub has_annotated_pod: bool,
}

fn check(network: &NetworkConfig, settings: &Config) -> Result<(), String> {
    Network::defined_by(network, NetworkId::DEFAULT, settings).check(settings)
}

impl Catalog {
    /// The network that a user-defined one asks for, or why this cluster cannot have it.
    pub fn declared(
        owner: &Declaration,
        existing: Option<&AttachmentDefinition>,
        settings: &Config,
    ) -> Result<NetworkConfig, String> {
        let network = owner.network(existing.and_then(AttachmentDefinition::network), settings)?;
        check(&network, settings).map(|()| network)
    }
}

impl<'a> Candidate<'a> {
    pub fn of(
        definition: &'a AttachmentDefinition,
        uses: &Uses,
        cluster: &Cluster,
        settings: &Config,
    ) -> Result<Self, String> {
        let (key, written) = (&definition.key, definition.network().ok_or("")?);
        let cluster_name = written.name.strip_prefix(CLUSTER_NETWORK_PREFIX);
        let owner = cluster
            .declarations_named(key)
            .find(|it| match it.is_cluster_wide() {
                true => cluster_name == Some(key.name.as_str()),
                false => {
                    written.name == format_smolstr!("{}_{}", key.namespace, key.name)
                        || it.had_name(&written.name)
                }
            });
        if cluster_name.is_some() && owner.is_none() {
            return Err(format!(
                "only a ClusterUserDefinedNetwork's own definitions may have a name that starts with {CLUSTER_NETWORK_PREFIX}"
            ));
        }
        // The name is taken from the moment that the network is declared, before it has a definition.
        let is_taken = (written.name.split_once('_')).is_some_and(|(namespace, name)| {
            let key = ObjectKey::new(namespace, name);
            cluster.user_defined_networks.get(&key).is_some()
        });
        // The owner's spec counts, so that an edit which is about to be undone rebuilds nothing.
        let declared = owner.and_then(|it| Some((it, it.network(Some(written), settings).ok()?)));
        let config = match declared.filter(|(_, declared)| declared != written) {
            Some((owner, declared)) if owner.controls(definition) => Cow::Owned(declared),
            Some((owner, _)) if owner.is_cluster_wide() => {
                return Err(format!(
                    "it differs from {}, whose network it names; delete it",
                    owner.id
                ));
            }
            _ => Cow::Borrowed(written),
        };
        check(&config, settings)?;
        Ok(Self {
            definition,
            config,
            is_user_defined: owner.is_some(),
            is_open: owner.is_none_or(|it| it.is_for(&key.namespace, cluster)),
            has_taken_name: is_taken && owner.is_none(),
            proof: uses.proof(definition),
            has_annotated_pod: uses.has_annotated_pod(key),
        })
    }

    pub fn rank(&self) -> impl Ord + use<'a> {
        let AttachmentDefinition { created, key, .. } = self.definition;
        let is_new = self.definition.recorded_id().is_none();
        let authority = (!self.is_user_defined, !self.is_open);
        let is_unused = !self.has_annotated_pod;
        (self.proof, authority, is_unused, is_new, created, key)
    }
}
