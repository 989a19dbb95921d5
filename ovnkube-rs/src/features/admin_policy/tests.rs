//! The order of the rules, how bad ones fail closed, and what an event costs. What the rows do to
//! packets is tested against OVN.

use serde_json::{Value, json};

use super::*;
use crate::config::Config;
use crate::features::Model;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, labelled, node, object, pod, with_spec};
use crate::ipam::NoPorts;
use crate::model::CommitState;
use crate::objects::AdminNetworkPolicy;
use crate::objects::cluster::ClusterChange;
use crate::ovn::release::OvnRelease;

const FLAG: &str = "--enable-admin-network-policy";

fn policy(name: &str, priority: u16, egress: Value) -> Value {
    let spec = json!({"priority": priority, "subject": {"namespaces": {}}, "egress": egress});
    with_spec("AdminNetworkPolicy", name, spec)
}

fn to_network(action: &str, last_byte: u8) -> Value {
    json!({"action": action, "to": [{"networks": [format!("192.0.2.{last_byte}/32")]}]})
}

fn cluster_of(objects: impl IntoIterator<Item = Value>) -> Simulation {
    let base = [node(0), object("Namespace", "a"), pod("a/p", "node0")];
    Simulation::new(FLAG, base.into_iter().chain(objects))
}

#[test]
fn rules_are_ordered_by_tier_priority_kind_name_and_position() {
    let cluster_policy = |name, tier, priority, rule| {
        let mut policy = policy(name, priority, json!([rule]));
        policy["kind"] = "ClusterNetworkPolicy".into();
        policy["spec"]["tier"] = json!(tier);
        policy
    };
    let mut baseline = policy("default", 0, json!([to_network("Deny", 7)]));
    baseline["kind"] = "BaselineAdminNetworkPolicy".into();
    let cluster = cluster_of([
        baseline,
        cluster_policy("low", "Baseline", 1000, to_network("Pass", 6)),
        policy("last", 1000, json!([to_network("Allow", 5)])),
        cluster_policy("a", "Admin", 100, to_network("Accept", 4)),
        policy("c", 100, json!([to_network("Deny", 3)])),
        policy(
            "b",
            100,
            json!([to_network("Pass", 1), to_network("Deny", 2)]),
        ),
    ]);
    let line = |start, byte| format!("{start} inport == @ && ip4.dst == {{192.0.2.{byte}/32}}");
    let expected = [
        line("1 32767 pass", 1),
        line("1 32766 drop", 2),
        line("1 32765 drop", 3),
        line("1 32764 allow-related", 4),
        line("1 32763 allow-related", 5),
        line("3 32767 pass", 6),
        line("3 32766 drop", 7),
    ];
    assert_eq!(cluster.acls("NetworkPolicy:"), expected);
    assert_eq!(
        cluster.warnings(),
        ["c: ANPWithDuplicatePriority", "a: ANPWithDuplicatePriority"]
    );
}

#[test]
fn a_bad_rule_fails_closed_by_itself_and_the_status_names_it() {
    let deny_all = ["1 32767 drop inport == @ && ip"];
    for (action, closed) in [
        ("Allow", &[][..]),
        ("Deny", &deny_all),
        ("Pass", &deny_all),
        ("Log", &deny_all),
    ] {
        for rule in [
            json!({"to": [{}, {"namespaces": {}}]}),
            json!({"to": [{"serviceAccounts": {}}]}),
            json!({"to": [{"networks": ["010.0.0.0/8"]}]}),
            json!({"to": [{"namespaces": {"matchExpressions": [{"key": "a", "operator": "Is"}]}}]}),
            json!({"to": [{"namespaces": {"app": "x"}}]}),
            json!({"to": [{"domainNames": ["a b.org"]}]}),
            json!({"to": [{"nodes": {}}], "ports": [{"namedPort": "web"}]}),
            json!({"to": [{"nodes": {}}], "ports": [{"portRange": {"start": 9, "end": 1}}]}),
            json!({"to": [{"nodes": {}}], "ports": [{"portNumber": {"protocol": "tcp) ||", "port": 1}}]}),
            json!({"to": []}),
        ] {
            let mut rule = rule;
            rule["action"] = action.into();
            let cluster = cluster_of([policy("p", 1, json!([rule, to_network("Deny", 1)]))]);
            let mut acls = cluster.acls("AdminNetworkPolicy:");
            assert!(acls.pop().unwrap().contains("192.0.2.1"));
            assert_eq!(acls, closed, "{rule}");
            assert_eq!(cluster.warnings(), ["p: InvalidAdminPolicy"]);
            let condition = &cluster.next_status::<AdminNetworkPolicy>("p")["conditions"][0];
            assert_eq!(condition["reason"], "SetupFailed");
            assert!(
                condition["message"]
                    .as_str()
                    .unwrap()
                    .starts_with("egress[0]: ")
            );
        }
    }
}

#[test]
fn a_bad_subject_allows_nothing_and_lets_no_pod_escape() {
    let rules = json!([to_network("Allow", 1), to_network("Pass", 2)]);
    let mut policy = policy("p", 1, rules);
    policy["spec"]["subject"] =
        json!({"namespaces": {"matchExpressions": [{"key": "a", "operator": "Is"}]}});
    let cluster = cluster_of([policy]);
    assert_eq!(
        cluster.acls("AdminNetworkPolicy:"),
        ["1 32766 drop inport == @ && ip4.dst == {192.0.2.2/32}"]
    );
    let members = &cluster.plans[&Subject::Pod(ObjectKey::new("a", "p"))].members;
    assert!(
        members
            .iter()
            .any(|it| it.set.row.table == PortGroup::TABLE)
    );
}

