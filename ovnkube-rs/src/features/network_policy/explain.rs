//! What the NetworkPolicies say of one direction of a flow. Scripts depend on the JSON's names.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::model::explain::{EntryPoint, Explanation, Flow, FlowEnd, FlowEndKind};
use crate::net::selector::Selector;
use crate::objects::network_policy::{Direction, Peer, PortName};
use crate::objects::{NetworkPolicy, ObjectKey, Pod};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PolicyMatches {
    pub isolated_by: Vec<String>,
    pub allowed_by: Vec<RuleName>,
    pub missed: Vec<Miss>,
}

#[derive(Serialize)]
pub(crate) struct RuleName {
    pub policy: String,
    /// From 0, as in the names of ACLs.
    pub rule: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Miss {
    #[serde(flatten)]
    pub name: RuleName,
    pub peer_matches: bool,
    pub port_matches: bool,
}

#[derive(Default)]
pub(crate) struct NetworkPolicyEvaluator {
    /// Caches, for each policy seen so far, whether it is refused as too large.
    refusals: BTreeMap<ObjectKey, bool>,
}

impl NetworkPolicyEvaluator {
    /// `pod` is the end of `flow` whose policies apply in `direction`.
    pub fn evaluate(
        &mut self,
        context: &mut Explanation,
        pod: &Pod,
        flow: Flow,
        direction: Direction,
    ) -> PolicyMatches {
        let (_, peer) = flow.subject_and_peer(direction);
        let mut matches = PolicyMatches::default();
        let policies = (context.cluster.network_policies).in_namespace(&pod.key.namespace);
        for policy in policies.filter(|policy| policy.subjects.matches(&pod.labels)) {
            let Some(rules) = policy.rules(direction) else {
                continue;
            };
            matches.isolated_by.push(policy.key.to_string());
            let note = |problem| format!("In {}, {problem}; that part allows nothing.", policy.key);
            context.notes.extend(policy.unreadable.iter().map(note));
            if self.is_refused(context, policy) {
                continue;
            }
            for (index, rule) in rules.iter().enumerate() {
                let name = RuleName {
                    policy: policy.key.to_string(),
                    rule: index,
                };
                let peer_matches = (rule.peers.as_ref())
                    .is_none_or(|peers| peers.iter().any(|it| is_peer(context, it, peer, policy)));
                let port_matches = flow.is_to_one_of(rule.ports.as_deref());
                if peer_matches && port_matches {
                    matches.allowed_by.push(name);
                } else {
                    matches.missed.push(Miss {
                        name,
                        peer_matches,
                        port_matches,
                    });
                }
            }
        }
        matches
    }

    fn is_refused(&mut self, context: &mut Explanation, policy: &NetworkPolicy) -> bool {
        if let Some(&known) = self.refusals.get(&policy.key) {
            return known;
        }
        let refusal = policy.refusal(|_, selector: Option<&Selector>, port: &PortName| {
            let pods = context.cluster.pods.in_namespace(&policy.key.namespace);
            let pods = pods.filter(|pod| {
                pod.is_on_pod_network() && selector.is_none_or(|it| it.matches(&pod.labels))
            });
            BTreeSet::from_iter(pods.filter_map(|pod| pod.port_number(port))).len()
        });
        let is_refused = refusal.is_some();
        self.refusals.insert(policy.key.clone(), is_refused);
        let note = |refusal| format!("The policy {} is too large: {refusal}.", policy.key);
        context.notes.extend(refusal.map(note));
        is_refused
    }
}

fn is_peer(
    context: &mut Explanation,
    wanted: &Peer,
    end: &FlowEnd,
    policy: &NetworkPolicy,
) -> bool {
    let (namespaces, pods) = match wanted {
        Peer::Block(block) => return context.is_within(block, end),
        Peer::Pods { namespaces, pods } => (namespaces, pods),
    };
    match (end.kind, namespaces, pods) {
        (FlowEndKind::Pod(pod), ..) => {
            let namespace = &pod.key.namespace;
            let in_scope = match namespaces {
                Some(selector) => context.selects_namespace(selector, namespace),
                None => *namespace == policy.key.namespace,
            };
            in_scope && pods.as_ref().is_none_or(|pods| pods.matches(&pod.labels))
        }
        (FlowEndKind::HostInside(_, entry_point), Some(selector), None) => {
            let hosts = context.config.policy.host_network_namespace.as_ref();
            if hosts.is_none() {
                let advice =
                    "If the controller has --host-network-namespace, give that flag here too.";
                context.notes.insert(advice.to_owned());
            }
            entry_point != EntryPoint::GatewayRouter
                && hosts.is_some_and(|name| context.selects_namespace(selector, name))
        }
        _ => false,
    }
}
