//! Leader election, and that a deposed leader can no longer write.

use std::time::Instant;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Daemon, Kind, Relay, eventually};
use serde_json::{Value, json};

use crate::expect::{NODE_SUBNETS, add_pod, pod_ports, subnets_of, wait_for_event};
use crate::observer::{Observer, table};
use crate::sample_cluster::{
    IN_SYNC, api_relay_and_flag, count_in_log, one_ipv4_node, versions, wait_for_more,
};

pub const LEASE: &str = "ovn-kubernetes/ovn-kubernetes-master";
const STANDING_BY: &str = "is the leader; standing by";
const LOST: &str = "lost the lease";

/// A lease far longer than any test's timeout, so a test that passes cannot have waited for it to
/// expire.
pub const LONG_LEASE: [&str; 3] = [
    "--ha-election-lease-duration=3h",
    "--ha-election-renew-deadline=2h",
    "--ha-election-retry-period=1h",
];
const SHORT_LEASE: [&str; 3] = [
    "--ha-election-lease-duration=7",
    "--ha-election-renew-deadline=6",
    "--ha-election-retry-period=200ms",
];
const OFTEN_RENEWED: [&str; 3] = [
    "--ha-election-lease-duration=3h",
    "--ha-election-renew-deadline=20",
    "--ha-election-retry-period=200ms",
];

fn candidate(
    plane: &ControlPlane,
    name: &str,
    timing: [&str; 3],
    flags: &[&str],
) -> Result<Daemon> {
    let name = format!("--init-master={name}");
    plane.start_controller(&[&[&*name, "--loglevel=5"], &timing[..], flags].concat())
}

fn lease(plane: &ControlPlane) -> Result<Value> {
    Ok(plane.api.get(Kind::LEASE, LEASE)?["spec"].take())
}

/// Lets the lease run out while its holder believes that it has hours left, as after a suspend.
pub fn shorten_lease(plane: &ControlPlane) -> Result<()> {
    let patch = json!({"spec": {"leaseDurationSeconds": 1}});
    plane.api.patch(Kind::LEASE, LEASE, &patch).map(drop)
}

#[test]
fn a_hand_over_and_a_restart_wait_for_no_lease() -> Result<()> {
    let plane = one_ipv4_node()?;
    let mut one = candidate(&plane, "one", LONG_LEASE, &[])?;
    assert_eq!(add_pod(&plane, "default/a", "node0")?, ["10.128.0.3"]);
    plane.api.get(Kind::NAMESPACE, "ovn-kubernetes")?;

    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let mut two = candidate(&plane, "two", LONG_LEASE, &[])?;
    two.wait_for_log(STANDING_BY)?;
    two.wait_for_log("connected to the northbound database")?;
    assert_eq!(nb.commits()?.len(), 0, "a standby wrote");
    assert_eq!(lease(&plane)?["holderIdentity"], "one");

    let start = Instant::now();
    assert!(one.stop()?.success());
    assert_eq!(add_pod(&plane, "default/b", "node0")?, ["10.128.0.4"]);
    println!("from SIGTERM to a new pod's address: {:?}", start.elapsed());
    assert_eq!(lease(&plane)?["holderIdentity"], "two");
    assert_eq!(count_in_log(&two, "connected to the northbound")?, 1);

    two.restart()?;
    assert_eq!(add_pod(&plane, "default/c", "node0")?, ["10.128.0.5"]);
    Ok(())
}

#[test]
fn a_lease_that_go_ovnkube_holds_is_respected_even_under_our_name() -> Result<()> {
    let plane = one_ipv4_node()?;
    plane.api.create(&objects::namespace("ovn-kubernetes"))?;
    // The holder's clock is far behind ours, which must not make the lease look expired.
    let renewed =
        |second: u8| json!({"spec": {"renewTime": format!("2001-01-01T00:00:0{second}.000000Z")}});
    let held = json!({"spec": {"holderIdentity": "one", "leaseDurationSeconds": 10_000}});
    plane.api.create(
        &objects::named(Kind::LEASE, LEASE)
            .with(held)
            .with(renewed(0)),
    )?;

    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let before = versions(&plane)?;
    let one = candidate(&plane, "one", OFTEN_RENEWED, &[])?;
    one.wait_for_log(STANDING_BY)?;
    one.wait_for_log("connected to the northbound database")?;
    assert_eq!((nb.commits()?.len(), versions(&plane)?), (0, before));

    let released = json!({"spec": {"holderIdentity": "", "leaseDurationSeconds": 1}});
    plane.api.patch(Kind::LEASE, LEASE, &released)?;
    add_pod(&plane, "default/a", "node0")?;
    let ours = lease(&plane)?;
    assert_eq!(ours["holderIdentity"], "one");
    assert_eq!(ours["leaseDurationSeconds"], 3 * 3600);

    // A Go ovnkube that is started under our name treats the lease as its own, and renews it.
    plane.api.patch(Kind::LEASE, LEASE, &renewed(1))?;
    one.wait_for_log(LOST)?;
    wait_for_more(&one, STANDING_BY, 1)
}

