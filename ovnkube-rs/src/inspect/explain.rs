//! `explain`: whether a connection is allowed, and why.

mod answer;
mod ends;
mod evaluator;
mod host_port;
pub(super) mod observed;
mod service;
mod view;

use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::Args;

use self::answer::{Answer, Connection, Verdict};
use self::ends::{End, Target};
use self::evaluator::PolicyEvaluator;
use self::view::ClusterView;
use super::Findings;
use super::output::Output;
use super::source::{Source, live_cluster};
use crate::api_server::watch::Kinds;
use crate::config::Config;
use crate::model::explain::{Explanation, FlowEnd};
use crate::net::{Family, Protocol};

const NOTES: &str = "Each end is NAMESPACE/POD, svc/NAMESPACE/SERVICE or an IP address, and the \
    destination may be dns/NAME, for an address that the source has looked up, or a \
    multicast group's address. A node's address with a node port or a host port stands for \
    what is behind it. In manifests, a Deployment or another workload stands for its pods.\n\n\
    The exit status is 0 if the connection is allowed, 1 if it is denied, 3 if that depends on \
    the backend or the address family, 4 if the Service has no backend, and 2 if there is no answer.";

#[derive(Debug, Args)]
#[command(after_help = NOTES)]
pub(super) struct Arguments {
    /// Who connects
    #[arg(value_name = "SOURCE")]
    from: End,
    /// To whom
    #[arg(value_name = "DESTINATION")]
    to: End,
    /// The destination's port, such as 80, 53/udp or 9000/sctp
    #[arg(short, long, value_name = "NUMBER[/PROTOCOL]")]
    port: DestinationPort,
    #[command(flatten)]
    objects: Source,
    #[command(flatten)]
    format: Output,
}

#[derive(Debug, Clone, Copy, PartialEq)]
struct DestinationPort {
    number: u16,
    protocol: Protocol,
}

impl FromStr for DestinationPort {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (number, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let number = number.parse().ok().filter(|&number| number != 0);
        let named = |known: &Protocol| protocol.eq_ignore_ascii_case(known.as_str());
        Ok(Self {
            number: number.ok_or("a port is a number from 1 to 65535")?,
            protocol: (Protocol::ALL.into_iter().find(named))
                .ok_or("the protocol is tcp, udp or sctp")?,
        })
    }
}

impl std::fmt::Display for DestinationPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.number, self.protocol.as_str())
    }
}

/// A connection as the policies see it, which is after load balancing.
#[derive(Clone)]
struct Path<'a> {
    source: FlowEnd<'a>,
    destination: FlowEnd<'a>,
    port: DestinationPort,
    /// The path that the source's egress policies see, if that differs because another node does
    /// the DNAT.
    first_hop: Option<Box<Path<'a>>>,
}

pub(super) async fn run(arguments: Arguments, config: Config) -> Result<Findings> {
    let view = match arguments.objects.manifests()? {
        Some(manifests) => ClusterView::offline(&manifests, config)?,
        None => ClusterView::live(live_cluster(&config, Kinds::InEffect).await?.1, config),
    };
    let answer = explain(&view, &arguments)?;
    let status = match answer.verdict {
        Verdict::Allowed => 0,
        Verdict::Denied => 1,
        Verdict::Mixed => 3,
        Verdict::NoBackend => 4,
    };
    arguments.format.render(&answer, status)
}

fn explain(view: &ClusterView, arguments: &Arguments) -> Result<Answer> {
    let Arguments { from, to, port, .. } = arguments;
    let namespace = &arguments.objects.namespace;
    let sources = match view.resolve(from, namespace, None)? {
        Target::Ends(ends) => ends,
        Target::Service(called_service) => called_service.members(view)?,
        Target::HostPort(host_port) => view.ends_of(host_port.pod),
    };
    let target = view.resolve(to, namespace, Some(*port))?;
    let mut notes = view.notes.clone();
    let mut paths = Vec::new();
    let mut lacks_backend = false;
    match &target {
        Target::Ends(destinations) => {
            for source in &sources {
                let reachable = destinations
                    .iter()
                    .filter(|end| source.has_family(end.address.map(Family::of)));
                paths.extend(reachable.map(|destination| Path {
                    source: source.arriving_at(destination, view),
                    destination: destination.clone(),
                    port: *port,
                    first_hop: None,
                }));
            }
        }
        Target::HostPort(host_port) => paths = host_port.paths(view, &sources),
        Target::Service(called_service) => {
            match called_service.paths(view, &sources, *port, &mut notes)? {
                Some(found) => paths = found,
                None => lacks_backend = true,
            }
        }
    }
    ensure!(
        !paths.is_empty() || matches!(target, Target::Service(_)),
        "{from} and {to} have no address family in common"
    );
    let mut evaluator = PolicyEvaluator {
        view,
        context: Explanation {
            cluster: &view.cluster,
            config: &view.config,
            notes: &mut notes,
            is_offline: view.is_offline,
        },
        network_policies: Default::default(),
    };
    let connections: Vec<Connection> = paths
        .iter()
        .map(|path| evaluator.connection(path))
        .collect();
    let service = match target {
        Target::Service(called_service) => Some(called_service.service.key.to_string()),
        Target::Ends(_) | Target::HostPort(_) => None,
    };
    Ok(Answer {
        verdict: if lacks_backend {
            Verdict::NoBackend
        } else {
            Verdict::of(&connections)
        },
        source: from.to_string(),
        destination: to.to_string(),
        port: port.number,
        protocol: port.protocol,
        service,
        connections,
        notes,
    })
}
