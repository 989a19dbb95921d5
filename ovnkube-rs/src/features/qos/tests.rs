//! How the rules become QoS rows. What those do to packets is tested in the lab.

use serde_json::{Value, json};

use super::*;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{node, object, pod, with_spec};
use crate::offline::plain_columns;
use crate::ovn::tables;

fn egress_qos(rules: Value) -> Value {
    with_spec("EgressQoS", "a/default", json!({"egress": rules}))
}

fn network_qos(key: &str, priority: i64, rules: Value) -> Value {
    with_spec(
        "NetworkQoS",
        key,
        json!({"priority": priority, "egress": rules}),
    )
}

fn cluster_of(qos: impl IntoIterator<Item = Value>) -> Simulation {
    let flags = "--enable-egress-qos --enable-network-qos --host-network-namespace=a \
                 --cluster-subnets=10.0.0.0/16/24,fd01::/48 --k8s-service-cidrs=172.30.0.0/16,fd02::/112";
    let objects = [node(0), object("Namespace", "a"), pod("a/p", "node0")];
    Simulation::new(flags, objects.into_iter().chain(qos))
}

/// `PRIORITY DSCP MATCH` with no names of groups, the winner first.
fn rows(cluster: &Simulation) -> Vec<String> {
    let rows = cluster.plans.values().flat_map(|plan| &plan.rows);
    let mut rows = Vec::from_iter(
        rows.filter(|it| it.key.table == tables::Qos::TABLE)
            .map(plain_columns),
    );
    rows.sort_by_key(|row| -row["priority"].as_i64().unwrap());
    let lines = rows.iter().map(|row| {
        let words = row["match"]
            .as_str()
            .unwrap()
            .split(' ')
            .map(|word| match word {
                _ if word.starts_with('@') => "@",
                _ if word.starts_with("{$") => "$",
                _ => word,
            });
        format!(
            "{} {} {}",
            row["priority"],
            row["action"]["dscp"],
            Vec::from_iter(words).join(" ")
        )
    });
    lines.collect()
}

fn message<K: QosKind>(cluster: &Simulation, key: &str) -> String {
    let status = cluster.next_status::<K>(key);
    status["conditions"][0]["message"]
        .as_str()
        .unwrap()
        .to_owned()
}

#[test]
fn the_twentieth_rule_is_below_the_next_priority_and_above_any_egress_qos() {
    let cluster = cluster_of([
        network_qos("a/low", 0, vec![json!({"dscp": 1}); 20].into()),
        network_qos("a/high", 1, json!([{"dscp": 2}])),
        egress_qos(json!([{"dscp": 3, "dstCIDR": "2001:db8::/32"}, {"dscp": 4}])),
    ]);
    let rows = rows(&cluster);
    assert_eq!(
        rows[..2],
        ["10020 2 inport == @ && ip", "10019 1 inport == @ && ip"]
    );
    assert_eq!(
        rows[21..],
        [
            "1000 3 inport == @ && ip6.dst == {2001:db8::/32}",
            "999 4 inport == @ && ip"
        ]
    );
}

#[test]
fn an_empty_selector_matches_pods_only_and_ports_need_no_destination() {
    let pods = " && ((ip4 && ip4.dst == $ || (ip6 && ip6.dst == $";
    for (classifier, wanted) in [
        (json!({"to": [{"podSelector": {}}]}), pods),
        (json!({"to": [{"namespaceSelector": {}}]}), pods),
        (
            json!({"ports": [{"protocol": "UDP", "port": 53}, {"protocol": "TCP"}]}),
            " && ip && ((tcp) || (udp && udp.dst==53))",
        ),
        (
            json!({"to": [{"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.0.2.0/25"]}}]}),
            " && ip4.dst == {192.0.2.128/25}",
        ),
    ] {
        let cluster = cluster_of([network_qos(
            "a/q",
            0,
            json!([{"dscp": 1, "classifier": classifier}]),
        )]);
        assert_eq!(rows(&cluster), [format!("10000 1 inport == @{wanted}")]);
        let host = cluster.plans.get(&Subject::Host("node0".into()));
        assert!(host.is_none_or(|it| it.members.is_empty()));
    }
    let nothing =
        json!({"to": [{"ipBlock": {"cidr": "192.0.2.0/24", "except": ["192.0.2.0/24"]}}]});
    let cluster = cluster_of([network_qos(
        "a/q",
        0,
        json!([{"dscp": 1, "classifier": nothing}]),
    )]);
    assert!(rows(&cluster).is_empty());
}

