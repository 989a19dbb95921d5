//! The objects that decide the exits. A change has only the namespaces that it can affect worked
//! out again.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::{replace, take};
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde::Deserialize;
use smol_str::SmolStr;

use super::exits::{Exit, Exits, TableUse};
use crate::config::{Config, GatewayMode};
use crate::net::{Family, Labels, Masquerade, Protocol};
use crate::objects::egress_node::EgressPath;
use crate::objects::egress_service::{Claim, SourceIpBy};
use crate::objects::store::{Change, Store};
use crate::objects::warning::ObjectRef;
use crate::objects::{
    EgressIp, EgressService, EndpointSlice, Namespace, Node, ObjectKey, Pod, Revision, Service,
    kind,
};

/// What an EgressIP needs of a pod. An egress node keeps one for every pod of the cluster.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "Pod")]
pub(super) struct SlimPod {
    pub key: ObjectKey,
    pub revision: Revision,
    pub labels: Labels,
    /// From its status, which its author cannot forge.
    pub ips: Box<[IpAddr]>,
}

kind! {
    SlimPod, "Pod", "v1", "pods",

    fn share(&mut self, neighbour: &Self) {
        if self.labels == neighbour.labels {
            self.labels = neighbour.labels.clone();
        }
    }
}

impl From<Pod> for SlimPod {
    fn from(pod: Pod) -> Self {
        let ips = pod.proven_ips().iter().copied();
        Self {
            ips: ips.filter(|_| pod.is_on_pod_network()).collect(),
            key: pod.key,
            revision: pod.revision,
            labels: pod.labels,
        }
    }
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "Node")]
pub(super) struct NodeAddresses {
    key: ObjectKey,
    revision: Revision,
    addresses: Box<[IpAddr]>,
}

kind!(NodeAddresses, "Node", "v1", "nodes");

impl From<Node> for NodeAddresses {
    fn from(node: Node) -> Self {
        Self {
            addresses: node.policy_addresses().collect(),
            key: node.key,
            revision: node.revision,
        }
    }
}

/// What the objects of both kinds ask for one namespace.
#[derive(Debug, Default, PartialEq)]
struct Selected {
    by_egress_ip: Vec<(IpAddr, Exit)>,
    by_service: Vec<(IpAddr, Exit)>,
    for_tenants: Vec<Exit>,
    tables: Vec<TableUse>,
    has_own_pod: bool,
}

pub(super) struct Cache {
    config: Arc<Config>,
    node: Option<Arc<Node>>,
    egress_ips: Store<EgressIp>,
    namespaces: Store<Namespace>,
    own_pods: Store<SlimPod>,
    /// The addresses of the sandboxes that have outlived their pods.
    orphans: BTreeSet<IpAddr>,
    all_pods: Store<SlimPod>,
    egress_services: Store<EgressService>,
    /// Only those that have an ingress address.
    services: Store<Service>,
    slices: Store<EndpointSlice>,
    service_ranges: Vec<IpNetwork>,
    nodes: Store<NodeAddresses>,
    by_namespace: BTreeMap<SmolStr, Selected>,
    stale: BTreeSet<SmolStr>,
    /// Whether the exits may differ from those last taken.
    has_changed: bool,
}

impl Cache {
    pub fn new(config: Arc<Config>) -> Self {
        Self {
            node: None,
            egress_ips: Store::default(),
            namespaces: Store::default(),
            own_pods: Store::default(),
            orphans: BTreeSet::new(),
            all_pods: Store::default(),
            egress_services: Store::default(),
            services: Store::default(),
            slices: Store::default(),
            service_ranges: config.network.service_cidrs.to_vec(),
            nodes: Store::default(),
            by_namespace: BTreeMap::new(),
            stale: BTreeSet::new(),
            has_changed: true,
            config,
        }
    }

    pub fn needs_namespaces(&self) -> bool {
        self.egress_ips.iter().next().is_some()
    }

    /// True before an address is assigned here, so that a fail-over waits for no list.
    pub fn needs_all_pods(&self) -> bool {
        self.needs_namespaces()
            && (self.node.as_ref()).is_some_and(|it| it.egress_networks.is_some())
    }

    /// As of the last [`Self::refresh`]. OVN never sends here what another node's pod has for a node.
    pub fn needs_nodes(&self) -> bool {
        self.by_namespace.values().any(|it| it.has_own_pod)
    }

    pub fn set_node(&mut self, node: Option<Arc<Node>>) {
        if replace(&mut self.node, node) != self.node {
            let names = self.namespaces.iter().map(|it| &it.key.name);
            (self.stale).extend(names.chain(self.egress_services.namespaces()).cloned());
            self.has_changed = true;
        }
    }

