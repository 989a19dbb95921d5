//! Tells a slip in a manifest's `kind` or `apiVersion` from an object of some other kind. An API
//! server would refuse the first, and passing over it could change a verdict.

use strsim::osa_distance;

use super::cluster::ClusterChange;

/// The kinds that stand for pods in any API group, and where each has its pod template.
pub(crate) const WORKLOADS: [(&str, &str); 7] = [
    ("Deployment", "/spec/template"),
    ("StatefulSet", "/spec/template"),
    ("DaemonSet", "/spec/template"),
    ("ReplicaSet", "/spec/template"),
    ("ReplicationController", "/spec/template"),
    ("Job", "/spec/template"),
    ("CronJob", "/spec/jobTemplate/spec/template"),
];

/// Fails for a near miss of a kind that we read.
pub(crate) fn check(api_version: &str, kind: &str) -> Result<(), String> {
    if ClusterChange::KINDS.contains(&(kind, api_version))
        || WORKLOADS.iter().any(|it| it.0 == kind)
    {
        return Ok(());
    }
    if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return Err(format!(
            "kind {kind:?} may hold only ASCII letters, digits and hyphens"
        ));
    }
    let resembles = |known: &str| {
        let distance = osa_distance(&kind.to_lowercase(), &known.to_lowercase());
        distance <= (known.len() / 4).max(1)
    };
    // Another project's group has a dot, and may use any kind.
    let group = api_version.split_once('/').map_or("", |(group, _)| group);
    let is_built_in = !group.contains('.');
    for &(known, version) in ClusterChange::KINDS {
        let same_group = (version.split_once('/'))
            .is_some_and(|(own, _)| osa_distance(own, &group.to_lowercase()) <= 2);
        if resembles(known) && (is_built_in || same_group) {
            return Err(format!(
                "there is no kind {kind:?} in {api_version:?}; write kind: {known} and apiVersion: {version}"
            ));
        }
    }
    match WORKLOADS.iter().find(|it| is_built_in && resembles(it.0)) {
        Some((known, _)) => Err(format!("there is no kind {kind:?}; write kind: {known}")),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::check;

    #[test]
    fn a_near_miss_is_an_error_and_another_kind_is_not() {
        for (version, kind) in [
            ("v1", "NAMESPACE"),
            ("v1", "Namespace."),
            ("v1", "Ｎａｍｅｓｐａｃｅ"),
            ("v1", "Serivce"),
            ("v1", "pods"),
            ("V1", "Pod"),
            ("v1", "NetworkPolicy"),
            ("apps/v1", "Statefulset"),
            ("networking.k8s.io/v1", "NetworkPolicies"),
            ("networking.k8s.io/v1beta1", "NetworkPolicy"),
            ("networking.k8s.io", "NetworkPolicy"),
            ("networking.k8.io/v1", "NetworkPolicy"),
            ("policy.networking.k8s.io/v1alpha1", "ClusterNetworkPolicy"),
            ("k8s.ovn.org/v1", "EgressFireWall"),
        ] {
            assert!(check(version, kind).is_err(), "{version} {kind}");
        }
        for (version, kind) in [
            ("v1", "Node"),
            ("v1", "Endpoints"),
            ("v1", "Secret"),
            ("v1", "ServiceAccount"),
            ("v1", "PodTemplate"),
            ("batch/v1beta1", "CronJob"),
            ("networking.k8s.io/v1", "ServiceCIDR"),
            ("policy.networking.k8s.io/v1alpha1", "AdminNetworkPolicy"),
            ("projectcalico.org/v3", "NetworkPolicy"),
            ("serving.knative.dev/v1", "Service"),
            ("longhorn.io/v1beta2", "Node"),
            ("crd.antrea.io/v1beta1", "ClusterNetworkPolicy"),
            ("k8s.ovn.org/v1", "RouteAdvertisements"),
        ] {
            assert_eq!(check(version, kind), Ok(()));
        }
    }
}
