//! The flows of the overlay's bridge. None depends on a pod: what comes in is handed to OVN's router,
//! which knows every pod's MAC.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::config::Hybrid;
use crate::net::{Mac, Subnet};
use crate::objects::Node;

/// OpenFlow table numbers. A packet that matches no flow is dropped.
const CLASSIFY: u8 = 0;
const OUTBOUND: u8 = 5;
const INBOUND: u8 = 10;

/// OpenFlow port numbers.
#[derive(Clone, Copy)]
pub(super) struct OverlayPorts {
    pub ovn: i64,
    pub tunnel: i64,
}

/// This node's end of the overlay.
pub(super) struct LocalEndpoint {
    pub subnet: IpNetwork,
    pub address: IpAddr,
    /// The join address to which its gateway router SNATs the clients of a Service.
    pub gateway_router: Option<IpAddr>,
}

/// A hybrid node whose agent is ready.
#[derive(Debug, PartialEq)]
pub(super) struct Peer {
    subnet: IpNetwork,
    mac: Mac,
    endpoint: IpAddr,
}

impl Peer {
    /// The peers among `nodes`. If two claim one subnet, the older node gets it, as in the
    /// controller.
    pub fn all<'a>(nodes: impl Iterator<Item = &'a Node>) -> Vec<Self> {
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by_key(|&node| &node.created);
        let mut peers = Vec::from_iter(nodes.into_iter().filter_map(Self::of));
        peers.sort_by_key(|peer| peer.subnet.network());
        peers.dedup_by_key(|peer| peer.subnet);
        peers
    }

    fn of(node: &Node) -> Option<Self> {
        Some(Self {
            subnet: node.hybrid_subnet.clone().ok()??,
            mac: node.hybrid_router_mac.clone().ok()??,
            endpoint: node.internal_ips.iter().copied().find(IpAddr::is_ipv4)?,
        })
    }
}

pub(super) fn table(
    own: &LocalEndpoint,
    OverlayPorts { ovn, tunnel }: OverlayPorts,
    peers: &[Peer],
) -> String {
    let mut flows = String::new();
    let mut add = |table: u8, priority: u16, matches: &str, actions: &str| {
        flows += &format!("table={table},priority={priority},{matches} actions={actions}\n");
    };
    let LocalEndpoint {
        subnet, address, ..
    } = own;
    let (vni, mac) = (Hybrid::VNI, Mac::derived_from(*address));
    let router = Mac::derived_from(subnet.router_address());

    let send = format!("goto_table:{OUTBOUND}");
    add(CLASSIFY, 100, &format!("in_port={ovn},ip"), &send);
    let deliver = format!("set_field:{mac}->eth_src,set_field:{router}->eth_dst,output:{ovn}");
    let for_subnet = format!("ip,dl_dst={mac},nw_dst={subnet}");
    add(INBOUND, 100, &for_subnet, &deliver);
    // A peer has no route to the join subnet, so the gateway router's address is translated to the
    // overlay address.
    if let Some(join) = own.gateway_router {
        let from_router = format!("in_port={ovn},ip,nw_src={join}");
        let snat = format!("set_field:{address}->nw_src,{send}");
        add(CLASSIFY, 110, &from_router, &snat);
        let for_router = format!("ip,dl_dst={mac},nw_dst={address}");
        let undo_snat = format!("set_field:{join}->nw_dst,{deliver}");
        add(INBOUND, 110, &for_router, &undo_snat);
    }
    let arp_reply = format!(
        "move:tun_src[]->tun_dst[],move:eth_src[]->eth_dst[],set_field:{mac}->eth_src,\
         set_field:2->arp_op,move:arp_sha[]->arp_tha[],set_field:{mac}->arp_sha,\
         push:arp_spa[],move:arp_tpa[]->arp_spa[],pop:arp_tpa[],in_port"
    );
    let arp_request = format!("arp,arp_op=1,arp_tpa={subnet}");
    add(INBOUND, 100, &arp_request, &arp_reply);

    for peer in peers.iter().filter(|peer| !peer.subnet.overlaps(*subnet)) {
        let Peer {
            subnet,
            mac,
            endpoint,
        } = peer;
        let encapsulate = format!(
            "set_field:{vni}->tun_id,set_field:{endpoint}->tun_dst,set_field:{mac}->eth_dst,output:{tunnel}"
        );
        add(OUTBOUND, 100, &format!("ip,nw_dst={subnet}"), &encapsulate);
        // NetworkPolicies match on the source address, so accept only the peer's own addresses from
        // its tunnel.
        let from_peer = format!("in_port={tunnel},tun_id={vni},tun_src={endpoint}");
        let receive = format!("goto_table:{INBOUND}");
        for packet in [
            format!("ip,nw_src={subnet}"),
            format!("ip,nw_src={endpoint}"),
            "arp".to_owned(),
        ] {
            add(CLASSIFY, 100, &format!("{from_peer},{packet}"), &receive);
        }
    }
    flows
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;
    use crate::objects::annotations::{HYBRID_ROUTER_MAC, HYBRID_SUBNET};

    fn node(year: u16, subnet: &str, mac: &str, address: &str) -> Node {
        let metadata = json!({
            "creationTimestamp": format!("{year}-01-01T00:00:00Z"),
            "annotations": {HYBRID_SUBNET: subnet, HYBRID_ROUTER_MAC: mac},
        });
        let addresses = ["fd00::1", address].map(|ip| json!({"type": "InternalIP", "address": ip}));
        from_value(json!({"metadata": metadata, "status": {"addresses": addresses}})).unwrap()
    }

    #[test]
    fn only_a_ready_peer_with_a_subnet_of_its_own_gets_a_tunnel() {
        let mac = "00-15-5D-00-00-01";
        let nodes = [
            node(2021, "10.1.1.0/24", mac, "192.0.2.1"),
            node(2020, "10.1.1.0/24", mac, "192.0.2.2"),
            node(2020, "10.1.2.0/24", "x actions=NORMAL", "192.0.2.3"),
            node(2020, "10.1.3.0/24", mac, "fd00::4"),
            node(2020, "10.1.0.0/25", mac, "192.0.2.5"),
        ];
        let own = LocalEndpoint {
            subnet: "10.1.0.0/24".parse().unwrap(),
            address: "10.1.0.3".parse().unwrap(),
            gateway_router: None,
        };
        let flows = table(
            &own,
            OverlayPorts { ovn: 1, tunnel: 2 },
            &Peer::all(nodes.iter()),
        );
        let outbound = flows.lines().filter(|flow| flow.ends_with("output:2"));
        assert_eq!(
            Vec::from_iter(outbound),
            [
                "table=5,priority=100,ip,nw_dst=10.1.1.0/24 actions=set_field:4097->tun_id,\
                 set_field:192.0.2.2->tun_dst,set_field:00:15:5d:00:00:01->eth_dst,output:2"
            ]
        );
    }
}
