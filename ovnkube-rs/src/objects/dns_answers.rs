//! What is kept of a DNSAnswers.

use serde::Deserialize;

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct DnsAnswers {
    pub key: ObjectKey,
    pub revision: Revision,
}

kind! {
    DnsAnswers, "DNSAnswers", "k8s.ovn.org/v1alpha1", "dnsanswers",

    const IS_OPTIONAL: bool = true;

    fn source(_: &Config) -> Source {
        Source::watched_if(false)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta,
}

impl From<Wire> for DnsAnswers {
    fn from(Wire { metadata }: Wire) -> Self {
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
        }
    }
}
