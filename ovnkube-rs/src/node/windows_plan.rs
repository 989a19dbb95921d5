//! The Host Compute Network (HCN) objects that a Windows node should have, and the steps that lead
//! there from those it has. Nothing here calls Windows, so it is tested on any system.

pub(super) mod network;
pub(super) mod policy;
pub(super) mod sandbox;
pub(super) mod schema;
pub(super) mod services;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use self::schema::Guid;
use crate::net::Mac;

/// This node's overlay network, once it exists.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Overlay {
    pub id: Guid,
    pub subnet: IpNetwork,
    /// The host's end of the tunnels.
    pub address: IpAddr,
    /// The MAC of the adapter that has `address`.
    pub host_mac: Mac,
    pub pod_mtu: u32,
}
