//! The pod condition that says why attachments are refused, so that the node's ADD can say it too.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use smol_str::SmolStr;

use crate::objects::pod_status::{PodStatus, condition};

const CONDITION: &str = "k8s.ovn.org/AttachmentsRefused";

/// Each cause, by attachment key.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Refusals(pub BTreeMap<SmolStr, String>);

impl Refusals {
    pub(super) fn read(status: &PodStatus, uid: &str) -> Self {
        let message = status.message_for(CONDITION, uid);
        Self((message.and_then(|it| serde_json::from_str(it).ok())).unwrap_or_default())
    }

    pub fn to_condition(&self, uid: &str) -> Value {
        let status = if self.0.is_empty() { "False" } else { "True" };
        condition(CONDITION, status, &json!(self.0).to_string(), uid)
    }
}
