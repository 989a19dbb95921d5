//! Random changes to the cluster. They use few names, so that each name is often reused.

use anyhow::Result;
use fastrand::Rng;
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::{ControlPlane, Kind};
use serde_json::{Value, json};

use super::egress::unprobed;
use crate::sample_cluster::{GUARDED, allow, labelled_pod};

/// The nodes that come and go.
pub const TRANSIENT_NODES: [&str; 2] = ["node2", "node3"];
const ADDRESSES_A_NODE: usize = 12;

pub fn step(plane: &ControlPlane, rng: &mut Rng) -> Result<()> {
    let api = &plane.api;
    let namespace = ["default", GUARDED][rng.usize(..2)];
    let app = ["web", "db", "other"][rng.usize(..3)];
    let (number, node) = (rng.u8(..5), rng.u16(..4));
    let toggle = |kind: Kind, object: Value| match api.find(kind, &key_of(&object))? {
        Some(_) => api.delete(kind, &key_of(&object)),
        None => api.create(&object).map(drop),
    };
    let pod = format!("{namespace}/pod-{number}");
    match rng.u8(..12) {
        // A pod is created, deleted, or replaced under its name.
        0..6 => {
            let (existed, replace) = (api.find(Kind::POD, &pod)?.is_some(), rng.bool());
            if existed {
                api.delete(Kind::POD, &pod)?;
            }
            if !existed || replace {
                create_pod(plane, &pod, node, app)?;
            }
        }
        6 => {
            if api.find(Kind::POD, &pod)?.is_some() {
                api.patch(
                    Kind::POD,
                    &pod,
                    &json!({"metadata": {"labels": {"app": app}}}),
                )?;
            }
        }
        7 => {
            let service = objects::service(
                &format!("default/service-{number}"),
                &[&format!("172.30.0.2{number}")],
            );
            let kind = ["ClusterIP", "NodePort"][rng.usize(..2)];
            toggle(Kind::SERVICE, service.with(json!({"spec": {"type": kind}})))?;
        }
        8 => {
            let (name, backend) = (
                format!("service-{number}"),
                format!("10.128.0.{}", rng.u8(3..15)),
            );
            toggle(
                Kind::ENDPOINT_SLICE,
                objects::endpoint_slice(&format!("default/{name}"), &name, &[backend]),
            )?;
        }
        9 | 10 => toggle(
            Kind::NETWORK_POLICY,
            allow(&format!("{namespace}/policy-{}", number % 2), app),
        )?,
        _ => {
            let name = TRANSIENT_NODES[usize::from(node % 2)];
            delete_pods_on(plane, name)?;
            toggle(
                Kind::NODE,
                unprobed(objects::node(name, 2 + node % 2, plane.families)),
            )?;
        }
    }
    Ok(())
}

/// On the node with this number, or on a lasting one in its place, unless that has no address left.
pub fn create_pod(plane: &ControlPlane, key: &str, node: u16, app: &str) -> Result<()> {
    let api = &plane.api;
    let present = api.find(Kind::NODE, &format!("node{node}"))?.is_some();
    let node = format!("node{}", if present { node } else { node % 2 });
    let pods = api.list(Kind::POD)?;
    if pods
        .iter()
        .filter(|it| it["spec"]["nodeName"] == *node)
        .count()
        < ADDRESSES_A_NODE
    {
        api.create(&labelled_pod(key, &node, app))?;
    }
    Ok(())
}

pub fn delete_pods_on(plane: &ControlPlane, node: &str) -> Result<()> {
    let pods = plane.api.list(Kind::POD)?;
    let mut on_node = pods.iter().filter(|pod| pod["spec"]["nodeName"] == node);
    on_node.try_for_each(|pod| plane.api.delete(Kind::POD, &key_of(pod)))
}
