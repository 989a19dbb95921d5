//! A wrong cluster, database or range is refused before any write, and the error names the flag
//! that overrides it.

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::With;
use ovnkube_e2e::{ApiServer, ControlPlane, Daemon, Kind, eventually_eq, objects, scratch_dir};
use serde_json::json;

use crate::election::{LEASE, LONG_LEASE};
use crate::expect::{add_pod, pod_ports, wait_for_event};
use crate::observer::Observer;
use crate::sample_cluster::{IN_SYNC, versions};

const RECORD: &str = "k8s.ovn.org/cluster-id";

/// Waits for the refusal, and returns the flag that it offers.
fn offered_flag(refused: &mut Daemon, name: &str) -> Result<String> {
    let (status, log) = (refused.wait()?, refused.log()?);
    ensure!(status.code() == Some(1), "{status}: {log}");
    let mut words = log.split_whitespace();
    let flag = words.rfind(|word| word.starts_with(&format!("--{name}=")));
    Ok(flag.context(log.clone())?.to_owned())
}

#[test]
fn another_clusters_database_is_refused_at_the_start_and_when_it_appears_later() -> Result<()> {
    let plane = ControlPlane::start()?;
    let start = |flags: &[&str]| plane.start_controller(&[&LONG_LEASE[..], flags].concat());
    let mut leader = start(&[])?;
    plane.add_node(0)?;
    add_pod(&plane, "default/a", "node0")?;
    let mut standby = start(&["--init-master=standby"])?;
    standby.wait_for_log("connected to the northbound database")?;
    let id = plane.api.get(Kind::NAMESPACE, "kube-system")?["metadata"]["uid"].take();
    let id = id.as_str().context("no UID")?;

    let change = format!("external_ids:{RECORD:?}=other");
    plane.ovn.nbctl(&["set", "NB_Global", ".", &change])?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let flag = format!("--reassign-database=other:{id}");
    for controller in [&mut leader, &mut standby] {
        assert_eq!(offered_flag(controller, "reassign-database")?, flag);
    }
    plane.api.delete(Kind::POD, "default/a")?;
    let lease = plane.api.get(Kind::LEASE, LEASE)?;
    let mut refused = start(&[&format!("--reassign-database=third:{id}")])?;
    assert_eq!(offered_flag(&mut refused, "reassign-database")?, flag);
    assert_eq!(plane.api.get(Kind::LEASE, LEASE)?, lease);
    assert_eq!(nb.commits()?.len(), 0);

    let mut controller = start(&[&flag])?;
    eventually_eq("the port to go", 0, || Ok(pod_ports(&plane)?.len()))?;
    controller.stop()?;
    controller = start(&[])?;
    controller.wait_for_log(IN_SYNC)?;
    controller.stop()?;

    // Remove the cluster id, as in a database of Go ovnkube's, and the only Node that matches it.
    let key = format!("{RECORD:?}");
    (plane.ovn).nbctl(&["remove", "NB_Global", ".", "external_ids", &key])?;
    plane.api.delete(Kind::NODE, "node0")?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let flag = offered_flag(&mut start(&[])?, "reassign-database")?;
    assert_eq!(flag, format!("--reassign-database=unknown:{id}"));
    assert_eq!(nb.commits()?.len(), 0);
    Ok(())
}

#[test]
fn an_api_server_that_is_replaced_under_a_running_controller_costs_no_row() -> Result<()> {
    let mut server = ApiServer::start(&[])?;
    let plane = ControlPlane::on(&server)?;
    let mut controller = plane.start_controller(&[])?;
    plane.add_node(0)?;
    add_pod(&plane, "default/a", "node0")?;

    server.restore_etcd(scratch_dir()?.path())?;
    assert_eq!(controller.wait()?.code(), Some(1));
    controller.wait_for_log("the API server now belongs to cluster")?;
    controller.restart()?;
    offered_flag(&mut controller, "reassign-database")?;
    assert_eq!(pod_ports(&plane)?, ["default_a"]);
    assert_eq!(plane.api.find(Kind::LEASE, LEASE)?, None);
    Ok(())
}

