//! The Kubernetes edge: watches become small typed objects, and writes go back.

pub(crate) mod annotations;
pub(crate) mod api;
mod backends;
mod endpoint_slice;
pub(crate) mod events;
pub(crate) mod lease;
pub(crate) mod limit;
mod meta;
pub(crate) mod misspelling;
mod namespace;
pub(crate) mod network_policy;
mod node;
mod pod;
mod pod_spec;
mod pod_status;
pub(crate) mod selector;
mod service;
pub(crate) mod state;
pub(crate) mod store;
pub(crate) mod watch;

pub(crate) use backends::Backends;
pub(crate) use endpoint_slice::{Endpoint, EndpointSlice};
pub(crate) use meta::{Kind, Labels, Meta, ObjectKey, Revision, kind};
pub(crate) use namespace::Namespace;
pub(crate) use network_policy::NetworkPolicy;
pub(crate) use node::Node;
pub(crate) use pod::Pod;
pub(crate) use pod_spec::{HostPort, PodSpec};
pub(crate) use pod_status::{AddressCondition, PodAddresses, PodStatus};
pub(crate) use service::{AddressClaims, Service, ServicePort};