#[test]
fn a_bad_logging_annotation_is_reported_and_the_policy_is_enforced() {
    let policy = policy("p", 1, json!([to_network("Deny", 1)]));
    let cluster = cluster_of([annotated(policy, "k8s.ovn.org/acl-logging", "{")]);
    assert_eq!(cluster.acls("AdminNetworkPolicy:").len(), 1);
    assert_eq!(cluster.warnings(), ["p: MalformedAnnotation"]);
    let condition = &cluster.next_status::<AdminNetworkPolicy>("p")["conditions"][0];
    assert_eq!(
        [&condition["type"], &condition["status"]],
        ["Ready-In-Zone-global", "True"]
    );
}

#[test]
fn without_acl_tiers_nothing_is_planned_and_the_status_says_so() {
    let mut cluster = cluster_of([policy("p", 1, json!([to_network("Allow", 1)]))]);
    assert!(cluster.on_ovn(OvnRelease::V23_03).acls("Admin").is_empty());
    assert_eq!(cluster.warnings(), ["p: AdminPolicyNotEnforced"]);
    assert_eq!(
        cluster.next_status::<AdminNetworkPolicy>("p")["conditions"][0]["message"],
        NO_TIERS
    );
    assert_eq!(cluster.on_ovn(OvnRelease::V25_03).acls("Admin").len(), 1);
}

#[test]
fn a_pods_event_and_a_status_write_plan_no_acl_again() {
    let with_port = |key| {
        let mut pod = pod(key, "node0");
        let ports = json!([{"name": "web", "containerPort": 80}]);
        pod["spec"]["initContainers"] = json!([{"restartPolicy": "Always", "ports": ports}]);
        pod
    };
    let rule =
        json!({"action": "Deny", "to": [{"namespaces": {}}], "ports": [{"namedPort": "web"}]});
    let mut policy = policy("p", 1, json!([rule]));
    let mut cluster = cluster_of([policy.clone(), with_port("a/first")]);
    let acl = "1 32767 drop inport == @ && ip4.dst == {$} && tcp && tcp.dst==80";
    assert_eq!(cluster.acls("AdminNetworkPolicy:"), [acl]);
    cluster.planned.clear();
    policy["status"] = cluster.next_status::<AdminNetworkPolicy>("p");
    cluster.put(policy).put(with_port("a/second")).settle();
    assert_eq!(
        cluster.planned,
        [Subject::Pod(ObjectKey::new("a", "second"))].into()
    );
    assert_eq!(cluster.next_status::<AdminNetworkPolicy>("p"), Value::Null);
}

#[test]
fn a_new_pod_gets_no_port_until_its_namespace_is_known() {
    let mut cluster = cluster_of([
        policy("p", 1, json!([to_network("Deny", 1)])),
        pod("b/p", "node0"),
    ]);
    let subject = Subject::Pod(ObjectKey::new("b", "p"));
    assert!(cluster.addresses("b/p").is_empty() && !cluster.plans.contains_key(&subject));
    cluster.put(object("Namespace", "b")).settle();
    assert_eq!(cluster.plans[&subject].guards.len(), 2);
}

#[test]
fn the_sets_of_an_edited_rule_keep_their_members_until_the_new_rule_is_committed() {
    let deny = |key: &str| {
        let peer = json!({"pods": {"podSelector": {"matchLabels": {key: "x"}}}});
        policy("p", 1, json!([{"action": "Deny", "to": [peer]}]))
    };
    let both = labelled(pod("a/both", "node0"), json!({"old": "x", "new": "x"}));
    let objects = cluster_of([deny("old"), both]);
    let mut model = Model::new(
        Config::for_test(FLAG).into(),
        objects.inputs().cluster.clone(),
    );
    model.plan_stale(&NoPorts);
    let sets = |model: &mut Model| {
        model.allocate_and_take_stale(&NoPorts);
        let pod = Subject::Pod(ObjectKey::new("a", "both"));
        model.plan(&model.network().owner(pod)).members.len()
    };
    let before = sets(&mut model);
    model.apply(ClusterChange::applied(&deny("new")).unwrap().unwrap());
    assert_eq!(sets(&mut model), before + 1);
    let tier = model.network().owner(subject(Tier::Admin));
    model.set_commit_state(&tier, CommitState::Pending);
    assert_eq!(sets(&mut model), before + 1);
    model.set_commit_state(&tier, CommitState::Committed);
    assert_eq!(sets(&mut model), before);
}

#[test]
fn rules_past_the_limit_of_a_tier_fail_closed() {
    let full = Value::from(vec![
        json!({"action": "Allow", "to": [{"domainNames": ["a.org"]}]});
        MOST_RULES_IN_A_TIER
    ]);
    let late = json!([to_network("Allow", 1), to_network("Pass", 2)]);
    let cluster = cluster_of([policy("full", 1, full), policy("late", 2, late)]);
    assert_eq!(
        cluster.acls("AdminNetworkPolicy:late"),
        ["1 767 drop inport == @ && ip"]
    );
    // The rules that fill the tier have names, and the node has no DNS proxy.
    assert_eq!(
        cluster.warnings(),
        ["node0: DnsAnswersNotSeen", "late: InvalidAdminPolicy"]
    );
}
