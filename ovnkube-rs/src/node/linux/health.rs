//! Watches the daemons on this node, and the tunnels to other nodes.

use super::Agent;
use crate::telemetry::NodeMetrics;

pub(super) async fn run(_agent: Agent, _metrics: NodeMetrics) {}
