//! Which rule of a tier decides one direction of a flow.

use crate::model::explain::{Decision, Explanation, Flow, FlowEnd};
use crate::objects::Pod;
use crate::objects::admin_policy::{Peer, PodSelector, RankedRule, Tier};
use crate::objects::network_policy::{Direction, IpBlock};

/// `pod` is the end of `flow` whose policies apply in `direction`.
pub(crate) fn evaluate(
    context: &mut Explanation,
    tier: Tier,
    pod: &Pod,
    flow: Flow,
    direction: Direction,
) -> Option<Decision> {
    let (_, peer) = flow.subject_and_peer(direction);
    for RankedRule {
        policy,
        index,
        rule,
        ..
    } in context.cluster.rules_of_tier(tier, direction)
    {
        if !selects(context, &policy.spec.subject, pod) {
            continue;
        }
        if index == 0 {
            let failures = policy
                .status
                .conditions
                .iter()
                .filter(|it| it.status != "True");
            let failures =
                failures.map(|it| format!("The status of {policy} says: {}.", it.message));
            let problems = policy
                .spec
                .problems
                .iter()
                .map(|it| format!("In {policy}, {it}."));
            match policy.spec.problems.is_empty() {
                true => context.notes.extend(failures),
                false => context.notes.extend(problems),
            }
        }
        if flow.is_to_one_of(rule.ports.as_deref())
            && (rule.peers.as_ref())
                .is_none_or(|peers| peers.iter().any(|it| is_peer(context, it, peer)))
        {
            return Some(Decision {
                tier: Some(tier),
                kind: policy.kind.as_str(),
                policy: policy.key.to_string(),
                rule: index,
                rule_name: rule.name.clone(),
                action: rule.action,
            });
        }
    }
    None
}

fn selects(context: &Explanation, selector: &PodSelector, pod: &Pod) -> bool {
    context.selects_namespace(&selector.namespaces, &pod.key.namespace)
        && selector.pods.matches(&pod.labels)
}

fn is_peer(context: &mut Explanation, peer: &Peer, end: &FlowEnd) -> bool {
    match peer {
        Peer::Pods(selector) => end.pod().is_some_and(|pod| selects(context, selector, pod)),
        Peer::Nodes(selector) => context.selects_node(selector, end),
        Peer::Network(cidr) => context.is_within(
            &IpBlock {
                cidr: *cidr,
                except: Vec::new(),
            },
            end,
        ),
        Peer::DomainName(pattern) => context.has_name(pattern, end),
    }
}