#[test]
fn a_leader_cut_off_from_the_api_server_gives_way_and_can_lead_again() -> Result<()> {
    let plane = one_ipv4_node()?;
    let (relay, through_relay) = api_relay_and_flag(&plane)?;
    let one = candidate(&plane, "one", SHORT_LEASE, &[&through_relay])?;
    add_pod(&plane, "default/a", "node0")?;
    let mut two = candidate(&plane, "two", LONG_LEASE, &[])?;

    relay.cut();
    assert_eq!(add_pod(&plane, "default/b", "node0")?, ["10.128.0.4"]);
    one.wait_for_log(LOST)?;
    relay.heal();
    one.wait_for_log("two is the leader; standing by")?;
    two.stop()?;
    assert_eq!(add_pod(&plane, "default/c", "node0")?, ["10.128.0.5"]);
    Ok(())
}

#[test]
fn by_default_a_standby_waits_15_seconds_for_a_dead_leader() -> Result<()> {
    let plane = one_ipv4_node()?;
    let mut one = plane.start_controller(&["--init-master=one"])?;
    add_pod(&plane, "default/a", "node0")?;
    let two = plane.start_controller(&["--init-master=two"])?;
    two.wait_for_log(STANDING_BY)?;
    assert_eq!(lease(&plane)?["leaseDurationSeconds"], 15);
    one.kill()?;
    let start = Instant::now();
    assert_eq!(add_pod(&plane, "default/b", "node0")?, ["10.128.0.4"]);
    println!("from SIGKILL to a new pod's address: {:?}", start.elapsed());
    Ok(())
}

#[test]
fn nobody_waits_for_a_lease_that_ran_out_long_ago() -> Result<()> {
    let plane = one_ipv4_node()?;
    plane.api.create(&objects::namespace("ovn-kubernetes"))?;
    let held = json!({"spec": {
        "holderIdentity": "gone",
        "leaseDurationSeconds": 10_000,
        "renewTime": "2001-01-01T00:00:00.000000Z",
    }});
    let mut stored = (plane.api).create(&objects::named(Kind::LEASE, LEASE).with(held))?;
    let mut writes = stored["metadata"]["managedFields"].take();
    // The manager is changed too, because the API server ignores a change of the time alone.
    writes[0]["manager"] = "gone".into();
    writes[0]["time"] = "2001-01-01T00:00:00Z".into();
    let backdated = json!({"metadata": {"managedFields": writes}});
    plane.api.patch(Kind::LEASE, LEASE, &backdated)?;
    let _one = candidate(&plane, "one", LONG_LEASE, &[])?;
    add_pod(&plane, "default/a", "node0").map(drop)
}

#[test]
fn a_leader_whose_database_falls_silent_steps_down_and_waits_for_it() -> Result<()> {
    let plane = one_ipv4_node()?;
    let relay = Relay::in_front_of(&plane.ovn.nb)?;
    let through_relay = format!("--nb-address={}", relay.ovsdb_address());
    let one = candidate(&plane, "one", LONG_LEASE, &[&through_relay])?;
    add_pod(&plane, "default/a", "node0")?;
    let mut two = candidate(&plane, "two", LONG_LEASE, &[])?;
    two.wait_for_log(STANDING_BY)?;

    relay.stall();
    let start = Instant::now();
    assert_eq!(add_pod(&plane, "default/b", "node0")?, ["10.128.0.4"]);
    println!("from silence to a new pod's address: {:?}", start.elapsed());
    one.wait_for_log("gives up the lease")?;
    two.stop()?;
    let complaints = count_in_log(&one, "no connection to the northbound")?;
    relay.cut();
    wait_for_more(&one, "no connection to the northbound", complaints)?;
    assert_eq!(lease(&plane)?["holderIdentity"], "");
    relay.heal();
    assert_eq!(add_pod(&plane, "default/c", "node0")?, ["10.128.0.5"]);
    Ok(())
}

#[test]
fn losing_the_lease_in_an_outage_removes_no_port_and_relists_no_pods() -> Result<()> {
    let plane = one_ipv4_node()?;
    let (relay, through_relay) = api_relay_and_flag(&plane)?;
    let one = candidate(&plane, "one", SHORT_LEASE, &[&through_relay])?;
    one.wait_for_log(IN_SYNC)?;
    add_pod(&plane, "default/a", "node0")?;
    let lists = || {
        let of_pods = [("resource", "pods"), ("verb", "LIST")];
        plane.api.metric("apiserver_request_total", &of_pods)
    };
    let before = lists()?;

    relay.cut();
    one.wait_for_log(LOST)?;
    relay.heal();
    assert_eq!(add_pod(&plane, "default/b", "node0")?, ["10.128.0.4"]);
    assert_eq!(pod_ports(&plane)?, ["default_a", "default_b"]);
    assert_eq!(lists()? - before, 1.0, "only the question for the version");
    Ok(())
}

