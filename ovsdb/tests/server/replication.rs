//! Replicas and sessions on a connection without faults.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;
use std::{fs, future, pin};

use fastrand::Rng;
use ovnkube_ovsdb::{
    Atom, Condition, Datum, Error, Monitor, Mutation, Options, Record, Refusal, Row, Session,
    TableRequest, Transaction, TransactionError, Uuid, table,
};

use crate::owner::{AppliedEvent, BY_LABEL, BY_NAME, BY_TAG, COLUMNS, SessionOwner};
use crate::server::{DATABASE, OvsdbServer, SCHEMA, new_items, patiently, transaction};

table! {
    struct Item in "Item" {
        name: String,
        number as "count": i64,
        ratio: f64,
        enabled: bool,
        token: Uuid,
        limit: Option<i64>,
        tags: BTreeSet<String>,
        sizes: Vec<i64>,
        labels: BTreeMap<String, String>,
        weights: BTreeMap<i64, f64>,
        pair: BTreeMap<String, bool>,
        parts: Datum,
    }

    struct Mistyped in "Item" {
        limit: i64,
    }

    struct Newer in "Item" {
        colour: Option<String>,
        name: String,
    }
}

fn owner_of(server: &OvsdbServer, tables: impl IntoIterator<Item = TableRequest>) -> SessionOwner {
    let monitor = tables
        .into_iter()
        .fold(Monitor::new(DATABASE), Monitor::table);
    SessionOwner::of(monitor, [server.endpoint()], Options::default())
}

fn random_value(rng: &mut Rng, column: &str) -> Datum {
    let (many, few) = (0..rng.usize(..20), 0..rng.usize(..2));
    let word = |rng: &mut Rng| format!("k{}", rng.u8(..12));
    let real = |rng: &mut Rng| f64::from(rng.i8(-3..3)) / 2.0;
    match column {
        "name" => ["", "a", "é\"\\\t", "longer than what fits inline"][rng.usize(..4)].into(),
        "count" => [0, 1, i64::MIN, i64::MAX][rng.usize(..4)].into(),
        "ratio" => real(rng).into(),
        "enabled" => rng.bool().into(),
        "token" => Uuid::from_u128(rng.u128(..3)).into(),
        "limit" => Datum::set(few.map(|_| rng.i64(0..3))),
        "tags" => Datum::set(many.map(|_| word(rng))),
        "sizes" => Datum::set((0..=many.end).map(|_| rng.i64(-15..15))),
        "labels" => Datum::map(many.map(|_| (word(rng), word(rng)))),
        "weights" => Datum::map(many.map(|_| (rng.i64(0..6), real(rng)))),
        "pair" => Datum::map(few.map(|_| (["x", "y"][rng.usize(..2)], rng.bool()))),
        _ => Datum::default(),
    }
}

fn random_change(rng: &mut Rng, t: &mut Transaction) {
    let some = [Condition::equal("name", random_value(rng, "name"))];
    let columns: Vec<_> = COLUMNS.into_iter().filter(|_| rng.bool()).collect();
    let row: Vec<_> = columns
        .into_iter()
        .map(|column| (column, random_value(rng, column)))
        .collect();
    match rng.u8(..8) {
        0 => t.delete("Item", &some),
        1..=3 => t.insert("Item", row),
        4 => t.mutate(
            "Item",
            &some,
            &[Mutation::insert("tags", random_value(rng, "tags"))],
        ),
        _ => t.update("Item", &some, row),
    };
}

fn assert_indexes_match_a_scan(owner: &SessionOwner) {
    let items = owner.items();
    let keys = (0..12)
        .map(|n| format!("k{n}"))
        .chain(["".into(), "a".into()]);
    for key in keys.map(Atom::from) {
        let check = |index, has: &dyn Fn(&Record) -> bool| {
            let found: BTreeSet<_> = items.find(index, key.clone()).map(|row| row.0).collect();
            let scanned = items.iter().filter(|row| has(row.1)).map(|row| row.0);
            assert_eq!(found, scanned.collect(), "{index:?} {key:?}");
        };
        check(BY_NAME, &|record| record[0].contains(&key));
        check(BY_TAG, &|record| record[6].contains(&key));
        check(BY_LABEL, &|record| record[8].get("k0") == Some(&key));
    }
}

