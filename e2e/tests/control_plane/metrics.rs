//! The controller's metrics and probes.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{
    ControlPlane, Daemon, Kind, ReservedPort, Run, eventually, eventually_eq, http_get, program,
    scrape, scratch_dir,
};
use serde_json::json;

use crate::expect::{POD_NETWORKS, add_pod};
use crate::sample_cluster;

pub struct ControllerWithMetrics {
    pub daemon: Daemon,
    port: ReservedPort,
}

impl ControllerWithMetrics {
    pub fn start(plane: &ControlPlane, name: &str) -> Result<Self> {
        let port = ReservedPort::reserve()?;
        let address = format!("--metrics-bind-address={}", port.address());
        let daemon = sample_cluster::start(plane, &[&format!("--init-master={name}"), &address])?;
        Ok(Self { daemon, port })
    }

    pub fn probe(&self, path: &str, status: u16) -> Result<String> {
        eventually(path, || {
            let (found, text) = http_get(self.port.address(), path)?;
            ensure!(found == status, "{found} {text}");
            Ok(text)
        })
    }

    pub fn value(&self, series: &str) -> Result<Option<f64>> {
        let samples = scrape(self.port.address())?;
        Ok(samples.get(&format!("ovnkube_{series}")).copied())
    }

    pub fn expect(&self, series: &str, value: f64) -> Result<()> {
        eventually_eq(series, Some(value), || self.value(series))
    }
}

#[test]
fn a_leader_and_its_standby_are_ready_while_they_reach_the_database() -> Result<()> {
    let mut plane = ControlPlane::with_northd()?;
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
    (controller.daemon).wait_for_log("repairing the rows of Pod default/web after")?;

    let unreadable = json!({"metadata": {"annotations": {POD_NETWORKS: "{"}}});
    let pod = objects::pod("default/bad", "node0").with(unreadable);
    plane.api.create(&pod)?;
    let stuck = r#"controller_stuck_objects{reason="MalformedAnnotation"}"#;
    controller.expect(stuck, 1.0)?;
    plane.api.delete(Kind::POD, "default/bad")?;
    controller.expect(stuck, 0.0)?;

    plane.api.delete(Kind::NODE, "node1")?;
    controller.daemon.wait_for_log("Node node1 was deleted")?;
    let room = r#"controller_num_pod_addresses{node="node1"}"#;
    eventually_eq("the node's series to go", None, || controller.value(room))
}

#[test]
fn tls_follows_a_renewal_and_fails_no_probe_meanwhile() -> Result<()> {
    let (plane, dir, port) = (
        ControlPlane::start()?,
        scratch_dir()?,
        ReservedPort::reserve()?,
    );
    let openssl = |words: &str| {
        let mut command = Command::new(program("openssl")?);
        command.current_dir(dir.path()).args(words.split(' ')).run()
    };
    for name in ["old", "new"] {
        openssl(&format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
             -keyout {name}.key -out {name}.crt"
        ))?;
    }
    let file = |name: &str| dir.path().join(name).display().to_string();
    let flags = [
        format!("--metrics-bind-address={}", port.address()),
        format!("--node-server-cert={}", file("served.crt")),
        format!("--node-server-privkey={}", file("served.key")),
    ];
    let flags = flags.each_ref().map(String::as_str);
    for (flags, words) in [
        (&flags[..2], "needs --node-server-privkey"),
        (&flags, "served.key"),
    ] {
        let mut refused = plane.start_controller(flags)?;
        assert!(!refused.wait()?.success());
        assert!(refused.log()?.contains(words), "{}", refused.log()?);
    }

    let is_alive_under = |name: &str| {
        fs::write(file("request"), "GET /healthz HTTP/1.0\r\n\r\n")?;
        let client = format!("s_client -quiet -verify_return_error -CAfile {name}.crt -connect");
        let answer = (Command::new(program("openssl")?).current_dir(dir.path()))
            .args(client.split(' '))
            .arg(port.address().to_string())
            .stdin(fs::File::open(file("request"))?)
            .output()?;
        anyhow::Ok(answer.stdout.starts_with(b"HTTP/1.0 200"))
    };
    fs::copy(file("old.crt"), file("served.crt"))?;
    fs::copy(file("old.key"), file("served.key"))?;
    let _controller = plane.start_controller(&flags)?;
    eventually_eq("an answer over TLS", true, || is_alive_under("old"))?;
    assert!(http_get(port.address(), "/healthz").is_err());
    fs::copy(file("new.crt"), file("served.crt"))?;
    assert!(is_alive_under("old")?);
    fs::copy(file("new.key"), file("served.key"))?;
    assert!(is_alive_under("new")? && !is_alive_under("old")?);
    Ok(())
}
