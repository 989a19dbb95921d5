//! A connection as the policy features see it, for `explain`.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::Serialize;
use smol_str::SmolStr;

use crate::config::Config;
use crate::net::domain::DomainPattern;
use crate::net::selector::Selector;
use crate::net::{Protocol, Subnet};
use crate::objects::admin_policy::{Action, Tier};
use crate::objects::cluster::Cluster;
use crate::objects::network_policy::{Direction, IpBlock, Port};
use crate::objects::{Node, Pod};
use crate::ovn::rows::joined;

/// The first packet of a connection, after load balancing.
#[derive(Clone, Copy)]
pub(crate) struct Flow<'a> {
    pub source: &'a FlowEnd<'a>,
    pub destination: &'a FlowEnd<'a>,
    pub protocol: Protocol,
    pub port: u16,
}

/// One end of a connection, in one address family.
#[derive(Clone)]
pub(crate) struct FlowEnd<'a> {
    pub kind: FlowEndKind<'a>,
    /// `None` where it has none yet, as in manifests.
    pub address: Option<IpAddr>,
}

#[derive(Clone, Copy)]
pub(crate) enum FlowEndKind<'a> {
    Pod(&'a Pod),
    /// A node, or a pod in its network namespace. `None` where it is not known which.
    Host(Option<&'a Node>),
    /// A node with its address inside the pod network.
    HostInside(Option<&'a Node>, EntryPoint),
    Outside,
    /// An outside address that the other end has been given for this DNS name.
    Name(&'a str),
}

/// How a host's traffic enters the pod network, which decides its source address there.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum EntryPoint {
    ManagementPort,
    /// The gateway router's join address, which any client of a Service may get.
    GatewayRouter,
    /// The join address that only the host's own connections to a Service get.
    HostJoinAddress,
}

impl<'a> Flow<'a> {
    /// The `port` of a protocol that has none, such as ICMP. Only a rule without ports matches it.
    pub const NO_PORT: u16 = 0;

    /// The end whose policies apply in `direction`, and its peer.
    pub fn subject_and_peer(self, direction: Direction) -> (&'a FlowEnd<'a>, &'a FlowEnd<'a>) {
        direction.pick(
            (self.destination, self.source),
            (self.source, self.destination),
        )
    }

    /// `None` stands for every port.
    pub fn is_to_one_of(self, ports: Option<&[Port]>) -> bool {
        let is_port = |port: &Port| match port {
            Port::Numbered(protocol, numbers) => {
                *protocol == self.protocol && numbers.contains(&self.port)
            }
            Port::Named(name) => {
                let number = self.destination.pod().and_then(|pod| pod.port_number(name));
                name.protocol == self.protocol && number == Some(self.port)
            }
        };
        ports.is_none_or(|ports| self.port != Self::NO_PORT && ports.iter().any(is_port))
    }
}

impl<'a> FlowEnd<'a> {
    pub fn pod(&self) -> Option<&'a Pod> {
        match self.kind {
            FlowEndKind::Pod(pod) => Some(pod),
            _ => None,
        }
    }

    pub fn node(&self) -> Option<&'a str> {
        match self.kind {
            FlowEndKind::Pod(pod) => Some(pod.node.as_str()).filter(|node| !node.is_empty()),
            FlowEndKind::Host(node) | FlowEndKind::HostInside(node, _) => Some(node?.name()),
            FlowEndKind::Outside | FlowEndKind::Name(_) => None,
        }
    }
}

impl fmt::Display for FlowEnd<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.kind, self.node()) {
            (FlowEndKind::Pod(pod), _) => pod.key.fmt(f),
            (FlowEndKind::Name(name), _) => f.write_str(name),
            (FlowEndKind::Outside, _) => f.write_str("the outside"),
            (_, Some(node)) => write!(f, "node {node}"),
            (_, None) => f.write_str("a node"),
        }?;
        (self.address).map_or(Ok(()), |address| write!(f, " ({address})"))
    }
}

/// The rule of an admin policy or a firewall that matches a flow. Scripts depend on the JSON's names.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Decision {
    /// `None` for a firewall.
    pub tier: Option<Tier>,
    pub kind: &'static str,
    pub policy: String,
    /// From 0, as in the names of ACLs.
    pub rule: usize,
    pub rule_name: Option<SmolStr>,
    pub action: Action,
}

