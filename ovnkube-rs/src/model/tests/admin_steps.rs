//! Changes to admin policies and firewalls, for the property test.

use proptest::prelude::*;
use serde_json::json;

use super::{Step, selectors};
use crate::fixtures::objects::{endpoint_slice, pod, with_spec};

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
    (object, selectors(), rule, 0..8).prop_map(|(object, subjects, rule, choice)| {
        let ((kind, name, priority, is_baseline), (action, namespaces, pods, nodes)) = (object, rule);
        let pods = json!([{"pods": {"namespaceSelector": namespaces, "podSelector": pods}}]);
        let named = json!([{"namedPort": "web"}]);
        let (direction, mut rule) = match choice {
            0 | 1 => return Step::Delete(kind, name.to_owned()),
            2 => ("ingress", json!({"from": pods, "ports": named})),
            3 => ("egress", json!({"to": pods, "ports": named})),
            4 => ("egress", json!({"to": [{"nodes": nodes}, {"networks": ["10.0.0.0/29"]}]})),
            5 => ("ingress", json!({"from": pods})),
            _ => ("egress", json!({"to": [{"domainNames": ["a.org", "*.a.org"]}]})),
        };
        rule["action"] = if choice == 7 { "Allow" } else { action }.into();
        let tier = if is_baseline { "Baseline" } else { "Admin" };
        let spec = json!({"tier": tier, "priority": priority, "subject": {"namespaces": subjects}, direction: [rule]});
        Step::Put(with_spec(kind, name, spec))
    })
}

/// Firewalls, and what gives their names and those of admin policies addresses.
pub fn firewalls() -> impl Strategy<Value = Step> {
    prop_oneof![firewall_objects(), dns_objects()]
}

fn dns_objects() -> impl Strategy<Value = Step> {
    let namespace = prop::sample::select(vec!["a", "b"]);
    let pattern = prop::sample::select(vec!["a.org", "*.a.org", "**.a.org"]);
    (namespace, 0..2u8, pattern, 1..3u8, 0..12).prop_map(|(namespace, index, pattern, host, choice)| {
        let (node, uid) = (format!("node{index}"), format!("uid{index}"));
        let [answers, announcement, resolver] = [
            format!("{namespace}/{uid}"),
            format!("ovn-kubernetes/{node}"),
            format!("ovn-kubernetes/r{index}"),
        ];
        let addresses = json!([{"ip": format!("192.0.2.{host}"), "ttl": 1}, {"ip": "2001:db8::1"}]);
        Step::Put(match choice {
            0 => return Step::Delete("DNSAnswers", answers),
            1 => return Step::Delete("DNSAnswers", announcement),
            2 => return Step::Delete("DNSNameResolver", resolver),
            3 => return Step::Delete("EndpointSlice", "kube-system/dns".to_owned()),
            4 => with_spec("DNSAnswers", &announcement, json!({"nodeName": node})),
            5 => {
                let endpoints = json!([{"addresses": [format!("10.0.0.{}", host + 2)]}]);
                endpoint_slice("kube-system/dns", "kube-dns", endpoints)
            }
            6 => {
                let mut object = with_spec("DNSNameResolver", &resolver, json!({"name": pattern}));
                object["status"] = json!({"resolvedNames": [{"resolvedAddresses": addresses}]});
                object
            }
            7 | 8 => {
                let mut pod = pod(&format!("{namespace}/{index}"), &node);
                pod["metadata"]["uid"] = uid.into();
                pod
            }
            _ => {
                let names = json!([{"pattern": pattern, "addresses": addresses}]);
                let spec = json!({"nodeName": node, "podName": index.to_string(), "serial": host, "names": names});
                with_spec("DNSAnswers", &answers, spec)
            }
        })
    })
}

fn firewall_objects() -> impl Strategy<Value = Step> {
    let key = prop::sample::select(vec!["a/default", "b/default", "b/other"]);
    (key, node_selectors(), 0..5).prop_map(|(key, nodes, choice)| {
        let to = match choice {
            0 => return Step::Delete("EgressFirewall", key.to_owned()),
            1 => json!({"nodeSelector": nodes}),
            2 => json!({"dnsName": "a.org"}),
            3 => json!({"dnsName": "*.a.org"}),
            _ => json!({"cidrSelector": "0.0.0.0/0"}),
        };
        Step::Put(with_spec(
            "EgressFirewall",
            key,
            json!({"egress": [{"type": "Deny", "to": to}]}),
        ))
    })
}
