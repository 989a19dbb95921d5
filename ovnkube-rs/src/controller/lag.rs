//! Measures how far the southbound database and each node lag behind what the leader has written,
//! and whether both databases answer. It runs beside the leader's loop, so no pod waits for it.

mod progress;

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::OptionFuture;
use k8s_openapi::jiff::Timestamp;
use ovnkube_ovsdb::{Client, Condition, Datum, Function, Mutation, Mutator, Outcome, Transaction};
use smol_str::SmolStr;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::northbound::{self, Northbound};
use super::southbound::{self, Southbound};
use crate::api_server::lease::Term;
use crate::ovn::release::OvnRelease;
use crate::ovn::tables::{Chassis, ChassisPrivate, NorthboundGlobal};
use crate::telemetry::reports::reason;
use crate::telemetry::{ControllerMetrics, Problem, set};
use progress::{ChassisProgress, NorthdProgress, Probe};

const PERIOD: Duration = Duration::from_secs(5);
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);
/// A lag of this many seconds is a problem.
const TOLERATED_LAG: u64 = 15;
/// A database that misses this many rounds in a row is a problem. A RAFT election takes fewer.
const MAX_MISSES: u32 = 3;

type Rows = Vec<BTreeMap<SmolStr, Datum>>;

/// What one round needs from the leader's connections.
struct Round {
    started: Instant,
    northbound: Option<Client>,
    /// A transaction that checks our epoch; `None` while we may not write.
    fenced: Option<Transaction>,
    /// Whether ovn-northd has ever written to the database. Until then no probe is needed.
    has_had_northd: bool,
    committed_batches: u64,
    release: OvnRelease,
    /// `None` if the controller does without this database.
    southbound: Option<Option<Client>>,
}

pub(super) struct LagMonitor {
    ticks: Interval,
    rounds: mpsc::Sender<Round>,
    _task: AbortOnDropHandle<()>,
}

impl LagMonitor {
    pub fn start(metrics: ControllerMetrics) -> Self {
        let mut ticks = interval_at(Instant::now() + PERIOD, PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (rounds, mut received) = mpsc::channel(1);
        let mut measurements = Measurements::new(metrics);
        let task = async move {
            while let Some(round) = received.recv().await {
                measurements.take(&round).await;
                measurements.report();
            }
        };
        Self {
            ticks,
            rounds,
            _task: AbortOnDropHandle::new(tokio::spawn(task)),
        }
    }

    /// Completes when [`Self::start_round`] is due. Cancel safe.
    pub async fn due(&mut self) {
        self.ticks.tick().await;
    }

    pub fn start_round(
        &self,
        northbound: &Northbound,
        southbound: Option<&Southbound>,
        term: &Term,
    ) {
        let table = NorthboundGlobal::TABLE;
        let has_had_northd = (northbound.reconciler.actual().records(table)).any(|(_, row)| {
            table
                .entry(row, "options", "northd_internal_version")
                .is_some()
        });
        let _ = self.rounds.try_send(Round {
            started: Instant::now(),
            northbound: northbound.client(),
            fenced: northbound.fenced_transaction().filter(|_| term.is_valid()),
            has_had_northd,
            committed_batches: northbound.committed_batches(),
            release: northbound.ovn_release(),
            southbound: southbound.map(Southbound::client),
        });
    }
}

struct Measurements {
    metrics: ControllerMetrics,
    northd: NorthdProgress,
    chassis: ChassisProgress,
    /// Seconds, by node, for the nodes that are behind.
    node_lags: BTreeMap<SmolStr, u64>,
    northbound_misses: u32,
    southbound_misses: u32,
    has_reached_southbound: bool,
}

impl Measurements {
    fn new(metrics: ControllerMetrics) -> Self {
        Self {
            metrics,
            northd: NorthdProgress::default(),
            chassis: ChassisProgress::default(),
            node_lags: BTreeMap::new(),
            northbound_misses: 0,
            southbound_misses: 0,
            has_reached_southbound: false,
        }
    }

    async fn take(&mut self, round: &Round) {
        let (confirmed, chassis_count) = (self.northd.confirmed(), self.chassis.count());
        let north = probe_northd(&mut self.northd, round, chassis_count);
        let south = (round.southbound.as_ref())
            .map(|client| node_lags(&mut self.chassis, client.as_ref(), confirmed, round.started));
        let (north, south) = tokio::join!(
            timeout(QUERY_TIMEOUT, north),
            OptionFuture::from(south.map(|it| timeout(QUERY_TIMEOUT, it))),
        );
        self.northbound_misses = self.northbound_misses.saturating_add(1);
        if let Ok(Some(())) = north {
            self.northbound_misses = 0;
            let (now, lag) = (Timestamp::now().as_second(), self.northd.lag() as i64);
            self.metrics.southbound_lag.set(lag);
            self.metrics.northbound_timestamp.set(now);
            self.metrics.southbound_timestamp.set(now - lag);
        }
        match south {
            Some(Ok(Some(lags))) => {
                (self.southbound_misses, self.has_reached_southbound) = (0, true);
                self.set_node_lags(lags);
            }
            Some(_) => self.southbound_misses = self.southbound_misses.saturating_add(1),
            None => {}
        }
    }

    fn set_node_lags(&mut self, lags: BTreeMap<SmolStr, u64>) {
        let gauges = &self.metrics.node_lag;
        for node in self.node_lags.keys().filter(|it| !lags.contains_key(*it)) {
            let _ = gauges.remove_label_values(&[node.as_str()]);
        }
        for (node, &lag) in &lags {
            set(gauges, node, lag);
        }
        self.node_lags = lags;
    }

