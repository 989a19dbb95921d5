//! What is kept of a Namespace.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::acl_logging::AclLogging;
use super::annotations::Malformed;
use super::{Meta, ObjectKey, Revision, kind};
use crate::net::Labels;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct Namespace {
    pub key: ObjectKey,
    pub revision: Revision,
    pub labels: Labels,
    pub logging: AclLogging,
    /// What is wrong with the annotation behind `logging`.
    pub malformed: Vec<Malformed>,
    /// Whether its pods may exchange multicast, where `--enable-multicast` is given.
    pub allows_multicast: bool,
    /// Whether it has the annotation by which Go ovnkube gives it external gateways.
    pub names_gateways: bool,
    /// It has been deleted, and takes no new objects.
    pub is_terminating: bool,
}

kind! {
    Namespace, "Namespace", "v1", "namespaces",

    const IS_CLUSTER_SCOPED: bool = true;
}

impl Namespace {
    /// The label that holds every namespace's own name.
    pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

    pub const OWN_NETWORK_LABEL: &str = "k8s.ovn.org/primary-user-defined-network";

    /// Whether its pods belong on a user-defined network, in place of the default one.
    pub fn wants_own_network(&self) -> bool {
        self.labels.get(Self::OWN_NETWORK_LABEL).is_some()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta<Annotations>,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "k8s.ovn.org/acl-logging")]
    logging: Option<String>,
    #[serde(rename = "k8s.ovn.org/multicast-enabled")]
    multicast: Option<String>,
    #[serde(rename = "k8s.ovn.org/routing-external-gws")]
    gateways: Option<String>,
}

impl From<Wire> for Namespace {
    fn from(Wire { metadata }: Wire) -> Self {
        let (logging, malformed) = AclLogging::read(metadata.annotations.logging.as_deref());
        // The API server adds it, but a manifest lacks it.
        let own_name = (Self::NAME_LABEL.into(), metadata.name.clone());
        let labels = BTreeMap::from_iter(metadata.labels.iter().cloned().chain([own_name]));
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            labels: Some(labels).into(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            logging,
            malformed,
            allows_multicast: metadata.annotations.multicast.as_deref() == Some("true"),
            names_gateways: metadata
                .annotations
                .gateways
                .is_some_and(|it| !it.is_empty()),
        }
    }
}
