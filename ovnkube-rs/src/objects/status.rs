//! The status of a custom resource, in which each zone has an entry.

use serde::Deserialize;
use smol_str::SmolStr;

/// A kind uses either `conditions` or `messages`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub conditions: Vec<Condition>,
    pub messages: Vec<SmolStr>,
    /// What the cluster manager makes of all zones' entries.
    #[serde(rename = "status")]
    pub summary: Option<SmolStr>,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Condition {
    pub r#type: SmolStr,
    pub status: SmolStr,
    pub message: SmolStr,
    pub observed_generation: i64,
}

impl Status {
    /// Whether no controller has reported on the object.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
