//! What is kept of a Namespace.

use std::collections::BTreeMap;

use serde::Deserialize;
use smol_str::SmolStr;

use super::annotations::{self, Malformed};
use super::{Meta, ObjectKey, Revision, kind};
use crate::net::Labels;

const ACL_LOGGING: &str = "k8s.ovn.org/acl-logging";
const SEVERITIES: [&str; 5] = ["alert", "warning", "notice", "info", "debug"];

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct Namespace {
    pub key: ObjectKey,
    pub revision: Revision,
    pub labels: Labels,
    pub logging: AclLogging,
    /// What is wrong with the annotation behind `logging`.
    pub malformed: Vec<Malformed>,
}

kind!(Namespace, "Namespace", "v1", "namespaces");

impl Namespace {
    /// The label that holds every namespace's own name.
    pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";
}

/// The severity at which each verdict of the namespace's policies is logged, if it is.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct AclLogging {
    pub allow: Option<&'static str>,
    pub deny: Option<&'static str>,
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
}

/// Go ovnkube reads the keys in any letter case.
#[derive(Default, Deserialize)]
struct WireLogging {
    #[serde(alias = "Allow", alias = "ALLOW")]
    allow: Option<SmolStr>,
    #[serde(alias = "Deny", alias = "DENY")]
    deny: Option<SmolStr>,
}

impl From<Wire> for Namespace {
    fn from(Wire { metadata }: Wire) -> Self {
        let mut malformed = Vec::new();
        let text = metadata.annotations.logging.as_deref();
        let text = text.filter(|text| !text.is_empty()).unwrap_or("{}");
        let wanted = annotations::parse(ACL_LOGGING, text).unwrap_or_else(|error| {
            malformed.push(error);
            WireLogging::default()
        });
        let [allow, deny] = [wanted.allow, wanted.deny].map(|word| {
            let word = word.filter(|word| !word.is_empty())?;
            let known = SEVERITIES.into_iter().find(|severity| word == *severity);
            if known.is_none() {
                let problem = format!("{word:?} is not one of {}", SEVERITIES.join(", "));
                malformed.push(Malformed::new(ACL_LOGGING, problem));
            }
            known
        });
        // The API server adds it, but a manifest lacks it.
        let own_name = (Self::NAME_LABEL.into(), metadata.name.clone());
        let labels = BTreeMap::from_iter(metadata.labels.iter().cloned().chain([own_name]));
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            labels: Some(labels).into(),
            logging: AclLogging { allow, deny },
            malformed,
        }
    }
}
