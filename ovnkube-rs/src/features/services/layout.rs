//! Which of a Service's addresses go in which load balancer, and where each of those is attached.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use foldhash::HashSet;
use smol_str::{SmolStr, format_smolstr};

use super::balancer::Balancer;
use crate::config::GatewayMode;
use crate::net::{Family, Masquerade, Protocol};
use crate::networks::Network;
use crate::objects::{AddressClaims, Backends, EndpointSlice, Node, Service, ServicePort};
use crate::ovn::rows::{SetKey, joined};
use crate::ovn::tables::{LoadBalancerGroup, Router, Switch};
use crate::topology::Inputs;
use crate::topology::gateway::Gateway;

/// By scope, which is the last part of a load balancer's name.
type Balancers = BTreeMap<SmolStr, Balancer>;

/// The kinds of address at which a Service is called.
#[derive(Clone, Copy, PartialEq)]
enum FrontendKind {
    ClusterIp,
    /// An external IP or a load balancer's address.
    External,
    NodePort,
}

/// Where a node balances: its switch serves its pods, and its gateway router everyone else.
#[derive(Clone, Copy, PartialEq)]
enum Attachment {
    Switch,
    Router,
}

/// Whether a frontend has the same VIPs and backends on every node.
#[derive(Clone, Copy, PartialEq)]
enum Variation {
    Uniform,
    ByNode,
}

/// A node of this zone.
#[derive(Clone, Copy)]
struct ZoneNode<'a> {
    object: &'a Node,
    gateway: Option<Gateway<'a>>,
}

/// One port of the Service in one address family, with its backends.
struct PortBackends<'a> {
    port: &'a ServicePort,
    cluster_ip: IpAddr,
    backends: Backends<'a>,
    anywhere: OnceCell<SmolStr>,
}

impl PortBackends<'_> {
    /// All its backends as a `vips` value. It is built once, since many VIPs and rows share it.
    fn anywhere(&self) -> SmolStr {
        let list = self
            .anywhere
            .get_or_init(|| backend_list(self.backends.anywhere()));
        list.clone()
    }
}

/// Lays out the load balancers for a Service's ports of one protocol.
pub(super) struct Layout<'a> {
    inputs: Inputs<'a>,
    claims: &'a AddressClaims,
    service: &'a Service,
    targets: Vec<PortBackends<'a>>,
    /// Empty unless the Service depends on nodes.
    nodes: Vec<ZoneNode<'a>>,
    hinted: bool,
    /// Whether a node runs the userspace datapath.
    pub userspace: bool,
    /// The nodes that run a backend.
    with_backend: HashSet<&'a str>,
    /// The nodes that an endpoint's `forNodes` hint names.
    hinted_nodes: HashSet<&'a str>,
    /// The nodes whose gateway address is a backend.
    with_host_backend: HashSet<&'a str>,
}

