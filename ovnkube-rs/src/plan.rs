//! Pure functions from the cluster's state to the rows that should exist, one owner at a time.

mod chassis;
mod gateway;
mod host_ports;
mod hybrid;
mod index;
mod node;
mod ovn_release;
mod pod;
mod policy;
pub(crate) mod rows;
mod service;
pub(crate) mod tables;
#[cfg(test)]
mod tests;
mod topology;
mod zones;

use std::fmt;
use std::net::IpAddr;

use smol_str::SmolStr;

use crate::cluster::events::Warning;
use crate::cluster::network_policy::Direction;
use crate::cluster::state::Cluster;
use crate::cluster::{Node, ObjectKey, Pod};
use crate::config::Config;
use crate::ipam::{NodeAllocation, NodeAllocator, PodAllocator};
use crate::net::Family;
use crate::placement::Placement;
pub(crate) use chassis::NodeChassis;
pub(crate) use index::Index;
pub(crate) use ovn_release::OvnRelease;
pub(crate) use pod::{pod_network, pod_refusal};
use policy::Group;
use rows::{Element, Member, Row, RowKey, SetKey};
pub(crate) use service::depends_on_nodes;

/// What a part of the plan belongs to. No row has two owners; a set's member may.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Owner {
    Cluster,
    Node(SmolStr),
    Pod(ObjectKey),
    Service(ObjectKey),
    Namespace(SmolStr),
    Policy(ObjectKey),
    /// A namespace's deny group.
    Isolation(SmolStr, Direction),
    /// The pods that a selector picks, for every policy that uses it.
    Group(Group),
    /// A node as a peer of policies.
    Host(SmolStr),
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => f.write_str("the cluster"),
            Self::Node(name) => write!(f, "Node {name}"),
            Self::Pod(key) => write!(f, "Pod {key}"),
            Self::Service(key) => write!(f, "Service {key}"),
            Self::Namespace(name) => write!(f, "Namespace {name}"),
            Self::Policy(key) => write!(f, "NetworkPolicy {key}"),
            Self::Isolation(name, direction) => write!(f, "the {direction} isolation of {name}"),
            Self::Group(group) => write!(f, "the pod selector {group}"),
            Self::Host(name) => write!(f, "Node {name} as a peer"),
        }
    }
}

/// The order in which plans are committed when they do not all fit in one transaction. Whatever its
/// stage, a plan never precedes those whose rows it joins or refers to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// A pod that is waiting to start.
    NewPod,
    /// Rows that others build on.
    Foundation,
    Pod,
    /// What policies allow, once the pods are isolated.
    Policy,
    Service,
    /// What nothing needs any more.
    #[default]
    Removal,
}

/// All that one owner wants. An owner that is gone wants nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Plan {
    pub stage: Stage,
    pub rows: Vec<Row>,
    pub members: Vec<Member>,
    /// Other owners' rows that its own name in their text, and so must not precede.
    pub needs: Vec<RowKey>,
    /// What is wrong with the owner, for its Events.
    pub warnings: Vec<Warning>,
}

impl Plan {
    fn at(stage: Stage) -> Self {
        Self {
            stage,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.members.is_empty() && self.warnings.is_empty()
    }

    fn add(&mut self, row: impl Into<Row>) -> RowKey {
        let row = row.into();
        let key = row.key.clone();
        self.rows.push(row);
        key
    }

    fn join(&mut self, set: SetKey, element: impl Into<Element>) {
        self.members.push(Member {
            set,
            element: element.into(),
        });
    }

    /// Adds a row as a member of its parent's set.
    fn add_to(&mut self, set: SetKey, row: impl Into<Row>) -> RowKey {
        let key = self.add(row);
        self.join(set, key.clone());
        key
    }
}

/// Everything that planners may read.
#[derive(Clone, Copy)]
pub(crate) struct Inputs<'a> {
    pub config: &'a Config,
    pub cluster: &'a Cluster,
    pub nodes: &'a NodeAllocator,
    pub pods: &'a PodAllocator,
    pub index: &'a Index,
    pub ovn: OvnRelease,
}

