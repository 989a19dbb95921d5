//! The agent's counts of dropped packets.

use prometheus::{IntCounterVec, Result};

use super::Registrar;
use crate::objects::network_policy::Direction;

#[derive(Clone)]
pub(crate) struct FlowMetrics {
    dropped: IntCounterVec,
}

impl FlowMetrics {
    pub fn new(registrar: &mut Registrar) -> Result<Self> {
        Ok(Self {
            dropped: registrar.counters(
                "ovnkube_node_dropped_packets_total",
                &["namespace", "direction"],
                "Packets that ACLs dropped on their way to or from the pods of a namespace",
            )?,
        })
    }

    /// Adding 0 creates the series, so that Prometheus sees its first drops as an increase.
    pub fn add_dropped(&self, namespace: &str, direction: Direction, packets: u64) {
        let labels = [namespace, direction.pick("ingress", "egress")];
        self.dropped.with_label_values(&labels).inc_by(packets);
    }

    pub fn forget(&self, namespace: &str) {
        for direction in ["ingress", "egress"] {
            // It fails only for a series that does not exist.
            let _ = self.dropped.remove_label_values(&[namespace, direction]);
        }
    }
}