#[test]
fn a_bad_rule_is_left_out_by_itself_and_the_status_names_it() {
    let classified = |classifier| json!({"dscp": 1, "classifier": classifier});
    let block = json!({"ipBlock": {"cidr": "10.0.0.0/8"}});
    for bad in [
        json!({}),
        json!({"dscp": 64}),
        json!({"dscp": 1, "bandwidth": {"rate": 0}}),
        classified(json!({"to": [{}]})),
        classified(json!({"to": [{"ipBlock": {"cidr": "10.0.0.0/8 || ip"}}]})),
        classified(json!({"to": [{"ipBlock": {"cidr": "10.0.0.0/8"}, "podSelector": {}}]})),
        classified(json!({"to": vec![json!({"podSelector": {}}); 11]})),
        classified(json!({"to": vec![block; 101]})),
        classified(json!({"ports": [{"protocol": "TCPX"}]})),
        classified(json!({"ports": vec![json!({"protocol": "TCP"}); 101]})),
    ] {
        let cluster = cluster_of([network_qos("a/q", 0, json!([bad, {"dscp": 2}]))]);
        assert_eq!(rows(&cluster), ["10001 2 inport == @ && ip"], "{bad}");
        assert_eq!(cluster.warnings(), ["a/q: InvalidNetworkQoS"]);
        assert!(message::<NetworkQos>(&cluster, "a/q").starts_with("egress[0]: "));
    }
    let cluster = cluster_of([egress_qos(
        json!([{"dscp": 1}, {"dscp": 2, "dstCIDR": "10.0.0.0/33"}]),
    )]);
    assert_eq!(rows(&cluster), ["1000 1 inport == @ && ip"]);
    assert!(message::<EgressQos>(&cluster, "a/default").starts_with("egress[1]: "));
}

#[test]
fn an_object_for_another_network_or_of_another_name_is_only_reported() {
    let mut elsewhere = network_qos("a/q", 0, json!([{"dscp": 1}]));
    elsewhere["spec"]["networkSelectors"] =
        json!([{"networkSelectionType": "NetworkAttachmentDefinitions"}]);
    let misnamed = with_spec("EgressQoS", "a/other", json!({"egress": [{"dscp": 1}]}));
    let cluster = cluster_of([elsewhere, misnamed]);
    assert!(rows(&cluster).is_empty());
    assert!(message::<NetworkQos>(&cluster, "a/q").starts_with("networkSelectors "));
    assert!(message::<EgressQos>(&cluster, "a/other").starts_with("its name is not default"));
}

#[test]
fn rules_past_a_limit_are_left_out() {
    let cluster = cluster_of([egress_qos(vec![json!({"dscp": 1}); 1001].into())]);
    assert_eq!(rows(&cluster).pop().unwrap(), "1 1 inport == @ && ip");
    assert!(message::<EgressQos>(&cluster, "a/default").contains("more than 1000 rules"));
    let selecting = (0..101)
        .map(|app| json!({"dscp": 1, "podSelector": {"matchLabels": {"app": app.to_string()}}}));
    let cluster = cluster_of([egress_qos(selecting.collect())]);
    assert_eq!(rows(&cluster).len(), 100);
    assert!(message::<EgressQos>(&cluster, "a/default").starts_with("egress[100]: "));
}

#[test]
fn a_pod_joins_and_leaves_the_sets_of_both_families_and_changes_no_rule() {
    let rule = json!([{"dscp": 1, "classifier": {"to": [{"podSelector": {}}]}}]);
    let mut cluster = cluster_of([network_qos("a/q", 0, rule)]);
    let addresses = |cluster: &Simulation| {
        let members = cluster.plans.values().flat_map(|plan| &plan.members);
        members
            .filter(|it| it.set.row.table == tables::AddressSet::TABLE)
            .count()
    };
    let new = Subject::Pod(ObjectKey::new("a", "new"));
    cluster.planned.clear();
    cluster.put(pod("a/new", "node0")).settle();
    assert_eq!(addresses(&cluster), 4);
    let rules = &cluster.plans[&NetworkQos::SUBJECT.subject(ObjectKey::new("a", "q"))];
    assert_eq!(cluster.plans[&new].guards, [rules.rows[1].key.clone()]);
    cluster.delete("Pod", "a/new").settle();
    assert_eq!(addresses(&cluster), 2);
    assert_eq!(cluster.planned, [new].into());
}
