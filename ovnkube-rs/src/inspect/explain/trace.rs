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
use super::answer::Connection;
use super::ends::Target;
use super::view::ClusterView;
use super::{DestinationPort, Path};
use crate::config::{Config, GLOBAL_ZONE};
use crate::inspect::agents::{Agents, Forbidden};
use crate::inspect::output::Progress;
use crate::model::explain::{EntryPoint, FlowEndKind};
use crate::net::{Family, Subnet};
use crate::objects::{Node, Pod};
use crate::ovn::names::{self, CLUSTER_ROUTER, Link};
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
        let needs_balancer = frontend.is_some_and(|it| !is_node(it));
        let mut trace = tracer.trace(path, frontend, needs_balancer).await?;
        // The gateway bridge drops what has no egress address, after OVN has let it go.
        let has_no_exit = (connection.departure.as_ref()).is_some_and(|it| it.exits.is_empty());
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
        };
        let mut trace = Trace::default();
        if let Some(pod) = sender {
            let Some(node) = self.node_with_switch(&pod.node) else {
                return Ok(Trace::skipped("the source's node does not run OVN"));
            };
            let called = frontend.unwrap_or(backend);
            let is_balanced_here = frontend.is_some() && path.first_hop.is_none();
            let next_hop = self.next_hop(node, called.ip());
            let request = Request {
                destination: called,
                backend: is_balanced_here.then_some(backend),
                ..request(names::pod_port(&pod.key), next_hop, source)
            };
            let (ending, was_balanced) = self.follow(node, request, &mut trace).await?;
            let has_left = matches!(ending, Ending::Left { .. } | Ending::Resolving { .. });
            if has_left && needs_balancer && !was_balanced {
                let hop =
                    format!("no load balancer serves {called}, so the backend is not reached");
                return Ok(trace.ending(hop, Some(false)));
            } else if !has_left || path.first_hop.is_none() || receiver.is_none() {
                return Ok(self.concluded(trace, &ending, receiver));
            }
            trace.hops.push(words::ending(&ending, self.view));
        }

        // A host, or a gateway that has already chosen the backend, hands the packet to OVN.
        let Some(pod) = receiver else {
            return Ok(Trace::skipped("neither end is on the pod network"));
        };
        let (entry, is_from_host) = match path.source.kind {
            FlowEndKind::HostInside(node, entry) => (node, entry == EntryPoint::ManagementPort),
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
                self.next_hop(node, address),
                source,
            )
        } else {
            let hop = format!("assuming that node {name} passes it in, from {source} to {address}");
            trace.hops.push(hop);
            let port = Link::join(CLUSTER_ROUTER).router_port;
            request(port.clone(), port, source)
        };
        let (ending, _) = self.follow(node, request, &mut trace).await?;
        Ok(self.concluded(trace, &ending, receiver))
    }

    fn concluded(&self, trace: Trace, ending: &Ending, receiver: Option<&Pod>) -> Trace {
        let allowed = match ending {
            Ending::Delivered { port } => receiver.map(|pod| names::pod_port(&pod.key) == *port),
            // A host or the hybrid overlay may yet take it to a pod.
            Ending::Left { .. } | Ending::Resolving { .. } => receiver.is_none().then_some(true),
            Ending::Dropped { .. }
            | Ending::Rejected
            | Ending::NoNeighbour
            | Ending::NoPort { .. }
            | Ending::NoBackend { .. } => Some(false),
            Ending::Remote { .. } | Ending::Unknown { .. } => None,
        };
        trace.ending(words::ending(ending, self.view), allowed)
    }

    fn node_with_switch(&self, name: &str) -> Option<&'a Node> {
        let node = self.view.cluster.node(name)?;
        (node.subnets.as_ref().is_ok_and(|it| !it.is_empty())).then_some(node)
    }

    /// The port whose MAC a sender on `node`'s switch would get for `address`.
    fn next_hop(&self, node: &Node, address: IpAddr) -> SmolStr {
        let mut subnets = node.subnets.iter().flatten();
        let subnet = subnets.find(|it| it.family() == Family::of(address));
        match (
            subnet.filter(|it| it.contains(address)),
            self.view.pod_at(address),
        ) {
            (Some(_), Some(pod)) => names::pod_port(&pod.key),
            (Some(it), None) if it.management_address() == address => {
                names::management_port(node.name())
            }
            _ => Link::node(node.name()).router_port,
        }
    }

    /// Follows a packet from zone to zone. Also returns whether a load balancer took it.
    async fn follow(
        &mut self,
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
                trace.hops.extend(words::event(event, &request, self.view));
            }
            let next = match &ending {
                Ending::Remote { node } => self.view.cluster.node(node),
                _ => None,
            };
            let Some(next) = next else {
                return Ok((ending, was_balanced));
            };
            trace.hops.push(words::ending(&ending, self.view));
            node = next;
            request.port = Link::transit(node.name()).router_port;
            (request.next_hop, request.backend) = (request.port.clone(), None);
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
