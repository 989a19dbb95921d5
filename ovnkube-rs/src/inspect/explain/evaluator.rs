//! Evaluates the NetworkPolicies for one connection.

use std::collections::{BTreeMap, BTreeSet};

use ipnetwork::IpNetwork;

use super::Path;
use super::answer::{Connection, ConnectionEnd, EndpointKind, Miss, Reason, RuleName, Side};
use super::ends::{EntryPoint, Party, PartyKind};
use super::world::ClusterView;
use crate::net::Subnet;
use crate::net::selector::Selector;
use crate::objects::network_policy::{Direction, IpBlock, Peer, Port, PortName};
use crate::objects::{NetworkPolicy, ObjectKey};

pub(super) struct PolicyEvaluator<'a> {
    pub world: &'a ClusterView,
    pub notes: &'a mut BTreeSet<String>,
    /// Caches, for each policy seen so far, whether it is refused as too large.
    pub refusals: BTreeMap<ObjectKey, bool>,
}

impl PolicyEvaluator<'_> {
    pub fn connection(&mut self, path: &Path) -> Connection {
        let ingress = self.side(path, Direction::Ingress);
        let egress = self.side(path.first_hop.as_deref().unwrap_or(path), Direction::Egress);
        Connection {
            allowed: egress.allowed && ingress.allowed,
            source: endpoint(&path.source),
            destination: endpoint(&path.destination),
            port: path.port.number,
            egress,
            ingress,
        }
    }

    fn side(&mut self, path: &Path, direction: Direction) -> Side {
        let ends = (&path.destination, &path.source);
        let (subject, peer) = direction.pick(ends, (ends.1, ends.0));
        let Some(pod) = subject.pod() else {
            return Side::because(Reason::NotAPod);
        };
        if peer.pod().is_some_and(|other| other.key == pod.key) {
            if !self.world.workloads.contains(&pod.key) {
                return Side::because(Reason::Itself);
            }
            self.notes.insert(format!(
                "{} at both ends is taken as two of its replicas; a pod can always reach itself.",
                pod.key
            ));
        }
        let from_own_node = matches!(peer.what, PartyKind::HostInside(Some(node), EntryPoint::ManagementPort) if *node.name() == pod.node);
        if direction == Direction::Ingress && from_own_node {
            return Side::because(Reason::OwnNode);
        }
        let mut side = Side::because(Reason::NotIsolated);
        let policies = self
            .world
            .cluster
            .network_policies
            .in_namespace(&pod.key.namespace);
        for policy in policies.filter(|policy| policy.subjects.matches(&pod.labels)) {
            let Some(rules) = policy.rules(direction) else {
                continue;
            };
            side.isolated_by.push(policy.key.to_string());
            let unreadable = policy.unreadable.iter();
            self.notes.extend(
                unreadable.map(|problem| {
                    format!("In {}, {problem}; that part allows nothing.", policy.key)
                }),
            );
            if self.is_refused(policy) {
                continue;
            }
            for (index, rule) in rules.iter().enumerate() {
                let name = RuleName {
                    policy: policy.key.to_string(),
                    rule: index,
                };
                let peer_matches = (rule.peers.as_ref()).is_none_or(|peers| {
                    peers
                        .iter()
                        .any(|wanted| self.is_peer(wanted, peer, policy))
                });
                let port_matches = (rule.ports.as_ref())
                    .is_none_or(|ports| ports.iter().any(|wanted| is_port(wanted, path)));
                if peer_matches && port_matches {
                    side.allowed_by.push(name);
                } else {
                    side.missed.push(Miss {
                        name,
                        peer_matches,
                        port_matches,
                    });
                }
            }
        }
        if !side.isolated_by.is_empty() {
            side.allowed = !side.allowed_by.is_empty();
            side.reason = if side.allowed {
                Reason::Rule
            } else {
                Reason::NoRule
            };
        }
        side
    }

    fn is_refused(&mut self, policy: &NetworkPolicy) -> bool {
        if let Some(&known) = self.refusals.get(&policy.key) {
            return known;
        }
        let refusal = policy.refusal(|_, selector: Option<&Selector>, port: &PortName| {
            let pods = self.world.cluster.pods.in_namespace(&policy.key.namespace);
            let pods = pods.filter(|pod| {
                pod.is_on_pod_network() && selector.is_none_or(|it| it.matches(&pod.labels))
            });
            BTreeSet::from_iter(pods.filter_map(|pod| pod.port_number(port))).len()
        });
        let is_refused = refusal.is_some();
        self.refusals.insert(policy.key.clone(), is_refused);
        let note = |refusal| format!("The policy {} is too large: {refusal}.", policy.key);
        self.notes.extend(refusal.map(note));
        is_refused
    }

    fn is_peer(&mut self, wanted: &Peer, party: &Party, policy: &NetworkPolicy) -> bool {
        let (namespaces, pods) = match wanted {
            Peer::Block(block) => return self.is_within(block, party),
            Peer::Pods { namespaces, pods } => (namespaces, pods),
        };
        let is_selected = |selector: &Selector, name: &str| {
            let namespace = self.world.cluster.namespace(name);
            namespace.is_some_and(|namespace| selector.matches(&namespace.labels))
        };
        match (party.what, namespaces, pods) {
            (PartyKind::Pod(pod), ..) => {
                let namespace = &pod.key.namespace;
                let in_scope = namespaces
                    .as_ref()
                    .map_or(*namespace == policy.key.namespace, |selector| {
                        is_selected(selector, namespace)
                    });
                in_scope && pods.as_ref().is_none_or(|pods| pods.matches(&pod.labels))
            }
            (PartyKind::HostInside(..), Some(selector), None) => {
                let hosts = self.world.config.policy.host_network_namespace.as_ref();
                if hosts.is_none() {
                    self.notes.insert(
                        "If the controller has --host-network-namespace, give that flag here too."
                            .to_owned(),
                    );
                }
                hosts.is_some_and(|name| is_selected(selector, name))
            }
            _ => false,
        }
    }

    fn is_within(&mut self, block: &IpBlock, party: &Party) -> bool {
        if let Some(address) = party.address {
            return block.contains(address);
        }
        let network = &self.world.config.network;
        let family = block.cidr.family();
        let (ranges, setting) = match party.what {
            PartyKind::HostInside(_, EntryPoint::GatewayRouter) => {
                (vec![network.join[family]], "the join subnet")
            }
            PartyKind::Host(_) => (
                Vec::from_iter(IpNetwork::new(family.address(0), 0)),
                "its address family",
            ),
            _ => (network.pod_ranges(family).collect(), "--cluster-subnets"),
        };
        self.notes.insert(format!(
            "The address of {} is not known, so an ipBlock counts only if it holds all of {setting}.",
            endpoint(party)
        ));
        !ranges.is_empty()
            && ranges.into_iter().all(|range| {
                block.cidr.prefix() <= range.prefix()
                    && block.cidr.overlaps(range)
                    && !block.except.iter().any(|hole| hole.overlaps(range))
            })
    }
}

fn is_port(wanted: &Port, path: &Path) -> bool {
    let super::DestinationPort { number, protocol } = path.port;
    match wanted {
        Port::Numbered(wanted, numbers) => *wanted == protocol && numbers.contains(&number),
        Port::Named(name) => {
            name.protocol == protocol
                && path.destination.pod().and_then(|pod| pod.port_number(name)) == Some(number)
        }
    }
}

fn endpoint(party: &Party) -> ConnectionEnd {
    let (kind, name) = match party.what {
        PartyKind::Pod(pod) => (EndpointKind::Pod, Some(pod.key.to_string())),
        PartyKind::Host(_) | PartyKind::HostInside(..) => {
            (EndpointKind::Node, party.node().map(str::to_owned))
        }
        PartyKind::Outside => (EndpointKind::Outside, None),
    };
    ConnectionEnd {
        kind,
        name,
        address: party.address,
    }
}
