//! Which rows multicast has, and when. What they do to packets is tested in the lab.

use serde_json::{Value, json};

use super::*;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, node, object, pod};
use crate::offline::plain_columns;

const FLAGS: &str = "--enable-multicast --cluster-subnets=10.0.0.0/16/24,fd01::/48 \
                     --k8s-service-cidrs=172.30.0.0/16,fd02::/112";

fn cluster_of(flags: &str, annotation: &str) -> Simulation {
    let namespace = annotated(
        object("Namespace", "a"),
        "k8s.ovn.org/multicast-enabled",
        annotation,
    );
    Simulation::new(flags, [node(0), namespace, pod("a/p", "node0")])
}

#[test]
fn only_the_flag_and_the_exact_annotation_together_allow_it() {
    assert!(cluster_of("", "true").acls("Multicast").is_empty());
    for (annotation, allowing) in [("true", 2), ("True", 0), ("false", 0), ("", 0)] {
        let cluster = cluster_of(FLAGS, annotation);
        assert_eq!(cluster.acls("MulticastNS").len(), allowing, "{annotation}");
        assert_eq!(cluster.acls("MulticastCluster:DefaultDeny").len(), 2);
    }
}

#[test]
fn a_switch_queries_with_the_addresses_of_its_router_port() {
    let cluster = cluster_of(FLAGS, "true");
    let switch = plain_columns(&cluster.plans[&Subject::Node("node0".into())].rows[0]);
    let sources =
        ["eth", "ip4", "ip6"].map(|it| switch["other_config"][format!("mcast_{it}_src")].clone());
    assert_eq!(
        Value::from_iter(sources),
        json!(["0a:58:0a:00:00:01", "10.0.0.1", "fe80::858:aff:fe00:1"])
    );
}

#[test]
fn a_new_pod_waits_for_the_acls_and_changes_none() {
    let mut cluster = cluster_of(FLAGS, "true");
    cluster.planned.clear();
    cluster.put(pod("a/new", "node0")).settle();
    let new = Subject::Pod(ObjectKey::new("a", "new"));
    let acls = &cluster.plans[&NAMESPACE.subject(ObjectKey::cluster_scoped("a"))].rows;
    assert_eq!(cluster.plans[&new].guards, [acls[0].key.clone()]);
    assert_eq!(cluster.planned, [new].into());
}
