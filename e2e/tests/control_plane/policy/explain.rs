//! `explain` on a live cluster.

use std::process::Command;

use anyhow::{Context, Result};
use ovnkube_e2e::objects::{self, With, app, network_policy};
use ovnkube_e2e::{ControlPlane, Kind, members, product};
use serde_json::{Value, json};

use crate::expect::addresses_of;
use crate::sample_cluster::{self, labelled_pod};

/// The exit status, and the answer or else the error.
pub fn explain(plane: &ControlPlane, question: &str) -> Result<(i32, Value)> {
    let output = Command::new(product("ovnkube-rs")?)
        .args(["explain", "-ojson", "--kubeconfig"])
        .arg(plane.api.kubeconfig())
        .args(question.split(' '))
        .output()?;
    let error = |_| String::from_utf8_lossy(&output.stderr).into();
    let answer = serde_json::from_slice(&output.stdout).unwrap_or_else(error);
    Ok((output.status.code().context("it was killed")?, answer))
}

#[test]
fn a_service_is_explained_backend_by_backend_for_each_kind_of_source() -> Result<()> {
    let plane = ControlPlane::start()?;
    let api = &plane.api;
    plane.add_node(0)?;
    plane.add_node(1)?;
    let _controller = sample_cluster::start(&plane, &[])?;
    let mut endpoints = Vec::new();
    for (name, node) in [("open", "node0"), ("shut", "node1"), ("client", "node0")] {
        let key = format!("default/{name}");
        api.create(&labelled_pod(&key, node, name))?;
        endpoints.push(json!({"addresses": [addresses_of(&plane, &key)?[0]], "nodeName": node}));
    }
    let ports = json!([{"name": "http", "port": 80, "nodePort": 30_080}]);
    let node_port = json!({"spec": {"type": "NodePort", "ports": ports}});
    api.create(&objects::service("default/web", &["172.30.0.10"]).with(node_port))?;
    let slice = objects::endpoint_slice("default/web-1", "web", &["10.128.0.3"]);
    api.create(&slice.with(json!({"endpoints": endpoints[..2]})))?;
    let rule = json!({"from": [{"ipBlock": {"cidr": "198.51.100.0/24"}}]});
    api.create(&network_policy(
        "default/p",
        json!({"podSelector": app("shut"), "ingress": [rule]}),
    ))?;

    let check = |question: &str, status: i32, reasons: &[&str]| {
        let (found, answer) = explain(&plane, question)?;
        let reason = |connection: &Value| {
            format!(
                "{} {}",
                connection["destination"]["name"], connection["ingress"]["reason"]
            )
            .replace('"', "")
        };
        let found_reasons = Vec::from_iter(members(&answer["connections"]).iter().map(reason));
        assert_eq!(found_reasons, reasons, "{question}: {answer:#}");
        assert_eq!(found, status, "{question}: {answer:#}");
        anyhow::Ok(())
    };
    let both = ["default/open notIsolated", "default/shut noRule"];
    check("default/client svc/default/web -p 80", 3, &both)?;
    check("default/client 172.30.0.10 -p 80", 3, &both)?;
    check(
        "default/shut svc/default/web -p 80",
        0,
        &[both[0], "default/shut itself"],
    )?;
    check(
        "172.18.0.11 default/shut -p 80",
        0,
        &["default/shut ownNode"],
    )?;
    check("172.18.0.10 default/shut -p 80", 1, &both[1..])?;
    check("198.51.100.7 default/shut -p 80", 0, &["default/shut rule"])?;
    // The node hides the client's address, unless the Service asks it not to.
    check("198.51.100.7 172.18.0.11 -p 30080", 3, &both)?;
    let local =
        json!({"spec": {"externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local"}});
    api.patch(Kind::SERVICE, "default/web", &local)?;
    check(
        "198.51.100.7 172.18.0.11 -p 30080",
        0,
        &["default/shut rule"],
    )?;
    check("default/client svc/default/web -p 80", 0, &both[..1])?;
    check("default/client svc/default/web -p 81", 2, &[])?;
    api.delete(Kind::ENDPOINT_SLICE, "default/web-1")?;
    check("default/client svc/default/web -p 80", 4, &[])
}
