//! Outages, expired watches and throttling only delay the controller's work.

use anyhow::{Context, Result, ensure};
use http::Method;
use ovnkube_e2e::{ApiServer, ControlPlane, Kind, Relay, eventually, objects, scratch_dir};
use serde_json::Value;

use crate::expect::{add_pod, addresses_of, wait_for_port};
use crate::observer::{Observer, table};
use crate::sample_cluster::{self, converge, count_in_log, labelled_pod, wait_for_more};

/// Replaces a pod with one of the same name, and returns the new UID.
fn recreate(plane: &ControlPlane, key: &str, node: &str, app: &str) -> Result<Value> {
    plane.api.delete(Kind::POD, key)?;
    Ok(plane.api.create(&labelled_pod(key, node, app))?["metadata"]["uid"].take())
}

/// Asserts that the pod's port has its UID and addresses. `converge` also shows that there is no
/// second port, and that it is on the right switch and in all its groups.
fn assert_port_of(plane: &ControlPlane, key: &str, uid: &Value) -> Result<()> {
    let addresses = addresses_of(plane, key)?.join(" ");
    let port = wait_for_port(plane, &key.replace('/', "_"))?;
    assert_eq!(port["options"]["iface-id-ver"], *uid);
    assert!(
        port["addresses"]
            .as_str()
            .is_some_and(|text| text.ends_with(&addresses)),
        "{port}"
    );
    converge(plane).map(drop)
}

#[test]
fn a_pod_that_is_created_again_under_its_name_gets_a_port_and_annotation_of_its_own() -> Result<()>
{
    let plane = ControlPlane::start()?;
    let _controller = sample_cluster::start(&plane, &[])?;
    sample_cluster::populate(&plane)?;
    for node in ["node1", "node0"] {
        let uid = recreate(&plane, "guarded/db", node, "db")?;
        assert_port_of(&plane, "guarded/db", &uid)?;
    }
    Ok(())
}

#[test]
fn a_patch_meant_for_a_pod_does_not_land_on_its_successor() -> Result<()> {
    let plane = ControlPlane::start()?;
    let (api, kubeconfig) = plane.api_relay()?;
    let nb = Relay::in_front_of(&plane.ovn.nb)?;
    let controller = sample_cluster::start(
        &plane,
        &[
            &format!("--k8s-kubeconfig={}", kubeconfig.display()),
            &format!("--nb-address={}", nb.ovsdb_address()),
            "--loglevel=5",
        ],
    )?;
    sample_cluster::populate(&plane)?;
    converge(&plane)?;

    // Stall the API connection before the port is committed, so that the patch is sent while the
    // watch cannot report the replacement pod.
    nb.stall();
    let sent = count_in_log(&controller, "committing")?;
    plane
        .api
        .create(&labelled_pod("guarded/web-0", "node0", "web"))?;
    wait_for_more(&controller, "committing", sent)?;
    api.stall();
    nb.heal();
    controller.wait_for_log("patching Pod guarded/web-0")?;
    let uid = recreate(&plane, "guarded/web-0", "node1", "web")?;
    api.heal();
    assert!(addresses_of(&plane, "guarded/web-0")?[0].starts_with("10.128.2."));
    assert_port_of(&plane, "guarded/web-0", &uid)
}

