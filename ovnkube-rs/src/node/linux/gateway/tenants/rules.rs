//! The host's nftables rules for what it routes from and to primary networks.

use super::{BRIDGE, TenantServices};
use crate::config::Config;
use crate::net::{Family, Masquerade};
use crate::networks::NetworkId;
use crate::networks::host_link::{dns_clients, inside_client};
use crate::node::linux::nftables::{TableContent, chain, hook, ranges};

fn allowed_set(family: Family) -> &'static str {
    family.pick("allowed4", "allowed6")
}

pub(super) fn table(config: &Config, services: &TenantServices) -> TableContent {
    let (network, bridge) = (&config.network, format!("\"{BRIDGE}\""));
    // After connection tracking, and before any DNAT.
    let mut from_tenants = vec![
        hook("filter", "prerouting", -150),
        format!("iifname != {bridge} accept"),
        // With the node's address as its source, such a packet would be taken for a tunnel's, and
        // could name any network's port.
        format!("udp dport {} drop", config.node.encap_port),
        format!("udp dport {} drop", config.hybrid.vxlan_port),
        // NAT passes these packets by.
        "ct state invalid,untracked drop".to_owned(),
        "ct direction reply accept".to_owned(),
    ];
    // This hook sees the host's own packets too, and with the route that follows their DNAT.
    let to_tenants = [
        hook("filter", "postrouting", 0),
        format!("oifname != {bridge} accept"),
        "ct state established,related accept".to_owned(),
        "ct status dnat accept".to_owned(),
        "drop".to_owned(),
    ];
    let mut forward = vec![hook("filter", "forward", -10)];
    // The first SNAT rule that matches wins, so this precedes the gateway's and any firewall's.
    let mut source_nat = vec![hook("nat", "postrouting", 84)];
    let mut frame = String::new();
    for family in network.families() {
        let (ip, address) = family.pick(("ip", "ipv4_addr"), ("ip6", "ipv6_addr"));
        let (masquerade, allowed) = (network.masquerade[family], allowed_set(family));
        frame += &format!("set {allowed} {{ type {address}; }}\n");
        let Some(routers) = NetworkId::routers_in(masquerade) else {
            continue;
        };
        let from_router = format!("{ip} saddr {}-{}", routers.start(), routers.end());
        let next_hop = network.masquerade_address(family, Masquerade::NextHop);
        let to_default_router = format!("rt {ip} nexthop {next_hop}");
        from_tenants.push(format!("{from_router} accept"));
        forward.extend([
            format!("{from_router} iifname != {bridge} drop"),
            format!("{from_router} ct status dnat accept"),
            format!("{from_router} {to_default_router} {ip} daddr != @{allowed} drop"),
        ]);
        // A router cannot answer these sources, and policies trust some of them.
        let (inner, client) = (
            ranges(network.inner_ranges(family)),
            inside_client(masquerade),
        );
        if let Some(clients) = dns_clients(masquerade) {
            let is_query = format!("{ip} saddr {clients}");
            from_tenants.push(format!("{is_query} accept"));
            forward.push(format!("{is_query} iifname != {bridge} drop"));
            // While no proxy listens, a query goes on to the DNS Service.
            source_nat.push(format!("{is_query} snat {ip} to {client}"));
        }
        source_nat.extend([
            format!("oifname {bridge} {ip} saddr {inner} snat {ip} to {client}"),
            format!(
                "oifname {bridge} meta nfproto {} snat {ip} to {ip} saddr",
                family.pick("ipv4", "ipv6")
            ),
            // The default network's router would take the host's address for the host's own call.
            format!("{from_router} {to_default_router} snat {ip} to {ip} saddr"),
            format!("{from_router} fib saddr type != local masquerade"),
        ]);
    }
    // A cluster IP is the source only of replies.
    from_tenants.push("drop".to_owned());
    frame.extend([
        chain("from-tenants", &from_tenants),
        chain("to-tenants", &to_tenants),
        chain("forward", &forward),
        chain("source-nat", &source_nat),
    ]);
    let allowed = services.allowed.iter();
    let allowed = allowed.map(|ip| ((allowed_set(Family::of(*ip)), ip.to_string()), None));
    TableContent {
        elements: allowed.collect(),
        ..frame.into()
    }
}
