//! Pure functions from the cluster's state to the rows that should exist, one owner at a time.

mod chassis;
pub(crate) mod cluster;
pub(crate) mod gateway;
mod index;
mod node;
mod pod;
mod zones;

use std::fmt;
use std::net::IpAddr;

use smol_str::SmolStr;

use crate::config::Config;
use crate::features::network_policy::{self, Group};
use crate::features::{hybrid_overlay, services};
use crate::ipam::{NodeAllocation, NodeAllocator, PodAllocator};
use crate::net::Family;
use crate::objects::cluster::Cluster;
use crate::objects::network_policy::Direction;
use crate::objects::placement::Placement;
use crate::objects::warning::Warning;
use crate::objects::{Node, ObjectKey, Pod};
use crate::ovn::plan::Plan;
use crate::ovn::release::OvnRelease;
pub(crate) use chassis::NodeChassis;
pub(crate) use index::Index;
pub(crate) use pod::{pod_network, pod_refusal};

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
            Owner::Cluster => cluster::plan(self),
            Owner::Node(name) => node::plan(self, name),
            Owner::Pod(key) => pod::plan(self, key),
            Owner::Service(key) => services::plan(self, key),
            Owner::Namespace(name) => network_policy::plan_namespace(self, name),
            Owner::Policy(key) => network_policy::plan_rules(self, key),
            Owner::Isolation(name, direction) => {
                network_policy::plan_isolation(self, name, *direction)
            }
            Owner::Group(group) => network_policy::plan_group(self, *group),
            Owner::Host(name) => network_policy::plan_host(self, name),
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
            return self.config.roles.duties.manages_cluster
                || warning.reason == hybrid_overlay::NODE_FULL;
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

    pub fn local_nodes(self) -> impl Iterator<Item = &'a Node> {
        self.index
            .local_nodes
            .iter()
            .filter_map(move |name| Some(self.local_node(name)?.0))
    }

    /// A node that has a switch in this zone.
    pub fn local_node(self, name: &str) -> Option<(&'a Node, &'a NodeAllocation)> {
        let (node, allocation) = (self.cluster.node(name)?, self.nodes.get(name)?);
        (self.index.local_nodes.contains(name) && allocation.subnets().next().is_some())
            .then_some((node, allocation))
    }
}
