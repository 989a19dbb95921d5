//! Whether a network may have its attachment definition in a namespace, and the writes that make,
//! repair and remove that.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};
use smol_str::SmolStr;

use super::{Progress, UserDefinedNetworks, in_namespace};
use crate::config::Config;
use crate::networks::Catalog;
use crate::objects::attachment_definition::NetworkConfig;
use crate::objects::patch::Patch;
use crate::objects::pod_attachments::definition_of;
use crate::objects::user_defined_network::{Declaration, FINALIZER, OWN_ANNOTATIONS};
use crate::objects::{AttachmentDefinition, Kind, ObjectKey, Pod, UserDefinedNetwork};
use crate::topology::Inputs;

/// Marks the definitions that are made from a user-defined network.
const LABEL: &str = "k8s.ovn.org/user-defined-network";

type Entries = BTreeMap<SmolStr, SmolStr>;

/// The definitions on which `pod` has an interface. What its author wrote does not count.
pub(super) fn used_by<'a>(pod: &'a Pod, config: &'a Config) -> impl Iterator<Item = ObjectKey> {
    let own = pod.attachments.iter().filter(|_| pod.is_on_pod_network());
    let keys = own.flat_map(move |own| {
        (own.granted_keys()).filter(move |key| own.grant(key, config).is_some())
    });
    keys.filter_map(|key| definition_of(key))
}

/// Only the pods of its own namespace can be on a user-defined network's definition.
fn is_in_use(key: &ObjectKey, inputs: Inputs) -> bool {
    let mut pods = inputs.cluster.pods.in_namespace(&key.namespace);
    pods.any(|pod| used_by(pod, inputs.config).any(|it| it == *key))
}

impl UserDefinedNetworks {
    /// `None` if `owner` neither has the definition `key` nor should have it.
    pub(super) fn judge(
        &self,
        owner: &Declaration,
        key: &ObjectKey,
        inputs: Inputs,
    ) -> Option<Progress> {
        let Inputs {
            catalog,
            cluster,
            config,
            ..
        } = inputs;
        let own = (cluster.attachment_definitions.get(key)).filter(|it| owner.controls(it));
        let leaving = || match is_in_use(key, inputs) {
            true => Progress::InUse,
            false => Progress::Pending,
        };
        if !owner.is_for(&key.namespace, cluster) {
            // Somebody else's finalizer on a definition must not keep the network from going.
            let remains = |it: &&AttachmentDefinition| {
                !it.lifecycle.is_deleted || it.lifecycle.has_finalizer(FINALIZER)
            };
            return own.filter(remains).map(|_| leaving());
        }
        let pending = || match catalog.refused_write(key) {
            Some(cause) => Progress::Failed(format!(
                "its NetworkAttachmentDefinition cannot be written: {cause}"
            )),
            None => Progress::Pending,
        };
        Some(match (self.admit(owner, key, inputs), own) {
            (Err(problem), _) => Progress::Failed(problem),
            (_, Some(own)) if own.lifecycle.is_deleted => leaving(),
            (Ok(network), Some(own)) if has_config(own, &network) => {
                match (
                    catalog.problem_of(own, cluster, config),
                    catalog.id_behind(key),
                ) {
                    (Some(problem), _) => Progress::Failed(problem),
                    (None, Some(_)) => Progress::Created,
                    (None, None) => pending(),
                }
            }
            _ => pending(),
        })
    }

    /// The network that the definition `key` should describe, or why `owner` cannot have it.
    fn admit(
        &self,
        owner: &Declaration,
        key: &ObjectKey,
        inputs: Inputs,
    ) -> Result<NetworkConfig, String> {
        let (cluster, config) = (inputs.cluster, inputs.config);
        let existing = cluster.attachment_definitions.get(key);
        let network = Catalog::declared(owner, existing, config)?;
        if network.is_primary && !Catalog::is_isolated(&key.namespace, cluster, config) {
            return Err(Catalog::LACKS_LABEL.to_owned());
        }
        match existing {
            Some(definition) if owner.controls(definition) => return Ok(network),
            Some(_) => {
                return Err(format!(
                    "the NetworkAttachmentDefinition {key} exists, and is not this network's; delete it, or choose another name"
                ));
            }
            None => {}
        }
        let mut definitions = cluster.attachment_definitions.in_namespace(&key.namespace);
        if let Some(first) = definitions.find(|it| network.is_primary && it.is_primary()) {
            return Err(format!(
                "its namespace already has the primary network {}",
                first.key.name
            ));
        }
        // Of two that are both about to be made, the older one is.
        let is_ahead = |rival: &&Declaration| {
            let is_namesake = rival.id.key.name == key.name;
            let rivals_key = ObjectKey::new(key.namespace.clone(), rival.id.key.name.clone());
            (&rival.created, &rival.id) < (&owner.created, &owner.id)
                && (is_namesake || network.is_primary)
                && rival.is_for(&key.namespace, cluster)
                && cluster.attachment_definitions.get(&rivals_key).is_none()
                && Catalog::declared(rival, None, config)
                    .is_ok_and(|it| is_namesake || it.is_primary)
        };
        let own = cluster.user_defined_networks.in_namespace(&key.namespace);
        let selecting = in_namespace(&self.selected, &key.namespace).filter_map(|it| {
            (cluster.cluster_networks).get(&ObjectKey::cluster_scoped(it.name.clone()))
        });
        let mut rivals = (own.map(|it| &it.declaration)).chain(selecting.map(|it| &it.declaration));
        match rivals.find(is_ahead) {
            Some(rival) => Err(format!(
                "the older {} has the same name, or is its namespace's primary network",
                rival.id
            )),
            None => Ok(network),
        }
    }

