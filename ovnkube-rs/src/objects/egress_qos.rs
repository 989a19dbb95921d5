//! What is kept of a EgressQoS.

use serde::Deserialize;

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct EgressQos {
    pub key: ObjectKey,
    pub revision: Revision,
}

kind! {
    EgressQos, "EgressQoS", "k8s.ovn.org/v1", "egressqoses",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.features.egress_qos)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta,
}

impl From<Wire> for EgressQos {
    fn from(Wire { metadata }: Wire) -> Self {
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
        }
    }
}
