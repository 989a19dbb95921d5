//! Node subnets and pod addresses, as annotations and ports show them.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Families, Kind, Relay, eventually, eventually_eq};
use serde_json::{Value, json};

use crate::expect::{
    NODE_SUBNETS, POD_NETWORKS, add_pod, addresses_of, pod_ports, subnets_of, wait_for_event,
    wait_for_port,
};
use crate::sample_cluster::one_ipv4_node;

/// Two node subnets, each with four pod addresses.
const TINY: &str = "--cluster-subnets=10.128.0.0/28/29";

#[test]
fn a_restart_reserves_running_pods_before_it_serves_a_pending_one() -> Result<()> {
    let mut plane = one_ipv4_node()?;
    let mut controller = plane.start_controller(&[TINY])?;
    let mut held = BTreeSet::new();
    for name in ["default/b", "default/c", "default/d"] {
        held.extend(add_pod(&plane, name, "node0")?);
    }
    controller.kill()?;
    // With the database wiped, only what the Pods record can protect their addresses.
    plane.databases.replace_nb(None)?;
    plane.api.create(&objects::pod("default/a", "node0"))?;
    controller.restart()?;
    held.extend(addresses_of(&plane, "default/a")?);
    assert_eq!(
        Vec::from_iter(held),
        ["10.128.0.3", "10.128.0.4", "10.128.0.5", "10.128.0.6"]
    );
    Ok(())
}

#[test]
fn deleting_a_completed_pod_leaves_its_old_address_with_the_new_holder() -> Result<()> {
    let plane = one_ipv4_node()?;
    let mut controller = plane.start_controller(&[TINY])?;
    let reused = add_pod(&plane, "default/done", "node0")?;
    for name in ["default/b", "default/c", "default/d"] {
        add_pod(&plane, name, "node0")?;
    }
    plane
        .api
        .patch_status(Kind::POD, "default/done", &json!({"phase": "Succeeded"}))?;
    assert_eq!(add_pod(&plane, "default/heir", "node0")?, reused);

    controller.restart()?;
    plane.api.delete(Kind::POD, "default/done")?;
    plane.api.create(&objects::pod("default/late", "node0"))?;
    wait_for_event(&plane, Kind::POD, "default/late", "PodAddressesExhausted")?;
    assert_eq!(
        pod_ports(&plane)?,
        ["default_b", "default_c", "default_d", "default_heir"]
    );
    assert_eq!(addresses_of(&plane, "default/heir")?, reused);
    Ok(())
}

#[test]
fn a_pod_whose_annotation_was_never_written_gets_the_address_of_its_port() -> Result<()> {
    let plane = one_ipv4_node()?;
    let mut controller = plane.start_controller(&[])?;
    add_pod(&plane, "default/first", "node0")?;
    let first_annotations = add_pod(&plane, "default/second", "node0")?;
    controller.kill()?;
    plane.api.delete(Kind::POD, "default/first")?;
    plane
        .api
        .annotate(Kind::POD, "default/second", POD_NETWORKS, None)?;
    controller.restart()?;
    assert_eq!(addresses_of(&plane, "default/second")?, first_annotations);
    Ok(())
}

#[test]
fn a_lost_reply_leaks_no_address() -> Result<()> {
    let plane = one_ipv4_node()?;
    let relay = Relay::in_front_of(&plane.ovn.nb)?;
    let _controller =
        plane.start_controller(&[TINY, &format!("--nb-address={}", relay.ovsdb_address())])?;
    add_pod(&plane, "default/a", "node0")?;
    relay.drop_replies();
    plane.api.create(&objects::pod("default/b", "node0"))?;
    wait_for_port(&plane, "default_b")?;
    let pod = plane.api.get(Kind::POD, "default/b")?;
    assert!(
        pod["metadata"]["annotations"].is_null(),
        "annotated before its port was known to exist"
    );
    relay.heal();
    assert_eq!(addresses_of(&plane, "default/b")?, ["10.128.0.4"]);
    assert_eq!(add_pod(&plane, "default/c", "node0")?, ["10.128.0.5"]);
    assert_eq!(add_pod(&plane, "default/d", "node0")?, ["10.128.0.6"]);
    Ok(())
}

#[test]
fn a_full_pool_is_reported_and_a_freed_address_or_subnet_goes_to_the_waiting_object() -> Result<()>
{
    let plane = one_ipv4_node()?;
    let _controller = plane.start_controller(&[TINY])?;
    let freed = add_pod(&plane, "default/a", "node0")?;
    for name in ["default/b", "default/c", "default/d"] {
        add_pod(&plane, name, "node0")?;
    }
    plane.api.create(&objects::pod("default/waiter", "node0"))?;
    let message = wait_for_event(&plane, Kind::POD, "default/waiter", "PodAddressesExhausted")?;
    assert!(message.contains("10.128.0.0/29"), "{message}");

    plane.add_node(1)?;
    add_pod(&plane, "default/elsewhere", "node1")?;
    plane.add_node(2)?;
    let message = wait_for_event(&plane, Kind::NODE, "node2", "NodeSubnetsExhausted")?;
    assert!(message.contains("10.128.0.0/28"), "{message}");

    plane.api.delete(Kind::POD, "default/a")?;
    assert_eq!(addresses_of(&plane, "default/waiter")?, freed);
    plane.api.delete(Kind::NODE, "node1")?;
    assert_eq!(subnets_of(&plane, "node2")?, json!(["10.128.0.8/29"]));
    assert_eq!(plane.api.events(Kind::POD, "default/waiter")?.len(), 1);
    Ok(())
}

