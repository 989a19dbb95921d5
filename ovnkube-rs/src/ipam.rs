//! Allocates node subnets, node ids and pod addresses.
//!
//! Allocations are stored only in Node annotations and Pod status. A value that an object already
//! shows is *recorded*. A value that has been chosen but not yet seen in its object is *offered*,
//! and is withdrawn if another object turns out to have recorded it.

mod allocation;
mod attachments;
mod existing;
mod ledger;
mod nodes;
mod pods;
mod subnet_room;
#[cfg(test)]
mod tenant_tests;
#[cfg(test)]
mod tests;

pub(crate) use allocation::{NodeAllocation, NodeProblem};
pub(crate) use attachments::{Attachment, AttachmentAllocator, AttachmentContext, Lease};
pub(crate) use existing::{ExistingPort, ExistingPorts, NetworkAddress, NoPorts};
pub(crate) use nodes::NodeAllocator;
pub(crate) use pods::reservations::{Reservation, SubnetFull};
pub(crate) use pods::{Assignment, PodAllocator, PodProblem};
pub(crate) use subnet_room::SubnetRoom;

/// How much of a pool is taken.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub(crate) struct Usage {
    pub used: usize,
    pub capacity: u64,
}
