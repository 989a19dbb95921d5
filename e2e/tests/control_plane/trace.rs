//! `explain --trace`, against a real ovn-northd and ovn-trace.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::{self, With, app, named, network_policy};
use ovnkube_e2e::{ControlPlane, Families, Kind, eventually, product, program, side_by_side};
use serde_json::json;

use crate::expect::addresses_of;
use crate::sample_cluster::{self, labelled_pod};

/// Fails unless `question` ends with `status`, and its answer has all of `parts` in that order.
pub fn check(plane: &ControlPlane, question: &str, status: i32, parts: &[&str]) -> Result<()> {
    let tools = program("ovn-trace")?;
    let output = Command::new(product("ovnkube-rs")?)
        .env("PATH", tools.parent().context("no folder")?)
        .args(["explain", "--trace", "--kubeconfig"])
        .arg(plane.api.kubeconfig())
        .args(["--nb-address", &plane.ovn.nb, "--sb-address", &plane.ovn.sb])
        .args(question.split(' '))
        .output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(
        output.status.code() == Some(status),
        "{question}: {}\n{text}",
        output.status
    );
    let mut rest = text.as_str();
    for part in parts {
        let found = rest.split_once(part);
        rest = found
            .with_context(|| format!("{question}: no {part:?} in\n{text}"))?
            .1;
    }
    Ok(())
}

/// `web-0` and `web-1` are behind a Service, and only `client` may call `web-1`, on its port `http`.
fn populate(plane: &ControlPlane, cluster_ip: &str) -> Result<()> {
    let api = &plane.api;
    plane.add_node(0)?;
    plane.add_node(1)?;
    let mut endpoints = Vec::new();
    for (name, node) in [("web-0", "node0"), ("web-1", "node1"), ("client", "node0")] {
        let key = format!("default/{name}");
        let tier = json!({"metadata": {"labels": {"tier": name.split('-').next()}}});
        api.create(&labelled_pod(&key, node, name).with(tier))?;
        let addresses = addresses_of(plane, &key)?;
        api.patch_status(Kind::POD, &key, &objects::running(&addresses))?;
        endpoints.push(json!({"addresses": [addresses[0]], "nodeName": node}));
    }
    let ports = json!([{"name": "http", "port": 80, "nodePort": 30_080}]);
    let node_port = json!({"spec": {"type": "NodePort", "ports": ports}});
    api.create(&objects::service("default/web", &[cluster_ip]).with(node_port))?;
    let slice = objects::endpoint_slice("default/web-1", "web", &[cluster_ip]);
    api.create(&slice.with(json!({"endpoints": endpoints[..2]})))?;
    let template = json!({
        "metadata": {"labels": {"tier": "web"}},
        "spec": objects::pod("default/web", "")["spec"],
    });
    let spec = json!({"selector": {"matchLabels": {"tier": "web"}}, "template": template});
    api.create(&named(Kind("apps/v1", "Deployment"), "default/web").with(json!({"spec": spec})))?;
    let rule = json!({"from": [{"podSelector": app("client")}], "ports": [{"port": "http"}]});
    let spec = json!({"podSelector": app("web-1"), "ingress": [rule]});
    api.create(&network_policy("default/p", spec)).map(drop)
}

const AGREES: &str = "OVN agrees";
const BY_RULE: &str = "NetworkPolicy default/p ingress[0] allows it";
const ISOLATED: &str = "the ingress isolation of namespace default denies it";

