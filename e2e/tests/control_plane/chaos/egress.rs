//! EgressIPs that contend for a few addresses, on the two nodes that are always there.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use fastrand::Rng;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Kind, eventually, members};
use serde_json::{Value, json};

use crate::egress::nodes::{egress_node, on_loopback};
use crate::egress::{egress_ip, holders, translators};

/// No object ever has more than the two nodes can hold.
const ADDRESSES: [&[&str]; 5] = [
    &["172.18.1.1"],
    &["172.18.1.2"],
    &["172.18.1.1", "172.18.1.2"],
    &["172.18.1.2", "fd00:172:18::1:1"],
    &["fd00:172:18::1:1"],
];

/// Makes egress nodes of `node0` and `node1`, and adds an object that stays.
pub fn populate(plane: &ControlPlane) -> Result<()> {
    for index in 0..2 {
        let name = format!("node{index}");
        (plane.api).patch_status(Kind::NODE, &name, &on_loopback(index)["status"])?;
        let labels = egress_node(plane, index)["metadata"]["labels"].take();
        (plane.api).patch(Kind::NODE, &name, &json!({"metadata": {"labels": labels}}))?;
    }
    let lasting = egress_ip("lasting", &["172.18.1.9", "fd00:172:18::1:9"]);
    plane.api.create(&for_pods_of(lasting, "db"))?;
    wait_until_served(plane, None)
}

/// A node that is not ready is no witness, and so is sent no probe. These nodes' addresses are not
/// on loopback.
pub fn unprobed(node: Value) -> Value {
    node.with(json!({"status": {"conditions": null}}))
}

fn for_pods_of(object: Value, app: &str) -> Value {
    object.with(json!({"spec": {"podSelector": objects::app(app)}}))
}

pub fn step(plane: &ControlPlane, rng: &mut Rng) -> Result<()> {
    let name = format!("egress-{}", rng.u8(..3));
    let object = egress_ip(&name, ADDRESSES[rng.usize(..ADDRESSES.len())]);
    let (mut object, deletes) = (for_pods_of(object, "other"), rng.u8(..3) == 0);
    match plane.api.find(Kind::EGRESS_IP, &name)? {
        Some(_) if deletes => plane.api.delete(Kind::EGRESS_IP, &name),
        _ => (plane
            .api
            .put_spec(Kind::EGRESS_IP, &name, object["spec"].take()))
        .map(drop),
    }
}

/// Waits until the rows agree with the statuses, and every address has a node. While a node is
/// `dead`, none may be on that one instead, and some may have no node.
pub fn wait_until_served(plane: &ControlPlane, dead: Option<&str>) -> Result<()> {
    eventually("every egress address to be served", || {
        let objects = plane.api.list(Kind::EGRESS_IP)?;
        let requested = objects
            .iter()
            .flat_map(|it| members(&it["spec"]["egressIPs"]));
        let requested = BTreeSet::from_iter(requested.filter_map(Value::as_str));
        let holders = holders(plane)?;
        let is_placed = match dead {
            Some(dead) => {
                holders.contains_key("172.18.1.9") && holders.values().all(|it| it != dead)
            }
            None => holders.keys().eq(&requested),
        };
        ensure!(is_placed, "{requested:?} are on {holders:?}");
        let rows = translators(&plane.ovn.dump()?)?;
        ensure!(
            rows == holders,
            "the rows have {rows:?}, and the statuses {holders:?}"
        );
        let is_marked =
            |it: &Value| it["metadata"]["annotations"]["k8s.ovn.org/egressip-mark"].is_string();
        ensure!(objects.iter().all(is_marked), "a mark is missing");
        Ok(())
    })
}
