//! How a firewall's rules become ACLs. What those do to packets is tested against OVN.

use serde_json::{Value, json};

use super::*;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{labelled, node, object, pod, with_spec};
use crate::objects::egress_firewall::RULES;

fn firewall(rules: impl IntoIterator<Item = Value>) -> Value {
    with_spec(
        "EgressFirewall",
        "a/default",
        json!({"egress": Value::from_iter(rules)}),
    )
}

fn rule(r#type: &str, cidr: &str) -> Value {
    json!({"type": r#type, "to": {"cidrSelector": cidr}})
}

fn cluster_of(firewall: Value) -> Simulation {
    let objects = [
        node(0),
        object("Namespace", "a"),
        pod("a/p", "node0"),
        firewall,
    ];
    Simulation::new(
        "--enable-egress-firewall --cluster-subnets=10.0.0.0/16",
        objects,
    )
}

#[test]
fn a_shortened_list_leaves_no_rule_behind() {
    let rules = [rule("Allow", "192.0.2.1/32"), rule("Deny", "192.0.2.0/24")];
    let mut cluster = cluster_of(firewall(rules.clone()));
    assert_eq!(cluster.acls("EgressFirewall").len(), 2);
    cluster.put(firewall([rules[0].clone()])).settle();
    assert_eq!(
        cluster.acls("EgressFirewall"),
        ["2 20000 allow-related inport == @ && ip4.dst == {192.0.2.1/32}"]
    );
    let status = cluster.next_status::<EgressFirewall>("a/default");
    assert_eq!(
        status["messages"],
        json!(["global: EgressFirewall Rules applied"])
    );
}

#[test]
fn a_rule_that_allows_matches_nothing_that_could_reach_a_pod() {
    for cidr in [
        "10.0.3.0/24",
        "224.0.0.0/4",
        "255.255.255.255/32",
        "fe80::/64",
        "ff02::/16",
    ] {
        assert!(
            cluster_of(firewall([rule("Allow", cidr)]))
                .acls("EgressFirewall")
                .is_empty(),
            "{cidr}"
        );
    }
    let around = cluster_of(firewall([rule("Deny", "10.0.0.0/14")])).acls("EgressFirewall");
    assert_eq!(
        around,
        ["2 20000 drop inport == @ && ip4.dst == {10.1.0.0/16, 10.2.0.0/15}"]
    );
}

#[test]
fn a_bad_rule_fails_closed_by_itself_and_the_status_names_it() {
    let bad_port = |r#type| json!({"type": r#type, "to": {"cidrSelector": "192.0.2.0/24"}, "ports": [{"protocol": "TCPX", "port": 1}]});
    for (bad, closed) in [
        (rule("Allow", "192.0.2.0/33"), None),
        (bad_port("Allow"), None),
        (
            rule("Deny", "192.0.2.0/33"),
            Some("drop inport == @ && ((ip4 && ip4.dst == {0.0.0.0/5, "),
        ),
        (
            json!({"type": "Deny", "to": {}}),
            Some("drop inport == @ && ((ip4 && ip4.dst == {0.0.0.0/5, "),
        ),
        (
            bad_port("Deny"),
            Some("drop inport == @ && ip4.dst == {192.0.2.0/24}"),
        ),
        (
            rule("Allowed", "192.0.2.0/24"),
            Some("drop inport == @ && ip4.dst == {192.0.2.0/24}"),
        ),
    ] {
        let cluster = cluster_of(firewall([bad.clone(), rule("Deny", "198.51.100.0/24")]));
        let mut acls = cluster.acls("EgressFirewall");
        assert!(acls.pop().unwrap().contains("198.51.100.0/24"));
        assert_eq!(acls.len(), usize::from(closed.is_some()), "{bad}");
        assert!(
            acls.iter()
                .zip(closed)
                .all(|(acl, closed)| acl.contains(closed)),
            "{acls:?}"
        );
        assert_eq!(cluster.warnings(), ["a/default: InvalidEgressFirewall"]);
        let message = cluster.next_status::<EgressFirewall>("a/default")["messages"][0].take();
        let start = "global: EgressFirewall Rules not correctly applied: egress[0]: ";
        assert!(message.as_str().unwrap().starts_with(start), "{message}");
    }
}

#[test]
fn nodes_and_pods_change_only_members_of_sets() {
    let to_nodes = json!({"type": "Deny", "to": {"nodeSelector": {"matchLabels": {"role": "db"}}}});
    let mut cluster = cluster_of(firewall([to_nodes]));
    cluster.planned.clear();
    let mut selected = labelled(node(0), json!({"role": "db"}));
    selected["status"]["addresses"] = json!([{"type": "ExternalIP", "address": "203.0.113.1"}]);
    cluster.put(selected).put(pod("a/new", "node0")).settle();
    assert!(
        !cluster
            .planned
            .iter()
            .any(|it| FIREWALL.key_of(it).is_some())
    );
    let members = &cluster.plans[&Subject::Host("node0".into())].members;
    assert_eq!(
        Vec::from_iter(members.iter().map(|it| it.element.name())),
        ["172.18.0.10", "203.0.113.1"]
    );
    assert_eq!(
        cluster.plans[&Subject::Pod(ObjectKey::new("a", "new"))]
            .guards
            .len(),
        1
    );
}

#[test]
fn what_follows_the_limit_of_rules_is_denied() {
    let cluster = cluster_of(firewall(vec![rule("Allow", "10.0.0.0/24"); RULES.most + 1]));
    let acls = cluster.acls("EgressFirewall");
    assert!(
        matches!(&acls[..], [last] if last.starts_with("2 4000 drop")),
        "{acls:?}"
    );
    assert_eq!(cluster.warnings(), ["a/default: InvalidEgressFirewall"]);
}
