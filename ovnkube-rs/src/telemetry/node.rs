//! The agent's metrics.

use std::time::Duration;

use prometheus::{HistogramVec, Result};

use super::registrar::LATENCY_BUCKETS;
use super::{Health, Registrar, RoleHealth};
use crate::config::Config;

#[derive(Clone)]
pub(crate) struct NodeMetrics {
    pub health: RoleHealth,
    #[cfg(target_os = "linux")]
    pub flows: super::flows::FlowMetrics,
    #[cfg(target_os = "linux")]
    pub tunnels: prometheus::IntGaugeVec,
    cni_requests: HistogramVec,
}

impl NodeMetrics {
    pub fn new(config: &Config, registrar: &mut Registrar, health: &Health) -> Result<Self> {
        let help = "1 if this node serves NodePorts";
        let node_port = registrar.gauge("ovnkube_node_nodeport_enabled", help)?;
        node_port.set(config.gateway.node_port.into());
        let readiness = vec![registrar.role("ovnkube_node")?];
        Ok(Self {
            health: health.role("node", readiness, registrar.problems("ovnkube_node")?),
            #[cfg(target_os = "linux")]
            tunnels: registrar.gauges(
                "ovnkube_node_tunnel_up",
                &["peer"],
                "1 while this node answers pings through the tunnel",
            )?,
            #[cfg(target_os = "linux")]
            flows: super::flows::FlowMetrics::new(registrar)?,
            cni_requests: registrar.histograms(
                "ovnkube_node_cni_request_duration_seconds",
                &["command", "err"],
                LATENCY_BUCKETS,
                "Time to answer a call of the CNI plugin",
            )?,
        })
    }

    pub fn cni_request(&self, command: &str, failed: bool, took: Duration) {
        let labels = [command, if failed { "true" } else { "false" }];
        let requests = self.cni_requests.with_label_values(&labels);
        requests.observe(took.as_secs_f64());
    }
}
