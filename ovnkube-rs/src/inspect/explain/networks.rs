//! Which network a connection is on, and what happens to one between two networks.

use std::mem::take;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use smol_str::SmolStr;

use super::answer::{Connection, Reason, Side};
use super::ends::{End, Target};
use super::evaluator::PolicyEvaluator;
use super::service::CalledService;
use super::view::{ClusterView, addresses_of};
use super::{Arguments, Path};
use crate::model::explain::{EntryPoint, Flow, FlowEnd, FlowEndKind};
use crate::net::{Family, Protocol, Subnet};
use crate::networks::{Network, NetworkId};
use crate::objects::attachment_definition::NetworkConfig;
use crate::objects::cluster::Cluster;
use crate::objects::pod_attachments::{Grant, OpenPort, definition_of};
use crate::objects::store::Change;
use crate::objects::{Namespace, ObjectKey, Pod};

impl ClusterView {
    /// The network of the attachment definition `key`. Manifests may only declare it.
    fn network_behind(&self, key: &ObjectKey) -> Option<NetworkConfig> {
        if let Some(definition) = self.cluster.attachment_definitions.get(key) {
            return definition.network().cloned();
        }
        (self.cluster.declarations_named(key))
            .filter(|it| self.is_offline && it.is_for(&key.namespace, &self.cluster))
            .find_map(|it| it.network(None, &self.config).ok())
    }

    fn leads_to(&self, definition: &ObjectKey, network: &NetworkConfig) -> bool {
        (self.network_behind(definition)).is_some_and(|it| it.name == network.name)
    }

    /// `None` for a namespace of the default network.
    fn primary_of(&self, namespace: &SmolStr) -> Result<Option<NetworkConfig>> {
        let cluster = &self.cluster;
        let is_labelled = cluster
            .namespace(namespace)
            .is_some_and(Namespace::wants_own_network);
        if !is_labelled || !(self.is_offline || self.config.networks.segmentation) {
            return Ok(None);
        }
        let defined = cluster.attachment_definitions.in_namespace(namespace);
        let declared = cluster.declarations().take_while(|_| self.is_offline);
        let mut names = Vec::from_iter(defined.map(|it| (false, &it.created, &it.key.name)));
        names.extend(declared.map(|it| (true, &it.created, &it.id.key.name)));
        names.sort();
        let mut networks = names.into_iter().filter_map(|(.., name)| {
            self.network_behind(&ObjectKey::new(namespace.clone(), name.clone()))
        });
        let primary = networks.find(|it| it.is_primary).with_context(|| {
            format!(
                "the namespace {namespace} is labelled for a primary network, and has none in {}; its pods wait for one",
                self.place()
            )
        });
        primary.map(Some)
    }

    fn primary_at(&self, end: &FlowEnd) -> Result<Option<NetworkConfig>> {
        (end.pod()).map_or(Ok(None), |pod| self.primary_of(&pod.key.namespace))
    }

    fn grants_on(&self, pod: &Pod, network: &NetworkConfig) -> Vec<Grant> {
        let Some(own) = pod.attachments.as_ref().filter(|_| !pod.finished) else {
            return Vec::new();
        };
        let mut keys = Vec::from_iter(own.granted_keys());
        keys.sort();
        keys.dedup();
        keys.retain(|key| definition_of(key).is_some_and(|it| self.leads_to(&it, network)));
        let annotated = |key: &SmolStr| Some(own.annotated.get(key)?.to_grant());
        let grant = |key: &SmolStr| {
            (own.grant(key, &self.config)).or_else(|| annotated(key).filter(|_| self.is_offline))
        };
        keys.into_iter().filter_map(grant).collect()
    }

    fn addresses_on(&self, pod: &Pod, network: &NetworkConfig) -> Vec<IpAddr> {
        let grants = self.grants_on(pod, network);
        grants.iter().flat_map(Grant::ips).collect()
    }

    /// Whether `pod` is judged as one of a primary network.
    pub fn is_tenant(&self, pod: &Pod) -> bool {
        self.secondary().is_none() && matches!(self.primary_of(&pod.key.namespace), Ok(Some(_)))
    }

