//! Labels and annotations that ask for a feature which only Go ovnkube has.

use super::Inputs;
use crate::objects::Pod;
use crate::objects::warning::Warning;

const REASON: &str = "UnsupportedFeature";
const USE_A_POLICY: &str = "is not applied; use an AdminPolicyBasedExternalRoute";

pub(super) fn pod_warnings(pod: &Pod) -> impl Iterator<Item = Warning> {
    let messages = [
        (pod.names_routed_namespaces)
            .then(|| format!("the annotation k8s.ovn.org/routing-namespaces {USE_A_POLICY}")),
        (pod.is_migratable).then(|| {
            "the default network has no live migration; this machine gets another address if it moves".into()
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
