//! Turns what the leader sees and does into metrics, at a fixed cost for each event.

#[cfg(test)]
mod tests;

use std::future::pending;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use smol_str::SmolStr;
use tokio::time::{Instant, sleep_until};

use crate::ipam::Usage;
use crate::networks::Subject;
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::store::Change;
use crate::objects::{EgressIp, ObjectKey, Pod};
use crate::telemetry::{ControllerMetrics, set};
use crate::topology::Inputs;

/// Updating the gauges visits every node and pod. Updates are spaced by one second for each this
/// many objects, so that they take the same share of the CPU in a cluster of any size.
const OBJECTS_PER_SECOND_OF_DELAY: usize = 10_000;

/// A scheduled pod that has no annotation yet.
struct PendingPod {
    seen: Instant,
    has_port: bool,
}

pub(super) struct MetricsRecorder {
    pub metrics: ControllerMetrics,
    pending_pods: HashMap<ObjectKey, PendingPod>,
    gauges_due: Option<Instant>,
    gauge_delay: Duration,
    nodes: HashSet<SmolStr>,
    reasons: HashSet<&'static str>,
}

fn awaits_address(pod: &Pod) -> bool {
    pod.is_on_pod_network() && pod.recorded.is_ok() && pod.proven_ips().is_empty()
}

impl MetricsRecorder {
    pub fn new(metrics: ControllerMetrics) -> Self {
        Self {
            metrics,
            pending_pods: HashMap::default(),
            gauges_due: None,
            gauge_delay: Duration::from_secs(1),
            nodes: HashSet::default(),
            reasons: HashSet::default(),
        }
    }

    /// Counts a watch event, and times new pods. Call it before `change` is applied to `cluster`.
    pub fn observe(&mut self, change: &ClusterChange, cluster: &Cluster) {
        if let Some(labels) = cluster.event_of(change) {
            self.metrics.events.with_label_values(&labels).inc();
        }
        match change {
            ClusterChange::Pod(Change::Applied(pod)) if awaits_address(pod) => {
                self.pending_pods
                    .entry(pod.key.clone())
                    .or_insert(PendingPod {
                        seen: Instant::now(),
                        has_port: false,
                    });
            }
            ClusterChange::Pod(Change::Applied(pod)) => {
                if let Some(pending_pod) = self.pending_pods.remove(&pod.key)
                    && pending_pod.has_port
                    && matches!(pod.recorded, Ok(Some(_)))
                {
                    let waited = pending_pod.seen.elapsed().as_secs_f64();
                    self.metrics.pod_annotated.observe(waited);
                }
            }
            ClusterChange::Pod(Change::Deleted(key)) => drop(self.pending_pods.remove(key)),
            ClusterChange::Pod(Change::Listed(_)) => self.pending_pods.clear(),
            _ => {}
        }
    }

    /// Counts lost egress nodes and moved addresses. Call it before `change` is applied.
    pub fn observe_egress(&mut self, change: &ClusterChange, inputs: Inputs) {
        let objects = &inputs.cluster.egress_ips;
        match change {
            ClusterChange::Reachability(Change::Applied(new)) if !new.verdict.is_alive => {
                let known = inputs.cluster.reachability.get(&new.key);
                let mut held = objects.iter().flat_map(EgressIp::held);
                let had_addresses = known.is_none_or(|it| it.verdict.is_alive)
                    && held.any(|it| it.node == new.key.name);
                self.metrics.egress_nodes_lost.inc_by(had_addresses.into());
            }
            ClusterChange::EgressIp(Change::Applied(new))
                if inputs.config.roles.duties.manages_cluster =>
            {
                let before = objects.get(&new.key).into_iter().flat_map(EgressIp::held);
                let moved = before.filter(|it| {
                    new.addresses.contains(&it.address) && !new.assignments.contains(it)
                });
                self.metrics.egress_ips_moved.inc_by(moved.count() as u64);
            }
            _ => {}
        }
    }

    /// Records that `subject` has been planned. `in_sync` says that the database holds all of its
    /// plan.
    pub fn planned(&mut self, subject: &Subject, inputs: Inputs, in_sync: bool) {
        self.schedule_gauges();
        if let (Subject::Pod(key), true) = (subject, in_sync)
            && let Some(pending_pod) = self.pending_pods.get_mut(key)
            && inputs.pods.get(key).is_some()
            && !std::mem::replace(&mut pending_pod.has_port, true)
        {
            let waited = pending_pod.seen.elapsed().as_secs_f64();
            self.metrics.port_created.observe(waited);
        }
    }

    /// Reports how many annotation patches are waiting to be written.
    pub fn set_pending_annotations(&mut self, annotations: usize) {
        set(&self.metrics.queue_depth, "annotations", annotations);
    }

    pub fn schedule_gauges(&mut self) {
        (self.gauges_due).get_or_insert_with(|| Instant::now() + self.gauge_delay);
    }

    /// Completes when [`Self::update_gauges`] should run. Cancel safe.
    pub async fn gauges_due(&self) {
        match self.gauges_due {
            Some(due) => sleep_until(due).await,
            None => pending().await,
        }
    }

    /// `stuck` yields the Event reason of each object that has a problem.
    pub fn update_gauges(&mut self, inputs: Inputs, stuck: impl Iterator<Item = &'static str>) {
        self.gauges_due = None;
        let metrics = &self.metrics;
        let mut counts: HashMap<_, usize> = self.reasons.iter().map(|&it| (it, 0)).collect();
        stuck.for_each(|reason| *counts.entry(reason).or_default() += 1);
        for (reason, count) in counts {
            self.reasons.insert(reason);
            set(&metrics.stuck, reason, count);
        }

        let mut gone = std::mem::take(&mut self.nodes);
        let mut objects = 0;
        for node in inputs.cluster.nodes.iter() {
            objects += 1;
            if let Some(usage) = inputs.pods.usage(node, inputs.nodes) {
                objects += usage.used;
                set(&metrics.addresses, node.name(), usage.capacity);
                set(&metrics.addresses_allocated, node.name(), usage.used);
                gone.remove(node.name());
                self.nodes.insert(node.name().clone());
            }
        }
        self.gauge_delay =
            Duration::from_secs((objects / OBJECTS_PER_SECOND_OF_DELAY).max(1) as u64);
        for node in gone {
            for gauges in [&metrics.addresses, &metrics.addresses_allocated] {
                let _ = gauges.remove_label_values(&[node.as_str()]);
            }
        }

        if inputs.config.roles.duties.manages_cluster {
            let held = inputs.cluster.egress_ips.iter().flat_map(EgressIp::held);
            metrics.egress_ips.set(held.count() as i64);
            for family in inputs.network.families() {
                let Usage { used, capacity } = inputs.nodes.usage(family);
                set(&metrics.subnets[family], &inputs.network.name, capacity);
                set(
                    &metrics.subnets_allocated[family],
                    &inputs.network.name,
                    used,
                );
            }
        }
    }
}
