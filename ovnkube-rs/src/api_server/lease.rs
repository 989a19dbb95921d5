//! Leader election on the Lease that Go ovnkube uses, so that the two never lead together.

mod elector;
#[cfg(test)]
mod tests;

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;
use smol_str::SmolStr;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot, watch};
use tokio::time::error::Elapsed;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::api::{Api, ApiError};
use crate::backoff::Backoff;
use crate::config::Election;
use crate::report::Report;
use elector::Elector;

/// How often a standby polls the Lease. It does not watch, because Go ovnkube's RBAC role may not
/// watch leases.
const STANDBY_POLL_PERIOD: Duration = Duration::from_millis(400);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// The annotation with the holder's pod ranges, from which the next holder can tell whether its own
/// settings drop a range that is in use.
const POD_RANGES: &str = "k8s.ovn.org/cluster-subnets";

/// The lease of a zone's controller, or else of the cluster manager.
pub(crate) fn name(zone: Option<&SmolStr>) -> String {
    const CLUSTER: &str = "ovn-kubernetes-master";
    zone.map_or(CLUSTER.to_owned(), |zone| format!("{CLUSTER}-{zone}"))
}

pub(crate) fn collection(namespace: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
}

pub(crate) struct Candidate {
    api: Api,
    timing: Election,
    namespace: SmolStr,
    name: String,
    elector: Elector,
    pod_ranges: String,
    /// The last holder's pod ranges, as of the last read.
    recorded_pod_ranges: Option<String>,
    /// The Lease's resourceVersion when [`Self::is_free`] last found it free. It is empty for a
    /// Lease that did not exist.
    free_at_version: Option<String>,
}

/// A lease just taken or renewed.
#[derive(Clone, Copy)]
pub(crate) struct Acquired {
    /// When its holder must stop leading, unless it is renewed first.
    pub valid_until: Instant,
    /// Whether anyone has held it before.
    pub has_predecessor: bool,
    /// Whether another controller may have led since our own last term, or since
    /// [`Candidate::is_free`].
    pub follows_another: bool,
}

/// The leader's view of its term.
#[derive(Clone)]
pub(crate) struct Term(Option<LeasedTerm>);

#[derive(Clone)]
struct LeasedTerm {
    valid_until: watch::Receiver<Instant>,
    confirmations: mpsc::UnboundedSender<oneshot::Sender<()>>,
}

/// Requests from [`Term::confirm`]. Each is answered after a renewal that began after it was made.
pub(crate) type Confirmations = mpsc::UnboundedReceiver<oneshot::Sender<()>>;

impl Term {
    /// The term of a controller that can have no rival, and so needs no lease.
    pub const UNCONTESTED: Self = Self(None);

    /// Returns a term that ends at `deadline`, the sender that extends it, and the receiver of its
    /// [`Self::confirm`] requests.
    pub fn until(deadline: Instant) -> (Self, watch::Sender<Instant>, Confirmations) {
        let (extend, valid_until) = watch::channel(deadline);
        let (confirmations, requests) = mpsc::unbounded_channel();
        let renewed = LeasedTerm {
            valid_until,
            confirmations,
        };
        (Self(Some(renewed)), extend, requests)
    }

    /// False from the moment that a standby could take over, also after a pause of this process.
    pub fn is_valid(&self) -> bool {
        self.0
            .as_ref()
            .is_none_or(|lease| Instant::now() < *lease.valid_until.borrow())
    }

    /// Completes after the next renewal of the lease. It never completes if the lease has been
    /// lost.
    pub fn confirm(&self) -> impl Future<Output = ()> + use<> {
        let (confirm, confirmed) = oneshot::channel();
        match &self.0 {
            Some(lease) => drop(lease.confirmations.send(confirm)),
            None => drop(confirm.send(())),
        }
        async {
            if confirmed.await.is_err() {
                std::future::pending().await
            }
        }
    }
}

impl Candidate {
    pub fn new(
        api: Api,
        timing: Election,
        namespace: SmolStr,
        name: String,
        identity: SmolStr,
        pod_ranges: String,
    ) -> Self {
        Self {
            api,
            timing,
            namespace,
            name,
            elector: Elector::new(timing, identity),
            pod_ranges,
            recorded_pod_ranges: None,
            free_at_version: None,
        }
    }

    pub fn recorded_pod_ranges(&self) -> Option<&str> {
        self.recorded_pod_ranges.as_deref()
    }

    fn path(&self) -> String {
        format!("{}/{}", collection(&self.namespace), self.name)
    }

    /// Takes the lease if it is free. Errors are retried for ever.
    pub async fn try_acquire(&mut self) -> Option<Acquired> {
        let (mut backoff, mut time_limit) = (Backoff::default(), self.attempt_timeout());
        loop {
            let outcome = timeout(time_limit, self.attempt()).await;
            match self.value_or_log_failure(outcome, &mut time_limit) {
                Some(acquired) => return acquired,
                None => backoff.wait().await,
            }
        }
    }

    /// Whether the lease could be taken. Errors are retried for ever.
    pub async fn is_free(&mut self) -> bool {
        let (mut backoff, mut time_limit) = (Backoff::default(), self.attempt_timeout());
        loop {
            let outcome = timeout(time_limit, self.read()).await;
            if let Some(lease) = self.value_or_log_failure(outcome, &mut time_limit) {
                let is_free = self.elector.may_take(&lease, Instant::now());
                self.free_at_version = is_free.then(|| version_of(&lease));
                return is_free;
            }
            backoff.wait().await;
        }
    }

