//! The addresses and ports at which this node takes connections for Services and pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnetwork::IpNetwork;

use crate::config::{Config, GatewayMode};
use crate::net::{Family, Masquerade, Protocol};
use crate::node::pods::Pod;
use crate::objects::{AddressClaims, Backends, EndpointSlice, Service, ServicePort};

pub(super) type Entrances = BTreeMap<Frontend, Entrance>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Frontend {
    pub family: Family,
    /// `None` is every address of the host.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Entrance {
    pub way: Way,
    /// Who may enter; `None` is everybody.
    pub admitted: Option<Vec<IpNetwork>>,
    /// Whether a client keeps its backend.
    pub sticky: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Way {
    /// To any backend, through the cluster IP.
    Cluster(SocketAddr),
    /// `externalTrafficPolicy: Local`: outsiders go to `targets`, the host and pods to `cluster_ip`.
    Local {
        cluster_ip: SocketAddr,
        targets: Vec<SocketAddr>,
        /// Whether a target is the host itself, which no gateway router can show the client to.
        on_host: bool,
    },
    /// `internalTrafficPolicy: Local`: the host's own calls to a cluster IP.
    OwnBackends(Vec<SocketAddr>),
    HostPort(SocketAddr),
}

impl Way {
    /// Everything that the host's rules may put in the frontend's place, apart from relays.
    pub fn targets(&self) -> impl Iterator<Item = SocketAddr> {
        let (one, more) = match self {
            Self::Cluster(only) | Self::HostPort(only) => (Some(*only), &[][..]),
            Self::Local {
                cluster_ip,
                targets,
                ..
            } => (Some(*cluster_ip), &targets[..]),
            Self::OwnBackends(targets) => (None, &targets[..]),
        };
        one.into_iter().chain(more.iter().copied())
    }
}

/// What one Service asks of this node. Most ask nothing.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Demands {
    pub entrances: Vec<(Frontend, Entrance)>,
    pub health_check: Option<HealthCheck>,
    pub udp_backends: UdpBackends,
}

/// Where OVN may send the UDP flows to each frontend. The frontends of one port share their set.
pub(super) type UdpBackends = BTreeMap<Frontend, Arc<BTreeSet<SocketAddr>>>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct HealthCheck {
    pub port: u16,
    pub ready_endpoints: usize,
}

/// This node, as the demands on it depend on it.
#[derive(Clone, Copy)]
pub(super) struct Here<'a> {
    pub node: &'a str,
    pub config: &'a Config,
    pub claims: &'a AddressClaims,
}

