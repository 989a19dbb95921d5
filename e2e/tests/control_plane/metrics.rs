//! The controller's metrics and probes.

use std::net::TcpStream;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{
    ControlPlane, Daemon, Kind, ReservedPort, eventually, eventually_eq, http_get, scrape,
};
use serde_json::json;

use crate::expect::{POD_NETWORKS, add_pod};
use crate::sample_cluster;

struct ControllerWithMetrics {
    daemon: Daemon,
    port: ReservedPort,
}

impl ControllerWithMetrics {
    fn start(plane: &ControlPlane, name: &str) -> Result<Self> {
        let port = ReservedPort::reserve()?;
        let address = format!("--metrics-bind-address={}", port.address());
        let daemon = sample_cluster::start(plane, &[&format!("--init-master={name}"), &address])?;
        Ok(Self { daemon, port })
    }

    fn probe(&self, path: &str, status: u16) -> Result<String> {
        eventually(path, || {
            let (found, text) = http_get(self.port.address(), path)?;
            ensure!(found == status, "{found} {text}");
            Ok(text)
        })
    }

    fn value(&self, series: &str) -> Result<Option<f64>> {
        let samples = scrape(self.port.address())?;
        Ok(samples.get(&format!("ovnkube_{series}")).copied())
    }

    fn expect(&self, series: &str, value: f64) -> Result<()> {
        eventually_eq(series, Some(value), || self.value(series))
    }
}

#[test]
fn a_leader_and_its_standby_are_ready_while_they_reach_the_database() -> Result<()> {
    let mut plane = ControlPlane::start()?;
    let mut first = ControllerWithMetrics::start(&plane, "first")?;
    first.probe("/readyz", 200)?;
    let second = ControllerWithMetrics::start(&plane, "second")?;
    second.probe("/readyz", 200)?;
    first.expect("controller_leader", 1.0)?;
    second.expect("controller_leader", 0.0)?;
    second.probe("/other", 404)?;

    plane.databases.nb.kill()?;
    let idle = (0..200).map(|_| TcpStream::connect(first.port.address()));
    let _idle = idle.collect::<Result<Vec<_>, _>>()?;
    for controller in [&first, &second] {
        assert!(controller.probe("/readyz", 503)?.contains("northbound"));
        assert_eq!(http_get(controller.port.address(), "/healthz")?.0, 200);
        controller.expect("controller_ready", 0.0)?;
    }
    plane.databases.nb.restart()?;
    first.probe("/readyz", 200)?;
    first.daemon.stop()?;
    second.expect("clustermanager_leader", 1.0)?;
    second.probe("/readyz", 200).map(drop)
}

#[test]
fn metrics_count_pods_addresses_problems_and_only_real_repairs() -> Result<()> {
    let plane = ControlPlane::start()?;
    let controller = ControllerWithMetrics::start(&plane, "master")?;
    controller.probe("/readyz", 200)?;
    sample_cluster::populate(&plane)?;
    add_pod(&plane, "default/brief", "node0")?;
    plane.api.delete(Kind::POD, "default/brief")?;
    sample_cluster::converge(&plane)?;
    let repairs = r#"controller_repairs_total{database="northbound"}"#;
    for (series, value) in [
        (r#"controller_allocated_pod_addresses{node="node0"}"#, 1.0),
        (r#"controller_allocated_pod_addresses{node="node1"}"#, 2.0),
        (
            r#"clustermanager_allocated_v4_host_subnets{network_name="default"}"#,
            2.0,
        ),
        (
            r#"controller_resource_update_total{event="add",name="Pod"}"#,
            4.0,
        ),
        ("controller_pod_creation_latency_seconds_count", 4.0),
        (
            "controller_pod_first_seen_lsp_created_duration_seconds_count",
            4.0,
        ),
        (r#"controller_queue_depth{queue="northbound"}"#, 0.0),
        (repairs, 0.0),
    ] {
        controller.expect(series, value)?;
    }
    let batches = r#"controller_batch_operations_count{database="northbound"}"#;
    assert!(controller.value(batches)? > Some(0.0));

    let damage = ["lsp-set-addresses", "default_web", "unknown"];
    plane.ovn.nbctl(&damage)?;
    controller.expect(repairs, 1.0)?;

    let unreadable = json!({"metadata": {"annotations": {POD_NETWORKS: "{"}}});
    let pod = objects::pod("default/bad", "node0").with(unreadable);
    plane.api.create(&pod)?;
    let stuck = r#"controller_stuck_objects{reason="MalformedAnnotation"}"#;
    controller.expect(stuck, 1.0)?;
    plane.api.delete(Kind::POD, "default/bad")?;
    controller.expect(stuck, 0.0)?;

    plane.api.delete(Kind::NODE, "node1")?;
    let room = r#"controller_num_pod_addresses{node="node1"}"#;
    eventually_eq("the node's series to go", None, || controller.value(room))
}
