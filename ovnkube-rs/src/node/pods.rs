//! The pods of this node, and which of them a sandbox belongs to.

use std::collections::HashMap;
use std::sync::Arc;

use ovnkube_cni::{Code, Error, Sandbox};
use serde::Deserialize;
use smol_str::SmolStr;
use tokio::sync::watch;

use super::changed;
use crate::api_server::api::Api;
use crate::api_server::watch::{Scope, Watch};
use crate::objects::annotations::{Malformed, PodNetwork};
use crate::objects::store::Change;
use crate::objects::{
    AddressCondition, HostPort, Kind, ObjectKey, PodAddresses, PodWire, Revision, kind,
};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "PodWire")]
pub(super) struct Pod {
    pub key: ObjectKey,
    pub revision: Revision,
    node: SmolStr,
    /// On the mirror of a static pod: the UID that kubelet and the runtime know it by.
    static_uid: Option<SmolStr>,
    terminating: bool,
    /// Succeeded or failed, so that its address may be another pod's.
    is_finished: bool,
    /// The addresses in its annotation. `None` if the status shows that the controller assigned
    /// others.
    pub network: Result<Option<PodNetwork>, Malformed>,
    /// Whether its status confirms `network`. If not, the annotation may come from the pod's
    /// author, or from an older controller that writes no status condition.
    pub is_confirmed: bool,
    /// Why the controller gives it no addresses.
    pub refusal: Option<SmolStr>,
    /// Empty while the pod is unconfirmed or finished, because its address may then be another
    /// pod's.
    pub host_ports: Vec<HostPort>,
    #[cfg(target_os = "linux")]
    pub labels: crate::net::Labels,
    /// The addresses in its status, which its author cannot forge. Empty once it has finished.
    #[cfg(target_os = "linux")]
    pub proven_ips: Box<[std::net::IpAddr]>,
    #[cfg(target_os = "linux")]
    pub attachments: Option<Box<crate::objects::pod_attachments::PodAttachments>>,
}

kind!(Pod, "Pod", "v1", "pods");

impl From<PodWire> for Pod {
    fn from(wire: PodWire) -> Self {
        let networks = wire.metadata.annotations.networks();
        #[cfg(target_os = "linux")]
        let attachments = networks.as_ref().ok().and_then(|(_, others)| {
            crate::objects::pod_attachments::PodAttachments::read(&wire, others)
        });
        let PodWire {
            metadata,
            spec,
            status,
        } = wire;
        let annotations = &metadata.annotations;
        let mut network = networks.map(|(network, _)| network);
        let annotated = network.iter().flatten().next().map(PodAddresses::from);
        let runs_with_them = annotated
            .as_ref()
            .is_some_and(|it| it.has_ips(&status.running_ips()));
        let (is_confirmed, refusal) = match status.address_condition(&metadata.uid) {
            Some(AddressCondition::Assigned(assigned)) => {
                let is_confirmed = annotated == Some(assigned);
                network = network.map(|network| network.filter(|_| is_confirmed));
                (is_confirmed, None)
            }
            Some(AddressCondition::Refused(cause)) => (false, Some(cause)),
            None => (runs_with_them, None),
        };
        let has_addresses = is_confirmed && !status.is_finished();
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            host_ports: spec.host_ports().filter(|_| has_addresses).collect(),
            #[cfg(target_os = "linux")]
            labels: metadata.labels.clone(),
            #[cfg(target_os = "linux")]
            proven_ips: match status.address_condition(&metadata.uid) {
                _ if spec.host_network || status.is_finished() => Box::default(),
                Some(AddressCondition::Assigned(assigned)) => assigned.ips[..].into(),
                _ => status.running_ips()[..].into(),
            },
            #[cfg(target_os = "linux")]
            attachments,
            node: spec.node_name,
            static_uid: annotations.mirror.clone(),
            terminating: metadata.deletion_timestamp.is_some(),
            is_finished: status.is_finished(),
            network,
            is_confirmed,
            refusal,
        }
    }
}

impl Pod {
    #[cfg(target_os = "linux")]
    pub fn is_mirror(&self) -> bool {
        self.static_uid.is_some()
    }

    fn owns(&self, sandbox: &Sandbox) -> bool {
        let is_mine = |uid| uid == self.revision.uid || Some(uid) == self.static_uid.as_deref();
        sandbox.uid.as_deref().is_none_or(is_mine)
    }
}

/// The node's pods; `None` until the watch has listed them.
type PodMap = Option<HashMap<ObjectKey, Arc<Pod>>>;

#[derive(Clone)]
pub(super) struct Pods {
    node: SmolStr,
    api: Api,
    known: watch::Receiver<PodMap>,
}

impl Pods {
    /// A handle, and the task that keeps it current.
    pub fn new(node: &SmolStr, api: &Api) -> (Self, impl Future<Output = ()> + use<>) {
        let (publisher, known) = watch::channel(None);
        let changes = Watch::start(api, Scope::OnNode(node.clone()));
        let (node, api) = (node.clone(), api.clone());
        (Self { node, api, known }, follow(changes, publisher))
    }

    /// Every pod of the node, once they are known.
    pub async fn all(&self) -> Vec<Arc<Pod>> {
        let mut known = self.known.clone();
        loop {
            if let Some(pods) = &*known.borrow_and_update() {
                return pods.values().cloned().collect();
            }
            changed(&mut known).await;
        }
    }

    /// Every pod of the node, if they are known yet.
    #[cfg(target_os = "linux")]
    pub fn listed(&self) -> Option<Vec<Arc<Pod>>> {
        Some(self.known.borrow().as_ref()?.values().cloned().collect())
    }

