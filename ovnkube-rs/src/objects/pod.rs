//! What the controller keeps of a Pod.

use std::net::IpAddr;

use serde::Deserialize;
use serde::de::IgnoredAny;
use smol_str::SmolStr;

use super::annotations::{Malformed, OtherNetworks, POD_NETWORKS, PodNetwork};
use super::network_policy::PortName;
use super::pod_spec::{HostPort, NamedPort, PodSpec};
use super::pod_status::{AddressCondition, PodAddresses, PodIps, PodStatus};
use super::{Meta, ObjectKey, Revision, kind};
use crate::net::Labels;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct Pod {
    pub key: ObjectKey,
    pub revision: Revision,
    pub labels: Labels,
    /// Empty until it is scheduled.
    pub node: SmolStr,
    pub host_network: bool,
    /// Succeeded or failed: its sandbox is gone, though its annotation stays.
    pub finished: bool,
    pub named_ports: Box<[NamedPort]>,
    pub host_ports: Box<[HostPort]>,
    /// What its annotation says, which its author may have written.
    pub recorded: Result<Option<PodAddresses>, Box<Malformed>>,
    pub other_networks: OtherNetworks,
    pub address_condition: Option<AddressCondition>,
    /// What kubelet has reported for its sandbox. Empty for a `hostNetwork` pod.
    pub running_ips: PodIps,
    /// It stands for a static pod, whose sandbox outlives it.
    is_mirror: bool,
}

kind!(
    Pod,
    "Pod",
    "v1",
    "pods",
    /// A list is in order of name, so replicas are adjacent and can share one copy of their labels.
    fn share(&mut self, neighbour: &Self) {
        if self.labels == neighbour.labels {
            self.labels = neighbour.labels.clone();
        }
    }
);

impl Pod {
    /// Whether it should have a logical port.
    pub fn is_on_pod_network(&self) -> bool {
        !self.node.is_empty() && !self.host_network && !self.finished
    }

    pub fn annotated_addresses(&self) -> Option<&PodAddresses> {
        self.recorded.as_ref().ok()?.as_ref()
    }

    /// The addresses that a controller has assigned. A static pod's new mirror may be assigned
    /// addresses before kubelet reports that its sandbox already has others, and the sandbox's then
    /// count instead.
    pub fn assigned_addresses(&self) -> Option<&PodAddresses> {
        let assigned = self.address_condition.as_ref()?.assigned()?;
        let running = &self.running_ips;
        (!self.is_mirror || running.is_empty() || assigned.has_ips(running)).then_some(assigned)
    }

    /// The addresses that its status vouches for; none for a pod that still waits for them.
    pub fn proven_ips(&self) -> &[IpAddr] {
        self.assigned_addresses()
            .map_or(&self.running_ips, |assigned| &assigned.ips)
    }

    /// For objects that a user hands to a planner, where an annotation is meant as given.
    pub fn trust_annotation(&mut self) {
        if self.proven_ips().is_empty() {
            self.address_condition = self
                .annotated_addresses()
                .cloned()
                .map(AddressCondition::Assigned);
        }
    }

    /// Where two containers use one name, the first counts, as for a Service's target port.
    pub fn port_number(&self, wanted: &PortName) -> Option<u16> {
        let mut ports = self.named_ports.iter();
        let port = ports.find(|port| port.name == wanted.name && port.protocol == wanted.protocol);
        port.map(|port| port.port)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Wire {
    metadata: Meta<Annotations>,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "k8s.ovn.org/pod-networks")]
    networks: Option<String>,
    #[serde(rename = "kubernetes.io/config.mirror")]
    mirror: Option<IgnoredAny>,
}

impl From<Wire> for Pod {
    fn from(
        Wire {
            metadata,
            spec,
            status,
        }: Wire,
    ) -> Self {
        let annotation = metadata.annotations.networks.as_deref();
        let (recorded, other_networks) =
            match OtherNetworks::split::<PodNetwork>(POD_NETWORKS, annotation) {
                Ok((network, others)) => (Ok(network.as_ref().map(PodAddresses::from)), others),
                Err(malformed) => (Err(Box::new(malformed)), OtherNetworks::default()),
            };
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            labels: metadata.labels,
            named_ports: spec.named_ports().collect(),
            host_ports: spec.host_ports().collect(),
            node: spec.node_name,
            host_network: spec.host_network,
            finished: status.is_finished(),
            address_condition: status.address_condition(&metadata.uid),
            running_ips: match spec.host_network {
                true => PodIps::new(),
                false => status.running_ips(),
            },
            is_mirror: metadata.annotations.mirror.is_some(),
            recorded,
            other_networks,
        }
    }
}
