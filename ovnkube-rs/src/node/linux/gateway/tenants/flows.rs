//! The flows of the primary networks' bridge. Each passes a packet between the host and one router,
//! and none tracks a connection.

use std::collections::BTreeMap;

use ipnetwork::IpNetwork;

use super::TenantServices;
use crate::config::Network;
use crate::net::{Family, Subnet};
use crate::networks::NetworkId;
use crate::networks::host_link::{HOST_MAC, inside_client};
use crate::node::linux::gateway::flows::{Flows, ip_word};

const BY_NETWORK: u8 = 0;
/// Packets from a router that have one of its own sources.
const TO_HOST: u8 = 1;

/// `ports` has the OpenFlow port of each network's router.
pub(super) fn flows(
    network: &Network,
    ports: &BTreeMap<NetworkId, u32>,
    services: &TenantServices,
    service_ranges: &[IpNetwork],
) -> String {
    let mut flows = Flows::default();
    flows.add(BY_NETWORK, 0, "", "drop");
    let mut addresses = Vec::from_iter(services.translated.iter().map(|(&ip, &id)| (ip, id)));
    for family in network.families() {
        let (ip, masquerade) = (ip_word(family), network.masquerade[family]);
        for &id in ports
            .keys()
            .filter(|id| **id <= NetworkId::last_in(masquerade))
        {
            let own = [
                id.router_address(masquerade),
                id.node_port_address(masquerade),
            ];
            addresses.extend(own.map(|address| (address, id)));
        }

        // This holds even if the host's rules are lost.
        let allowed = services.allowed.iter().copied();
        let allowed = allowed.filter(|it| Family::of(*it) == family);
        for address in allowed.chain([inside_client(masquerade)]) {
            let matches = format!("{ip},{ip}_dst={address}");
            flows.add(TO_HOST, 200, matches, "output:LOCAL");
        }
        let cluster_ips = service_ranges.iter().filter(|it| it.family() == family);
        for range in network.inner_ranges(family).chain(cluster_ips.copied()) {
            flows.add(TO_HOST, 100, format_args!("{ip},{ip}_dst={range}"), "drop");
        }
        flows.add(TO_HOST, 0, ip, "output:LOCAL");
    }
    for (address, id) in addresses {
        let Some(port) = ports.get(&id) else {
            continue;
        };
        let (ip, router) = (ip_word(Family::of(address)), id.router_mac());
        flows.add(
            BY_NETWORK,
            100,
            format_args!(
                "in_port={port},dl_src={router},dl_dst={HOST_MAC},{ip},{ip}_src={address}"
            ),
            format_args!("goto_table:{TO_HOST}"),
        );
        flows.add(
            BY_NETWORK,
            100,
            format_args!("in_port=LOCAL,{ip},{ip}_dst={address}"),
            format_args!("set_field:{router}->eth_dst,output:{port}"),
        );
    }
    flows.0
}
