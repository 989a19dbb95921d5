//! The link between a host and the gateway routers of primary networks, as both ends must see it.
//!
//! Those networks' ranges may overlap, so the host never sees a pod's address. It knows each network
//! by two addresses of the masquerade subnet, which follow from the network's id.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::{SmolStr, format_smolstr};

use super::NetworkId;
use crate::net::{Mac, Subnet};

/// The link's name in `ovn-bridge-mappings`.
pub(crate) const PHYSICAL_NETWORK: &str = "ovnkube-tenants";
pub(crate) const HOST_MAC: Mac = Mac([0x0a, 0x59, 0, 0, 0, 0]);
/// The upper-case letters keep it apart from every pod's port.
const PORT_PREFIX: &str = "TENANT-";

/// Offsets in the masquerade subnet.
const NEXT_HOP: u128 = 7;
/// As in Go ovnkube, a network's addresses are at this offset plus twice its id.
const NETWORKS: u128 = 9;

/// The dummy address by which the host and the routers route to each other.
pub(crate) fn next_hop(masquerade: IpNetwork) -> IpAddr {
    masquerade.host(NEXT_HOP)
}

/// The source that replaces that of a client on another of the cluster's networks.
#[cfg(target_os = "linux")]
pub(crate) fn inside_client(masquerade: IpNetwork) -> IpAddr {
    masquerade.host(NEXT_HOP + 1)
}

impl NetworkId {
    /// Go ovnkube's limit, which keeps the keys of the switches that zones share apart.
    pub const LAST: Self = Self(4095);

    /// The highest id whose addresses fit in `masquerade`.
    pub fn last_in(masquerade: IpNetwork) -> Self {
        let room = masquerade.last_offset().saturating_sub(NETWORKS + 2) / 2;
        Self(room.try_into().unwrap_or(u16::MAX)).min(Self::LAST)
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
