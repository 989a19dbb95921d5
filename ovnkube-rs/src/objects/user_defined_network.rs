//! What is kept of a UserDefinedNetwork and of a ClusterUserDefinedNetwork.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;
use crate::net::selector::{Selector, WireSelector};

/// Starts the name of a ClusterUserDefinedNetwork's network.
pub(crate) const CLUSTER_NETWORK_PREFIX: &str = "cluster_udn_";

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct UserDefinedNetwork {
    pub key: ObjectKey,
    pub revision: Revision,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct ClusterUserDefinedNetwork {
    pub key: ObjectKey,
    pub revision: Revision,
    /// `None` if it cannot be read, and so selects nothing.
    pub namespaces: Option<Selector>,
}

kind! {
    UserDefinedNetwork, "UserDefinedNetwork", "k8s.ovn.org/v1", "userdefinednetworks",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.networks.segmentation)
    }

    fn stand_in(metadata: &Value, _: &str) -> Option<Self> {
        Self::deserialize(json!({"metadata": metadata})).ok()
    }
}

kind! {
    ClusterUserDefinedNetwork, "ClusterUserDefinedNetwork", "k8s.ovn.org/v1", "clusteruserdefinednetworks",

    const IS_OPTIONAL: bool = true;
    const IS_CLUSTER_SCOPED: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.networks.segmentation)
    }

    fn stand_in(metadata: &Value, _: &str) -> Option<Self> {
        Self::deserialize(json!({"metadata": metadata})).ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    namespace_selector: Option<WireSelector>,
}

impl From<Wire> for UserDefinedNetwork {
    fn from(Wire { metadata, .. }: Wire) -> Self {
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
        }
    }
}

impl From<Wire> for ClusterUserDefinedNetwork {
    fn from(Wire { metadata, spec }: Wire) -> Self {
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            namespaces: spec.namespace_selector.and_then(|it| it.try_into().ok()),
        }
    }
}
