//! Whether each role is doing its job, and if not, why.

use std::collections::BTreeMap;
use std::time::Instant;

use prometheus::{Gauge, IntGauge, IntGaugeVec};
use smol_str::SmolStr;
use tokio::sync::watch;
use tracing::{info, warn};

/// A fault that a running role has found in a daemon, a database or a tunnel.
#[derive(Debug, Clone)]
pub(crate) struct Problem {
    pub(super) reason: &'static str,
    /// The node that it is about, unless that is the reporter's own.
    pub(super) node: Option<SmolStr>,
    /// It must stay the same while the problem lasts, since each change is logged and published.
    pub(super) message: String,
    pub(super) since: Instant,
    fails_readiness: bool,
}

impl Problem {
    pub fn new(reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            reason,
            node: None,
            message: message.into(),
            since: Instant::now(),
            fails_readiness: false,
        }
    }

    pub fn on_node(self, node: SmolStr) -> Self {
        let node = Some(node);
        Self { node, ..self }
    }

    /// An agent must do this only for a fault on its own node. A DaemonSet's rollout replaces every
    /// unready pod at once, whatever `maxUnavailable` says.
    pub fn failing_readiness(self) -> Self {
        Self {
            fails_readiness: true,
            ..self
        }
    }

    fn is_same(&self, other: &Self) -> bool {
        self.reason == other.reason && self.message == other.message
    }
}

#[derive(Debug)]
pub(super) struct RoleState {
    /// What the role waits for before it can do its job.
    pub waiting: Option<String>,
    pub problems: Vec<Problem>,
}

impl RoleState {
    fn reasons_not_ready(&self) -> impl Iterator<Item = &String> {
        let failing = self.problems.iter().filter(|it| it.fails_readiness);
        self.waiting.iter().chain(failing.map(|it| &it.message))
    }

    fn is_ready(&self) -> bool {
        self.reasons_not_ready().next().is_none()
    }
}

/// `None` before the roles start and after they stop.
pub(super) type Roles = Option<BTreeMap<&'static str, RoleState>>;

/// Tells whether the roles of a [`Runner`](crate::Runner) are ready, as `/readyz` does.
///
/// An agent is ready once it can connect pods, and while its node's Open vSwitch and ovn-controller
/// answer. A controller is ready while it reaches the northbound database, once it has brought that
/// up to date or stands by with the whole cluster loaded. A leader also needs ovn-northd to keep up.
#[derive(Debug, Clone)]
pub struct Readiness(pub(super) watch::Receiver<Roles>);

impl Readiness {
    /// Whether every role is ready now.
    pub fn is_ready(&self) -> bool {
        self.reasons_not_ready().is_empty()
    }

    /// Waits until every role is ready. Returns false if the runner ends, or is dropped, first.
    pub async fn wait(&self) -> bool {
        let mut roles = self.0.clone();
        let ready = roles.wait_for(|roles| {
            (roles.as_ref()).is_some_and(|roles| roles.values().all(RoleState::is_ready))
        });
        ready.await.is_ok()
    }

    /// One line for each reason why a role is not ready.
    pub(crate) fn reasons_not_ready(&self) -> Vec<String> {
        let Some(roles) = &*self.0.borrow() else {
            return vec!["not running".to_owned()];
        };
        let lines = roles.iter().flat_map(|(role, state)| {
            (state.reasons_not_ready()).map(move |why| format!("{role}: {why}"))
        });
        lines.collect()
    }

    /// One line for each problem that leaves its role ready.
    pub(super) fn warnings(&self) -> Vec<String> {
        let roles = self.0.borrow();
        let problems = roles.iter().flatten().flat_map(|(_, it)| &it.problems);
        let warnings = problems.filter(|problem| !problem.fails_readiness);
        Vec::from_iter(warnings.map(|problem| format!("warning: {}", problem.message)))
    }
}

/// The sending side of [`Readiness`], which the runner owns.
#[derive(Default)]
pub(crate) struct Health(watch::Sender<Roles>);

impl Health {
    pub fn readiness(&self) -> Readiness {
        Readiness(self.0.subscribe())
    }

