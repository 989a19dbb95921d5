//! What the controller and the agent read of a Pod's spec.

use std::net::{AddrParseError, IpAddr};

use serde::Deserialize;
use smol_str::SmolStr;

use crate::net::Protocol;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    pub node_name: SmolStr,
    pub host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    restart_policy: SmolStr,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerPort {
    name: Option<SmolStr>,
    container_port: u16,
    protocol: Protocol,
    host_port: u16,
    #[serde(rename = "hostIP")]
    host_ip: SmolStr,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NamedPort {
    pub name: SmolStr,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct HostPort {
    pub host_port: u16,
    pub container_port: u16,
    pub protocol: Protocol,
    /// The API server does not check it.
    pub host_ip: SmolStr,
}

impl HostPort {
    /// `None` is every address of every family, and an unspecified one is every address of its own.
    pub fn address(&self) -> Result<Option<IpAddr>, AddrParseError> {
        let given = (!self.host_ip.is_empty()).then(|| self.host_ip.parse());
        given.transpose()
    }

    /// Whether it is open on `ip`, which is one of the node's addresses.
    pub fn is_open_on(&self, ip: IpAddr) -> bool {
        let covers =
            |own: IpAddr| own == ip || own.is_unspecified() && own.is_ipv4() == ip.is_ipv4();
        self.address().is_ok_and(|own| own.is_none_or(covers))
    }
}

impl PodSpec {
    /// Those of the containers that run for as long as the pod does.
    fn ports(&self) -> impl Iterator<Item = &ContainerPort> {
        let sidecars = (self.init_containers.iter()).filter(|it| it.restart_policy == "Always");
        (self.containers.iter().chain(sidecars)).flat_map(|container| &container.ports)
    }

    pub fn named_ports(&self) -> impl Iterator<Item = NamedPort> {
        self.ports().filter_map(|port| {
            Some(NamedPort {
                name: port.name.clone()?,
                protocol: port.protocol,
                port: port.container_port,
            })
        })
    }

    /// None for a `hostNetwork` pod, whose ports are the host's own.
    pub fn host_ports(&self) -> impl Iterator<Item = HostPort> {
        let mapped = self
            .ports()
            .filter(|port| port.host_port != 0 && !self.host_network);
        mapped.map(|port| HostPort {
            host_port: port.host_port,
            container_port: port.container_port,
            protocol: port.protocol,
            host_ip: port.host_ip.clone(),
        })
    }
}
