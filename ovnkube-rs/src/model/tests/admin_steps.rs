//! Changes to admin policies and firewalls, for the property test.

use proptest::prelude::*;
use serde_json::json;

use super::{Step, selectors};
use crate::fixtures::objects::with_spec;

fn node_selectors() -> impl Strategy<Value = serde_json::Value> {
    let east = json!({"matchLabels": {"topology.kubernetes.io/zone": "east"}});
    prop::sample::select(vec![json!({}), east])
}

pub fn admin_policies() -> impl Strategy<Value = Step> {
    let kinds = vec![
        "AdminNetworkPolicy",
        "BaselineAdminNetworkPolicy",
        "ClusterNetworkPolicy",
    ];
    let object = (
        prop::sample::select(kinds),
        prop::sample::select(vec!["p", "q"]),
        0..2,
        any::<bool>(),
    );
    let action = prop::sample::select(vec!["Allow", "Deny", "Pass"]);
    let rule = (action, selectors(), selectors(), node_selectors());
    (object, selectors(), rule, 0..6).prop_map(|(object, subjects, rule, choice)| {
        let ((kind, name, priority, is_baseline), (action, namespaces, pods, nodes)) = (object, rule);
        let pods = json!([{"pods": {"namespaceSelector": namespaces, "podSelector": pods}}]);
        let named = json!([{"namedPort": "web"}]);
        let (direction, mut rule) = match choice {
            0 | 1 => return Step::Delete(kind, name.to_owned()),
            2 => ("ingress", json!({"from": pods, "ports": named})),
            3 => ("egress", json!({"to": pods, "ports": named})),
            4 => ("egress", json!({"to": [{"nodes": nodes}, {"networks": ["10.0.0.0/29"]}]})),
            _ => ("ingress", json!({"from": pods})),
        };
        rule["action"] = action.into();
        let tier = if is_baseline { "Baseline" } else { "Admin" };
        let spec = json!({"tier": tier, "priority": priority, "subject": {"namespaces": subjects}, direction: [rule]});
        Step::Put(with_spec(kind, name, spec))
    })
}

pub fn firewalls() -> impl Strategy<Value = Step> {
    let key = prop::sample::select(vec!["a/default", "b/default", "b/other"]);
    (key, node_selectors(), 0..3).prop_map(|(key, nodes, choice)| {
        let to = match choice {
            0 => return Step::Delete("EgressFirewall", key.to_owned()),
            1 => json!({"nodeSelector": nodes}),
            _ => json!({"cidrSelector": "0.0.0.0/0"}),
        };
        Step::Put(with_spec(
            "EgressFirewall",
            key,
            json!({"egress": [{"type": "Deny", "to": to}]}),
        ))
    })
}
