//! Follows OVN's sequence numbers, and decides when to probe.
//!
//! ovn-northd copies `nb_cfg` to the southbound database, and then confirms it in `sb_cfg`. Each
//! ovn-controller confirms it in its `Chassis_Private` row once the flows are installed.

use std::collections::BTreeMap;
use std::time::Duration;

use smol_str::SmolStr;
use tokio::time::Instant;

use crate::ovn::release::OvnRelease;

/// Seconds between probes while nothing changes.
const PING_SPACING: u64 = 15;
/// The average number of row updates in a second that bumps may cause the southbound database to
/// send.
const UPDATES_PER_SECOND: u64 = 2500;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Probe {
    /// Increments `nb_cfg`. Every chassis answers with a write, so it is sent only after a change.
    Bump,
    /// Sets `sb_cfg` to 0, which ovn-northd's main loop puts right. The column is no input of its
    /// engine, so no release recomputes, and nothing reaches the southbound database or a node.
    Ping,
}

/// The least number of seconds between two bumps. With `ovn-monitor-all`, which is the default, each
/// chassis's answer is sent to every chassis. Before 24.03 the bump and the answers also make
/// ovn-northd recompute.
pub(super) fn bump_spacing(chassis: usize, release: OvnRelease) -> u64 {
    let least = if release < OvnRelease::V24_03 { 60 } else { 10 };
    ((chassis as u64).saturating_pow(2) / UPDATES_PER_SECOND).max(least)
}

/// Rounded, so that the jitter of two ticks does not cost a whole round.
fn seconds_between(earlier: Instant, later: Instant) -> u64 {
    (later.duration_since(earlier) + Duration::from_millis(500)).as_secs()
}

/// A sequence number that has not been confirmed yet.
#[derive(Debug, Clone, Copy)]
struct Awaited {
    number: i64,
    since: Instant,
}

impl Awaited {
    /// What a follower that has `reached` still owes to a source that is at `latest`. It is timed
    /// against the oldest number that it lacks, so one that is always a step behind does not lag.
    fn next(awaited: Option<Self>, latest: i64, reached: i64, now: Instant) -> Option<Self> {
        // A database that was restored or wiped has gone back to a lower number.
        let unanswered = awaited.filter(|it| reached < it.number.min(latest));
        unanswered.or((reached < latest).then_some(Self {
            number: latest,
            since: now,
        }))
    }
}

#[derive(Default)]
pub(super) struct NorthdProgress {
    nb_cfg: i64,
    confirmed: i64,
    awaited: Option<Awaited>,
    lag: u64,
    last_probe: Option<Instant>,
    /// When the last bump was sent, and how many batches had been committed by then.
    last_bump: Option<(Instant, u64)>,
}

impl NorthdProgress {
    /// For how many seconds ovn-northd had owed an answer when it was last observed.
    pub fn lag(&self) -> u64 {
        self.lag
    }

    /// The latest number that is known to be in the southbound database.
    pub fn confirmed(&self) -> i64 {
        self.confirmed
    }

    pub fn observe(&mut self, nb_cfg: i64, sb_cfg: i64, now: Instant) {
        self.nb_cfg = nb_cfg;
        self.confirmed = self.confirmed.max(sb_cfg).min(nb_cfg);
        self.set_awaited(Awaited::next(self.awaited, nb_cfg, sb_cfg, now), now);
    }

    /// Notes that no ovn-northd has ever written to the database.
    pub fn observe_absence(&mut self, now: Instant) {
        let since = self.awaited.map_or(now, |awaited| awaited.since);
        self.confirmed = 0;
        self.set_awaited(Some(Awaited { number: 0, since }), now);
    }

    fn set_awaited(&mut self, awaited: Option<Awaited>, now: Instant) {
        self.awaited = awaited;
        self.lag = awaited.map_or(0, |it| seconds_between(it.since, now));
    }

    /// No probe follows one that is unanswered, so an outage causes no writes.
    pub fn next_probe(&self, batches: u64, bump_spacing: u64, now: Instant) -> Option<Probe> {
        let has_waited = |since, seconds| seconds_between(since, now) >= seconds;
        let needs_bump = (self.last_bump)
            .is_none_or(|(sent, covered)| covered != batches && has_waited(sent, bump_spacing));
        if self.awaited.is_some() {
            None
        } else if needs_bump || self.nb_cfg == 0 {
            // ovn-northd never confirms the number 0, so it could not answer a ping.
            Some(Probe::Bump)
        } else {
            let is_due = (self.last_probe).is_none_or(|sent| has_waited(sent, PING_SPACING));
            is_due.then_some(Probe::Ping)
        }
    }

    pub fn sent(&mut self, probe: Probe, batches: u64, now: Instant) {
        if probe == Probe::Bump {
            self.nb_cfg = self.nb_cfg.saturating_add(1);
            self.last_bump = Some((now, batches));
        }
        self.last_probe = Some(now);
        self.awaited = Some(Awaited {
            number: self.nb_cfg,
            since: now,
        });
    }
}

