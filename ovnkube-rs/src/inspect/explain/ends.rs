//! Resolves the source and the destination that are given on the command line.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use smol_str::SmolStr;

use super::host_port::HostPort;
use super::service::CalledService;
use super::view::ClusterView;
use super::workload::WorkloadKind;
use super::{DestinationPort, Path};
use crate::inspect::source::is_name;
use crate::model::explain::{EntryPoint, FlowEnd, FlowEndKind};
use crate::net::domain::normalised_name;
use crate::net::{Family, Subnet, numeric};
use crate::objects::{Node, ObjectKey, Pod};
use crate::topology::gateway::host_join_address;

#[derive(Debug, Clone)]
pub(super) enum End {
    Address(IpAddr),
    /// A pod or, where there is none of that name, a Service. The namespace may be empty.
    Pod(ObjectKey),
    Service(ObjectKey),
    DnsName(SmolStr),
    /// With the pods that stand for it, once they have been looked for.
    Workload(&'static WorkloadKind, ObjectKey, Vec<ObjectKey>),
}

impl FromStr for End {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "write NAMESPACE/POD, svc/NAMESPACE/SERVICE, deploy/NAMESPACE/NAME or an IP address without a port";
        let is_name = |word: &&str| is_name(word);
        let words = Vec::from_iter(text.split('/'));
        match (text.parse(), &words[..]) {
            (Ok(address), _) => Ok(Self::Address(IpAddr::to_canonical(&address))),
            // A pod's name may look like a DNS name, so `pod/dns/NAME` is the way to write that one.
            (_, ["dns", name]) if name.contains('.') => (normalised_name(name).map(Self::DnsName))
                .ok_or("dns/ must be followed by a DNS name"),
            (_, [name]) if is_name(name) => Ok(Self::Pod(ObjectKey::new("", *name))),
            (_, [namespace, name] | ["pod", namespace, name]) if words.iter().all(is_name) => {
                Ok(Self::Pod(ObjectKey::new(*namespace, *name)))
            }
            (_, ["svc" | "service", namespace, name]) if words.iter().all(is_name) => {
                Ok(Self::Service(ObjectKey::new(*namespace, *name)))
            }
            (_, [kind, namespace, name]) if words.iter().all(is_name) => {
                let (kind, key) = (WorkloadKind::named(kind), ObjectKey::new(*namespace, *name));
                Ok(Self::Workload(kind.ok_or(FORMS)?, key, Vec::new()))
            }
            _ => Err(FORMS),
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::DnsName(name) => write!(f, "dns/{name}"),
            Self::Pod(key) => key.fmt(f),
            Self::Service(key) => write!(f, "svc/{key}"),
            Self::Workload(kind, key, _) => write!(f, "{}/{key}", kind.short),
        }
    }
}

