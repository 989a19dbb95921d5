//! How the traffic of each selected pod leaves this node, if it may.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use crate::config::Network;
use crate::net::{Family, Subnet};
use crate::objects::warning::ObjectRef;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Exit {
    /// By another node, or not at all.
    Elsewhere,
    /// By the gateway router, with this EgressIP address.
    Router(IpAddr),
    /// By the host, with this EgressIP address, and on the link whose subnet holds it.
    Link(IpAddr),
    /// By the host, with this ingress address of an EgressService.
    Ingress(IpAddr),
}

impl Exit {
    /// The source with which the pod leaves this node.
    pub fn address(self) -> Option<IpAddr> {
        match self {
            Self::Elsewhere => None,
            Self::Router(address) | Self::Link(address) | Self::Ingress(address) => Some(address),
        }
    }
}

/// An EgressService whose traffic this host routes by the table in its `spec.network`.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct TableUse {
    pub object: ObjectRef,
    /// A number or a name, as the object's author wrote it.
    pub table: SmolStr,
    pub pods: Vec<IpAddr>,
    /// The sources that the Service's replies have when the host routes them, some with a port.
    pub replies: Vec<(IpAddr, Option<u16>)>,
}

/// All that the host's rules follow from.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Exits {
    /// This node's pod subnets.
    pub subnets: Vec<IpNetwork>,
    pub service_ranges: Vec<IpNetwork>,
    /// Every node's addresses, while a pod of this node is selected or has just been.
    pub nodes: BTreeSet<IpAddr>,
    /// This node's selected pods, and the other nodes' that leave here.
    pub pods: BTreeMap<IpAddr, Exit>,
    /// The ways out that primary networks may ask for. The host translates for all of them.
    pub tenants: BTreeSet<Exit>,
    pub tables: Vec<TableUse>,
    /// The UDP ports that Services have at the addresses of [`Exit::Ingress`].
    pub served_ports: BTreeMap<IpAddr, BTreeSet<u16>>,
}

impl Exits {
    /// The EgressIP addresses that the host must route by their links.
    pub fn link_addresses(&self) -> impl Iterator<Item = IpAddr> {
        (self.pods.values().chain(&self.tenants)).filter_map(|exit| match exit {
            Exit::Link(address) => Some(*address),
            _ => None,
        })
    }

    pub fn needs_routing(&self) -> bool {
        !self.tables.is_empty() || self.link_addresses().next().is_some()
    }

    /// The ranges of pods, routers and Services.
    pub fn cluster_ranges(
        &self,
        network: &Network,
        family: Family,
    ) -> impl Iterator<Item = IpNetwork> {
        let services = self.service_ranges.iter().copied();
        (network.inner_ranges(family)).chain(services.filter(move |it| it.family() == family))
    }

    /// Whether a selected pod reaches `destination` as any other pod does.
    pub fn is_exempt(&self, network: &Network, destination: IpAddr) -> bool {
        let mut ranges = self.cluster_ranges(network, Family::of(destination));
        self.nodes.contains(&destination) || ranges.any(|it| it.contains(destination))
    }
}
