//! The annotation in which Multus lists a pod's interfaces, written for a cluster that has no Multus.

use ipnetwork::IpNetwork;
use ovnkube_cni::{Code, Error};
use serde_json::{Value, json};

use super::attachments::with_retries;
use super::interface::{PRIMARY_INTERFACE, PodInterface};
use crate::node::linux::Agent;
use crate::node::pods::Pod;
use crate::report::Report;

pub(super) const NETWORK_STATUS: &str = "k8s.v1.cni.cncf.io/network-status";

/// `interfaces` are all of the pod's, the default network's first.
pub(super) async fn write(
    agent: &Agent,
    pod: &Pod,
    interfaces: &[PodInterface],
) -> Result<(), Error> {
    let has_primary = interfaces.iter().any(|it| it.name() == PRIMARY_INTERFACE);
    let elements = interfaces.iter().map(|interface| {
        let is_primary = interface.name() == PRIMARY_INTERFACE;
        let key = interface.key.as_deref().filter(|_| !is_primary);
        // A definition's further uses have a number after its name.
        let definition = key.map(|key| Vec::from_iter(key.split('/').take(2)).join("/"));
        let mut element = json!({
            "name": definition.as_deref().unwrap_or("ovn-kubernetes"),
            "interface": interface.name(),
            "mac": interface.mac.to_string(),
            "mtu": interface.mtu,
            "dns": {},
        });
        if !interface.addresses.is_empty() {
            element["ips"] = json!(Vec::from_iter(
                interface.addresses.iter().map(IpNetwork::ip)
            ));
        }
        if key.is_none() && is_primary == has_primary {
            element["default"] = true.into();
        }
        element
    });
    let annotations = json!({NETWORK_STATUS: Value::from_iter(elements).to_string()});
    let patch = json!({"metadata": {"uid": pod.revision.uid, "annotations": annotations}});
    let written = with_retries(|| agent.api.patch_status::<Pod>(&pod.key, &patch)).await;
    written.map_err(|error| {
        let message = format!("cannot write {NETWORK_STATUS}: {}", Report(&error));
        Error::new(Code::TRY_AGAIN, message)
    })
}
