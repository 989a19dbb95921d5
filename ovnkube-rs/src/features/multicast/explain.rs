//! Whether a flow to a multicast group may be sent.

use super::is_enabled;
use crate::model::explain::{Explanation, Flow};

/// `None` for a flow that multicast's ACLs do not decide.
pub(crate) fn evaluate(context: &mut Explanation, flow: Flow) -> Option<bool> {
    flow.destination.address.filter(|it| it.is_multicast())?;
    if !context.config.features.multicast {
        context.notes.insert(
            "Without --enable-multicast, multicast stays on the sender's node, and each listener's \
             ingress policies apply. If the controller has that flag, give it here too."
                .to_owned(),
        );
        return None;
    }
    let namespace = flow.source.pod().map(|pod| &pod.key.namespace);
    let namespace = namespace.filter(|it| is_enabled(context.cluster, it));
    context.notes.extend(namespace.map(|namespace| {
        format!(
            "Enabled multicast bypasses NetworkPolicy: every pod of {namespace} that joins the \
             group receives it, unless an Admin tier rule denies that. Other namespaces do not."
        )
    }));
    Some(namespace.is_some())
}
