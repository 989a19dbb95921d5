//! What a reconciler has done, for the metrics.

use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use super::OwnerKey;

#[derive(Debug, Default)]
pub(crate) struct Activity {
    pub batches: Vec<FinishedBatch>,
    /// Jobs that arose from a change in the database, rather than in a plan.
    pub repairs: usize,
    /// The first owner whose rows are among those.
    pub first_repaired: Option<String>,
}

#[derive(Debug)]
pub(crate) struct FinishedBatch {
    pub operations: usize,
    pub took: Duration,
    pub failed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum BatchResult {
    Committed,
    /// It was refused, or its outcome is unknown.
    Failed,
}

#[derive(Debug)]
pub(super) struct ActivityRecorder<O> {
    pub activity: Activity,
    /// Owners whose rows have changed since they were planned, other than by our own batch.
    pub changed_by_others: HashSet<O>,
    in_flight: Option<(usize, Instant)>,
}

impl<O> Default for ActivityRecorder<O> {
    fn default() -> Self {
        Self {
            activity: Activity::default(),
            changed_by_others: HashSet::default(),
            in_flight: None,
        }
    }
}

impl<O: OwnerKey> ActivityRecorder<O> {
    pub fn sent(&mut self, operations: usize, now: Instant) {
        self.in_flight = Some((operations, now));
    }

    pub fn finished<'a>(&mut self, owners: impl Iterator<Item = &'a O>, result: BatchResult)
    where
        O: 'a,
    {
        for owner in owners {
            self.changed_by_others.remove(owner);
        }
        if let Some((operations, sent)) = self.in_flight.take() {
            self.activity.batches.push(FinishedBatch {
                operations,
                took: sent.elapsed(),
                failed: result == BatchResult::Failed,
            });
        }
    }
}
