//! AdminPolicyBasedExternalRoute: its status, and the take-over of Go ovnkube's rows.

use anyhow::{Result, ensure};
use ovnkube_e2e::{ControlPlane, Families, Kind, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::expect::{add_pod, addresses_of, wait_for_event};
use crate::observer::{ByRow, Observer, table};
use crate::sample_cluster::{self, IN_SYNC, converge_with, one_ipv4_node};
use crate::take_over::left_by_go;

const FLAGS: [&str; 1] = ["--enable-multi-external-gateway"];
const ROUTES: &str = "Logical_Router_Static_Route";

fn put_policy(plane: &ControlPlane, name: &str, namespace: &str, hops: &[&str]) -> Result<()> {
    let hops = Vec::from_iter(hops.iter().map(|ip| json!({"ip": ip, "bfdEnabled": true})));
    let from =
        json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}});
    plane.api.install_crds(&[Kind::EXTERNAL_ROUTE])?;
    let spec = json!({"from": from, "nextHops": {"static": hops}});
    plane
        .api
        .put_spec(Kind::EXTERNAL_ROUTE, name, spec)
        .map(drop)
}

/// The routes that lead to `hop`.
fn routes_to<'a>(rows: &'a ByRow<Value>, hop: &str) -> Vec<&'a Value> {
    let routes = table(rows, ROUTES).map(|(_, route)| route);
    routes.filter(|route| route["nexthop"] == hop).collect()
}

#[test]
fn the_status_names_the_hops_or_the_conflict_and_a_route_comes_with_its_port() -> Result<()> {
    let plane = one_ipv4_node()?;
    put_policy(&plane, "first", "default", &["172.18.0.4", "172.18.0.5"])?;
    put_policy(&plane, "second", "default", &["172.18.0.6"])?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let _controller = sample_cluster::start(&plane, &FLAGS)?;
    let expect_status = |name, summary: &str, message: &str| {
        eventually_eq("the status", json!([summary, [message], true]), || {
            let status = plane.api.get(Kind::EXTERNAL_ROUTE, name)?["status"].take();
            Ok(json!([
                status["status"],
                status["messages"],
                status["lastTransitionTime"].is_string()
            ]))
        })
    };
    expect_status(
        "first",
        "Success",
        "global: configured external gateway IPs: 172.18.0.4,172.18.0.5",
    )?;
    let conflict = wait_for_event(
        &plane,
        Kind::EXTERNAL_ROUTE,
        "second",
        "InvalidExternalRoute",
    )?;
    assert!(conflict.contains("namespace default stays with the older policy first"));
    expect_status(
        "second",
        "Fail",
        &format!("global: failed to apply policy: {conflict}"),
    )?;

    add_pod(&plane, "default/web", "node0")?;
    nb.replay(|_, rows| {
        let has_port =
            table(rows, "Logical_Switch_Port").any(|(_, it)| it["name"] == "default_web");
        let watched = routes_to(rows, "172.18.0.4")
            .into_iter()
            .filter(|it| it["bfd"][0] == "uuid");
        ensure!(
            has_port == (watched.count() > 0),
            "the port and its route came apart"
        );
        Ok(())
    })?;
    assert_ne!(routes_to(&nb.rows, "172.18.0.4").len(), 0);

    plane.api.delete(Kind::EXTERNAL_ROUTE, "first")?;
    expect_status(
        "second",
        "Success",
        "global: configured external gateway IPs: 172.18.0.6",
    )?;
    converge_with(&plane, &FLAGS)?;
    plane.api.delete(Kind::EXTERNAL_ROUTE, "second")?;
    eventually_eq("the sessions and routes to go", [0, 0], || {
        nb.commits()?;
        Ok([
            table(&nb.rows, "BFD").count(),
            routes_to(&nb.rows, "172.18.0.6").len(),
        ])
    })
}

#[test]
fn gos_routes_are_replaced_with_no_gap_unless_an_annotation_made_them() -> Result<()> {
    let plane = left_by_go(Families::V4)?;
    let node = plane.api.get(Kind::POD, "front/web-0")?["spec"]["nodeName"].take();
    let (node, pod) = (
        node.as_str().unwrap(),
        &addresses_of(&plane, "front/web-0")?[0],
    );
    let nbctl = |line: String| plane.ovn.nbctl(&Vec::from_iter(line.split(' ')));
    // The policy has only the first of these hops by now.
    for hop in ["172.18.0.4", "172.18.0.5"] {
        nbctl(format!(
            "--policy=src-ip --ecmp-symmetric-reply --bfd lr-route-add GR_{node} {pod}/32 {hop} rtoe-GR_{node}"
        ))?;
    }
    nbctl(format!(
        "--bfd lr-route-add GR_{node} 192.0.2.0/24 172.18.0.9 rtoe-GR_{node}"
    ))?;
    let r#match =
        format!("inport == \"rtos-{node}\" && ip4.src == $a123 && ip4.dst != 10.128.0.0/14");
    (plane.ovn).nbctl(&[
        "lr-policy-add",
        "ovn_cluster_router",
        "501",
        &r#match,
        "reroute",
        "100.64.0.2",
    ])?;
    put_policy(&plane, "gateways", "front", &["172.18.0.4"])?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let session = routes_to(&nb.rows, "172.18.0.4")[0]["bfd"].clone();

    let annotate = |hops| {
        (plane.api).annotate(
            Kind::NAMESPACE,
            "front",
            "k8s.ovn.org/routing-external-gws",
            hops,
        )
    };
    annotate(Some("172.18.0.5"))?;
    let mut refusing = sample_cluster::start(&plane, &FLAGS)?;
    assert!(!refusing.wait()?.success());
    refusing.wait_for_log("Namespace front has the annotation k8s.ovn.org/routing-external-gws")?;
    assert_eq!(nb.commits()?.len(), 0);

    annotate(None)?;
    let controller = sample_cluster::start(&plane, &FLAGS)?;
    controller.wait_for_log(IN_SYNC)?;
    let prefix = format!("{pod}/32");
    nb.replay(|_, rows| {
        let mut routes = routes_to(rows, "172.18.0.4").into_iter();
        let is_own = |route: &Value| route["ip_prefix"] == *pod || route["ip_prefix"] == prefix;
        ensure!(
            routes.any(|it| is_own(it) && it["bfd"] == session),
            "the pod lost its route"
        );
        Ok(())
    })?;
    eventually("Go ovnkube's rows to go", || {
        nb.commits()?;
        let mut routes = routes_to(&nb.rows, "172.18.0.4").into_iter();
        ensure!(routes.all(|it| it["external_ids"] != json!(["map", []])));
        ensure!(routes_to(&nb.rows, "172.18.0.5").is_empty());
        ensure!(table(&nb.rows, "BFD").all(|(_, it)| it["dst_ip"] != "172.18.0.5"));
        ensure!(table(&nb.rows, "Logical_Router_Policy").all(|(_, it)| it["priority"] != 501));
        Ok(())
    })?;
    assert_eq!(
        routes_to(&nb.rows, "172.18.0.9")[0]["bfd"][0],
        "uuid",
        "an operator's session was removed"
    );
    Ok(())
}
