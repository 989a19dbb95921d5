//! The leader's loop: apply changes, allocate, plan, commit, and write to the objects.

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::future::OptionFuture;
use tokio::time::{Instant, sleep_until};
use tracing::{info, warn};

use super::ControllerError;
use super::heartbeat::Heartbeat;
use super::lag::LagMonitor;
use super::prober::{Prober, Verdicts};
use super::recorder::MetricsRecorder;
use super::repair_log::RepairLog;
use super::settling::Settling;
use super::standby::View;
use super::warnings::Warnings;
use super::writer::Writer;
use crate::api_server::api::Api;
use crate::api_server::lease::Term;
use crate::api_server::watches::Watches;
use crate::controller::northbound::Northbound;
use crate::controller::southbound::Southbound;
use crate::features::Model;
use crate::ipam::{ExistingPorts, NoPorts};
use crate::model::CommitState;
use crate::networks::{NetworkId, Owner, Subject};
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::store::Change;
use crate::objects::warning::Warning;
use crate::ovn::plan::Plan;
use crate::telemetry::ControllerMetrics;

pub(super) struct Leader {
    model: Model,
    watches: Watches,
    /// `None` in a cluster manager, which plans only to learn what is wrong with objects.
    northbound: Option<Northbound>,
    southbound: Option<Southbound>,
    writer: Writer,
    warnings: Warnings,
    recorder: MetricsRecorder,
    term: Term,
    heartbeat: Option<Heartbeat>,
    lag: Option<LagMonitor>,
    repair_log: RepairLog,
    prober: Option<Prober>,
    /// Kept for the next term's prober.
    verdicts: Option<Verdicts>,
    settling: Settling,
    /// When networks are next taken off the nodes that no longer use them.
    idle_check: Option<Instant>,
    in_sync_once: bool,
}

impl Leader {
    pub fn new(
        model: Model,
        watches: Watches,
        northbound: Option<Northbound>,
        southbound: Option<Southbound>,
        api: Api,
        term: Term,
        metrics: ControllerMetrics,
    ) -> Self {
        Self {
            writer: Writer::new(
                api.clone(),
                model.inputs().config.kubernetes.write_concurrency,
            ),
            warnings: Warnings::new(api),
            lag: (northbound.as_ref()).map(|_| LagMonitor::start(metrics.clone())),
            repair_log: RepairLog::default(),
            recorder: MetricsRecorder::new(metrics),
            model,
            watches,
            northbound,
            southbound,
            term,
            heartbeat: None,
            prober: None,
            verdicts: None,
            settling: Settling::default(),
            idle_check: None,
            in_sync_once: false,
        }
    }

    pub fn with_heartbeat(self, heartbeat: Option<Heartbeat>) -> Self {
        Self { heartbeat, ..self }
    }

    pub fn with_prober(self, prober: Option<Prober>, verdicts: Option<Verdicts>) -> Self {
        Self {
            prober,
            verdicts,
            ..self
        }
    }

    /// Ends every write that is under way, and keeps what a standby needs.
    pub fn into_view(mut self) -> View {
        for change in self.settling.release() {
            self.model.apply(change);
        }
        View {
            watches: self.watches,
            cluster: self.model.into_cluster(),
            verdicts: self.verdicts,
        }
    }

