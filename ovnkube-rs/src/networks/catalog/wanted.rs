//! Which networks a pod is to be on, and which it may not join.

use std::collections::BTreeSet;

use smol_str::{SmolStr, ToSmolStr};

use super::Catalog;
use crate::config::Config;
use crate::networks::{NetworkId, prefix_of};
use crate::objects::attachment_definition::Plugin;
use crate::objects::cluster::Cluster;
use crate::objects::pod_attachments::{Request, definition_of};
use crate::objects::{AttachmentDefinition, Namespace, Pod};

/// An interface that a pod should have on a network other than the default one.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct WantedAttachment {
    pub request: Request,
    /// `Ok(None)` while the network awaits its id, and for another plugin's network.
    pub network: Result<Option<NetworkId>, String>,
}

/// Whether a controller has already put `pod` on the definition's network, by the attachment `key`.
fn has_joined(pod: &Pod, key: &str, definition: &AttachmentDefinition, config: &Config) -> bool {
    let own = pod.attachments.as_ref().filter(|_| pod.is_on_pod_network());
    own.zip(definition.network()).is_some_and(|(own, network)| {
        match own.confirmed_networks.get(key) {
            Some(joined) => joined.name == network.name,
            // Under Go ovnkube's webhook a zone cannot write the status, and only a sandbox is proof.
            None => {
                config.node_identity.is_some()
                    && !pod.running_ips.is_empty()
                    && own.annotated.contains_key(key)
                    && definition.key.namespace == pod.key.namespace
            }
        }
    })
}

const CLOSED: &str = "its user-defined network is being deleted, or does not select this namespace";

impl Catalog {
    pub const LACKS_LABEL: &str = "a primary network's namespace must be created with the label k8s.ovn.org/primary-user-defined-network";

    /// Whether the pods of `namespace` must stay off the default network.
    pub fn is_isolated(namespace: &str, cluster: &Cluster, config: &Config) -> bool {
        config.networks.segmentation
            && (cluster.namespace(namespace)).is_some_and(Namespace::wants_own_network)
    }

    /// The definition of a namespace's primary network: the oldest, if there are several.
    pub fn primary_definition<'a>(
        &self,
        namespace: &'a SmolStr,
        cluster: &'a Cluster,
        config: &Config,
    ) -> Option<&'a AttachmentDefinition> {
        let definitions = cluster.attachment_definitions.in_namespace(namespace);
        let primary = definitions.filter(|it| {
            let admission = self.verdict(&it.key).and_then(|it| it.as_ref().ok());
            let has_pods = || {
                (cluster.pods.in_namespace(namespace))
                    .any(|pod| has_joined(pod, &it.key.to_smolstr(), it, config))
            };
            it.is_primary() && admission.is_some_and(|it| it.is_open || has_pods())
        });
        let oldest = primary.min_by_key(|it| &it.created);
        oldest.filter(|_| Self::is_isolated(namespace, cluster, config))
    }

    /// What is wrong with a definition of one of our networks.
    pub fn problem_of(
        &self,
        definition: &AttachmentDefinition,
        cluster: &Cluster,
        config: &Config,
    ) -> Option<String> {
        let key = &definition.key;
        if let Some(problem) = definition
            .plugin
            .as_ref()
            .err()
            .or(definition.overridden.as_ref())
        {
            return Some(format!("spec.config: {problem}"));
        }
        if let Err(problem) = self.verdict(key)? {
            return Some(problem.clone());
        }
        definition.network().filter(|it| it.is_primary)?;
        match self.primary_definition(&key.namespace, cluster, config) {
            Some(first) if first.key == *key => None,
            Some(first) => Some(format!(
                "its namespace already has the primary network {}",
                first.key.name
            )),
            None if Self::is_isolated(&key.namespace, cluster, config) => Some(CLOSED.to_owned()),
            None => Some(Self::LACKS_LABEL.to_owned()),
        }
    }

    /// Its primary attachment, those that it asks for, and those that it was given. An edit of the
    /// annotation takes no interface away, so those stay.
    pub fn attachments_of(
        &self,
        pod: &Pod,
        cluster: &Cluster,
        config: &Config,
    ) -> Vec<WantedAttachment> {
        let mut wanted = Vec::new();
        if !config.networks.multi_network || !pod.is_on_pod_network() {
            return wanted;
        }
        let own = pod.attachments.as_deref();
        if let Some(definition) = self.primary_definition(&pod.key.namespace, cluster, config) {
            let asked = own.map_or(Ok(None), |it| it.primary_request.clone());
            let request = Request {
                definition: definition.key.clone(),
                key: definition.key.to_smolstr(),
                ..asked.clone().ok().flatten().unwrap_or_default()
            };
            let network = match asked {
                Err(malformed) if own.is_none_or(|it| it.grant(&request.key, config).is_none()) => {
                    Err(malformed.to_string())
                }
                _ => self.network_for(pod, &request, cluster, config),
            };
            wanted.push(WantedAttachment { request, network });
        }
        let Some(own) = own else {
            return wanted;
        };
        let asked = own.requests.iter().flatten().cloned();
        let granted = own.granted_keys().filter_map(|key| {
            own.grant(key, config).filter(|it| !it.is_primary)?;
            Some(Request {
                definition: definition_of(key)?,
                key: key.clone(),
                ..Request::default()
            })
        });
        let (mut keys, mut ports) = (BTreeSet::new(), BTreeSet::new());
        ports.extend(wanted.iter().map(|it| prefix_of(&it.request.key)));
        for request in asked
            .chain(granted)
            .filter(|it| keys.insert(it.key.clone()))
        {
            let definition = cluster.attachment_definitions.get(&request.definition);
            let network = if definition
                .and_then(|it| it.network())
                .is_some_and(|it| it.is_primary)
            {
                Err("a primary network cannot be asked for by name".to_owned())
            } else if !ports.insert(prefix_of(&request.key)) {
                Err(
                    "its port would be named like that of another attachment of this pod"
                        .to_owned(),
                )
            } else {
                self.network_for(pod, &request, cluster, config)
            };
            wanted.push(WantedAttachment { request, network });
        }
        wanted
    }

    fn network_for(
        &self,
        pod: &Pod,
        request: &Request,
        cluster: &Cluster,
        config: &Config,
    ) -> Result<Option<NetworkId>, String> {
        let key = &request.definition;
        let definition = cluster.attachment_definitions.get(key);
        let definition = definition.ok_or("there is no such NetworkAttachmentDefinition")?;
        if let Ok(Plugin::Other(_) | Plugin::DefaultNetwork) = definition.plugin {
            return Ok(None);
        }
        let admission = self.verdict(key).and_then(|it| it.as_ref().ok());
        let admission = admission
            .ok_or("its NetworkAttachmentDefinition is refused; see that object's Events")?;
        let is_foreign = key.namespace != pod.key.namespace;
        let has_joined = has_joined(pod, &request.key, definition, config);
        if is_foreign && admission.is_user_defined {
            Err("a user-defined network is only for the pods of its own namespaces".to_owned())
        } else if is_foreign && !has_joined && !config.networks.shares_namespace(&key.namespace) {
            Err(format!(
                "it is in another namespace; add {} to --shared-attachment-namespaces",
                key.namespace
            ))
        } else if !admission.is_open && !has_joined {
            Err(CLOSED.to_owned())
        } else {
            Ok(self.id_behind(key))
        }
    }
}
