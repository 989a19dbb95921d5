//! Hands out node subnets, node ids and pod addresses.
//!
//! A Node's annotations and a Pod's status are the record. What one holds is *recorded*; what has
//! been chosen but not yet seen in one is only *offered*, and gives way to any record.

mod allocation;
mod existing;
mod ledger;
mod nodes;
mod pods;
#[cfg(test)]
mod tenant_tests;
#[cfg(test)]
mod tests;

pub(crate) use allocation::{NodeAllocation, NodeProblem};
pub(crate) use existing::{ExistingPort, ExistingPorts, NoPorts};
pub(crate) use nodes::NodeAllocator;
pub(crate) use pods::{Assignment, PodAllocator, PodProblem};

/// How much of a pool is taken.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub(crate) struct Usage {
    pub used: usize,
    pub capacity: u64,
}
