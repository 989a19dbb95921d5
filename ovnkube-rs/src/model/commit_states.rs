//! Whether the rows of each of the features' subjects are in the database, for their statuses.

use std::collections::BTreeSet;

use foldhash::HashMap;
use smol_str::SmolStr;

use crate::networks::Subject;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum CommitState {
    Pending,
    Committed,
    /// With the database's reason. It lasts through the retries, until one succeeds.
    Refused(SmolStr),
}

/// Holds only the subjects that are not committed.
#[derive(Debug, Default)]
pub(crate) struct CommitStates(HashMap<Subject, CommitState>);

impl CommitStates {
    pub fn of(&self, subject: &Subject) -> &CommitState {
        self.0.get(subject).unwrap_or(&CommitState::Committed)
    }

    pub(super) fn set(&mut self, subject: &Subject, state: CommitState) {
        match state {
            CommitState::Committed => drop(self.0.remove(subject)),
            CommitState::Pending if self.of(subject) != &CommitState::Committed => {}
            _ => drop(self.0.insert(subject.clone(), state)),
        }
    }

    /// Counts the stale subjects as pending, since the database has the rows of an older version.
    pub(super) fn set_pending(&mut self, stale: &BTreeSet<Subject>) {
        for subject in stale.iter().filter(|it| matches!(it, Subject::Feature(..))) {
            self.set(subject, CommitState::Pending);
        }
    }
}
