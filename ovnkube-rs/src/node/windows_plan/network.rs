//! The two overlay networks, and the routes to the other nodes.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::schema::{self, Ipam, Network, Policy, Route};
use crate::config::Hybrid;
use crate::net::{Mac, Subnet};
use crate::objects::Node;

/// These are Go ovnkube's network names, so that its networks are taken over and kube-proxy's
/// settings stay valid.
pub(in crate::node) const OVERLAY: &str = "OVNKubernetesHybridOverlayNetwork";
pub(in crate::node) const BASE: &str = "BaseOVNKubernetesHybridOverlayNetwork";

const DEFAULT_VXLAN_PORT: u16 = 4789;
const REMOTE_ROUTE: &str = "RemoteSubnetRoute";
const HOST_ROUTE: &str = "HostRoute";

/// The base network. Creating a host's first overlay network interrupts its connectivity, so this
/// empty one persists across reboots and the interruption happens only once.
pub(in crate::node) fn base(adapter: &str, port: u16) -> Network {
    let gateway = Ipv4Addr::new(100, 64, 0, 2).into();
    let subnet = subnet("100.64.0.0/30".to_owned(), gateway, Hybrid::VNI + 1);
    network(BASE, subnet, adapter, port)
}

pub(in crate::node) fn overlay(pods: IpNetwork, adapter: &str, port: u16) -> Network {
    let subnet = subnet(pods.to_string(), pods.router_address(), Hybrid::VNI);
    let mut network = network(OVERLAY, subnet, adapter, port);
    network.flags = Network::NON_PERSISTENT;
    (network.policies).push(Policy::new("AutomaticDNS", json!({"Enable": true})));
    network
}

fn subnet(prefix: String, gateway: IpAddr, vni: u32) -> schema::Subnet {
    schema::Subnet {
        ip_address_prefix: prefix,
        routes: vec![Route::default_via(gateway)],
        policies: vec![Policy::new("VSID", json!({"IsolationId": vni}))],
    }
}

fn network(name: &str, subnet: schema::Subnet, adapter: &str, port: u16) -> Network {
    let adapter = json!({"NetworkAdapterName": adapter});
    let mut policies = vec![Policy::new("NetAdapterName", adapter)];
    // Older versions of Windows do not know this policy.
    if port != DEFAULT_VXLAN_PORT {
        policies.push(Policy::new("VxlanPort", json!({"Port": port})));
    }
    Network {
        name: name.to_owned(),
        r#type: "Overlay".to_owned(),
        flags: 0,
        ipams: vec![Ipam {
            r#type: "Static".to_owned(),
            subnets: vec![subnet],
        }],
        policies,
    }
}

/// Whether the existing network can be kept. Replacing it cuts off every pod, so only the type,
/// subnets and VXLAN port are compared.
pub(in crate::node) fn is_compatible(actual: &Network, wanted: &Network) -> bool {
    fn subnets(network: &Network) -> Vec<(&str, Option<&str>)> {
        let subnets = network.ipams.iter().flat_map(|ipam| &ipam.subnets);
        let subnets = subnets.map(|subnet| {
            let gateway = subnet.routes.first().map(|route| route.next_hop.as_str());
            (subnet.ip_address_prefix.as_str(), gateway)
        });
        subnets.collect()
    }
    let port = |network: &Network| {
        let port = Policy::setting(&network.policies, "VxlanPort", "Port");
        port.and_then(Value::as_u64)
            .unwrap_or(DEFAULT_VXLAN_PORT.into())
    };
    actual.r#type.eq_ignore_ascii_case(&wanted.r#type)
        && subnets(actual) == subnets(wanted)
        && port(actual) == port(wanted)
}

/// The MAC of the network's distributed router. Windows may choose another each time the network is
/// created.
pub(in crate::node) fn router_mac(network: &Network) -> Option<Mac> {
    let mac = Policy::setting(&network.policies, "DrMacAddress", "Address")?;
    mac.as_str()?.parse().ok()
}

/// The address of a node's VXLAN tunnel endpoint.
pub(in crate::node) fn tunnel_address(node: &Node) -> Option<IpAddr> {
    node.internal_ips.iter().copied().find(IpAddr::is_ipv4)
}

/// The settings of the route to another node's pods.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Peer {
    destination_prefix: IpNetwork,
    isolation_id: u32,
    provider_address: IpAddr,
    distributed_router_mac_address: Mac,
}

impl Peer {
    fn of(node: &Node) -> Option<Self> {
        let mut ovn_subnets = node.subnets.iter().flatten().copied();
        let subnet = ovn_subnets.find(IpNetwork::is_ipv4);
        Some(Self {
            destination_prefix: node.hybrid_subnet.clone().ok()?.or(subnet)?,
            isolation_id: Hybrid::VNI,
            provider_address: tunnel_address(node)?,
            distributed_router_mac_address: (*node.hybrid_router_mac.as_ref().ok()?)?,
        })
    }
}

/// The other nodes that can be reached, by the first address of their subnets.
#[derive(Debug, Clone, Default)]
pub(in crate::node) struct Peers(BTreeMap<IpAddr, Peer>);

#[derive(Debug, Clone, PartialEq)]
pub(in crate::node) enum PolicyChange {
    Remove(Policy),
    Add(Policy),
}

impl Peers {
    /// Leaves out the nodes that lack an annotation, and any that claims a part of `own`.
    pub fn new<'a>(nodes: impl IntoIterator<Item = &'a Node>, own: IpNetwork) -> Self {
        let peers = nodes.into_iter().filter_map(Peer::of);
        let peers = peers.filter(|peer| !peer.destination_prefix.overlaps(own));
        let peers = peers.map(|peer| (peer.destination_prefix.network(), peer));
        Self(peers.collect())
    }

    /// The tunnel address of the node that has the pod address `pod`.
    pub(super) fn host_of(&self, pod: IpAddr) -> Option<IpAddr> {
        let (_, peer) = self.0.range(..=pod).next_back()?;
        (peer.destination_prefix.contains(pod)).then_some(peer.provider_address)
    }

    /// Gives the overlay network one route for each peer, and lets the host reach its own pods.
    pub fn changes(&self, actual: &Network) -> Vec<PolicyChange> {
        let mut missing = self.0.clone();
        let mut changes = Vec::new();
        let policies = actual.policies.iter();
        for route in policies.clone().filter(|it| it.r#type == REMOTE_ROUTE) {
            let peer = Peer::deserialize(&route.settings).ok();
            let key = |peer: &Peer| peer.destination_prefix.network();
            match peer.filter(|peer| missing.get(&key(peer)) == Some(peer)) {
                Some(peer) => drop(missing.remove(&key(&peer))),
                None => changes.push(PolicyChange::Remove(route.clone())),
            }
        }
        if !policies.clone().any(|it| it.r#type == HOST_ROUTE) {
            changes.push(PolicyChange::Add(Policy::new(HOST_ROUTE, json!({}))));
        }
        let add = |peer| PolicyChange::Add(Policy::new(REMOTE_ROUTE, json!(peer)));
        changes.extend(missing.into_values().map(add));
        changes
    }
}
