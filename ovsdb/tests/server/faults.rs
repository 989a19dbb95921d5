//! Links that are slow, silent, cut or corrupt.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ovnkube_ovsdb::{
    Atom, Client, Condition, Datum, Endpoint, Error, Event, Options, TransactionError,
};

use crate::owner::{AppliedEvent, SessionOwner};
use crate::relay::{Fault, Relay};
use crate::server::{
    OvsdbServer, SCHEMA, eventually, guarded_insert, new_items, patiently, transaction,
};

/// Short enough to wait for, and long enough for a busy machine to answer.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);

pub fn short_timeouts() -> Options {
    let mut options = Options::default();
    options.probe_interval = Some(SHORT_TIMEOUT);
    options.connect_timeout = SHORT_TIMEOUT;
    options
}

/// Adds about 256 KiB.
async fn fill(server: &OvsdbServer) {
    server
        .commit(new_items((0..256).map(|n| format!("{n:1000}"))))
        .await;
}

async fn connect_through_relay(server: &OvsdbServer, options: Options) -> (Relay, SessionOwner) {
    let relay = Relay::to(server);
    let mut owner = SessionOwner::new([relay.endpoint()], options);
    owner.connected().await;
    (relay, owner)
}

#[tokio::test]
async fn a_transaction_whose_reply_is_lost_is_applied_once() {
    let server = OvsdbServer::clustered().await;
    let (relay, mut owner) = connect_through_relay(&server, Options::default()).await;
    relay.set(Fault::Discard);
    let unguarded = owner.session.submit(new_items(["plain"]));
    let guarded = owner.session.submit(guarded_insert("guarded"));
    let committed =
        transaction(|t| t.require_present("Item", &[Condition::equal("name", "guarded")]));
    eventually(async || server.client().await.transact(committed.clone()).await.ok()).await;
    relay.set(Fault::Cut);
    server.add_item("trips the relay").await;

    for submitted in [unguarded, guarded] {
        let seen = patiently(owner.next()).await;
        let unknown = matches!(seen, AppliedEvent::Reply(id, Err(TransactionError::OutcomeUnknown(_))) if id == submitted);
        assert!(unknown, "{seen:?}");
    }
    relay.set(Fault::None);
    assert_eq!(owner.connected().await, (relay.endpoint(), true, 3));
    let again = owner.transact(guarded_insert("guarded")).await;
    assert!(matches!(
        again,
        Err(TransactionError::Failed {
            operation: Some(0),
            ..
        })
    ));
    assert_eq!((owner.count("plain"), owner.count("guarded")), (1, 1));
    owner.assert_matches_server(&server).await;
}

#[tokio::test]
async fn a_silent_link_is_given_up_and_an_idle_one_is_not() {
    let server = OvsdbServer::standalone().await;
    let (idle, _) = Client::connect(&server.endpoint(), &short_timeouts())
        .await
        .unwrap();
    let (relay, mut owner) = connect_through_relay(&server, short_timeouts()).await;
    relay.set(Fault::Discard);
    assert!(matches!(owner.disconnected().await, Error::Silent(_)));
    assert!(matches!(owner.disconnected().await, Error::TimedOut(_)));
    relay.set(Fault::None);
    owner.connected().await;
    eventually(async || (relay.open_connections() == 1).then_some(())).await;
    idle.echo().await.unwrap();
}

#[tokio::test]
async fn a_slow_snapshot_outlasts_the_connect_timeout_and_the_probes() {
    let server = OvsdbServer::standalone().await;
    fill(&server).await;
    let relay = Relay::to(&server);
    // The 64 pieces take more than three times `SHORT_TIMEOUT`, during which no echo can be
    // answered.
    relay.set(Fault::Trickle(SHORT_TIMEOUT / 20));
    let mut owner = SessionOwner::new([relay.endpoint()], short_timeouts());
    let seen = patiently(owner.next()).await;
    assert!(
        matches!(seen, AppliedEvent::Connected { changes: 256, .. }),
        "{seen:?}"
    );
}

