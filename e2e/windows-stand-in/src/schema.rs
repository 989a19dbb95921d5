//! What the Host Network Service accepts, after Microsoft's `HNS_Schema` reference and hcsshim.
//! Only the policies that an overlay network uses are here.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

macro_rules! strict {
    ($($item:item)*) => {$(
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields, rename_all = "PascalCase")]
        $item
    )*};
}

strict! {
    pub struct Version { pub major: u32, pub minor: u32 }
    pub struct Query { pub schema_version: Version, pub flags: Option<u32> }
    pub struct Route { next_hop: Ipv4Addr, destination_prefix: Prefix, metric: Option<u16> }
    pub struct Subnet {
        pub ip_address_prefix: Prefix,
        routes: Vec<Route>,
        policies: Vec<SubnetPolicy>,
    }
    pub enum IpamType { Static }
    pub struct Ipam { r#type: IpamType, pub subnets: Vec<Subnet> }
    pub enum NetworkType { Overlay }
    pub struct Network {
        pub schema_version: Version,
        pub name: String,
        r#type: NetworkType,
        flags: Option<u32>,
        pub ipams: Vec<Ipam>,
        #[serde(default)]
        pub policies: Vec<NetworkPolicy>,
    }
    pub struct IpConfig { pub ip_address: Ipv4Addr, prefix_length: Option<u8> }
    pub struct Dns {
        domain: Option<String>,
        search: Option<Vec<String>>,
        server_list: Option<Vec<String>>,
        options: Option<Vec<String>>,
    }
    pub struct Endpoint {
        pub schema_version: Version,
        name: Option<String>,
        pub host_compute_network: String,
        pub ip_configurations: [IpConfig; 1],
        pub mac_address: String,
        #[serde(default)]
        pub flags: u32,
        routes: Option<Vec<Route>>,
        dns: Option<Dns>,
        #[serde(default)]
        pub policies: Vec<EndpointPolicy>,
    }
    pub struct PortMapping {
        protocol: u32,
        internal_port: u16,
        external_port: u16,
        distribution_type: Option<u32>,
        flags: Option<u32>,
    }
    pub struct LoadBalancer {
        pub schema_version: Version,
        pub host_compute_endpoints: Vec<String>,
        #[serde(rename = "SourceVIP")]
        source_vip: Ipv4Addr,
        #[serde(rename = "FrontendVIPs")]
        frontend_vips: Option<Vec<Ipv4Addr>>,
        port_mappings: [PortMapping; 1],
        flags: Option<u32>,
    }
    pub enum RequestType { Add, Remove }
    pub enum EndpointRequestType { Update }
    pub struct EndpointRequest {
        resource_type: NetworkResource,
        request_type: EndpointRequestType,
        settings: EndpointPolicies,
    }
    pub struct EndpointPolicies { policies: Vec<EndpointPolicy> }
    pub struct Request<Resource, Settings> {
        resource_type: Resource,
        pub request_type: RequestType,
        pub settings: Settings,
    }
    pub enum NetworkResource { Policy }
    pub struct NetworkPolicies { policies: Vec<NetworkPolicy> }
    pub enum NamespaceResource { Endpoint }
    pub struct NamespaceEndpoint { pub endpoint_id: String }
}

macro_rules! policies {
    ($($item:item)*) => {$(
        #[derive(Serialize, Deserialize)]
        #[serde(deny_unknown_fields, rename_all_fields = "PascalCase")]
        #[serde(tag = "Type", content = "Settings")]
        $item
    )*};
}

policies! {
    pub enum SubnetPolicy {
        #[serde(rename = "VSID")]
        Vsid { isolation_id: u32 },
    }
    pub enum NetworkPolicy {
        NetAdapterName { network_adapter_name: String },
        #[serde(rename = "AutomaticDNS")]
        AutomaticDns { enable: bool },
        VxlanPort { port: u16 },
        HostRoute {},
        RemoteSubnetRoute {
            destination_prefix: Prefix,
            isolation_id: u16,
            provider_address: Ipv4Addr,
            distributed_router_mac_address: String,
        },
    }
    pub enum EndpointPolicy {
        /// `Acls::read` checks the settings.
        #[serde(rename = "ACL")]
        Acl(serde_json::Value),
        #[serde(rename = "OutBoundNAT")]
        OutboundNat { exceptions: Option<Vec<Prefix>>, destinations: Option<Vec<Ipv4Addr>> },
        #[serde(rename = "SDNRoute")]
        SdnRoute { destination_prefix: Prefix, need_encap: bool },
        ProviderAddress { provider_address: Ipv4Addr },
        PortMapping {
            protocol: u32,
            internal_port: u16,
            external_port: u16,
            #[serde(rename = "VIP")]
            vip: Option<Ipv4Addr>,
        },
    }
}

#[derive(Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Prefix(Ipv4Addr, u8);

impl Prefix {
    pub fn contains(&self, address: Ipv4Addr) -> bool {
        u64::from(self.0.to_bits() ^ address.to_bits()) >> (32 - self.1) == 0
    }
}

impl TryFrom<String> for Prefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parts = text.split_once('/');
        let prefix = parts.and_then(|(ip, bits)| Some(Self(ip.parse().ok()?, bits.parse().ok()?)));
        (prefix.filter(|it| it.1 <= 32)).ok_or_else(|| format!("{text:?} is not an IPv4 prefix"))
    }
}