    /// The pods that have addresses on the pod network, as far as they are known.
    #[cfg(target_os = "linux")]
    pub fn confirmed(&self) -> Vec<Arc<Pod>> {
        let known = self.known.borrow();
        let pods = known.iter().flat_map(HashMap::values);
        pods.filter(|pod| pod.is_confirmed).cloned().collect()
    }

    /// The pod that is running with `address`.
    #[cfg(target_os = "linux")]
    pub fn at(&self, address: std::net::IpAddr) -> Option<Arc<Pod>> {
        let known = self.known.borrow();
        let mut pods = known.iter().flat_map(HashMap::values);
        let has_address = |pod: &&Arc<Pod>| {
            let mut addresses = pod.network.iter().flatten().flat_map(|it| &it.addresses);
            pod.is_confirmed && !pod.is_finished && addresses.any(|it| it.ip() == address)
        };
        pods.find(has_address).cloned()
    }

    /// The pods that have host ports, if the pods are known yet.
    #[cfg(target_os = "linux")]
    pub fn with_host_ports(&self) -> Option<Vec<Arc<Pod>>> {
        let known = self.known.borrow();
        let pods = known
            .as_ref()?
            .values()
            .filter(|pod| !pod.host_ports.is_empty());
        Some(pods.cloned().collect())
    }

    /// Waits for a change since this handle's last call. Cancel safe.
    #[cfg(target_os = "linux")]
    pub async fn changed(&mut self) {
        changed(&mut self.known).await;
    }

    /// The sandbox's pod, if the watch has shown it.
    pub fn of(&self, sandbox: &Sandbox) -> Option<Arc<Pod>> {
        let pod = self.get(&key_of(sandbox));
        pod.filter(|pod| pod.owns(sandbox))
    }

    /// Waits until the controller has given the sandbox's pod its addresses.
    pub async fn addressed(&self, sandbox: &Sandbox) -> Result<(Arc<Pod>, PodNetwork), Error> {
        let mut known = self.known.clone();
        loop {
            known.mark_unchanged();
            match self.of(sandbox) {
                Some(pod) if pod.terminating => return Err(unknown(sandbox, "is being deleted")),
                Some(pod) => match pod.network.clone() {
                    // On Linux, ADD can check an unconfirmed annotation against the logical port.
                    Ok(Some(network)) if pod.is_confirmed || cfg!(target_os = "linux") => {
                        return Ok((pod, network));
                    }
                    Ok(_) => changed(&mut known).await,
                    Err(malformed) => return Err(Error::new(Code::UNDECODABLE, malformed)),
                },
                // Either the watch is behind, or there is no such pod.
                None => tokio::select! {
                    () = changed(&mut known) => {}
                    Some(reason) = self.why_not_ours(sandbox) => return Err(unknown(sandbox, &reason)),
                },
            }
        }
    }

    /// Why the controller gives the sandbox's pod no addresses, if it has said.
    pub fn refusal(&self, sandbox: &Sandbox) -> Option<String> {
        let cause = self.of(sandbox)?.refusal.clone()?;
        Some(format!("the pod gets no address: {cause}"))
    }

    /// Waits until `pod` is deleted or replaced, or gets other addresses.
    #[cfg(target_os = "linux")]
    pub async fn lost(&self, pod: &Pod) -> Error {
        let mut known = self.known.clone();
        let (code, what) = loop {
            known.mark_unchanged();
            let now = self.get(&pod.key);
            match now.filter(|now| now.revision.is_same_object(&pod.revision) && !now.terminating) {
                None => break (Code::UNKNOWN_CONTAINER, "was deleted"),
                Some(now) if now.network != pod.network => {
                    break (Code::TRY_AGAIN, "got other addresses");
                }
                Some(_) => changed(&mut known).await,
            }
        };
        Error::new(code, format!("pod {} {what} during ADD", pod.key))
    }

    pub fn get(&self, key: &ObjectKey) -> Option<Arc<Pod>> {
        self.known.borrow().as_ref()?.get(key).cloned()
    }

    /// Asks the API server about the sandbox's pod. Returns a reason if that pod is gone, was
    /// replaced, or is on another node.
    async fn why_not_ours(&self, sandbox: &Sandbox) -> Option<String> {
        match self.api.get::<Pod>(&Pod::path(&key_of(sandbox))).await {
            Ok(pod) if !pod.owns(sandbox) => Some(format!(
                "now has UID {}, and this sandbox is another pod's",
                pod.revision.uid
            )),
            Ok(pod) if pod.node != self.node => Some(format!(
                "is on node {:?}, but this agent runs with --init-node {}",
                pod.node, self.node
            )),
            Err(error) if error.is_not_found() => Some("does not exist".to_owned()),
            _ => None,
        }
    }
}

fn key_of(sandbox: &Sandbox) -> ObjectKey {
    ObjectKey::new(&sandbox.namespace, &sandbox.name)
}

fn unknown(sandbox: &Sandbox, reason: &str) -> Error {
    let message = format!("pod {} {reason}", key_of(sandbox));
    Error::new(Code::UNKNOWN_CONTAINER, message)
}

async fn follow(mut changes: Watch<Pod>, known: watch::Sender<PodMap>) {
    loop {
        let change = changes.next().await;
        known.send_if_modified(|known| {
            let pods = known.get_or_insert_default();
            match change {
                Change::Listed(listed) => {
                    let entry = |pod: Pod| (pod.key.clone(), Arc::new(pod));
                    *pods = listed.into_iter().map(entry).collect();
                    true
                }
                Change::Applied(pod) => {
                    let pod = Arc::new(pod);
                    pods.insert(pod.key.clone(), pod.clone()) != Some(pod)
                }
                Change::Deleted(key) => pods.remove(&key).is_some(),
            }
        });
    }
}