    /// Waits until the lease could be taken.
    pub async fn until_free(&mut self) {
        while !self.is_free().await {
            sleep(STANDBY_POLL_PERIOD).await;
        }
        // Others may have led during the wait.
        self.free_at_version = None;
    }

    /// Returns the value of a successful attempt, or logs the failure. A timeout doubles
    /// `time_limit`, so that a slow server still gets to answer.
    fn value_or_log_failure<T>(
        &self,
        outcome: Result<Result<T, ApiError>, Elapsed>,
        time_limit: &mut Duration,
    ) -> Option<T> {
        let Self {
            namespace, name, ..
        } = self;
        match outcome {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) if error.is_conflict() => {}
            Ok(Err(error)) => warn!(
                "cannot use lease {namespace}/{name}, will retry: {}",
                Report(&error)
            ),
            Err(_) => {
                *time_limit = (*time_limit * 2).min(self.timing.renew_deadline);
                warn!("the API server is slow to answer about lease {namespace}/{name}, will retry")
            }
        }
        None
    }

    /// The time limit of one attempt. It is short enough that a stalled request leaves time to
    /// retry before the renew deadline.
    fn attempt_timeout(&self) -> Duration {
        self.timing
            .renew_deadline
            .saturating_sub(self.timing.retry_period)
            / 3
    }

    /// Starts the term that was `acquired`. The future renews the lease, and ends when it is lost.
    pub fn hold(
        mut this: OwnedMutexGuard<Self>,
        acquired: Acquired,
    ) -> (Term, impl Future<Output = ()>) {
        let (term, extend, mut requests) = Term::until(acquired.valid_until);
        let renewing = async move {
            loop {
                let request: Option<oneshot::Sender<()>> =
                    timeout(this.timing.retry_period, requests.recv())
                        .await
                        .ok()
                        .flatten();
                let deadline = *extend.borrow();
                let in_time = Instant::now() < deadline;
                let renewal = async {
                    if in_time {
                        this.try_acquire().await
                    } else {
                        None
                    }
                };
                let Ok(Some(renewed)) = timeout_at(deadline, renewal).await else {
                    return;
                };
                extend.send_replace(renewed.valid_until);
                if let Some(request) = request {
                    let _ = request.send(());
                }
            }
        };
        (term, renewing)
    }

    /// Releases the lease, so that a standby can take over at once.
    pub async fn release(&mut self) {
        if !self.elector.has_claimed() {
            return;
        }
        let release = async {
            let lease = self.read().await?;
            if let Some(lease) = self.elector.release(lease) {
                self.api
                    .replace::<IgnoredAny>(&self.path(), &json!(lease))
                    .await?;
            }
            Ok::<(), ApiError>(())
        };
        if !matches!(timeout(RELEASE_TIMEOUT, release).await, Ok(Ok(()))) {
            warn!(
                "could not release lease {}/{}; a standby will wait until it runs out",
                self.namespace, self.name
            );
        }
    }

    async fn read(&mut self) -> Result<Lease, ApiError> {
        let (lease, server_time) = match self.api.get_dated(&self.path()).await {
            Err(error) if error.is_not_found() => (Lease::default(), None),
            answer => answer?,
        };
        self.elector
            .note_if_long_expired(&lease, Timestamp::now(), server_time);
        let annotations = lease.metadata.annotations.as_ref();
        self.recorded_pod_ranges = annotations.and_then(|all| all.get(POD_RANGES).cloned());
        Ok(lease)
    }

    async fn attempt(&mut self) -> Result<Option<Acquired>, ApiError> {
        let requested_at = Instant::now();
        let lease = self.read().await?;
        let has_predecessor = lease.spec.is_some();
        let is_own = self.elector.is_own(&lease);
        let follows_another = !is_own && self.free_at_version != Some(version_of(&lease));
        if !is_own {
            self.api.confirm_cluster().await?;
        }
        let Some(mut lease) = self.elector.claim(lease, Instant::now(), Timestamp::now()) else {
            return Ok(None);
        };
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.insert(POD_RANGES.to_owned(), self.pod_ranges.clone());
        match lease.metadata.resource_version {
            Some(_) => self
                .api
                .replace::<IgnoredAny>(&self.path(), &json!(lease))
                .await
                .map(drop)?,
            None => self.create(lease).await?,
        }
        Ok(Some(Acquired {
            valid_until: self.elector.claimed(requested_at, Instant::now()),
            has_predecessor,
            follows_another,
        }))
    }

    async fn create(&self, mut lease: Lease) -> Result<(), ApiError> {
        lease.metadata.name = Some(self.name.clone());
        let (path, lease) = (collection(&self.namespace), json!(lease));
        match self.api.create::<IgnoredAny>(&path, &lease).await {
            Err(error) if error.is_not_found() => {
                let namespace = json!({"metadata": {"name": self.namespace}});
                self.api
                    .create::<IgnoredAny>("/api/v1/namespaces", &namespace)
                    .await?;
                self.api.create::<IgnoredAny>(&path, &lease).await.map(drop)
            }
            created => created.map(drop),
        }
    }
}

fn version_of(lease: &Lease) -> String {
    lease.metadata.resource_version.clone().unwrap_or_default()
}
