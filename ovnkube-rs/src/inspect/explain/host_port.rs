//! A pod's host port as a destination, and the source address that the pod would see.

use std::net::IpAddr;

use super::view::ClusterView;
use super::{DestinationPort, Path};
use crate::model::explain::{FlowEnd, FlowEndKind};
use crate::net::Family;
use crate::objects::{Node, Pod};

pub(super) struct HostPort<'a> {
    pub pod: &'a Pod,
    node: &'a Node,
    pub address: IpAddr,
    called: DestinationPort,
    container_port: u16,
}

impl<'a> HostPort<'a> {
    /// `address` is one of `node`'s.
    pub fn at(
        view: &'a ClusterView,
        node: &'a Node,
        address: IpAddr,
        called: DestinationPort,
    ) -> Option<Self> {
        let pods = view.cluster.pods.iter();
        let mut on_node = pods.filter(|pod| pod.node == *node.name() && pod.is_on_pod_network());
        on_node.find_map(|pod| {
            let port = pod.host_ports.iter().find(|port| {
                (port.host_port, port.protocol) == (called.number, called.protocol)
                    && port.is_open_on(address)
            });
            Some(Self {
                pod,
                node,
                address,
                called,
                container_port: port?.container_port,
            })
        })
    }

    /// The paths from `sources`. Every client keeps its address, except the node's own processes.
    pub fn paths(&self, view: &'a ClusterView, sources: &[FlowEnd<'a>]) -> Vec<Path<'a>> {
        let family = Some(Family::of(self.address));
        let mut destinations = view.ends_of(self.pod);
        destinations.retain(|end| end.has_family(family));
        let mut paths = Vec::new();
        for source in sources.iter().filter(|source| source.has_family(family)) {
            let (source, first_hop) = source.calling(self.node, self.address, self.called, view);
            let is_own_host =
                matches!(source.kind, FlowEndKind::Host(_)) && source.is_on(self.node);
            paths.extend(destinations.iter().map(|destination| Path {
                source: match is_own_host {
                    true => source.arriving_at(destination, view),
                    false => source.clone(),
                },
                destination: destination.clone(),
                port: DestinationPort {
                    number: self.container_port,
                    ..self.called
                },
                first_hop: first_hop.clone(),
            }));
        }
        paths
    }
}