#[test]
fn one_stalled_renewal_does_not_cost_the_lease() -> Result<()> {
    let plane = one_ipv4_node()?;
    let (relay, through_relay) = api_relay_and_flag(&plane)?;
    let one = candidate(&plane, "one", OFTEN_RENEWED, &[&through_relay])?;
    one.wait_for_log(IN_SYNC)?;
    relay.stall();
    one.wait_for_log("slow to answer about lease")?;
    let stalled = lease(&plane)?;
    relay.heal();
    eventually("a renewal", || {
        ensure!(lease(&plane)?["renewTime"] != stalled["renewTime"]);
        Ok(())
    })?;
    add_pod(&plane, "default/a", "node0")?;
    assert_eq!(count_in_log(&one, LOST)?, 0);
    Ok(())
}

#[test]
fn the_late_transaction_of_a_paused_leader_fails() -> Result<()> {
    let plane = one_ipv4_node()?;
    let relay = Relay::in_front_of(&plane.ovn.nb)?;
    let through_relay = format!("--nb-address={}", relay.ovsdb_address());
    let mut one = candidate(&plane, "one", LONG_LEASE, &[&through_relay])?;
    add_pod(&plane, "default/a", "node0")?;
    let two = candidate(&plane, "two", LONG_LEASE, &[])?;
    two.wait_for_log(STANDING_BY)?;

    relay.stall();
    let sent = count_in_log(&one, "committing")?;
    plane.api.create(&objects::pod("default/ghost", "node0"))?;
    wait_for_more(&one, "committing", sent)?;
    one.pause()?;
    plane.api.delete(Kind::POD, "default/ghost")?;
    shorten_lease(&plane)?;
    let start = Instant::now();
    // The new leader hands out the address that the stalled transaction gives to the deleted pod.
    assert_eq!(add_pod(&plane, "default/b", "node0")?, ["10.128.0.4"]);
    println!(
        "from a lease with 1 s left to a new pod's address: {:?}",
        start.elapsed()
    );

    let mut nb = Observer::connect(&plane.ovn.nb)?;
    relay.heal();
    one.resume()?;
    one.wait_for_log(LOST)?;
    assert_eq!(nb.changed_tables()?, Vec::<Vec<String>>::new());
    assert_eq!(pod_ports(&plane)?, ["default_a", "default_b"]);
    Ok(())
}

#[test]
fn a_new_leader_catches_up_before_it_allocates_or_prunes() -> Result<()> {
    let plane = one_ipv4_node()?;
    let mut one = candidate(&plane, "one", LONG_LEASE, &[])?;
    add_pod(&plane, "default/a", "node0")?;
    let (relay, through_relay) = api_relay_and_flag(&plane)?;
    let two = candidate(&plane, "two", OFTEN_RENEWED, &[&through_relay])?;
    two.wait_for_log("watching pods")?;
    two.wait_for_log("watching nodes")?;

    // The standby's watches now receive nothing, and it cannot tell.
    relay.freeze_open();
    plane.add_node(1)?;
    add_pod(&plane, "default/unseen", "node1")?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    one.stop()?;
    plane.add_node(2)?;
    assert_eq!(add_pod(&plane, "default/b", "node1")?, ["10.128.2.4"]);
    assert_eq!(subnets_of(&plane, "node2")?, json!(["10.128.4.0/23"]));
    for commit in nb.commits()? {
        assert!(
            table(&commit, "Logical_Switch_Port").all(|(_, port)| port.old.is_none()),
            "{commit:?}"
        );
    }
    Ok(())
}

#[test]
fn a_late_subnet_patch_from_an_earlier_leader_is_refused() -> Result<()> {
    const TWO_SUBNETS: &str = "--cluster-subnets=10.128.0.0/23/24";
    let plane = one_ipv4_node()?;
    let mut one = candidate(&plane, "one", LONG_LEASE, &[TWO_SUBNETS])?;
    subnets_of(&plane, "node0")?;
    one.kill()?;
    let waiting = [plane.add_node(1)?, plane.add_node(2)?];
    one.restart()?;
    assert_eq!(subnets_of(&plane, "node1")?, json!(["10.128.1.0/24"]));

    // What the earlier leader would have sent, had it preferred the other node.
    let late = json!({"metadata": {
        "resourceVersion": waiting[1]["metadata"]["resourceVersion"],
        "annotations": {NODE_SUBNETS: r#"{"default":["10.128.1.0/24"]}"#},
    }});
    wait_for_event(&plane, Kind::NODE, "node2", "NodeSubnetsExhausted")?;
    let refusal = plane.api.patch(Kind::NODE, "node2", &late).unwrap_err();
    assert!(
        format!("{refusal:#}").contains("has been modified"),
        "{refusal:#}"
    );

    // With no subnet left to allocate, the next leader does not patch the waiting node.
    plane
        .api
        .wait_for_annotation(Kind::NODE, "node2", "k8s.ovn.org/node-id")?;
    let before = plane.api.get(Kind::NODE, "node2")?;
    one.restart()?;
    add_pod(&plane, "default/a", "node0")?;
    assert_eq!(plane.api.get(Kind::NODE, "node2")?, before);
    Ok(())
}