    /// Cancel safe.
    pub async fn lead(&mut self) -> Result<Infallible, ControllerError> {
        loop {
            let was_in_sync = self.in_sync_once;
            if self.term.is_valid() {
                self.plan_and_commit();
            }
            if let Some(prober) = &self.prober {
                prober.follow(self.model.egress_manager().probe_targets());
            }
            self.update_metrics(was_in_sync);
            let writable = self
                .northbound
                .as_ref()
                .filter(|northbound| northbound.is_writable() && self.term.is_valid());
            let retry = writable.and_then(|northbound| northbound.reconciler.next_retry());
            let grace_period = self.model.inputs().config.networks.grace_period;
            let idle_check = self
                .idle_check
                .or_else(|| Some(Instant::now() + grace_period));
            self.idle_check = idle_check.filter(|_| self.model.has_idle_networks());
            let timer = (retry
                .into_iter()
                .chain(self.settling.due())
                .chain(self.idle_check))
            .min();
            tokio::select! {
                Some(()) = OptionFuture::from(self.northbound.as_mut().map(Northbound::follow)) => {}
                change = self.watches.next() => admit(change, &mut self.settling, &mut self.model, &mut self.writer, &mut self.recorder),
                () = self.writer.progress() => {}
                () = self.recorder.gauges_due() => self.recorder.update_gauges(self.model.inputs(), self.warnings.reasons()),
                Some(()) = OptionFuture::from(timer.map(sleep_until)) => {}
                Some(()) = OptionFuture::from(self.heartbeat.as_mut().map(Heartbeat::due)) => {
                    let client = self.northbound.as_ref().and_then(Northbound::fenced_client);
                    self.heartbeat.as_mut().map_or(Ok(()), |it| it.check(client))?;
                }
                Some(()) = OptionFuture::from(self.lag.as_mut().map(LagMonitor::due)) => self.measure_lag(),
            }
            if let Some(northbound) = &self.northbound {
                northbound.check_cluster(self.model.inputs().cluster)?;
            }
            if self
                .idle_check
                .take_if(|due| *due <= Instant::now())
                .is_some()
            {
                self.model.age_idle_networks();
            }
            self.writer.wait_for_free_slots().await;
            for (object, cause) in self.writer.take_refusals() {
                self.model.write_refused(&object, &cause);
                let core = Subject::of_core_object(&object).map(|it| (it, "AnnotationRefused"));
                let (manager, cluster) = (self.model.egress_manager(), self.model.inputs().cluster);
                let egress = || Some((manager.subject_of(&object, cluster)?, "WriteRefused"));
                let Some((subject, reason)) = core.or_else(egress) else {
                    warn!("cannot write to {object}, will retry: {cause}");
                    continue;
                };
                let owner = self.model.inputs().network.owner(subject);
                self.report(Some(owner), reason, &cause);
            }
            // What has arrived meanwhile goes into the same batch.
            let (model, writer, recorder) = (&mut self.model, &mut self.writer, &mut self.recorder);
            (self.watches).drain(|it| admit(it, &mut self.settling, model, writer, recorder));
            for change in self.settling.take_due(Instant::now()) {
                apply_change(change, model, writer, recorder);
            }
        }
    }

    fn measure_lag(&self) {
        if let Some((lag, northbound)) = self.lag.as_ref().zip(self.northbound.as_ref()) {
            lag.start_round(northbound, self.southbound.as_ref(), &self.term);
        }
    }

    fn update_metrics(&mut self, was_in_sync: bool) {
        self.recorder.set_pending_annotations(self.writer.backlog());
        let metrics = &self.recorder.metrics;
        let connected = self.northbound.as_ref().map(Northbound::is_connected);
        metrics.update_readiness(connected, self.in_sync_once || connected.is_none());
        if let Some(northbound) = &mut self.northbound {
            let repairs = metrics.database("northbound", &mut northbound.reconciler, was_in_sync);
            self.repair_log.add("northbound", repairs);
        }
    }

