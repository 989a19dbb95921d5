//! The flows for what the host routes to a cluster IP: its own connections, and those that it
//! forwards for a node port or an external address.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::{CLASSIFY, FlowWriter, ip_word};
use crate::net::{Family, Masquerade, Subnet};
use crate::node::linux::gateway::service_rules::{Forwarding, ServiceRules};

impl FlowWriter<'_> {
    /// These connections are SNATed into the masquerade subnet, which the router routes back to the
    /// host. Only the host's own get the address that `--host-network-namespace` trusts.
    pub(super) fn host_to_services(&mut self, family: Family, service_rules: &ServiceRules) {
        let (bridge, ip, zone) = (self.bridge, ip_word(family), self.zone + 1);
        let [host, forwarded] = [Masquerade::Host, Masquerade::Relay]
            .map(|role| bridge.config.network.masquerade_address(family, role));
        let to_router = self.via_next_hop(family, &self.to_router);
        let to_host = self.via_next_hop(family, &self.to_host);
        // The host routes every Service range to this MAC.
        let next_hop = self.next_hop_mac(family);
        let from_host = format!("{},{ip},dl_dst={next_hop}", self.from_host);
        let from_router = format!("{},{ip}", self.from_router);
        let untag = self.untag;
        let mut add = |priority, matches: String, actions: &str| {
            self.flows.add(CLASSIFY, priority, matches, actions);
        };
        // Setting the source as well shows it to the router's flows without a recirculation.
        let snat = |source| {
            format!(
                "ct(commit,zone={zone},nat(src={source})),set_field:{source}->{ip}_src,{to_router}"
            )
        };
        let in_family = |address: &&IpAddr| Family::of(**address) == family;

        for own in bridge.end.host_ips.iter().filter(in_family).chain([&host]) {
            add(482, format!("{from_host},{ip}_src={own}"), &snat(host));
        }
        // Session affinity needs the client's address. The router can answer any client only if it
        // has a default route.
        if bridge.end.next_hops.iter().any(|hop| in_family(&hop)) {
            for cluster_ip in with_affinity(service_rules).iter().filter(in_family) {
                add(
                    481,
                    format!("{from_host},{ip}_dst={cluster_ip}"),
                    &to_router,
                );
            }
        }
        add(480, from_host, &snat(forwarded));

        for source in [host, forwarded] {
            let undo = format!("{untag}ct(zone={zone},nat),{to_host}");
            add(490, format!("{from_router},{ip}_dst={source}"), &undo);
        }
        for range in bridge
            .service_ranges
            .iter()
            .filter(|it| it.family() == family)
        {
            // A reply to a client that kept its address. The host still has its DNAT to undo.
            add(
                485,
                format!("{from_router},{ip}_src={range}"),
                &format!("{untag}{to_host}"),
            );
            // No load balancer matched this packet, and it must not leave the node.
            add(115, format!("{from_router},{ip}_dst={range}"), "drop");
        }
    }
}

/// The cluster IPs with session affinity to which the host forwards outside clients.
fn with_affinity(service_rules: &ServiceRules) -> BTreeSet<IpAddr> {
    let sticky = service_rules.values().filter(|rule| rule.sticky);
    sticky
        .filter_map(|rule| match rule.forwarding {
            Forwarding::Cluster(cluster_ip) => Some(cluster_ip.ip()),
            _ => None,
        })
        .collect()
}
