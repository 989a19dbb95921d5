//! Asks each policy feature about one connection, in the order in which OVN applies them.

use super::Path;
use super::answer::{Connection, ConnectionEnd, EndpointKind, Reason, Side};
use super::view::ClusterView;
use crate::features::network_policy::explain::NetworkPolicyEvaluator;
use crate::model::explain::{EntryPoint, Explanation, Flow, FlowEnd, FlowEndKind};
use crate::objects::network_policy::Direction;

pub(super) struct PolicyEvaluator<'a> {
    pub view: &'a ClusterView,
    pub context: Explanation<'a>,
    pub network_policies: NetworkPolicyEvaluator,
}

fn flow<'a>(path: &'a Path) -> Flow<'a> {
    Flow {
        source: &path.source,
        destination: &path.destination,
        protocol: path.port.protocol,
        port: path.port.number,
    }
}

impl PolicyEvaluator<'_> {
    pub fn connection(&mut self, path: &Path) -> Connection {
        let ingress = self.side(flow(path), Direction::Ingress);
        let first_hop = flow(path.first_hop.as_deref().unwrap_or(path));
        let egress = self.side(first_hop, Direction::Egress);
        Connection {
            allowed: egress.allowed && ingress.allowed,
            source: endpoint(&path.source),
            destination: endpoint(&path.destination),
            port: path.port.number,
            egress,
            ingress,
        }
    }

    fn side(&mut self, flow: Flow, direction: Direction) -> Side {
        let (subject, peer) = flow.subject_and_peer(direction);
        let Some(pod) = subject.pod() else {
            return Side::because(Reason::NotAPod);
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
        let from_own_node = matches!(peer.kind, FlowEndKind::HostInside(Some(node), EntryPoint::ManagementPort) if *node.name() == pod.node);
        if direction == Direction::Ingress && from_own_node {
            return Side::because(Reason::OwnNode);
        }
        let mut side = Side::because(Reason::NotIsolated);
        side.policies = (self.network_policies).evaluate(&mut self.context, pod, flow, direction);
        if !side.policies.isolated_by.is_empty() {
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
        FlowEndKind::Outside => (EndpointKind::Outside, None),
    };
    ConnectionEnd {
        kind,
        name,
        address: end.address,
        text: end.to_string(),
    }
}
