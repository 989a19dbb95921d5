//! Which of a Service's addresses go in which load balancer, and where each of those is attached.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use foldhash::HashSet;
use smol_str::{SmolStr, format_smolstr};

use super::balancer::{Balancer, Vip};
use super::holders::{Attachment, Holders};
use super::node_groups::{NodeGroup, ZoneNode};
use super::templates::{Shape, Templates};
use crate::net::{Family, Masquerade, Protocol};
use crate::objects::{AddressClaims, Backends, EndpointSlice, Service, ServicePort};
use crate::ovn::group::{Group, SelectionId};
use crate::ovn::rows::joined;
use crate::ovn::tables::LoadBalancerGroup;
use crate::topology::Inputs;

/// By scope, which is the last part of a load balancer's name.
type Balancers = BTreeMap<SmolStr, Balancer>;

/// The kinds of address at which a Service is called.
#[derive(Clone, Copy, PartialEq)]
enum FrontendKind {
    ClusterIp,
    /// An external IP or a load balancer's address.
    External,
    NodePort,
    /// Where a host sends the outside clients of its node port under `externalTrafficPolicy: Local`.
    HostNodePort,
}

/// Whether a frontend has the same VIPs and backends on every node.
#[derive(Clone, Copy, PartialEq)]
enum Variation {
    Uniform,
    ByNode,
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
    /// Only those that the Service depends on.
    nodes: Vec<ZoneNode<'a>>,
    protocol: Protocol,
    /// `None` unless its node ports are templates.
    shape: Option<Shape>,
    exceptions: &'a BTreeSet<SmolStr>,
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
        templates: &'a Templates,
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
        if !targets.is_empty() && super::depends_on_nodes(inputs, templates, service, slices) {
            nodes.extend(inputs.local_nodes().map(|it| ZoneNode::new(inputs, it)));
        } else if targets.iter().any(|it| it.port.node_port.is_some()) {
            let exceptions = templates.exceptions.iter();
            let exceptions = exceptions.filter_map(|name| inputs.cluster.node(name));
            nodes.extend(exceptions.map(|it| ZoneNode::new(inputs, it)));
        }
        // Most Services depend on no node, and are spared these passes over their endpoints.
        let has_nodes = !nodes.is_empty();
        let endpoints = || {
            let targets = targets.iter().filter(move |_| has_nodes);
            targets.flat_map(|target| target.backends.endpoints())
        };
        let ips: HashSet<IpAddr> = endpoints().map(|endpoint| endpoint.ip).collect();
        let with_host_backend = nodes
            .iter()
            .filter(|node| node.gateway_ips().any(|ip| ips.contains(&ip)));
        Self {
            inputs,
            claims,
            service,
            protocol,
            // OVN's sessions have not been tried with templates.
            shape: (templates.shape).filter(|_| service.affinity_seconds.is_none()),
            exceptions: &templates.exceptions,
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
            FrontendKind::HostNodePort,
        ] {
            let has_node_port = self.targets.iter().any(|it| it.port.node_port.is_some());
            let is_served = match frontend {
                FrontendKind::ClusterIp | FrontendKind::External => true,
                FrontendKind::NodePort => has_node_port,
                FrontendKind::HostNodePort => has_node_port && self.service.external_local,
            };
            if !is_served {
                continue;
            }
            self.add_uniform(&mut balancers, frontend);
            for attachment in [Attachment::Switch, Attachment::Router] {
                for (group, nodes) in self.node_groups(frontend, attachment) {
                    self.add_node_group(&mut balancers, frontend, attachment, &group, &nodes);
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
        (balancers.into_iter())
            .map(|(scope, balancer)| (self.final_scope(scope, &balancer), balancer))
            .collect()
    }

    /// Names a row after its nodes, so that a change of those replaces it: ovn-northd recomputes if
    /// a row leaves a group and stays. A row keeps its name if its deletion could end UDP flows or sessions.
    fn final_scope(&self, scope: SmolStr, balancer: &Balancer) -> SmolStr {
        let has_state = (self.protocol == Protocol::Udp || self.service.affinity_seconds.is_some())
            && !balancer.vips.values().all(SmolStr::is_empty);
        if !balancer.moves || has_state || Holders::of(self.inputs) != Holders::OwnGroups {
            return scope;
        }
        let nodes = joined(balancer.attached_to.iter().map(|it| &it.row.id), " ");
        format_smolstr!("{scope}_{}", Group::from(SelectionId::of(&nodes)))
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
            (FrontendKind::HostNodePort, _) => true,
            // Each node has VIPs for its own addresses only, so its flows do not grow with the cluster.
            (FrontendKind::NodePort, Attachment::Switch) => self.shape.is_none(),
            (FrontendKind::NodePort, _) if !self.shape.is_some_and(|it| it.on_routers) => true,
            (FrontendKind::External | FrontendKind::NodePort, _) if external_local => true,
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
            for vip in self.vips(target, frontend, None) {
                let balancer = balancers
                    .entry(scope_for(scope.into(), vip))
                    .or_insert_with(|| Balancer {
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
        let is_node_port = matches!(
            frontend,
            FrontendKind::NodePort | FrontendKind::HostNodePort
        );
        let varies = self.variation(frontend, attachment) == Variation::ByNode;
        let mut node_groups = BTreeMap::<_, Vec<_>>::new();
        for node in &self.nodes {
            let by_address =
                is_node_port && (self.shape.is_none() || self.exceptions.contains(node.name()));
            let balances = match (frontend, attachment) {
                (FrontendKind::HostNodePort, Attachment::Router) => false,
                _ if is_node_port => node.balances_node_ports(attachment),
                _ => attachment == Attachment::Switch || node.gateway.is_some(),
            };
            if !balances || !(varies || by_address) {
                continue;
            }
            let name = node.name();
            let needs_own_row = match attachment {
                // A switch with a backend needs hairpin flows. Before 25.09, ovn-controller writes
                // them for a new row, but not when an existing row is attached to another switch.
                Attachment::Switch => {
                    self.with_backend.contains(name)
                        && (internal_local
                            || frontend == FrontendKind::HostNodePort
                            || self.inputs.ovn.misses_late_hairpin_flows())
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
        let moves = !matches!(group, NodeGroup::Node(_));
        let local_only = match (frontend, attachment) {
            (FrontendKind::ClusterIp, Attachment::Switch) => self.service.internal_local,
            (FrontendKind::HostNodePort, _) => true,
            (FrontendKind::External | FrontendKind::NodePort, Attachment::Router) => {
                self.service.external_local
            }
            _ => false,
        };
        let (network, holders) = (self.inputs.network, Holders::of(self.inputs));
        let mut add = |vip, backends: &SmolStr| {
            let keeps_client_address =
                attachment == Attachment::Router && local_only && !backends.is_empty();
            let scope = group.scope(match attachment {
                // Its nodes are not those that share the other addresses' row.
                Attachment::Switch if moves && frontend == FrontendKind::HostNodePort => "host",
                Attachment::Switch => "switch",
                Attachment::Router if keeps_client_address => "local_router",
                Attachment::Router => "router",
            });
            let balancer = balancers
                .entry(scope_for(scope, vip))
                .or_insert_with(|| Balancer {
                    vips: BTreeMap::new(),
                    keeps_client_address,
                    on_routers: attachment == Attachment::Router,
                    attached_to: nodes
                        .iter()
                        .map(|node| holders.set(network, node.name(), attachment))
                        .collect(),
                    moves,
                });
            balancer.vips.insert(vip, backends.clone());
        };
        for target in &self.targets {
            let mut vips = self.vips(target, frontend, (!moves).then_some(node));
            if self.variation(frontend, attachment) == Variation::Uniform {
                // The template serves the node's first addresses.
                let served = self.vips(target, frontend, None).len();
                vips.drain(..served.min(vips.len()));
            }
            if vips.is_empty() {
                continue;
            }
            let backends = self.backends_at(node, attachment, target, local_only);
            vips.iter().for_each(|vip| add(*vip, &backends));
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

    /// Without a `node`, they are for a row that several nodes share.
    fn vips(
        &self,
        target: &PortBackends,
        frontend: FrontendKind,
        node: Option<&ZoneNode>,
    ) -> Vec<Vip> {
        let family = Family::of(target.cluster_ip);
        let (ips, port) = match (frontend, target.port.node_port, node) {
            (FrontendKind::ClusterIp, ..) => (vec![target.cluster_ip], target.port.port),
            (FrontendKind::External, ..) => (
                self.claims
                    .outer_ips(self.service, target.port, self.inputs.config)
                    .collect(),
                target.port.port,
            ),
            (_, None, _) => return Vec::new(),
            (FrontendKind::HostNodePort, Some(port), _) => {
                (vec![self.masquerade(target, Masquerade::LocalPolicy)], port)
            }
            (FrontendKind::NodePort, Some(port), Some(node)) => (node.addresses(family), port),
            (FrontendKind::NodePort, Some(port), None) => {
                let indexes = 0..self.shape.map_or(0, |it| it.addresses(family));
                let template = |index| Vip::Template {
                    family,
                    index,
                    port,
                };
                return indexes.map(template).collect();
            }
        };
        let ips = ips.into_iter().filter(|ip| Family::of(*ip) == family);
        ips.map(|ip| Vip::Fixed(SocketAddr::new(ip, port)))
            .collect()
    }
}

/// Templates have a row for each family.
fn scope_for(scope: SmolStr, vip: Vip) -> SmolStr {
    match vip.template_family() {
        Some(family) => format_smolstr!("{scope}_nodeport{}", family.pick(4, 6)),
        None => scope,
    }
}

fn backend_list(backends: BTreeSet<SocketAddr>) -> SmolStr {
    joined(backends, ",").into()
}
