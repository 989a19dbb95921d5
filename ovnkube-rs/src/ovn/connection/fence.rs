//! Write fencing: every transaction starts with a `wait` on the leader's epoch in `NB_Global` or
//! `SB_Global`, and fails if the epoch has changed.
//!
//! OVSDB locks are not shared between RAFT members, so they cannot keep out a deposed leader. Each
//! connection gets a new epoch. A transaction that is still in flight on a lost connection then
//! fails too, so none is applied twice.

use std::time::Duration;

use ovnkube_ovsdb::{Condition, Datum, Mutation, Transaction};

use super::cluster_record::{ClusterRecord, ID_KEY, POD_RANGES_KEY};
use crate::backoff::Backoff;
use crate::ovn::reconcile::Actual;
use crate::ovn::rows::Table;

const KEY: &str = "k8s.ovn.org/leader-epoch";
/// The index, in every transaction, of the operation that checks the epoch.
pub(super) const OPERATION: usize = 0;

/// The global row as it was seen at one moment.
#[derive(Debug)]
pub(super) struct ObservedEpoch {
    /// `None` where the row does not exist yet.
    external_ids: Option<Datum>,
    /// Whether we wrote this epoch during the current term, which shows that nobody else has led
    /// since.
    pub is_own: bool,
    /// How long to back off before replacing the epoch, if the last attempt failed.
    pub delay: Duration,
}

pub(super) struct Fence {
    table: &'static Table,
    term: String,
    serial: u64,
    epoch: String,
    written: bool,
    backoff: Option<Backoff>,
    /// The cluster id and pod ranges, which are written with each epoch.
    pub cluster: Option<ClusterRecord>,
}

impl Fence {
    pub fn new(table: &'static Table, leader: &str) -> Self {
        let term = format!("{leader}/{:016x}/", fastrand::u64(..));
        Self {
            table,
            term,
            serial: 0,
            epoch: String::new(),
            written: false,
            backoff: None,
            cluster: None,
        }
    }

    fn external_ids<'a>(&self, actual: &'a Actual) -> Option<&'a Datum> {
        let (_, global) = actual.records(self.table).next()?;
        self.table.value(global, "external_ids")
    }

    pub fn recorded<'a>(&self, actual: &'a Actual, key: &str) -> Option<&'a str> {
        self.external_ids(actual)?.get(key)?.as_str()
    }

    fn current_epoch<'a>(&self, actual: &'a Actual) -> Option<&'a str> {
        self.recorded(actual, KEY)
    }

    pub fn holds(&self, actual: &Actual) -> bool {
        let is_recorded = |it: &ClusterRecord| self.recorded(actual, ID_KEY) == Some(&it.id);
        self.written
            && self.current_epoch(actual) == Some(&self.epoch)
            && self.cluster.as_ref().is_none_or(is_recorded)
    }

    pub fn observe_epoch(&mut self, actual: &Actual) -> ObservedEpoch {
        ObservedEpoch {
            is_own: self
                .current_epoch(actual)
                .is_some_and(|epoch| epoch.starts_with(&self.term)),
            external_ids: self.external_ids(actual).cloned(),
            delay: self
                .backoff
                .as_mut()
                .map_or(Duration::ZERO, Backoff::next_delay),
        }
    }

    pub fn write(&mut self, seen: &ObservedEpoch, transaction: &mut Transaction) {
        self.serial += 1;
        self.epoch = format!("{}{}", self.term, self.serial);
        self.written = false;
        let mut entries = vec![(KEY, self.epoch.as_str())];
        if let Some(ClusterRecord { id, pod_ranges, .. }) = &self.cluster {
            entries.extend([(ID_KEY, id.as_str()), (POD_RANGES_KEY, pod_ranges.as_str())]);
        }
        let all = Datum::map(entries.iter().copied());
        let Some(external_ids) = &seen.external_ids else {
            // The table allows only one row, so this insert fails if another client has made it
            // meanwhile.
            transaction.insert(self.table.name, [("external_ids", all)]);
            return;
        };
        let unchanged = Datum::map(external_ids.pairs().iter().cloned());
        transaction.require_present(
            self.table.name,
            &[Condition::equal("external_ids", unchanged)],
        );
        let deletions = entries
            .iter()
            .map(|(key, _)| Mutation::delete("external_ids", *key));
        let replace = Vec::from_iter(deletions.chain([Mutation::insert("external_ids", all)]));
        transaction.mutate(self.table.name, &[], &replace);
    }

    pub fn written(&mut self) {
        self.written = true;
        self.backoff = None;
    }

    pub fn failed(&mut self) {
        self.backoff.get_or_insert_default();
    }

    pub fn drop_epoch(&mut self) {
        self.written = false;
    }

    /// Adds the check that fails `transaction` unless the database still has our epoch. It must be
    /// the first operation.
    pub fn guard(&self, transaction: &mut Transaction) {
        transaction.require_present(
            self.table.name,
            &[Condition::includes("external_ids", self.entry())],
        );
    }

    fn entry(&self) -> Datum {
        Datum::map([(KEY, self.epoch.as_str())])
    }
}
