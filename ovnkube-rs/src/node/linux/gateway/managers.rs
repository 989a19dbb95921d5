//! Detects a network manager, DHCP client or VRRP daemon that would conflict with moving a NIC's
//! addresses to a bridge.

use std::fs;

use rtnetlink::packet_route::route::RouteProtocol;

use crate::node::linux::netlink::{KernelError, Link, Netlink};

const DHCP_CLIENT_PORT: u32 = 68;
const VRRP: u32 = 112;

/// Returns the conflict, if there is one, worded to follow "not taking over NIC, since".
pub(super) fn conflict(netlink: &mut Netlink, nic: &Link) -> Result<Option<String>, KernelError> {
    let addresses = netlink.addresses()?;
    let mut own = addresses
        .iter()
        .filter(|it| it.link == nic.index && it.is_global());
    if let Some(leased) = own.find(|address| address.is_leased()) {
        return Ok(Some(format!(
            "{} is leased, and nothing would renew it on a bridge",
            leased.cidr
        )));
    }
    let routes = netlink.routes()?;
    let has_dhcp_route =
        (routes.iter()).any(|it| it.link == nic.index && it.protocol == RouteProtocol::Dhcp);
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    Ok(conflict_in_files(nic.index, has_dhcp_route, read).map(str::to_owned))
}

fn conflict_in_files(
    index: u32,
    has_dhcp_route: bool,
    read: impl Fn(&str) -> String,
) -> Option<&'static str> {
    let value = |path: &str, key: &str| {
        let text = read(&format!("{path}/{index}"));
        let found = text
            .lines()
            .find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
        found.map(str::to_owned).filter(|value| !value.is_empty())
    };
    let columns = |table: &str, column: usize| {
        let text = read(&format!("/proc/net/{table}"));
        let rows = text.lines().skip(1);
        Vec::from_iter(rows.filter_map(|row| row.split_whitespace().nth(column).map(str::to_owned)))
    };
    // /proc/net/raw lists a socket's protocol in the column for the port.
    let has_socket = |table: &str, port: u32| {
        columns(table, 1)
            .iter()
            .any(|local| local.ends_with(&format!(":{port:04X}")))
    };
    // Older DHCP clients add an address that never expires, so look for their sockets too: UDP port
    // 68, and a packet socket on this link.
    let has_dhcp_client =
        has_socket("udp", DHCP_CLIENT_PORT) && columns("packet", 4).contains(&index.to_string());
    let networkd = |key| value("/run/systemd/netif/links", key);
    let network_manager = |key| value("/run/NetworkManager/devices", key);
    if has_dhcp_route || has_dhcp_client {
        Some("a DHCP client runs on it")
    } else if value("/run/systemd/resolve/netif", "SERVERS")
        .or_else(|| networkd("DNS"))
        .is_some()
    {
        Some("it carries the host's DNS settings, which systemd-resolved would stop using")
    } else if networkd("ADMIN_STATE").is_some_and(|state| state != "unmanaged") {
        Some("systemd-networkd manages it")
    } else if network_manager("managed").is_some_and(|it| it == "true")
        && network_manager("connection-uuid").is_some()
    {
        Some("NetworkManager manages it")
    } else if has_socket("raw", VRRP) || has_socket("raw6", VRRP) {
        Some("a VRRP daemon such as keepalived runs on this host")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_manager_is_known_by_what_it_records_of_the_link() {
        let udp = (
            "/proc/net/udp",
            "sl local_address\n 7: 00000000:0044 00000000:0000 07",
        );
        let packet = |index| format!("sk RefCnt Type Proto Iface\n0 3 3 0003 {index} 1");
        let (own, other) = (packet(2), packet(3));
        for (files, words) in [
            (vec![udp, ("/proc/net/packet", &*own)], Some("DHCP")),
            (vec![udp, ("/proc/net/packet", &*other)], None),
            (
                vec![(
                    "/run/systemd/resolve/netif/2",
                    "LLMNR=yes\nSERVERS=192.0.2.53\n",
                )],
                Some("DNS"),
            ),
            (
                vec![(
                    "/run/systemd/netif/links/2",
                    "ADMIN_STATE=configured\nDNS=192.0.2.53\n",
                )],
                Some("DNS"),
            ),
            (
                vec![(
                    "/run/systemd/netif/links/2",
                    "ADMIN_STATE=configured\nDNS=\n",
                )],
                Some("networkd"),
            ),
            (
                vec![("/run/systemd/netif/links/2", "ADMIN_STATE=unmanaged\n")],
                None,
            ),
            (
                vec![("/run/systemd/netif/links/3", "ADMIN_STATE=configured\n")],
                None,
            ),
            (
                vec![(
                    "/run/NetworkManager/devices/2",
                    "[device]\nmanaged=true\nconnection-uuid=1\n",
                )],
                Some("NetworkManager"),
            ),
            (vec![("/run/NetworkManager/devices/2", "[device]\n")], None),
            (
                vec![(
                    "/proc/net/raw",
                    "sl local_address\n 1: 00000000:0070 00000000:0000",
                )],
                Some("VRRP"),
            ),
        ] {
            let read = |path: &str| {
                files
                    .iter()
                    .filter(|it| it.0 == path)
                    .map(|it| it.1)
                    .collect()
            };
            match (conflict_in_files(2, false, read), words) {
                (Some(conflict), Some(words)) => assert!(conflict.contains(words), "{conflict}"),
                (conflict, words) => assert_eq!(conflict, words, "{files:?}"),
            }
        }
    }
}
