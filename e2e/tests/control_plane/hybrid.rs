//! Windows nodes: their rows, a change of leader, and what Go ovnkube leaves behind.

use anyhow::Result;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Kind, Verdict, eventually_eq};
use serde_json::{Value, json};

use crate::expect::{POD_NETWORKS, add_pod, addresses_of, wait_for_event};
use crate::sample_cluster::{IN_SYNC, converge, start, wait_for_rows};

const ROUTER_IP: &str = "k8s.ovn.org/hybrid-overlay-distributed-router-gateway-ip";
const ROUTER_MAC: &str = "k8s.ovn.org/hybrid-overlay-distributed-router-gateway-mac";

fn add_windows_node(plane: &ControlPlane) -> Result<()> {
    let labels = json!({"metadata": {"labels": {"kubernetes.io/os": "windows"}}});
    let node = objects::named(Kind::NODE, "win").with(labels);
    plane.api.create(&node).map(drop)
}

fn wait_for_overlay_address(plane: &ControlPlane, node: &str, wanted: Value) -> Result<()> {
    eventually_eq("the overlay address", wanted, || {
        Ok(plane.api.get(Kind::NODE, node)?["metadata"]["annotations"][ROUTER_IP].take())
    })
}

#[test]
fn each_node_uses_its_own_overlay_port_and_the_rows_go_with_the_last_windows_node() -> Result<()> {
    let plane = ControlPlane::with_northd()?;
    let _controller = start(&plane, &[])?;
    for index in [0, 1] {
        plane.add_node(index)?;
        add_pod(
            &plane,
            &format!("default/p{index}"),
            &format!("node{index}"),
        )?;
    }
    let without = converge(&plane)?;

    add_windows_node(&plane)?;
    assert_eq!(add_pod(&plane, "default/w", "win")?, ["10.128.4.3"]);
    wait_for_overlay_address(&plane, "node0", "10.128.0.4".into())?;
    wait_for_overlay_address(&plane, "node1", "10.128.2.4".into())?;
    for index in [0, 1] {
        let from = format!("default_p{index}");
        let trace = plane.ovn.connect(&from, "tcp", "10.128.4.3:80", &[])?;
        let exit = Verdict::to(&format!("int-node{index}"));
        assert_eq!(trace.verdict, exit, "{}", trace.text);
    }
    converge(&plane)?;

    plane.api.delete(Kind::POD, "default/w")?;
    plane.api.delete(Kind::NODE, "win")?;
    wait_for_overlay_address(&plane, "node0", Value::Null)?;
    wait_for_rows(&plane.ovn, &without)
}

#[test]
fn a_new_leader_keeps_overlay_addresses_and_a_late_pod_patch_is_refused() -> Result<()> {
    let plane = ControlPlane::start()?;
    let mut controller = start(&plane, &["--cluster-subnets=10.128.0.0/24/29,fd01::/48"])?;
    plane.add_node(0)?;
    add_pod(&plane, "default/first", "node0")?;
    add_windows_node(&plane)?;
    wait_for_overlay_address(&plane, "node0", "10.128.0.4".into())?;
    for index in 0..3 {
        add_pod(&plane, &format!("default/w{index}"), "win")?;
    }
    controller.kill()?;
    plane.api.delete(Kind::POD, "default/first")?;
    plane.api.annotate(Kind::NODE, "node0", ROUTER_IP, None)?;
    plane.api.create(&objects::pod("default/x", "win"))?;
    let waiting = plane.api.create(&objects::pod("default/y", "win"))?;
    controller.restart()?;
    wait_for_overlay_address(&plane, "node0", "10.128.0.4".into())?;
    assert_eq!(addresses_of(&plane, "default/x")?, ["10.128.0.14"]);
    wait_for_event(&plane, Kind::POD, "default/y", "PodAddressesExhausted")?;

    // What the earlier leader would have sent, had it preferred the other pod.
    let served = &plane.api.get(Kind::POD, "default/x")?["metadata"]["annotations"];
    assert_eq!(served.as_object().map(|all| all.len()), Some(1), "{served}");
    let late = json!({"metadata": {
        "resourceVersion": waiting["metadata"]["resourceVersion"],
        "annotations": {POD_NETWORKS: served[POD_NETWORKS]},
    }});
    let refusal = plane.api.patch(Kind::POD, "default/y", &late).unwrap_err();
    assert!(
        format!("{refusal:#}").contains("has been modified"),
        "{refusal:#}"
    );
    Ok(())
}

/// The rows are modelled on Go ovnkube v1.3.0's source, not recorded from a run of it.
#[test]
fn go_ovnkubes_overlay_rows_are_replaced_and_its_address_and_port_kept() -> Result<()> {
    const MAC: &str = "0a:58:0a:80:00:09";
    let plane = ControlPlane::start()?;
    plane.add_node(0)?;
    let mut controller = start(&plane, &[])?;
    add_pod(&plane, "default/a", "node0")?;
    controller.stop()?;

    add_windows_node(&plane)?;
    for (key, value) in [(ROUTER_IP, "10.128.0.9"), (ROUTER_MAC, MAC)] {
        plane.api.annotate(Kind::NODE, "node0", key, Some(value))?;
    }
    let nbctl = |command: &str| plane.ovn.nbctl(&Vec::from_iter(command.split(' ')));
    nbctl(&format!(
        "lsp-add node0 int-node0 -- lsp-set-addresses int-node0 {MAC}"
    ))?;
    nbctl(&format!(
        "static-mac-binding-add rtos-node0 10.128.0.9 {MAC}"
    ))?;
    let policy = "Logical_Router_Policy priority=1002 action=reroute nexthops=10.128.0.9 \
                  match=\"ip4.dst==10.128.2.0/23\"";
    let route = "Logical_Router_Static_Route ip_prefix=10.128.2.0/23 nexthop=10.128.0.9";
    for (row, name, parent) in [
        (policy, "node0:win", "ovn_cluster_router policies"),
        (route, "node0:win", "ovn_cluster_router static_routes"),
        (route, "node0-gr", "GR_node0 static_routes"),
    ] {
        nbctl(&format!(
            "--id=@row create {row} external_ids:name=\"hybrid-subnet-{name}\" -- add Logical_Router {parent} @row"
        ))?;
    }
    let port = || nbctl("get Logical_Switch_Port int-node0 _uuid");
    let before = port()?;

    let controller = start(&plane, &[])?;
    controller.wait_for_log(IN_SYNC)?;
    add_pod(&plane, "default/w", "win")?;
    converge(&plane)?;
    wait_for_overlay_address(&plane, "node0", "10.128.0.9".into())?;
    assert_eq!(port()?, before);
    Ok(())
}
