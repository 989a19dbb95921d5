//! What is kept of a DNSNameResolver.

use serde::Deserialize;

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct DnsNameResolver {
    pub key: ObjectKey,
    pub revision: Revision,
}

kind! {
    DnsNameResolver, "DNSNameResolver", "network.openshift.io/v1alpha1", "dnsnameresolvers",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.features.dns_name_resolver)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta,
}

impl From<Wire> for DnsNameResolver {
    fn from(Wire { metadata }: Wire) -> Self {
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
        }
    }
}
