//! What is kept of a NetworkQoS.

use serde::Deserialize;

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct NetworkQos {
    pub key: ObjectKey,
    pub revision: Revision,
}

kind! {
    NetworkQos, "NetworkQoS", "k8s.ovn.org/v1alpha1", "networkqoses",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.features.network_qos)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta,
}

impl From<Wire> for NetworkQos {
    fn from(Wire { metadata }: Wire) -> Self {
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
        }
    }
}