    /// The key of the pod's attachment to its primary network, what that has, and the network.
    pub fn primary_attachment<'a>(
        &'a self,
        pod: &'a Pod,
    ) -> Option<(&'a SmolStr, Grant, &'a NetworkConfig)> {
        let own = pod.attachments.as_ref().filter(|_| !pod.finished)?;
        own.granted_keys().find_map(|key| {
            let grant = own.grant(key, &self.config).filter(|it| it.is_primary)?;
            let definition = self
                .cluster
                .attachment_definitions
                .get(&definition_of(key)?)?;
            Some((key, grant, definition.network()?))
        })
    }

    pub fn secondary(&self) -> Option<&NetworkConfig> {
        self.network.as_ref().filter(|it| !it.is_primary)
    }

    /// A pod's addresses on the secondary network that is asked about, or else on its primary one.
    pub fn own_addresses(&self, pod: &Pod) -> Vec<IpAddr> {
        let primary = || self.primary_of(&pod.key.namespace).ok().flatten();
        match self.secondary().cloned().or_else(primary) {
            Some(network) => self.addresses_on(pod, &network),
            None => addresses_of(pod).collect(),
        }
    }

    /// A Service's endpoint as it is on its pod's own network, if that has the address family.
    pub fn on_own_network<'a>(&'a self, end: FlowEnd<'a>) -> Option<FlowEnd<'a>> {
        let (Some(pod), Ok(Some(_))) = (end.pod(), self.primary_at(&end)) else {
            return Some(end);
        };
        let mut ends = self.ends_of(pod).into_iter();
        ends.find(|it| it.has_family(end.address.map(Family::of)))
    }

    /// Chooses the network of the question: the one that it names, or else the primary network of
    /// the first end that has a namespace. Networks overlap, so an address is sought on that one.
    pub fn choose_network(&mut self, arguments: &Arguments) -> Result<()> {
        let namespace_of = |end: &End| match end {
            End::Pod(key) | End::Service(key) | End::Workload(_, key, _) => {
                Some(key.namespace.clone())
            }
            End::Address(_) | End::DnsName(_) => None,
        };
        let namespace = (namespace_of(&arguments.from).or_else(|| namespace_of(&arguments.to)))
            .map(|it| {
                if it.is_empty() {
                    arguments.objects.namespace.as_str().into()
                } else {
                    it
                }
            });
        let fallback = namespace
            .clone()
            .unwrap_or_else(|| arguments.objects.namespace.as_str().into());
        let network = match arguments.network.as_deref() {
            Some(name) => {
                let key = definition_of(name).unwrap_or_else(|| ObjectKey::new(fallback, name));
                let network = self.network_behind(&key).filter(|it| !it.is_primary);
                Some(network.with_context(|| {
                    format!("there is no secondary network {key} in {}", self.place())
                })?)
            }
            None if namespace.is_some() => self.primary_of(&fallback)?,
            None => self.primary_of(&fallback).ok().flatten(),
        };
        let Some(network) = network else {
            return Ok(());
        };
        let addressed = Vec::from_iter(self.cluster.pods.iter().flat_map(|pod| {
            let addresses = self.addresses_on(pod, &network).into_iter();
            addresses.map(move |address| (address, pod.key.clone()))
        }));
        if !network.is_primary {
            self.pods_by_address.clear();
            self.keep_only_what_applies_on(&network);
        }
        self.pods_by_address.extend(addressed);
        self.config.network.cluster_subnets = network.subnets.clone();
        self.network = Some(network);
        Ok(())
    }

    /// A secondary network has no hosts, Services or firewalls, and no policies but its own.
    fn keep_only_what_applies_on(&mut self, network: &NetworkConfig) {
        let policies = (self.cluster.multi_network_policies.iter()).filter(|policy| {
            policy
                .definitions
                .iter()
                .any(|it| self.leads_to(it, network))
        });
        let policies = policies.map(|it| it.policy.clone()).collect();
        let all = take(&mut self.cluster);
        self.cluster = Cluster {
            pods: all.pods,
            namespaces: all.namespaces,
            attachment_definitions: all.attachment_definitions,
            user_defined_networks: all.user_defined_networks,
            cluster_networks: all.cluster_networks,
            ..Cluster::default()
        };
        self.cluster
            .network_policies
            .apply(Change::Listed(policies));
        self.config.features.multicast = false;
        self.notes.insert(format!(
            "This is judged on the secondary network {}, where only MultiNetworkPolicies apply.",
            network.name
        ));
    }
}

