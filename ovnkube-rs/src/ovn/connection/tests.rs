//! The fence, against a real ovsdb-server.

mod leader;
mod relay;

use ovnkube_ovsdb::Datum;
use proptest::prelude::*;

use crate::fixtures::{TestDatabase, patiently, runtime, seeded};
use leader::{Contents, Leader};

async fn leading(database: &TestDatabase, name: &str) -> Leader {
    let mut leader = Leader::elected(database, name);
    leader.take_over(database).await;
    leader
}

#[tokio::test]
async fn nothing_is_written_by_a_standby_or_before_the_lease_is_confirmed() {
    let database = TestDatabase::start().await;
    for mut process in [
        Leader::standby(&database, "standby"),
        Leader::elected(&database, "unconfirmed"),
    ] {
        process.follow().await;
        process.follow().await;
        assert!(process.connection.is_connected());
        assert!(!process.write().await);
        assert_eq!(process.relay.held(), 0);
    }
}

#[tokio::test]
async fn the_epoch_leaves_other_keys_of_the_global_row_alone() {
    let database = TestDatabase::start().await;
    database.nbctl("set NB_Global . external_ids:theirs=kept");
    leading(&database, "a").await;
    let ids = Contents::of(&database).await.global.unwrap();
    assert_eq!((ids.len(), ids.get("theirs")), (2, Some(&"kept".into())));
}

#[tokio::test]
async fn a_deposed_leaders_late_batch_fails_and_is_not_reported_as_a_refusal() {
    let database = TestDatabase::start().await;
    let mut old = leading(&database, "old").await;
    assert!(old.write().await);
    old.confirmations = None;
    let _new = leading(&database, "new").await;
    assert_eq!(old.deliver(0, &database).await, None);

    old.follow().await;
    assert!(!old.connection.is_fenced());
    assert_eq!(old.relay.held(), 0, "it must not take the database back");
    assert!(old.connection.reconciler.take_refusals().is_empty());
}

#[tokio::test]
async fn a_deposed_leaders_late_epoch_fails() {
    let database = TestDatabase::start().await;
    for global in [None, Some(Datum::empty_map())] {
        Contents { global, row: None }.restore(&database).await;
        let mut old = Leader::elected(&database, "old");
        old.until_it_sends().await;
        let _new = leading(&database, "new").await;
        assert_eq!(old.deliver(0, &database).await, None);
    }
}

#[tokio::test]
async fn a_new_connection_fences_out_the_batch_of_a_lost_one_without_the_api_server() {
    let database = TestDatabase::start().await;
    let mut leader = leading(&database, "a").await;
    assert!(leader.write().await);
    leader.confirmations = None;
    leader.connection.session.reconnect();
    leader.take_over(&database).await;
    assert_eq!(leader.deliver(0, &database).await, None);
}

#[tokio::test]
async fn an_unanswered_transaction_causes_a_reconnection() {
    let database = TestDatabase::start().await;
    let mut leader = leading(&database, "a").await;
    let usual = std::mem::take(&mut leader.connection.timeout);
    assert!(leader.write().await);
    leader.connection.timeout = usual;
    leader.until_it_sends().await;
    assert_eq!(leader.deliver(1, &database).await, Some(1));
}

#[tokio::test]
async fn a_server_that_restarts_with_no_row_at_all_gets_an_epoch() {
    let mut database = TestDatabase::start().await;
    let mut leader = leading(&database, "a").await;
    database.servers.replace_nb(None).unwrap();
    leader.until_it_sends().await;
    assert!(!leader.connection.is_fenced());
    leader.relay.deliver(0);
    patiently(async {
        while !leader.connection.is_writable() {
            leader.follow().await;
        }
    })
    .await;
}

/// A step of the property test. Its first number picks a leader, counting back from the newest.
#[derive(Debug, Clone)]
enum Step {
    /// The lease passes to a new process.
    Elect,
    Follow(usize),
    /// The holder renews its lease.
    Renew,
    /// The leader sends a batch, based on the state that it last saw.
    Write(usize),
    /// One of the leader's transactions that the relay holds reaches the server.
    Deliver(usize, usize),
    /// The leader runs undisturbed until it has sent its next transaction.
    Run(usize),
    Reconnect(usize),
    Wipe,
    Backup,
    Restore,
}

