//! The allocators' view of the northbound database.

use std::net::IpAddr;

use smol_str::SmolStr;

use crate::objects::{ObjectKey, PodAddresses};

/// What the northbound database already says about addresses.
pub(crate) trait ExistingPorts {
    fn port(&self, pod: &ObjectKey) -> Option<ExistingPort>;

    /// The address of `node`'s port to the hybrid overlay.
    fn overlay_address(&self, node: &str) -> Option<IpAddr>;

    /// Whether a port or an address set still holds `address`.
    fn holds_address(&self, address: IpAddr) -> bool;
}

/// An empty database.
pub(crate) struct NoPorts;

impl ExistingPorts for NoPorts {
    fn port(&self, _: &ObjectKey) -> Option<ExistingPort> {
        None
    }

    fn overlay_address(&self, _: &str) -> Option<IpAddr> {
        None
    }

    fn holds_address(&self, _: IpAddr) -> bool {
        false
    }
}

#[derive(Debug, Clone)]
pub(crate) struct ExistingPort {
    pub pod_uid: Option<SmolStr>,
    pub addresses: PodAddresses,
}