impl Connection {
    fn with_ingress(self, allowed: bool, reason: Reason) -> Self {
        Self {
            allowed: allowed && self.egress.allowed,
            departure: None,
            ingress: Side {
                allowed,
                ..Side::because(reason)
            },
            ..self
        }
    }
}

/// Judges `path` on the networks that its ends are on. Also returns the path as it was judged.
pub(super) fn judge<'a>(
    view: &'a ClusterView,
    evaluator: &mut PolicyEvaluator,
    target: &Target,
    path: &Path<'a>,
) -> Result<(Connection, Path<'a>)> {
    if let Some(network) = view.secondary() {
        return Ok((on_secondary(view, evaluator, network, path)?, path.clone()));
    }
    let from = view.primary_at(&path.first_hop.as_deref().unwrap_or(path).source)?;
    let to = match target {
        Target::Service(called) => view.primary_of(&called.service.key.namespace)?,
        _ => view.primary_at(&path.destination)?,
    };
    for network in from.iter().chain(&to) {
        evaluator.context.notes.insert(format!(
            "Pods of the primary network {} are judged on it. Other tenants and the default network are cut off from it.",
            network.name
        ));
    }
    let is_default = from.is_none() && to.is_none();
    let is_same = from.as_ref().map(|it| &it.name) == to.as_ref().map(|it| &it.name);
    let mut locked = path
        .destination
        .pod()
        .filter(|_| to.is_some())
        .into_iter()
        .flat_map(addresses_of);
    let locked = locked.find(|ip| path.destination.has_family(Some(Family::of(*ip))));
    let mut to_locked = path.clone();
    to_locked.destination.address = locked;
    // The ingress is settled without policies where the destination's network has no say.
    let (path, ingress) = match (target, path.destination.pod()) {
        _ if is_default => (path.clone(), None),
        (Target::Service(called), backend) if !called.is_headless(view) => {
            let key = &called.service.key;
            let mut shared = view.config.networks.allowed_default_services.iter();
            let is_shared =
                to.is_none() && shared.any(|it| it.0 == key.namespace && it.1 == key.name);
            let is_open = from.is_none()
                && !called.service.internal_local
                && backend.is_some_and(|it| opens_to_anyone(it, path));
            if is_same && path.first_hop.is_none() {
                (path.clone(), None)
            } else if is_shared || !called.is_by_cluster_ip(&path.source) {
                (through_gateway(view, called, to.as_ref(), path), None)
            } else if is_open {
                (to_locked, Some((true, Reason::OpenPort)))
            } else {
                (path.clone(), Some((false, Reason::OtherNetwork)))
            }
        }
        (_, None) => (path.clone(), None),
        (_, Some(pod)) => {
            if is_same && (locked.is_none() || path.destination.address != locked) {
                (path.clone(), None)
            } else if from.is_some() {
                (path.clone(), Some((false, Reason::OtherNetwork)))
            } else if opens_locked_port(pod, path) {
                (to_locked, Some((true, Reason::OpenPort)))
            } else {
                (to_locked, Some((false, Reason::OtherNetwork)))
            }
        }
    };
    let connection = match (evaluator.connection(&path), ingress) {
        (connection, Some((allowed, reason))) => connection.with_ingress(allowed, reason),
        (connection, None) => connection,
    };
    Ok((connection, path))
}