impl<'a> Inputs<'a> {
    pub fn plan(self, owner: &Owner) -> Plan {
        match owner {
            Owner::Cluster => topology::plan(self),
            Owner::Node(name) => node::plan(self, name),
            Owner::Pod(key) => pod::plan(self, key),
            Owner::Service(key) => service::plan(self, key),
            Owner::Namespace(name) => policy::plan_namespace(self, name),
            Owner::Policy(key) => policy::plan_rules(self, key),
            Owner::Isolation(name, direction) => policy::plan_isolation(self, name, *direction),
            Owner::Group(group) => policy::plan_group(self, *group),
            Owner::Host(name) => policy::plan_host(self, name),
        }
    }

    /// What the southbound database should hold for `owner`, if owners of its kind have rows there.
    pub fn plan_southbound(self, owner: &Owner) -> Option<Plan> {
        match owner {
            Owner::Cluster => Some(zones::plan_southbound_global()),
            Owner::Node(name) => Some(zones::plan_chassis(self, name)),
            _ => None,
        }
    }

    /// A pod's addresses: those that it has here, or that its status vouches for in another zone.
    pub fn pod_ips(self, pod: &'a Pod) -> &'a [IpAddr] {
        if let Some(outcome) = self.pods.outcome(&pod.key) {
            return outcome.as_ref().map_or(&[][..], |it| &it.addresses.ips);
        }
        // A pod that another network plugin has connected runs with an address outside the ranges.
        let in_cluster = |&ip: &IpAddr| {
            let mut ranges = self.config.network.pod_ranges(Family::of(ip)).peekable();
            ranges.peek().is_none() || ranges.any(|range| range.contains(ip))
        };
        let ips = pod.proven_ips();
        match pod.is_on_pod_network() && ips.iter().all(in_cluster) {
            true => ips,
            false => &[],
        }
    }

    /// Whether it is for this controller, of all the zones', to raise this warning of `owner`'s.
    pub fn speaks_for(self, owner: &Owner, warning: &Warning) -> bool {
        let Owner::Pod(key) = owner else {
            // Only a node's own zone knows that it is full.
            return self.config.roles.duties.manages_cluster || warning.reason == hybrid::NODE_FULL;
        };
        let node = self
            .cluster
            .pods
            .get(key)
            .and_then(|pod| self.cluster.node(&pod.node));
        node.is_some_and(|node| Placement::of(node, self.config).addresses_pods(self.config))
    }

    /// A warning on the object behind `owner`, if there is one.
    pub fn warning(self, owner: &Owner, reason: &'static str, message: &str) -> Option<Warning> {
        let Cluster { pods, services, .. } = self.cluster;
        match owner {
            Owner::Cluster | Owner::Group(_) => None,
            Owner::Namespace(name) | Owner::Isolation(name, _) => Some(Warning::about(
                self.cluster.namespace(name)?,
                reason,
                message,
            )),
            Owner::Policy(key) => Some(Warning::about(
                self.cluster.network_policies.get(key)?,
                reason,
                message,
            )),
            Owner::Node(name) | Owner::Host(name) => {
                Some(Warning::about(self.cluster.node(name)?, reason, message))
            }
            Owner::Pod(key) => Some(Warning::about(pods.get(key)?, reason, message)),
            Owner::Service(key) => Some(Warning::about(services.get(key)?, reason, message)),
        }
    }

    fn local_nodes(self) -> impl Iterator<Item = &'a Node> {
        self.index
            .local_nodes
            .iter()
            .filter_map(move |name| Some(self.local_node(name)?.0))
    }

    /// A node that has a switch in this zone.
    fn local_node(self, name: &str) -> Option<(&'a Node, &'a NodeAllocation)> {
        let (node, allocation) = (self.cluster.node(name)?, self.nodes.get(name)?);
        (self.index.local_nodes.contains(name) && allocation.subnets().next().is_some())
            .then_some((node, allocation))
    }
}
