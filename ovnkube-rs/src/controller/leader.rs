//! The leader's loop: take in what has changed, allocate, plan, commit, annotate.

use std::collections::BTreeSet;
use std::convert::Infallible;

use futures::future::OptionFuture;
use tokio::time::sleep_until;
use tracing::{info, warn};

use super::ControllerError;
use super::annotator::Annotator;
use super::heartbeat::Heartbeat;
use super::observer::Observer;
use super::standby::View;
use super::warnings::Warnings;
use crate::api_server::api::Api;
use crate::api_server::lease::Term;
use crate::api_server::watches::Watches;
use crate::controller::northbound::Northbound;
use crate::controller::southbound::Southbound;
use crate::features::Model;
use crate::ipam::{ExistingPorts, NoPorts};
use crate::networks::Owner;
use crate::objects::cluster::ClusterChange;
use crate::objects::warning::Warning;
use crate::ovn::plan::Plan;
use crate::telemetry::ControllerMetrics;
use crate::topology::records;

pub(super) struct Leader {
    model: Model,
    watches: Watches,
    /// `None` in a cluster manager, which plans only to learn what is wrong with objects.
    northbound: Option<Northbound>,
    southbound: Option<Southbound>,
    annotator: Annotator,
    warnings: Warnings,
    observer: Observer,
    term: Term,
    heartbeat: Option<Heartbeat>,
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
            annotator: Annotator::new(
                api.clone(),
                model.inputs().config.kubernetes.write_concurrency,
            ),
            warnings: Warnings::new(api),
            observer: Observer::new(metrics),
            model,
            watches,
            northbound,
            southbound,
            term,
            heartbeat: None,
            in_sync_once: false,
        }
    }

    pub fn with_heartbeat(self, heartbeat: Option<Heartbeat>) -> Self {
        Self { heartbeat, ..self }
    }

    /// Ends every write that is under way, and keeps what a standby needs.
    pub fn into_view(self) -> View {
        View {
            watches: self.watches,
            cluster: self.model.into_cluster(),
        }
    }

    /// Cancel safe.
    pub async fn lead(&mut self) -> Result<Infallible, ControllerError> {
        loop {
            let was_in_sync = self.in_sync_once;
            if self.term.is_valid() {
                self.act();
            }
            self.measure(was_in_sync);
            let writable = self
                .northbound
                .as_ref()
                .filter(|northbound| northbound.is_writable() && self.term.is_valid());
            let retry = writable.and_then(|northbound| northbound.reconciler.next_retry());
            tokio::select! {
                Some(()) = OptionFuture::from(self.northbound.as_mut().map(Northbound::follow)) => {}
                change = self.watches.next() => take_in(change, &mut self.model, &mut self.annotator, &mut self.observer),
                () = self.annotator.progress() => {}
                () = self.observer.survey_due() => self.observer.survey(self.model.inputs(), self.warnings.reasons()),
                Some(()) = OptionFuture::from(retry.map(sleep_until)) => {}
                Some(()) = OptionFuture::from(self.heartbeat.as_mut().map(Heartbeat::due)) => {
                    let client = self.northbound.as_ref().and_then(Northbound::fenced_client);
                    self.heartbeat.as_mut().map_or(Ok(()), |it| it.check(client))?;
                }
            }
            if let Some(northbound) = &self.northbound {
                northbound.check_cluster(self.model.inputs().cluster)?;
            }
            self.annotator.gather().await;
            for (subject, cause) in self.annotator.take_refusals() {
                let owner = self.model.inputs().network.owner(subject);
                self.report(Some(owner), "AnnotationRefused", &cause);
            }
            // What has arrived meanwhile goes into the same batch.
            self.watches.drain(|change| {
                take_in(
                    change,
                    &mut self.model,
                    &mut self.annotator,
                    &mut self.observer,
                )
            });
        }
    }

    fn measure(&mut self, was_in_sync: bool) {
        self.observer.acted(self.annotator.backlog());
        let metrics = &self.observer.metrics;
        let connected = self.northbound.as_ref().map(Northbound::is_connected);
        metrics.assess(connected, self.in_sync_once || connected.is_none());
        if let Some(northbound) = &mut self.northbound {
            metrics.database("northbound", &mut northbound.reconciler, was_in_sync);
        }
    }

    fn act(&mut self) {
        // Taken out for the while, so that both it and the rest can be borrowed.
        let Some(mut northbound) = self.northbound.take() else {
            let stale = self.model.allocate_and_take_stale(&NoPorts);
            self.plan(stale, |_, _| true);
            return self.annotate(&NoPorts);
        };
        while northbound.is_writable() {
            self.model.set_ovn_release(northbound.ovn_release());
            for address in northbound.take_released() {
                self.model.address_released(address);
            }
            let mut stale = self.model.allocate_and_take_stale(&northbound.ports());
            stale.append(&mut northbound.reconciler.take_stale());
            self.plan(stale, |owner, plan| northbound.reconciler.want(owner, plan));
            northbound.commit();
            for refusal in northbound.reconciler.take_refusals() {
                let cause = format!(
                    "the northbound database did not take its rows: {}",
                    refusal.cause
                );
                self.report(refusal.owner, "NorthboundRefused", &cause);
            }
            if northbound.reconciler.stale_count() == 0 {
                break;
            }
        }
        if northbound.is_writable() && !std::mem::replace(&mut self.in_sync_once, true) {
            info!("the northbound database is in sync");
        }
        if northbound.is_fenced() {
            self.annotate(&northbound.ports());
        }
        if let Some(southbound) = &mut self.southbound {
            southbound.follow_routers(&northbound);
        }
        self.northbound = Some(northbound);
    }

    /// `want` takes each plan, and says whether the database already holds it.
    fn plan(&mut self, stale: BTreeSet<Owner>, mut want: impl FnMut(Owner, Plan) -> bool) {
        let inputs = self.model.inputs();
        if let Some(southbound) = &self.southbound {
            southbound.plan(&stale, inputs);
        }
        for owner in stale {
            let mut plan = self.model.plan(&owner);
            let mut warnings = std::mem::take(&mut plan.warnings);
            warnings.retain(|warning| inputs.should_publish(&owner.subject, warning));
            let in_sync = want(owner.clone(), plan);
            self.warnings.replace(&owner, warnings, in_sync);
            self.observer.planned(&owner.subject, inputs, in_sync);
            if records::may_be_due(&owner.subject, inputs, in_sync) {
                self.annotator.consider(owner.subject);
            }
        }
    }

    fn annotate(&mut self, ports: &impl ExistingPorts) {
        self.annotator
            .dispatch(|subject| self.model.patch_for(subject, ports));
    }

    fn report(&mut self, owner: Option<Owner>, reason: &'static str, cause: &str) {
        self.observer.schedule_survey();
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

fn take_in(
    change: ClusterChange,
    model: &mut Model,
    annotator: &mut Annotator,
    observer: &mut Observer,
) {
    observer.observe(&change, model.inputs().cluster);
    annotator.observe(&change);
    model.apply(change);
}
