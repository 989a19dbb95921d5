//! Decides whether to use a server, from its status in the `_Server` database.

use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use crate::{Options, Refusal, Uuid};

crate::table! {
    /// A database's row in `_Server`; see ovsdb-server(5).
    pub(super) struct Status in "Database" {
        pub connected: bool,
        pub leader: bool,
        /// Absent unless the database is clustered.
        pub cluster as "cid": Option<Uuid>,
        pub index: Option<i64>,
        /// As JSON. Absent until a new member has joined its cluster.
        pub schema: Option<SmolStr>,
    }
}

/// What a server's status must satisfy for the session to use it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Requirements {
    leader_only: bool,
    cluster: Option<Uuid>,
    index: i64,
}

impl Requirements {
    pub fn admit(&self, status: &Status) -> Result<(), Refusal> {
        if !status.connected {
            return Err(Refusal::CutOff);
        }
        self.admit_history(status)?;
        if self.leader_only && !status.leader {
            return Err(Refusal::NotLeader);
        }
        Ok(())
    }

    fn admit_history(&self, status: &Status) -> Result<(), Refusal> {
        let (index, seen) = (status.index.unwrap_or(0), self.index);
        match self.cluster {
            Some(expected) if status.cluster != self.cluster => Err(Refusal::Foreign { expected }),
            Some(_) if index < seen => Err(Refusal::Stale { index, seen }),
            _ => Ok(()),
        }
    }
}

/// What a session remembers of its cluster.
#[derive(Debug)]
pub(super) struct History {
    requirements: Requirements,
    /// For each endpoint that has been foreign or stale at every recent attempt: its cluster id,
    /// and since when.
    refused_since: Vec<Option<(Option<Uuid>, Instant)>>,
    accept_rebuilt_after: Option<Duration>,
}

impl History {
    pub fn new(endpoints: usize, options: &Options) -> Self {
        Self {
            requirements: Requirements {
                leader_only: options.leader_only,
                cluster: None,
                index: 0,
            },
            refused_since: vec![None; endpoints],
            accept_rebuilt_after: options.accept_rebuilt_after,
        }
    }

    pub fn requirements(&self) -> Requirements {
        self.requirements
    }

    /// Remembers the cluster id and log index of the server in use, so that no older server is
    /// accepted later.
    pub fn follow(&mut self, status: Option<&Status>) {
        if let Some(status) =
            status.filter(|status| self.requirements.admit_history(status).is_ok())
        {
            self.requirements.cluster = status.cluster;
            self.requirements.index = status.index.unwrap_or(0);
            self.refused_since.fill(None);
        }
    }

    /// Notes the status that an attempt found at an endpoint. A single foreign or stale server is
    /// always refused. But if a majority agree for long enough, the database has been rebuilt or
    /// restored, and it is accepted so that no restart is needed.
    pub fn observe(&mut self, endpoint: usize, status: Option<&Status>, now: Instant) {
        let is_foreign_or_stale =
            |s: &&Status| s.connected && self.requirements.admit_history(s).is_err();
        let Some(&Status { cluster, .. }) = status.filter(is_foreign_or_stale) else {
            self.refused_since[endpoint] = None;
            return;
        };
        if self.refused_since[endpoint].is_none_or(|(earlier, _)| earlier != cluster) {
            self.refused_since[endpoint] = Some((cluster, now));
        }
        let Some(patience) = self.accept_rebuilt_after else {
            return;
        };
        let lasting = (self.refused_since.iter().flatten())
            .filter(|&&(other, since)| other == cluster && now - since >= patience);
        if lasting.count() > self.refused_since.len() / 2 {
            tracing::warn!(
                ?cluster,
                "the database was rebuilt or restored; accepting it"
            );
            self.requirements.cluster = cluster;
            self.requirements.index = 0;
            self.refused_since.fill(None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn leader(cluster: u128, index: i64) -> Status {
        Status {
            connected: true,
            leader: true,
            cluster: Some(Uuid::from_u128(cluster)),
            index: Some(index),
            schema: None,
        }
    }

    /// Whether `wanted` is admitted after these rounds, ten seconds apart, of three endpoints.
    fn admitted_after(rounds: &[[Option<&Status>; 3]], wanted: &Status) -> bool {
        let mut history = History::new(3, &Options::default());
        history.follow(Some(&leader(1, 50)));
        let mut now = Instant::now();
        for round in rounds {
            for (endpoint, status) in round.iter().enumerate() {
                history.observe(endpoint, *status, now);
            }
            now += Duration::from_secs(10);
        }
        history.requirements().admit(wanted).is_ok()
    }

    #[test]
    fn only_a_lasting_majority_replaces_the_history() {
        let (known, third) = (leader(1, 50), leader(3, 99));
        for new in [&leader(1, 49), &leader(2, 99)] {
            let majority = [Some(new), Some(new), None];
            assert!(!admitted_after(&[majority], new));
            assert!(admitted_after(&[majority, majority], new));
            assert!(!admitted_after(&[majority, majority], &third));
            assert!(!admitted_after(
                &[majority, [Some(&known); 3], majority],
                new
            ));
            assert!(!admitted_after(&[[Some(new), None, None]; 9], new));
            assert!(!admitted_after(&[[Some(new), Some(&third), None]; 9], new));
        }
    }
}