#[tokio::test]
async fn both_kinds_of_row_follow_random_changes_to_every_type() {
    let server = OvsdbServer::clustered().await;
    // Add a large row, because a server drops its transaction history once that is larger than the
    // database.
    let ballast = [("ballast", Datum::set(0..50_000))];
    server
        .commit(transaction(|t| t.insert("Root", ballast)))
        .await;
    let mut records = SessionOwner::new([server.endpoint()], Options::default());
    let mut structs = owner_of(&server, [TableRequest::of::<Item>()]);
    records.connected().await;
    structs.connected().await;
    let mut rng = Rng::with_seed(7047);
    for round in 0..150 {
        let changes = transaction(|t| (0..3).for_each(|_| random_change(&mut rng, t)));
        if round % 30 == 29 {
            records.session.reconnect();
            server.commit(changes).await;
            assert!(records.connected().await.1, "did not resume");
        } else {
            // Once the reply has come, the replica must show the commit.
            records.transact(changes).await.unwrap();
        }
        records.assert_matches_server(&server).await;
        assert_indexes_match_a_scan(&records);

        structs.transact(Transaction::new(DATABASE)).await.unwrap();
        let items = structs.replica.table::<Item>();
        assert_eq!(items.len(), records.items().len());
        for (uuid, record) in records.items().iter() {
            let item = items.get(uuid).unwrap();
            assert_eq!(Datum::from(item.number), record[1]);
            for (column, datum) in record.columns().iter().enumerate() {
                assert_eq!(&*item.field(column).unwrap().to_datum(), datum);
            }
        }
    }
}

#[tokio::test]
async fn optional_tables_and_columns_keep_their_place_until_the_schema_has_them() {
    gain_a_column(OvsdbServer::clustered().await).await;
    gain_a_column(OvsdbServer::standalone().await).await;
}

