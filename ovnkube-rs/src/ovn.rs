//! OVN's databases: how rows are described and named, and how a database is made to hold them.
//!
//! Only `connection` and `database_ports` do I/O.

#[cfg(not(planner_only))]
pub(crate) mod connection;
#[cfg(not(planner_only))]
pub(crate) mod database_ports;
pub(crate) mod group;
pub(crate) mod marks;
pub(crate) mod names;
pub(crate) mod plan;
pub(crate) mod priorities;
#[cfg(not(planner_only))]
pub(crate) mod reconcile;
pub(crate) mod release;
pub(crate) mod rows;
pub(crate) mod tables;
