//! What is kept of a DNSNameResolver, in which OpenShift's DNS reports the addresses of a name.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;
use crate::net::domain::{DomainPattern, Wildcard};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct DnsNameResolver {
    pub key: ObjectKey,
    pub revision: Revision,
    /// `None` if `spec.name` is no DNS name.
    pub pattern: Option<DomainPattern>,
    /// Those of every name that matches.
    pub addresses: BTreeSet<IpAddr>,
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
    spec: Value,
    status: Value,
}

fn items<'a>(object: &'a Value, field: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    object[field].as_array().into_iter().flatten()
}

impl From<Wire> for DnsNameResolver {
    fn from(wire: Wire) -> Self {
        let name = wire.spec["name"].as_str().unwrap_or_default();
        let addresses = items(&wire.status, "resolvedNames")
            .flat_map(|name| items(name, "resolvedAddresses"))
            .filter_map(|address| address["ip"].as_str()?.parse().ok());
        Self {
            key: wire.metadata.key(),
            revision: wire.metadata.revision(),
            pattern: DomainPattern::parse(name, Wildcard::OneLabel).ok(),
            addresses: addresses.collect(),
        }
    }
}