impl<'a> Layout<'a> {
    pub fn new(
        inputs: Inputs<'a>,
        claims: &'a AddressClaims,
        service: &'a Service,
        slices: &[&'a EndpointSlice],
        protocol: Protocol,
    ) -> Self {
        let mut targets = Vec::new();
        for port in service
            .ports
            .iter()
            .filter(|port| port.protocol == protocol)
        {
            for cluster_ip in service.served_ips(&inputs.config.network) {
                let backends = Backends::new(slices.iter().copied(), port, Family::of(cluster_ip));
                targets.push(PortBackends {
                    port,
                    cluster_ip,
                    backends,
                    anywhere: OnceCell::new(),
                });
            }
        }
        let mut nodes = Vec::new();
        if !targets.is_empty() && super::depends_on_nodes(inputs, service, slices) {
            nodes.extend(inputs.local_nodes().map(|node| ZoneNode {
                object: node,
                gateway: Gateway::of(inputs, node.name()),
            }));
        }
        let endpoints = || {
            targets
                .iter()
                .flat_map(|target| target.backends.endpoints())
        };
        let ips: HashSet<IpAddr> = endpoints().map(|endpoint| endpoint.ip).collect();
        let with_host_backend = nodes
            .iter()
            .filter(|node| node.gateway_ips().any(|ip| ips.contains(&ip)));
        Self {
            inputs,
            claims,
            service,
            hinted: targets.iter().any(|target| target.backends.are_hinted()),
            with_backend: endpoints().map(|endpoint| endpoint.node.as_str()).collect(),
            hinted_nodes: endpoints()
                .flat_map(|endpoint| &endpoint.for_nodes)
                .map(SmolStr::as_str)
                .collect(),
            with_host_backend: with_host_backend.map(ZoneNode::name).collect(),
            userspace: nodes
                .iter()
                .filter_map(|node| node.gateway)
                .any(|gateway| gateway.config.userspace),
            targets,
            nodes,
        }
    }

    pub fn balancers(&self) -> Balancers {
        let mut balancers = Balancers::new();
        for frontend in [
            FrontendKind::ClusterIp,
            FrontendKind::External,
            FrontendKind::NodePort,
        ] {
            let has_node_port = |target: &PortBackends| target.port.node_port.is_some();
            if frontend == FrontendKind::NodePort && !self.targets.iter().any(has_node_port) {
                continue;
            }
            self.add_uniform(&mut balancers, frontend);
            for attachment in [Attachment::Switch, Attachment::Router] {
                if self.variation(frontend, attachment) == Variation::ByNode {
                    for (group, nodes) in self.node_groups(frontend, attachment) {
                        self.add_node_group(&mut balancers, frontend, attachment, &group, &nodes);
                    }
                }
            }
        }
        let refusing: Vec<_> = balancers
            .iter_mut()
            .filter_map(|(scope, balancer)| {
                Some((
                    format_smolstr!("{scope}_empty"),
                    balancer.split_off_empty_vips()?,
                ))
            })
            .collect();
        balancers.extend(refusing);
        self.merge_switch_and_router(&mut balancers);
        balancers
    }

    /// A node whose switch and router balance alike needs only one row for both.
    fn merge_switch_and_router(&self, balancers: &mut Balancers) {
        for node in &self.nodes {
            let [switch, router] =
                ["switch", "router"].map(|it| NodeGroup::Node(node.name()).scope(it));
            let are_alike = (balancers.get(&switch).zip(balancers.get(&router)))
                .is_some_and(|(switch, router)| switch.vips == router.vips);
            if are_alike && let Some(mut both) = balancers.remove(&router) {
                let switch = balancers.remove(&switch);
                both.attached_to
                    .extend(switch.into_iter().flat_map(|it| it.attached_to));
                balancers.insert(NodeGroup::Node(node.name()).scope("both"), both);
            }
        }
    }

    fn variation(&self, frontend: FrontendKind, attachment: Attachment) -> Variation {
        let Service {
            internal_local,
            external_local,
            ..
        } = *self.service;
        let varies = match (frontend, attachment) {
            (FrontendKind::ClusterIp, Attachment::Switch) => internal_local,
            (FrontendKind::External, Attachment::Switch) => false,
            // Each node has VIPs for its own addresses only, so its flows do not grow with the cluster.
            (FrontendKind::NodePort, _) => true,
            (FrontendKind::External, Attachment::Router) if external_local => true,
            // A router ignores `internal_local`, since the host DNATs outside clients to the cluster
            // IP. Its backends vary only where one is the router's own address.
            (_, Attachment::Router) => !self.with_host_backend.is_empty(),
        };
        if varies || self.hinted {
            Variation::ByNode
        } else {
            Variation::Uniform
        }
    }

    fn add_uniform(&self, balancers: &mut Balancers, frontend: FrontendKind) {
        let uniform = |attachment| self.variation(frontend, attachment) == Variation::Uniform;
        let network = self.inputs.network;
        let (scope, group) = match (uniform(Attachment::Switch), uniform(Attachment::Router)) {
            (true, true) => ("cluster", network.cluster_balancers()),
            (true, false) => ("cluster_switch", network.switch_balancers()),
            (false, true) => ("cluster_router", network.router_balancers()),
            (false, false) => return,
        };
        for target in &self.targets {
            for vip in self.vips(target, frontend, &[]) {
                let balancer = balancers.entry(scope.into()).or_insert_with(|| Balancer {
                    on_routers: uniform(Attachment::Router),
                    attached_to: vec![LoadBalancerGroup::load_balancer(group.clone())],
                    ..Balancer::default()
                });
                balancer.vips.insert(vip, target.anywhere());
            }
        }
    }

    /// Groups the nodes that have the same VIPs and backends, and so can share a row.
    fn node_groups(
        &self,
        frontend: FrontendKind,
        attachment: Attachment,
    ) -> BTreeMap<NodeGroup<'a>, Vec<ZoneNode<'a>>> {
        let Service {
            internal_local,
            external_local: local,
            ..
        } = *self.service;
        let by_address = frontend == FrontendKind::NodePort;
        let mut node_groups = BTreeMap::<_, Vec<_>>::new();
        for node in self
            .nodes
            .iter()
            .filter(|node| attachment == Attachment::Switch || node.gateway.is_some())
        {
            let name = node.name();
            let needs_own_row = match attachment {
                // A switch with a backend needs hairpin flows. Before 25.09, ovn-controller writes
                // them for a new row, but not when an existing row is attached to another switch.
                Attachment::Switch => {
                    self.with_backend.contains(name)
                        && (internal_local || self.inputs.ovn.misses_late_hairpin_flows())
                }
                Attachment::Router => {
                    self.with_host_backend.contains(name)
                        || (local && self.with_backend.contains(name))
                }
            };
            let group = match &node.object.topology_zone {
                _ if needs_own_row || by_address || self.hinted_nodes.contains(name) => {
                    NodeGroup::Node(name)
                }
                Some(zone) if self.hinted => NodeGroup::Zone(zone),
                _ => NodeGroup::Others,
            };
            node_groups.entry(group).or_default().push(*node);
        }
        node_groups
    }

    fn add_node_group(
        &self,
        balancers: &mut Balancers,
        frontend: FrontendKind,
        attachment: Attachment,
        group: &NodeGroup,
        nodes: &[ZoneNode],
    ) {
        let Some(node) = nodes.first() else { return };
        if frontend == FrontendKind::NodePort && !node.balances_node_ports(attachment) {
            return;
        }
        let local_only = match (frontend, attachment) {
            (FrontendKind::ClusterIp, Attachment::Switch) => self.service.internal_local,
            (FrontendKind::External | FrontendKind::NodePort, Attachment::Router) => {
                self.service.external_local
            }
            _ => false,
        };
        let mut add = |vip, backends: &SmolStr| {
            let keeps_client_address =
                attachment == Attachment::Router && local_only && !backends.is_empty();
            let scope = group.scope(match attachment {
                Attachment::Switch => "switch",
                Attachment::Router if keeps_client_address => "local_router",
                Attachment::Router => "router",
            });
            let balancer = balancers.entry(scope).or_insert_with(|| Balancer {
                vips: BTreeMap::new(),
                keeps_client_address,
                on_routers: attachment == Attachment::Router,
                attached_to: nodes
                    .iter()
                    .map(|node| node.attachment_set(attachment, self.inputs.network))
                    .collect(),
            });
            balancer.vips.insert(vip, backends.clone());
        };
        for target in &self.targets {
            let vips = self.vips(target, frontend, nodes);
            if vips.is_empty() {
                continue;
            }
            let backends = self.backends_at(node, attachment, target, local_only);
            vips.iter().for_each(|vip| add(*vip, &backends));

            let for_host = (frontend, attachment) == (FrontendKind::NodePort, Attachment::Switch)
                && self.service.external_local;
            if let Some(vip) = vips.first().filter(|_| for_host) {
                let vip =
                    SocketAddr::new(self.masquerade(target, Masquerade::LocalPolicy), vip.port());
                add(vip, &backend_list(target.backends.on(node.name())));
            }
        }
    }

    fn backends_at(
        &self,
        node: &ZoneNode,
        attachment: Attachment,
        target: &PortBackends,
        local_only: bool,
    ) -> SmolStr {
        let is_own_backend =
            attachment == Attachment::Router && self.with_host_backend.contains(node.name());
        if !local_only && !self.hinted && !is_own_backend {
            return target.anywhere();
        }
        let zone = node.object.topology_zone.as_deref();
        let mut backends = match local_only {
            true => target.backends.on(node.name()),
            false => target.backends.near(node.name(), zone),
        };
        if is_own_backend {
            // The router shares the host's address and would not forward to it, so it reaches a
            // backend there at the host's masquerade address.
            let own = |backend: &SocketAddr| node.gateway_ips().any(|ip| ip == backend.ip());
            let own: Vec<_> = backends.extract_if(.., own).collect();
            let host = self.masquerade(target, Masquerade::Host);
            backends.extend(
                own.iter()
                    .map(|backend| SocketAddr::new(host, backend.port())),
            );
        }
        backend_list(backends)
    }

    fn masquerade(&self, target: &PortBackends, role: Masquerade) -> IpAddr {
        let network = &self.inputs.config.network;
        network.masquerade_address(Family::of(target.cluster_ip), role)
    }

    fn vips(
        &self,
        target: &PortBackends,
        frontend: FrontendKind,
        nodes: &[ZoneNode],
    ) -> Vec<SocketAddr> {
        let family = Family::of(target.cluster_ip);
        let (ips, port) = match (frontend, target.port.node_port) {
            (FrontendKind::ClusterIp, _) => (vec![target.cluster_ip], target.port.port),
            (FrontendKind::External, _) => (
                self.claims
                    .outer_ips(self.service, target.port, self.inputs.config)
                    .collect(),
                target.port.port,
            ),
            (FrontendKind::NodePort, None) => return Vec::new(),
            (FrontendKind::NodePort, Some(port)) => {
                (nodes.iter().flat_map(ZoneNode::host_ips).collect(), port)
            }
        };
        let ips = ips.into_iter().filter(|ip| Family::of(*ip) == family);
        ips.map(|ip| SocketAddr::new(ip, port)).collect()
    }
}

/// Nodes that share a load balancer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum NodeGroup<'a> {
    Node(&'a str),
    Zone(&'a str),
    Others,
}

impl NodeGroup<'_> {
    fn scope(&self, attachment: &str) -> SmolStr {
        match self {
            Self::Node(name) => format_smolstr!("node_{attachment}_{name}"),
            Self::Zone(name) => format_smolstr!("zone_{attachment}_{name}"),
            Self::Others => format_smolstr!("other_{attachment}"),
        }
    }
}

impl<'a> ZoneNode<'a> {
    fn name(&self) -> &'a str {
        self.object.name()
    }

    fn attachment_set(&self, attachment: Attachment, network: &Network) -> SetKey {
        match attachment {
            Attachment::Switch => Switch::load_balancer(network.node_switch(self.name())),
            Attachment::Router => Router::load_balancer(network.gateway_router(self.name())),
        }
    }

    fn gateway_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.gateway
            .filter(|gateway| gateway.shares_host_address())
            .into_iter()
            .flat_map(Gateway::addresses)
            .map(|address| address.ip())
    }

    fn host_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.object
            .host_addresses
            .iter()
            .flatten()
            .copied()
            .chain(self.gateway_ips())
    }

    /// In local mode the host turns a node port into the cluster IP before its router sees it.
    fn balances_node_ports(&self, attachment: Attachment) -> bool {
        self.gateway.is_some_and(|gateway| {
            gateway.config.node_port
                && (attachment == Attachment::Switch || gateway.config.mode == GatewayMode::Shared)
        })
    }
}

fn backend_list(backends: BTreeSet<SocketAddr>) -> SmolStr {
    joined(backends, ",").into()
}