    pub fn set_service_ranges(&mut self, ranges: Vec<IpNetwork>) {
        self.service_ranges = ranges;
        self.has_changed = true;
    }

    pub fn apply_egress_ip(&mut self, change: Change<EgressIp>) {
        for delta in self.egress_ips.apply(change) {
            self.has_changed |= !self.orphans.is_empty();
            let versions = [delta.old.as_deref(), self.egress_ips.get(&delta.key)];
            let selected = self.namespaces.iter().filter(|namespace| {
                (versions.iter().flatten()).any(|it| it.selects_namespace(&namespace.labels))
            });
            self.stale.extend(selected.map(|it| it.key.name.clone()));
        }
    }

    pub fn apply_namespace(&mut self, change: Change<Namespace>) {
        let deltas = self.namespaces.apply(change).into_iter();
        self.stale.extend(deltas.map(|it| it.key.name));
    }

    pub fn set_own_pods(&mut self, pods: Vec<SlimPod>) {
        let deltas = self.own_pods.apply(Change::Listed(pods)).into_iter();
        self.stale.extend(deltas.map(|it| it.key.namespace));
    }

    /// OVN may still send such a pod to the host, which no longer knows what selected it.
    pub fn set_orphans(&mut self, orphans: BTreeSet<IpAddr>) {
        self.has_changed |= replace(&mut self.orphans, orphans) != self.orphans;
    }

    fn has_objects(&self) -> bool {
        self.needs_namespaces() || self.egress_services.iter().next().is_some()
    }

    pub fn apply_pod(&mut self, change: Change<SlimPod>) {
        let deltas = self.all_pods.apply(change).into_iter();
        self.stale.extend(deltas.map(|it| it.key.namespace));
    }

    pub fn apply_egress_service(&mut self, change: Change<EgressService>) {
        self.has_changed |= !self.orphans.is_empty();
        let deltas = self.egress_services.apply(change).into_iter();
        self.stale.extend(deltas.map(|it| it.key.namespace));
    }

    pub fn apply_service(&mut self, change: Change<Service>) {
        for delta in self.services.apply(change) {
            // Any Service may share an ingress address with one that has an EgressService.
            self.has_changed |= self.egress_services.iter().next().is_some();
            if self.egress_services.get(&delta.key).is_some() {
                self.stale.insert(delta.key.namespace);
            }
        }
    }

    pub fn apply_slice(&mut self, change: Change<EndpointSlice>) {
        for delta in self.slices.apply(change) {
            let versions = [delta.old.as_deref(), self.slices.get(&delta.key)];
            let mut services = versions.into_iter().flatten().flat_map(|it| &it.service);
            if services.any(|key| self.egress_services.get(key).is_some()) {
                self.stale.insert(delta.key.namespace.clone());
            }
        }
    }

    pub fn apply_node(&mut self, change: Change<NodeAddresses>) {
        self.has_changed |= !self.nodes.apply(change).is_empty();
    }

    pub fn forget_namespaces(&mut self) {
        self.apply_namespace(Change::Listed(Vec::new()));
        self.namespaces = Store::default();
    }

    pub fn forget_all_pods(&mut self) {
        self.apply_pod(Change::Listed(Vec::new()));
        self.all_pods = Store::default();
    }

    pub fn forget_nodes(&mut self) {
        self.nodes = Store::default();
        self.has_changed = true;
    }

    /// Whether an EgressIP or an EgressService selects this pod of the node. `None` until that can be
    /// told, and for a selected pod until its addresses are proven.
    pub fn is_selected(&self, key: &ObjectKey) -> Option<bool> {
        let (objects, services) = (&self.egress_services, &self.services);
        objects.is_listed().then_some(())?;
        if objects.in_namespace(&key.namespace).next().is_some() {
            let pod = self.own_pods.get(key).filter(|_| services.is_listed())?;
            if EgressService::claim_by_selector(&key.namespace, (objects, services), &pod.labels)
                .is_some()
            {
                return (!pod.ips.is_empty()).then_some(true);
            }
        }
        if !self.needs_namespaces() {
            return self.egress_ips.is_listed().then_some(false);
        }
        let pod = self.own_pods.get(key)?;
        let labels = &self.namespace(&key.namespace)?.labels;
        let mut objects = self.egress_ips.iter();
        match objects.any(|it| it.selects_namespace(labels) && it.selects_pod(&pod.labels)) {
            true => (!pod.ips.is_empty()).then_some(true),
            false => Some(false),
        }
    }

