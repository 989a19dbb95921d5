//! Watches list again after a restore of etcd, and resume after a mere loss of the connection.

use anyhow::{Context, Result};
use ovnkube_e2e::{ApiServer, ControlPlane, Databases, Kind, objects, scratch_dir};

use crate::election::LONG_LEASE;
use crate::expect::{add_pod, addresses_of, pod_ports};
use crate::sample_cluster::{
    self, IN_SYNC, api_relay_and_flag, converge, count_in_log, wait_for_more, wait_for_rows,
};

const RESTORED: &str = "as after a restore of etcd";

/// Makes a change that no controller watches, and returns its resource version.
fn next_version(plane: &ControlPlane) -> Result<u64> {
    let map = objects::named(Kind::CONFIG_MAP, "default/counter");
    let created = plane.api.create(&map)?;
    plane.api.delete(Kind::CONFIG_MAP, "default/counter")?;
    let version = created["metadata"]["resourceVersion"].as_str();
    Ok(version.context("no version")?.parse()?)
}

#[test]
fn a_restore_of_etcd_is_noticed_also_once_its_versions_have_passed_ours() -> Result<()> {
    let mut server = ApiServer::start(&[])?;
    let plane = ControlPlane::on(&server)?;
    let prompt = sample_cluster::start(&plane, &LONG_LEASE)?;
    plane.add_node(0)?;
    add_pod(&plane, "default/deleted-since", "node0")?;
    let folder = scratch_dir()?;
    let snapshot = folder.path().join("etcd");
    server.snapshot_etcd(&snapshot)?;
    plane.api.delete(Kind::POD, "default/deleted-since")?;
    add_pod(&plane, "default/made-since", "node0")?;
    // Advance the version by more than a restarting API server does by itself.
    for _ in 0..20 {
        next_version(&plane)?;
    }

    // A second controller, with its own database and lease, reconnects only after the versions have
    // passed its own.
    let (relay, kubeconfig) = plane.api_relay()?;
    let databases = Databases::start()?;
    let flags: [&str; 3] = [
        &format!("--k8s-kubeconfig={}", kubeconfig.display()),
        &format!("--nb-address={}", databases.ovn().nb),
        "--ovn-config-namespace=default",
    ];
    let late = sample_cluster::start(&plane, &[&flags[..], &LONG_LEASE[..]].concat())?;
    late.wait_for_log(IN_SYNC)?;
    let service = objects::service("default/made-since", &["172.30.0.11"]);
    plane.api.create(&service)?;
    wait_for_rows(&databases.ovn(), &converge(&plane)?)?;
    let before = next_version(&plane)?;
    relay.cut();

    server.restore_etcd(&snapshot)?;
    prompt.wait_for_log(RESTORED)?;
    add_pod(&plane, "default/new", "node0")?;
    plane
        .api
        .create(&sample_cluster::allow("default/new", "web"))?;
    while next_version(&plane)? <= before {}
    let wanted = converge(&plane)?;
    assert_eq!(pod_ports(&plane)?, ["default_deleted-since", "default_new"]);
    relay.heal();
    wait_for_rows(&databases.ovn(), &wanted)
}

#[test]
fn a_lost_connection_is_no_reason_to_list_again() -> Result<()> {
    let plane = ControlPlane::start()?;
    let (relay, through_relay) = api_relay_and_flag(&plane)?;
    let flags = [&[&*through_relay, "--loglevel=5"], &LONG_LEASE[..]].concat();
    let controller = sample_cluster::start(&plane, &flags)?;
    controller.wait_for_log(IN_SYNC)?;
    plane.add_node(0)?;
    add_pod(&plane, "default/a", "node0")?;

    let watches = count_in_log(&controller, "watching namespaces")?;
    relay.cut();
    relay.heal();
    wait_for_more(&controller, "watching namespaces", watches)?;
    add_pod(&plane, "default/b", "node0")?;
    assert_eq!(count_in_log(&controller, "listing ")?, 0);

    // The backoff between this many attempts adds up to an outage long enough to hide a restore.
    let failures = count_in_log(&controller, "cannot watch pods")?;
    relay.cut();
    plane.api.create(&objects::pod("default/c", "node0"))?;
    wait_for_more(&controller, "cannot watch pods", failures + 6)?;
    relay.heal();
    addresses_of(&plane, "default/c")?;
    assert_eq!(count_in_log(&controller, "listing pods again")?, 0);
    assert_eq!(count_in_log(&controller, RESTORED)?, 0);
    Ok(())
}