/// The default network sends a Service's callers only to the backends that open their port.
pub(super) fn keep_open_backends(judged: &mut Vec<(Connection, Path)>) {
    let is_open = |it: &Connection| matches!(it.ingress.reason, Reason::OpenPort);
    let open = judged.iter().filter(|(it, _)| is_open(it));
    let served = Vec::from_iter(open.map(|(it, _)| it.source.text.clone()));
    judged.retain(|(it, _)| is_open(it) || !served.contains(&it.source.text));
}

fn opens_to_anyone(pod: &Pod, Path { port, .. }: &Path) -> bool {
    let called = match port.number {
        Flow::NO_PORT => OpenPort::Icmp,
        number => OpenPort::Port(port.protocol, number),
    };
    let mut open = pod
        .attachments
        .iter()
        .flat_map(|it| it.open_ports.iter().flatten());
    open.any(|it| *it == called)
}

/// Whether a tenant's pod admits `path` at its interface on the default network.
pub(super) fn opens_locked_port(pod: &Pod, path @ Path { source, port, .. }: &Path) -> bool {
    let is_kubelet = matches!(
        source.kind,
        FlowEndKind::HostInside(_, EntryPoint::ManagementPort)
    ) && source.node() == Some(pod.node.as_str());
    let is_probed =
        (pod.attachments.as_ref()).is_some_and(|it| it.probe_ports.contains(&port.number));
    opens_to_anyone(pod, path) || (is_kubelet && port.protocol == Protocol::Tcp && is_probed)
}

/// A call to another network's Service leaves by the source's node, and enters the Service's network
/// `to` with the join address of a gateway router.
fn through_gateway<'a>(
    view: &'a ClusterView,
    called: &CalledService,
    to: Option<&NetworkConfig>,
    path: &Path<'a>,
) -> Path<'a> {
    let mut path = path.clone();
    if let Some(pod) = path.source.pod() {
        let node = view.cluster.node(&pod.node);
        let mut first_hop = path.clone();
        first_hop.destination = FlowEnd {
            kind: FlowEndKind::Host(node),
            address: path
                .destination
                .address
                .and_then(|it| called.address_for(it)),
        };
        path.first_hop = Some(first_hop.into());
        path.source = path.source.through(node, EntryPoint::GatewayRouter, view);
    }
    if let (Some(network), FlowEndKind::HostInside(node, _)) = (to, path.source.kind) {
        let join = Network::defined_by(network, NetworkId::DEFAULT, &view.config)
            .ranges
            .join;
        let id = node.and_then(|it| *it.id.as_ref().ok()?);
        let address =
            (path.source.address.zip(id)).map(|(ip, id)| join[Family::of(ip)].host(id.into()));
        path.source = FlowEnd {
            kind: FlowEndKind::HostInside(node, EntryPoint::GatewayRouter),
            address,
        };
    }
    path
}

fn on_secondary(
    view: &ClusterView,
    evaluator: &mut PolicyEvaluator,
    network: &NetworkConfig,
    path: &Path,
) -> Result<Connection> {
    for end in [&path.source, &path.destination] {
        let is_attached = |pod: &Pod| {
            let mut asked = (pod.attachments.iter()).flat_map(|it| it.requests.iter().flatten());
            !view.grants_on(pod, network).is_empty()
                || (view.is_offline && asked.any(|it| view.leads_to(&it.definition, network)))
        };
        ensure!(
            end.pod()
                .map_or(matches!(end.kind, FlowEndKind::Outside), is_attached),
            "{end} is not on the network {}",
            network.name
        );
    }
    let mut connection = evaluator.connection(path);
    // A selector matches by address, so it cannot match a peer that OVN knows only by its MAC.
    if network.subnets.is_empty() {
        let [mut from_unknown, mut to_unknown] = [path.clone(), path.clone()];
        for end in [&mut from_unknown.source, &mut to_unknown.destination] {
            if end.address.is_none() {
                end.kind = FlowEndKind::Outside;
            }
        }
        connection.ingress = evaluator.connection(&from_unknown).ingress;
        connection.egress = evaluator.connection(&to_unknown).egress;
    }
    connection.allowed = connection.egress.allowed && connection.ingress.allowed;
    connection.departure = None;
    Ok(connection)
}
