//! Which of a Service's addresses go in which load balancer, and where each of those is attached.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use foldhash::HashSet;
use smol_str::{SmolStr, format_smolstr};

use crate::config::GatewayMode;
use crate::net::{Family, Masquerade, Protocol};
use crate::networks::Network;
use crate::objects::{AddressClaims, Backends, EndpointSlice, Node, Service, ServicePort};
use crate::ovn::rows::{SetKey, joined};
use crate::ovn::tables::{LoadBalancerGroup, Router, Switch};
use crate::topology::Inputs;
use crate::topology::gateway::Gateway;

/// A Service that is too large refuses connections on this many ports, and has no rows for the rest.
const MOST_REFUSING_PORTS: usize = 1_000;

#[derive(Default)]
pub(super) struct Balancer {
    pub vips: BTreeMap<SocketAddr, SmolStr>,
    pub keeps_client_address: bool,
    pub on_routers: bool,
    pub holders: Vec<SetKey>,
}

impl Balancer {
    /// The cluster IPs of a Service that is too large, with no backends.
    pub fn refusing(inputs: Inputs, service: &Service, protocol: Protocol) -> Option<Self> {
        let ports = service.ports.iter().take(MOST_REFUSING_PORTS);
        let mut vips = BTreeMap::new();
        for port in ports.filter(|port| port.protocol == protocol) {
            for ip in service.served_ips(&inputs.config.network) {
                vips.insert(SocketAddr::new(ip, port.port), SmolStr::default());
            }
        }
        (!vips.is_empty()).then(|| Self {
            vips,
            on_routers: true,
            ..Self::default()
        })
    }

    /// A router would SNAT its own refusal, which the client then does not recognise.
    pub fn skips_snat(&self) -> bool {
        self.keeps_client_address || (self.on_routers && self.vips.values().all(SmolStr::is_empty))
    }

    /// The addresses without backends, if they cannot share this row's SNAT setting.
    fn split_off_refusals(&mut self) -> Option<Self> {
        if !self.on_routers || self.skips_snat() {
            return None;
        }
        let vips: BTreeMap<_, _> = self
            .vips
            .extract_if(.., |_, backends| backends.is_empty())
            .collect();
        (!vips.is_empty()).then(|| Self {
            vips,
            keeps_client_address: false,
            on_routers: true,
            holders: self.holders.clone(),
        })
    }
}

/// By the end of their names.
type Balancers = BTreeMap<SmolStr, Balancer>;

/// The ways to call a Service.
#[derive(Clone, Copy, PartialEq)]
enum Entrance {
    ClusterIp,
    /// An external IP or a load balancer's address.
    External,
    NodePort,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Switch,
    Router,
}

/// How an entrance appears on one side.
#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Uniform,
    ByNode,
}

/// A local node.
#[derive(Clone, Copy)]
struct Site<'a> {
    node: &'a Node,
    gateway: Option<Gateway<'a>>,
}

/// One port in one family.
struct Target<'a> {
    port: &'a ServicePort,
    cluster_ip: IpAddr,
    backends: Backends<'a>,
    anywhere: OnceCell<SmolStr>,
}

impl Target<'_> {
    /// The text of all its backends, which many addresses and rows share.
    fn anywhere(&self) -> SmolStr {
        let text = self.anywhere.get_or_init(|| text(self.backends.anywhere()));
        text.clone()
    }
}

