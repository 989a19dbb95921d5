//! Resolves the source and the destination that are given on the command line.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};

use super::host_port::HostPort;
use super::service::CalledService;
use super::world::{ClusterView, addresses_of};
use super::{DestinationPort, Path};
use crate::net::{Family, Subnet, numeric};
use crate::objects::{Node, ObjectKey, Pod};

#[derive(Debug, Clone)]
pub(super) enum End {
    Address(IpAddr),
    /// A pod or, where there is none of that name, a Service. The namespace may be empty.
    Pod(ObjectKey),
    Service(ObjectKey),
}

impl FromStr for End {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_name = |word: &&str| {
            !word.is_empty()
                && word
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        let words = Vec::from_iter(text.split('/'));
        match (text.parse(), &words[..]) {
            (Ok(address), _) => Ok(Self::Address(IpAddr::to_canonical(&address))),
            (_, [name]) if is_name(name) => Ok(Self::Pod(ObjectKey::new("", *name))),
            (_, [namespace, name] | ["pod", namespace, name]) if words.iter().all(is_name) => {
                Ok(Self::Pod(ObjectKey::new(*namespace, *name)))
            }
            (_, ["svc" | "service", namespace, name]) if words.iter().all(is_name) => {
                Ok(Self::Service(ObjectKey::new(*namespace, *name)))
            }
            _ => Err("write NAMESPACE/POD, svc/NAMESPACE/SERVICE or an IP address without a port"),
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Pod(key) => key.fmt(f),
            Self::Service(key) => write!(f, "svc/{key}"),
        }
    }
}

pub(super) enum Target<'a> {
    /// One for each address.
    Parties(Vec<Party<'a>>),
    Service(CalledService<'a>),
    HostPort(HostPort<'a>),
}

/// One end of a connection, in one address family.
#[derive(Clone)]
pub(super) struct Party<'a> {
    pub what: PartyKind<'a>,
    /// `None` where it has none yet, as in manifests.
    pub address: Option<IpAddr>,
}

#[derive(Clone, Copy)]
pub(super) enum PartyKind<'a> {
    Pod(&'a Pod),
    /// A node, or a pod in its network namespace. `None` where it is not known which.
    Host(Option<&'a Node>),
    /// A node with its address inside the pod network. Only this kind matches
    /// `--host-network-namespace`.
    HostInside(Option<&'a Node>, EntryPoint),
    Outside,
}

/// How a host's traffic enters the pod network, which decides its source address there.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum EntryPoint {
    ManagementPort,
    GatewayRouter,
}

impl<'a> Party<'a> {
    pub fn pod(&self) -> Option<&'a Pod> {
        match self.what {
            PartyKind::Pod(pod) => Some(pod),
            _ => None,
        }
    }

    pub fn node(&self) -> Option<&'a str> {
        match self.what {
            PartyKind::Pod(pod) => Some(pod.node.as_str()).filter(|node| !node.is_empty()),
            PartyKind::Host(node) | PartyKind::HostInside(node, _) => Some(node?.name()),
            PartyKind::Outside => None,
        }
    }

    pub fn is_on(&self, node: &Node) -> bool {
        self.node() == Some(node.name())
    }

    /// This source as `node` sees it when it calls `address`. A pod on another node is SNATed to
    /// its own node's address, so the path up to that point is returned too.
    pub fn calling(
        &self,
        node: &'a Node,
        address: IpAddr,
        port: DestinationPort,
        world: &'a ClusterView,
    ) -> (Self, Option<Box<Path<'a>>>) {
        let Some(pod) = self.pod().filter(|_| !self.is_on(node)) else {
            return (self.clone(), None);
        };
        let own_node = world.cluster.node(&pod.node);
        let masqueraded = Self {
            what: PartyKind::Host(own_node),
            address: own_node.and_then(|own| source_address(own, node, address)),
        };
        let first_hop = Path {
            source: self.clone(),
            destination: Self {
                what: PartyKind::Host(Some(node)),
                address: Some(address),
            },
            port,
            first_hop: None,
        };
        (masqueraded, Some(Box::new(first_hop)))
    }

    pub fn has_family(&self, family: Option<Family>) -> bool {
        (self.address.map(Family::of).zip(family)).is_none_or(|(own, other)| own == other)
    }

    /// This source as `destination` sees it on a direct connection, with no Service between.
    pub fn arriving_at(&self, destination: &Party, world: &ClusterView) -> Self {
        match (self.what, destination.what) {
            (PartyKind::Host(node), PartyKind::Pod(_)) => {
                self.through(node, EntryPoint::ManagementPort, world)
            }
            _ => self.clone(),
        }
    }

    /// This source after `node` has SNATed it.
    pub fn through(
        &self,
        node: Option<&'a Node>,
        entry_point: EntryPoint,
        world: &ClusterView,
    ) -> Self {
        let family = self.address.map(Family::of);
        Self {
            what: PartyKind::HostInside(node, entry_point),
            address: node
                .zip(family)
                .and_then(|(node, family)| world.address_at(entry_point, node, family)),
        }
    }
}

