//! Labels and annotations that ask for a feature which only Go ovnkube has.

use super::Inputs;
use crate::objects::warning::Warning;
use crate::objects::{Namespace, Pod};

const REASON: &str = "UnsupportedFeature";
const USE_A_POLICY: &str = "is not applied; use an AdminPolicyBasedExternalRoute";
pub(super) const NO_OWN_NETWORK: &str = "its namespace asks for a user-defined network, which \
    ovnkube-rs does not have; run it in a namespace without that label";

/// Whether a new pod must be kept off the default network, where it would not be isolated as its
/// namespace asks.
pub(super) fn needs_own_network(inputs: Inputs, pod: &Pod) -> bool {
    pod.proven_ips().is_empty()
        && (inputs.cluster.namespace(&pod.key.namespace)).is_some_and(Namespace::wants_own_network)
        && inputs.config.has_gate("enable-network-segmentation")
}

pub(super) fn pod_warnings(inputs: Inputs, pod: &Pod) -> impl Iterator<Item = Warning> {
    let messages = [
        needs_own_network(inputs, pod).then(|| NO_OWN_NETWORK.to_owned()),
        (pod.names_routed_namespaces)
            .then(|| format!("the annotation k8s.ovn.org/routing-namespaces {USE_A_POLICY}")),
        (pod.is_migratable).then(|| {
            "ovnkube-rs has no live migration; this machine gets another address if it moves".into()
        }),
    ];
    (messages.into_iter().flatten()).map(move |message| Warning::about(pod, REASON, message))
}

pub(super) fn namespace_warnings(inputs: Inputs<'_>) -> impl Iterator<Item = Warning> {
    let annotated = (inputs.cluster.namespaces.iter()).filter(|it| it.names_gateways);
    annotated.map(|namespace| {
        let message = format!("the annotation k8s.ovn.org/routing-external-gws {USE_A_POLICY}");
        Warning::about(namespace, REASON, message)
    })
}
