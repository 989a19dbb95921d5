//! Whether each role is doing its job, and if not, why.

use std::collections::BTreeMap;
use std::time::Instant;

use prometheus::{Gauge, IntGauge};
use tokio::sync::watch;

/// What each role that is not ready waits for; `None` before the roles start and after they stop.
type Waiting = Option<BTreeMap<&'static str, String>>;

/// Tells whether the roles of a [`Runner`](crate::Runner) are ready, as `/readyz` does.
///
/// An agent is ready once it can connect pods. A controller is ready while it reaches the
/// northbound database, once it has brought that up to date or stands by with the whole cluster loaded.
#[derive(Debug, Clone)]
pub struct Readiness(watch::Receiver<Waiting>);

impl Readiness {
    /// Whether every role is ready now.
    pub fn is_ready(&self) -> bool {
        self.reasons_not_ready().is_empty()
    }

    /// Waits until every role is ready. Returns false if the runner ends, or is dropped, first.
    pub async fn wait(&self) -> bool {
        let mut waiting = self.0.clone();
        let ready = waiting.wait_for(|roles| roles.as_ref().is_some_and(BTreeMap::is_empty));
        ready.await.is_ok()
    }

    /// One line for each role that is not ready.
    pub(crate) fn reasons_not_ready(&self) -> Vec<String> {
        match &*self.0.borrow() {
            None => vec!["not running".to_owned()],
            Some(roles) => (roles.iter().map(|(role, why)| format!("{role}: {why}"))).collect(),
        }
    }
}

/// The sending side of [`Readiness`], which the runner owns.
#[derive(Default)]
pub(crate) struct Health(watch::Sender<Waiting>);

impl Health {
    pub fn readiness(&self) -> Readiness {
        Readiness(self.0.subscribe())
    }

    /// Adds a role that is not ready yet. Every role must be added before any starts.
    /// Each pair of `gauges` shows whether it is ready, and how long that first took.
    pub(super) fn role(&self, name: &'static str, gauges: Vec<(IntGauge, Gauge)>) -> RoleHealth {
        self.0.send_modify(|roles| {
            roles
                .get_or_insert_default()
                .insert(name, "starting".into());
        });
        RoleHealth {
            name,
            waiting: self.0.clone(),
            started: Instant::now(),
            gauges,
        }
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        self.0.send_replace(None);
    }
}

#[derive(Clone)]
pub(crate) struct RoleHealth {
    name: &'static str,
    waiting: watch::Sender<Waiting>,
    started: Instant,
    gauges: Vec<(IntGauge, Gauge)>,
}

impl RoleHealth {
    pub fn ready(&self) {
        for (ready, duration) in &self.gauges {
            ready.set(1);
            if duration.get() == 0.0 {
                duration.set(self.started.elapsed().as_secs_f64());
            }
        }
        self.waiting.send_if_modified(|roles| {
            (roles.as_mut()).is_some_and(|roles| roles.remove(self.name).is_some())
        });
    }

    pub fn not_ready(&self, why: &str) {
        for (ready, _) in &self.gauges {
            ready.set(0);
        }
        self.waiting.send_if_modified(|roles| {
            (roles.as_mut()).is_some_and(|roles| roles.insert(self.name, why.into()).is_none())
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn every_role_must_be_ready_and_none_is_after_the_end() {
        let health = Health::default();
        let readiness = health.readiness();
        assert!(!readiness.is_ready());
        let [controller, node] = ["controller", "node"].map(|name| health.role(name, Vec::new()));
        controller.ready();
        node.not_ready("waiting for Open vSwitch");
        assert_eq!(
            readiness.reasons_not_ready(),
            ["node: waiting for Open vSwitch"]
        );
        node.ready();
        assert!(readiness.wait().await);
        drop((health, controller, node));
        assert!(!readiness.is_ready() && !readiness.wait().await);
    }
}
