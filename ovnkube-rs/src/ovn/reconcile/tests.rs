//! The reconciler, against a real ovsdb-server. The driver checks every commit for its order, and
//! for harm to other people's rows.

mod contents;
mod damage;
mod driver;
mod plans;
mod property;

use ovnkube_ovsdb::Uuid;

use super::MAX_BATCH_ROWS;
use crate::fixtures::TestDatabase;
use crate::networks::Subject;
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::{Map, Row};
use crate::ovn::tables::AddressSet;
use driver::{BatchOutcome, Driver, NorthboundServer};
use plans::{Cluster, DENY_GROUP, Pod, isolation_owner, pod_owner};

async fn in_sync<'a>(server: &'a NorthboundServer, cluster: &Cluster) -> Driver<'a> {
    let mut driver = Driver::start(server, cluster).await;
    driver.run().await;
    driver.assert_in_sync().await;
    driver
}

async fn uuids(server: &NorthboundServer) -> Vec<Uuid> {
    Vec::from_iter(server.contents().await.0.iter().map(|row| row.uuid))
}

fn refused(driver: &mut Driver) -> Vec<Subject> {
    let refusals = driver.reconciler.take_refusals().into_iter();
    let mut owners = Vec::from_iter(refusals.map(|refusal| refusal.owner.unwrap()));
    owners.sort();
    owners.dedup();
    owners
}

#[tokio::test]
async fn a_small_cluster_takes_one_transaction_and_a_restart_none() {
    let server = NorthboundServer::start().await;
    for batches in [1, 0] {
        let mut driver = Driver::start(&server, &Cluster::small()).await;
        assert_eq!(driver.run().await, batches);
        driver.assert_in_sync().await;
        assert_eq!(driver.reconciler.take_activity().repairs, 0);
    }
}

#[tokio::test]
async fn rows_are_changed_moved_and_repaired_in_place() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    cluster.nodes[1] = Some(1);
    let mut driver = in_sync(&server, &cluster).await;
    let before = uuids(&server).await;

    cluster.pods[0].as_mut().unwrap().node = 1;
    driver.change_to(&cluster);
    driver.run().await;
    assert_eq!(driver.reconciler.take_activity().repairs, 0);

    (server.database).nbctl("set Logical_Switch_Port our-pod1 name=renamed addresses=wrong");
    driver.run().await;
    assert_eq!(driver.reconciler.take_activity().repairs, 1);
    driver.assert_in_sync().await;
    assert_eq!(uuids(&server).await, before);
}

#[tokio::test]
async fn a_pod_deleted_right_after_its_commit_does_not_count_as_a_repair() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    let mut driver = in_sync(&server, &cluster).await;
    cluster.pods[2] = Some(Pod::default());
    driver.change_to(&cluster);
    assert!(driver.step(BatchOutcome::Answered).await);
    driver.change_to(&Cluster::small());
    driver.run().await;
    driver.assert_in_sync().await;
    assert_eq!(driver.reconciler.take_activity().repairs, 0);
}

#[tokio::test]
async fn a_row_with_two_owners_goes_to_the_first_in_sort_order_and_survives_eithers_removal() {
    let server = NorthboundServer::start().await;
    let owner = |name: &str| Subject::Node(name.into());
    let plan = |name: &str| Plan {
        rows: vec![Row::from(AddressSet {
            name: "our-set".into(),
            external_ids: Map::of("owner", name),
        })],
        ..Plan::default()
    };
    let written_by = async || {
        let mut select = TestDatabase::transaction();
        select.select(AddressSet::TABLE.name, &[], &["external_ids"]);
        let rows = server.database.select(select).await.remove(0);
        let name = rows[0]["external_ids"].get("owner").unwrap();
        name.as_str().unwrap().to_owned()
    };
    for (arrivals, leaver, survivor) in [(["a", "b"], "a", "b"), (["b", "a"], "b", "a")] {
        server.wipe().await;
        let mut driver = Driver::start(&server, &Cluster::default()).await;
        for name in arrivals {
            driver.set_plan(owner(name), plan(name));
            driver.run().await;
        }
        assert_eq!(written_by().await, "a");
        assert_eq!(refused(&mut driver), [owner("b")]);
        let before = uuids(&server).await;

        driver.set_plan(owner(leaver), Plan::default());
        driver.run().await;
        assert_eq!(written_by().await, survivor);
        assert_eq!(uuids(&server).await, before);
    }
}

