//! Drives a reconciler against a real server, one step at a time, and checks each commit.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use ovnkube_ovsdb::{
    Client, Monitor, Notification, Notifications, Options, Record, Schema, Transaction,
    TransactionError,
};
use tokio::task::unconstrained;
use tokio::time::Instant;

use super::contents::{Contents, wanted};
use super::damage::Damage;
use super::plans::{ALLOW_RULE, Cluster, DENY_GROUP, DROP_RULE, PEERS};
use crate::controller::northbound::KIND;
use crate::fixtures::TestDatabase;
use crate::networks::Subject;
use crate::ovn::plan::Plan;
use crate::ovn::reconcile::{Actual, Reconciler};
use crate::ovn::rows::{Element, RowKey, Table};
use crate::ovn::tables::{Acl, AddressSet, PortGroup, Switch, SwitchPort};

static TABLES: &[&Table] = &[
    Switch::TABLE,
    SwitchPort::TABLE,
    Acl::TABLE,
    PortGroup::TABLE,
    AddressSet::TABLE,
];

fn is_ours(_: &Actual, table: &'static Table, record: &Record, _: Option<&RowKey>) -> bool {
    let key = table.identify(|column| record.columns().get(column));
    key.is_some_and(|key| key.id.starts_with("our"))
}

fn monitor() -> Monitor {
    Actual::monitor(KIND.name, TABLES)
}

pub struct NorthboundServer {
    pub database: TestDatabase,
    schema: Arc<Schema>,
}

impl NorthboundServer {
    pub async fn start() -> Self {
        let database = TestDatabase::start().await;
        let schema = Arc::new(database.client.get_schema(KIND.name).await.unwrap());
        Self { database, schema }
    }

    pub async fn wipe(&self) {
        let roots = [Switch::TABLE, PortGroup::TABLE, AddressSet::TABLE];
        self.database.clear(&roots.map(|table| table.name)).await;
    }

    pub async fn contents(&self) -> Contents {
        Contents::of(&self.database).await
    }

    pub async fn damage(&self, damage: Damage) {
        if let Some(transaction) = damage.transaction(&self.contents().await)
            && let Err(error) = self.database.client.transact(transaction).await
        {
            assert!(error.to_string().contains("identical values"), "{error}");
        }
    }

    async fn connect(&self, reconciler: &mut Reconciler<Subject>) -> (Client, Notifications) {
        let endpoint = self.database.servers.ovn().nb.parse().unwrap();
        let (client, updates) = Client::connect(&endpoint, &Options::default())
            .await
            .unwrap();
        let monitored = client
            .monitor_cond_since(&monitor(), &self.schema, None)
            .await;
        reconciler.set_schema(self.schema.clone());
        reconciler.apply(monitored.unwrap().1, |_| {}).unwrap();
        (client, updates)
    }
}

/// What becomes of a batch.
#[derive(Debug, Clone, Copy)]
pub enum BatchOutcome {
    Answered,
    /// Another client commits this change just before the batch.
    Overtaken(Damage),
    /// The server refuses it with a transient error.
    Refused,
    RequestLost,
    ReplyLost,
}

pub struct Driver<'a> {
    server: &'a NorthboundServer,
    pub reconciler: Reconciler<Subject>,
    link: (Client, Notifications),
    plans: BTreeMap<Subject, Plan>,
    pub now: Instant,
}

impl<'a> Driver<'a> {
    pub async fn start(server: &'a NorthboundServer, cluster: &Cluster) -> Self {
        let mut reconciler = Reconciler::new(TABLES, &monitor(), is_ours);
        let mut driver = Self {
            link: server.connect(&mut reconciler).await,
            server,
            reconciler,
            plans: BTreeMap::new(),
            now: Instant::now(),
        };
        driver.change_to(cluster);
        driver
    }

    pub async fn reconnect(&mut self) {
        self.link = self.server.connect(&mut self.reconciler).await;
    }

    /// Marks only the owners whose plans differ, as the model does.
    pub fn change_to(&mut self, cluster: &Cluster) {
        let old = std::mem::replace(&mut self.plans, cluster.plans());
        for owner in old.keys().chain(self.plans.keys()) {
            if old.get(owner) != self.plans.get(owner) {
                self.reconciler.mark_stale(owner.clone());
            }
        }
    }

    pub fn set_plan(&mut self, owner: Subject, plan: Plan) {
        self.plans.insert(owner.clone(), plan);
        self.reconciler.mark_stale(owner);
    }

    async fn take_updates(&mut self) {
        let (client, updates) = &mut self.link;
        // The server sends its pending updates before it reads a request.
        client.echo().await.unwrap();
        while let Some(notification) = unconstrained(updates.next()).now_or_never() {
            if let Notification::Update(_, update) = notification.unwrap() {
                self.reconciler.apply(update, |_| {}).unwrap();
            }
        }
    }