    fn plan_and_commit(&mut self) {
        // Taken out of `self` until the end, so that both it and the other fields can be borrowed.
        let Some(mut northbound) = self.northbound.take() else {
            loop {
                let stale = self.model.allocate_and_take_stale(&NoPorts);
                self.plan(stale, |_, _| true);
                if !self.model.has_stale() {
                    return self.write_objects(&NoPorts);
                }
            }
        };
        let refusals = northbound.reconcile(|northbound, mut changed_in_database| {
            self.model.set_ovn_release(northbound.ovn_release());
            for address in northbound.take_released() {
                self.model.address_released(address);
            }
            let mut stale = self
                .model
                .allocate_and_take_stale(&northbound.ports(self.model.network()));
            stale.append(&mut changed_in_database);
            self.plan(stale, |owner, plan| northbound.reconciler.want(owner, plan));
            self.model.has_stale()
        });
        for refusal in refusals {
            if let Some(owner) = &refusal.owner {
                let state = CommitState::Refused(refusal.cause.as_str().into());
                self.model.set_commit_state(owner, state);
            }
            self.report(refusal.owner, "NorthboundRefused", &refusal.cause);
        }
        if northbound.is_writable() && !std::mem::replace(&mut self.in_sync_once, true) {
            info!("the northbound database is in sync");
        }
        if northbound.is_fenced() {
            self.write_objects(&northbound.ports(self.model.network()));
        }
        if let Some(southbound) = &mut self.southbound {
            southbound.follow_routers(&northbound);
        }
        self.northbound = Some(northbound);
    }

    /// `want` takes each plan, and says whether the database already holds it.
    fn plan(&mut self, stale: BTreeSet<Owner>, mut want: impl FnMut(Owner, Plan) -> bool) {
        if let Some(southbound) = &self.southbound {
            southbound.plan(&stale, &self.model);
        }
        for owner in stale {
            let inputs = self.model.inputs();
            let mut plan = self.model.plan(&owner);
            let mut warnings = std::mem::take(&mut plan.warnings);
            warnings.retain(|warning| inputs.should_publish(&owner.subject, warning));
            let in_sync = want(owner.clone(), plan);
            self.warnings.replace(&owner, warnings, in_sync);
            if owner.network == NetworkId::DEFAULT {
                self.recorder.planned(&owner.subject, inputs, in_sync);
            }
            let state = match in_sync {
                true => CommitState::Committed,
                false => CommitState::Pending,
            };
            self.model.set_commit_state(&owner, state);
        }
    }

    fn write_objects(&mut self, ports: &impl ExistingPorts) {
        for object in self.model.take_writes() {
            self.writer.consider(object);
        }
        (self.writer).dispatch(|object| self.model.patch_for(object, ports));
    }

    fn report(&mut self, owner: Option<Owner>, reason: &'static str, cause: &str) {
        self.recorder.schedule_gauges();
        let cluster = self.model.inputs().cluster;
        match owner.as_ref().map(|it| (it, it.subject.object(cluster))) {
            Some((owner, Some(object))) => self
                .warnings
                .add(owner, Warning::new(object, reason, cause)),
            Some((owner, None)) => warn!("{owner}: {cause}"),
            None => warn!("a stray row: {cause}"),
        }
    }
}

fn admit(
    change: ClusterChange,
    settling: &mut Settling,
    model: &mut Model,
    writer: &mut Writer,
    recorder: &mut MetricsRecorder,
) {
    let ClusterChange::EgressIp(change) = change else {
        return apply_change(change, model, writer, recorder);
    };
    for change in settling.admit(change, model.inputs().cluster, Instant::now()) {
        apply_change(change, model, writer, recorder);
    }
}

fn apply_change(
    change: ClusterChange,
    model: &mut Model,
    writer: &mut Writer,
    recorder: &mut MetricsRecorder,
) {
    log_deleted_nodes(&change, model.inputs().cluster);
    recorder.observe(&change, model.inputs().cluster);
    recorder.observe_egress(&change, model.inputs());
    writer.observe(&change);
    model.apply(change);
}

/// A deleted Node takes its pods' network with it, so the log must show when that happened.
fn log_deleted_nodes(change: &ClusterChange, cluster: &Cluster) {
    let deleted = match change {
        ClusterChange::Node(Change::Deleted(key)) => Vec::from_iter(cluster.nodes.get(key)),
        ClusterChange::Node(Change::Listed(nodes)) => {
            let listed = BTreeSet::from_iter(nodes.iter().map(|node| &node.key));
            Vec::from_iter(cluster.nodes.iter().filter(|it| !listed.contains(&it.key)))
        }
        _ => return,
    };
    for node in deleted {
        info!("Node {} was deleted; removing its network", node.name());
    }
}
