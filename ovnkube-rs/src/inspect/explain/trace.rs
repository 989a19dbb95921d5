//! `explain --trace`: follows a connection's first packet through OVN's logical flows.
//!
//! A trace has a leg for each southbound database on the way, and another where the packet leaves
//! OVN and comes back through a gateway.

mod events;
pub(in crate::inspect) mod leg;
mod templates;
mod words;

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use serde::Serialize;
use smol_str::SmolStr;

use self::events::{Ending, Event};
use self::leg::{Leg, Request};
use super::answer::{Connection, Reason};
use super::ends::Target;
use super::view::{ClusterView, addresses_of};
use super::{DestinationPort, Path};
use crate::config::{Config, GLOBAL_ZONE};
use crate::inspect::agents::{Agents, Forbidden};
use crate::inspect::output::Progress;
use crate::model::explain::{EntryPoint, FlowEndKind};
use crate::net::{Family, Subnet};
use crate::networks::{Network, NetworkId};
use crate::objects::{Node, Pod};
use crate::ovn::names::{self, Link};
use crate::report::Report;

/// Each trace reads a whole southbound database.
const MOST_TRACES: usize = 8;
/// The source's zone, an egress node's, and one to spare. More would be a loop.
const MOST_ZONES: usize = 3;

/// What OVN does with a connection. Scripts depend on the JSON's names.
#[derive(Default, Serialize)]
pub(super) struct Trace {
    pub hops: Vec<String>,
    /// `None` where OVN alone does not decide it.
    pub allowed: Option<bool>,
}

/// A pod's logical port, and the network that it is on.
struct PodPort<'a> {
    pod: &'a Pod,
    name: SmolStr,
    network: Network,
}

struct Tracer<'a> {
    view: &'a ClusterView,
    agents: Option<Agents>,
}