/// The source address that node `from` uses to reach `address` of node `to`. Its routes are
/// unknown, so for a secondary network this picks the address with the longest common prefix.
fn source_address(from: &Node, to: &Node, address: IpAddr) -> Option<IpAddr> {
    let mut own = (from.all_addresses()).filter(|ip| Family::of(*ip) == Family::of(address));
    match to.internal_ips.contains(&address) {
        true => own.next(),
        false => own.min_by_key(|ip| numeric(*ip) ^ numeric(address)),
    }
}

impl ClusterView {
    /// `port` is given for a destination, which may be a node port.
    pub fn resolve(
        &self,
        end: &End,
        namespace: &str,
        port: Option<DestinationPort>,
    ) -> Result<Target<'_>> {
        let key = match end {
            End::Address(address) => return Ok(self.resolve_address(*address, port)),
            End::Pod(key) if key.namespace.is_empty() => {
                &ObjectKey::new(namespace, key.name.clone())
            }
            End::Pod(key) | End::Service(key) => key,
        };
        match (
            end,
            self.cluster.pods.get(key),
            self.cluster.services.get(key),
        ) {
            (End::Pod(_), Some(pod), _) => {
                ensure!(
                    !pod.finished,
                    "the pod {key} has finished, and is off the network"
                );
                Ok(Target::Parties(self.parties_of(pod)))
            }
            (_, _, Some(service)) => Ok(Target::Service(CalledService::named(service))),
            (End::Service(_), ..) => bail!("there is no Service {key} in {}", self.place()),
            _ => bail!("there is no pod or Service {key} in {}", self.place()),
        }
    }

    fn resolve_address(&self, address: IpAddr, port: Option<DestinationPort>) -> Target<'_> {
        let party = self.party_at(address);
        let node = match party.what {
            PartyKind::Host(node) => node,
            PartyKind::Outside => None,
            PartyKind::Pod(_) | PartyKind::HostInside(..) => return Target::Parties(vec![party]),
        };
        let host_port = || HostPort::at(self, node?, address, port?).map(Target::HostPort);
        (CalledService::at(self, address, node, port).map(Target::Service))
            .or_else(host_port)
            .unwrap_or_else(|| Target::Parties(vec![party]))
    }

    pub fn parties_of<'a>(&'a self, pod: &'a Pod) -> Vec<Party<'a>> {
        let node = self.cluster.node(&pod.node);
        let (what, addresses) = match pod.host_network {
            true => (
                PartyKind::Host(node),
                node.map(|node| node.internal_ips.clone())
                    .unwrap_or_default(),
            ),
            false => (PartyKind::Pod(pod), addresses_of(pod).collect()),
        };
        let unknown = addresses.is_empty().then_some(None);
        let addresses = addresses.into_iter().map(Some).chain(unknown);
        addresses.map(|address| Party { what, address }).collect()
    }

    pub fn party_at(&self, address: IpAddr) -> Party<'_> {
        let of_node = |node| {
            let mut entry_points =
                [EntryPoint::ManagementPort, EntryPoint::GatewayRouter].into_iter();
            match entry_points.find(|&entry_point| {
                self.address_at(entry_point, node, Family::of(address)) == Some(address)
            }) {
                Some(entry_point) => Some(PartyKind::HostInside(Some(node), entry_point)),
                None => (node.all_addresses())
                    .any(|own| own == address)
                    .then_some(PartyKind::Host(Some(node))),
            }
        };
        let what = (self.pod_at(address).map(PartyKind::Pod))
            .or_else(|| self.cluster.nodes.iter().find_map(of_node));
        Party {
            what: what.unwrap_or(PartyKind::Outside),
            address: Some(address),
        }
    }

    fn address_at(&self, entry_point: EntryPoint, node: &Node, family: Family) -> Option<IpAddr> {
        let mut subnets = node.subnets.iter().flatten();
        let subnet = subnets.find(|subnet| subnet.family() == family)?;
        Some(match entry_point {
            EntryPoint::ManagementPort => subnet.management_address(),
            EntryPoint::GatewayRouter => {
                self.config.network.join[family].host((*node.id.as_ref().ok()?)?.into())
            }
        })
    }
}
