//! Services as load balancers. A load balancer names its backends by their endpoints, so each
//! address that is not a local pod's needs a remote endpoint first.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use serde_json::json;

use super::Overlay;
use super::network::Peers;
use super::schema::{self, Guid, HcnEndpoint, IpConfig, LoadBalancer, Policy, PortMapping};
use crate::net::{Family, Mac, Subnet, numeric};
use crate::objects::{Backends, EndpointSlice, Node, Service, ServicePort};

/// The prefix of the names of the remote endpoints that we create.
const REMOTE_NAME_PREFIX: &str = "ovnkube-remote-";

#[derive(Debug, Clone, PartialEq)]
pub(in crate::node) enum HcnChange {
    CreateEndpoint(Box<HcnEndpoint>),
    DeleteEndpoint(Guid),
    CreateBalancer(LoadBalancer),
    DeleteBalancer(Guid),
}

/// A load balancer's addresses, protocol and port. HCN allows only one load balancer for each.
type Frontend = (Vec<String>, u32, u16);

pub(in crate::node) struct ServicePlan {
    overlay: Overlay,
    remotes: BTreeMap<IpAddr, HcnEndpoint>,
    /// Each load balancer with its backends' addresses. Endpoint ids are filled in once the
    /// endpoints exist.
    balancers: BTreeMap<Frontend, (LoadBalancer, Vec<IpAddr>)>,
    /// The Services and ports that get no load balancer, each with the reason.
    pub problems: Vec<String>,
}

/// What planning Services needs to know about this node.
pub(in crate::node) struct LocalNode<'a> {
    pub node: &'a Node,
    pub peers: &'a Peers,
    pub node_ports: bool,
}

impl ServicePlan {
    pub fn empty(overlay: Overlay) -> Self {
        Self {
            overlay,
            remotes: BTreeMap::new(),
            balancers: BTreeMap::new(),
            problems: Vec::new(),
        }
    }

