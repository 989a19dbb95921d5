//! When the rows exist, and in which order they go. The lab shows what they do to packets.

use serde_json::{Value, json};

use super::{KIND, RULES, group};
use crate::features::Model;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{node, object, pod, policy, with_spec};
use crate::ipam::NoPorts;
use crate::model::CommitState;
use crate::networks::Subject;
use crate::objects::store::Change;
use crate::objects::{NetworkPolicy, ObjectKey};
use crate::ovn::release::OvnRelease;

fn cluster_of(objects: impl IntoIterator<Item = Value>) -> Simulation {
    let base = [node(0), object("Namespace", "a"), pod("a/p", "node0")];
    let flags = "--enable-egress-ip --enable-egress-firewall --gateway-mode=shared";
    Simulation::new(flags, base.into_iter().chain(objects))
}

fn isolating(direction: &str) -> Value {
    policy(
        "a/x",
        json!({"podSelector": {}, "policyTypes": [direction]}),
    )
}

/// How many ACLs and NAT rows there are, and how many ports the node's group has.
fn counts(cluster: &Simulation) -> [usize; 3] {
    let (plans, group) = (cluster.plans.values(), group(cluster.inputs(), "node0"));
    let rows = |table: &str| {
        let rows = plans.clone().flat_map(|plan| &plan.rows);
        (rows.filter(|it| it.key.table.name == table && it.key.id.contains(KIND))).count()
    };
    let members = plans.clone().flat_map(|plan| &plan.members);
    let ports = members.filter(|it| it.set.row.id == group && !it.element.name().contains(KIND));
    [rows("ACL"), rows("NAT"), ports.count()]
}

#[test]
fn the_rows_exist_only_while_something_restricts_what_pods_send() {
    assert_eq!(counts(&cluster_of([isolating("Ingress")])), [0, 0, 0]);
    assert_eq!(counts(&cluster_of([isolating("Egress")])), [2, 0, 2]);
    let firewall = with_spec("EgressFirewall", "a/default", json!({"egress": []}));
    assert_eq!(counts(&cluster_of([firewall])), [2, 0, 2]);

    let spec = json!({"egressIPs": ["172.18.0.100"], "namespaceSelector": {}});
    let mut cluster = cluster_of([with_spec("EgressIP", "e", spec)]);
    assert_eq!(counts(&cluster), [2, 2, 2]);
    assert_eq!(counts(cluster.delete("Pod", "a/p").settle()), [2, 2, 1]);
    assert_eq!(counts(cluster.on_ovn(OvnRelease::V24_03)), [2, 0, 1]);
    assert_eq!(counts(cluster.on_ovn(OvnRelease::V23_03)), [0, 0, 0]);
}

#[test]
fn a_group_stays_full_until_its_rules_have_gone() {
    let cluster = cluster_of([isolating("Egress")]);
    let (inputs, name) = (cluster.inputs(), group(cluster.inputs(), "node0"));
    let mut model = Model::new(inputs.config.clone().into(), inputs.cluster.clone());
    model.plan_stale(&NoPorts);
    model.apply(Change::<NetworkPolicy>::Deleted(ObjectKey::new("a", "x")));
    let stale = model.allocate_and_take_stale(&NoPorts);
    let rules = stale.iter().find(|it| RULES.key_of(&it.subject).is_some());
    let pod = inputs.network.owner(Subject::Pod(ObjectKey::new("a", "p")));
    for (state, is_member) in [
        (CommitState::Pending, true),
        (CommitState::Committed, false),
    ] {
        assert!(model.plan(rules.unwrap()).is_empty());
        model.set_commit_state(rules.unwrap(), state);
        let members = model.plan(&pod).members;
        assert_eq!(members.iter().any(|it| it.set.row.id == name), is_member);
    }
    assert!(model.allocate_and_take_stale(&NoPorts).contains(&pod));
}