#[tokio::test]
async fn echoes_are_answered_while_the_owner_blocks_its_runtime() {
    let server = OvsdbServer::with(SCHEMA, &["--remote=db:Test,Root,remotes"]).await;
    let socket = server.sandbox.path("probing");
    let remote = [
        ("target", Datum::from(format!("punix:{socket}"))),
        (
            "inactivity_probe",
            Datum::from(SHORT_TIMEOUT.as_millis() as i64),
        ),
    ];
    let listen = transaction(|t| {
        t.insert_named("Remote", "remote", remote);
        t.insert(
            "Root",
            [("remotes", Datum::from(Atom::NamedUuid("remote".into())))],
        )
    });
    server.commit(listen).await;
    let mut owner = SessionOwner::new([Endpoint::Unix(socket.clone().into())], Options::default());
    owner.connected().await;
    fill(&server).await;

    // Blocks the only thread until the server has dropped a newer connection that answers no echo.
    let mut unresponsive = UnixStream::connect(socket).unwrap();
    unresponsive
        .set_read_timeout(Some(60 * SHORT_TIMEOUT))
        .unwrap();
    let mut heard = String::new();
    unresponsive.read_to_string(&mut heard).unwrap();
    assert!(heard.contains("echo"), "{heard}");

    owner.transact(new_items(["alive"])).await.unwrap();
    owner.assert_matches_server(&server).await;
}

#[tokio::test]
async fn a_snapshot_or_update_that_is_cut_halfway_leaves_no_trace() {
    let server = OvsdbServer::clustered().await;
    fill(&server).await;
    let relay = Relay::to(&server);
    let halfway = Fault::CutAfter(128 * 1024);
    relay.set(halfway);
    let mut owner = SessionOwner::new([relay.endpoint()], Options::default());
    owner.disconnected().await;
    relay.set(Fault::None);
    assert_eq!(owner.connected().await, (relay.endpoint(), false, 256));

    owner.session.reconnect();
    relay.set(halfway);
    assert_eq!(owner.connected().await, (relay.endpoint(), true, 0));
    fill(&server).await;
    owner.disconnected().await;
    assert_eq!(owner.items().len(), 256);
    relay.set(Fault::None);
    assert_eq!(owner.connected().await, (relay.endpoint(), true, 256));
    owner.assert_matches_server(&server).await;
    eventually(async || (relay.open_connections() == 1).then_some(())).await;
}

#[tokio::test]
async fn a_transaction_id_that_the_server_forgot_replaces_the_replica() {
    let mut server = OvsdbServer::clustered().await;
    let mut owner = SessionOwner::new([server.endpoint()], Options::default());
    owner.connected().await;
    owner.transact(new_items(["gone", "kept"])).await.unwrap();
    owner.session.reconnect();
    server
        .commit(transaction(|t| {
            t.delete("Item", &[Condition::equal("name", "gone")])
        }))
        .await;
    server.control(&["ovsdb-server/compact"]);
    server.kill();
    server.restart();
    assert_eq!(owner.connected().await, (server.endpoint(), false, 1));
    assert_eq!(owner.count("gone"), 0);
    owner.assert_matches_server(&server).await;
}

#[tokio::test]
async fn an_update_that_does_not_apply_brings_a_replacement() {
    let server = OvsdbServer::clustered().await;
    let (relay, mut owner) = connect_through_relay(&server, Options::default()).await;
    let corruptions = [
        (r#""insert""#, r#""modify""#),
        (r#""victim""#, "7"),
        (r#""name""#, r#""x""#),
    ];
    for (old, new) in corruptions {
        relay.set(Fault::Rewrite(old, new));
        server.add_item("victim").await;
        let Event::Update(update) = patiently(owner.session.next()).await else {
            panic!("expected an update");
        };
        assert!(owner.replica.apply(update, |_| {}).is_err());
        relay.set(Fault::None);
        assert!(matches!(owner.disconnected().await, Error::Decode { .. }));
        assert!(!owner.connected().await.1, "resumed from a broken replica");
        owner.assert_matches_server(&server).await;
    }
}

#[tokio::test]
async fn limits_end_the_connection_and_name_themselves() {
    let server = OvsdbServer::clustered().await;
    let mut options = Options::default();
    options.max_backlog_bytes = 400 * 1024;
    let mut owner = SessionOwner::new([server.endpoint()], options);
    owner.connected().await;
    for _ in 0..2 {
        fill(&server).await;
        owner.transact(new_items(["keeps up"])).await.unwrap();
    }
    let client = owner.session.client().unwrap();
    for _ in 0..2 {
        fill(&server).await;
    }
    eventually(async || client.echo().await.err()).await;
    let message = owner.disconnected().await.to_string();
    assert!(
        message.contains("409600 bytes of notifications"),
        "{message}"
    );
    assert!(owner.connected().await.1, "did not resume");
    owner.assert_matches_server(&server).await;

    let (mut small, mut shallow) = (Options::default(), Options::default());
    small.max_message_bytes = 100_000;
    shallow.max_nesting = 3;
    for (options, limit) in [
        (small, "100000 bytes in one message"),
        (shallow, "3 levels"),
    ] {
        let message = SessionOwner::new([server.endpoint()], options)
            .disconnected()
            .await
            .to_string();
        assert!(message.contains(limit), "{message}");
    }
}