    pub async fn next_batch(&mut self) -> Option<Transaction> {
        self.take_updates().await;
        for _ in 0..100 {
            for owner in self.reconciler.take_stale() {
                let plan = self.plans.get(&owner).cloned().unwrap_or_default();
                self.reconciler.want(owner, plan);
            }
            let mut transaction = TestDatabase::transaction();
            if self.reconciler.next_batch(&mut transaction, self.now) {
                return Some(transaction);
            }
            assert!(transaction.is_empty(), "{transaction} is dropped");
            if self.reconciler.stale_count() == 0 {
                return None;
            }
        }
        panic!("the reconciler plans for ever, and writes nothing");
    }

    /// Sends the next batch, and says whether there was one.
    pub async fn step(&mut self, outcome: BatchOutcome) -> bool {
        let Some(transaction) = self.next_batch().await else {
            return false;
        };
        match outcome {
            BatchOutcome::Refused => self.reconciler.refused("I/O error".into(), self.now),
            BatchOutcome::RequestLost => self.reconciler.abandoned(),
            _ => self.send(transaction, outcome).await,
        }
        true
    }

    pub async fn send(&mut self, transaction: Transaction, outcome: BatchOutcome) {
        if let BatchOutcome::Overtaken(damage) = outcome {
            self.server.damage(damage).await;
        }
        let before = self.server.contents().await;
        let result = self.link.0.transact(transaction).await;
        if result.is_ok() {
            let after = self.server.contents().await;
            before.assert_theirs_survives_in(&after);
            self.assert_in_order(
                &before,
                &after,
                matches!(outcome, BatchOutcome::Overtaken(_)),
            );
        }
        if let BatchOutcome::ReplyLost = outcome {
            self.reconciler.abandoned();
            return self.reconnect().await;
        }
        self.take_updates().await;
        match result {
            Ok(_) => self.reconciler.committed(),
            Err(TransactionError::Failed { error, .. }) if error == "timed out" => {
                self.reconciler.abandoned()
            }
            Err(error) => self.reconciler.refused(error.to_string(), self.now),
        }
    }

    /// Asserts that no row was committed before the rows that it depends on.
    fn assert_in_order(&self, before: &Contents, after: &Contents, was_overtaken: bool) {
        let is_new =
            |name: &str| (after.named(name)).is_some_and(|it| before.get(it.uuid).is_none());
        for member in self.plans.values().flat_map(|plan| &plan.members) {
            if let (Element::Row(port), DENY_GROUP) = (&member.element, &*member.set.row.id)
                && port.table == SwitchPort::TABLE
                && is_new(&port.id)
            {
                let is_isolated = after.holds(DENY_GROUP, "ports", &port.id);
                assert!(is_isolated, "{port:?} came before its isolation");
            }
        }
        // A name in an ACL's match is not a reference, so nothing keeps others from deleting its row.
        if !was_overtaken {
            let has_rule = after.holds(DENY_GROUP, "acls", DROP_RULE);
            assert!(
                has_rule || !is_new(DENY_GROUP),
                "the deny group came without its rule"
            );
            let is_first = before.named(ALLOW_RULE).is_none() && is_new(ALLOW_RULE);
            assert!(
                !is_first || after.named(PEERS).is_some(),
                "a rule came before its address set"
            );
        }
    }

    /// Commits until nothing is due, and returns the number of batches.
    pub async fn run(&mut self) -> usize {
        for batches in 0..100 {
            if !self.step(BatchOutcome::Answered).await {
                return batches;
            }
        }
        panic!("the reconciler never stops writing");
    }

    /// Advances the clock past every retry backoff, and commits.
    pub async fn retry(&mut self) {
        self.now += Duration::from_secs(60);
        self.run().await;
    }

    pub async fn assert_in_sync(&mut self) {
        assert_same(
            &self.server.contents().await.ours(),
            &wanted(self.plans.values()),
        );
        let batch = self.next_batch().await;
        assert!(batch.is_none(), "in sync, it writes {batch:?}");
        assert_eq!(
            (self.reconciler.backlog(), self.reconciler.next_retry()),
            (0, None)
        );
    }

    pub async fn assert_committed_except(&self, blocked: &[Subject]) {
        let others = self
            .plans
            .iter()
            .filter(|(owner, _)| !blocked.contains(owner));
        let held = self.server.contents().await.ours();
        for fact in wanted(others.map(|(_, plan)| plan)) {
            assert!(held.contains(&fact), "{fact} is held up by {blocked:?}");
        }
    }
}

fn assert_same(held: &[String], wanted: &[String]) {
    let mut surplus = held.to_vec();
    let mut missing = wanted.to_vec();
    missing.retain(|fact| {
        let place = surplus.iter().position(|other| other == fact);
        place.map(|place| surplus.remove(place)).is_none()
    });
    assert!(
        held == wanted,
        "missing: {missing:#?}, surplus: {surplus:#?}"
    );
}
