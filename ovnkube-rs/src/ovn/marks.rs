//! The values of `pkt.mark` that more than one planner, or a planner and the agent, must agree on.

/// A pod's reply to an outside client, which must leave by the path that its connection came by.
pub(crate) const REPLY: i64 = 42;
/// A load-balanced packet that `lb_force_snat_ip` would miss.
pub(crate) const RETRANSMISSION: i64 = 1010;
/// A packet that may leave only for one of its pod's external gateways.
pub(crate) const TO_EXTERNAL_GATEWAY: i64 = 1011;
/// Replaces that mark where the packet leaves like any other pod's. A policy cannot clear a mark.
pub(crate) const FALLEN_BACK: i64 = 1012;
/// A reply that a gateway router returns to the cluster router, since its connection came by the host.
pub(crate) const HANDED_BACK: i64 = 1013;
/// A datagram that the agent has fragmented, and whose original the gateway router has had too.
#[cfg(target_os = "linux")]
pub(crate) const FRAGMENTED: i64 = 1014;
/// A packet that may not leave a primary network, since this node has no egress address for its pod.
pub(crate) const NO_EGRESS_ADDRESS: u32 = 1020;
/// On a primary network's gateway router, the bits below this one name the address to leave with.
pub(crate) const EGRESS_ADDRESS: u32 = 1 << 30;
/// There too, the bits below this one name the pod that has sent a DNS query.
pub(crate) const DNS_CLIENT: u32 = 1 << 28;