/// The ports of one protocol.
pub(super) struct Layout<'a> {
    inputs: Inputs<'a>,
    claims: &'a AddressClaims,
    service: &'a Service,
    targets: Vec<Target<'a>>,
    /// Empty unless the Service depends on nodes.
    sites: Vec<Site<'a>>,
    hinted: bool,
    /// Whether a node runs the userspace datapath.
    pub userspace: bool,
    /// The nodes that run a backend.
    running: HashSet<&'a str>,
    /// The nodes that a hint names.
    named: HashSet<&'a str>,
    /// The nodes whose gateway address is a backend.
    serving_on_host: HashSet<&'a str>,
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
                targets.push(Target {
                    port,
                    cluster_ip,
                    backends,
                    anywhere: OnceCell::new(),
                });
            }
        }
        let mut sites = Vec::new();
        if !targets.is_empty() && super::depends_on_nodes(inputs, service, slices) {
            sites.extend(inputs.local_nodes().map(|node| Site {
                node,
                gateway: Gateway::of(inputs, node.name()),
            }));
        }
        let endpoints = || {
            targets
                .iter()
                .flat_map(|target| target.backends.endpoints())
        };
        let ips: HashSet<IpAddr> = endpoints().map(|endpoint| endpoint.ip).collect();
        let serving_on_host = sites
            .iter()
            .filter(|site| site.gateway_ips().any(|ip| ips.contains(&ip)));
        Self {
            inputs,
            claims,
            service,
            hinted: targets.iter().any(|target| target.backends.are_hinted()),
            running: endpoints().map(|endpoint| endpoint.node.as_str()).collect(),
            named: endpoints()
                .flat_map(|endpoint| &endpoint.for_nodes)
                .map(SmolStr::as_str)
                .collect(),
            serving_on_host: serving_on_host.map(Site::name).collect(),
            userspace: sites
                .iter()
                .filter_map(|site| site.gateway)
                .any(|gateway| gateway.config.userspace),
            targets,
            sites,
        }
    }

    pub fn balancers(&self) -> Balancers {
        let mut balancers = Balancers::new();
        for entrance in [Entrance::ClusterIp, Entrance::External, Entrance::NodePort] {
            let has_node_port = |target: &Target| target.port.node_port.is_some();
            if entrance == Entrance::NodePort && !self.targets.iter().any(has_node_port) {
                continue;
            }
            self.add_uniform(&mut balancers, entrance);
            for side in [Side::Switch, Side::Router] {
                if self.presence(entrance, side) == Presence::ByNode {
                    for (class, sites) in self.classes(entrance, side) {
                        self.add_class(&mut balancers, entrance, side, &class, &sites);
                    }
                }
            }
        }
        let refusing: Vec<_> = balancers
            .iter_mut()
            .filter_map(|(scope, balancer)| {
                Some((
                    format_smolstr!("{scope}_empty"),
                    balancer.split_off_refusals()?,
                ))
            })
            .collect();
        balancers.extend(refusing);
        self.merge_sides(&mut balancers);
        balancers
    }

    /// A node whose switch and router balance alike needs only one row for both.
    fn merge_sides(&self, balancers: &mut Balancers) {
        for site in &self.sites {
            let [switch, router] =
                ["switch", "router"].map(|it| Class::Node(site.name()).scope(it));
            let are_alike = (balancers.get(&switch).zip(balancers.get(&router)))
                .is_some_and(|(switch, router)| switch.vips == router.vips);
            if are_alike && let Some(mut both) = balancers.remove(&router) {
                let switch = balancers.remove(&switch);
                both.holders
                    .extend(switch.into_iter().flat_map(|it| it.holders));
                balancers.insert(Class::Node(site.name()).scope("both"), both);
            }
        }
    }

    fn presence(&self, entrance: Entrance, side: Side) -> Presence {
        let Service {
            internal_local,
            external_local,
            ..
        } = *self.service;
        let varies = match (entrance, side) {
            (Entrance::ClusterIp, Side::Switch) => internal_local,
            (Entrance::External, Side::Switch) => false,
            // A node serves only its own addresses. Any other's would cost each of them flows.
            (Entrance::NodePort, _) => true,
            (Entrance::External, Side::Router) if external_local => true,
            // The agent sends outside traffic to the cluster IP, so it ignores `internal_local` here.
            (_, Side::Router) => !self.serving_on_host.is_empty(),
        };
        if varies || self.hinted {
            Presence::ByNode
        } else {
            Presence::Uniform
        }
    }

    fn add_uniform(&self, balancers: &mut Balancers, entrance: Entrance) {
        let uniform = |side| self.presence(entrance, side) == Presence::Uniform;
        let network = self.inputs.network;
        let (scope, group) = match (uniform(Side::Switch), uniform(Side::Router)) {
            (true, true) => ("cluster", network.cluster_balancers()),
            (true, false) => ("cluster_switch", network.switch_balancers()),
            (false, true) => ("cluster_router", network.router_balancers()),
            (false, false) => return,
        };
        for target in &self.targets {
            for vip in self.vips(target, entrance, &[]) {
                let balancer = balancers.entry(scope.into()).or_insert_with(|| Balancer {
                    on_routers: uniform(Side::Router),
                    holders: vec![LoadBalancerGroup::load_balancer(group.clone())],
                    ..Balancer::default()
                });
                balancer.vips.insert(vip, target.anywhere());
            }
        }
    }

    /// The nodes that can share a row.
    fn classes(&self, entrance: Entrance, side: Side) -> BTreeMap<Class<'a>, Vec<Site<'a>>> {
        let Service {
            internal_local,
            external_local: local,
            ..
        } = *self.service;
        let by_address = entrance == Entrance::NodePort;
        let mut classes = BTreeMap::<_, Vec<_>>::new();
        for site in self
            .sites
            .iter()
            .filter(|site| side == Side::Switch || site.gateway.is_some())
        {
            let name = site.name();
            let apart = match side {
                // A switch with a backend needs hairpin flows, which a new row is sure to get.
                Side::Switch => {
                    self.running.contains(name)
                        && (internal_local || self.inputs.ovn.misses_late_hairpin_flows())
                }
                Side::Router => {
                    self.serving_on_host.contains(name) || (local && self.running.contains(name))
                }
            };
            let class = match &site.node.topology_zone {
                _ if apart || by_address || self.named.contains(name) => Class::Node(name),
                Some(zone) if self.hinted => Class::Zone(zone),
                _ => Class::Others,
            };
            classes.entry(class).or_default().push(*site);
        }
        classes
    }

    fn add_class(
        &self,
        balancers: &mut Balancers,
        entrance: Entrance,
        side: Side,
        class: &Class,
        sites: &[Site],
    ) {
        let Some(site) = sites.first() else { return };
        if entrance == Entrance::NodePort && !site.balances_node_ports(side) {
            return;
        }
        let local_only = match (entrance, side) {
            (Entrance::ClusterIp, Side::Switch) => self.service.internal_local,
            (Entrance::External | Entrance::NodePort, Side::Router) => self.service.external_local,
            _ => false,
        };
        let mut add = |vip, backends: &SmolStr| {
            let keeps_client_address = side == Side::Router && local_only && !backends.is_empty();
            let scope = class.scope(match side {
                Side::Switch => "switch",
                Side::Router if keeps_client_address => "local_router",
                Side::Router => "router",
            });
            let balancer = balancers.entry(scope).or_insert_with(|| Balancer {
                vips: BTreeMap::new(),
                keeps_client_address,
                on_routers: side == Side::Router,
                holders: sites
                    .iter()
                    .map(|site| site.holder(side, self.inputs.network))
                    .collect(),
            });
            balancer.vips.insert(vip, backends.clone());
        };
        for target in &self.targets {
            let vips = self.vips(target, entrance, sites);
            if vips.is_empty() {
                continue;
            }
            let backends = self.backends_at(site, side, target, local_only);
            vips.iter().for_each(|vip| add(*vip, &backends));

            let for_host = (entrance, side) == (Entrance::NodePort, Side::Switch)
                && self.service.external_local;
            if let Some(vip) = vips.first().filter(|_| for_host) {
                let vip =
                    SocketAddr::new(self.masquerade(target, Masquerade::LocalPolicy), vip.port());
                add(vip, &text(target.backends.on(site.name())));
            }
        }
    }

    fn backends_at(&self, site: &Site, side: Side, target: &Target, local_only: bool) -> SmolStr {
        let is_own_backend = side == Side::Router && self.serving_on_host.contains(site.name());
        if !local_only && !self.hinted && !is_own_backend {
            return target.anywhere();
        }
        let zone = site.node.topology_zone.as_deref();
        let mut backends = match local_only {
            true => target.backends.on(site.name()),
            false => target.backends.near(site.name(), zone),
        };
        if is_own_backend {
            // The router would take its own address for itself.
            let own = |backend: &SocketAddr| site.gateway_ips().any(|ip| ip == backend.ip());
            let own: Vec<_> = backends.extract_if(.., own).collect();
            let host = self.masquerade(target, Masquerade::Host);
            backends.extend(
                own.iter()
                    .map(|backend| SocketAddr::new(host, backend.port())),
            );
        }
        text(backends)
    }

    fn masquerade(&self, target: &Target, role: Masquerade) -> IpAddr {
        let network = &self.inputs.config.network;
        network.masquerade_address(Family::of(target.cluster_ip), role)
    }

    fn vips(&self, target: &Target, entrance: Entrance, sites: &[Site]) -> Vec<SocketAddr> {
        let family = Family::of(target.cluster_ip);
        let (ips, port) = match (entrance, target.port.node_port) {
            (Entrance::ClusterIp, _) => (vec![target.cluster_ip], target.port.port),
            (Entrance::External, _) => (
                self.claims
                    .outer_ips(self.service, target.port, self.inputs.config)
                    .collect(),
                target.port.port,
            ),
            (Entrance::NodePort, None) => return Vec::new(),
            (Entrance::NodePort, Some(port)) => {
                (sites.iter().flat_map(Site::host_ips).collect(), port)
            }
        };
        let ips = ips.into_iter().filter(|ip| Family::of(*ip) == family);
        ips.map(|ip| SocketAddr::new(ip, port)).collect()
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Class<'a> {
    Node(&'a str),
    Zone(&'a str),
    Others,
}

impl Class<'_> {
    fn scope(&self, side: &str) -> SmolStr {
        match self {
            Self::Node(name) => format_smolstr!("node_{side}_{name}"),
            Self::Zone(name) => format_smolstr!("zone_{side}_{name}"),
            Self::Others => format_smolstr!("other_{side}"),
        }
    }
}

impl<'a> Site<'a> {
    fn name(&self) -> &'a str {
        self.node.name()
    }

    fn holder(&self, side: Side, network: &Network) -> SetKey {
        match side {
            Side::Switch => Switch::load_balancer(network.node_switch(self.name())),
            Side::Router => Router::load_balancer(network.gateway_router(self.name())),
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
        self.node
            .host_addresses
            .iter()
            .flatten()
            .copied()
            .chain(self.gateway_ips())
    }

    /// In local mode the host turns a node port into the cluster IP before its router sees it.
    fn balances_node_ports(&self, side: Side) -> bool {
        self.gateway.is_some_and(|gateway| {
            gateway.config.node_port
                && (side == Side::Switch || gateway.config.mode == GatewayMode::Shared)
        })
    }
}

fn text(backends: BTreeSet<SocketAddr>) -> SmolStr {
    joined(backends, ",").into()
}
