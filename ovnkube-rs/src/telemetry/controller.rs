//! The controller's metrics. As in Go ovnkube, each of its two duties has a prefix.

use prometheus::{
    Histogram, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Result,
};

use super::registrar::LATENCY_BUCKETS;
use super::{Health, Registrar, RoleHealth};
use crate::config::Config;
use crate::net::PerFamily;
use crate::ovn::reconcile::{OwnerKey, Reconciler};

#[derive(Clone)]
pub(crate) struct ControllerMetrics {
    pub health: RoleHealth,
    leader: Vec<IntGauge>,
    pub events: IntCounterVec,
    pub queue_depth: IntGaugeVec,
    pub stuck: IntGaugeVec,
    pub connected: IntGaugeVec,
    batch_size: HistogramVec,
    transactions: HistogramVec,
    repairs: IntCounterVec,
    pub southbound_lag: IntGauge,
    pub node_lag: IntGaugeVec,
    pub northbound_timestamp: IntGauge,
    pub southbound_timestamp: IntGauge,
    pub port_created: Histogram,
    pub pod_annotated: Histogram,
    pub addresses: IntGaugeVec,
    pub addresses_allocated: IntGaugeVec,
    pub subnets: PerFamily<IntGaugeVec>,
    pub subnets_allocated: PerFamily<IntGaugeVec>,
    pub egress_ips: IntGauge,
    pub egress_nodes_lost: IntCounter,
    pub egress_ips_moved: IntCounter,
}

pub(crate) fn set(gauges: &IntGaugeVec, label: &str, value: impl TryInto<i64>) {
    let gauge = gauges.with_label_values(&[label]);
    gauge.set(value.try_into().unwrap_or(i64::MAX));
}

impl ControllerMetrics {
    pub fn new(config: &Config, registrar: &mut Registrar, health: &Health) -> Result<Self> {
        let duties = config.roles.duties;
        let prefixes = [
            duties.programs_zone.then_some("ovnkube_controller"),
            duties.manages_cluster.then_some("ovnkube_clustermanager"),
        ];
        let (mut readiness, mut leader) = (Vec::new(), Vec::new());
        for prefix in prefixes.into_iter().flatten() {
            readiness.push(registrar.role(prefix)?);
            let help = "1 while this process holds the lease";
            leader.push(registrar.gauge(&format!("{prefix}_leader"), help)?);
        }
        let mut subnets = |what: &str, help| -> Result<_> {
            let mut gauges = |family| {
                let name = format!("ovnkube_clustermanager_{what}_{family}_host_subnets");
                registrar.gauges(&name, &["network_name"], help)
            };
            Ok(PerFamily {
                v4: gauges("v4")?,
                v6: gauges("v6")?,
            })
        };
        let unlabelled = |all: HistogramVec| all.with_label_values::<&str>(&[]);
        Ok(Self {
            subnets: subnets("num", "Node subnets that the pod ranges hold")?,
            subnets_allocated: subnets("allocated", "Node subnets that nodes have")?,
            health: health.role(
                "controller",
                readiness,
                registrar.problems("ovnkube_controller")?,
            ),
            leader,
            egress_ips: registrar.gauge(
                "ovnkube_clustermanager_num_egress_ips",
                "Egress addresses that are assigned to a node",
            )?,
            egress_nodes_lost: registrar.counter(
                "ovnkube_clustermanager_egress_ips_node_unreachable_total",
                "Times that a node with egress addresses stopped answering probes",
            )?,
            egress_ips_moved: registrar.counter(
                "ovnkube_clustermanager_egress_ips_rebalance_total",
                "Times that an egress address was taken from its node",
            )?,
            events: registrar.counters(
                "ovnkube_controller_resource_update_total",
                &["name", "event"],
                "Changes to Kubernetes objects that the leader has taken in",
            )?,
            queue_depth: registrar.gauges(
                "ovnkube_controller_queue_depth",
                &["queue"],
                "Objects that wait for a transaction or for their annotation",
            )?,
            stuck: registrar.gauges(
                "ovnkube_controller_stuck_objects",
                &["reason"],
                "Objects with a standing problem, by the reason of their Event",
            )?,
            connected: registrar.gauges(
                "ovnkube_controller_database_connected",
                &["database"],
                "1 while the database is connected",
            )?,
            batch_size: registrar.histograms(
                "ovnkube_controller_batch_operations",
                &["database"],
                (1.0, 13),
                "Operations in one transaction",
            )?,
            transactions: registrar.histograms(
                "ovnkube_controller_transaction_duration_seconds",
                &["database", "err"],
                LATENCY_BUCKETS,
                "Time from sending a transaction to its answer",
            )?,
            repairs: registrar.counters(
                "ovnkube_controller_repairs_total",
                &["database"],
                "Repairs of rows that someone else changed, added or removed",
            )?,
            southbound_lag: registrar.gauge(
                "ovnkube_controller_southbound_lag_seconds",
                "For how long ovn-northd has owed an answer to a probe",
            )?,
            node_lag: registrar.gauges(
                "ovnkube_controller_node_lag_seconds",
                &["node"],
                "For how long a node has been behind the southbound database",
            )?,
            northbound_timestamp: registrar.gauge(
                "ovnkube_controller_nb_e2e_timestamp",
                "When the northbound database last answered the leader",
            )?,
            southbound_timestamp: registrar.gauge(
                "ovnkube_controller_sb_e2e_timestamp",
                "That time, less the lag of the southbound database",
            )?,
            port_created: unlabelled(registrar.histograms(
                "ovnkube_controller_pod_first_seen_lsp_created_duration_seconds",
                &[],
                (0.01 / 8.0, 18),
                "Time from seeing a scheduled pod until its port is committed",
            )?),
            pod_annotated: unlabelled(registrar.histograms(
                "ovnkube_controller_pod_creation_latency_seconds",
                &[],
                LATENCY_BUCKETS,
                "Time from seeing a scheduled pod until seeing its annotation",
            )?),
            addresses: registrar.gauges(
                "ovnkube_controller_num_pod_addresses",
                &["node"],
                "Pods that a node's subnets have room for",
            )?,
            addresses_allocated: registrar.gauges(
                "ovnkube_controller_allocated_pod_addresses",
                &["node"],
                "Pods on a node that have their addresses",
            )?,
        })
    }