    pub fn new<'a>(
        overlay: Overlay,
        local_node: &LocalNode,
        services: impl IntoIterator<Item = &'a Service>,
        slices: impl IntoIterator<Item = &'a EndpointSlice>,
    ) -> Self {
        let mut slices_of: HashMap<_, Vec<_>> = HashMap::new();
        for slice in slices.into_iter().filter(|it| !it.endpoints.is_empty()) {
            slices_of.entry(&slice.service).or_default().push(slice);
        }
        let mut wanted = Self::empty(overlay);
        wanted.add_remote(wanted.source_vip(), overlay.host_mac, overlay.address);
        for service in services {
            let slices = slices_of.get(&Some(service.key.clone()));
            let slices = slices.map_or(&[][..], Vec::as_slice);
            // On Windows a host-network endpoint costs no more than a pod, so all count as pods for
            // the size limit.
            if let Some(refusal) = service.refusal(slices, |_| true) {
                let problem = format!("Service {}: {refusal}", service.key);
                wanted
                    .problems
                    .extend(service.is_served().then_some(problem));
                continue;
            }
            for port in &service.ports {
                let backends = Backends::new(slices.iter().copied(), port, Family::V4);
                wanted.add_port(local_node, service, port, &backends);
            }
        }
        wanted
    }

    /// The address to which load balancers SNAT, so that replies come back through this node.
    fn source_vip(&self) -> IpAddr {
        self.overlay.subnet.management_address()
    }

    fn add_port(
        &mut self,
        local_node: &LocalNode,
        service: &Service,
        port: &ServicePort,
        all: &Backends,
    ) {
        let Some(&cluster_ip) = service.cluster_ips.iter().find(|ip| ip.is_ipv4()) else {
            return;
        };
        let Some(protocol) = schema::protocol_number(port.protocol) else {
            let (key, port) = (&service.key, port.port);
            let problem = format!("Service {key}, port {port}: Windows cannot balance SCTP");
            return self.problems.push(problem);
        };
        // Another Service may list this cluster IP as an endpoint. The entry for a cluster IP
        // replaces that one.
        self.remotes.remove(&cluster_ip);
        self.add_remote(cluster_ip, self.overlay.host_mac, self.overlay.address);
        let backends = |local| match local {
            true => all.on(local_node.node.name()),
            false => all.near(
                local_node.node.name(),
                local_node.node.topology_zone.as_deref(),
            ),
        };
        let mapping = PortMapping {
            protocol,
            external_port: port.port,
            distribution_type: (service.affinity_seconds).map_or(0, |_| PortMapping::BY_SOURCE_IP),
            ..PortMapping::default()
        };
        // Keep the client's source address, so that NetworkPolicies on Linux backends see the real
        // client.
        let cluster_ip_balancer = LoadBalancer {
            frontend_vips: vec![cluster_ip.to_string()],
            flags: LoadBalancer::DIRECT_RETURN,
            ..LoadBalancer::default()
        };
        self.add_balancer(
            local_node,
            cluster_ip_balancer,
            mapping,
            &backends(service.internal_local),
        );

        if let Some(node_port) = port.node_port.filter(|_| local_node.node_ports) {
            let mut node_port_balancer = LoadBalancer::default();
            if service.external_local {
                node_port_balancer.flags = LoadBalancer::DIRECT_RETURN;
            }
            let mapping = PortMapping {
                external_port: node_port,
                flags: PortMapping::LOCAL_ROUTED_VIP,
                ..mapping
            };
            self.add_balancer(
                local_node,
                node_port_balancer,
                mapping,
                &backends(service.external_local),
            );
        }
    }

    fn add_balancer(
        &mut self,
        local_node: &LocalNode,
        mut balancer: LoadBalancer,
        mut mapping: PortMapping,
        backends: &BTreeSet<SocketAddr>,
    ) {
        // A load balancer has one target port, but a named one may differ between pods.
        let mut by_port: BTreeMap<u16, Vec<IpAddr>> = BTreeMap::new();
        for backend in backends {
            (by_port.entry(backend.port()).or_default()).push(backend.ip());
        }
        let commonest = by_port.into_iter().max_by_key(|(_, all)| all.len());
        let Some((target_port, addresses)) = commonest else {
            return;
        };
        let mut source = self.source_vip();
        for &address in &addresses {
            if self.overlay.subnet.contains(address) {
                continue;
            }
            let host = local_node.peers.host_of(address);
            if host.is_none() {
                // A backend that is not a pod has no route back into the overlay, so use the host's
                // address as the source.
                source = self.overlay.address;
            }
            let [.., a, b, c, d] = numeric(address).to_be_bytes();
            let mac = Mac([0x02, 0x11, a, b, c, d]);
            self.add_remote(address, mac, host.unwrap_or(self.overlay.address));
        }
        mapping.internal_port = target_port;
        balancer.port_mappings = vec![mapping];
        balancer.source_vip = source.to_string();
        (self.balancers).insert(frontend(&balancer), (balancer, addresses));
    }

    fn add_remote(&mut self, address: IpAddr, mac: Mac, host: IpAddr) {
        let provider = json!({"ProviderAddress": host});
        self.remotes.entry(address).or_insert_with(|| HcnEndpoint {
            name: format!("{REMOTE_NAME_PREFIX}{address}"),
            host_compute_network: Some(self.overlay.id),
            ip_configurations: vec![IpConfig {
                ip_address: address.to_string(),
                prefix_length: 0,
            }],
            mac_address: schema::dashed(mac),
            flags: HcnEndpoint::REMOTE,
            policies: vec![Policy::new("ProviderAddress", provider)],
            ..HcnEndpoint::default()
        });
    }

    /// The first of two phases: the steps after which each wanted remote endpoint exists exactly
    /// once.
    pub fn endpoint_changes(&self, endpoints: &BTreeMap<Guid, HcnEndpoint>) -> Vec<HcnChange> {
        let mut missing: BTreeMap<_, _> = self.remotes.iter().collect();
        let mut changes = Vec::new();
        for (id, address, actual) in self.on_overlay(endpoints) {
            if !actual.is_remote() || !self.remotes.contains_key(&address) {
                continue;
            }
            match missing.get(&address) {
                Some(wanted) if host(wanted) == host(actual) => drop(missing.remove(&address)),
                _ => changes.push(HcnChange::DeleteEndpoint(id)),
            }
        }
        let create = |endpoint: &HcnEndpoint| HcnChange::CreateEndpoint(Box::new(endpoint.clone()));
        changes.extend(missing.into_values().map(create));
        changes
    }

    /// The second phase: updates the load balancers, and then deletes the remote endpoints that
    /// none uses.
    pub fn balancer_changes(
        &self,
        endpoints: &BTreeMap<Guid, HcnEndpoint>,
        balancers: &BTreeMap<Guid, LoadBalancer>,
    ) -> Vec<HcnChange> {
        let ids = self.on_overlay(endpoints).map(|(id, ip, _)| (ip, id));
        let ids: HashMap<_, _> = ids.collect();
        let mut present: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (id, actual) in balancers {
            (present.entry(frontend(actual)).or_default()).push((*id, actual));
        }

        let mut changes = Vec::new();
        for (frontend, (balancer, addresses)) in &self.balancers {
            let backends = addresses.iter().filter_map(|ip| ids.get(ip)).copied();
            let wanted = LoadBalancer {
                host_compute_endpoints: backends.collect(),
                ..balancer.clone()
            };
            let mut is_missing = !wanted.host_compute_endpoints.is_empty();
            for (id, actual) in present.remove(frontend).into_iter().flatten() {
                match is_missing && *actual == wanted {
                    true => is_missing = false,
                    false => changes.push(HcnChange::DeleteBalancer(id)),
                }
            }
            changes.extend(is_missing.then_some(HcnChange::CreateBalancer(wanted)));
        }
        let unwanted = present.into_values().flatten();
        let unwanted = unwanted.filter(|(_, balancer)| self.owns(balancer, endpoints));
        changes.extend(unwanted.map(|(id, _)| HcnChange::DeleteBalancer(id)));
        let unused = (self.on_overlay(endpoints))
            .filter(|(_, ip, endpoint)| endpoint.is_remote() && !self.remotes.contains_key(ip));
        changes.extend(unused.map(|(id, ..)| HcnChange::DeleteEndpoint(id)));
        changes
    }

    /// Whether a load balancer is ours. HCN does not tie one to a network, and other programs
    /// create them too.
    fn owns(&self, balancer: &LoadBalancer, endpoints: &BTreeMap<Guid, HcnEndpoint>) -> bool {
        let backends = balancer.host_compute_endpoints.iter();
        let mut backends = backends.filter_map(|id| endpoints.get(id)).peekable();
        let is_dead = backends.peek().is_none() && !balancer.host_compute_endpoints.is_empty();
        is_dead
            || balancer.source_vip == self.source_vip().to_string()
            || backends.any(|it| it.is_remote() && it.host_compute_network == Some(self.overlay.id))
    }

    fn on_overlay<'a>(
        &self,
        endpoints: &'a BTreeMap<Guid, HcnEndpoint>,
    ) -> impl Iterator<Item = (Guid, IpAddr, &'a HcnEndpoint)> {
        (endpoints.iter())
            .filter(|(_, endpoint)| endpoint.host_compute_network == Some(self.overlay.id))
            .filter_map(|(id, endpoint)| Some((*id, endpoint.address()?, endpoint)))
    }
}

/// Whether the Services on this host were last programmed by us rather than by kube-proxy.
pub(in crate::node) fn are_programmed_by_us(endpoints: &BTreeMap<Guid, HcnEndpoint>) -> bool {
    endpoints
        .values()
        .any(|it| it.name.starts_with(REMOTE_NAME_PREFIX))
}

fn frontend(balancer: &LoadBalancer) -> Frontend {
    let mapping = balancer.port_mappings.first().copied().unwrap_or_default();
    let addresses = balancer.frontend_vips.clone();
    (addresses, mapping.protocol, mapping.external_port)
}

fn host(endpoint: &HcnEndpoint) -> Option<&serde_json::Value> {
    Policy::setting(&endpoint.policies, "ProviderAddress", "ProviderAddress")
}
