//! The task that owns a session and its replica.

use std::collections::{BTreeMap, BTreeSet};

use ovnkube_ovsdb::{
    Atom, Change, ChangeKind, Datum, Endpoint, Error, Event, Index, Monitor, Options, Outcome,
    Record, Replica, Session, Table, TableRequest, Transaction, TransactionError, TransactionId,
    Update, Uuid,
};

use crate::server::{DATABASE, OvsdbServer, patiently, transaction};

pub const COLUMNS: [&str; 12] = [
    "name", "count", "ratio", "enabled", "token", "limit", "tags", "sizes", "labels", "weights",
    "pair", "parts",
];
pub const BY_NAME: Index = Index::column("name");
pub const BY_TAG: Index = Index::column("tags");
pub const BY_LABEL: Index = Index::map_value("labels", "k0");

pub type Reply = Result<Vec<Outcome>, TransactionError>;
type Rows = BTreeMap<Uuid, Vec<Datum>>;

/// An event whose update has been applied.
#[derive(Debug)]
pub enum AppliedEvent {
    Connected {
        endpoint: Endpoint,
        resumed: bool,
        changes: usize,
    },
    Update,
    Reply(TransactionId, Reply),
    Disconnected(Endpoint, Error),
    Locked(String),
}

pub struct SessionOwner {
    pub session: Session,
    pub replica: Replica,
    /// The first table's records, rebuilt from the reported changes alone.
    reported: Rows,
}

impl SessionOwner {
    pub fn new(endpoints: impl IntoIterator<Item = Endpoint>, options: Options) -> Self {
        let items = TableRequest::records("Item", COLUMNS);
        let items = items.index(BY_NAME).index(BY_TAG).index(BY_LABEL);
        Self::of(Monitor::new(DATABASE).table(items), endpoints, options)
    }

    pub fn of(
        monitor: Monitor,
        endpoints: impl IntoIterator<Item = Endpoint>,
        options: Options,
    ) -> Self {
        Self {
            replica: Replica::new(&monitor),
            session: Session::new(endpoints, monitor, options).unwrap(),
            reported: Rows::new(),
        }
    }

    pub async fn next(&mut self) -> AppliedEvent {
        match self.session.next().await {
            Event::Connected {
                endpoint,
                resumed,
                update,
                ..
            } => {
                let changes = self.apply(update);
                AppliedEvent::Connected {
                    endpoint,
                    resumed,
                    changes,
                }
            }
            Event::Update(update) => {
                self.apply(update);
                AppliedEvent::Update
            }
            Event::Reply { id, result, .. } => AppliedEvent::Reply(id, result),
            Event::Disconnected {
                endpoint, reason, ..
            } => AppliedEvent::Disconnected(endpoint, reason),
            Event::Locked(name) => AppliedEvent::Locked(name),
            other => panic!("{other:?}"),
        }
    }

    fn apply(&mut self, update: Update) -> usize {
        if update.is_replacement() {
            self.reported.clear();
        }
        let mut changes = 0;
        let report = |change: Change| {
            changes += 1;
            replay(&mut self.reported, change);
        };
        self.replica.apply(update, report).unwrap();
        changes
    }

    pub async fn until<T>(&mut self, mut pick: impl FnMut(AppliedEvent) -> Option<T>) -> T {
        patiently(async {
            loop {
                let seen = self.next().await;
                if let AppliedEvent::Disconnected(..) = seen {
                    println!("{seen:?}");
                }
                if let Some(found) = pick(seen) {
                    return found;
                }
            }
        })
        .await
    }

    /// The next connection's endpoint, whether it resumed, and how many rows it brought.
    pub async fn connected(&mut self) -> (Endpoint, bool, usize) {
        self.until(|seen| match seen {
            AppliedEvent::Connected {
                endpoint,
                resumed,
                changes,
            } => Some((endpoint, resumed, changes)),
            _ => None,
        })
        .await
    }

    /// The reason for the next disconnection, before which no connection may be made.
    pub async fn disconnected(&mut self) -> Error {
        self.until(|seen| match seen {
            AppliedEvent::Disconnected(_, reason) => Some(reason),
            AppliedEvent::Connected { .. } => panic!("{seen:?}"),
            _ => None,
        })
        .await
    }

    pub async fn transact(&mut self, transaction: Transaction) -> Reply {
        let submitted = self.session.submit(transaction);
        self.until(|seen| match seen {
            AppliedEvent::Reply(id, reply) if id == submitted => Some(reply),
            _ => None,
        })
        .await
    }

    pub fn items(&self) -> &Table<Record> {
        self.replica.records(self.replica.handle("Item").unwrap())
    }

    pub fn count(&self, name: &str) -> usize {
        self.items().find(BY_NAME, name).count()
    }

    /// Asserts that both the replica and the reported changes match what the server holds.
    pub async fn assert_matches_server(&self, server: &OvsdbServer) {
        let select = transaction(|t| t.select("Item", &[], &[]));
        let [Outcome::Rows(rows)] = &server.commit(select).await[..] else {
            panic!("a select gave no rows");
        };
        let dump: Rows = (rows.iter())
            .map(|row| {
                let uuid = row["_uuid"].as_atom().unwrap().as_uuid().unwrap();
                (
                    uuid,
                    COLUMNS.map(|name| with_reals(name, &row[name])).into(),
                )
            })
            .collect();
        let replica: Rows = (self.items().iter())
            .map(|(uuid, record)| (uuid, record.columns().into()))
            .collect();
        assert_eq!(replica, dump);
        assert_eq!(self.reported, dump);
    }
}

fn with_reals(column: &str, datum: &Datum) -> Datum {
    let real = |atom: &Atom| atom.as_real().unwrap();
    match column {
        "ratio" => Datum::set(datum.atoms().iter().map(real)),
        "weights" => Datum::map(datum.pairs().iter().map(|(k, v)| (k.clone(), real(v)))),
        _ => datum.clone(),
    }
}

fn replay(rows: &mut Rows, change: Change) {
    let Some(record) = change.row::<Record>().filter(|_| change.table.index() == 0) else {
        return;
    };
    match change.kind {
        ChangeKind::Inserted => assert_eq!(rows.insert(change.uuid, record.columns().into()), None),
        ChangeKind::Deleted => assert_eq!(rows.remove(&change.uuid).unwrap(), record.columns()),
        ChangeKind::Modified(columns) => {
            let row = rows.get_mut(&change.uuid).unwrap();
            for change in columns {
                let (old, removed, added) = (&row[change.column], &change.removed, &change.added);
                row[change.column] = if old.is_map() {
                    Datum::map(edit(old.pairs(), removed.pairs(), added.pairs()))
                } else {
                    Datum::set(edit(old.atoms(), removed.atoms(), added.atoms()))
                };
            }
            assert_eq!(row, record.columns());
        }
        other => panic!("{other:?}"),
    }
}

fn edit<T: Clone + Ord>(old: &[T], removed: &[T], added: &[T]) -> BTreeSet<T> {
    let mut entries: BTreeSet<T> = old.iter().cloned().collect();
    assert!(removed.iter().all(|entry| entries.remove(entry)));
    assert!(added.iter().all(|entry| entries.insert(entry.clone())));
    entries
}
