//! RAFT clusters. A busy machine may cause elections of its own, which these tests allow for.

use std::time::Duration;

use ovnkube_ovsdb::{Endpoint, Error, Options, Refusal, Transaction, TransactionError};

use crate::faults::impatient;
use crate::owner::{Owner, Seen};
use crate::server::{DATABASE, Server, eventually, guarded_insert, new_items};

fn leads(server: &Server) -> bool {
    server
        .control(&["cluster/status", DATABASE])
        .contains("Role: leader")
}

/// Does what a reconciler would: tries until the replica shows the row.
async fn ensure(owner: &mut Owner, name: &str) {
    while owner.count(name) == 0 {
        match owner.transact(guarded_insert(name)).await {
            Ok(_) => assert_eq!(owner.count(name), 1),
            Err(TransactionError::Failed { error, .. }) => assert_eq!(error, "timed out"),
            Err(_) => drop(owner.connected().await),
        }
    }
}

fn place_of(endpoint: &Endpoint, servers: &[Server]) -> usize {
    servers
        .iter()
        .position(|server| server.endpoint() == *endpoint)
        .unwrap()
}

/// Waits until the session is connected to the member that leads, and returns its place.
async fn settle(owner: &mut Owner, servers: &[Server]) -> usize {
    loop {
        let place = place_of(&owner.connected().await.0, servers);
        if leads(&servers[place]) {
            return place;
        }
    }
}

#[tokio::test]
async fn work_completes_through_changes_of_leader() {
    let mut servers = Server::cluster_of_three().await;
    let mut owner = Owner::new(servers.iter().map(Server::endpoint), impatient());
    let mut leader = settle(&mut owner, &servers).await;
    ensure(&mut owner, "first").await;

    for round in 0..6 {
        let names: Vec<_> = (0..10).map(|n| format!("{round}-{n}")).collect();
        for name in &names {
            owner.session.submit(guarded_insert(name));
        }
        let deposed = &mut servers[leader];
        if round == 3 {
            deposed.kill();
            deposed.revive();
        } else {
            deposed.control(&["cluster/failure-test", "transfer-leadership"]);
        }
        owner.disconnected().await;
        settle(&mut owner, &servers).await;
        for name in &names {
            ensure(&mut owner, name).await;
        }
        // Makes the place of the leader known again, had it moved meanwhile.
        owner.session.reconnect();
        leader = settle(&mut owner, &servers).await;
    }
    assert_eq!(owner.items().len(), 61);
    owner.assert_mirrors(&servers[leader]).await;
}

#[tokio::test]
async fn a_frozen_leader_is_left_for_the_others() {
    let servers = Server::cluster_of_three().await;
    let mut owner = Owner::new(servers.iter().map(Server::endpoint), impatient());
    let frozen = &servers[settle(&mut owner, &servers).await];
    ensure(&mut owner, "before").await;
    frozen.freeze();
    owner.disconnected().await;
    let next_tried = owner.until(|seen| match seen {
        Seen::Connected { endpoint, .. } | Seen::Disconnected(endpoint, _) => Some(endpoint),
        _ => None,
    });
    assert_ne!(next_tried.await, frozen.endpoint());
    ensure(&mut owner, "after").await;

    // A newcomer that starts at the frozen member gets past it, too.
    let endpoints = [frozen].into_iter().chain(&servers).map(Server::endpoint);
    let mut newcomer = Owner::new(endpoints, impatient());
    assert!(matches!(newcomer.disconnected().await, Error::TimedOut(_)));
    assert_eq!(newcomer.connected().await.2, 2);
}

#[tokio::test]
async fn a_follower_serves_only_on_request_and_only_while_in_touch() {
    let mut servers = Vec::from(Server::cluster_of_three().await);
    let follower = eventually(async || servers.iter().position(|server| !leads(server))).await;
    let follower = servers.remove(follower);
    let mut strict = Owner::new([follower.endpoint()], Options::default());
    let not_leader = |seen| {
        matches!(
            seen,
            Seen::Disconnected(_, Error::Refused(Refusal::NotLeader))
        )
    };
    strict.until(|seen| not_leader(seen).then_some(())).await;

    let mut options = Options::default();
    options.leader_only = false;
    let mut owner = Owner::new(
        [follower.endpoint()]
            .into_iter()
            .chain(servers.iter().map(Server::endpoint)),
        options,
    );
    owner.connected().await;
    ensure(&mut owner, "through a follower").await;

    // Another member knows the transaction ids of this one. The round trip first brings in the
    // latest log index, so that a member that lags is passed over.
    owner.transact(Transaction::new(DATABASE)).await.unwrap();
    owner.session.reconnect();
    assert!(owner.connected().await.1, "did not resume");

    drop(servers);
    let cut_off = |seen| matches!(seen, Seen::Disconnected(_, Error::Refused(Refusal::CutOff)));
    owner.until(|seen| cut_off(seen).then_some(())).await;
}

#[tokio::test]
async fn stale_and_foreign_members_are_refused() {
    let mut current = Server::clustered().await;
    let (stale, foreign) = (current.copy().await, Server::clustered().await);
    let standalone = Server::standalone().await;
    for _ in 0..10 {
        current.add_item("newer").await;
    }
    let mut options = Options::default();
    options.accept_rebuilt_after = Some(Duration::ZERO);
    let endpoints = [&current, &stale, &foreign, &standalone].map(Server::endpoint);
    let mut owner = Owner::new(endpoints, options);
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
    current.revive();
    assert_eq!(owner.connected().await, (current.endpoint(), true, 0));
}

#[tokio::test]
async fn a_restored_or_rebuilt_cluster_is_accepted_in_the_end() {
    let mut server = Server::clustered().await;
    server.add_item("old").await;
    let (backup, empty) = (server.copy().await, Server::clustered().await);
    let mut options = Options::default();
    options.accept_rebuilt_after = Some(Duration::from_millis(300));
    let mut owner = Owner::new([server.endpoint()], options);
    owner.connected().await;

    for (source, rows) in [(backup, 1), (empty, 0)] {
        for _ in 0..10 {
            owner.transact(new_items(["lost"])).await.unwrap();
        }
        server.kill();
        std::fs::copy(source.sandbox.path("db"), server.sandbox.path("db")).unwrap();
        server.revive();
        while !matches!(
            owner.disconnected().await,
            Error::Refused(Refusal::Stale { .. } | Refusal::Foreign { .. })
        ) {}
        assert_eq!(owner.connected().await, (server.endpoint(), false, rows));
        owner.assert_mirrors(&server).await;
    }
}