#[tokio::test]
async fn of_two_switches_with_one_name_the_one_with_the_ports_stays() {
    let server = NorthboundServer::start().await;
    in_sync(&server, &Cluster::small()).await;
    let before = uuids(&server).await;
    (server.database).nbctl(&"create Logical_Switch name=our-node0\n".repeat(8));
    in_sync(&server, &Cluster::small()).await;
    assert_eq!(uuids(&server).await, before);
}

#[tokio::test]
async fn a_member_stays_until_its_last_owner_drops_it() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    cluster.pods[1] = cluster.pods[0];
    let mut driver = in_sync(&server, &cluster).await;
    for (index, left) in [(0, 1), (1, 0)] {
        cluster.pods[index] = None;
        driver.change_to(&cluster);
        driver.run().await;
        let contents = server.contents().await;
        assert_eq!(
            contents.named(plans::PEERS).unwrap().columns["addresses"].len(),
            left
        );
    }
}

#[tokio::test]
async fn a_stray_that_is_wanted_again_before_its_deletion_loses_its_old_members() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    server.database.nbctl(
        r#"create Address_Set name=our-peers addresses=192.0.2.1
           --id=@a create ACL direction=to-lport action=allow external_ids:"k8s.ovn.org/id"=our-old
           create Port_Group name=our-allow acls=@a"#,
    );
    cluster.policy = None;
    let mut driver = Driver::start(&server, &cluster).await;
    assert!(driver.step(BatchOutcome::RequestLost).await);
    driver.change_to(&Cluster::small());
    assert_eq!(driver.run().await, 1);
    driver.assert_in_sync().await;
}

#[tokio::test]
async fn a_stray_is_removed_even_while_nothing_is_wanted() {
    let server = NorthboundServer::start().await;
    let mut driver = in_sync(&server, &Cluster::default()).await;
    server.database.nbctl("ls-add our-stray");
    driver.run().await;
    driver.assert_in_sync().await;
}

#[tokio::test]
async fn a_refused_owner_is_named_and_waits_alone_for_its_retry() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    cluster.pods[0].as_mut().unwrap().invalid = true;
    let mut driver = Driver::start(&server, &cluster).await;
    driver.run().await;
    driver.assert_committed_except(&[pod_owner(0)]).await;
    assert_eq!(refused(&mut driver), [pod_owner(0)]);

    driver.now = driver.reconciler.next_retry().unwrap();
    assert_eq!(driver.run().await, 1);
    assert_eq!(refused(&mut driver), [pod_owner(0)]);

    driver.change_to(&Cluster::small());
    assert_eq!(
        driver.run().await,
        1,
        "a new plan does not wait for the retry"
    );
    driver.assert_in_sync().await;
}

#[tokio::test]
async fn no_port_is_made_while_its_isolation_is_refused() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    cluster.isolation = Some(40_000);
    let mut driver = Driver::start(&server, &cluster).await;
    driver.run().await;
    assert!(server.contents().await.named("our-pod0").is_none());
    assert_eq!(
        refused(&mut driver),
        [pod_owner(0), pod_owner(1), isolation_owner()]
    );

    driver.change_to(&Cluster::small());
    driver.retry().await;
    driver.assert_in_sync().await;
}

#[tokio::test]
async fn a_port_in_flight_fails_if_its_deny_group_is_deleted_first() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    let mut driver = in_sync(&server, &cluster).await;
    cluster.pods[2] = Some(Pod::default());
    driver.change_to(&cluster);
    let batch = driver.next_batch().await.unwrap();
    server.database.nbctl(&format!("pg-del {DENY_GROUP}"));
    driver.send(batch, BatchOutcome::Answered).await;
    assert!(server.contents().await.named("our-pod2").is_none());
    driver.run().await;
    driver.assert_in_sync().await;
}

#[tokio::test]
async fn a_new_pod_overtakes_a_backlog_that_is_cut_into_bounded_batches() {
    let (server, mut cluster) = (NorthboundServer::start().await, Cluster::small());
    let mut driver = in_sync(&server, &cluster).await;
    for index in 0..MAX_BATCH_ROWS + 100 {
        let set = Row::from(AddressSet {
            name: format!("our-set{index}").into(),
            ..AddressSet::default()
        });
        let owner = Subject::Host(set.key.id.clone());
        let plan = Plan {
            stage: Stage::Service,
            rows: vec![set],
            ..Plan::default()
        };
        driver.reconciler.want(owner, plan);
    }
    cluster.pods[2] = Some(Pod::default());
    driver.change_to(&cluster);
    let batch = driver.next_batch().await.unwrap().to_string();
    assert!(batch.contains("our-pod2") && batch.contains("our-set0"));
    assert!(batch.matches("our-set").count() < MAX_BATCH_ROWS);
}
