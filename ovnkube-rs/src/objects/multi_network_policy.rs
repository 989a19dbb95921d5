//! What is kept of a MultiNetworkPolicy: a NetworkPolicy, and the networks that it is for.

use serde::Deserialize;
use serde_json::Value;

use super::{NetworkPolicy, ObjectKey, Revision, Source, kind};
use crate::config::Config;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub(crate) struct MultiNetworkPolicy {
    pub key: ObjectKey,
    pub revision: Revision,
    pub policy: NetworkPolicy,
    /// It applies on the whole network of each of these attachment definitions.
    pub definitions: Vec<ObjectKey>,
}

kind! {
    MultiNetworkPolicy, "MultiNetworkPolicy", "k8s.cni.cncf.io/v1beta1", "multi-networkpolicies",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.networks.multi_network_policy)
    }

    fn stand_in(metadata: &Value, problem: &str) -> Option<Self> {
        Some(Self::new(NetworkPolicy::stand_in(metadata, problem)?, metadata))
    }
}

impl MultiNetworkPolicy {
    fn new(policy: NetworkPolicy, metadata: &Value) -> Self {
        let names = metadata["annotations"]["k8s.v1.cni.cncf.io/policy-for"].as_str();
        let names = names.unwrap_or_default().split(',').map(str::trim);
        let key = |name: &str| match name.split_once('/') {
            Some((namespace, name)) => ObjectKey::new(namespace.trim(), name.trim()),
            None => ObjectKey::new(policy.key.namespace.clone(), name),
        };
        Self {
            key: policy.key.clone(),
            revision: policy.revision.clone(),
            definitions: names.filter(|it| !it.is_empty()).map(key).collect(),
            policy,
        }
    }
}

impl TryFrom<Value> for MultiNetworkPolicy {
    type Error = serde_json::Error;

    fn try_from(object: Value) -> Result<Self, Self::Error> {
        Ok(Self::new(
            NetworkPolicy::deserialize(&object)?,
            &object["metadata"],
        ))
    }
}