    /// Works out the stale namespaces. Returns false, and does nothing, while a list is missing.
    pub fn refresh(&mut self) -> bool {
        let has_pods = self.own_pods.is_listed() && self.namespaces.is_listed();
        let has_endpoints = self.services.is_listed() && self.slices.is_listed();
        let is_listed = self.egress_ips.is_listed()
            && self.egress_services.is_listed()
            && (has_pods || !self.needs_namespaces())
            && (self.all_pods.is_listed() || !self.needs_all_pods())
            && (has_endpoints || self.egress_services.iter().next().is_none());
        let has_subnets = |node: &Arc<Node>| node.subnets.iter().flatten().next().is_some();
        let Some(node) = self.node.clone().filter(|it| is_listed && has_subnets(it)) else {
            return false;
        };
        for name in take(&mut self.stale) {
            let mut selected = Selected::default();
            self.select_by_egress_ips(&node, &name, &mut selected);
            self.select_by_services(&node, &name, &mut selected);
            let mut pods = selected.by_egress_ip.iter().chain(&selected.by_service);
            selected.has_own_pod = pods.any(|(ip, _)| is_own(&node, *ip));
            self.has_changed |= self.by_namespace.remove(&name).unwrap_or_default() != selected;
            if selected != Selected::default() {
                self.by_namespace.insert(name, selected);
            }
        }
        true
    }

    /// Whether Nodes have been listed, if they are needed.
    pub fn has_nodes(&self) -> bool {
        self.nodes.is_listed() || !self.needs_nodes()
    }

    /// The exits as of the last [`Self::refresh`], if they may have changed since the last call.
    pub fn take_exits(&mut self) -> Option<Exits> {
        let node = self.node.as_ref()?;
        if !take(&mut self.has_changed) {
            return None;
        }
        let all = self.by_namespace.values();
        let by_egress_ip = all.clone().flat_map(|it| &it.by_egress_ip);
        let mut pods = BTreeMap::from_iter(by_egress_ip.copied());
        pods.extend(all.clone().flat_map(|it| &it.by_service).copied());
        let tenants = all
            .clone()
            .flat_map(|it| &it.for_tenants)
            .copied()
            .collect();

        // Under `sourceIPBy: Network` OVN knows nothing of the object, and follows an EgressIP.
        let mut tables = Vec::from_iter(all.flat_map(|it| &it.tables).cloned());
        for table in &mut tables {
            (table.pods).retain(|ip| matches!(pods.get(ip), None | Some(Exit::Ingress(_))));
        }
        if self.has_objects() {
            pods.extend(self.orphans.iter().map(|&ip| (ip, Exit::Elsewhere)));
        }
        pods.retain(|ip, exit| *exit != Exit::Elsewhere || is_own(node, *ip));
        let nodes = self.nodes.iter().flat_map(|it| &it.addresses);
        Some(Exits {
            subnets: node.subnets.iter().flatten().copied().collect(),
            service_ranges: self.service_ranges.clone(),
            nodes: nodes.copied().collect(),
            served_ports: self.served_ports(&pods),
            pods,
            tenants,
            tables,
        })
    }

    fn namespace(&self, name: &SmolStr) -> Option<&Namespace> {
        self.namespaces
            .get(&ObjectKey::cluster_scoped(name.clone()))
    }

    fn select_by_egress_ips(&self, node: &Node, name: &SmolStr, selected: &mut Selected) {
        let Some(namespace) = self.namespace(name) else {
            return;
        };
        let objects = EgressIp::of_namespace(&self.egress_ips, &namespace.labels);
        if objects.is_empty() {
            return;
        }
        let exits = objects
            .iter()
            .map(|it| Family::ALL.map(|family| self.exit_of(node, it, family)));
        let exits = Vec::from_iter(exits);
        if self.config.networks.segmentation && namespace.wants_own_network() {
            let all = exits.iter().flatten().flatten();
            (selected.for_tenants).extend(all.filter(|it| **it != Exit::Elsewhere));
        }
        // ADD waits for the node's own watch, so that one decides about the node's own pods.
        for (pods, are_own) in [(&self.own_pods, true), (&self.all_pods, false)] {
            for pod in pods.in_namespace(name) {
                let mut candidates = objects.iter().zip(&exits);
                let Some((_, [v4, v6])) = candidates.find(|(it, _)| it.selects_pod(&pod.labels))
                else {
                    continue;
                };
                for &ip in &pod.ips {
                    if let Some(exit) = *Family::of(ip).pick(v4, v6)
                        && self.config.network.is_pod_address(ip)
                        && is_own(node, ip) == are_own
                        && (are_own || exit != Exit::Elsewhere)
                    {
                        selected.by_egress_ip.push((ip, exit));
                    }
                }
            }
        }
    }