/// How a pod's connection leaves the cluster. Scripts depend on the JSON's names.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Departure {
    /// The kind and key of the object that decides. `None` where the pod leaves like any other.
    pub decided_by: Option<(&'static str, String)>,
    /// Each connection takes one of these. With none it is dropped.
    pub exits: Vec<Exit>,
    /// The external gateways that connections are spread over. With none, the node's routes decide.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub next_hops: Vec<IpAddr>,
    /// Why, as a clause.
    pub reason: String,
}

#[derive(Serialize)]
pub(crate) struct Exit {
    /// `None` where no node has been chosen yet, as in manifests.
    pub node: Option<SmolStr>,
    /// `None` stands for an address of the node that its routes choose.
    pub address: Option<IpAddr>,
}

impl Departure {
    /// Whether nothing gives the connection an address of its own, or drops it.
    pub fn is_by_own_node(&self) -> bool {
        matches!(self.exits[..], [Exit { address: None, .. }])
    }
}

impl fmt::Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exits = self.exits.iter().map(|Exit { node, address }| {
            let node = node
                .as_ref()
                .map_or("a node".to_owned(), |it| format!("node {it}"));
            let address = address.map_or("the node's address".to_owned(), |it| it.to_string());
            format!("from {node} with {address}")
        });
        match Vec::from_iter(exits).join(", or ") {
            exits if exits.is_empty() => write!(f, "DROPPED: {}", self.reason),
            exits if self.next_hops.is_empty() => write!(f, "{exits}: {}", self.reason),
            exits => {
                let hops = joined(&self.next_hops, " or ");
                write!(f, "{exits}, by way of {hops}: {}", self.reason)
            }
        }
    }
}

/// What a feature reads to judge a flow, and where it leaves remarks for the user.
pub(crate) struct Explanation<'a> {
    pub cluster: &'a Cluster,
    pub config: &'a Config,
    pub notes: &'a mut BTreeSet<String>,
    /// Whether the objects are manifests, which have no statuses.
    pub is_offline: bool,
}

impl Explanation<'_> {
    pub fn selects_namespace(&self, selector: &Selector, name: &str) -> bool {
        let namespace = self.cluster.namespace(name);
        namespace.is_some_and(|namespace| selector.matches(&namespace.labels))
    }

    /// Whether the pod's primary network is not the default one.
    pub fn is_tenant(&self, pod: &Pod) -> bool {
        let namespace = self.cluster.namespace(&pod.key.namespace);
        (self.is_offline || self.config.networks.segmentation)
            && namespace.is_some_and(|it| it.wants_own_network())
    }

    /// Whether `end` is an address of a host that `selector` matches.
    pub fn selects_node(&self, selector: &Selector, end: &FlowEnd) -> bool {
        let mut selected = self
            .cluster
            .nodes
            .iter()
            .filter(|node| selector.matches(&node.labels));
        selected.any(|node| match (end.address, end.kind) {
            (Some(address), _) => node.policy_addresses().any(|own| own == address),
            (None, FlowEndKind::Host(Some(host))) => host.key == node.key,
            _ => false,
        })
    }

    /// A rule with a name matches only what a pod has looked up, which an address does not show.
    pub fn has_name(&mut self, pattern: &DomainPattern, end: &FlowEnd) -> bool {
        if let FlowEndKind::Outside = end.kind {
            self.notes.insert(
                "A rule with DNS names was passed over. If the pod looks the address up, give \
                 dns/NAME as the destination."
                    .to_owned(),
            );
        }
        matches!(end.kind, FlowEndKind::Name(name) if pattern.matches(name))
    }

    /// An end whose address is not known is within `block` only if every address that it could have is.
    pub fn is_within(&mut self, block: &IpBlock, end: &FlowEnd) -> bool {
        if let Some(address) = end.address {
            return block.contains(address);
        }
        let network = &self.config.network;
        let family = block.cidr.family();
        let (ranges, setting) = match end.kind {
            FlowEndKind::HostInside(_, EntryPoint::GatewayRouter | EntryPoint::HostJoinAddress) => {
                (vec![network.join[family]], "the join subnet")
            }
            FlowEndKind::Pod(_) | FlowEndKind::HostInside(..) => {
                (network.pod_ranges(family).collect(), "--cluster-subnets")
            }
            _ => (
                Vec::from_iter(IpNetwork::new(family.address(0), 0)),
                "its address family",
            ),
        };
        self.notes.insert(format!(
            "The address of {end} is not known, so a CIDR counts only if it holds all of {setting}."
        ));
        !ranges.is_empty()
            && ranges.into_iter().all(|range| {
                block.cidr.prefix() <= range.prefix()
                    && block.cidr.overlaps(range)
                    && !block.except.iter().any(|hole| hole.overlaps(range))
            })
    }
}