impl Here<'_> {
    pub fn demands_of(self, service: &Service, slices: &[&EndpointSlice]) -> Demands {
        let mut demands = Demands::default();
        let mut ready_endpoints = 0;
        let network = &self.config.network;
        // The controller raises the Event. The health check stays, to say that nothing is here.
        let fits = (service.refusal(slices, |ip| network.is_pod_address(ip))).is_none();
        for cluster_ip in service.served_ips(network).filter(|_| fits) {
            let mut ready = BTreeSet::new();
            for port in &service.ports {
                let backends = Backends::new(slices.iter().copied(), port, Family::of(cluster_ip));
                let here = backends
                    .endpoints()
                    .filter(|endpoint| endpoint.ready && endpoint.node == self.node);
                ready.extend(here.map(|endpoint| endpoint.ip));
                let local = Vec::from_iter(backends.on(self.node));
                if port.protocol == Protocol::Udp {
                    let frontends = self.udp_backends(service, port, cluster_ip, &backends);
                    demands.udp_backends.extend(frontends);
                }
                self.add_port(&mut demands, service, port, cluster_ip, local);
            }
            // A dual-stack pod is one endpoint.
            ready_endpoints = ready_endpoints.max(ready.len());
        }
        let open = service.is_served() && self.config.gateway.node_port;
        let health_check_port = service.health_check_port.filter(|_| open);
        demands.health_check = health_check_port.map(|port| HealthCheck {
            port,
            ready_endpoints,
        });
        demands
    }

    /// Also returns each `hostIP` that is not an address.
    pub fn host_ports_of(pod: &Pod) -> (Vec<(Frontend, Entrance)>, Vec<&str>) {
        let (mut entrances, mut unreadable) = (Vec::new(), Vec::new());
        let addresses = pod
            .network
            .iter()
            .flatten()
            .flat_map(|network| &network.addresses);
        for port in &pod.host_ports {
            let Ok(host_ip) = port.address() else {
                unreadable.push(port.host_ip.as_str());
                continue;
            };
            for address in addresses.clone() {
                let family = Family::of(address.ip());
                if host_ip.is_none_or(|ip| Family::of(ip) == family) {
                    let way = Way::HostPort(SocketAddr::new(address.ip(), port.container_port));
                    let address = host_ip.filter(|ip| !ip.is_unspecified());
                    let frontend = Frontend {
                        family,
                        address,
                        protocol: port.protocol,
                        port: port.host_port,
                    };
                    entrances.push((
                        frontend,
                        Entrance {
                            way,
                            admitted: None,
                            sticky: false,
                        },
                    ));
                }
            }
        }
        (entrances, unreadable)
    }

    fn udp_backends(
        self,
        service: &Service,
        port: &ServicePort,
        cluster_ip: IpAddr,
        backends: &Backends,
    ) -> UdpBackends {
        let (mut used, local) = (backends.anywhere(), backends.on(self.node));
        if service.internal_local || service.external_local {
            used.extend(&local);
        }
        // The gateway router knows the host by another address.
        let disguised = |backend: &SocketAddr| {
            let host = self
                .config
                .network
                .masquerade_address(Family::of(backend.ip()), Masquerade::Host);
            SocketAddr::new(host, backend.port())
        };
        let on_host = used
            .intersection(&local)
            .filter(|backend| self.is_host(backend));
        let used = Arc::new(BTreeSet::from_iter(
            on_host.map(disguised).chain(used.iter().copied()),
        ));
        let family = Family::of(cluster_ip);
        let ips = self.outer_ips(service, port, family);
        let addresses = ips.chain([cluster_ip]).map(|ip| (Some(ip), port.port));
        let frontend = |(address, port)| Frontend {
            family,
            address,
            protocol: Protocol::Udp,
            port,
        };
        (addresses.chain(port.node_port.map(|port| (None, port))))
            .map(|called| (frontend(called), used.clone()))
            .collect()
    }

    fn outer_ips(
        self,
        service: &Service,
        port: &ServicePort,
        family: Family,
    ) -> impl Iterator<Item = IpAddr> {
        let ips = self.claims.outer_ips(service, port, self.config);
        ips.filter(move |ip| Family::of(*ip) == family)
    }

    fn add_port(
        self,
        demands: &mut Demands,
        service: &Service,
        port: &ServicePort,
        cluster_ip: IpAddr,
        local: Vec<SocketAddr>,
    ) {
        let family = Family::of(cluster_ip);
        let mut add = |address, number, way, admitted| {
            let frontend = Frontend {
                family,
                address,
                protocol: port.protocol,
                port: number,
            };
            let sticky = service.affinity_seconds.is_some();
            demands.entrances.push((
                frontend,
                Entrance {
                    way,
                    admitted,
                    sticky,
                },
            ));
        };
        if service.internal_local {
            add(
                Some(cluster_ip),
                port.port,
                Way::OwnBackends(local.clone()),
                None,
            );
        }
        if !self.config.gateway.node_port {
            return;
        }
        let cluster_ip = SocketAddr::new(cluster_ip, port.port);
        let way = match service.external_local {
            true => self.local_way(cluster_ip, port, local),
            false => Way::Cluster(cluster_ip),
        };
        for ip in self.outer_ips(service, port, family) {
            add(Some(ip), port.port, way.clone(), service.admitted(ip));
        }
        if let Some(node_port) = port.node_port {
            add(None, node_port, way, None);
        }
    }

    fn local_way(
        self,
        cluster_ip: SocketAddr,
        port: &ServicePort,
        mut targets: Vec<SocketAddr>,
    ) -> Way {
        let on_host = targets.iter().any(|backend| self.is_host(backend));
        // The node's switch balances this address, with session affinity as anywhere else.
        if self.config.gateway.mode == Some(GatewayMode::Local)
            && let Some(node_port) = port.node_port.filter(|_| !on_host)
        {
            let (network, family) = (&self.config.network, Family::of(cluster_ip.ip()));
            let ip = network.masquerade_address(family, Masquerade::LocalPolicy);
            targets = vec![SocketAddr::new(ip, node_port)];
        }
        Way::Local {
            cluster_ip,
            targets,
            on_host,
        }
    }

    fn is_host(self, backend: &SocketAddr) -> bool {
        !self.config.network.is_pod_address(backend.ip())
    }
}