    /// Adds a role that is not ready yet. Every role must be added before any starts.
    /// Each pair of `gauges` shows whether it is ready, and how long that first took.
    pub(super) fn role(
        &self,
        name: &'static str,
        gauges: Vec<(IntGauge, Gauge)>,
        problem_counts: IntGaugeVec,
    ) -> RoleHealth {
        let state = RoleState {
            waiting: Some("starting".into()),
            problems: Vec::new(),
        };
        (self.0).send_modify(|roles| drop(roles.get_or_insert_default().insert(name, state)));
        RoleHealth {
            name,
            roles: self.0.clone(),
            started: Instant::now(),
            gauges,
            problem_counts,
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
    roles: watch::Sender<Roles>,
    started: Instant,
    gauges: Vec<(IntGauge, Gauge)>,
    problem_counts: IntGaugeVec,
}

impl RoleHealth {
    /// The readiness of the whole process.
    pub fn readiness(&self) -> Readiness {
        Readiness(self.roles.subscribe())
    }

    pub fn ready(&self) {
        self.change(|state| state.waiting.take().is_some());
    }

    pub fn not_ready(&self, why: &str) {
        self.change(|state| state.waiting.replace(why.into()).as_deref() != Some(why));
    }

    /// Replaces the role's problems, and logs those that begin or end.
    pub fn set_problems(&self, mut problems: Vec<Problem>) {
        self.change(|state| {
            let mut has_changed = false;
            for problem in &mut problems {
                match state.problems.iter().find(|it| it.is_same(problem)) {
                    Some(known) => problem.since = known.since,
                    None => {
                        warn!("{}: {}", problem.reason, problem.message);
                        self.problem_counts
                            .with_label_values(&[problem.reason])
                            .inc();
                        has_changed = true;
                    }
                }
            }
            for old in &state.problems {
                if !problems.iter().any(|it| it.is_same(old)) {
                    info!("no longer reporting {}: {}", old.reason, old.message);
                    self.problem_counts.with_label_values(&[old.reason]).dec();
                    has_changed = true;
                }
            }
            state.problems = problems;
            has_changed
        });
    }

    /// `edit` returns whether it has changed anything.
    fn change(&self, edit: impl FnOnce(&mut RoleState) -> bool) {
        self.roles.send_if_modified(|roles| {
            let Some(state) = roles.as_mut().and_then(|roles| roles.get_mut(self.name)) else {
                return false;
            };
            let has_changed = edit(state);
            for (ready, duration) in self.gauges.iter().filter(|_| has_changed) {
                ready.set(state.is_ready().into());
                if state.is_ready() && duration.get() == 0.0 {
                    duration.set(self.started.elapsed().as_secs_f64());
                }
            }
            has_changed
        });
    }
}

#[cfg(test)]
mod tests {
    use prometheus::Opts;

    use super::*;

    fn role(health: &Health, name: &'static str) -> RoleHealth {
        let counts = IntGaugeVec::new(Opts::new("problems", "help"), &["reason"]);
        health.role(name, Vec::new(), counts.unwrap())
    }

    #[tokio::test]
    async fn every_role_must_be_ready_and_none_is_after_the_end() {
        let health = Health::default();
        let readiness = health.readiness();
        assert!(!readiness.is_ready());
        let [controller, node] = ["controller", "node"].map(|name| role(&health, name));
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

    #[test]
    fn only_some_problems_fail_readiness_and_a_lasting_one_is_no_change() {
        let health = Health::default();
        let (node, mut readiness) = (role(&health, "node"), health.readiness());
        let count = |reason| node.problem_counts.with_label_values(&[reason]).get();
        let remote = || Problem::new("Remote", "a peer is silent");
        node.ready();
        node.set_problems(vec![remote()]);
        assert!(readiness.is_ready());
        assert_eq!(readiness.warnings(), ["warning: a peer is silent"]);

        readiness.0.mark_unchanged();
        node.set_problems(vec![remote()]);
        assert!(!readiness.0.has_changed().unwrap());

        node.set_problems(vec![
            Problem::new("Local", "OVS is down").failing_readiness(),
        ]);
        node.ready();
        assert_eq!(readiness.reasons_not_ready(), ["node: OVS is down"]);
        assert_eq!((count("Remote"), count("Local")), (0, 1));
        node.set_problems(Vec::new());
        assert!(readiness.is_ready());
    }
}
