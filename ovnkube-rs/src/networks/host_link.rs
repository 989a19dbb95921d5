//! The link between a host and the gateway routers of primary networks, as both ends must see it.
//!
//! Those networks' ranges may overlap, so the host never sees a pod's address. It knows each network
//! by two addresses of the masquerade subnet, which follow from the network's id.

use std::net::{IpAddr, Ipv6Addr};

use ipnetwork::IpNetwork;
use smol_str::{SmolStr, format_smolstr};

use super::NetworkId;
use crate::net::{Family, Mac, Subnet, numeric};
use crate::ovn::marks::{DNS_CLIENT, EGRESS_ADDRESS};

/// The link's name in `ovn-bridge-mappings`.
pub(crate) const PHYSICAL_NETWORK: &str = "ovnkube-tenants";
pub(crate) const HOST_MAC: Mac = Mac([0x0a, 0x59, 0, 0, 0, 0]);
/// The upper-case letters keep it apart from every pod's port.
const PORT_PREFIX: &str = "TENANT-";

/// Offsets in the masquerade subnet.
const NEXT_HOP: u128 = 7;
/// As in Go ovnkube, a network's addresses are at this offset plus twice its id.
const NETWORKS: u128 = 9;
/// The second half of a /17, which is above the addresses of the last network.
const DNS_CLIENTS_V4: (u128, u8) = (1 << 14, 18);
/// A node's IPv6 subnet has more addresses than the masquerade subnet. Nothing else uses this range,
/// which is in the discard prefix of RFC 6666.
const DNS_CLIENTS_V6: (Ipv6Addr, u8) = (Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 0), 100);

/// The dummy address by which the host and the routers route to each other.
pub(crate) fn next_hop(masquerade: IpNetwork) -> IpAddr {
    masquerade.host(NEXT_HOP)
}

/// The source that replaces that of a client on another of the cluster's networks.
#[cfg(target_os = "linux")]
pub(crate) fn inside_client(masquerade: IpNetwork) -> IpAddr {
    masquerade.host(NEXT_HOP + 1)
}

/// The `pkt.mark` with which a router asks the host to give a packet this source.
pub(crate) fn egress_mark(address: IpAddr) -> u32 {
    let Mac([.., a, b, c, d]) = Mac::derived_from(address);
    EGRESS_ADDRESS | (u32::from_be_bytes([a, b, c, d]) % EGRESS_ADDRESS)
}

/// The destination by which a frame shows the host its [`egress_mark`]. It is a multicast address,
/// so Linux forwards the packet only if a rule has accepted it.
#[cfg(target_os = "linux")]
pub(crate) fn egress_mac(mark: u32) -> Mac {
    let [a, b, c, d] = mark.to_be_bytes();
    Mac([0x0b, 0x59, a, b, c, d])
}

/// The `pkt.mark` of a pod's DNS queries. It follows from the pod's addresses on the default
/// network, since no other pod has those, whatever its primary network.
pub(crate) fn dns_mark(default_ips: &[IpAddr]) -> Option<u32> {
    let number = numeric(*default_ips.iter().min()?) % u128::from(DNS_CLIENT);
    Some(DNS_CLIENT | u32::try_from(number).ok()?)
}

/// The sources with which the host sees marked DNS queries, each at the offset of its [`dns_mark`].
/// `None` if the masquerade subnet has no room for them.
pub(crate) fn dns_clients(masquerade: IpNetwork) -> Option<IpNetwork> {
    let ((offset, v4_prefix), (v6, v6_prefix)) = (DNS_CLIENTS_V4, DNS_CLIENTS_V6);
    match masquerade.family() {
        Family::V4 if masquerade.prefix() >= v4_prefix => None,
        Family::V4 => IpNetwork::new(masquerade.host(offset), v4_prefix).ok(),
        Family::V6 => IpNetwork::new(v6.into(), v6_prefix).ok(),
    }
}

impl NetworkId {
    /// Go ovnkube's limit, which keeps the keys of the switches that zones share apart.
    pub const LAST: Self = Self(4095);

    /// The highest id whose addresses fit in `masquerade`.
    pub fn last_in(masquerade: IpNetwork) -> Self {
        let room = masquerade.last_offset().saturating_sub(NETWORKS + 2) / 2;
        Self(room.try_into().unwrap_or(u16::MAX)).min(Self::LAST)
    }

    /// The addresses of all networks in `masquerade`, if it has room for one.
    #[cfg(target_os = "linux")]
    pub fn routers_in(masquerade: IpNetwork) -> Option<std::ops::RangeInclusive<IpAddr>> {
        let last = Self::last_in(masquerade);
        (last != Self::DEFAULT)
            .then(|| Self(1).router_address(masquerade)..=last.node_port_address(masquerade))
    }

    /// The source of all that the network's pods send out.
    pub fn router_address(self, masquerade: IpNetwork) -> IpAddr {
        masquerade.host(NETWORKS + 2 * u128::from(self.0))
    }

    /// Where the network's routers balance its node ports.
    pub fn node_port_address(self, masquerade: IpNetwork) -> IpAddr {
        masquerade.host(NETWORKS + 2 * u128::from(self.0) + 1)
    }

    /// A router ignores any other MAC, so a flow that is out of date misleads no packet.
    pub fn router_mac(self) -> Mac {
        let [high, low] = self.0.to_be_bytes();
        Mac([0x0a, 0x59, 0, 0, high, low])
    }

    /// ovn-controller puts this name in that of a patch port, which tells the agent whose port it is.
    pub fn localnet_port(self, node: &str) -> SmolStr {
        format_smolstr!("{PORT_PREFIX}{}-{node}", self.0)
    }

    #[cfg(target_os = "linux")]
    pub fn of_localnet_port(name: &str) -> Option<Self> {
        let (id, _) = name.strip_prefix(PORT_PREFIX)?.split_once('-')?;
        id.parse().ok().map(Self)
    }
}
