//! Records in a pod why it does not get an attachment.
//!
//! The pod's zone says that it may not join a network, and whoever allocates on a network says that
//! nothing is free there. Each keeps the other's entries.

use serde_json::{Value, json};

use crate::objects::Pod;
use crate::objects::patch::Edits;
use crate::objects::pod_attachments::Refusals;
use crate::topology::Inputs;

/// What `pod` should record, if that differs. Each of `networks` corrects the entries that are its own.
pub(super) fn due<'a>(
    pod: &Pod,
    networks: impl IntoIterator<Item = Inputs<'a>>,
) -> Option<Refusals> {
    let own = pod.attachments.as_deref();
    let recorded = own.map(|it| it.refusals.clone()).unwrap_or_default();
    let mut due = recorded.clone();
    for inputs in networks {
        let config = inputs.config;
        // Go ovnkube's webhook lets a node's identity write no condition.
        if config.node_identity.is_some() || !config.networks.multi_network {
            return None;
        }
        let mut causes = Vec::new();
        if !inputs.network.is_default() {
            let attachments = inputs.attachments_of(pod).iter();
            for attachment in attachments.filter(|_| inputs.allocates_for(pod)) {
                let problem = (attachment.outcome.as_ref().err()).filter(|it| !it.is_pending());
                causes.push((
                    attachment.request.key.clone(),
                    problem.map(ToString::to_string),
                ));
            }
        } else if inputs.local_node(&pod.node).is_some() {
            let mut wanted = inputs.catalog.attachments_of(pod, inputs.cluster, config);
            wanted.retain(|it| !matches!(it.network, Ok(Some(_))));
            causes.extend(
                wanted
                    .into_iter()
                    .map(|it| (it.request.key, it.network.err())),
            );
        }
        for (key, cause) in causes {
            // ADD does not wait for what is granted, so a running pod needs no write.
            match cause.filter(|_| own.is_none_or(|it| it.grant(&key, config).is_none())) {
                Some(cause) => due.0.insert(key, cause),
                None => due.0.remove(&key),
            };
        }
    }
    (due != recorded).then_some(due)
}

pub(super) fn add<'a>(edits: &mut Edits, pod: &Pod, default: Inputs<'a>, networks: &[Inputs<'a>]) {
    if let Some(refusals) = due(pod, networks.iter().copied().chain([default])) {
        add_condition(edits, refusals.to_condition(&pod.revision.uid));
    }
}

pub(super) fn add_condition(edits: &mut Edits, condition: Value) {
    let status = (edits.status).get_or_insert_with(|| json!({"conditions": []}));
    if let Value::Array(conditions) = &mut status["conditions"] {
        conditions.push(condition);
    }
}
