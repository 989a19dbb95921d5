//! The forms that a policy's rows take, so that a pod's coming and going makes ovn-northd recompute nothing.
//!
//! An anchored port group does that, at the price of its ACLs on every switch. Where switches are
//! many and a policy's pods are few, its ACLs match the pods by MAC instead, and are attached to
//! those pods' switches. ovn-northd follows such a change one switch at a time. Port security makes
//! a MAC as good as a port, except for a frame that is sent to many ports.

use smol_str::SmolStr;

use crate::net::Protocol;
use crate::networks::Network;
use crate::objects::ObjectKey;
use crate::objects::network_policy::{Direction, NetworkPolicy, Port, PortName};
use crate::ovn::group::SelectionId;
use crate::selections::{Census, Role};
use crate::topology::Inputs;
use crate::topology::anchors::Anchors;

/// Stands for the namespace of the shared deny groups.
pub(super) const ALL_NAMESPACES: &str = "*";

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Form {
    pub subjects: Subjects,
    /// Whether its pods are in the deny groups that all namespaces share.
    pub shares_isolation: bool,
}

/// How the ACLs that allow match the policy's pods.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Subjects {
    Group,
    AnchoredGroup,
    Addresses,
}

/// Whether the policy can admit a broadcast or a multicast, whose receiver only its port identifies.
/// TCP and SCTP have neither.
pub(super) fn admits_broadcasts(policy: &NetworkPolicy) -> bool {
    let is_udp = |port: &Port| {
        let (Port::Numbered(protocol, _) | Port::Named(PortName { protocol, .. })) = port;
        *protocol == Protocol::Udp
    };
    let mut rules = policy.rules(Direction::Ingress).into_iter().flatten();
    rules.any(|rule| rule.ports.as_ref().is_none_or(|it| it.iter().any(is_udp)))
}

impl Form {
    /// `with_broadcasts` is the number of policies here of which [`admits_broadcasts`] is true.
    pub fn of(
        policy: &NetworkPolicy,
        inputs: Inputs,
        anchors: &Anchors,
        census: &Census,
        with_broadcasts: usize,
    ) -> Self {
        let namespace = inputs.cluster.namespace(&policy.key.namespace);
        let logging = namespace.map(|it| it.logging).unwrap_or_default();
        let pods = census.of_user(&policy.key).map_or(0, |it| it.pods.len());
        let subjects = if anchors.is_empty() {
            Subjects::Group
        } else if !anchors.are_many() || pods > anchors.break_even() {
            Subjects::AnchoredGroup
        } else if !admits_broadcasts(policy) {
            Subjects::Addresses
        } else if anchors.can_afford(with_broadcasts) {
            Subjects::AnchoredGroup
        } else {
            Subjects::Group
        };
        Self {
            subjects,
            // A logged drop bears its namespace's name.
            shares_isolation: anchors.are_many() && logging.deny.is_none(),
        }
    }

    pub fn role(self) -> Role {
        match self.subjects {
            Subjects::Addresses => Role::Macs,
            Subjects::Group | Subjects::AnchoredGroup => Role::Subject,
        }
    }

    /// The namespace of the deny groups of `policy`.
    pub fn isolation_scope(self, policy: &ObjectKey) -> SmolStr {
        match self.shares_isolation {
            true => ALL_NAMESPACES.into(),
            false => policy.namespace.clone(),
        }
    }
}

/// Names a port group with no members. It keeps the policy's ACLs in the database while no switch
/// has them, since making or deleting an ACL is a recompute.
pub(super) fn holder_name(network: &Network, policy: &ObjectKey) -> SmolStr {
    network.port_group(SelectionId::of(&format!("Holder {policy}")).into())
}