#[derive(Default)]
pub(super) struct ChassisProgress {
    awaited: BTreeMap<SmolStr, Awaited>,
    count: usize,
}

impl ChassisProgress {
    pub fn count(&self) -> usize {
        self.count
    }

    /// Takes the number that each chassis has reached. Returns the lag, in seconds, of those that are
    /// behind the southbound database.
    pub fn observe<'a>(
        &mut self,
        reached: impl Iterator<Item = (&'a str, i64)>,
        confirmed: i64,
        now: Instant,
    ) -> BTreeMap<SmolStr, u64> {
        let before = std::mem::take(self);
        for (name, reached) in reached {
            let awaited = Awaited::next(before.awaited.get(name).copied(), confirmed, reached, now);
            self.awaited.extend(awaited.map(|it| (name.into(), it)));
            self.count += 1;
        }
        let lags = self.awaited.iter();
        (lags.map(|(name, it)| (name.clone(), seconds_between(it.since, now)))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A northbound database, and a leader that runs a round every 5 s.
    struct Simulation {
        progress: NorthdProgress,
        now: Instant,
        nb_cfg: i64,
        sb_cfg: i64,
        batches: u64,
        has_northd: bool,
    }

    impl Simulation {
        fn new() -> Self {
            Self {
                progress: NorthdProgress::default(),
                now: Instant::now(),
                nb_cfg: 0,
                sb_cfg: 0,
                batches: 0,
                has_northd: true,
            }
        }

        /// One letter for each round: `B` for a bump, `p` for a ping, and `.` for no write.
        fn run(&mut self, rounds: usize, batches_per_round: u64) -> String {
            let round = |_| {
                self.now += Duration::from_millis(4990);
                self.batches += batches_per_round;
                if self.has_northd {
                    self.sb_cfg = self.nb_cfg;
                }
                self.progress.observe(self.nb_cfg, self.sb_cfg, self.now);
                let Some(probe) = self.progress.next_probe(self.batches, 20, self.now) else {
                    return '.';
                };
                self.progress.sent(probe, self.batches, self.now);
                if probe == Probe::Ping {
                    self.sb_cfg = 0;
                    return 'p';
                }
                self.nb_cfg += 1;
                'B'
            };
            (0..rounds).map(round).collect()
        }
    }

    #[test]
    fn only_a_change_is_followed_by_a_bump_and_never_too_soon() {
        let mut cluster = Simulation::new();
        assert_eq!(cluster.run(10, 0), "B..p..p..p");
        assert_eq!(cluster.run(6, 100), "B..pB.");
        assert_eq!(cluster.run(9, 0), ".pB..p..p");
        assert_eq!(
            (cluster.progress.lag(), cluster.progress.confirmed()),
            (0, 4)
        );
    }

    #[test]
    fn a_dead_northd_is_noticed_while_idle_and_is_sent_one_probe() {
        let mut cluster = Simulation::new();
        assert_eq!(cluster.run(2, 0), "B.");
        cluster.has_northd = false;
        assert_eq!(cluster.run(5, 0), ".p...");
        assert_eq!(cluster.progress.lag(), 15);
        assert_eq!(cluster.run(3, 1), "...");
        cluster.has_northd = true;
        assert_eq!(cluster.run(1, 0), "B");
        assert_eq!(cluster.progress.lag(), 0);
    }

    #[test]
    fn a_wiped_database_starts_counting_again() {
        let mut cluster = Simulation::new();
        (cluster.nb_cfg, cluster.sb_cfg) = (900, 900);
        cluster.run(2, 0);
        (cluster.nb_cfg, cluster.sb_cfg) = (0, 0);
        assert_eq!(cluster.run(2, 0), "B.");
        assert_eq!(
            (cluster.progress.lag(), cluster.progress.confirmed()),
            (0, 1)
        );
    }

    #[test]
    fn a_chassis_lags_by_the_age_of_the_oldest_number_that_it_lacks() {
        let (mut progress, start) = (ChassisProgress::default(), Instant::now());
        let mut lags = BTreeMap::new();
        for round in 1..=5 {
            let reached = [("current", round), ("slow", round - 1), ("stuck", 1)];
            let now = start + Duration::from_secs(5 * round as u64);
            lags = progress.observe(reached.into_iter(), round, now);
        }
        assert_eq!(lags, [("slow".into(), 0), ("stuck".into(), 15)].into());
        assert_eq!(progress.count(), 3);
    }

    #[test]
    fn bumps_grow_rarer_as_their_cost_grows() {
        let spacing = |chassis| bump_spacing(chassis, OvnRelease::V25_03);
        assert_eq!([1, 150, 500, 1000].map(spacing), [10, 10, 100, 400]);
        assert_eq!(bump_spacing(3, OvnRelease::V23_09), 60);
    }
}
