//! Reports a failed reconciliation pass, and decides when to run the next.

use std::time::Duration;

use tracing::info;

use super::AgentError;
use crate::backoff::Backoff;
use crate::node::own_node::OwnNode;
use crate::report::Report;

/// The retry state of one reconciliation loop. The loop records the outcome of every pass here.
pub(super) struct Retry {
    /// The reason of the Events that failures raise on the Node.
    reason: &'static str,
    backoff: Backoff,
    /// An error that repeats is reported only once.
    last_error: String,
    /// `None` if only a change should start the next pass.
    delay: Option<Duration>,
}

impl Retry {
    pub fn new(reason: &'static str) -> Self {
        Self {
            reason,
            backoff: Backoff::default(),
            last_error: String::new(),
            delay: None,
        }
    }

    pub fn succeeded(&mut self) {
        *self = Self::new(self.reason);
    }

    /// Reports `error` unless the last pass had the same, and schedules a retry. `Waiting` is only
    /// logged, and needs no retry: what it waits for arrives as a change.
    pub async fn failed(&mut self, error: &AgentError, node: &OwnNode) {
        let message = Report(error).to_string();
        let is_waiting = matches!(error, AgentError::Waiting(_));
        if message != self.last_error && is_waiting {
            info!("{message}");
        } else if message != self.last_error {
            node.warn(self.reason, &message).await;
        }
        self.last_error = message;
        self.delay = (!is_waiting).then(|| self.backoff.next_delay());
    }

    /// Schedules a retry, and reports nothing.
    pub fn schedule(&mut self) {
        self.delay = Some(self.backoff.next_delay());
    }

    pub fn is_scheduled(&self) -> bool {
        self.delay.is_some()
    }

    /// Waits out the delay, or for ever if no retry is scheduled.
    pub async fn due(&self) {
        match self.delay {
            Some(delay) => tokio::time::sleep(delay).await,
            None => std::future::pending().await,
        }
    }
}