    /// `None` if the object's pods fall back to their nodes' addresses.
    fn exit_of(&self, node: &Node, object: &EgressIp, family: Family) -> Option<Exit> {
        let held = || object.held().filter(|it| Family::of(it.address) == family);
        let here = held().filter(|it| it.node == *node.name()).find_map(|it| {
            Some(match node.egress_path(it.address)? {
                EgressPath::Router => Exit::Router(it.address),
                EgressPath::Host => Exit::Link(it.address),
            })
        });
        let is_guarded = held().next().is_some() || !self.config.egress.falls_back_to_node;
        here.or(is_guarded.then_some(Exit::Elsewhere))
    }

    fn select_by_services(&self, node: &Node, name: &SmolStr, selected: &mut Selected) {
        if self.egress_services.in_namespace(name).next().is_none() {
            return;
        }
        let objects = (&self.egress_services, &self.services);
        let mut routed = BTreeMap::<&ObjectKey, Vec<IpAddr>>::new();
        let mut claims = EgressService::claims(name, objects, &self.slices, &self.config.network);
        for pod in self.own_pods.in_namespace(name) {
            let Some(claim) = EgressService::claim_by_selector(name, objects, &pod.labels) else {
                continue;
            };
            for &ip in pod.ips.iter().filter(|ip| is_own(node, **ip)) {
                let known = claims.entry(ip).or_insert(claim);
                if claim.object.rank() < known.object.rank() {
                    *known = claim;
                }
            }
        }
        for (ip, claim) in claims {
            let Claim {
                object, service, ..
            } = claim;
            let is_routed = match object.source {
                SourceIpBy::Network => is_own(node, ip),
                SourceIpBy::LoadBalancerIp => {
                    let source = EgressService::source_address(service, Family::of(ip));
                    let exit = match object.host.as_ref().zip(source) {
                        Some((host, source)) if host == node.name() => Exit::Ingress(source),
                        None if self.config.egress.falls_back_to_node => continue,
                        _ => Exit::Elsewhere,
                    };
                    selected.by_service.push((ip, exit));
                    exit != Exit::Elsewhere
                }
            };
            if is_routed {
                routed.entry(&object.key).or_default().push(ip);
            }
        }
        for object in self.egress_services.in_namespace(name) {
            let pods = routed.remove(&object.key).unwrap_or_default();
            let is_here = match object.source {
                SourceIpBy::LoadBalancerIp => object.host.as_ref() == Some(node.name()),
                SourceIpBy::Network => self.config.gateway.mode == Some(GatewayMode::Local),
            };
            // Namespaces are not watched for EgressServices, so any may be a tenant's.
            if is_here
                && self.config.networks.segmentation
                && object.source == SourceIpBy::LoadBalancerIp
                && let Some(service) = object.service(&self.services)
            {
                let sources = Family::ALL.map(|it| EgressService::source_address(service, it));
                (selected.for_tenants).extend(sources.into_iter().flatten().map(Exit::Ingress));
            }
            if let (true, Some(service), Some(table)) = (
                is_here,
                object.service(&self.services),
                &object.routing_table,
            ) {
                selected.tables.push(TableUse {
                    object: ObjectRef::of(object),
                    table: table.clone(),
                    pods,
                    replies: self.reply_sources(service),
                });
            }
        }
    }

    /// The host routes a reply before it undoes its DNAT, so these are the targets of that DNAT.
    fn reply_sources(&self, service: &Service) -> Vec<(IpAddr, Option<u16>)> {
        let (network, mut sources) = (&self.config.network, Vec::new());
        for cluster_ip in service.served_ips(network) {
            sources.push((cluster_ip, None));
            if service.external_local && self.config.gateway.mode == Some(GatewayMode::Local) {
                let ip =
                    network.masquerade_address(Family::of(cluster_ip), Masquerade::LocalPolicy);
                let ports = service.ports.iter().filter_map(|it| it.node_port);
                sources.extend(ports.map(|port| (ip, Some(port))));
            }
        }
        sources
    }

    fn served_ports(&self, pods: &BTreeMap<IpAddr, Exit>) -> BTreeMap<IpAddr, BTreeSet<u16>> {
        let mut served = BTreeMap::from_iter(pods.values().filter_map(|exit| match exit {
            Exit::Ingress(address) => Some((*address, BTreeSet::new())),
            _ => None,
        }));
        for service in self.services.iter() {
            for address in &service.ingress_ips {
                if let Some(ports) = served.get_mut(address) {
                    let udp = service
                        .ports
                        .iter()
                        .filter(|it| it.protocol == Protocol::Udp);
                    ports.extend(udp.map(|it| it.port));
                }
            }
        }
        served
    }
}

fn is_own(node: &Node, pod: IpAddr) -> bool {
    node.subnets.iter().flatten().any(|it| it.contains(pod))
}
