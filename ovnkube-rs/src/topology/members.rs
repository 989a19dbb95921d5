//! Which of the cluster's objects belong to the network that is being planned.

use std::collections::BTreeSet;

use smol_str::SmolStr;

use super::Inputs;
use crate::ipam::AttachmentAllocator;
use crate::networks::{Catalog, NetworkRole};
use crate::objects::{DnsAnswers, NetworkPolicy, ObjectKey};

/// What is on a network other than the default one.
#[derive(Debug)]
pub(crate) struct Members {
    pub attachments: AttachmentAllocator,
    /// The namespaces whose primary network it is.
    pub namespaces: BTreeSet<SmolStr>,
    /// The MultiNetworkPolicies that are for it.
    pub policies: BTreeSet<ObjectKey>,
}

impl<'a> Inputs<'a> {
    /// Whether the Services, policies and firewalls of `namespace` belong on this network. Pods of
    /// any namespace can be on a secondary one.
    pub fn covers(self, namespace: &str) -> bool {
        match self.members {
            None => !Catalog::is_isolated(namespace, self.cluster, self.config),
            Some(members) => {
                self.network.role == NetworkRole::Secondary
                    || members.namespaces.contains(namespace)
            }
        }
    }

    /// A NetworkPolicy or, on a secondary network, a MultiNetworkPolicy that is for it.
    pub fn policy(self, key: &ObjectKey) -> Option<&'a NetworkPolicy> {
        if self.network.role != NetworkRole::Secondary {
            return self.cluster.network_policies.get(key);
        }
        let policy = self.cluster.multi_network_policies.get(key)?;
        self.members?
            .policies
            .contains(key)
            .then_some(&policy.policy)
    }

    /// Each [`Self::policy`] in `namespace`.
    pub fn policies_in(self, namespace: &'a SmolStr) -> impl Iterator<Item = &'a NetworkPolicy> {
        let is_secondary = self.network.role == NetworkRole::Secondary;
        let own = self.cluster.network_policies.in_namespace(namespace);
        let multi = self.cluster.multi_network_policies.in_namespace(namespace);
        let multi = multi
            .take_while(move |_| is_secondary)
            .filter_map(move |it| self.policy(&it.key));
        own.take_while(move |_| !is_secondary).chain(multi)
    }

    /// Keeps those of `answers` that have address sets on this network.
    pub fn seen_answers(
        self,
        answers: impl Iterator<Item = &'a DnsAnswers>,
    ) -> impl Iterator<Item = &'a DnsAnswers> {
        answers.filter(move |it| self.learns_names() && self.covers(&it.key.namespace))
    }
}
