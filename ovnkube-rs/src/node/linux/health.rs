//! Watches the daemons on this node, and the tunnels to other nodes.
//!
//! What is found here reaches `/readyz`, the metrics and the health report. It never keeps a CNI call
//! from being tried, and never changes the Node or the CNI configuration.

pub(super) mod daemons;
mod tunnels;

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, sleep_until};

use self::daemons::Daemons;
use self::tunnels::Tunnels;
use super::Agent;
use crate::controller::is_uncontested;
use crate::telemetry::reports::{HealthReport, Reporter};
use crate::telemetry::{NodeMetrics, Publisher};

const PERIOD: Duration = Duration::from_secs(10);
/// The period while any probe is failing.
const SHORT_PERIOD: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(4);

/// Counts failed probes in a row. Counting them rather than time means that a pause of this process
/// is blamed on nobody.
#[derive(Debug, Clone, Copy, Default)]
struct Misses(u32);

impl Misses {
    fn record(&mut self, has_answered: bool) {
        self.0 = if has_answered {
            0
        } else {
            self.0.saturating_add(1)
        };
    }

    fn any(self) -> bool {
        self.0 > 0
    }

    /// Fewer are normal while a daemon restarts or recomputes.
    fn is_outage(self) -> bool {
        self.0 >= 3
    }
}

pub(super) async fn run(agent: Agent, metrics: NodeMetrics) {
    let report = HealthReport {
        name: agent.name.clone(),
        ..HealthReport::default()
    };
    // With a zone for each node, one Lease serves both roles.
    let roles: &[&str] = match is_uncontested(&agent.config) {
        true => &["controller", "node"],
        false => &["node"],
    };
    let publisher = Publisher::new(
        agent.api.clone(),
        &agent.config,
        Reporter::Agent,
        report,
        roles,
    );
    // The Lease is deleted with its Node.
    let owners = || {
        let uid = agent.node.get()?.revision.uid.clone();
        Some(json!([{"apiVersion": "v1", "kind": "Node", "name": agent.name, "uid": uid}]))
    };
    tokio::join!(
        publisher.run(metrics.health.readiness(), owners),
        probe(&agent, &metrics)
    );
}

async fn probe(agent: &Agent, metrics: &NodeMetrics) {
    let (mut daemons, mut tunnels) = (Daemons::default(), Tunnels::new(metrics.tunnels.clone()));
    loop {
        let started = Instant::now();
        tokio::join!(daemons.probe(&agent.config), tunnels.probe(agent));
        let mut problems = daemons.problems(&agent.config);
        problems.extend(tunnels.problems());
        metrics.health.set_problems(problems);
        let is_failing = daemons.is_failing() || tunnels.is_failing();
        sleep_until(started + if is_failing { SHORT_PERIOD } else { PERIOD }).await;
    }
}
