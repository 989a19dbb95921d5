//! CloudPrivateIPConfigs. The test plays the cloud's controller, one step at a time.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::key_of;
use ovnkube_e2e::{ControlPlane, Kind, eventually, eventually_eq};
use serde_json::json;

use super::{cluster, egress_ip, holders, start, wait_for_holders, wait_for_rows};
use crate::expect::{add_pod, wait_for_event};

const V4: &str = "172.18.1.1";
const V6: &str = "fd00.0172.0018.0000.0000.0000.0001.0001";

/// Waits until the requests are these, each as `NAME OWNER NODE`.
fn wait_for_requests(plane: &ControlPlane, wanted: &[String]) -> Result<()> {
    eventually_eq("the requests to the cloud", wanted, || {
        let requests = plane.api.list(Kind::CLOUD_ADDRESS)?.into_iter().map(|it| {
            let owner = &it["metadata"]["annotations"]["k8s.ovn.org/egressip-owner-ref"];
            format!("{} {owner} {}", key_of(&it), it["spec"]["node"]).replace('"', "")
        });
        Ok(Vec::from_iter(requests))
    })
}

/// Like the cloud's controller, it holds the request with a finalizer, and reports on `spec.node`.
fn answer(plane: &ControlPlane, name: &str, assigned: &str, message: &str) -> Result<()> {
    let finalizer = json!({"metadata": {"finalizers": ["example.com/cloud"]}});
    let request = plane.api.patch(Kind::CLOUD_ADDRESS, name, &finalizer)?;
    let status = json!({"node": request["spec"]["node"], "conditions": [{
        "type": "Assigned",
        "status": assigned,
        "reason": "CloudResponse",
        "message": message,
        "observedGeneration": request["metadata"]["generation"],
        "lastTransitionTime": "2026-01-01T00:00:00Z",
    }]});
    plane
        .api
        .patch_status(Kind::CLOUD_ADDRESS, name, &status)
        .map(drop)
}

/// Waits for the request to be deleted, and lets it go.
fn release(plane: &ControlPlane, name: &str) -> Result<()> {
    eventually("the request to be deleted", || {
        let request = plane.api.get(Kind::CLOUD_ADDRESS, name)?;
        ensure!(request["metadata"]["deletionTimestamp"].is_string());
        Ok(())
    })?;
    let no_finalizer = json!({"metadata": {"finalizers": null}});
    plane
        .api
        .patch(Kind::CLOUD_ADDRESS, name, &no_finalizer)
        .map(drop)
}

#[test]
fn an_address_is_requested_moved_and_released_across_restarts() -> Result<()> {
    let (plane, mut nodes) = cluster(2)?;
    let offer = |node, capacity| {
        let subnets = json!({"ipv4": "172.18.0.0/16", "ipv6": "fd00:172:18::/64"});
        let interfaces = json!([{"interface": "eni-0", "ifaddr": subnets, "capacity": capacity}]);
        let key = "cloud.network.openshift.io/egress-ipconfig";
        (plane.api).annotate(Kind::NODE, node, key, Some(&interfaces.to_string()))
    };
    offer("node0", json!({"ipv4": 1, "ipv6": 1}))?;
    let mut controller = start(&plane, &nodes, &["--platform-type=AWS"])?;
    add_pod(&plane, "default/a", "node0")?;
    plane
        .api
        .create(&egress_ip("e", &[V4, "fd00:172:18::1:1"]))?;
    wait_for_requests(&plane, &[format!("{V4} e node0"), format!("{V6} e node0")])?;
    answer(&plane, V6, "False", "the subnet is full")?;
    let refusal = wait_for_event(&plane, Kind::EGRESS_IP, "e", "CloudAssignmentFailed")?;
    assert!(refusal.ends_with("the subnet is full"), "{refusal}");
    assert_eq!(holders(&plane)?.len(), 0);
    for name in [V4, V6] {
        answer(&plane, name, "True", "")?;
    }
    wait_for_holders(&plane, &["node0", "node0"])?;
    wait_for_rows(&plane, &plane.ovn)?;
    plane.api.create(&egress_ip("more", &["172.18.1.2"]))?;
    wait_for_event(&plane, Kind::EGRESS_IP, "more", "UnassignedRequest")?;
    offer("node1", json!({"ip": 2}))?;
    eventually_eq("a request for the second interface", 1, || {
        Ok(plane
            .api
            .list(Kind::CLOUD_ADDRESS)?
            .iter()
            .filter(|it| it["spec"]["node"] == "node1")
            .count())
    })?;
    plane.api.delete(Kind::EGRESS_IP, "more")?;
    wait_for_requests(&plane, &[format!("{V4} e node0"), format!("{V6} e node0")])?;

    // The cloud finishes the move while no controller runs, and one address leaves the spec.
    nodes.silence(0)?;
    wait_for_requests(&plane, &[format!("{V4} e node1"), format!("{V6} e node1")])?;
    wait_for_holders(&plane, &[])?;
    controller.kill()?;
    nodes.revive(0);
    answer(&plane, V4, "True", "")?;
    plane
        .api
        .patch(Kind::EGRESS_IP, "e", &json!({"spec": {"egressIPs": [V4]}}))?;
    controller.restart()?;
    wait_for_holders(&plane, &["node1"])?;
    release(&plane, V6)?;

    plane.api.delete(Kind::EGRESS_IP, "e")?;
    plane.api.create(&egress_ip("heir", &[V4]))?;
    release(&plane, V4)?;
    eventually("the heir's request", || answer(&plane, V4, "True", ""))?;
    eventually_eq("the heir's address", 1, || Ok(holders(&plane)?.len()))
}
