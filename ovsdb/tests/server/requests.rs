//! A client's requests.

use std::time::Duration;

use ovnkube_ovsdb::{
    Atom, AtomicType, Client, Condition, Datum, Error, Function, Mutation, Mutator, Notification,
    Options, Outcome, RefType, Transaction, TransactionError, Until, Uuid,
};
use tokio::task::JoinSet;

use crate::server::{DATABASE, OvsdbServer, SCHEMA, new_items, patiently, transaction};

async fn failure(client: &Client, transaction: Transaction) -> (Option<usize>, String) {
    match client.transact(transaction).await {
        Err(TransactionError::Failed {
            operation, error, ..
        }) => (operation, error),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn tcp_reaches_names_and_addresses() {
    for (listen, hosts) in [
        ("127.0.0.1", &["127.0.0.1", "localhost"][..]),
        ("[::1]", &["[::1]"]),
    ] {
        let server = OvsdbServer::with(SCHEMA, &[&format!("--remote=ptcp:0:{listen}")]).await;
        for host in hosts {
            let endpoint = format!("tcp:{host}:{}", server.port().await)
                .parse()
                .unwrap();
            let (client, _) = Client::connect(&endpoint, &Options::default())
                .await
                .unwrap();
            let mut databases = client.list_dbs().await.unwrap();
            databases.sort();
            assert_eq!(databases, [DATABASE, "_Server"]);
        }
    }
}

#[tokio::test]
async fn the_northbound_schema_is_understood() {
    let path = std::env::var_os("PATH").unwrap();
    let file = std::env::split_paths(&path)
        .map(|bin| bin.join("../share/ovn/ovn-nb.ovsschema"))
        .find(|file| file.exists())
        .expect("install OVN (on Debian: ovn-central)");
    let text = std::fs::read(&file).unwrap();
    let server = OvsdbServer::with(file.to_str().unwrap(), &[]).await;
    let client = server.client().await;
    let schema = client.get_schema("OVN_Northbound").await.unwrap();
    assert_eq!(schema, serde_json::from_slice(&text).unwrap());

    let (switch, port) = (
        &schema.tables["Logical_Switch"],
        &schema.tables["Logical_Switch_Port"],
    );
    assert!(switch.is_root && !port.is_root);
    assert_eq!(port.indexes, [["name"]]);
    let ports = &switch.columns["ports"].kind;
    assert_eq!((ports.min, ports.max), (0, usize::MAX));
    assert_eq!(
        (ports.key.atomic, ports.key.ref_type),
        (AtomicType::Uuid, RefType::Strong)
    );
    assert_eq!(ports.key.ref_table.as_deref(), Some("Logical_Switch_Port"));
    assert_eq!(
        switch.columns["load_balancer"].kind.key.ref_type,
        RefType::Weak
    );
    assert_eq!(port.columns["name"].kind.default_datum(), "".into());
    assert!(port.columns["options"].kind.default_datum().is_map());

    let message = client.get_schema("Other").await.unwrap_err().to_string();
    assert!(message.contains("unknown database"), "{message}");
}

#[tokio::test]
async fn every_operation_works() {
    let server = OvsdbServer::standalone().await;
    let client = server.client().await;
    assert!(client.lock("writer").await.unwrap());
    let (chosen, name) = (Uuid::from_u128(7), "\"quoted\" \\u0000 \n 🦀");
    let item = [Condition::equal("name", name)];

    let mut t = Transaction::new(DATABASE);
    t.assert("writer");
    t.comment("every operation");
    let part = t.insert_named("Part", "part", [("name", Datum::from("wheel"))]);
    let parts = Datum::from(Atom::NamedUuid("part".into()));
    t.insert(
        "Item",
        [
            ("name", name.into()),
            ("parts", parts),
            ("tags", Datum::set(["a", "a", "b"])),
        ],
    );
    let with_uuid = t.insert_with_uuid("Item", chosen, [("count", &Datum::from(-1))]);
    t.update(
        "Item",
        &item,
        [("count", Datum::from(5)), ("labels", Datum::empty_map())],
    );
    let arithmetic = [
        (Mutator::Add, 4),
        (Mutator::Multiply, 10),
        (Mutator::Subtract, 2),
        (Mutator::Divide, 4),
        (Mutator::Remainder, 15),
    ];
    t.mutate(
        "Item",
        &item,
        &arithmetic.map(|(mutator, by)| Mutation::new("count", mutator, by)),
    );
    let edits = [
        Mutation::delete("tags", "a"),
        Mutation::insert("labels", Datum::map([("k", "v")])),
    ];
    t.mutate("Item", &item, &edits);
    t.wait(
        "Item",
        &item,
        &["count", "tags"],
        Until::Equal,
        &[&[7.into(), "b".into()]],
        Some(Duration::ZERO),
    );
    t.require_present("Item", &[Condition::uuid(chosen)]);
    let deleted = t.delete("Item", &[Condition::new("count", Function::Less, 0)]);
    let conditions = [
        Condition::new("count", Function::LessOrEqual, 7),
        Condition::new("count", Function::GreaterOrEqual, 7),
        Condition::new("count", Function::Greater, 6),
        Condition::new("count", Function::NotEqual, 6),
        Condition::new("tags", Function::Excludes, "a"),
        Condition::includes("labels", Datum::map([("k", "v")])),
    ];
    let selected = t.select("Item", &conditions, &["name", "parts"]);
    let commit = t.commit(true);

    let outcomes = client.transact(t).await.unwrap();
    let Outcome::Inserted(part) = outcomes[part] else {
        panic!("{outcomes:?}");
    };
    let row = [("name".into(), name.into()), ("parts".into(), part.into())];
    assert_eq!(outcomes[selected], Outcome::Rows(vec![row.into()]));
    assert_eq!(outcomes[with_uuid], Outcome::Inserted(chosen));
    assert_eq!(outcomes[deleted], Outcome::Count(1));
    assert_eq!(outcomes[commit], Outcome::Done);
}

#[tokio::test]
async fn a_failure_names_its_operation_and_changes_nothing() {
    let server = OvsdbServer::standalone().await;
    let client = server.client().await;
    let check = async |build: fn(&mut Transaction) -> usize, operation, error: &str| {
        let mut transaction = new_items(["first"]);
        build(&mut transaction);
        transaction.comment("last");
        assert_eq!(
            failure(&client, transaction).await,
            (operation, error.into())
        );
    };
    check(|t| t.abort(), Some(1), "aborted").await;
    check(|t| t.assert("unheld"), Some(1), "not owner").await;
    check(|t| t.require_absent("Item", &[]), Some(1), "timed out").await;
    check(|t| t.require_present("Part", &[]), Some(1), "timed out").await;
    check(
        |t| t.insert("Item", [("count", Datum::from("x"))]),
        Some(1),
        "syntax error",
    )
    .await;
    check(
        |t| t.insert("Item", [("ratio", Datum::from(f64::NAN))]),
        Some(1),
        "syntax error",
    )
    .await;
    check(
        |t| t.insert("Item", [("name", Datum::from("\\\0"))]),
        Some(1),
        "syntax error",
    )
    .await;
    let dangling =
        |t: &mut Transaction| t.insert("Item", [("parts", Datum::from(Uuid::from_u128(1)))]);
    check(dangling, None, "referential integrity violation").await;
    assert_eq!(
        failure(&client, Transaction::new("Other")).await,
        (None, "unknown database".into())
    );

    let message = client
        .transact(transaction(dangling))
        .await
        .unwrap_err()
        .to_string();
    assert!(message.contains("references nonexistent row"), "{message}");
    client
        .transact(transaction(|t| t.require_absent("Item", &[])))
        .await
        .unwrap();
}

#[tokio::test]
async fn requests_overtake_one_that_waits() {
    let server = OvsdbServer::standalone().await;
    let client = server.client().await;
    let last = [Condition::equal("name", "199")];
    let wait = transaction(|t| t.wait("Item", &last, &["name"], Until::NotEqual, &[], None));
    let others = async {
        let mut tasks = JoinSet::new();
        for number in 0..200 {
            let (client, name) = (client.clone(), number.to_string());
            let mut transaction = new_items([&name]);
            transaction.select("Item", &[Condition::equal("name", &name)], &["name"]);
            tasks.spawn(async move { (name, client.transact(transaction).await) });
        }
        tasks.join_all().await
    };
    let (waited, others) = patiently(async { tokio::join!(client.transact(wait), others) }).await;
    assert_eq!(waited.unwrap(), [Outcome::Done]);
    for (name, outcomes) in others {
        let row = [("name".into(), name.into())];
        assert_eq!(outcomes.unwrap()[1], Outcome::Rows(vec![row.into()]));
    }
}

#[tokio::test]
async fn locks_are_queued_stolen_and_released() {
    let server = OvsdbServer::standalone().await;
    let other = server.client().await;
    let (client, mut notifications) = Client::connect(&server.endpoint(), &Options::default())
        .await
        .unwrap();
    let mut next = async || patiently(notifications.next()).await;

    assert!(other.lock("a").await.unwrap());
    assert!(!client.lock("a").await.unwrap());
    other.unlock("a").await.unwrap();
    assert!(matches!(next().await, Ok(Notification::Locked(name)) if name == "a"));
    other.steal("a").await.unwrap();
    assert!(matches!(next().await, Ok(Notification::Stolen(name)) if name == "a"));
    drop(other);
    assert!(matches!(next().await, Ok(Notification::Locked(_))));

    client.close();
    assert!(matches!(next().await, Err(Error::Abandoned)));
    assert!(matches!(client.echo().await, Err(Error::Abandoned)));
    assert!(matches!(
        client.transact(new_items(["x"])).await,
        Err(TransactionError::NotSent)
    ));
}
