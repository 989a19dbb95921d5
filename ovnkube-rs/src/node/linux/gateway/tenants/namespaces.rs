//! Which network the Services of each namespace are on.
//!
//! A definition's author can write any id in it. That misleads only the author's own Services, to a
//! router that has no load balancer for them.

use std::collections::BTreeSet;

use smol_str::SmolStr;

use crate::config::Config;
use crate::net::Family;
use crate::networks::NetworkId;
use crate::objects::attachment_definition::{NETWORK_ID, NETWORK_NAME};
use crate::objects::store::{Change, Store};
use crate::objects::{AttachmentDefinition, Namespace, ObjectKey};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::node::linux::gateway) enum Home {
    DefaultNetwork,
    Primary(NetworkId),
    /// The namespace is labelled for a primary network, and has none yet.
    Nowhere,
}

#[derive(Default)]
pub(in crate::node::linux::gateway) struct TenantNamespaces {
    /// Only those that are labelled for a primary network.
    namespaces: Store<Namespace>,
    /// Only those that are of a primary network, or may have been before a typo.
    definitions: Store<AttachmentDefinition>,
}

impl TenantNamespaces {
    pub fn is_listed(&self) -> bool {
        self.namespaces.is_listed() && self.definitions.is_listed()
    }

    /// Returns the namespaces whose home may have changed.
    pub fn apply_namespace(&mut self, change: Change<Namespace>) -> BTreeSet<SmolStr> {
        let deltas = self.namespaces.apply(change).into_iter();
        deltas.map(|it| it.key.name).collect()
    }

    /// Returns the namespaces whose home may have changed.
    pub fn apply_definition(&mut self, change: Change<AttachmentDefinition>) -> BTreeSet<SmolStr> {
        let slim = |mut definition: AttachmentDefinition| {
            (definition.annotations).retain(|key, _| key == NETWORK_ID || key == NETWORK_NAME);
            match definition.plugin.is_err() || is_primary(&definition) {
                true => Ok(definition),
                false => Err(definition.key),
            }
        };
        let change = match change {
            Change::Listed(all) => Change::Listed(all.into_iter().flat_map(slim).collect()),
            Change::Applied(one) => slim(one).map_or_else(Change::Deleted, Change::Applied),
            deletion @ Change::Deleted(_) => deletion,
        };
        let deltas = self.definitions.apply(change).into_iter();
        deltas.map(|it| it.key.namespace).collect()
    }

    pub fn home_of(&self, namespace: &SmolStr, config: &Config) -> Home {
        let key = ObjectKey::cluster_scoped(namespace.clone());
        if !(self.namespaces.get(&key)).is_some_and(Namespace::wants_own_network) {
            return Home::DefaultNetwork;
        }
        let built = self.definitions.in_namespace(namespace).filter_map(|it| {
            let (network, id) = (it.network()?, NetworkId(it.recorded_id()?));
            let has_addresses = network.subnets.iter().all(|subnet| {
                let family = Family::of(subnet.range.ip());
                id <= NetworkId::last_in(config.network.masquerade[family])
            });
            (id != NetworkId::DEFAULT && has_addresses).then_some((&it.created, id))
        });
        (built.min_by_key(|(created, _)| *created))
            .map_or(Home::Nowhere, |(_, id)| Home::Primary(id))
    }

    pub fn has_networks(&self, config: &Config) -> bool {
        let mut homes = (self.definitions.namespaces()).map(|it| self.home_of(it, config));
        homes.any(|it| matches!(it, Home::Primary(_)))
    }
}

fn is_primary(definition: &AttachmentDefinition) -> bool {
    definition.network().is_some_and(|it| it.is_primary)
}
