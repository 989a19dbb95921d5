//! The objects as they would be after the writes that a controller makes before it builds rows.

use serde::Deserialize;
use serde_json::json;
use smol_str::SmolStr;

use crate::features::Model;
use crate::ipam::ExistingPorts;
use crate::objects::cluster::ClusterChange;
use crate::objects::patch::PatchMethod;
use crate::objects::store::Change;
use crate::objects::user_defined_network::{Declaration, FINALIZER};
use crate::objects::{
    AttachmentDefinition, ClusterUserDefinedNetwork, Node, ObjectId, ObjectKey, Pod,
    UserDefinedNetwork,
};

/// `None` if no such write is due. Each result is closer to the end, so repeating this ends.
pub(super) fn written(
    model: &Model,
    object: &ObjectId,
    ports: &impl ExistingPorts,
) -> Option<ClusterChange> {
    let cluster = model.inputs().cluster;
    if let Some(key) = object.key_of::<Node>() {
        let patch = model.patch_for(object, ports)?;
        let edits = Deserialize::deserialize(&patch.body["metadata"]["annotations"]).ok()?;
        Some(Change::Applied(cluster.nodes.get(key)?.with_allocation(&edits)?).into())
    } else if let Some(key) = object.key_of::<Pod>() {
        Some(Change::Applied(attached_pod(model, key)?).into())
    } else if let Some(key) = object.key_of::<UserDefinedNetwork>() {
        let mut network = cluster.user_defined_networks.get(key)?.clone();
        protect(&mut network.declaration).then(|| Change::Applied(network).into())
    } else if let Some(key) = object.key_of::<ClusterUserDefinedNetwork>() {
        let mut network = cluster.cluster_networks.get(key)?.clone();
        protect(&mut network.declaration).then(|| Change::Applied(network).into())
    } else {
        let key = object.key_of::<AttachmentDefinition>()?;
        let patch = model.patch_for(object, ports)?;
        if patch.method == PatchMethod::Create {
            return ClusterChange::applied(&patch.body).ok()?;
        }
        let old = cluster.attachment_definitions.get(key)?;
        let mut new = old.clone();
        for (name, value) in patch.body["metadata"]["annotations"].as_object()? {
            (new.annotations).extend(
                value
                    .as_str()
                    .map(|it| (SmolStr::new(name), SmolStr::new(it))),
            );
        }
        (new.recorded_id() != old.recorded_id()).then(|| Change::Applied(new).into())
    }
}

/// Adds the finalizer, and says whether it was missing.
fn protect(Declaration { lifecycle, .. }: &mut Declaration) -> bool {
    let is_missing = !lifecycle.is_deleted && !lifecycle.has_finalizer(FINALIZER);
    (lifecycle.finalizers).extend(is_missing.then(|| SmolStr::new(FINALIZER)));
    is_missing
}

/// The pod with what the other networks offer it.
fn attached_pod(model: &Model, key: &ObjectKey) -> Option<Pod> {
    let pod = model.inputs().cluster.pods.get(key)?;
    // A pod that asks for nothing by name has no record of attachments yet.
    let blank = || {
        let annotations = json!({"k8s.v1.cni.cncf.io/networks": ""});
        Pod::deserialize(json!({"metadata": {"annotations": annotations}}))
            .ok()?
            .attachments
    };
    let mut attachments = pod.attachments.clone().or_else(blank)?;
    for inputs in model.inputs_of_pod(key) {
        let all = inputs.attachments_of(pod).iter();
        for attachment in all.filter(|it| it.recorded().is_none() && inputs.allocates_for(pod)) {
            if let Ok(lease) = &attachment.outcome {
                let key = &attachment.request.key;
                attachments
                    .confirmed
                    .insert(key.clone(), lease.grant.clone());
                let definition = &attachment.request.definition;
                let joined = inputs.catalog.joined_network(definition, inputs.network);
                attachments.confirmed_networks.insert(key.clone(), joined);
            }
        }
    }
    if attachments.confirmed.is_empty() {
        return None;
    }
    let mut attached = pod.clone();
    attached.attachments = Some(attachments);
    (attached != *pod).then_some(attached)
}
