//! Cluster DNS: a pod in `kube-system` that runs `lab dns`, behind the Service `kube-dns`.

use std::net::IpAddr;

use anyhow::Result;
use serde_json::json;

use super::{IMAGE, Lab, kubernetes};
use crate::Kind;
use crate::objects::{With, named};
use crate::programs::built;

/// The domain under which Services have their names.
pub const CLUSTER_DOMAIN: &str = "cluster.local";

const KEY: &str = "kube-system/kube-dns";
const RBAC: &str = "rbac.authorization.k8s.io/v1";

/// The cluster IPs of `kube-dns`, where kubeadm would put them.
pub(super) fn addresses(lab: &Lab) -> Result<Vec<IpAddr>> {
    kubernetes::service_addresses(lab, 10)
}

/// Deploys the DNS server with CoreDNS's labels, so that the usual network policies for DNS apply.
pub(super) fn deploy(lab: &Lab) -> Result<()> {
    let labels = json!({"k8s-app": "kube-dns"});
    let objects = [
        named(Kind("v1", "ServiceAccount"), KEY),
        named(Kind(RBAC, "ClusterRole"), "kube-dns").with(json!({
            "rules": [{"apiGroups": [""], "resources": ["services"], "verbs": ["list", "watch"]}],
        })),
        named(Kind(RBAC, "ClusterRoleBinding"), "kube-dns").with(json!({
            "roleRef": {"kind": "ClusterRole", "name": "kube-dns"},
            "subjects": [{"kind": "ServiceAccount", "namespace": "kube-system", "name": "kube-dns"}],
        })),
        named(Kind::SERVICE, KEY).with(json!({"spec": {
            "selector": labels,
            "ipFamilyPolicy": "PreferDualStack",
            "clusterIP": addresses(lab)?.first(),
            "clusterIPs": addresses(lab)?,
            "ports": [{"name": "dns", "protocol": "UDP", "port": 53}],
        }})),
        named(Kind("apps/v1", "Deployment"), KEY).with(json!({"spec": {
            "selector": {"matchLabels": labels},
            "template": {
                "metadata": {"labels": labels},
                "spec": {
                    "serviceAccountName": "kube-dns",
                    "dnsPolicy": "Default",
                    "terminationGracePeriodSeconds": 1,
                    "volumes": [{"name": "lab", "hostPath": {"path": built("lab")?}}],
                    "containers": [{
                        "name": "dns",
                        "image": IMAGE,
                        "command": ["/lab", "dns"],
                        "ports": [{"name": "dns", "protocol": "UDP", "containerPort": 53}],
                        "volumeMounts": [{"name": "lab", "mountPath": "/lab", "readOnly": true}],
                    }],
                },
            },
        }})),
    ];
    let api = lab.api()?;
    objects
        .iter()
        .try_for_each(|object| api.create(object).map(drop))
}

pub(super) fn wait_until_it_answers(lab: &Lab) -> Result<()> {
    let name = format!("kubernetes.default.svc.{CLUSTER_DOMAIN}");
    addresses(lab)?.iter().try_for_each(|server| {
        let ask = format!("timeout 1 busybox nslookup -type=a {name} {server}");
        lab.wait_until("cluster DNS", || lab.host("n1").sh(&ask).map(drop))
    })
}
