//! Installs custom resources: the chart's own CRDs, and plain ones for other projects' kinds.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};

use crate::api::unless_missing;
use crate::{Api, Kind, eventually};

/// Every custom kind that the product reads.
pub(crate) const CUSTOM_KINDS: [Kind; 17] = [
    Kind::ADMIN_POLICY,
    Kind::BASELINE_POLICY,
    Kind::CLUSTER_POLICY,
    Kind::DNS_ANSWERS,
    Kind::DNS_NAME_RESOLVER,
    Kind::EGRESS_FIREWALL,
    Kind::CLOUD_ADDRESS,
    Kind::EGRESS_IP,
    Kind::EGRESS_SERVICE,
    Kind::EXTERNAL_ROUTE,
    Kind::EGRESS_QOS,
    Kind::NETWORK_QOS,
    Kind::ATTACHMENT_DEFINITION,
    Kind::MULTI_NETWORK_POLICY,
    Kind::IPAM_CLAIM,
    Kind::USER_DEFINED_NETWORK,
    Kind::CLUSTER_NETWORK,
];

impl Api {
    /// Installs the CRDs of `kinds`, unless they exist, and waits until their objects are served.
    pub fn install_crds(&self, kinds: &[Kind]) -> Result<()> {
        for &kind in kinds {
            let crd = crd_of(kind)?;
            let name = crd["metadata"]["name"].as_str().unwrap_or_default();
            eventually(&format!("the CRD {name}"), || {
                if self.find(Kind::CRD, name)?.is_none() {
                    self.create(&crd)?;
                }
                self.list(kind).map(drop)
            })?;
        }
        Ok(())
    }

    /// Like [`Api::list`], but empty for a kind whose CRD is not installed.
    pub fn list_if_installed(&self, kind: Kind) -> Result<Vec<Value>> {
        Ok(unless_missing(self.list(kind))?.unwrap_or_default())
    }
}

/// Another project's kind gets a CRD that accepts any spec, so that tests can also store bad ones.
fn crd_of(kind: Kind) -> Result<Value> {
    let (group, version) = kind.0.split_once('/').unwrap_or_default();
    let plural = kind.plural();
    if ["k8s.ovn.org", "k8s.cni.cncf.io"].contains(&group) {
        let file = format!("../deploy/chart/crds/{plural}.yaml");
        let text = fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(file))?;
        return Ok(serde_saphyr::from_str(&text)?);
    }
    let anything = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let [text, mut status] = [json!({"type": "string"}), anything.clone()];
    status["properties"]["conditions"] = json!({
        "type": "array",
        "x-kubernetes-list-type": "map",
        "x-kubernetes-list-map-keys": ["type"],
        "items": {
            "type": "object",
            "required": ["type", "status", "reason", "message", "lastTransitionTime"],
            "properties": {
                "type": text, "status": text, "reason": text, "message": text,
                "lastTransitionTime": {"type": "string", "format": "date-time"},
                "observedGeneration": {"type": "integer"},
            },
        },
    });
    let is_cluster_scoped = group == "policy.networking.k8s.io" || kind == Kind::CLOUD_ADDRESS;
    Ok(json!({
        "apiVersion": Kind::CRD.0,
        "kind": Kind::CRD.1,
        "metadata": {
            "name": format!("{plural}.{group}"),
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": group,
            "scope": if is_cluster_scoped { "Cluster" } else { "Namespaced" },
            "names": {"kind": kind.1, "plural": plural},
            "versions": [{
                "name": version, "served": true, "storage": true, "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": {"type": "object", "properties": {"spec": anything, "status": status}}},
            }],
        },
    }))
}
