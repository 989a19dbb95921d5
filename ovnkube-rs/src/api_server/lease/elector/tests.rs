use std::sync::LazyLock;

use proptest::prelude::*;

use super::*;
use crate::fixtures::seeded;

/// In milliseconds: the lease's duration and the renewal deadline. Candidates need not agree on
/// them, and a duration need not be whole seconds.
const TIMINGS: [(u64, u64); 3] = [(15_000, 10_000), (4_000, 3_000), (1_900, 1_500)];

fn elector(name: &str, (duration, deadline): (u64, u64)) -> Elector {
    let timing = Election {
        lease_duration: Duration::from_millis(duration),
        renew_deadline: Duration::from_millis(deadline),
        retry_period: Duration::from_millis(deadline / 5),
    };
    Elector::new(timing, name.into())
}

fn at(millis: u64) -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_millis(millis)
}

fn wall(millis: u64) -> Timestamp {
    Timestamp::from_millisecond(1_800_000_000_000 + millis.cast_signed()).unwrap()
}

/// A claim that the server accepts at once.
fn take(elector: &mut Elector, lease: &Lease, millis: u64) -> Option<Lease> {
    let lease = elector.claim(lease.clone(), at(millis), wall(millis))?;
    elector.claimed(at(millis), at(millis));
    Some(lease)
}

fn held_by_a() -> (Elector, Lease) {
    let mut a = elector("a", TIMINGS[0]);
    let lease = take(&mut a, &Lease::default(), 0).unwrap();
    (a, lease)
}

#[test]
fn a_standby_waits_for_the_holders_duration_from_the_last_renewal_that_it_saw() {
    let (mut a, lease) = held_by_a();
    let mut b = elector("b", TIMINGS[1]);
    assert!(!b.may_take(&lease, at(0)));
    let lease = take(&mut a, &lease, 9_000).unwrap();
    assert!(!b.may_take(&lease, at(9_000)));
    assert!(!b.may_take(&lease, at(23_999)));
    assert!(b.may_take(&lease, at(24_000)));
}

#[test]
fn only_a_change_of_holder_counts_as_a_transition() {
    let summary = |lease: &Lease| {
        let spec = lease.spec.clone().unwrap();
        (spec.lease_transitions, spec.acquire_time.map(|time| time.0))
    };
    let (mut a, lease) = held_by_a();
    let renewed = take(&mut a, &lease, 1_000).unwrap();
    assert_eq!(summary(&renewed), (Some(0), Some(wall(0))));
    let released = a.release(renewed).unwrap();
    let taken = take(&mut elector("b", TIMINGS[0]), &released, 2_000).unwrap();
    assert_eq!(summary(&taken), (Some(1), Some(wall(2_000))));
    assert_eq!(a.release(taken), None, "it is no longer a's to release");
}

#[test]
fn a_restarted_holder_does_not_wait_and_the_old_process_cannot_take_the_lease_back() {
    let (mut old, lease) = held_by_a();
    let lease = take(&mut elector("a", TIMINGS[0]), &lease, 1_000).unwrap();
    assert!(!old.may_take(&lease, at(2_000)));
    assert_eq!(old.release(lease), None);
}

#[test]
fn a_lease_that_go_ovnkube_renewed_under_our_name_is_not_ours() {
    let (mut a, mut lease) = held_by_a();
    lease.spec.as_mut().unwrap().renew_time = Some(MicroTime(wall(1_000)));
    assert!(!a.may_take(&lease, at(1_000)));
    assert!(!elector("a", TIMINGS[0]).may_take(&lease, at(1_000)));
}

#[test]
fn a_claim_whose_answer_was_lost_is_known_as_ours() {
    let (a, lease) = held_by_a();
    let mut b = elector("b", TIMINGS[0]);
    let stored = b.claim(a.release(lease).unwrap(), at(1_000), wall(1_000));
    assert!(b.has_claimed());
    assert!(b.may_take(&stored.unwrap(), at(1_001)));
}

