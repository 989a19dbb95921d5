//! A small cluster with one of everything, and what the database should hold for it.

use std::num::ParseIntError;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Daemon, Databases, Dump, Families, Kind, Ovn, Relay, eventually};
use serde_json::{Value, json};

use crate::expect::addresses_of;

pub const GATEWAY: [&str; 2] = ["--gateway-mode=shared", "--nodeport"];
pub const IN_SYNC: &str = "the northbound database is in sync";
/// The namespace whose pods are isolated.
pub const GUARDED: &str = "guarded";

/// An IPv4 cluster that has only `node0`, and no controller yet.
pub fn one_ipv4_node() -> Result<ControlPlane> {
    let mut plane = ControlPlane::start()?;
    plane.families = Families::V4;
    plane.add_node(0)?;
    Ok(plane)
}

/// A relay in front of the API server, and the flag that makes a controller connect through it.
pub fn api_relay_and_flag(plane: &ControlPlane) -> Result<(Relay, String)> {
    let (relay, kubeconfig) = plane.api_relay()?;
    Ok((relay, format!("--k8s-kubeconfig={}", kubeconfig.display())))
}

/// The number in the environment variable `name`, or `default` if that is not set.
pub fn number_from_env<T: FromStr<Err = ParseIntError>>(name: &str, default: T) -> Result<T> {
    std::env::var(name).map_or(Ok(default), |text| text.parse().context(name.to_owned()))
}

/// Starts a controller with [`GATEWAY`] and `flags`.
pub fn start(plane: &ControlPlane, flags: &[&str]) -> Result<Daemon> {
    plane.start_controller(&[&GATEWAY, flags].concat())
}

pub fn labelled_pod(key: &str, node: &str, app: &str) -> Value {
    objects::pod(key, node).with(json!({"metadata": {"labels": {"app": app}}}))
}

/// A policy that lets the pods labelled `app=FROM`, in any namespace, reach every pod in the
/// policy's namespace.
pub fn allow(key: &str, from: &str) -> Value {
    let peer = json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": from}}});
    let rule = json!({"from": [peer], "ports": [{"port": 8080}]});
    objects::named(Kind::NETWORK_POLICY, key)
        .with(json!({"spec": {"podSelector": {}, "ingress": [rule]}}))
}

/// Fills the cluster of a running controller.
pub fn populate(plane: &ControlPlane) -> Result<()> {
    let api = &plane.api;
    plane.add_node(0)?;
    plane.add_node(1)?;
    api.create(&objects::namespace(GUARDED))?;
    api.create(&allow("guarded/from-web", "web"))?;
    let pods = [
        ("default/web", "node0", "web"),
        ("default/other", "node1", "other"),
        ("guarded/db", "node1", "db"),
    ];
    for (key, node, app) in pods {
        api.create(&labelled_pod(key, node, app))?;
    }
    for (key, ..) in pods {
        api.patch_status(
            Kind::POD,
            key,
            &objects::running(&addresses_of(plane, key)?),
        )?;
    }
    let node_port = json!({"spec": {"type": "NodePort", "sessionAffinity": "ClientIP"}});
    api.create(&objects::service("default/web", &["172.30.0.10"]).with(node_port))?;
    let backend = addresses_of(plane, "default/web")?;
    api.create(&objects::endpoint_slice(
        "default/web-1",
        "web",
        &backend[..1],
    ))?;
    Ok(())
}

/// The northbound rows, without `NB_Global`, whose epoch differs between leaders, and without the
/// columns that ovn-northd writes.
pub fn rows(ovn: &Ovn) -> Result<Dump> {
    let mut dump = ovn.dump()?;
    dump.0.remove("NB_Global");
    let ports = dump.0.get_mut("Logical_Switch_Port").into_iter().flatten();
    for columns in ports.filter_map(Value::as_object_mut) {
        columns.remove("up");
    }
    Ok(dump)
}

/// What a new controller, on a lease of its own, builds in an empty database. Every node and pod
/// must have its annotation by now, or that controller would choose one.
pub fn fresh_plan_in(plane: &ControlPlane, empty: &Ovn, flags: &[&str]) -> Result<Dump> {
    let own = [
        &format!("--nb-address={}", empty.nb),
        &format!("--sb-address={}", empty.sb),
        "--ovn-config-namespace=kube-public",
    ];
    let mut controller = start(plane, &[&own, flags].concat())?;
    controller.wait_for_log(IN_SYNC)?;
    controller.stop()?;
    rows(empty)
}

/// Fails with the rows that differ.
pub fn compare(found: &Dump, wanted: &Dump) -> Result<()> {
    let only_in = |one: &Dump, other: &Dump| {
        let rows =
            (one.0.iter()).flat_map(|(table, rows)| rows.iter().map(move |row| (table, row)));
        let extra = rows.filter(|(table, row)| !other.rows(table).contains(row));
        extra
            .map(|(table, row)| format!("\n{table} {row}"))
            .collect::<String>()
    };
    ensure!(
        found == wanted,
        "missing:{}\nunwanted:{}",
        only_in(wanted, found),
        only_in(found, wanted)
    );
    Ok(())
}

pub fn wait_for_rows(ovn: &Ovn, wanted: &Dump) -> Result<()> {
    eventually("the right rows", || compare(&rows(ovn)?, wanted))
}

/// Waits until the database equals [`fresh_plan_in`], and returns that.
pub fn converge(plane: &ControlPlane) -> Result<Dump> {
    converge_with(plane, &[])
}

/// Like [`converge`], for a controller that has these `flags`.
pub fn converge_with(plane: &ControlPlane, flags: &[&str]) -> Result<Dump> {
    let wanted = fresh_plan_in(plane, &Databases::start()?.ovn(), flags)?;
    wait_for_rows(&plane.ovn, &wanted)?;
    Ok(wanted)
}

/// The version of every Node and Pod, which any write changes.
pub fn versions(plane: &ControlPlane) -> Result<Vec<Value>> {
    let objects = [plane.api.list(Kind::NODE)?, plane.api.list(Kind::POD)?].concat();
    let version = |object: &Value| {
        json!([
            objects::key_of(object),
            object["metadata"]["resourceVersion"]
        ])
    };
    Ok(objects.iter().map(version).collect())
}

/// Waits until `text` is in the log more than `times` times.
pub fn wait_for_more(daemon: &Daemon, text: &str, times: usize) -> Result<()> {
    eventually(text, || {
        ensure!(
            count_in_log(daemon, text)? > times,
            "it is there only {times} times"
        );
        Ok(())
    })
}

pub fn count_in_log(daemon: &Daemon, text: &str) -> Result<usize> {
    Ok(daemon.log()?.matches(text).count())
}