/// Adds a trace to each of `connections`, which go with `paths`. Returns a note if some are left out.
pub(super) async fn add_traces(
    view: &ClusterView,
    (target, called): (&Target<'_>, DestinationPort),
    paths: &[Path<'_>],
    connections: &mut [Connection],
) -> Result<Option<String>> {
    let mut tracer = Tracer { view, agents: None };
    let mut progress = Progress::start("asking OVN", paths.len().min(MOST_TRACES));
    for (path, connection) in paths.iter().zip(connections).take(MOST_TRACES) {
        let frontend = match target {
            Target::Service(service) => path
                .destination
                .address
                .and_then(|it| service.address_for(it)),
            Target::HostPort(host_port) => Some(host_port.address),
            Target::Ends(_) => None,
        };
        let frontend = frontend.map(|ip| SocketAddr::new(ip, called.number));
        // A host may translate a call to its own address, where OVN does not.
        let is_node = |it: SocketAddr| matches!(view.end_at(it.ip()).kind, FlowEndKind::Host(_));
        let needs_balancer = frontend.is_some_and(|it| !is_node(it)) && path.first_hop.is_none();
        let is_cut_off = matches!(connection.ingress.reason, Reason::OtherNetwork);
        let mut trace = match is_cut_off && frontend.is_some() && path.source.pod().is_none() {
            true => Trace::skipped("no host passes this call into the Service's network"),
            false => tracer.trace(path, frontend, needs_balancer).await?,
        };
        // The gateway bridge drops what has no egress address, and the host a tenant's packet for a
        // tunnel, after OVN has let it go.
        let has_no_exit = (connection.departure.as_ref()).is_some_and(|it| it.exits.is_empty())
            || (matches!(connection.egress.reason, Reason::TunnelPort)
                && path.source.pod().is_some_and(|it| view.is_tenant(it)));
        trace.allowed = trace.allowed.filter(|&allowed| !(allowed && has_no_exit));
        connection.trace = Some(trace);
        progress.advance();
    }
    Ok(match paths.len() {
        0 => Some("There is no connection to trace.".to_owned()),
        1..=MOST_TRACES => None,
        _ => Some(format!(
            "Only the first {MOST_TRACES} connections are traced."
        )),
    })
}

impl Trace {
    fn skipped(why: &str) -> Self {
        let hops = vec![format!("not traced: {why}")];
        Self {
            hops,
            allowed: None,
        }
    }

    fn ending(mut self, hop: String, allowed: Option<bool>) -> Self {
        self.hops.push(hop);
        Self { allowed, ..self }
    }
}

impl<'a> Tracer<'a> {
    async fn trace(
        &mut self,
        path: &Path<'_>,
        frontend: Option<SocketAddr>,
        needs_balancer: bool,
    ) -> Result<Trace> {
        let first = path.first_hop.as_deref().unwrap_or(path);
        let (sender, receiver) = (first.source.pod(), path.destination.pod());
        let (Some(source), Some(address)) = (first.source.address, path.destination.address) else {
            return Ok(Trace::skipped("the address of an end is not known"));
        };
        if address.is_multicast() {
            return Ok(Trace::skipped("a multicast packet has many destinations"));
        } else if sender.is_some_and(|one| receiver.is_some_and(|other| one.key == other.key)) {
            return Ok(Trace::skipped("a pod can always reach itself"));
        }
        let backend = SocketAddr::new(address, path.port.number);
        let request = |port: SmolStr, next_hop: SmolStr, source| Request {
            port,
            next_hop,
            source,
            destination: backend,
            protocol: path.port.transport().map(|(_, protocol)| protocol),
            backend: None,
            is_from_other_zone: false,
        };
        let receiver = receiver.map(|pod| self.port_at(pod, address));
        let mut trace = Trace::default();
        if let Some(pod) = sender {
            // A tenant's pod has routes to the default network's pods through its locked interface.
            let is_to_default =
                frontend.is_none() && receiver.as_ref().is_some_and(|it| it.network.is_default());
            let mut own = addresses_of(pod).filter(|_| is_to_default);
            let source = (own.find(|it| Family::of(*it) == Family::of(address))).unwrap_or(source);
            let PodPort { name, network, .. } = self.port_at(pod, source);
            let Some(node) = self.node_with_switch(&pod.node) else {
                return Ok(Trace::skipped("the source's node does not run OVN"));
            };
            let called = frontend.unwrap_or(backend);
            let is_balanced_here = frontend.is_some() && path.first_hop.is_none();
            let next_hop = self.next_hop(&network, node, called.ip());
            let request = Request {
                destination: called,
                backend: is_balanced_here.then_some(backend),
                ..request(name, next_hop, source)
            };
            let (ending, was_balanced) = self.follow(&network, node, request, &mut trace).await?;
            let has_left = matches!(ending, Ending::Left { .. } | Ending::Resolving { .. });
            if has_left && needs_balancer && !was_balanced {
                let hop =
                    format!("no load balancer serves {called}, so the backend is not reached");
                return Ok(trace.ending(hop, Some(false)));
            } else if !has_left || path.first_hop.is_none() || receiver.is_none() {
                return Ok(self.concluded(trace, (&ending, &network), receiver.as_ref()));
            }
            trace.hops.push(words::ending(&ending, &network, self.view));
        }

        // A host, or a gateway that has already chosen the backend, hands the packet to OVN.
        let Some(receiver @ PodPort { pod, network, .. }) = &receiver else {
            return Ok(Trace::skipped("neither end is on the pod network"));
        };
        let (entry, is_from_host) = match path.source.kind {
            // Every node is on a layer 2 network's switch, so nothing is decided before the pod's.
            FlowEndKind::HostInside(node, entry) if network.segment().is_none() => (
                node,
                entry == EntryPoint::ManagementPort && network.is_default(),
            ),
            _ => (self.view.cluster.node(&pod.node), false),
        };
        let node = entry.and_then(|node| self.node_with_switch(node.name()));
        let (Some(node), Some(source)) = (node, path.source.address) else {
            let hop = "not traced further: the node at which it enters OVN is not known";
            return Ok(trace.ending(hop.to_owned(), None));
        };
        let name = node.name();
        let request = if is_from_host {
            request(
                names::management_port(name),
                self.next_hop(network, node, address),
                source,
            )
        } else {
            let hop = format!("assuming that node {name} passes it in, from {source} to {address}");
            trace.hops.push(hop);
            let port = Link::join(&network.cluster_router()).router_port;
            request(port.clone(), port, source)
        };
        let (ending, _) = self.follow(network, node, request, &mut trace).await?;
        Ok(self.concluded(trace, (&ending, network), Some(receiver)))
    }

    /// The pod's port that has `address`.
    fn port_at<'p>(&self, pod: &'p Pod, address: IpAddr) -> PodPort<'p> {
        let config = &self.view.config;
        let primary = self.view.primary_attachment(pod);
        let (name, network) =
            match primary.filter(|(_, grant, _)| grant.ips().any(|it| it == address)) {
                Some((key, _, network)) => (
                    Network::attachment_port(key, &pod.key),
                    // No name depends on the id.
                    Network::defined_by(network, NetworkId::LAST, config),
                ),
                None => (names::pod_port(&pod.key), Network::default_of(config)),
            };
        PodPort { pod, name, network }
    }

    fn concluded(
        &self,
        trace: Trace,
        (ending, network): (&Ending, &Network),
        receiver: Option<&PodPort>,
    ) -> Trace {
        let allowed = match ending {
            Ending::Delivered { port } => receiver.map(|it| it.name == *port),
            // A host or the hybrid overlay may yet take it to a pod.
            Ending::Left { .. } | Ending::Resolving { .. } => receiver.is_none().then_some(true),
            Ending::Dropped { .. }
            | Ending::Rejected
            | Ending::NoNeighbour
            | Ending::NoPort { .. }
            | Ending::NoBackend { .. } => Some(false),
            Ending::Remote { .. } | Ending::RemotePod { .. } | Ending::Unknown { .. } => None,
        };
        trace.ending(words::ending(ending, network, self.view), allowed)
    }

    fn node_with_switch(&self, name: &str) -> Option<&'a Node> {
        let node = self.view.cluster.node(name)?;
        (node.subnets.as_ref().is_ok_and(|it| !it.is_empty())).then_some(node)
    }

    /// The port whose MAC a sender on `node`'s switch would get for `address`.
    fn next_hop(&self, network: &Network, node: &Node, address: IpAddr) -> SmolStr {
        let subnets = match network.segment() {
            Some(_) => Vec::from_iter(network.ranges.subnets.iter().map(|it| it.range)),
            None if network.is_default() => node.subnets.clone().unwrap_or_default(),
            None => node.subnets_on(&network.name),
        };
        let neighbour = (self.view.pod_at(address)).map(|pod| self.port_at(pod, address));
        match (subnets.iter().find(|it| it.contains(address)), neighbour) {
            (Some(_), Some(port)) if port.network.name == network.name => port.name,
            (Some(it), None) if network.is_default() && it.management_address() == address => {
                names::management_port(node.name())
            }
            _ => Link::node(&network.node_switch(node.name())).router_port,
        }
    }

    /// Follows a packet from zone to zone. Also returns whether a load balancer took it.
    async fn follow(
        &mut self,
        network: &Network,
        mut node: &'a Node,
        mut request: Request,
        trace: &mut Trace,
    ) -> Result<(Ending, bool)> {
        let mut was_balanced = false;
        for zones_before in 0..MOST_ZONES {
            let Leg { events, ending } = match self.leg(node, &request).await {
                Err(error) if zones_before > 0 && !error.is::<Forbidden>() => {
                    let why = Report(&*error).to_string();
                    return Ok((Ending::Unknown { why }, was_balanced));
                }
                leg => leg?,
            };
            for event in &events {
                match event {
                    Event::Balanced { .. } => {
                        was_balanced = true;
                        request.destination = request.backend.unwrap_or(request.destination);
                    }
                    Event::SourceNat { address } => request.source = *address,
                    _ => {}
                }
                trace
                    .hops
                    .extend(words::event(event, &request, network, self.view));
            }
            let next = match &ending {
                Ending::Remote { node } => self.view.cluster.node(node),
                Ending::RemotePod { port } => {
                    words::pod_of(port, self.view).and_then(|it| self.view.cluster.node(&it.node))
                }
                _ => None,
            };
            let Some(next) = next else {
                return Ok((ending, was_balanced));
            };
            trace.hops.push(words::ending(&ending, network, self.view));
            (node, request.backend) = (next, None);
            match ending {
                // The next zone has the same switch, with a port for the sender.
                Ending::RemotePod { port } => {
                    (request.next_hop, request.is_from_other_zone) = (port, true)
                }
                _ => {
                    request.port = network.transit_link(node.name()).router_port;
                    request.next_hop = request.port.clone();
                }
            }
        }
        let why = format!("it has passed {MOST_ZONES} zones, and may be in a loop");
        Ok((Ending::Unknown { why }, was_balanced))
    }

    /// Runs one leg against the databases that serve `node`.
    async fn leg(&mut self, node: &Node, request: &Request) -> Result<Leg> {
        let config = &self.view.config;
        if has_databases_of(config, node) {
            return leg::trace(config, request).await;
        }
        let advice = "--trace needs the chart's pods, or the controller's flags";
        let agents = match &mut self.agents {
            Some(agents) => agents,
            none => none.insert(Agents::find(config).await.context(advice)?),
        };
        let pod = match agents.on_node(node.name()) {
            Ok(agent) if agent.has_own_zone() => agent,
            Err(missing) if zone_of(node) != GLOBAL_ZONE => return Err(missing),
            _ => agents.controller()?,
        };
        let args = ["trace-leg".to_owned(), serde_json::to_string(request)?];
        agents.run(pod, &args, leg::TIMEOUT).await?.json()
    }
}

fn zone_of(node: &Node) -> &str {
    node.zone.as_deref().unwrap_or(GLOBAL_ZONE)
}

/// Whether this process has been told of the databases that serve `node`, or runs beside them.
fn has_databases_of(config: &Config, node: &Node) -> bool {
    let is_known = crate::inspect::databases::is_known(&config.southbound);
    is_known && zone_of(node) == config.network.zone && !Config::is_kubectl_plugin()
}
