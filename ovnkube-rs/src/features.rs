//! What is built on the topology, one folder each.

pub(crate) mod hybrid_overlay;
pub(crate) mod network_policy;
pub(crate) mod services;
