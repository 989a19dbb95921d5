//! DNSAnswers: the addresses that the cluster's DNS gave one pod, as its node's agent recorded them.
//!
//! A pod's object is in the pod's namespace, and is named after its UID. Each agent also writes one
//! that has no pod, named after its node, to say that the node can take diverted queries.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use smol_str::SmolStr;

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;
use crate::net::domain::DomainPattern;

/// Lets a node watch its own objects. The value is [`node_label`].
pub(crate) const NODE_LABEL: &str = "k8s.ovn.org/node-hash";
pub(crate) const MOST_PATTERNS: usize = 256;
/// For all of a pod's patterns together, expired addresses included.
pub(crate) const MOST_ADDRESSES: usize = 1000;

/// The only DNS server whose answers are believed, since a tenant can make any other say anything.
pub(crate) fn cluster_dns() -> ObjectKey {
    ObjectKey::new("kube-system", "kube-dns")
}

/// A hash, because a node's name can be too long for a label.
pub(crate) fn node_label(node: &str) -> String {
    format!("{:.32x}", Sha256::digest(node))
}

/// The key of the object with which a node's agent announces its proxy.
pub(crate) fn announcement_key(node: &str, config: &Config) -> ObjectKey {
    ObjectKey::new(config.kubernetes.config_namespace.clone(), node)
}

/// Whether a kind of policy that can name a domain is switched on.
pub(crate) fn is_enabled(config: &Config) -> bool {
    config.features.egress_firewall || config.features.admin_network_policy
}

/// The MAC that stands for a serial in OVN. It is a multicast one, and so no packet's source.
pub(crate) fn serial_mac(serial: u64) -> [u8; 6] {
    let [.., a, b, c, d, e] = serial.to_be_bytes();
    [0x03, a, b, c, d, e]
}

/// Each address with its TTL in seconds, or with `None` once that has run out.
pub(crate) type Addresses = BTreeMap<IpAddr, Option<u32>>;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct DnsAnswers {
    pub key: ObjectKey,
    pub revision: Revision,
    pub node: SmolStr,
    /// The pod's name. It is empty in an announcement.
    pub pod: SmolStr,
    /// Differs in every version, so that the agent can tell when OVS has this version's flows.
    pub serial: u64,
    /// In an announcement: the proxy has run for so long that pods hold no older answers.
    pub is_warm: bool,
    pub names: BTreeMap<DomainPattern, Addresses>,
}

kind! {
    DnsAnswers, "DNSAnswers", "k8s.ovn.org/v1alpha1", "dnsanswers",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(is_enabled(config))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta,
    spec: Value,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub node_name: SmolStr,
    pub pod_name: SmolStr,
    pub serial: u64,
    pub warm: bool,
    pub names: Vec<NameSpec>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct NameSpec {
    pub pattern: String,
    pub addresses: Vec<AddressSpec>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AddressSpec {
    pub ip: IpAddr,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<u32>,
}

/// A spec that cannot be read counts as empty.
impl From<Wire> for DnsAnswers {
    fn from(Wire { metadata, spec }: Wire) -> Self {
        let spec = Spec::deserialize(spec).unwrap_or_default();
        // The pod's name becomes part of an ACL's match.
        let is_name = |it: u8| it.is_ascii_alphanumeric() || b"-.".contains(&it);
        let has_pod = !spec.pod_name.is_empty() && spec.pod_name.bytes().all(is_name);
        let mut room = MOST_ADDRESSES;
        let names = spec.names.iter().filter(|_| has_pod).take(MOST_PATTERNS);
        let names = names.filter_map(|name| {
            let addresses = name.addresses.iter().take(room);
            room -= addresses.len();
            let addresses = addresses.map(|it| (it.ip, it.ttl)).collect();
            Some((DomainPattern::from_display(&name.pattern)?, addresses))
        });
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            names: names.collect(),
            node: spec.node_name,
            pod: spec.pod_name,
            serial: spec.serial,
            is_warm: spec.warm,
        }
    }
}

impl DnsAnswers {
    pub fn pod_key(&self) -> ObjectKey {
        ObjectKey::new(self.key.namespace.clone(), self.pod.clone())
    }

    /// Whether two versions need the same ACLs, and so differ at most in the members of sets.
    pub fn have_same_acls(old: Option<&Self>, new: Option<&Self>) -> bool {
        fn uses(it: Option<&DnsAnswers>) -> impl Iterator<Item = (&SmolStr, &DomainPattern)> {
            (it.into_iter()).flat_map(|it| it.names.keys().map(move |name| (&it.pod, name)))
        }
        uses(old).eq(uses(new))
    }
}
