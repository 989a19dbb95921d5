//! A pod's endpoint.

use ipnetwork::IpNetwork;
use ovnkube_cni::{Attachment, Code, Error, Sandbox};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Overlay;
use super::schema::{self, Dns, Guid, HcnEndpoint, IpConfig, Policy, Route};
use crate::config::Config;
use crate::net::{Family, Mac, Protocol, Subnet};
use crate::objects::ObjectKey;
use crate::objects::annotations::{POD_NETWORKS, PodNetwork};

/// The suffix of our pods' endpoint names. It distinguishes them from other programs' endpoints on
/// the same network.
const SUFFIX: &str = "_ovnkube";

/// The arguments of a pod's ADD, saved on the host so that its endpoint can be recreated.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::node) struct SandboxRecord {
    container: String,
    interface: String,
    pod_namespace: String,
    pod_name: String,
    pub namespace: Guid,
    pub address: IpNetwork,
    pub mac: Mac,
    dns: Dns,
    port_mappings: Vec<Policy>,
}

impl SandboxRecord {
    pub fn new(sandbox: &Sandbox, network: &PodNetwork) -> Result<Self, Error> {
        let address = network.addresses.iter().copied().find(IpNetwork::is_ipv4);
        let address = address.ok_or_else(|| {
            let message = format!("{POD_NETWORKS} has no IPv4 address, which a Windows pod needs");
            Error::new(Code::INVALID_CONFIG, message)
        })?;
        let port_mappings = sandbox.port_mappings.iter().map(port_mapping);
        Ok(Self {
            container: sandbox.attachment.container.clone(),
            interface: sandbox.attachment.interface.clone(),
            pod_namespace: sandbox.namespace.clone(),
            pod_name: sandbox.name.clone(),
            namespace: namespace_of(sandbox)?,
            address,
            mac: network.mac,
            dns: Dns {
                server_list: sandbox.dns.servers.clone(),
                search: sandbox.dns.searches.clone(),
                options: sandbox.dns.options.clone(),
            },
            port_mappings: port_mappings.collect::<Result<_, _>>()?,
        })
    }

    pub fn pod(&self) -> ObjectKey {
        ObjectKey::new(&self.pod_namespace, &self.pod_name)
    }

    pub fn attachment(&self) -> Attachment {
        Attachment::new(&self.container, &self.interface)
    }

    pub fn endpoint(&self, overlay: &Overlay, config: &Config) -> HcnEndpoint {
        let services = config.network.service_cidr(Family::V4);
        let mut inside: Vec<_> = config.network.pod_ranges(Family::V4).collect();
        if !(inside.iter()).any(|range| range.contains(overlay.subnet.ip())) {
            inside.push(overlay.subnet);
        }
        inside.extend(services);
        let mut policies = vec![
            // Translating a packet for a Service would hide it from the load balancer.
            Policy::new("OutBoundNAT", json!({"Exceptions": inside})),
            // A pod that a load balancer sends to itself must see another source than its own.
            Policy::new("OutBoundNAT", json!({"Destinations": [self.address.ip()]})),
            Policy::new(
                "ProviderAddress",
                json!({"ProviderAddress": overlay.address}),
            ),
        ];
        let route = |range| json!({"DestinationPrefix": range, "NeedEncap": true});
        policies.extend(services.map(|range| Policy::new("SDNRoute", route(range))));
        policies.extend(self.port_mappings.iter().cloned());
        HcnEndpoint {
            name: endpoint_name(&self.attachment()),
            host_compute_network: Some(overlay.id),
            ip_configurations: vec![IpConfig {
                ip_address: self.address.ip().to_string(),
                prefix_length: self.address.prefix(),
            }],
            mac_address: schema::dashed(self.mac),
            routes: vec![Route::default_via(overlay.subnet.router_address())],
            dns: self.dns.clone(),
            policies,
            ..HcnEndpoint::default()
        }
    }
}

pub(in crate::node) fn endpoint_name(attachment: &Attachment) -> String {
    format!("{}_{}{SUFFIX}", attachment.container, attachment.interface)
}

/// Recovers the attachment from an endpoint's name, in case its record is lost.
pub(in crate::node) fn attachment_of(endpoint: &HcnEndpoint) -> Option<Attachment> {
    let (container, interface) = endpoint.name.strip_suffix(SUFFIX)?.rsplit_once('_')?;
    Some(Attachment::new(container, interface))
}

pub(in crate::node) fn namespace_of(sandbox: &Sandbox) -> Result<Guid, Error> {
    let text = &sandbox.netns;
    text.trim_matches(['{', '}']).parse().map_err(|_| {
        let message = format!(
            "CNI_NETNS is {text:?}, not the GUID of a network namespace; the runtime must be containerd"
        );
        Error::new(Code::INVALID_ENVIRONMENT, message)
    })
}

fn port_mapping(mapping: &ovnkube_cni::PortMapping) -> Result<Policy, Error> {
    let refused = |problem: String| {
        let message = format!("host port {}: {problem}", mapping.host_port);
        Error::new(Code::INVALID_CONFIG, message)
    };
    let name = Some(mapping.protocol.as_str()).filter(|name| !name.is_empty());
    let is_named = |it: &Protocol| name.is_none_or(|name| name.eq_ignore_ascii_case(it.as_str()));
    let protocol = (Protocol::ALL.into_iter().find(is_named))
        .and_then(schema::protocol_number)
        .ok_or_else(|| refused(format!("Windows cannot map {:?}", mapping.protocol)))?;
    let mut settings = json!({
        "Protocol": protocol,
        "InternalPort": mapping.container_port,
        "ExternalPort": mapping.host_port,
    });
    if !matches!(mapping.host_ip.as_str(), "" | "0.0.0.0") {
        let address = mapping.host_ip.parse::<std::net::Ipv4Addr>();
        let not_ipv4 = |_| refused(format!("{:?} is not an IPv4 address", mapping.host_ip));
        settings["VIP"] = json!(address.map_err(not_ipv4)?);
    }
    Ok(Policy::new("PortMapping", settings))
}