#[test]
fn an_outage_expired_watches_and_throttling_lose_nothing() -> Result<()> {
    let mut server = ApiServer::start(&["--max-mutating-requests-inflight=1"])?;
    let plane = ControlPlane::on(&server)?;
    let (relay, kubeconfig) = plane.api_relay()?;
    // Impersonate an ordinary user, because an administrator is never throttled.
    let mut config: Value = serde_json::from_slice(&std::fs::read(&kubeconfig)?)?;
    config["users"][0]["user"]["as"] = "ovnkube".into();
    let folder = scratch_dir()?;
    let kubeconfig = folder.path().join("kubeconfig");
    std::fs::write(&kubeconfig, config.to_string())?;
    let mut controller = sample_cluster::start(
        &plane,
        &[
            &format!("--k8s-kubeconfig={}", kubeconfig.display()),
            "--loglevel=5",
        ],
    )?;
    sample_cluster::populate(&plane)?;
    plane.add_node(2)?;
    plane
        .api
        .create(&sample_cluster::allow("guarded/from-other", "other"))?;
    plane
        .api
        .create(&objects::service("default/doomed", &["172.30.0.11"]))?;
    add_pod(&plane, "default/doomed", "node2")?;
    converge(&plane)?;

    relay.cut();
    for (kind, key) in [
        (Kind::POD, "default/doomed"),
        (Kind::NODE, "node2"),
        (Kind::SERVICE, "default/doomed"),
        (Kind::ENDPOINT_SLICE, "default/web-1"),
        (Kind::NETWORK_POLICY, "guarded/from-other"),
    ] {
        plane.api.delete(kind, key)?;
    }
    let on_its_node = recreate(&plane, "default/web", "node0", "web")?;
    let elsewhere = recreate(&plane, "guarded/db", "node0", "db")?;
    let burst: Vec<_> = (0..20)
        .map(|number| format!("default/burst-{number}"))
        .collect();
    for key in &burst {
        plane.api.create(&objects::pod(key, "node1"))?;
    }
    // A restarted API server has no watch history, so every watch expires.
    server.process.restart()?;
    relay.heal();
    server.wait_until_ready()?;

    for key in burst.iter().map(String::as_str).chain(["guarded/db"]) {
        addresses_of(&plane, key)?;
    }
    assert_port_of(&plane, "default/web", &on_its_node)?;
    assert_port_of(&plane, "guarded/db", &elsewhere)?;
    controller.ensure_running()?;
    let log = controller.log()?;
    for kind in [
        "pods",
        "nodes",
        "services",
        "endpointslices",
        "networkpolicies",
    ] {
        let relisted = format!("listing {kind} again");
        assert!(
            log.lines()
                .any(|line| line.contains(&relisted) && line.contains("HTTP 410")),
            "{kind}"
        );
    }
    let metrics = plane.api.request_text(Method::GET, "/metrics", None)?;
    let throttled = |line: &str| line.contains(r#"code="429""#) && line.contains(r#"verb="PATCH""#);
    assert!(metrics.lines().any(throttled), "no patch was throttled");
    Ok(())
}

/// Switches and load balancers have no unique index that would refuse a second insert.
#[test]
fn a_transaction_that_was_lost_or_is_late_is_applied_once() -> Result<()> {
    let plane = ControlPlane::start()?;
    let relays = [
        Relay::in_front_of(&plane.ovn.nb)?,
        Relay::in_front_of(&plane.ovn.nb)?,
    ];
    let addresses = relays.each_ref().map(Relay::ovsdb_address).join(",");
    let controller = sample_cluster::start(
        &plane,
        &[&format!("--nb-address={addresses}"), "--db-txn-timeout=3s"],
    )?;
    plane.add_node(0)?;
    add_pod(&plane, "default/a", "node0")?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;

    for (index, fault) in [(1, Relay::drop_replies as fn(&Relay)), (2, Relay::stall)] {
        let log = controller.log()?;
        let (_, last) = log
            .rsplit_once("connected to the northbound database at ")
            .context("no connection")?;
        let in_use = relays
            .iter()
            .find(|relay| last.starts_with(&relay.ovsdb_address()))
            .context("no relay")?;
        fault(in_use);
        plane.add_node(index)?;
        add_pod(
            &plane,
            &format!("default/on-{index}"),
            &format!("node{index}"),
        )?;
        in_use.heal();
        eventually("the relay to pass on what it held", || {
            ensure!(in_use.open_connections() == 0);
            Ok(())
        })?;
    }
    converge(&plane)?;
    let commits = nb.commits()?;
    let switches = commits
        .iter()
        .flat_map(|commit| table(commit, "Logical_Switch"));
    let inserted = switches.filter(|(_, switch)| switch.old.is_none());
    let mut names: Vec<_> = inserted
        .filter_map(|(_, switch)| switch.new.as_ref()?["name"].as_str())
        .collect();
    names.retain(|name| name.starts_with("node"));
    assert_eq!(names, ["node1", "node2"]);
    Ok(())
}
