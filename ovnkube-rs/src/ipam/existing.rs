//! The allocators' view of the northbound database.

use std::net::IpAddr;

use smol_str::SmolStr;

use super::Reservation;
use crate::objects::{ObjectKey, PodAddresses};

/// An address with the row label of its network, since the ranges of networks may overlap.
pub(crate) type NetworkAddress = (Option<SmolStr>, IpAddr);

/// What the northbound database already says about addresses. Unless a method names a
/// network, it is about the default one.
pub(crate) trait ExistingPorts {
    fn port(&self, pod: &ObjectKey) -> Option<ExistingPort>;

    /// The address in `node`'s logical port for `reservation`.
    fn reserved_address(&self, reservation: &Reservation, node: &str) -> Option<IpAddr>;

    /// Whether a port or an address set still holds `address`.
    fn holds_address(&self, address: IpAddr) -> bool;

    /// The same, for a network other than the default one.
    fn holds_address_on(&self, _network: &SmolStr, _address: IpAddr) -> bool {
        false
    }
}

/// An empty database.
pub(crate) struct NoPorts;

impl ExistingPorts for NoPorts {
    fn port(&self, _: &ObjectKey) -> Option<ExistingPort> {
        None
    }

    fn reserved_address(&self, _: &Reservation, _: &str) -> Option<IpAddr> {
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
