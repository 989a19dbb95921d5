//! The parts of `metadata` that say who owns an object, and what keeps it from going.

use serde_json::Value;
use smol_str::SmolStr;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Lifecycle {
    pub finalizers: Vec<SmolStr>,
    /// It has been deleted, and stays only for its finalizers.
    pub is_deleted: bool,
    /// The kind, the name and the UID of the owner that controls it.
    pub controller: Option<[SmolStr; 3]>,
}

impl Lifecycle {
    pub fn read(metadata: &Value) -> Self {
        let list = |field: &str| metadata[field].as_array().into_iter().flatten();
        let finalizers = list("finalizers").filter_map(Value::as_str);
        let controller = list("ownerReferences").find(|it| it["controller"] == true);
        Self {
            finalizers: finalizers.map(SmolStr::from).collect(),
            is_deleted: !metadata["deletionTimestamp"].is_null(),
            controller: controller.map(|owner| {
                ["kind", "name", "uid"].map(|it| owner[it].as_str().unwrap_or_default().into())
            }),
        }
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers.iter().any(|it| it == name)
    }
}
