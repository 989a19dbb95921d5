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
    liveness_probe: Handler,
    readiness_probe: Handler,
    startup_probe: Handler,
    lifecycle: Lifecycle,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Lifecycle {
    post_start: Handler,
    pre_stop: Handler,
}

/// A probe or a hook. It has at most one action.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Handler {
    http_get: Option<Action>,
    tcp_socket: Option<Action>,
    grpc: Option<Action>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Action {
    /// A number, or the name of one of the container's ports.
    port: serde_json::Value,
}

impl Container {
    fn probe_ports(&self) -> impl Iterator<Item = u16> {
        let Lifecycle {
            post_start,
            pre_stop,
        } = &self.lifecycle;
        let handlers = [
            &self.liveness_probe,
            &self.readiness_probe,
            &self.startup_probe,
            post_start,
            pre_stop,
        ];
        let actions = handlers
            .into_iter()
            .flat_map(|it| [&it.http_get, &it.tcp_socket, &it.grpc]);
        actions
            .flatten()
            .filter_map(|Action { port }| match port.as_str() {
                Some(name) => (self.ports.iter())
                    .find(|it| it.name.as_deref() == Some(name))
                    .map(|it| it.container_port),
                None => port.as_u64()?.try_into().ok(),
            })
    }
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

    /// The TCP ports that kubelet calls, in order and once each.
    pub fn probe_ports(&self) -> Vec<u16> {
        let containers = self.containers.iter().chain(&self.init_containers);
        let ports =
            std::collections::BTreeSet::from_iter(containers.flat_map(Container::probe_ports));
        ports.into_iter().collect()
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
