//! The answer, as JSON and as text. Scripts depend on the JSON's names.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::net::IpAddr;

use serde::Serialize;
use smol_str::SmolStr;

use super::trace::Trace;
use crate::features::network_policy::explain::{PolicyMatches, RuleName};
use crate::model::explain::{Decision, Departure};
use crate::objects::admin_policy::Action;
use crate::objects::network_policy::Direction;

const DISAGREEMENT: &str = "But OVN DISAGREES. If it still does in a moment, run `status`: the \
    controller or ovn-northd may be behind.";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Answer {
    pub verdict: Verdict,
    pub source: String,
    pub destination: String,
    /// `None` for ICMP.
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port_name: Option<SmolStr>,
    pub protocol: String,
    /// With `--trace`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ovn_disagrees: Option<bool>,
    pub service: Option<String>,
    /// The network of the question, unless that is the default one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<SmolStr>,
    /// One for each source, backend and address family.
    pub connections: Vec<Connection>,
    pub notes: BTreeSet<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Verdict {
    Allowed,
    Denied,
    Mixed,
    /// The Service has nowhere to send it, whatever the policies say.
    NoBackend,
}

impl Verdict {
    pub fn of(connections: &[Connection]) -> Self {
        match connections
            .iter()
            .filter(|connection| connection.allowed)
            .count()
        {
            0 => Self::Denied,
            all if all == connections.len() => Self::Allowed,
            _ => Self::Mixed,
        }
    }
}

#[derive(Serialize)]
pub(super) struct Connection {
    pub allowed: bool,
    pub source: ConnectionEnd,
    pub destination: ConnectionEnd,
    pub port: Option<u16>,
    pub egress: Side,
    /// The rule of the source's EgressFirewall that matches, if one does.
    pub firewall: Option<Decision>,
    /// For a pod's connection to the outside.
    pub departure: Option<Departure>,
    pub ingress: Side,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace: Option<Trace>,
}

impl Connection {
    /// Whether OVN does otherwise than the policies say.
    pub fn is_disputed(&self) -> bool {
        (self.trace.as_ref()).is_some_and(|trace| trace.allowed == Some(!self.allowed))
    }

    fn write_trace(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(trace) = &self.trace else {
            return Ok(());
        };
        write!(f, "  OVN:     {}", trace.hops.join("\n           "))?;
        writeln!(f)?;
        let conclusion = match (trace.allowed, self.allowed) {
            (None, _) => "OVN alone does not decide this connection",
            (Some(true), false) => "OVN DISAGREES: it lets through what the policies deny",
            (Some(false), true) => "OVN DISAGREES: it does not deliver what the policies allow",
            _ => "OVN agrees with the policies",
        };
        writeln!(f, "           {conclusion}")
    }
}

#[derive(Serialize)]
pub(super) struct ConnectionEnd {
    pub kind: EndpointKind,
    pub name: Option<String>,
    pub address: Option<IpAddr>,
    #[serde(skip)]
    pub text: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum EndpointKind {
    Pod,
    Node,
    Outside,
    MulticastGroup,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Side {
    pub allowed: bool,
    pub reason: Reason,
    /// The admin or baseline rule that allowed or denied it.
    pub decided_by: Option<Decision>,
    /// The rules that sent it on to the next tier.
    pub passed_by: Vec<Decision>,
    #[serde(flatten)]
    pub policies: PolicyMatches,
}

impl Side {
    /// Allowed, with no policy involved.
    pub fn because(reason: Reason) -> Self {
        Self {
            allowed: true,
            reason,
            decided_by: None,
            passed_by: Vec::new(),
            policies: PolicyMatches::default(),
        }
    }

    pub fn decided_by_multicast(self, allowed: bool) -> Self {
        let reason = match allowed {
            true => Reason::MulticastEnabled,
            false => Reason::MulticastNotEnabled,
        };
        Self {
            allowed,
            reason,
            ..self
        }
    }

    /// Records what a tier's rule says, and returns whether that is final.
    pub fn take_decision(&mut self, decision: Option<Decision>) -> bool {
        match decision {
            Some(decision) if decision.action != Action::Pass => {
                (self.allowed, self.reason) = (decision.action == Action::Allow, Reason::AdminRule);
                self.decided_by = Some(decision);
            }
            pass => self.passed_by.extend(pass),
        }
        self.decided_by.is_some()
    }
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Reason {
    NotAPod,
    Itself,
    OwnNode,
    NotIsolated,
    Rule,
    NoRule,
    AdminRule,
    MulticastEnabled,
    MulticastNotEnabled,
    /// The destination is a multicast group, and who has joined it is not known.
    Listeners,
    /// The ends are on networks that are cut off from each other.
    OtherNetwork,
    /// A tenant's pod admits it at its interface on the default network.
    OpenPort,
    /// A node would take the packet for a tunnel's.
    TunnelPort,
}

impl Display for Answer {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let verdict = match self.verdict {
            Verdict::Allowed => "ALLOWED",
            Verdict::Denied => "DENIED",
            Verdict::Mixed => "PARTLY ALLOWED",
            Verdict::NoBackend => "NO BACKEND",
        };
        let protocol = self.protocol.to_lowercase();
        let described = |port: Option<String>| match port {
            Some(port) => format!("port {port}/{protocol}"),
            None => self.protocol.clone(),
        };
        let numbered = |port: Option<u16>| port.map(|it| it.to_string());
        let name = self.port_name.as_ref().map(SmolStr::to_string);
        let port = described(name.or(numbered(self.port)));
        writeln!(
            f,
            "{verdict}: {} to {}, {port}",
            self.source, self.destination
        )?;
        if self.ovn_disagrees == Some(true) {
            writeln!(f, "{DISAGREEMENT}")?;
        }
        if let (Some(service), [_, ..]) = (&self.service, &self.connections[..]) {
            writeln!(f, "The Service {service} chooses among the backends below.")?;
        }
        for connection in &self.connections {
            let Connection {
                source,
                destination,
                port,
                ..
            } = connection;
            writeln!(
                f,
                "\n{source} to {destination}, {}",
                described(numbered(*port))
            )?;
            connection.egress.write(f, Direction::Egress)?;
            if let Some(decision) = &connection.firewall {
                writeln!(f, "           {}", describe(decision, Direction::Egress))?;
            }
            if let Some(departure) = &connection.departure {
                writeln!(f, "  leaves:  {departure}")?;
            }
            connection.ingress.write(f, Direction::Ingress)?;
            connection.write_trace(f)?;
        }
        if !self.notes.is_empty() {
            writeln!(f)?;
        }
        self.notes.iter().try_for_each(|note| writeln!(f, "{note}"))
    }
}

impl Display for ConnectionEnd {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

fn describe(decision: &Decision, direction: Direction) -> String {
    let Decision {
        kind, policy, rule, ..
    } = decision;
    let verb = match decision.action {
        Action::Allow => "allowed",
        Action::Deny => "DENIED",
        Action::Pass => "passed on",
    };
    let name = (decision.rule_name.as_ref()).map_or(String::new(), |name| format!(" {name:?}"));
    let tier = (decision.tier).map_or(String::new(), |tier| format!(", in the {tier:?} tier"));
    format!("{verb} by {kind} {policy} {direction}[{rule}]{name}{tier}")
}

impl Side {
    fn write(&self, f: &mut Formatter<'_>, direction: Direction) -> fmt::Result {
        let (subject, peer) = direction.pick(("destination", "source"), ("source", "destination"));
        let rule = |name: &RuleName| format!("{} {direction}[{}]", name.policy, name.rule);
        write!(f, "  {:<9}", format!("{direction}:"))?;
        for pass in &self.passed_by {
            write!(f, "{}\n           ", describe(pass, direction))?;
        }
        match self.reason {
            Reason::AdminRule => (self.decided_by.iter())
                .try_for_each(|it| writeln!(f, "{}", describe(it, direction))),
            Reason::NotAPod => writeln!(f, "allowed: the {subject} is not on the pod network"),
            Reason::MulticastEnabled => writeln!(f, "allowed: its namespace enables multicast"),
            Reason::MulticastNotEnabled => writeln!(
                f,
                "DENIED: the source is not a pod of a namespace with k8s.ovn.org/multicast-enabled=true"
            ),
            Reason::Listeners => writeln!(f, "judged at each pod that has joined the group"),
            Reason::OtherNetwork => {
                writeln!(f, "DENIED: that address is not on the source's network")
            }
            Reason::OpenPort => {
                writeln!(f, "allowed: the pod opens this port on the default network")
            }
            Reason::TunnelPort => writeln!(
                f,
                "DENIED: no pod may send to the port of the nodes' tunnels"
            ),
            Reason::Itself => writeln!(f, "allowed: a pod can always reach itself"),
            Reason::OwnNode => writeln!(f, "allowed: a node can always reach its own pods"),
            Reason::NotIsolated => writeln!(f, "allowed: no policy isolates the {subject}"),
            Reason::Rule => {
                let rules = Vec::from_iter(self.policies.allowed_by.iter().map(rule));
                writeln!(f, "allowed by {}", rules.join(", "))
            }
            Reason::NoRule => {
                writeln!(
                    f,
                    "DENIED: isolated by {}, and no rule matches",
                    self.policies.isolated_by.join(", ")
                )?;
                self.policies.missed.iter().try_for_each(|miss| {
                    let why = match (miss.peer_matches, miss.port_matches) {
                        (true, _) => format!("the {peer}, but not the port"),
                        (_, true) => format!("the port, but not the {peer}"),
                        _ => format!("neither the {peer} nor the port"),
                    };
                    writeln!(f, "           {} matches {why}", rule(&miss.name))
                })
            }
        }
    }
}
