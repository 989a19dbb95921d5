//! A property test: from any contents, any sequence of plans, failures and outside changes
//! converges.

use std::time::Duration;

use proptest::option;
use proptest::prelude::*;

use super::damage::{Damage, damage};
use super::driver::{BatchOutcome, Driver, NorthboundServer};
use super::plans::{Cluster, Pod};
use crate::fixtures::{runtime, seeded};

#[derive(Debug, Clone)]
enum Step {
    Node(usize, Option<usize>),
    Pod(usize, Option<Pod>),
    Isolation(Option<i64>),
    Policy(Option<i64>),
    Outside(Damage),
    Wipe,
    Batch(BatchOutcome),
    Wait(u64),
    Reconnect,
    Restart,
}

fn subnet() -> impl Strategy<Value = Option<usize>> {
    option::weighted(0.8, 0..2usize)
}

fn pod() -> impl Strategy<Value = Option<Pod>> {
    let pod = (0..2usize, 0..3usize, prop::bool::weighted(0.15));
    let pod = pod.prop_map(|(node, address, invalid)| Pod {
        node,
        address,
        invalid,
    });
    option::weighted(0.7, pod)
}

fn isolation() -> impl Strategy<Value = Option<i64>> {
    option::weighted(0.8, prop::sample::select(vec![1, 1, 2, 2, 40_000]))
}

fn policy() -> impl Strategy<Value = Option<i64>> {
    option::weighted(0.7, 1..3i64)
}

fn clusters() -> impl Strategy<Value = Cluster> {
    let pods = [pod(), pod(), pod(), pod()];
    let parts = ([subnet(), subnet()], pods, isolation(), policy());
    parts.prop_map(|(nodes, pods, isolation, policy)| Cluster {
        nodes,
        pods,
        isolation,
        policy,
    })
}

fn steps() -> impl Strategy<Value = Step> {
    let failures = vec![
        BatchOutcome::Refused,
        BatchOutcome::RequestLost,
        BatchOutcome::ReplyLost,
    ];
    prop_oneof![
        2 => (0..2usize, subnet()).prop_map(|(index, subnet)| Step::Node(index, subnet)),
        4 => (0..4usize, pod()).prop_map(|(index, pod)| Step::Pod(index, pod)),
        2 => isolation().prop_map(Step::Isolation),
        1 => policy().prop_map(Step::Policy),
        8 => damage().prop_map(Step::Outside),
        8 => Just(Step::Batch(BatchOutcome::Answered)),
        4 => damage().prop_map(|damage| Step::Batch(BatchOutcome::Overtaken(damage))),
        3 => prop::sample::select(failures).prop_map(Step::Batch),
        1 => (0..200u64).prop_map(Step::Wait),
        1 => prop::sample::select(vec![Step::Wipe, Step::Reconnect, Step::Restart]),
    ]
}

async fn check(
    server: &NorthboundServer,
    initial: Vec<Damage>,
    mut cluster: Cluster,
    steps: Vec<Step>,
) {
    server.wipe().await;
    for damage in initial {
        server.damage(damage).await;
    }
    let mut driver = Driver::start(server, &cluster).await;
    for step in steps {
        match step {
            Step::Node(index, subnet) => cluster.nodes[index] = subnet,
            Step::Pod(index, pod) => cluster.pods[index] = pod,
            Step::Isolation(priority) => cluster.isolation = priority,
            Step::Policy(priority) => cluster.policy = priority,
            Step::Outside(damage) => server.damage(damage).await,
            Step::Wipe => server.wipe().await,
            Step::Batch(outcome) => drop(driver.step(outcome).await),
            Step::Wait(millis) => driver.now += Duration::from_millis(millis),
            Step::Reconnect => driver.reconnect().await,
            Step::Restart => driver = Driver::start(server, &cluster).await,
        }
        driver.change_to(&cluster);
    }
    driver.retry().await;
    driver.retry().await;
    driver.assert_committed_except(&cluster.blocked()).await;

    cluster.make_valid();
    driver.change_to(&cluster);
    driver.retry().await;
    driver.assert_in_sync().await;
    let batch = Driver::start(server, &cluster).await.next_batch().await;
    let has_cause = server.contents().await.has_dangling_reference();
    assert!(batch.is_none() || has_cause, "a restart writes {batch:?}");
}

#[test]
fn the_database_ends_with_exactly_the_wanted_rows() {
    let runtime = runtime();
    let server = runtime.block_on(NorthboundServer::start());
    proptest!(seeded(60), |(
        initial in prop::collection::vec(damage(), 0..10),
        cluster in clusters(),
        steps in prop::collection::vec(steps(), 0..30),
    )| runtime.block_on(check(&server, initial, cluster, steps)));
}
