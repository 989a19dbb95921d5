//! HCN's JSON documents, as far as they are used. The service adds fields when it shows an object,
//! and shows other programs' objects too, so reading is lenient and addresses stay text.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::net::{Mac, Protocol};

pub(in crate::node) type Guid = ovnkube_ovsdb::Uuid;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct Network {
    pub name: String,
    pub r#type: String,
    pub flags: u32,
    pub ipams: Vec<Ipam>,
    pub policies: Vec<Policy>,
}

impl Network {
    /// A flag: a reboot removes the network, and with it the endpoints of the pods that died.
    pub const NON_PERSISTENT: u32 = 8;
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct Ipam {
    pub r#type: String,
    pub subnets: Vec<Subnet>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct Subnet {
    pub ip_address_prefix: String,
    pub routes: Vec<Route>,
    pub policies: Vec<Policy>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct Route {
    pub destination_prefix: String,
    pub next_hop: String,
}

impl Route {
    pub fn default_via(gateway: IpAddr) -> Self {
        Self {
            destination_prefix: "0.0.0.0/0".to_owned(),
            next_hop: gateway.to_string(),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct Policy {
    pub r#type: String,
    pub settings: Value,
}

impl Policy {
    pub fn new(r#type: &str, settings: Value) -> Self {
        let r#type = r#type.to_owned();
        Self { r#type, settings }
    }

    /// The value of `key` in the first of `policies` that has this type.
    pub fn setting<'a>(policies: &'a [Self], r#type: &str, key: &str) -> Option<&'a Value> {
        let policy = policies.iter().find(|policy| policy.r#type == r#type)?;
        policy.settings.get(key)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct HcnEndpoint {
    pub name: String,
    pub host_compute_network: Option<Guid>,
    /// Set by attaching the endpoint, not by creating it.
    #[serde(skip_serializing)]
    pub host_compute_namespace: Option<Guid>,
    pub ip_configurations: Vec<IpConfig>,
    pub mac_address: String,
    pub flags: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub routes: Vec<Route>,
    #[serde(skip_serializing_if = "is_default")]
    pub dns: Dns,
    pub policies: Vec<Policy>,
}

impl HcnEndpoint {
    /// A flag: the endpoint stands for an address on another host, so that a load balancer can use
    /// it as a backend.
    pub const REMOTE: u32 = 1;

    pub fn is_remote(&self) -> bool {
        self.flags & Self::REMOTE != 0
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.ip_configurations.first()?.ip_address.parse().ok()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct IpConfig {
    pub ip_address: String,
    #[serde(skip_serializing_if = "is_default")]
    pub prefix_length: u8,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct Dns {
    #[serde(skip_serializing_if = "is_default")]
    pub server_list: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub search: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub options: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct LoadBalancer {
    pub host_compute_endpoints: BTreeSet<Guid>,
    #[serde(rename = "SourceVIP")]
    pub source_vip: String,
    /// Empty for the host's own addresses.
    #[serde(rename = "FrontendVIPs", skip_serializing_if = "is_default")]
    pub frontend_vips: Vec<String>,
    pub port_mappings: Vec<PortMapping>,
    pub flags: u32,
}

impl LoadBalancer {
    /// The backend sees the client's own address.
    pub const DIRECT_RETURN: u32 = 1;
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct PortMapping {
    pub protocol: u32,
    pub internal_port: u16,
    pub external_port: u16,
    pub distribution_type: u32,
    pub flags: u32,
}

impl PortMapping {
    /// A `distribution_type`.
    pub const BY_SOURCE_IP: u32 = 2;
    /// A flag: the host itself can reach the port.
    pub const LOCAL_ROUTED_VIP: u32 = 2;
}

/// `None` for a protocol that HCN lacks.
pub(super) fn protocol_number(protocol: Protocol) -> Option<u32> {
    match protocol {
        Protocol::Tcp => Some(6),
        Protocol::Udp => Some(17),
        Protocol::Sctp => None,
    }
}

/// Formats a MAC with dashes, as Windows does for endpoints.
pub(super) fn dashed(mac: Mac) -> String {
    mac.to_string().replace(':', "-").to_uppercase()
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
