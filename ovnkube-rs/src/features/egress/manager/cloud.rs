//! In a cloud, a node can use an address only once a CloudPrivateIPConfig has had it routed there.

use std::net::IpAddr;

use serde_json::json;

use super::Obstacle;
use super::assignment::Assignments;
use crate::objects::cloud_address::{CloudAnswer, OWNER};
use crate::objects::cluster::Cluster;
use crate::objects::patch::Patch;
use crate::objects::{CloudAddress, EgressIp, ObjectKey};

pub(super) fn request_for(address: IpAddr, cluster: &Cluster) -> Option<&CloudAddress> {
    cluster.cloud_addresses.get(&CloudAddress::key_of(address))
}

/// The request for `address`, if it is this object's and stands.
pub(super) fn request_of<'a>(
    object: &EgressIp,
    address: IpAddr,
    cluster: &'a Cluster,
) -> Option<&'a CloudAddress> {
    request_for(address, cluster)
        .filter(|it| it.owner.as_ref() == Some(object.name()) && !it.is_being_deleted)
}

/// `None` once the cloud routes `address` to `node`.
pub(super) fn obstacle(
    object: &EgressIp,
    address: IpAddr,
    node: &str,
    cluster: &Cluster,
) -> Option<Obstacle> {
    let request = request_of(object, address, cluster).filter(|it| it.node == node);
    match request.map(|it| &it.answer) {
        Some(CloudAnswer::Assigned) => None,
        Some(CloudAnswer::Refused(cause)) => Some(Obstacle::new(
            "CloudAssignmentFailed",
            format!("{address} is not assigned: the cloud refused it for node {node}: {cause}"),
        )),
        Some(CloudAnswer::Pending) | None => Some(Obstacle::waiting(format!(
            "{address} waits for the cloud to route it to node {node}; see CloudPrivateIPConfig {}",
            CloudAddress::key_of(address)
        ))),
    }
}

/// The write that the CloudPrivateIPConfig `key` needs. One that passes to another object is deleted
/// and made again.
pub(super) fn request(
    key: &ObjectKey,
    assignments: &Assignments,
    cluster: &Cluster,
) -> Option<Patch> {
    let address = CloudAddress::address_of(key)?;
    let wanted = (assignments.owner(address))
        .and_then(|owner| Some((owner, assignments.slot(owner, address)?.node.as_ref()?)));
    let Some(existing) = cluster.cloud_addresses.get(key) else {
        let (owner, node) = wanted?;
        let body = json!({"metadata": {"annotations": {OWNER: owner}}, "spec": {"node": node}});
        return Some(Patch::create::<CloudAddress>(key, body));
    };
    let recorded_owner = existing.owner.as_ref();
    let recorded_owner = recorded_owner.filter(|_| !existing.is_being_deleted)?;
    match wanted.filter(|(owner, _)| *owner == recorded_owner) {
        Some((_, node)) if *node == existing.node => None,
        Some((_, node)) => Some(Patch::merge(existing, json!({"spec": {"node": node}}))),
        None => Some(Patch::delete(existing)),
    }
}
