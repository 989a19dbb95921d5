//! How answers become rows. What those do to packets is tested in the lab.

use serde_json::{Value, json};

use super::*;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{endpoint_slice, node, object, pod, with_spec};
use crate::ovn::tables::RouterPolicy;

const FLAGS: &str = "--enable-egress-firewall --cluster-subnets=10.0.0.0/16";

fn firewall() -> Value {
    let rule = json!({"type": "Allow", "to": {"dnsName": "*.a.org"}});
    with_spec("EgressFirewall", "a/default", json!({"egress": [rule]}))
}

fn pod_with_uid(uid: &str) -> Value {
    let mut pod = pod("a/p", "node0");
    pod["metadata"]["uid"] = uid.into();
    pod
}

fn answers(node: &str, ips: &[&str]) -> Value {
    let addresses = Value::from_iter(ips.iter().map(|ip| json!({"ip": ip, "ttl": 5})));
    let names = json!([{"pattern": "*.a.org", "addresses": addresses}]);
    let spec = json!({"nodeName": node, "podName": "p", "serial": 1, "names": names});
    with_spec("DNSAnswers", "a/uid", spec)
}

fn cluster_with(more: impl IntoIterator<Item = Value>) -> Simulation {
    let objects = [node(0), object("Namespace", "a"), pod_with_uid("uid")];
    Simulation::new(FLAGS, objects.into_iter().chain(more))
}

fn members(cluster: &Simulation, kind: &SubjectKind) -> Vec<String> {
    let plans = (cluster.plans.iter()).filter(|(subject, _)| kind.key_of(subject).is_some());
    let members = plans.flat_map(|(_, plan)| &plan.members);
    members.map(|it| it.element.name().to_string()).collect()
}

#[test]
fn a_later_answer_changes_only_members_and_none_can_name_a_pod() {
    let mut cluster = cluster_with([firewall(), answers("node0", &["192.0.2.1"])]);
    assert_eq!(
        cluster.acls("EgressFirewall"),
        ["2 20000 allow-related inport == @ && inport == \"a_p\" \
             && (ip4.dst == {$} || (ct.est && ip4.dst == {$}))"]
    );
    cluster.planned.clear();
    let ips = ["192.0.2.2", "10.0.0.9", "224.0.0.1", "255.255.255.255"];
    cluster.put(answers("node0", &ips)).settle();
    let key = ObjectKey::new("a", "uid");
    let own = [&ANSWERS, &SERIAL].map(|kind| kind.subject(key.clone()));
    assert_eq!(cluster.planned, own.into());
    assert_eq!(members(&cluster, &ANSWERS), ["192.0.2.2"]);
    assert_eq!(members(&cluster, &SERIAL), ["03:00:00:00:00:01"]);
}

#[test]
fn answers_count_only_for_their_own_pod_and_from_its_own_node() {
    let mut cluster = cluster_with([firewall(), answers("node1", &["192.0.2.1"])]);
    assert!(members(&cluster, &ANSWERS).is_empty());
    cluster.put(answers("node0", &["192.0.2.1"])).settle();
    assert_eq!(members(&cluster, &ANSWERS), ["192.0.2.1"]);
    cluster.put(pod_with_uid("namesake")).settle();
    assert!(members(&cluster, &ANSWERS).is_empty());
}

#[test]
fn a_pod_name_never_becomes_syntax() {
    let mut forged = answers("node0", &["192.0.2.1"]);
    forged["spec"]["podName"] = "p\" || 1 || inport == \"".into();
    let cluster = cluster_with([firewall(), forged]);
    assert!(cluster.acls("EgressFirewall").is_empty());
}

#[test]
fn queries_are_diverted_only_under_a_name_rule_and_to_an_announced_proxy() {
    let policies = |cluster: &Simulation| {
        let rows = cluster.plans.values().flat_map(|plan| &plan.rows);
        rows.filter(|it| it.key.table == RouterPolicy::TABLE && it.key.id.contains("DNSReroute"))
            .count()
    };
    let endpoints = json!([{"addresses": ["10.0.0.9"]}]);
    let servers = endpoint_slice("kube-system/dns", "kube-dns", endpoints);
    let mut cluster = cluster_with([firewall(), servers]);
    assert_eq!(policies(&cluster), 0);
    assert_eq!(cluster.warnings(), ["node0: DnsAnswersNotSeen"]);
    let spec = json!({"nodeName": "node0"});
    (cluster.put(with_spec("DNSAnswers", "ovn-kubernetes/node0", spec))).settle();
    assert_eq!((policies(&cluster), cluster.warnings()), (1, Vec::new()));
    cluster.delete("EgressFirewall", "a/default").settle();
    assert_eq!(policies(&cluster), 0);
    assert!(members(&cluster, &DIVERSION).is_empty());
}

#[test]
fn only_a_resolver_in_the_config_namespace_gives_addresses() {
    let resolver = |key, ip| {
        let mut object = with_spec("DNSNameResolver", key, json!({"name": "*.a.org."}));
        let resolved = json!([{"ip": ip, "ttlSeconds": 5}, {"ip": "10.0.0.9"}, {"ip": "?"}]);
        object["status"] = json!({"resolvedNames": [{"resolvedAddresses": resolved}]});
        object
    };
    let mut cluster = cluster_with([firewall(), resolver("a/own", "192.0.2.1")]);
    assert!(cluster.acls("EgressFirewall").is_empty());
    (cluster.put(resolver("ovn-kubernetes/r", "192.0.2.2"))).settle();
    assert_eq!(
        cluster.acls("EgressFirewall"),
        ["2 20000 allow-related inport == @ && ip4.dst == {$}"]
    );
    assert_eq!(members(&cluster, &RESOLVER), ["192.0.2.2"]);
}
