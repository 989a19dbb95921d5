//! Asks each policy feature about one connection, in the order in which OVN applies them.

use std::collections::BTreeSet;

use super::Path;
use super::answer::{Connection, ConnectionEnd, EndpointKind, Reason, Side};
use super::view::ClusterView;
use crate::features::network_policy::explain::NetworkPolicyEvaluator;
use crate::features::{
    admin_policy, egress, egress_firewall, external_gateways, multicast, tunnel_guard,
};
use crate::model::explain::{EntryPoint, Explanation, Flow, FlowEnd, FlowEndKind};
use crate::objects::admin_policy::{Action, Tier};
use crate::objects::network_policy::Direction;

pub(super) struct PolicyEvaluator<'a> {
    view: &'a ClusterView,
    pub context: Explanation<'a>,
    network_policies: NetworkPolicyEvaluator,
}

fn flow<'a>(path: &'a Path) -> Flow<'a> {
    Flow {
        source: &path.source,
        destination: &path.destination,
        protocol: path.port.protocol,
        port: path.port.number,
    }
}

impl<'a> PolicyEvaluator<'a> {
    pub fn new(view: &'a ClusterView, notes: &'a mut BTreeSet<String>) -> Self {
        Self {
            view,
            context: Explanation {
                cluster: &view.cluster,
                config: &view.config,
                notes,
                is_offline: view.is_offline,
            },
            network_policies: Default::default(),
        }
    }

    pub fn connection(&mut self, path: &Path) -> Connection {
        let ingress = self.side(flow(path), Direction::Ingress);
        let first_hop = flow(path.first_hop.as_deref().unwrap_or(path));
        let mut egress = self.side(first_hop, Direction::Egress);
        let is_from_tenant = (first_hop.source.pod()).is_some_and(|it| self.view.is_tenant(it));
        if egress.allowed && tunnel_guard::drops(&self.context, first_hop, is_from_tenant) {
            egress = Side {
                allowed: false,
                ..Side::because(Reason::TunnelPort)
            };
        }
        let firewall = egress_firewall::explain::evaluate(&mut self.context, first_hop);
        let passes_firewall = firewall
            .as_ref()
            .is_none_or(|it| it.action == Action::Allow);
        let departure = (egress.allowed && passes_firewall)
            .then(|| egress::explain::evaluate(&mut self.context, first_hop))
            .flatten()
            .map(|usual| match usual.is_by_own_node() {
                false => usual,
                true => external_gateways::explain::evaluate(&mut self.context, first_hop)
                    .unwrap_or(usual),
            });
        let can_leave = departure.as_ref().is_none_or(|it| !it.exits.is_empty());
        Connection {
            allowed: egress.allowed && passes_firewall && can_leave && ingress.allowed,
            departure,
            firewall,
            source: endpoint(&path.source),
            destination: endpoint(&path.destination),
            port: path.port.transport().map(|(number, _)| number),
            egress,
            ingress,
            trace: None,
        }
    }

    fn side(&mut self, flow: Flow, direction: Direction) -> Side {
        let (subject, peer) = flow.subject_and_peer(direction);
        let multicast = multicast::explain::evaluate(&mut self.context, flow);
        let Some(pod) = subject.pod() else {
            let is_group = subject.address.is_some_and(|it| it.is_multicast());
            return match multicast {
                _ if is_group => Side::because(Reason::Listeners),
                Some(allowed) => Side::because(Reason::NotAPod).decided_by_multicast(allowed),
                None => Side::because(Reason::NotAPod),
            };
        };
        if peer.pod().is_some_and(|other| other.key == pod.key) {
            if !self.view.workloads.contains(&pod.key) {
                return Side::because(Reason::Itself);
            }
            self.context.notes.insert(format!(
                "{} at both ends is taken as two of its replicas; a pod can always reach itself.",
                pod.key
            ));
        }
        let mut side = Side::because(Reason::NotIsolated);
        let admin =
            admin_policy::explain::evaluate(&mut self.context, Tier::Admin, pod, flow, direction);
        if side.take_decision(admin) {
            return side;
        }
        if let Some(allowed) = multicast {
            return side.decided_by_multicast(allowed);
        }
        let from_own_node = matches!(peer.kind, FlowEndKind::HostInside(Some(node), EntryPoint::ManagementPort) if *node.name() == pod.node);
        if direction == Direction::Ingress && from_own_node {
            return Side {
                reason: Reason::OwnNode,
                ..side
            };
        }
        side.policies = (self.network_policies).evaluate(&mut self.context, pod, flow, direction);
        if side.policies.isolated_by.is_empty() {
            let context = &mut self.context;
            side.take_decision(admin_policy::explain::evaluate(
                context,
                Tier::Baseline,
                pod,
                flow,
                direction,
            ));
        } else {
            side.allowed = !side.policies.allowed_by.is_empty();
            side.reason = if side.allowed {
                Reason::Rule
            } else {
                Reason::NoRule
            };
        }
        side
    }
}

fn endpoint(end: &FlowEnd) -> ConnectionEnd {
    let (kind, name) = match end.kind {
        FlowEndKind::Pod(pod) => (EndpointKind::Pod, Some(pod.key.to_string())),
        FlowEndKind::Host(_) | FlowEndKind::HostInside(..) => {
            (EndpointKind::Node, end.node().map(str::to_owned))
        }
        FlowEndKind::Outside if end.address.is_some_and(|it| it.is_multicast()) => {
            (EndpointKind::MulticastGroup, None)
        }
        FlowEndKind::Outside => (EndpointKind::Outside, None),
        FlowEndKind::Name(name) => (EndpointKind::Outside, Some(name.to_owned())),
    };
    let text = match (&kind, end.address) {
        (EndpointKind::MulticastGroup, Some(group)) => format!("the multicast group {group}"),
        _ => end.to_string(),
    };
    ConnectionEnd {
        kind,
        name,
        address: end.address,
        text,
    }
}