#[test]
fn a_long_stale_lease_is_free_at_once_unless_one_of_the_clocks_disagrees() {
    let (_, mut lease) = held_by_a();
    let is_free = |lease: &Lease, ours: u64, servers: Option<u64>| {
        let mut b = elector("b", TIMINGS[0]);
        b.note_if_long_expired(lease, wall(ours), servers.map(wall));
        b.may_take(lease, at(0))
    };
    assert!(
        !is_free(&lease, 692_000, Some(692_000)),
        "no write is dated"
    );
    let writes = serde_json::json!([{"time": wall(0).to_string()}]);
    lease.metadata.managed_fields = serde_json::from_value(writes).unwrap();
    assert!(is_free(&lease, 45_000, Some(45_000)));
    assert!(!is_free(&lease, 44_000, Some(44_000)));
    assert!(!is_free(&lease, 692_000, Some(1_000)), "our clock is ahead");
    assert!(!is_free(&lease, 1_000, Some(692_000)), "the server's is");
    assert!(!is_free(&lease, 692_000, None));
}

/// The stage that a candidate's attempt has reached. Any amount of time can pass between stages.
enum Attempt {
    Idle,
    Read { requested_at: Instant, lease: Lease },
    Sent { requested_at: Instant, lease: Lease },
    Accepted { requested_at: Instant },
}

#[derive(Debug, Clone, Copy)]
struct Clock {
    /// The offset of its wall clock, since hosts disagree about the time of day.
    offset: u64,
    /// The speed of its monotonic clock, in percent.
    rate: u64,
}

struct Process {
    elector: Elector,
    clock: Clock,
    attempt: Attempt,
    valid_until: Option<Instant>,
}

#[derive(Debug, Clone)]
enum Step {
    Wait(u64),
    /// A candidate's attempt advances by this many stages.
    Advance(usize, usize),
    /// A candidate gives up on its request. The write may have been applied, or may still arrive.
    TimeOut(usize),
    Crash(usize),
    /// A candidate shuts down cleanly, and starts again.
    Stop(usize),
    /// One of the writes that nobody waits for reaches the server.
    DeliverLate(usize),
}

struct Candidates {
    millis: u64,
    stored: Lease,
    versions: u64,
    late: Vec<Lease>,
    processes: Vec<Process>,
}

impl Process {
    fn start(index: usize, clock: Clock) -> Self {
        Self {
            elector: elector(&format!("candidate{index}"), TIMINGS[index]),
            clock,
            attempt: Attempt::Idle,
            valid_until: None,
        }
    }

    fn now(&self, millis: u64) -> Instant {
        at(millis * self.clock.rate / 100)
    }
}

impl Candidates {
    /// Applies a write only if its resourceVersion is current, as the API server does.
    fn write(&mut self, mut lease: Lease) -> bool {
        let is_current = lease.metadata.resource_version == self.stored.metadata.resource_version;
        if is_current {
            self.versions += 1;
            lease.metadata.resource_version = Some(self.versions.to_string());
            self.stored = lease;
        }
        is_current
    }

    fn advance(&mut self, index: usize) {
        let process = &mut self.processes[index];
        let now = process.now(self.millis);
        let next = match std::mem::replace(&mut process.attempt, Attempt::Idle) {
            Attempt::Idle => Some(Attempt::Read {
                requested_at: now,
                lease: self.stored.clone(),
            }),
            Attempt::Read {
                requested_at,
                lease,
            } => (process.elector)
                .claim(lease, now, wall(self.millis + process.clock.offset))
                .map(|lease| Attempt::Sent {
                    requested_at,
                    lease,
                }),
            Attempt::Sent {
                requested_at,
                lease,
            } => self
                .write(lease)
                .then_some(Attempt::Accepted { requested_at }),
            Attempt::Accepted { requested_at } => {
                process.valid_until = Some(process.elector.claimed(requested_at, now));
                None
            }
        };
        self.processes[index].attempt = next.unwrap_or(Attempt::Idle);
    }

