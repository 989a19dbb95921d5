//! Slim forms of the Kubernetes objects that we read, and the stores that hold them. No I/O.

mod acl_logging;
pub(crate) mod admin_policy;
pub(crate) mod annotations;
mod backends;
pub(crate) mod cloud_address;
pub(crate) mod cluster;
pub(crate) mod dns_answers;
pub(crate) mod dns_name_resolver;
pub(crate) mod egress_firewall;
pub(crate) mod egress_ip;
pub(crate) mod egress_node;
pub(crate) mod egress_qos;
pub(crate) mod egress_service;
mod endpoint_slice;
pub(crate) mod external_route;
pub(crate) mod limit;
mod meta;
pub(crate) mod misspelling;
mod namespace;
pub(crate) mod network_policy;
pub(crate) mod network_qos;
mod node;
pub(crate) mod patch;
pub(crate) mod placement;
mod pod;
mod pod_hops;
mod pod_spec;
mod pod_status;
pub(crate) mod reachability;
mod service;
pub(crate) mod status;
pub(crate) mod store;
pub(crate) mod warning;

pub(crate) use admin_policy::{
    AdminNetworkPolicy, BaselineAdminNetworkPolicy, ClusterNetworkPolicy,
};
pub(crate) use backends::Backends;
pub(crate) use cloud_address::CloudAddress;
pub(crate) use dns_answers::DnsAnswers;
pub(crate) use dns_name_resolver::DnsNameResolver;
pub(crate) use egress_firewall::EgressFirewall;
pub(crate) use egress_ip::EgressIp;
pub(crate) use egress_qos::EgressQos;
pub(crate) use egress_service::EgressService;
pub(crate) use endpoint_slice::{Endpoint, EndpointSlice};
pub(crate) use external_route::ExternalRoute;
pub(crate) use meta::{Kind, Meta, ObjectId, ObjectKey, Revision, Source, kind};
pub(crate) use namespace::Namespace;
pub(crate) use network_policy::NetworkPolicy;
pub(crate) use network_qos::NetworkQos;
pub(crate) use node::Node;
pub(crate) use pod::{Pod, PodWire};
pub(crate) use pod_spec::HostPort;
pub(crate) use pod_status::{AddressCondition, PodAddresses};
pub(crate) use reachability::Reachability;
pub(crate) use service::{AddressClaims, Service, ServicePort};