fn steps() -> impl Strategy<Value = Step> {
    let leader = || prop::sample::select(vec![0, 0, 0, 1, 1, 2]);
    prop_oneof![
        3 => Just(Step::Elect),
        2 => leader().prop_map(Step::Follow),
        1 => Just(Step::Renew),
        2 => leader().prop_map(Step::Write),
        6 => (leader(), 0..2usize).prop_map(|(leader, place)| Step::Deliver(leader, place)),
        10 => leader().prop_map(Step::Run),
        2 => leader().prop_map(Step::Reconnect),
        2 => prop::sample::select(vec![Step::Wipe, Step::Backup, Step::Restore]),
    ]
}

struct History<'a> {
    database: &'a TestDatabase,
    /// In the order in which they held the lease.
    leaders: Vec<Leader>,
    backup: Contents,
    /// The leader and the connection of the last commit. The fence is in the database, so a wipe
    /// or a restore forgets it, until the next commit.
    last_commit: Option<(usize, usize)>,
}

impl History<'_> {
    async fn deliver(&mut self, index: usize, place: usize) {
        if let Some(connection) = self.leaders[index].deliver(place, self.database).await {
            let commit = Some((index, connection));
            let last = std::mem::replace(&mut self.last_commit, commit);
            assert!(commit >= last, "{commit:?} committed after {last:?}");
        }
    }

    async fn run(&mut self, index: usize) {
        if let Some(newest) = self.leaders[index].relay.held().checked_sub(1) {
            self.deliver(index, newest).await;
        }
        let leader = &mut self.leaders[index];
        leader.follow().await;
        if !leader.write().await {
            leader.renew();
            leader.follow().await;
        }
    }

    async fn apply(&mut self, step: Step) {
        let count = self.leaders.len();
        let pick = |age: usize| count.saturating_sub(1 + age);
        match step {
            Step::Elect => {
                if let Some(deposed) = self.leaders.last_mut() {
                    deposed.confirmations = None;
                }
                (self.leaders).push(Leader::elected(self.database, &count.to_string()));
            }
            Step::Follow(age) => self.leaders[pick(age)].follow().await,
            Step::Renew => self.leaders[pick(0)].renew(),
            Step::Write(age) => drop(self.leaders[pick(age)].write().await),
            Step::Deliver(age, place) => {
                if let Some(place) = place.checked_rem(self.leaders[pick(age)].relay.held()) {
                    self.deliver(pick(age), place).await;
                }
            }
            Step::Run(age) => self.run(pick(age)).await,
            Step::Reconnect(age) => self.leaders[pick(age)].connection.session.reconnect(),
            Step::Backup => self.backup = Contents::of(self.database).await,
            Step::Wipe => self.replace(&Contents::default()).await,
            Step::Restore => self.replace(&self.backup.clone()).await,
        }
    }

    async fn replace(&mut self, contents: &Contents) {
        contents.restore(self.database).await;
        self.last_commit = None;
    }

    /// Checks that the lease's holder gets its row written, and that no late transaction changes
    /// it.
    async fn finish(mut self) {
        let newest = self.leaders.len() - 1;
        let name = newest.to_string();
        patiently(async {
            while self.last_commit.map(|(leader, _)| leader) != Some(newest)
                || Contents::of(self.database).await.writer() != Some(&name)
            {
                self.run(newest).await;
            }
        })
        .await;
        for deposed in 0..newest {
            self.run(deposed).await;
            while self.leaders[deposed].relay.held() > 0 {
                self.deliver(deposed, 0).await;
            }
        }
    }
}

#[test]
fn no_leader_or_connection_commits_after_a_later_one_and_the_last_leader_gets_to_write() {
    let runtime = runtime();
    let database = runtime.block_on(TestDatabase::start());
    proptest!(seeded(24), |(steps in prop::collection::vec(steps(), 10..40))| {
        runtime.block_on(async {
            let backup = Contents { global: Some(Datum::empty_map()), row: None };
            backup.restore(&database).await;
            let mut history = History { database: &database, leaders: Vec::new(), backup, last_commit: None };
            for step in [Step::Elect].into_iter().chain(steps) {
                history.apply(step).await;
            }
            history.finish().await;
        });
    });
}