    pub(super) fn definition_patch(&self, key: &ObjectKey, inputs: Inputs) -> Option<Patch> {
        let cluster = inputs.cluster;
        let mut owners = cluster.declarations_named(key);
        let Some(definition) = cluster.attachment_definitions.get(key) else {
            // The owner is protected first, so that it cannot go before what it owns.
            let mut owners = owners.filter(|it| {
                it.lifecycle.has_finalizer(FINALIZER) && it.is_for(&key.namespace, cluster)
            });
            return owners.find_map(|it| Some(create(it, &self.admit(it, key, inputs).ok()?, key)));
        };
        let finalizers = &definition.lifecycle.finalizers;
        if definition.lifecycle.is_deleted {
            let release = Patch::finalizer(definition, finalizers, FINALIZER, false);
            return release.filter(|_| !is_in_use(key, inputs));
        }
        let owner = owners.find(|it| it.controls(definition))?;
        if !owner.is_for(&key.namespace, cluster) {
            return (!is_in_use(key, inputs)).then(|| Patch::delete(definition));
        }
        let network = Catalog::declared(owner, Some(definition), inputs.config);
        (network.ok().and_then(|it| repair(owner, &it, definition)))
            .or_else(|| Patch::finalizer(definition, finalizers, FINALIZER, true))
    }
}

/// Parsed values are compared, so that another spelling of the same network is left alone.
fn has_config(definition: &AttachmentDefinition, network: &NetworkConfig) -> bool {
    definition.overridden.is_none() && definition.network() == Some(network)
}

fn labels(owner: &Declaration) -> Entries {
    let mark = (LABEL.into(), SmolStr::default());
    [mark]
        .into_iter()
        .chain(owner.labels.iter().cloned())
        .collect()
}

fn create(owner: &Declaration, network: &NetworkConfig, key: &ObjectKey) -> Patch {
    let reference = json!({
        "apiVersion": UserDefinedNetwork::API_VERSION,
        "kind": owner.id.kind,
        "name": owner.id.key.name,
        "uid": owner.uid,
        "controller": true,
        "blockOwnerDeletion": true,
    });
    let metadata = json!({
        "namespace": key.namespace,
        "labels": labels(owner),
        "annotations": owner.annotations,
        "ownerReferences": [reference],
        "finalizers": [FINALIZER],
    });
    let spec = json!({"config": owner.cni_config(network, key)});
    Patch::create::<AttachmentDefinition>(key, json!({"metadata": metadata, "spec": spec}))
}

fn repair(
    owner: &Declaration,
    network: &NetworkConfig,
    definition: &AttachmentDefinition,
) -> Option<Patch> {
    let mut copied = definition.annotations.clone();
    copied.retain(|name, _| !name.starts_with(OWN_ANNOTATIONS));
    let present = definition.labels.iter().cloned().collect();
    let mut body = json!({});
    for (field, changes) in [
        ("labels", changes(&present, &labels(owner))),
        ("annotations", changes(&copied, &owner.annotations)),
    ] {
        if !changes.is_empty() {
            body["metadata"][field] = changes.into();
        }
    }
    if !has_config(definition, network) {
        body["spec"]["config"] = owner.cni_config(network, &definition.key).into();
    }
    (body != json!({})).then(|| Patch::merge(definition, body))
}

/// The merge patch that turns `present` into `wanted`.
fn changes(present: &Entries, wanted: &Entries) -> Map<String, Value> {
    let names = present.keys().chain(wanted.keys());
    let differing = names.filter(|name| present.get(*name) != wanted.get(*name));
    differing
        .map(|name| (name.to_string(), json!(wanted.get(name))))
        .collect()
}
