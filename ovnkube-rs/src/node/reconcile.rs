//! The loop that every reconciler of the agent runs in, on any platform: run a pass, report what
//! failed, then wait for a change or for the time to retry.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::OptionFuture;
use tokio::time::sleep;
use tracing::{info, warn};

use super::AgentError;
use super::own_node::OwnNode;
use crate::backoff::Backoff;
use crate::report::Report;

/// Brings one part of the host to its desired state. A pass that finds it there writes nothing.
pub(super) trait Reconciler {
    /// The reason of the Events that failures raise on the Node.
    const EVENT_REASON: &'static str;

    /// Runs one pass.
    async fn reconcile(&mut self) -> Result<(), AgentError>;

    /// Waits until another pass is needed. Must be cancel safe.
    async fn changed(&mut self);

    /// The least time between two passes, so that one pass handles a burst of changes.
    fn min_interval(&self) -> Duration {
        Duration::from_millis(100)
    }

    /// Whether `error` must stop the agent instead of being retried.
    fn is_fatal(&self, _error: &AgentError) -> bool {
        false
    }

    /// Whether the last pass left work that no event will announce, although it succeeded.
    fn needs_retry(&self) -> bool {
        false
    }

    /// The failures of single objects, which did not stop the last pass.
    fn take_problems(&mut self) -> BTreeSet<String> {
        BTreeSet::new()
    }
}

/// Runs `reconciler` until it fails fatally. A problem that repeats is reported only once.
pub(super) async fn run<R: Reconciler>(
    mut reconciler: R,
    node: &OwnNode,
) -> Result<(), AgentError> {
    let mut backoff = Backoff::default();
    let mut reported = BTreeSet::new();
    loop {
        let outcome = reconciler.reconcile().await;
        let mut problems = reconciler.take_problems();
        let needs_retry = match outcome {
            Ok(()) => reconciler.needs_retry(),
            Err(error) if reconciler.is_fatal(&error) => {
                let message = Report(&error).to_string();
                node.warn(R::EVENT_REASON, &message).await;
                return Err(error);
            }
            // Waiting is normal, so it gets no Event. What is awaited arrives as a change.
            Err(error @ AgentError::Waiting(_)) => {
                if reported.insert(error.to_string()) {
                    info!("{error}");
                }
                problems.insert(error.to_string());
                false
            }
            Err(error) => {
                problems.insert(Report(&error).to_string());
                true
            }
        };
        // Only the first new problem gets an Event, since a broken host may fail for thousands of
        // objects.
        let mut new_problems = problems.difference(&reported);
        if let Some(first) = new_problems.next() {
            node.warn(R::EVENT_REASON, first).await;
        }
        new_problems.for_each(|problem| warn!("{problem}"));
        reported = problems;

        if !needs_retry {
            backoff.reset();
        }
        let retry_delay = needs_retry.then(|| backoff.next_delay());
        sleep(reconciler.min_interval()).await;
        tokio::select! {
            () = reconciler.changed() => {}
            Some(()) = OptionFuture::from(retry_delay.map(sleep)) => {}
        }
    }
}