#[test]
fn a_trace_names_each_hop_and_says_when_ovn_is_behind() -> Result<()> {
    let mut plane = ControlPlane::with_northd()?;
    plane.families = Families::V4;
    let mut controller = sample_cluster::start(&plane, &[])?;
    populate(&plane, "172.30.0.10")?;
    eventually("the last objects to be programmed", || {
        let hops = [
            "one of 2 backends",
            "delivered to pod default/web-0",
            AGREES,
            BY_RULE,
            AGREES,
        ];
        check(&plane, "client svc/web -p http", 0, &hops)
    })?;
    let cases = [
        (
            "client deploy/web -p http",
            0,
            &[
                "node0 from pod default/client",
                "pod default/web-0",
                AGREES,
                "the cluster router",
                "switch of node node1",
                BY_RULE,
                AGREES,
            ][..],
        ),
        ("client web-1 -p icmp", 1, &[ISOLATED, "DROPPED", AGREES]),
        (
            "deploy/web deploy/web -p 8080",
            3,
            &[ISOLATED, AGREES, "to pod default/web-0", AGREES],
        ),
        (
            "172.18.0.11 web-1 -p 22",
            0,
            &["from the host of node node1", "own processes", AGREES],
        ),
        (
            "172.18.0.10 web-1 -p 22",
            1,
            &["from the host of node node0", ISOLATED, AGREES],
        ),
        (
            "client 198.51.100.1 -p 443",
            0,
            &["gateway router of node node0", "leaves OVN", AGREES],
        ),
        (
            "client 172.18.0.10 -p 22",
            0,
            &["a router policy", "for the host of node node0", AGREES],
        ),
        (
            "198.51.100.1 172.18.0.11 -p 30080",
            3,
            &["assuming that node node1", AGREES, ISOLATED, AGREES],
        ),
        (
            "client 172.18.0.11 -p 30080",
            3,
            &["leaves OVN", "assuming", AGREES, ISOLATED, AGREES],
        ),
        (
            "client 172.18.0.10 -p 30080",
            0,
            &["one of 2 backends", AGREES, BY_RULE, AGREES],
        ),
        ("web-1 web-1 -p 80", 0, &["not traced", "does not decide"]),
    ];
    side_by_side(cases, |(question, status, parts)| {
        check(&plane, question, status, parts)
    })?;

    // With ovn-northd gone, the policies change and OVN's flows do not.
    plane.databases.northd.take().context("no northd")?.stop()?;
    let api = &plane.api;
    api.put_spec(
        Kind::NETWORK_POLICY,
        "default/p",
        json!({"podSelector": app("web-0")}),
    )?;
    let lets_through = "OVN DISAGREES: it lets through";
    check(
        &plane,
        "client web-0 -p 80",
        5,
        &["DENIED", "But OVN DISAGREES", lets_through],
    )?;
    eventually("the old rule to leave the northbound database", || {
        check(
            &plane,
            "client web-1 -p http",
            0,
            &["no longer in the northbound database"],
        )
    })?;
    check(
        &plane,
        "client web-1 -p 80",
        5,
        &["ALLOWED", "DROPPED", "does not deliver"],
    )?;
    api.create(&labelled_pod("default/late", "node1", "late"))?;
    let late = addresses_of(&plane, "default/late")?;
    check(
        &plane,
        "late client -p 80",
        5,
        &["no port for pod default/late"],
    )?;
    check(
        &plane,
        "client late -p 80",
        5,
        &["no logical port has that address"],
    )?;
    let endpoints = json!({"endpoints": [{"addresses": late}]});
    api.patch(Kind::ENDPOINT_SLICE, "default/web-1", &endpoints)?;
    check(&plane, "client svc/web -p 80", 5, &["lacks the backend"])?;
    api.create(&objects::service("default/new", &["172.30.0.11"]))?;
    api.create(&objects::endpoint_slice("default/new-1", "new", &late))?;
    check(
        &plane,
        "client svc/new -p 80",
        5,
        &["no load balancer serves 172.30.0.11:80"],
    )?;
    controller.stop().map(drop)
}

#[test]
fn an_ipv6_trace_names_admin_and_firewall_rules() -> Result<()> {
    let mut plane = ControlPlane::with_northd()?;
    plane.families = Families::V6;
    let api = &plane.api;
    api.install_crds(&[Kind::ADMIN_POLICY, Kind::EGRESS_FIREWALL])?;
    let flags = ["--enable-admin-network-policy", "--enable-egress-firewall"];
    let _controller = sample_cluster::start(&plane, &flags)?;
    populate(&plane, "fd00:172:30::10")?;
    let pods = |name| json!({"pods": {"namespaceSelector": {}, "podSelector": app(name)}});
    let rules = json!([
        {"action": "Pass", "from": [pods("client")]},
        {"action": "Deny", "from": [pods("web-1")]},
    ]);
    let spec = json!({"priority": 1, "subject": pods("web-0"), "ingress": rules});
    api.put_spec(Kind::ADMIN_POLICY, "a", spec)?;
    let rule = json!({"type": "Deny", "to": {"cidrSelector": "2001:db8::/32"}});
    api.put_spec(
        Kind::EGRESS_FIREWALL,
        "default/default",
        json!({"egress": [rule]}),
    )?;

    let passes = "AdminNetworkPolicy a ingress[0] passes it on";
    let firewall = "EgressFirewall default/default egress[0] denies it";
    for (question, status, parts) in [
        ("client 2001:db8::1 -p 443", 1, &[firewall, AGREES][..]),
        (
            "client svc/web -p 80",
            0,
            &["one of 2", passes, AGREES, BY_RULE, AGREES],
        ),
        ("client web-0 -p icmp", 0, &[passes, "delivered", AGREES]),
        (
            "web-1 web-0 -p 9/sctp",
            1,
            &["Policy a ingress[1] denies it", AGREES],
        ),
    ] {
        eventually(question, || check(&plane, question, status, parts))?;
    }
    Ok(())
}