    fn give_up(&mut self, index: usize) {
        let attempt = std::mem::replace(&mut self.processes[index].attempt, Attempt::Idle);
        if let Attempt::Sent { lease, .. } = attempt {
            self.late.push(lease);
        }
    }

    fn apply(&mut self, step: &Step) {
        self.millis += 1;
        match *step {
            Step::Wait(millis) => self.millis += millis,
            Step::Advance(index, stages) => (0..stages).for_each(|_| self.advance(index)),
            Step::TimeOut(index) => self.give_up(index),
            Step::Crash(index) => {
                self.give_up(index);
                self.processes[index] = Process::start(index, self.processes[index].clock);
            }
            Step::Stop(index) => {
                let release = self.processes[index].elector.release(self.stored.clone());
                self.late.extend(release);
                self.apply(&Step::Crash(index));
            }
            Step::DeliverLate(_) if self.late.is_empty() => {}
            Step::DeliverLate(place) => {
                let lease = self.late.remove(place % self.late.len());
                self.write(lease);
            }
        }
    }

    fn leaders(&self) -> Vec<usize> {
        let leads = |process: &Process| Some(process.now(self.millis)) < process.valid_until;
        Vec::from_iter((0..self.processes.len()).filter(|&index| leads(&self.processes[index])))
    }

    /// Every candidate but `dead` makes one attempt that nothing disturbs.
    fn undisturbed_round(&mut self, dead: usize) {
        self.millis += 500;
        for index in (0..self.processes.len()).filter(|&index| index != dead) {
            self.advance(index);
            while !matches!(self.processes[index].attempt, Attempt::Idle) {
                self.advance(index);
            }
        }
    }
}

fn steps() -> impl Strategy<Value = Step> {
    let candidate = || 0..TIMINGS.len();
    prop_oneof![
        12 => (candidate(), 1..5usize).prop_map(|(index, stages)| Step::Advance(index, stages)),
        3 => (0..1_500u64).prop_map(Step::Wait),
        2 => (0..16_000u64).prop_map(Step::Wait),
        1 => candidate().prop_map(Step::TimeOut),
        1 => candidate().prop_map(Step::Crash),
        1 => candidate().prop_map(Step::Stop),
        2 => (0..4usize).prop_map(Step::DeliverLate),
    ]
}

fn clocks() -> impl Strategy<Value = Clock> {
    (0..7_200_000u64, 95..=105u64).prop_map(|(offset, rate)| Clock { offset, rate })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn two_never_lead_at_once_and_one_leads_in_the_end(
        clocks in [clocks(), clocks(), clocks()],
        steps in prop::collection::vec(steps(), 0..150),
        dead in 0..=TIMINGS.len(),
    ) {
        let processes = clocks.into_iter().enumerate();
        let mut all = Candidates {
            millis: 0,
            stored: Lease::default(),
            versions: 0,
            late: Vec::new(),
            processes: processes.map(|(index, clock)| Process::start(index, clock)).collect(),
        };
        for step in &steps {
            all.apply(step);
            prop_assert!(all.leaders().len() <= 1, "{:?} lead after {step:?}", all.leaders());
        }
        // These rounds last longer than the longest lease, even on the slowest clock.
        for _ in 0..36 {
            all.undisturbed_round(dead);
            prop_assert!(all.leaders().len() <= 1, "{:?} lead", all.leaders());
        }
        let leaders = all.leaders();
        prop_assert!(leaders.len() == 1 && leaders != [dead], "{leaders:?} lead in the end");
        for _ in 0..10 {
            all.undisturbed_round(dead);
            prop_assert_eq!(&all.leaders(), &leaders, "a healthy leader was deposed");
        }
    }
}
