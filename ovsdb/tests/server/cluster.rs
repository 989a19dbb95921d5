//! RAFT clusters. A busy machine may cause elections of its own, which these tests allow for.

use std::time::Duration;

use ovnkube_ovsdb::{Endpoint, Error, Options, Refusal, Transaction, TransactionError};

use crate::faults::short_timeouts;
use crate::owner::{AppliedEvent, SessionOwner};
use crate::server::{DATABASE, OvsdbServer, eventually, guarded_insert, new_items};

fn leads(server: &OvsdbServer) -> bool {
    server
        .control(&["cluster/status", DATABASE])
        .contains("Role: leader")
}

/// Retries the insert until the replica shows the row, as a reconciler would.
async fn ensure_item(owner: &mut SessionOwner, name: &str) {
    while owner.count(name) == 0 {
        match owner.transact(guarded_insert(name)).await {
            Ok(_) => assert_eq!(owner.count(name), 1),
            Err(TransactionError::Failed { error, .. }) => assert_eq!(error, "timed out"),
            Err(_) => drop(owner.connected().await),
        }
    }
}

fn index_of(endpoint: &Endpoint, servers: &[OvsdbServer]) -> usize {
    servers
        .iter()
        .position(|server| server.endpoint() == *endpoint)
        .unwrap()
}

/// Waits until the session is connected to the leader, and returns its index.
async fn connect_to_leader(owner: &mut SessionOwner, servers: &[OvsdbServer]) -> usize {
    loop {
        let place = index_of(&owner.connected().await.0, servers);
        if leads(&servers[place]) {
            return place;
        }
    }
}

#[tokio::test]
async fn work_completes_through_changes_of_leader() {
    let mut servers = OvsdbServer::cluster_of_three().await;
    let mut owner = SessionOwner::new(servers.iter().map(OvsdbServer::endpoint), short_timeouts());
    let mut leader = connect_to_leader(&mut owner, &servers).await;
    ensure_item(&mut owner, "first").await;

    for round in 0..6 {
        let names: Vec<_> = (0..10).map(|n| format!("{round}-{n}")).collect();
        for name in &names {
            owner.session.submit(guarded_insert(name));
        }
        let deposed = &mut servers[leader];
        if round == 3 {
            deposed.kill();
            deposed.restart();
        } else {
            deposed.control(&["cluster/failure-test", "transfer-leadership"]);
        }
        owner.disconnected().await;
        connect_to_leader(&mut owner, &servers).await;
        for name in &names {
            ensure_item(&mut owner, name).await;
        }
        // Reconnect to find the leader again, in case it has moved.
        owner.session.reconnect();
        leader = connect_to_leader(&mut owner, &servers).await;
    }
    assert_eq!(owner.items().len(), 61);
    owner.assert_matches_server(&servers[leader]).await;
}

#[tokio::test]
async fn a_frozen_leader_is_left_for_the_others() {
    let servers = OvsdbServer::cluster_of_three().await;
    let mut owner = SessionOwner::new(servers.iter().map(OvsdbServer::endpoint), short_timeouts());
    let frozen = &servers[connect_to_leader(&mut owner, &servers).await];
    ensure_item(&mut owner, "before").await;
    frozen.freeze();
    owner.disconnected().await;
    let next_tried = owner.until(|seen| match seen {
        AppliedEvent::Connected { endpoint, .. } | AppliedEvent::Disconnected(endpoint, _) => {
            Some(endpoint)
        }
        _ => None,
    });
    assert_ne!(next_tried.await, frozen.endpoint());
    ensure_item(&mut owner, "after").await;

    // A newcomer that starts at the frozen member gets past it, too.
    let endpoints = [frozen]
        .into_iter()
        .chain(&servers)
        .map(OvsdbServer::endpoint);
    let mut newcomer = SessionOwner::new(endpoints, short_timeouts());
    assert!(matches!(newcomer.disconnected().await, Error::TimedOut(_)));
    assert_eq!(newcomer.connected().await.2, 2);
}

#[tokio::test]
async fn a_follower_serves_only_on_request_and_only_while_in_touch() {
    let mut servers = Vec::from(OvsdbServer::cluster_of_three().await);
    let follower = eventually(async || servers.iter().position(|server| !leads(server))).await;
    let follower = servers.remove(follower);
    let mut strict = SessionOwner::new([follower.endpoint()], Options::default());
    let not_leader = |seen| {
        matches!(
            seen,
            AppliedEvent::Disconnected(_, Error::Refused(Refusal::NotLeader))
        )
    };
    strict.until(|seen| not_leader(seen).then_some(())).await;

    let mut options = Options::default();
    options.leader_only = false;
    let mut owner = SessionOwner::new(
        [follower.endpoint()]
            .into_iter()
            .chain(servers.iter().map(OvsdbServer::endpoint)),
        options,
    );
    owner.connected().await;
    ensure_item(&mut owner, "through a follower").await;

    // Another member knows the transaction ids of this one. The round trip first brings in the
    // latest log index, so that a member that lags is passed over.
    owner.transact(Transaction::new(DATABASE)).await.unwrap();
    owner.session.reconnect();
    assert!(owner.connected().await.1, "did not resume");

    drop(servers);
    let cut_off = |seen| {
        matches!(
            seen,
            AppliedEvent::Disconnected(_, Error::Refused(Refusal::CutOff))
        )
    };
    owner.until(|seen| cut_off(seen).then_some(())).await;
}

#[tokio::test]
async fn stale_and_foreign_members_are_refused() {
    let mut current = OvsdbServer::clustered().await;
    let (stale, foreign) = (current.copy().await, OvsdbServer::clustered().await);
    let standalone = OvsdbServer::standalone().await;
    for _ in 0..10 {
        current.add_item("newer").await;
    }
    let mut options = Options::default();
    options.accept_rebuilt_after = Some(Duration::ZERO);
    let endpoints = [&current, &stale, &foreign, &standalone].map(OvsdbServer::endpoint);
    let mut owner = SessionOwner::new(endpoints, options);
    owner.connected().await;

    current.kill();
    for _ in 0..3 {
        assert!(matches!(
            owner.disconnected().await,
            Error::Closed | Error::Io { .. }
        ));
        assert!(matches!(
            owner.disconnected().await,
            Error::Refused(Refusal::Stale { .. })
        ));
        for _ in [&foreign, &standalone] {
            assert!(matches!(
                owner.disconnected().await,
                Error::Refused(Refusal::Foreign { .. })
            ));
        }
    }
    current.restart();
    assert_eq!(owner.connected().await, (current.endpoint(), true, 0));
}

#[tokio::test]
async fn a_restored_or_rebuilt_cluster_is_accepted_in_the_end() {
    let mut server = OvsdbServer::clustered().await;
    server.add_item("old").await;
    let (backup, empty) = (server.copy().await, OvsdbServer::clustered().await);
    let mut options = Options::default();
    options.accept_rebuilt_after = Some(Duration::from_millis(300));
    let mut owner = SessionOwner::new([server.endpoint()], options);
    owner.connected().await;

    for (source, rows) in [(backup, 1), (empty, 0)] {
        for _ in 0..10 {
            owner.transact(new_items(["lost"])).await.unwrap();
        }
        server.kill();
        std::fs::copy(source.sandbox.path("db"), server.sandbox.path("db")).unwrap();
        server.restart();
        while !matches!(
            owner.disconnected().await,
            Error::Refused(Refusal::Stale { .. } | Refusal::Foreign { .. })
        ) {}
        assert_eq!(owner.connected().await, (server.endpoint(), false, rows));
        owner.assert_matches_server(&server).await;
    }
}
