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
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::error::Elapsed;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::warn;

use super::api::{Api, ApiError};
use crate::backoff::Backoff;
use crate::config::Election;
use crate::report::Report;
use elector::Elector;

/// A standby asks rather than watches, because Go ovnkube's role may not watch leases.
const STANDBY_PERIOD: Duration = Duration::from_millis(400);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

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
}

/// A lease just taken or renewed.
#[derive(Clone, Copy)]
pub(crate) struct Victory {
    /// When its holder must stop leading, unless it is renewed first.
    pub valid_until: Instant,
    /// Whether anyone has held it before.
    pub has_predecessor: bool,
}

/// The leader's view of its term.
#[derive(Clone)]
pub(crate) struct Term(Option<Renewed>);

#[derive(Clone)]
struct Renewed {
    valid_until: watch::Receiver<Instant>,
    confirmations: mpsc::UnboundedSender<oneshot::Sender<()>>,
}

/// Each is answered after a renewal that began after it was made.
pub(crate) type Confirmations = mpsc::UnboundedReceiver<oneshot::Sender<()>>;

impl Term {
    /// The term of a controller that can have no rival, and so needs no lease.
    pub const UNCONTESTED: Self = Self(None);

    /// A term, the means to extend it, and its requests for [`Self::confirm`].
    pub fn until(deadline: Instant) -> (Self, watch::Sender<Instant>, Confirmations) {
        let (extend, valid_until) = watch::channel(deadline);
        let (confirmations, requests) = mpsc::unbounded_channel();
        let renewed = Renewed {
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

    /// Completes once the lease has been renewed anew; never, if it has been lost.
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
    ) -> Self {
        Self {
            api,
            timing,
            namespace,
            name,
            elector: Elector::new(timing, identity),
        }
    }

    fn path(&self) -> String {
        format!("{}/{}", collection(&self.namespace), self.name)
    }

    /// Takes the lease if it is free. Errors only delay the answer.
    pub async fn try_acquire(&mut self) -> Option<Victory> {
        let mut backoff = Backoff::default();
        loop {
            let outcome = timeout(self.attempt_timeout(), self.attempt()).await;
            match self.unless_failed(outcome) {
                Some(victory) => return victory,
                None => backoff.wait().await,
            }
        }
    }

    /// Waits until the lease could be taken.
    pub async fn until_free(&mut self) {
        let mut backoff = Backoff::default();
        loop {
            let outcome = timeout(self.attempt_timeout(), self.read()).await;
            match self.unless_failed(outcome) {
                Some(lease) if self.elector.may_take(&lease, Instant::now()) => return,
                Some(_) => {
                    backoff.reset();
                    sleep(STANDBY_PERIOD).await;
                }
                None => backoff.wait().await,
            }
        }
    }

    fn unless_failed<T>(&self, outcome: Result<Result<T, ApiError>, Elapsed>) -> Option<T> {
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
                warn!("the API server is slow to answer about lease {namespace}/{name}, will retry")
            }
        }
        None
    }

    /// Short enough that a stalled request leaves time for others before the deadline.
    fn attempt_timeout(&self) -> Duration {
        self.timing
            .renew_deadline
            .saturating_sub(self.timing.retry_period)
            / 3
    }

    /// Starts the term that was `won`. The future renews the lease, and ends when it is lost.
    pub fn hold(&mut self, won: Victory) -> (Term, impl Future<Output = ()>) {
        let (term, extend, mut requests) = Term::until(won.valid_until);
        let renewing = async move {
            loop {
                let request: Option<oneshot::Sender<()>> =
                    timeout(self.timing.retry_period, requests.recv())
                        .await
                        .ok()
                        .flatten();
                let deadline = *extend.borrow();
                let in_time = Instant::now() < deadline;
                let renewal = async {
                    if in_time {
                        self.try_acquire().await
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

    /// Lets a standby take over at once.
    pub async fn release(&mut self) {
        let release = async {
            if let Some(lease) = self.elector.release(self.read().await?) {
                self.api
                    .replace::<IgnoredAny>(&self.path(), &json!(lease))
                    .await?;
            }
            Ok::<(), ApiError>(())
        };
        if self.elector.has_claimed()
            && !matches!(timeout(RELEASE_TIMEOUT, release).await, Ok(Ok(())))
        {
            warn!(
                "could not release lease {}/{}; a standby will wait until it runs out",
                self.namespace, self.name
            );
        }
    }

    async fn read(&self) -> Result<Lease, ApiError> {
        match self.api.get(&self.path()).await {
            Err(error) if error.is_not_found() => Ok(Lease::default()),
            lease => lease,
        }
    }

    async fn attempt(&mut self) -> Result<Option<Victory>, ApiError> {
        let asked = Instant::now();
        let lease = self.read().await?;
        let has_predecessor = lease.spec.is_some();
        let Some(lease) = self.elector.claim(lease, Instant::now(), Timestamp::now()) else {
            return Ok(None);
        };
        match lease.metadata.resource_version {
            Some(_) => self
                .api
                .replace::<IgnoredAny>(&self.path(), &json!(lease))
                .await
                .map(drop)?,
            None => self.create(lease).await?,
        }
        Ok(Some(Victory {
            valid_until: self.elector.claimed(asked, Instant::now()),
            has_predecessor,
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
