//! A write to a Node or a Pod, as data.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use smol_str::SmolStr;

use super::Kind;

/// What should change in one object. The core and the features add to it, and it is sent as one patch.
#[derive(Debug, Default)]
pub(crate) struct Edits {
    /// `None` removes an annotation.
    pub annotations: BTreeMap<&'static str, Option<String>>,
    /// Merged into the object's status.
    pub status: Option<Value>,
}

/// A patch that applies only to the version of the object that it was made for.
pub(crate) struct Patch {
    pub path: String,
    pub resource_version: SmolStr,
    pub body: Value,
}

impl Edits {
    /// `None` if nothing is to change.
    pub fn into_patch<K: Kind>(self, object: &K) -> Option<Patch> {
        if self.annotations.is_empty() && self.status.is_none() {
            return None;
        }
        let revision = object.revision();
        let mut body = json!({"metadata": {
            "uid": revision.uid,
            "resourceVersion": revision.resource_version,
            "annotations": self.annotations,
        }});
        if let Some(status) = self.status {
            body["status"] = status;
        }
        Some(Patch {
            path: K::path(object.key()),
            resource_version: revision.resource_version.clone(),
            body,
        })
    }
}
