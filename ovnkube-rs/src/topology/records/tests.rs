use serde_json::Value;

use super::*;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, labelled, node, pod, windows_node};
use crate::objects::ObjectKey;
use crate::objects::annotations::HYBRID_ROUTER_MAC;

const V4: &str = "--cluster-subnets=10.128.0.0/14/24";

fn pod_owner() -> Subject {
    Subject::Pod(ObjectKey::new("a", "p"))
}

fn node_owner() -> Subject {
    Subject::Node("node0".into())
}

fn body(cluster: &mut Simulation, owner: &Subject) -> Option<Value> {
    cluster.plan();
    Some(cluster.patch_for(owner)?.body)
}

fn annotations(cluster: &mut Simulation, owner: &Subject) -> Value {
    body(cluster, owner).unwrap()["metadata"]["annotations"].take()
}

#[test]
fn a_pod_is_annotated_after_its_port_once_and_only_in_the_version_that_was_seen() {
    let mut cluster = Simulation::new(V4, [node(0)]);
    let mut pod = pod("a/p", "node0");
    pod["metadata"]["resourceVersion"] = "7".into();
    assert_eq!(body(cluster.put(pod), &pod_owner()), None);
    assert_eq!(object_to_write(&pod_owner(), cluster.inputs(), false), None);
    assert!(object_to_write(&pod_owner(), cluster.inputs(), true).is_some());

    cluster.commit(|_| true);
    let metadata = &body(&mut cluster, &pod_owner()).unwrap()["metadata"];
    assert_eq!(
        [&metadata["uid"], &metadata["resourceVersion"]],
        ["a/p", "7"]
    );
    let networks = metadata["annotations"][POD_NETWORKS].as_str().unwrap();
    assert!(
        networks.contains(r#""ip_addresses":["10.128.0.3/24"]"#),
        "{networks}"
    );

    cluster.annotate(|_| true);
    assert_eq!(body(&mut cluster, &pod_owner()), None);
    assert_eq!(object_to_write(&pod_owner(), cluster.inputs(), true), None);
}

#[test]
fn the_port_of_an_earlier_pod_with_the_name_does_not_count() {
    let mut cluster = Simulation::new(V4, [node(0), pod("a/p", "node0")]);
    cluster.commit(|_| true);
    let mut successor = pod("a/p", "node0");
    successor["metadata"]["uid"] = "another".into();
    assert_eq!(body(cluster.put(successor), &pod_owner()), None);
    cluster.commit(|_| true);
    assert_eq!(
        body(&mut cluster, &pod_owner()).unwrap()["metadata"]["uid"],
        "another"
    );
}

#[test]
fn other_networks_are_kept_and_a_malformed_annotation_is_never_overwritten() {
    let written = |annotation| {
        let mut cluster = Simulation::new(V4, [node(0)]);
        cluster
            .put(annotated(pod("a/p", "node0"), POD_NETWORKS, annotation))
            .plan();
        cluster.commit(|_| true);
        let body = body(&mut cluster, &pod_owner())?;
        let networks = body["metadata"]["annotations"][POD_NETWORKS].as_str();
        Some(serde_json::from_str::<Value>(networks.unwrap()).unwrap())
    };
    assert_eq!(
        written(r#"{"blue":{"x":1}}"#).unwrap()["blue"],
        json!({"x": 1})
    );
    assert_eq!(written("{"), None);
}

#[test]
fn a_windows_pod_waits_for_no_port_but_the_overlay_address_does() {
    let flags = format!("{V4} --enable-hybrid-overlay");
    let mut cluster = Simulation::new(&flags, [node(0)]);
    cluster.put(windows_node(0)).plan();
    cluster.annotate(|_| true);
    assert!(annotations(cluster.put(pod("a/p", "win0")), &pod_owner())[POD_NETWORKS].is_string());

    assert_eq!(body(&mut cluster, &node_owner()), None);
    cluster.commit(|_| true);
    assert_eq!(
        annotations(&mut cluster, &node_owner()),
        json!({HYBRID_ROUTER_IP: "10.128.0.3", HYBRID_ROUTER_MAC: "0a:58:0a:80:00:03"})
    );
}

#[test]
fn a_node_gets_its_allocation_and_is_declared_routed_only_once_that_is_recorded() {
    let mut cluster = Simulation::new(V4, []);
    let mut node = node(0);
    node["status"]["conditions"] =
        json!([{"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"}]);
    let first = body(cluster.put(node), &node_owner()).unwrap();
    assert_eq!(
        first["metadata"]["annotations"],
        json!({NODE_SUBNETS: r#"{"default":["10.128.0.0/24"]}"#, NODE_ID: "2", ALLOCATION_EPOCH: null})
    );
    assert_eq!(first.get("status"), None);

    cluster.annotate(|_| true);
    let second = body(&mut cluster, &node_owner()).unwrap();
    assert_eq!(second["status"]["conditions"][0]["status"], "False");
}

#[test]
fn a_node_that_turns_to_windows_loses_the_annotations_of_a_linux_node() {
    let mut cluster = Simulation::new(&format!("{V4} --enable-hybrid-overlay"), [node(0)]);
    let node = cluster.object("Node", "node0").unwrap();
    cluster.put(labelled(node, json!({"kubernetes.io/os": "windows"})));
    let annotations = annotations(&mut cluster, &node_owner());
    assert!(annotations[HYBRID_SUBNET].is_string());
    for key in [NODE_SUBNETS, NODE_ID] {
        assert_eq!(annotations.get(key), Some(&Value::Null), "{key}");
    }
}

#[test]
fn a_zones_controller_allocates_nothing_to_nodes() {
    let mut zone = Simulation::new("--init-ovnkube-controller=c --enable-interconnect", []);
    assert_eq!(body(zone.put(node(0)), &node_owner()), None);
}
