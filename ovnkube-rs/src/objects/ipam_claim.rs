//! What is kept of an IPAMClaim, which holds a pod's addresses for its successors.

use ipnetwork::IpNetwork;
use serde::Deserialize;
use serde_json::{Value, json};
use smol_str::SmolStr;

use super::status::Condition;
use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;

pub(crate) const ALLOCATED_CONDITION: &str = "IPsAllocated";

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct IpamClaim {
    pub key: ObjectKey,
    pub revision: Revision,
    pub created: Option<SmolStr>,
    /// The network's name.
    pub network: SmolStr,
    pub ips: Vec<IpNetwork>,
    pub owner_pod: SmolStr,
    pub allocated: Option<Condition>,
}

kind! {
    IpamClaim, "IPAMClaim", "k8s.cni.cncf.io/v1alpha1", "ipamclaims",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.networks.persistent_ips)
    }

    fn is_in_effect(&self) -> bool {
        !self.ips.is_empty()
    }

    /// It is for no network, so its pods wait.
    fn stand_in(metadata: &Value, _: &str) -> Option<Self> {
        Self::deserialize(json!({"metadata": metadata})).ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    network: SmolStr,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    ips: Option<Vec<IpNetwork>>,
    owner_pod: Option<OwnerPod>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnerPod {
    name: SmolStr,
}

impl From<Wire> for IpamClaim {
    fn from(
        Wire {
            metadata,
            spec,
            status,
        }: Wire,
    ) -> Self {
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            created: metadata.creation_timestamp,
            network: spec.network,
            ips: status.ips.unwrap_or_default(),
            owner_pod: status.owner_pod.unwrap_or_default().name,
            allocated: (status.conditions.into_iter()).find(|it| it.r#type == ALLOCATED_CONDITION),
        }
    }
}
