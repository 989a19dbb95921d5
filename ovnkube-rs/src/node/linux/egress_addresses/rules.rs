//! The nftables rules that close the host on its egress addresses, and that fail probes.

use std::net::IpAddr;

use crate::net::Family;
use crate::node::linux::nftables::{TableContent, chain, hook};

const SETS: [&str; 2] = ["held4", "held6"];

/// TCP to `dropped_port` is dropped, because a refusal would pass for an answer to a probe.
pub(super) fn table(held: impl Iterator<Item = IpAddr>, dropped_port: Option<u16>) -> TableContent {
    let [v4, v6] = SETS;
    let closed = [
        "ct direction reply accept",
        "ct state related accept",
        "icmp type echo-request accept",
        "icmpv6 type { echo-request, nd-neighbor-solicit, nd-neighbor-advert } accept",
        "drop",
    ];
    // After connection tracking, and before the DNAT of node ports and host ports.
    let prerouting = [
        hook("filter", "prerouting", -150),
        format!("ip daddr @{v4} goto closed"),
        format!("ip6 daddr @{v6} goto closed"),
    ];
    let input = [
        hook("filter", "input", -10),
        "tcp dport @failing-probes drop".to_owned(),
    ];
    let frame = [
        format!("set {v4} {{ type ipv4_addr; }}\n"),
        format!("set {v6} {{ type ipv6_addr; }}\n"),
        "set failing-probes { type inet_service; }\n".to_owned(),
        chain("closed", &closed.map(str::to_owned)),
        chain("prerouting", &prerouting),
        chain("input", &input),
    ];
    let addresses = held.map(|ip| (Family::of(ip).pick(v4, v6), ip.to_string()));
    let port = dropped_port.map(|port| ("failing-probes", port.to_string()));
    TableContent {
        elements: addresses.chain(port).map(|key| (key, None)).collect(),
        ..frame.concat().into()
    }
}
