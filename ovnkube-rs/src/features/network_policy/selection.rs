//! The sets of pods that policies speak of, and the names of their rows.

use std::fmt;
use std::net::IpAddr;

use sha2::{Digest, Sha256};
use smol_str::{SmolStr, format_smolstr};

use super::blocks::Cidrs;
use crate::config::Config;
use crate::net::selector::{Requirement, Selector, Test};
use crate::net::{Family, Labels};
use crate::objects::Namespace;
use crate::objects::network_policy::{Direction, NetworkPolicy, PortName};
use crate::ovn::rows::joined;

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Selection {
    pub role: Role,
    pub scope: Scope,
    pub pods: Selector,
    /// Whether the hosts count as pods of `--host-network-namespace`.
    pub hosts: bool,
    /// Only pods that have this port, in one group for each number that they give it.
    pub port: Option<PortName>,
    /// Only these of the pods' addresses.
    pub within: Option<Cidrs>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Their ports are in their namespace's deny group.
    Isolated(Direction),
    /// Their ports are in a group that ACLs apply to.
    Subject,
    /// Their addresses are in a set that ACLs name.
    Peer,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Scope {
    Named(SmolStr),
    Labelled(Selector),
}

impl Scope {
    fn of(selector: &Selector) -> Self {
        match selector.requirements() {
            [
                Requirement {
                    key,
                    test: Test::In(names),
                },
            ] if key == Namespace::NAME_LABEL && names.len() == 1 => Self::Named(names[0].clone()),
            _ => Self::Labelled(selector.clone()),
        }
    }

    /// A pod can be seen before its namespace, whose `labels` then prove nothing either way.
    pub fn contains(&self, namespace: &str, labels: Option<&Labels>) -> bool {
        match self {
            Self::Named(name) => name == namespace,
            Self::Labelled(selector) => {
                selector.is_empty() || labels.is_some_and(|labels| selector.matches(labels))
            }
        }
    }
}

impl Selection {
    fn new(role: Role, scope: Scope, pods: Selector) -> Self {
        Self {
            role,
            scope,
            pods,
            hosts: false,
            port: None,
            within: None,
        }
    }

    pub fn subjects(policy: &NetworkPolicy, role: Role) -> Self {
        let scope = Scope::Named(policy.key.namespace.clone());
        Self::new(role, scope, policy.subjects.clone())
    }

    pub fn peers(
        policy: &NetworkPolicy,
        namespaces: Option<&Selector>,
        pods: Option<&Selector>,
        config: &Config,
    ) -> Self {
        let scope =
            namespaces.map_or_else(|| Scope::Named(policy.key.namespace.clone()), Scope::of);
        Self {
            hosts: pods.is_none() && config.policy.host_network_namespace.is_some(),
            ..Self::new(Role::Peer, scope, pods.cloned().unwrap_or_default())
        }
    }

    pub fn any_pod(within: Option<Cidrs>) -> Self {
        let everywhere = Scope::Labelled(Selector::default());
        Self {
            within,
            ..Self::new(Role::Peer, everywhere, Selector::default())
        }
    }

    pub fn having(self, port: &PortName) -> Self {
        Self {
            port: Some(port.clone()),
            hosts: false,
            ..self
        }
    }

    pub fn admits(&self, address: IpAddr) -> bool {
        (self.within.as_ref()).is_none_or(|cidrs| cidrs.contains(address))
    }

    pub fn id(&self) -> SelectionId {
        let role = match self.role {
            Role::Isolated(direction) => direction.as_str(),
            Role::Subject => "Subject",
            Role::Peer => "Peer",
        };
        let digest = Sha256::digest(format!("{role} {self}"));
        SelectionId(std::array::from_fn(|index| digest[index]))
    }
}

/// Says all that tells two selections of one role apart. Rows are named after it.
impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pods {{{}}}", self.pods)?;
        if self.hosts {
            f.write_str(" and hosts")?;
        }
        match &self.scope {
            Scope::Named(name) => write!(f, " in namespace {name:?}")?,
            Scope::Labelled(selector) => write!(f, " in namespaces {{{selector}}}")?,
        }
        if let Some(PortName { name, protocol }) = &self.port {
            write!(f, " with {} port {name:?}", protocol.as_str())?;
        }
        match &self.within {
            Some(cidrs) => write!(f, " within {}", joined(cidrs.all(), ",")),
            None => Ok(()),
        }
    }
}

/// A cryptographic hash, since whoever could choose a selector with another's name would be let in
/// wherever that one is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct SelectionId([u8; 10]);

/// A selection's port group or address sets; for a named port, those of one number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Group {
    pub(super) selection: SelectionId,
    pub(super) port: Option<u16>,
}

impl From<SelectionId> for Group {
    fn from(selection: SelectionId) -> Self {
        Self {
            selection,
            port: None,
        }
    }
}

impl Group {
    pub(super) fn port_group(self) -> SmolStr {
        format_smolstr!("{self}")
    }

    pub(super) fn address_set(self, family: Family) -> SmolStr {
        format_smolstr!("{self}_{}", family.pick(4, 6))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.selection.0.iter();
        write!(
            f,
            "s{:020x}",
            bytes.fold(0, |all, &byte| all << 8 | u128::from(byte))
        )?;
        self.port.map_or(Ok(()), |port| write!(f, "_p{port}"))
    }
}