    /// Updates readiness. `connected` is the state of the northbound connection, or `None` without
    /// one. Until it is `up_to_date` the controller keeps its previous readiness, so that a
    /// take-over does not fail a probe.
    pub fn update_readiness(&self, connected: Option<bool>, up_to_date: bool) {
        if let Some(connected) = connected {
            set(&self.connected, "northbound", connected);
        }
        if connected == Some(false) {
            (self.health).not_ready("no connection to the northbound database");
        } else if up_to_date {
            self.health.ready();
        }
    }

    /// Moves the reconciler's activity counts into the metrics. The first pass after a take-over is
    /// not counted as repair. Returns the number of repairs, and the owner of the first.
    pub fn database(
        &self,
        name: &str,
        reconciler: &mut Reconciler<impl OwnerKey>,
        was_in_sync: bool,
    ) -> (usize, Option<String>) {
        set(&self.queue_depth, name, reconciler.backlog());
        let activity = reconciler.take_activity();
        let repairs = match was_in_sync {
            true => (activity.repairs, activity.first_repaired),
            false => (0, None),
        };
        (self.repairs.with_label_values(&[name])).inc_by(repairs.0 as u64);
        for batch in activity.batches {
            let size = self.batch_size.with_label_values(&[name]);
            size.observe(batch.operations as f64);
            let labels = [name, if batch.failed { "true" } else { "false" }];
            let time = self.transactions.with_label_values(&labels);
            time.observe(batch.took.as_secs_f64());
        }
        repairs
    }

    /// Sets the leader gauge. Losing the lease also clears the metrics that only a leader updates.
    pub fn set_leading(&self, leading: bool) {
        for gauge in &self.leader {
            gauge.set(leading.into());
        }
        if leading {
            return;
        }
        self.egress_ips.set(0);
        let (all, used) = (&self.subnets, &self.subnets_allocated);
        let subnets = [&all.v4, &all.v6, &used.v4, &used.v6];
        let others = [
            &self.queue_depth,
            &self.connected,
            &self.stuck,
            &self.addresses,
            &self.addresses_allocated,
        ];
        subnets.into_iter().chain(others).for_each(|it| it.reset());
    }
}
