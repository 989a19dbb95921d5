//! Why a pod has no addresses.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::objects::ObjectKey;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum PodProblem {
    #[error("its node has no subnet yet")]
    NodeNotReady,
    #[error("its annotation cannot be read")]
    Unreadable,
    #[error("its namespace has not been seen yet")]
    NamespaceUnknown,
    #[error("its port would have the name of a node's gateway port; rename the pod")]
    ReservedName,
    #[error(
        "no address is free in {0}, its node's subnet; it gets one as soon as another pod there ends"
    )]
    Exhausted(IpNetwork),
    #[error("its address {0} belongs to {kind} {1}; delete this pod to get a free one", kind = if .1.namespace.is_empty() { "node" } else { "pod" })]
    Taken(IpAddr, Box<ObjectKey>),
    #[error("its address {0} is not a pod address of its node's subnet; delete the pod to get one")]
    OutsideSubnet(IpAddr),
}