pub(super) enum Target<'a> {
    /// One for each address.
    Ends(Vec<FlowEnd<'a>>),
    Service(CalledService<'a>),
    HostPort(HostPort<'a>),
}

impl<'a> FlowEnd<'a> {
    pub(super) fn is_on(&self, node: &Node) -> bool {
        self.node() == Some(node.name())
    }

    /// This source as `node` sees it when it calls `address`. A pod on another node is SNATed to
    /// its own node's address, so the path up to that point is returned too.
    pub(super) fn calling(
        &self,
        node: &'a Node,
        address: IpAddr,
        port: DestinationPort,
        view: &'a ClusterView,
    ) -> (Self, Option<Box<Path<'a>>>) {
        let Some(pod) = self.pod().filter(|_| !self.is_on(node)) else {
            return (self.clone(), None);
        };
        let own_node = view.cluster.node(&pod.node);
        let masqueraded = Self {
            kind: FlowEndKind::Host(own_node),
            address: own_node.and_then(|own| source_address(own, node, address)),
        };
        let first_hop = Path {
            source: self.clone(),
            destination: Self {
                kind: FlowEndKind::Host(Some(node)),
                address: Some(address),
            },
            port,
            first_hop: None,
        };
        (masqueraded, Some(Box::new(first_hop)))
    }

    pub(super) fn has_family(&self, family: Option<Family>) -> bool {
        (self.address.map(Family::of).zip(family)).is_none_or(|(own, other)| own == other)
    }

    /// This source as `destination` sees it on a direct connection, with no Service between.
    pub(super) fn arriving_at(&self, destination: &FlowEnd, view: &ClusterView) -> Self {
        match (self.kind, destination.kind) {
            (FlowEndKind::Host(node), FlowEndKind::Pod(_)) => {
                self.through(node, EntryPoint::ManagementPort, view)
            }
            _ => self.clone(),
        }
    }

    /// This source after `node` has SNATed it.
    pub(super) fn through(
        &self,
        node: Option<&'a Node>,
        entry_point: EntryPoint,
        view: &ClusterView,
    ) -> Self {
        let family = self.address.map(Family::of);
        Self {
            kind: FlowEndKind::HostInside(node, entry_point),
            address: node
                .zip(family)
                .and_then(|(node, family)| view.address_at(entry_point, node, family)),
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
    pub fn resolve<'a>(
        &'a self,
        end: &'a End,
        namespace: &str,
        port: Option<DestinationPort>,
    ) -> Result<Target<'a>> {
        let key = match end {
            End::Address(address) => return Ok(self.resolve_address(*address, port)),
            End::DnsName(name) => {
                let (kind, address) = (FlowEndKind::Name(name), None);
                return Ok(Target::Ends(vec![FlowEnd { kind, address }]));
            }
            End::Workload(_, _, pods) => {
                let pods = pods.iter().filter_map(|key| self.cluster.pods.get(key));
                return Ok(Target::Ends(
                    pods.flat_map(|pod| self.ends_of(pod)).collect(),
                ));
            }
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
                Ok(Target::Ends(self.ends_of(pod)))
            }
            (_, _, Some(service)) => Ok(Target::Service(CalledService::named(service))),
            (End::Service(_), ..) => bail!("there is no Service {key} in {}", self.place()),
            _ => bail!("there is no pod or Service {key} in {}", self.place()),
        }
    }

    fn resolve_address(&self, address: IpAddr, port: Option<DestinationPort>) -> Target<'_> {
        let end = self.end_at(address);
        let node = match end.kind {
            FlowEndKind::Host(node) => node,
            FlowEndKind::Outside | FlowEndKind::Name(_) => None,
            FlowEndKind::Pod(_) | FlowEndKind::HostInside(..) => return Target::Ends(vec![end]),
        };
        let host_port = || HostPort::at(self, node?, address, port?).map(Target::HostPort);
        (CalledService::at(self, address, node, port).map(Target::Service))
            .or_else(host_port)
            .unwrap_or_else(|| Target::Ends(vec![end]))
    }

    pub fn ends_of<'a>(&'a self, pod: &'a Pod) -> Vec<FlowEnd<'a>> {
        let node = self.cluster.node(&pod.node);
        let (kind, addresses) = match pod.host_network {
            true => (
                FlowEndKind::Host(node),
                node.map(|node| node.internal_ips.clone())
                    .unwrap_or_default(),
            ),
            false => (FlowEndKind::Pod(pod), self.own_addresses(pod)),
        };
        let unknown = addresses.is_empty().then_some(None);
        let addresses = addresses.into_iter().map(Some).chain(unknown);
        addresses.map(|address| FlowEnd { kind, address }).collect()
    }

    pub fn end_at(&self, address: IpAddr) -> FlowEnd<'_> {
        let of_node = |node| {
            let mut entry_points = [
                EntryPoint::ManagementPort,
                EntryPoint::GatewayRouter,
                EntryPoint::HostJoinAddress,
            ]
            .into_iter();
            match entry_points.find(|&entry_point| {
                self.address_at(entry_point, node, Family::of(address)) == Some(address)
            }) {
                Some(entry_point) => Some(FlowEndKind::HostInside(Some(node), entry_point)),
                None => (node.all_addresses())
                    .any(|own| own == address)
                    .then_some(FlowEndKind::Host(Some(node))),
            }
        };
        let kind = (self.pod_at(address).map(FlowEndKind::Pod))
            .or_else(|| self.cluster.nodes.iter().find_map(of_node));
        FlowEnd {
            kind: kind.unwrap_or(FlowEndKind::Outside),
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
            EntryPoint::HostJoinAddress => {
                let join = self.config.network.join[family];
                host_join_address(&self.config, join, (*node.id.as_ref().ok()?)?)?
            }
        })
    }
}
