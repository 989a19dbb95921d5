//! Writes to Kubernetes objects, as data: annotations, statuses, finalizers and whole objects.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use smol_str::SmolStr;

use super::{
    AttachmentDefinition, CloudAddress, EgressFirewall, EgressIp, EgressQos, EgressService, Kind,
    NetworkQos, ObjectId, ObjectKey,
};

/// What should change in a Node or a Pod. The core and the features add to it, and it is sent as
/// one patch.
#[derive(Debug, Default)]
pub(crate) struct Edits {
    /// `None` removes an annotation.
    pub annotations: BTreeMap<&'static str, Option<String>>,
    /// `None` removes a label. Only a Node takes labels through its status.
    pub labels: BTreeMap<SmolStr, Option<SmolStr>>,
    /// Merged into the object's status.
    pub status: Option<Value>,
}

/// A write for one version of an object. The writer sends at most one for each version.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Patch {
    /// The URL path of the object, or of its collection if it is to be created.
    pub path: String,
    /// Empty for an object that is to be created.
    pub resource_version: SmolStr,
    pub method: PatchMethod,
    pub body: Value,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum PatchMethod {
    /// A strategic merge patch of the `status` subresource, which only built-in kinds accept.
    MergeStatus,
    /// A forced server-side apply to the `status` subresource.
    ApplyStatus {
        field_manager: SmolStr,
    },
    /// A JSON merge patch of the object itself.
    MergeObject,
    /// A JSON merge patch of the `status` subresource.
    MergeCustomStatus,
    Create,
    Delete,
}

impl Edits {
    /// `None` if nothing is to change. The patch fails if the object has changed since.
    pub fn into_patch<K: Kind>(self, object: &K) -> Option<Patch> {
        if self.annotations.is_empty() && self.labels.is_empty() && self.status.is_none() {
            return None;
        }
        let mut body = json!({"metadata": preconditions(object)});
        body["metadata"]["annotations"] = json!(self.annotations);
        if !self.labels.is_empty() {
            body["metadata"]["labels"] = json!(self.labels);
        }
        if let Some(status) = self.status {
            body["status"] = status;
        }
        Some(Patch::new(object, PatchMethod::MergeStatus, body))
    }
}

impl Patch {
    fn new<K: Kind>(object: &K, method: PatchMethod, body: Value) -> Self {
        Self {
            path: K::path(object.key()),
            resource_version: object.revision().resource_version.clone(),
            method,
            body,
        }
    }

    /// Merges `body` into the object, unless that has changed since.
    pub fn merge<K: Kind>(object: &K, mut body: Value) -> Self {
        let revision = object.revision();
        body["metadata"]["uid"] = json!(revision.uid);
        body["metadata"]["resourceVersion"] = json!(revision.resource_version);
        Self::new(object, PatchMethod::MergeObject, body)
    }

    /// Merges `status` into that of a custom resource, unless it has changed since.
    pub fn merge_custom_status<K: Kind>(object: &K, status: Value) -> Self {
        let body = json!({"metadata": preconditions(object), "status": status});
        Self::new(object, PatchMethod::MergeCustomStatus, body)
    }

    /// Creates the object `key` with the fields of `body`, unless it exists.
    pub fn create<K: Kind>(key: &ObjectKey, mut body: Value) -> Self {
        body["apiVersion"] = K::API_VERSION.into();
        body["kind"] = K::KIND.into();
        body["metadata"]["name"] = json!(key.name);
        Self {
            path: K::collection_path(&key.namespace),
            resource_version: SmolStr::default(),
            method: PatchMethod::Create,
            body,
        }
    }

    /// Deletes the object, unless it has changed since.
    pub fn delete<K: Kind>(object: &K) -> Self {
        let options = json!({"preconditions": preconditions(object)});
        Self::new(object, PatchMethod::Delete, options)
    }

    /// Makes `status` all that `field_manager` has in the object's status, and leaves the fields of
    /// other managers alone. It has no version precondition, so that zones do not conflict.
    pub fn apply_status<K: Kind>(object: &K, field_manager: &str, status: Value) -> Self {
        let body = json!({
            "apiVersion": K::API_VERSION,
            "kind": K::KIND,
            "metadata": {"name": object.key().name, "uid": object.revision().uid},
            "status": status,
        });
        let field_manager = field_manager.into();
        Self::new(object, PatchMethod::ApplyStatus { field_manager }, body)
    }

    /// Adds or removes one finalizer, unless `current` is already as wanted. The whole list is sent,
    /// with a version precondition, because an apply cannot remove what Go ovnkube added.
    pub fn finalizer<K: Kind>(
        object: &K,
        current: &[SmolStr],
        name: &str,
        is_wanted: bool,
    ) -> Option<Self> {
        if current.iter().any(|it| it == name) == is_wanted {
            return None;
        }
        let others = current.iter().map(SmolStr::as_str).filter(|it| *it != name);
        let mut body = json!({"metadata": preconditions(object)});
        body["metadata"]["finalizers"] = others.chain(is_wanted.then_some(name)).collect();
        Some(Self::new(object, PatchMethod::MergeObject, body))
    }
}

fn preconditions(object: &impl Kind) -> Value {
    let revision = object.revision();
    json!({"uid": revision.uid, "resourceVersion": revision.resource_version})
}

impl ObjectId {
    /// Whether egress traffic may be lost until it is written.
    pub fn is_on_a_fail_overs_path(&self) -> bool {
        [EgressIp::KIND, EgressService::KIND, CloudAddress::KIND].contains(&self.kind)
    }

    /// Whether its rows, and so its status, are those of its namespace's primary network.
    pub fn is_applied_on_primary_network(&self) -> bool {
        [EgressFirewall::KIND, EgressQos::KIND, NetworkQos::KIND].contains(&self.kind)
    }

    /// Pods wait for these kinds, so they are written before any other.
    pub fn is_on_a_pods_path(&self) -> bool {
        [
            super::Node::KIND,
            super::Pod::KIND,
            AttachmentDefinition::KIND,
        ]
        .contains(&self.kind)
    }
}
