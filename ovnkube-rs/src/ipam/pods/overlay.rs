//! The hybrid overlay's reservation, and the methods by which the model reaches it.

use std::collections::BTreeSet;
use std::net::IpAddr;

use smol_str::SmolStr;

use super::PodAllocator;
use super::reservations::{Reservation, SubnetFull};
use crate::ipam::NodeAllocator;
use crate::net::Family;
use crate::objects::cluster::Cluster;

pub(super) static OVERLAY_ADDRESS: Reservation = Reservation {
    name: "hybrid overlay",
    family: Family::V4,
    preferred_offset: 3,
    is_needed: NodeAllocator::has_hybrid,
    recorded: |node| *node.hybrid_router_ip.as_ref().ok()?,
};

impl PodAllocator {
    pub fn overlay_address(&self, node: &str) -> Option<Result<IpAddr, String>> {
        let explain = |SubnetFull(subnet)| {
            format!(
                "no address is free in {subnet} for the hybrid overlay, so pods here and on Windows \
                 nodes cannot reach each other; it gets one as soon as a pod here ends"
            )
        };
        let outcome = self.reserved_address(&OVERLAY_ADDRESS, node)?;
        Some(outcome.map_err(explain))
    }

    pub fn review_overlay(
        &mut self,
        changed: BTreeSet<SmolStr>,
        cluster: &Cluster,
        nodes: &NodeAllocator,
    ) {
        self.review_reservations(changed, cluster, nodes);
    }

    pub fn retry_overlay_if_waiting(&mut self, node: &SmolStr) {
        self.retry_waiting_reservations(node);
    }
}