async fn gain_a_column(server: OvsdbServer) {
    let uuid = server.add_item("a").await;
    let tables = [
        TableRequest::records("Future", ["x"]).optional(),
        TableRequest::of::<Newer>().optional_column("colour"),
    ];
    let mut owner = owner_of(&server, tables);
    owner.connected().await;
    let future = owner.replica.handle("Future").unwrap();
    assert!(owner.replica.records(future).is_empty());
    let item = |owner: &SessionOwner| owner.replica.table::<Newer>().get(uuid).cloned().unwrap();
    assert_eq!(
        item(&owner),
        Newer {
            colour: None,
            name: "a".into()
        }
    );

    let newer = fs::read_to_string(SCHEMA).unwrap();
    let newer = newer.replace(r#""count":"#, r#""colour": {"type": "string"}, "count":"#);
    fs::write(server.sandbox.path("newer"), newer).unwrap();
    server
        .sandbox
        .run(&["ovsdb-client", "convert", "unix:socket", "newer"]);
    assert!(!owner.connected().await.1, "resumed across schemas");
    assert_eq!(item(&owner).colour.as_deref(), Some(""));
}

#[tokio::test]
async fn a_database_that_is_reloaded_or_removed_is_noticed() {
    let server = OvsdbServer::standalone().await;
    let mut owner = SessionOwner::new([server.endpoint()], Options::default());
    owner.connected().await;
    server
        .sandbox
        .run(&["ovsdb-client", "convert", "unix:socket", SCHEMA]);
    assert!(matches!(owner.disconnected().await, Error::DatabaseChanged));
    owner.connected().await;
    owner.transact(new_items(["a"])).await.unwrap();

    server.control(&["ovsdb-server/remove-db", DATABASE]);
    assert!(matches!(owner.disconnected().await, Error::DatabaseChanged));
    server.control(&["ovsdb-server/add-db", "db"]);
    assert_eq!(owner.connected().await, (server.endpoint(), false, 1));
}

#[tokio::test]
async fn a_monitor_that_does_not_fit_says_why() {
    let server = OvsdbServer::standalone().await;
    for (tables, problem) in [
        (
            vec![TableRequest::records("Future", ["x"])],
            "table Future does not exist",
        ),
        (
            vec![TableRequest::of::<Newer>()],
            "table Item has no column colour",
        ),
        (
            vec![TableRequest::of::<Mistyped>()],
            "column limit that the row type cannot hold",
        ),
        (
            vec![TableRequest::of::<Item>(); 2],
            "table Item is listed twice",
        ),
    ] {
        let message = owner_of(&server, tables).disconnected().await.to_string();
        assert!(message.contains(problem), "{message}");
    }
    let mut owner = SessionOwner::of(
        Monitor::new("Other"),
        [server.endpoint()],
        Options::default(),
    );
    assert!(matches!(
        owner.disconnected().await,
        Error::Refused(Refusal::NoDatabase(_))
    ));
    let nowhere = Session::new([], Monitor::new(DATABASE), Options::default());
    assert!(matches!(nowhere, Err(Error::NoEndpoint)));
}

#[tokio::test]
async fn rows_come_and_go_as_they_meet_a_condition() {
    let server = OvsdbServer::standalone().await;
    server.commit(new_items(["a", "b", "c"])).await;
    let named = |name| Condition::equal("name", name);
    let items = TableRequest::records("Item", ["name"]).index(BY_NAME);
    let mut owner = owner_of(&server, [items.condition(named("a")).condition(named("b"))]);
    owner.connected().await;
    assert_eq!(["a", "b", "c"].map(|name| owner.count(name)), [1, 1, 0]);
    let renames = transaction(|t| {
        t.update("Item", &[named("a")], [("name", Datum::from("d"))]);
        t.update("Item", &[named("c")], [("name", Datum::from("b"))])
    });
    owner.transact(renames).await.unwrap();
    assert_eq!(["a", "b", "d"].map(|name| owner.count(name)), [0, 2, 0]);
}

#[tokio::test]
async fn a_transaction_never_goes_to_a_connection_that_the_owner_has_not_seen() {
    let mut server = OvsdbServer::standalone().await;
    let mut owner = SessionOwner::new([server.endpoint()], Options::default());
    assert!(matches!(
        owner.transact(new_items(["early"])).await,
        Err(TransactionError::NotSent)
    ));
    owner.connected().await;

    server.kill();
    server.restart();
    server.add_item("other").await;
    assert!(owner.transact(new_items(["stale"])).await.is_err());
    assert_eq!(owner.connected().await, (server.endpoint(), false, 1));
    owner.assert_matches_server(&server).await;
}

#[tokio::test]
async fn cancelling_the_wait_for_an_event_loses_nothing() {
    let server = OvsdbServer::standalone().await;
    let mut owner = SessionOwner::new([server.endpoint()], Options::default());
    let mut unanswered = None;
    patiently(async {
        while unanswered != Some(Vec::new()) {
            tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            let once =
                future::poll_fn(|context| Poll::Ready(pin::pin!(owner.next()).poll(context)));
            match once.await {
                Poll::Ready(AppliedEvent::Connected { .. }) => {
                    let ids = (0..50).map(|_| owner.session.submit(new_items(["a"])));
                    unanswered = Some(ids.collect());
                }
                Poll::Ready(AppliedEvent::Reply(id, reply)) => {
                    reply.unwrap();
                    assert_eq!(unanswered.as_mut().unwrap().remove(0), id);
                }
                _ => {}
            }
        }
    })
    .await;
    assert_eq!(owner.count("a"), 50);
}

#[tokio::test]
async fn other_tasks_share_the_connection_until_it_is_dropped() {
    let server = OvsdbServer::standalone().await;
    let mut owner = SessionOwner::new([server.endpoint()], Options::default());
    owner.connected().await;
    let (client, rival) = (owner.session.client().unwrap(), server.client().await);
    client.transact(new_items(["a"])).await.unwrap();
    assert!(rival.lock("l").await.unwrap() && !client.lock("l").await.unwrap());
    drop(rival);
    owner
        .until(|seen| matches!(seen, AppliedEvent::Locked(name) if name == "l").then_some(()))
        .await;
    assert_eq!(owner.count("a"), 1);

    owner.session.reconnect();
    assert!(owner.session.client().is_none());
    assert!(matches!(owner.disconnected().await, Error::Abandoned));
    assert!(matches!(client.echo().await, Err(Error::Abandoned)));
}

#[tokio::test]
async fn huge_transactions_and_snapshots_get_through() {
    let server = OvsdbServer::standalone().await;
    server
        .commit(new_items((0..50_000).map(|n| n.to_string())))
        .await;
    let mut owner = owner_of(
        &server,
        [TableRequest::records("Item", ["name"]).index(BY_NAME)],
    );
    assert_eq!(owner.connected().await.2, 50_000);
    owner.session.submit(transaction(|t| t.delete("Item", &[])));
    owner.transact(new_items(["new"])).await.unwrap();
    assert_eq!((owner.items().len(), owner.count("new")), (1, 1));
}
