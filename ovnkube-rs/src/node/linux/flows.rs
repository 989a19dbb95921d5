//! Observes the connections and drops on this node.

use super::Agent;
use crate::telemetry::flows::FlowMetrics;

pub(super) async fn run(_agent: Agent, _metrics: FlowMetrics) {}