#[test]
fn ranges_that_strand_a_running_pod_are_refused_until_its_subnet_is_dropped_by_name() -> Result<()>
{
    const TYPO: &str = "--cluster-subnets=10.28.0.0/14/23,fd00:10:128::/48";
    let plane = ControlPlane::start()?;
    let mut controller = plane.start_controller(&[])?;
    plane.add_node(0)?;
    let running = objects::running(&add_pod(&plane, "default/a", "node0")?);
    plane.api.patch_status(Kind::POD, "default/a", &running)?;
    controller.stop()?;

    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let stored = || anyhow::Ok((versions(&plane)?, plane.api.get(Kind::LEASE, LEASE)?));
    let before = stored()?;
    let flag = "--drop-cluster-subnets=10.128.0.0/23";
    for role in [
        "--init-master=master",
        "--init-cluster-manager=master",
        "--init-ovnkube-controller=master",
    ] {
        let mut flags = vec![TYPO, role];
        flags.extend((!role.starts_with("--init-master")).then_some("--init-master="));
        let mut refused = plane.start_controller(&flags)?;
        assert_eq!(offered_flag(&mut refused, "drop-cluster-subnets")?, flag);
    }
    assert_eq!((nb.commits()?.len(), stored()?), (0, before));

    // The flag is needed only for the first start.
    for flags in [&[TYPO, flag][..], &[TYPO]] {
        let mut controller = plane.start_controller(flags)?;
        controller.wait_for_log(IN_SYNC)?;
        controller.stop()?;
    }
    Ok(())
}

#[test]
fn features_in_use_refuse_a_take_over_all_at_once_and_later_get_events() -> Result<()> {
    const GATES: [&str; 3] = [
        "--enable-route-advertisements",
        "--enable-stateless-netpol",
        "--ovn-empty-lb-events",
    ];
    let plane = ControlPlane::start()?;
    let api = &plane.api;
    plane.add_node(0)?;
    let annotated = |key: &str| json!({"metadata": {"annotations": {key: "true"}}});
    let policy = objects::network_policy("default/fast", json!({"podSelector": {}}));
    let policy = policy.with(annotated("k8s.ovn.org/acl-stateless"));
    api.create(&policy)?;
    let service = objects::service("default/idle", &["172.30.0.9"]);
    api.create(&service.with(annotated("k8s.ovn.org/idled-at")))?;
    let blue = [
        "create",
        "Logical_Switch",
        "name=blue",
        r#"external_ids:"k8s.ovn.org/network"=blue"#,
        r#"external_ids:"k8s.ovn.org/role"=primary"#,
    ];
    plane.ovn.nbctl(&blue)?;
    let mut refused = plane.start_controller(&GATES)?;
    assert_eq!(refused.wait()?.code(), Some(1));
    let log = refused.log()?;
    let last_line = log.lines().last().unwrap_or_default();
    for part in [
        "Logical_Switch \"blue\"",
        "NetworkPolicy default/fast",
        "Service default/idle",
    ] {
        assert!(last_line.contains(part), "{log}");
    }
    assert_eq!(api.find(Kind::LEASE, LEASE)?, None);

    plane.ovn.nbctl(&["ls-del", "blue"])?;
    api.delete(Kind::NETWORK_POLICY, "default/fast")?;
    api.delete(Kind::SERVICE, "default/idle")?;
    let mut controller = plane.start_controller(&GATES)?;
    add_pod(&plane, "default/a", "node0")?;
    api.create(&policy)?;
    controller.restart()?;
    let migratable = annotated("kubevirt.io/allow-pod-bridge-network-live-migration");
    api.create(&objects::pod("default/vm", "node0").with(migratable))?;
    api.patch(
        Kind::NAMESPACE,
        "default",
        &annotated("k8s.ovn.org/routing-external-gws"),
    )?;
    for (kind, key) in [
        (Kind::NETWORK_POLICY, "default/fast"),
        (Kind::POD, "default/vm"),
        (Kind::NAMESPACE, "default"),
    ] {
        wait_for_event(&plane, kind, key, "UnsupportedFeature")?;
    }
    eventually_eq("both ports", ["default_a", "default_vm"], || {
        pod_ports(&plane)
    })
}
