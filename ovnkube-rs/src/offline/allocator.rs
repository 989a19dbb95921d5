//! Subnets and addresses by name, for a program that has no Kubernetes objects.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::Deserialize;
use serde_json::json;

use super::Planner;
use crate::config::Config;
use crate::ipam::{Assignment, NodeProblem, PodProblem};
use crate::objects::cluster::Cluster;
use crate::objects::store::Change;
use crate::objects::{Namespace, Node, ObjectKey, Pod, PodAddresses};

const NAMESPACE: &str = "default";

/// Hands out node subnets and pod addresses from `--cluster-subnets`, as the controller does.
///
/// It stores nothing. After a restart, add every node and pod with what it held before any new one.
///
/// ```
/// use ovnkube_rs::{AllocationErrorKind, Allocator, Config};
///
/// let config = Config::builder().cluster_subnet("10.244.0.0/23".parse()?, 24).build()?;
/// let mut allocator = Allocator::new(&config)?;
/// allocator.add_node("old", &["10.244.0.0/24".parse()?])?;
/// assert_eq!(allocator.add_node("new", &[])?, ["10.244.1.0/24".parse()?]);
/// let full = allocator.add_node("third", &[]).unwrap_err();
/// assert_eq!(full.kind(), AllocationErrorKind::Exhausted);
///
/// let first = allocator.add_pod("web", "new", &[])?;
/// let taken = allocator.add_pod("rival", "new", &first).unwrap_err();
/// assert_eq!(taken.kind(), AllocationErrorKind::Taken);
/// allocator.remove_pod("web");
/// assert_ne!(allocator.add_pod("db", "new", &[])?, first, "not reused at once");
///
/// allocator.remove_node("old");
/// assert_eq!(allocator.add_node("third", &[])?, ["10.244.0.0/24".parse()?]);
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Allocator(Planner);

/// Why something cannot be handed out. It displays as one line.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct AllocationError {
    kind: AllocationErrorKind,
    message: String,
}

/// The kinds of [`AllocationError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum AllocationErrorKind {
    /// No subnet, node id or address is free.
    Exhausted,
    /// Another node or pod has what is held.
    Taken,
    /// What is held lies outside the pod ranges, or outside the node's subnet.
    OutOfRange,
    /// The pod's node has not been added.
    UnknownNode,
    /// The name or the settings cannot be used.
    Invalid,
}

impl AllocationError {
    /// What went wrong, for a program to act on.
    pub fn kind(&self) -> AllocationErrorKind {
        self.kind
    }

    fn invalid(cause: impl ToString) -> Self {
        let (kind, message) = (AllocationErrorKind::Invalid, cause.to_string());
        Self { kind, message }
    }

    fn of_node(name: &str, problem: &NodeProblem) -> Self {
        let kind = match problem {
            NodeProblem::SubnetsExhausted { .. }
            | NodeProblem::TooManyNetworks
            | NodeProblem::IdsExhausted => AllocationErrorKind::Exhausted,
            NodeProblem::SubnetTaken { .. } => AllocationErrorKind::Taken,
            NodeProblem::SubnetOutsideRanges(_) => AllocationErrorKind::OutOfRange,
            NodeProblem::NoIpv4 | NodeProblem::ReservedName => AllocationErrorKind::Invalid,
        };
        let message = format!("node {name}: {problem}");
        Self { kind, message }
    }

    fn of_pod(name: &str, problem: &PodProblem) -> Self {
        let kind = match problem {
            PodProblem::Exhausted(_) => AllocationErrorKind::Exhausted,
            PodProblem::Taken(..) => AllocationErrorKind::Taken,
            PodProblem::OutsideSubnet(_) => AllocationErrorKind::OutOfRange,
            PodProblem::NodeNotReady => AllocationErrorKind::UnknownNode,
            PodProblem::Unreadable | PodProblem::NamespaceUnknown | PodProblem::ReservedName => {
                AllocationErrorKind::Invalid
            }
        };
        let message = format!("pod {name}: {problem}");
        Self { kind, message }
    }
}

impl Allocator {
    /// Starts with everything free.
    pub fn new(config: &Config) -> Result<Self, AllocationError> {
        let mut cluster = Cluster::default();
        let namespace = Namespace::deserialize(json!({"metadata": {"name": NAMESPACE}}));
        cluster.apply(Change::Applied(namespace.map_err(AllocationError::invalid)?).into());
        let planner = Planner::of(config, &Default::default(), cluster);
        planner.map(Self).map_err(AllocationError::invalid)
    }

    /// Gives a node a subnet in each family: those in `held`, or else free ones.
    /// A node that is refused is not kept.
    pub fn add_node(
        &mut self,
        name: &str,
        held: &[IpNetwork],
    ) -> Result<Vec<IpNetwork>, AllocationError> {
        let config = self.0.0.inputs().config;
        let zone = json!({"k8s.ovn.org/zone-name": config.network.zone});
        let node = Node::deserialize(json!({"metadata": {"name": name, "annotations": zone}}));
        let mut node = node.map_err(AllocationError::invalid)?;
        node.subnets = Ok(match held {
            [] => self.0.node_subnets(name),
            held => held.to_vec(),
        });
        self.0.0.apply(Change::Applied(node));
        let allocation = self.0.0.inputs().nodes.get(name);
        let Some(problem) = allocation.and_then(|it| it.problems.first()) else {
            return Ok(self.0.node_subnets(name));
        };
        let error = AllocationError::of_node(name, problem);
        self.remove_node(name);
        Err(error)
    }

    /// Frees its subnets. Remove its pods first.
    pub fn remove_node(&mut self, name: &str) {
        let key = ObjectKey::cluster_scoped(name);
        self.0.0.apply(Change::<Node>::Deleted(key));
    }

    /// Gives a pod on `node` an address in each family: those in `held`, or else free ones.
    /// A pod that is refused is not kept.
    pub fn add_pod(
        &mut self,
        name: &str,
        node: &str,
        held: &[IpAddr],
    ) -> Result<Vec<IpAddr>, AllocationError> {
        let metadata = json!({"namespace": NAMESPACE, "name": name});
        let pod = Pod::deserialize(json!({"metadata": metadata, "spec": {"nodeName": node}}));
        let mut pod = pod.map_err(AllocationError::invalid)?;
        pod.recorded = Ok(PodAddresses::derived(held));
        pod.trust_annotation();
        let key = pod.key.clone();
        self.0.0.apply(Change::Applied(pod.clone()));
        let error = match self.0.0.inputs().pods.outcome(&key).cloned() {
            Some(Ok(Assignment { addresses, .. })) => {
                // Record the addresses on the pod, or another pod that claims them would win.
                pod.recorded = Ok(Some(addresses.clone()));
                pod.trust_annotation();
                self.0.0.apply(Change::Applied(pod));
                return Ok(addresses.ips.to_vec());
            }
            Some(Err(problem)) => AllocationError::of_pod(name, &problem),
            None => AllocationError::invalid(format!("pod {name}: it names no node")),
        };
        self.remove_pod(name);
        Err(error)
    }

    /// Frees its addresses.
    pub fn remove_pod(&mut self, name: &str) {
        let key = ObjectKey::new(NAMESPACE, name);
        self.0.0.apply(Change::<Pod>::Deleted(key));
    }
}
