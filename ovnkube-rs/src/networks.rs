//! A network as a value: its ranges, its MTU and the names of its rows.
//!
//! The cluster's default network is the only one so far.

mod identity;
mod names;
mod owner;

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::{SmolStr, format_smolstr};

use crate::config::{ClusterSubnet, Config};
use crate::net::{Family, PerFamily, Subnet};
use crate::ovn::names::CONTROLLER_SUFFIX;
pub(crate) use identity::Identity;
pub(crate) use owner::{Owner, Subject, SubjectKind};

/// Go ovnkube's `k8s.ovn.org/network-id`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NetworkId(pub u16);

impl NetworkId {
    pub const DEFAULT: Self = Self(0);
}

#[derive(Debug, Clone)]
pub(crate) struct Network {
    pub name: SmolStr,
    pub id: NetworkId,
    /// `None` leaves the pod MTU to each node's tunnel interface.
    pub mtu: Option<u32>,
    pub role: NetworkRole,
    pub topology: Topology,
    /// Starts the names of its rows. Empty for the default network.
    prefix: SmolStr,
    /// Starts the ids of its rows.
    controller: SmolStr,
}

/// Code that serves only the default network says so with `let NetworkRole::Default = network.role`,
/// which stops compiling when another role is added.
#[derive(Debug, Clone, Copy)]
pub(crate) enum NetworkRole {
    /// Every pod is on it, and its allocations are the `default` entries of the annotations.
    Default,
}

#[derive(Debug, Clone)]
pub(crate) enum Topology {
    Layer3(Layer3),
}

/// A switch and a subnet for each node, joined by one router.
#[derive(Debug, Clone)]
pub(crate) struct Layer3 {
    pub subnets: Vec<ClusterSubnet>,
    /// IPv4 ranges for the nodes that have no switch. Without any, those share `subnets`.
    pub hybrid_subnets: Vec<ClusterSubnet>,
    /// Between the cluster router and the gateway routers.
    pub join: PerFamily<IpNetwork>,
    /// Between the cluster routers of different zones.
    pub transit: PerFamily<IpNetwork>,
}

impl Network {
    pub fn new(name: &str, id: NetworkId, mtu: Option<u32>, topology: Topology) -> Self {
        Self {
            name: name.into(),
            id,
            mtu,
            role: NetworkRole::Default,
            topology,
            prefix: match id {
                NetworkId::DEFAULT => SmolStr::default(),
                _ => format_smolstr!("{}_", name.replace(['-', '/'], ".")),
            },
            controller: format_smolstr!("{name}{CONTROLLER_SUFFIX}"),
        }
    }

    /// The network that the settings describe, and that every pod is on.
    pub fn default_of(Config { network, .. }: &Config) -> Self {
        let topology = Layer3 {
            subnets: network.cluster_subnets.clone(),
            hybrid_subnets: network.hybrid_subnets.clone(),
            join: network.join,
            transit: network.transit,
        };
        Self::new(
            "default",
            NetworkId::DEFAULT,
            network.mtu,
            Topology::Layer3(topology),
        )
    }

    /// Every caller assumes this topology, and must be revisited when another is added.
    pub fn layer3(&self) -> &Layer3 {
        let Topology::Layer3(layer3) = &self.topology;
        layer3
    }

    /// The value of a row's `k8s.ovn.org/network`. As in Go ovnkube, the default network's rows have none.
    pub fn row_label(&self) -> Option<&SmolStr> {
        (self.id != NetworkId::DEFAULT).then_some(&self.name)
    }

    pub fn owner(&self, subject: Subject) -> Owner {
        Owner {
            network: self.id,
            subject,
        }
    }

    /// The families that its pods have, IPv4 first.
    pub fn families(&self) -> impl Iterator<Item = Family> + Clone {
        let in_use = |family: &Family| self.pod_ranges(*family).next().is_some();
        Family::ALL.into_iter().filter(in_use)
    }

    /// The ranges of nodes with and without a switch alike.
    pub fn pod_ranges(&self, family: Family) -> impl Iterator<Item = IpNetwork> {
        let subnets = (self.layer3().subnets.iter()).chain(&self.layer3().hybrid_subnets);
        let ranges = subnets.map(|subnet| subnet.range);
        ranges.filter(move |range| range.family() == family)
    }

    pub fn is_pod_address(&self, ip: IpAddr) -> bool {
        (self.pod_ranges(Family::of(ip))).any(|range| range.contains(ip))
    }
}
