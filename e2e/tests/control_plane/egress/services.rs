//! An EgressService's host, in its status and in a Node's label.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::{ControlPlane, Kind, eventually};
use serde_json::json;

use super::{FEATURES, cluster, start};
use crate::commands;
use crate::expect::wait_for_event;

const LABEL: &str = "egress-service.k8s.ovn.org/default-web";
const KEY: &str = "default/web";

/// Waits until the status names `host`, and the label is on that node if it is one. It fails at
/// once if two nodes have the label.
fn wait_for_host(plane: &ControlPlane, host: &str) -> Result<()> {
    eventually("the host and its label", || {
        let mut nodes = plane.api.list(Kind::NODE)?;
        nodes.retain(|node| node["metadata"]["labels"][LABEL] == "");
        let labelled = Vec::from_iter(nodes.iter().map(key_of));
        assert!(labelled.len() < 2, "{labelled:?} have the label");
        let found = plane.api.get(Kind::EGRESS_SERVICE, KEY)?["status"]["host"].take();
        let wanted = Vec::from_iter(host.starts_with("node").then_some(host));
        ensure!(
            found == host && labelled == wanted,
            "{found}, and {labelled:?} is labelled"
        );
        Ok(())
    })
}

#[test]
fn a_host_is_kept_until_it_falls_silent_or_no_longer_fits() -> Result<()> {
    let (plane, mut nodes) = cluster(3)?;
    let api = &plane.api;
    let balanced = json!({"spec": {"type": "LoadBalancer"}});
    api.create(&objects::service(KEY, &["172.30.0.10"]).with(balanced))?;
    let ingress = json!({"loadBalancer": {"ingress": [{"ip": "198.51.100.7"}]}});
    api.patch_status(Kind::SERVICE, KEY, &ingress)?;
    // As Go ovnkube leaves it, had it died before it removed an earlier host's label.
    api.put_spec(Kind::EGRESS_SERVICE, KEY, json!({}))?;
    api.patch_status(Kind::EGRESS_SERVICE, KEY, &json!({"host": "node2"}))?;
    api.patch(
        Kind::NODE,
        "node1",
        &json!({"metadata": {"labels": {LABEL: ""}}}),
    )?;
    let _controller = start(&plane, &nodes, &[])?;
    wait_for_host(&plane, "node2")?;

    let not_on = |node| {
        api.patch(
            Kind::NODE,
            node,
            &json!({"metadata": {"labels": {"barred": ""}}}),
        )
    };
    not_on("node1")?;
    let selector = json!({"matchExpressions": [{"key": "barred", "operator": "DoesNotExist"}]});
    api.put_spec(Kind::EGRESS_SERVICE, KEY, json!({"nodeSelector": selector}))?;
    nodes.silence(2)?;
    wait_for_host(&plane, "node0")?;
    let status = commands::json(&plane, &format!("status {}", FEATURES.join(" ")), 1)?;
    assert_eq!(
        status["egressServices"],
        json!([{"object": KEY, "host": "node0", "problem": null}])
    );
    not_on("node0")?;
    wait_for_host(&plane, "")?;
    wait_for_event(&plane, Kind::EGRESS_SERVICE, KEY, "NoMatchingNodeFound")?;
    nodes.revive(2);
    wait_for_host(&plane, "node2")?;

    let endpoint = json!({"endpoints": [{"addresses": ["10.128.0.3"], "nodeName": "node0"}]});
    api.create(&objects::endpoint_slice(KEY, "web", &["10.128.0.3"]).with(endpoint))?;
    api.put_spec(
        Kind::EGRESS_SERVICE,
        KEY,
        json!({"sourceIPBy": "Network", "network": "100"}),
    )?;
    wait_for_host(&plane, "ALL")?;
    wait_for_event(&plane, Kind::EGRESS_SERVICE, KEY, "UnsupportedGatewayMode").map(drop)
}