    /// A silent database also stops ovn-northd, which is then not blamed.
    fn report(&self) {
        let mut problems = Vec::new();
        if self.northbound_misses >= MAX_MISSES {
            let message = "the northbound database does not answer, so no change is applied";
            problems
                .push(Problem::new(reason::NORTHBOUND_UNREACHABLE, message).failing_readiness());
        }
        if self.southbound_misses >= MAX_MISSES {
            let message = "the southbound database does not answer (see --sb-address)";
            let problem = Problem::new(reason::SOUTHBOUND_UNREACHABLE, message);
            // A central controller can serve pods without ever reaching this database.
            problems.push(match self.has_reached_southbound {
                true => problem.failing_readiness(),
                false => problem,
            });
        }
        let has_lost_southbound =
            self.has_reached_southbound && self.southbound_misses >= MAX_MISSES;
        if self.northd.lag() >= TOLERATED_LAG
            && self.northbound_misses < MAX_MISSES
            && !has_lost_southbound
        {
            let message = "ovn-northd is not passing changes on to the southbound database, so \
                new pods and policies are not in force; see whether it runs, and its log";
            problems.push(Problem::new(reason::NORTHD_BEHIND, message).failing_readiness());
        }
        let behind = self.node_lags.iter().filter(|it| *it.1 >= TOLERATED_LAG);
        problems.extend(behind.map(|(node, _)| {
            let message = format!(
                "the ovn-controller of {node} has not applied the latest changes; see its log"
            );
            Problem::new(reason::NODE_BEHIND, message).on_node(node.clone())
        }));
        self.metrics.health.set_problems(problems);
    }
}

/// The task clears what it has reported, since anyone else could be overtaken by its last round.
impl Drop for Measurements {
    fn drop(&mut self) {
        self.metrics.health.set_problems(Vec::new());
        self.metrics.southbound_lag.set(0);
        self.metrics.node_lag.reset();
    }
}

/// Reads how far ovn-northd has come, and sends the next probe if one is due. `None` if the database
/// does not answer.
async fn probe_northd(northd: &mut NorthdProgress, round: &Round, chassis: usize) -> Option<()> {
    let (client, table) = (round.northbound.as_ref()?, NorthboundGlobal::TABLE.name);
    if !round.has_had_northd {
        client.echo().await.ok()?;
        northd.observe_absence(round.started);
        return Some(());
    }
    let mut query = Transaction::new(northbound::KIND.name);
    query.select(table, &[], &["nb_cfg", "sb_cfg"]);
    for row in select(client, query).await? {
        let (nb_cfg, sb_cfg) = (integer(&row, "nb_cfg")?, integer(&row, "sb_cfg")?);
        northd.observe(nb_cfg, sb_cfg, round.started);
    }
    let spacing = progress::bump_spacing(chassis, round.release);
    let due = northd.next_probe(round.committed_batches, spacing, round.started);
    if let Some((probe, mut change)) = due.zip(round.fenced.clone()) {
        match probe {
            Probe::Bump => change.mutate(table, &[], &[Mutation::new("nb_cfg", Mutator::Add, 1)]),
            Probe::Ping => change.update(table, &[], [("sb_cfg", Datum::from(0))]),
        };
        if client.transact(change).await.is_ok() {
            northd.sent(probe, round.committed_batches, round.started);
        }
    }
    Some(())
}

/// The nodes that have not reached `confirmed`. `None` if the database does not answer.
async fn node_lags(
    progress: &mut ChassisProgress,
    client: Option<&Client>,
    confirmed: i64,
    now: Instant,
) -> Option<BTreeMap<SmolStr, u64>> {
    let mut query = Transaction::new(southbound::KIND.name);
    query.select(ChassisPrivate::TABLE.name, &[], &["name", "nb_cfg"]);
    let rows = select(client?, query).await?;
    let reached =
        (rows.iter()).filter_map(|row| Some((text(row, "name")?, integer(row, "nb_cfg")?)));
    let by_chassis = progress.observe(reached, confirmed, now);
    if by_chassis.is_empty() {
        return Some(by_chassis);
    }
    let mut query = Transaction::new(southbound::KIND.name);
    let remote = Datum::map([("is-remote", "true")]);
    let is_local = [Condition::new("other_config", Function::Excludes, remote)];
    query.select(Chassis::TABLE.name, &is_local, &["name", "hostname"]);
    let rows = select(client?, query).await?;
    // An agent sets its chassis's host name to the name of its Node.
    let by_node = rows.iter().filter_map(|row| {
        let lag = by_chassis.get(text(row, "name")?)?;
        let node = text(row, "hostname").filter(|name| !name.is_empty());
        Some((node.or(text(row, "name"))?.into(), *lag))
    });
    Some(by_node.collect())
}

async fn select(client: &Client, query: Transaction) -> Option<Rows> {
    match client.transact(query).await.ok()?.pop()? {
        Outcome::Rows(rows) => Some(rows),
        _ => None,
    }
}

fn integer(row: &BTreeMap<SmolStr, Datum>, column: &str) -> Option<i64> {
    row.get(column)?.as_atom()?.as_integer()
}

fn text<'a>(row: &'a BTreeMap<SmolStr, Datum>, column: &str) -> Option<&'a str> {
    row.get(column)?.as_str()
}