#[test]
fn a_cluster_gains_ipv6_and_loses_it_again_around_its_running_pods() -> Result<()> {
    let mut plane = one_ipv4_node()?;
    let mut controller = plane.start_controller(&[])?;
    let old = add_pod(&plane, "default/old", "node0")?;
    controller.stop()?;

    plane.families = Families::Dual;
    controller = plane.start_controller(&[])?;
    let both = add_pod(&plane, "default/dual", "node0")?;
    assert_eq!(both, ["10.128.0.4", "fd00:10:128::3"]);
    assert_eq!(
        subnets_of(&plane, "node0")?,
        json!(["10.128.0.0/23", "fd00:10:128::/64"])
    );
    controller.stop()?;

    plane.families = Families::V4;
    let _controller = plane.start_controller(&[])?;
    assert_eq!(add_pod(&plane, "default/new", "node0")?, ["10.128.0.5"]);
    eventually_eq("the IPv6 subnet to go", json!(["10.128.0.0/23"]), || {
        subnets_of(&plane, "node0")
    })?;
    eventually_eq("the router to follow", json!("10.128.0.1/23"), || {
        Ok(plane.ovn.dump()?.row("Logical_Router_Port", "rtos-node0")?["networks"].clone())
    })?;
    assert_eq!(addresses_of(&plane, "default/old")?, old);
    assert_eq!(addresses_of(&plane, "default/dual")?, both);
    assert_eq!(
        pod_ports(&plane)?,
        ["default_dual", "default_new", "default_old"]
    );
    Ok(())
}

#[test]
fn a_malformed_annotation_gives_an_event_and_removes_no_port() -> Result<()> {
    let plane = one_ipv4_node()?;
    let mut controller = plane.start_controller(&[])?;
    add_pod(&plane, "default/running", "node0")?;
    let broken = json!({"metadata": {"annotations": {POD_NETWORKS: "{\"default\":"}}});
    plane
        .api
        .create(&objects::pod("default/broken", "node0").with(broken.clone()))?;
    plane.api.patch(Kind::POD, "default/running", &broken)?;
    plane
        .api
        .annotate(Kind::NODE, "node0", NODE_SUBNETS, Some("10.128.0.0/23"))?;

    for (kind, key, annotation) in [
        (Kind::POD, "default/broken", POD_NETWORKS),
        (Kind::NODE, "node0", NODE_SUBNETS),
    ] {
        let message = wait_for_event(&plane, kind, key, "MalformedAnnotation")?;
        assert!(message.contains(annotation), "{message}");
    }
    assert_eq!(add_pod(&plane, "default/next", "node0")?, ["10.128.0.4"]);
    controller.restart()?;
    assert_eq!(add_pod(&plane, "default/last", "node0")?, ["10.128.0.5"]);
    assert_eq!(
        pod_ports(&plane)?,
        ["default_last", "default_next", "default_running"]
    );

    plane
        .api
        .annotate(Kind::POD, "default/broken", POD_NETWORKS, None)?;
    assert_eq!(addresses_of(&plane, "default/broken")?, ["10.128.0.6"]);
    Ok(())
}

#[test]
fn entries_of_other_networks_survive() -> Result<()> {
    let plane = one_ipv4_node()?;
    let other = json!({"blue/net": ["192.0.2.0/24"]}).to_string();
    plane
        .api
        .annotate(Kind::NODE, "node0", NODE_SUBNETS, Some(&other))?;
    let annotated = json!({"metadata": {"annotations": {POD_NETWORKS: other}}});
    plane
        .api
        .create(&objects::pod("default/a", "node0").with(annotated))?;
    let _controller = plane.start_controller(&[])?;
    for (kind, key, name) in [
        (Kind::NODE, "node0", NODE_SUBNETS),
        (Kind::POD, "default/a", POD_NETWORKS),
    ] {
        let entries: Value = eventually("our entry", || {
            let entries = plane.api.wait_for_annotation(kind, key, name)?;
            ensure!(!entries["default"].is_null());
            Ok(entries)
        })?;
        assert_eq!(entries["blue/net"], json!(["192.0.2.0/24"]));
    }
    Ok(())
}

#[test]
fn the_no_route_created_condition_is_cleared() -> Result<()> {
    let plane = one_ipv4_node()?;
    let waiting =
        json!({"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"});
    let ready = json!({"type": "Ready", "status": "True"});
    plane.api.patch_status(
        Kind::NODE,
        "node0",
        &json!({"conditions": [waiting, ready]}),
    )?;
    let _controller = plane.start_controller(&[])?;
    eventually_eq(
        "the condition to clear",
        json!({"NetworkUnavailable": "False", "Ready": "True"}),
        || {
            let node = plane.api.get(Kind::NODE, "node0")?;
            let conditions = node["status"]["conditions"]
                .as_array()
                .into_iter()
                .flatten();
            Ok(conditions
                .filter_map(|c| Some((c["type"].as_str()?, c["status"].clone())))
                .collect::<Value>())
        },
    )
}
