//! Nothing that a pod's author can write harms another pod, or chooses the pod's addresses.

use std::collections::BTreeSet;
use std::net::IpAddr;

use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixtures::objects::{annotated, node, pod, pod_at, pod_claiming, windows_node};
use crate::fixtures::{Simulation, seeded};
use crate::ipam::ExistingPorts;
use crate::net::Mac;
use crate::networks::Subject;
use crate::objects::annotations::{NODE_SUBNETS, POD_NETWORKS};
use crate::objects::{ObjectKey, PodAddresses};

const V4: &str = "--cluster-subnets=10.128.0.0/14/24";

fn port_of(cluster: &Simulation, name: &str) -> Option<PodAddresses> {
    Some(cluster.database.port(&ObjectKey::new("a", name))?.addresses)
}

fn stored(cluster: &Simulation, name: &str) -> crate::objects::Pod {
    let pods = &cluster.inputs().cluster.pods;
    pods.get(&ObjectKey::new("a", name)).unwrap().clone()
}

/// Mostly well-formed annotations about the first addresses of the node's subnet.
fn annotations() -> impl Strategy<Value = Option<String>> {
    let ip = (0..2u8, 0..9u8).prop_map(|(subnet, host)| IpAddr::from([10, 128, subnet, host]));
    let mac = prop_oneof![4 => ip.clone().prop_map(Mac::derived_from), 1 => any::<[u8; 6]>().prop_map(Mac)];
    let ips = prop_oneof![4 => prop::collection::vec(ip.clone(), 1), 1 => prop::collection::vec(ip, 0..20)];
    let entry = (ips, mac).prop_map(|(ips, mac)| {
        let cidrs = Vec::from_iter(ips.iter().map(|ip| format!("{ip}/24")));
        Some(json!({"default": {"ip_addresses": cidrs, "mac_address": mac}}).to_string())
    });
    prop_oneof![8 => entry, 1 => Just(None), 1 => ".{0,20}".prop_map(Some)]
}

#[derive(Debug, Clone)]
enum Step {
    Create(&'static str, Option<String>),
    Edit(&'static str, Option<String>),
    Restart { keeps_database: bool },
}

fn steps() -> impl Strategy<Value = Step> {
    // These names sort before and after the running pods', so both orders of allocation are tried.
    let new = prop::sample::select(&["a", "z"][..]);
    let any_pod = prop::sample::select(&["a", "z", "by-go", "by-us"][..]);
    prop_oneof![
        3 => (new, annotations()).prop_map(|(name, text)| Step::Create(name, text)),
        4 => (any_pod, annotations()).prop_map(|(name, text)| Step::Edit(name, text)),
        2 => any::<bool>().prop_map(|keeps_database| Step::Restart { keeps_database }),
    ]
}

fn with_annotation(mut pod: Value, text: &Option<String>) -> Value {
    pod["metadata"]["annotations"] = json!({POD_NETWORKS: text});
    pod
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn no_annotation_moves_a_running_pod_or_takes_more_than_one_free_address(
        steps in prop::collection::vec((steps(), any::<bool>()), 0..12),
    ) {
        let mut cluster = Simulation::new(V4, [node(0), pod_at("a/by-go", "node0", "10.128.0.3/24")]);
        cluster.put(pod("a/by-us", "node0")).settle_with_database();
        let ips = |cluster: &Simulation| ["by-go", "by-us"].map(|name| port_of(cluster, name).unwrap().ips);
        let running = ips(&cluster);
        for (number, (step, settles)) in steps.iter().enumerate() {
            match step {
                Step::Create(name, text) => {
                    let mut pod = with_annotation(pod(&format!("a/{name}"), "node0"), text);
                    pod["metadata"]["uid"] = number.to_string().into();
                    cluster.put(pod);
                }
                Step::Edit(name, text) => {
                    if let Some(pod) = cluster.object("Pod", &format!("a/{name}")) {
                        cluster.put(with_annotation(pod, text));
                    }
                }
                Step::Restart { keeps_database: true } => cluster = cluster.restarted_with_database(),
                Step::Restart { keeps_database: false } => cluster = cluster.restarted(),
            }
            if !settles {
                continue;
            }
            cluster.settle_with_database();
            prop_assert_eq!(&ips(&cluster), &running);
            prop_assert_eq!(port_of(&cluster, "by-us"), PodAddresses::derived(&running[1]));
            let mut macs = BTreeSet::from([Mac::derived_from([10, 128, 0, 1].into()).0]);
            let mut held = BTreeSet::new();
            for (name, port) in cluster.database.ports().filter(|(name, _)| !name.contains("GR_")) {
                let PodAddresses { ips, mac } = &port.addresses;
                prop_assert!(ips.len() == 1 && held.insert(ips[0]) && macs.insert(mac.0), "{}", name);
            }
            for pod in cluster.inputs().cluster.pods.iter().filter(|pod| pod.recorded.is_ok()) {
                let port = port_of(&cluster, &pod.key.name);
                prop_assert!(port.is_some() && pod.annotated_addresses() == port.as_ref());
            }
        }
    }
}

#[test]
fn a_restored_pod_gets_fresh_addresses_even_if_its_status_is_restored_too() {
    let mut cluster = Simulation::new(V4, [node(0), pod("a/old", "node0")]);
    let mut restored = cluster.object("Pod", "a/old").unwrap();
    restored["metadata"]["uid"] = "another".into();
    cluster
        .put(restored)
        .put(pod_claiming("a/picky", "node0", "10.128.0.77/24"));
    cluster.put(pod_claiming("a/stranger", "node0", "10.99.0.3/24"));
    cluster.settle_with_database();
    for (name, host) in [("old", 4), ("picky", 5), ("stranger", 6)] {
        let fresh = PodAddresses::derived(&[[10, 128, 0, host].into()]);
        assert_eq!(stored(&cluster, name).annotated_addresses(), fresh.as_ref());
    }
    assert_eq!(cluster.warnings(), [""; 0]);
}

#[test]
fn an_annotation_chooses_no_nodes_subnet() {
    let cluster = Simulation::new(V4, [node(0), pod_claiming("a/p", "node0", "10.128.7.3/24")]);
    assert_eq!(cluster.subnets("node0"), ["10.128.0.0/24"]);
}

#[test]
fn another_zones_pod_is_a_peer_only_at_addresses_that_its_status_confirms() {
    let flags = format!("{V4} --init-ovnkube-controller=c --enable-interconnect --zone=here");
    let pods = [
        pod_claiming("a/forged", "far", "10.128.1.3/24"),
        pod_at("a/running", "far", "10.128.1.4/24"),
    ];
    let zone = Simulation::new(&flags, pods);
    let ips = |name| zone.inputs().pod_ips(&stored(&zone, name)).to_vec();
    assert!(ips("forged").is_empty());
    assert_eq!(ips("running"), [IpAddr::from([10, 128, 1, 4])]);
}

#[test]
fn a_running_pod_of_go_ovnkube_is_not_written_to_and_keeps_a_mac_that_is_not_derived() {
    let networks =
        json!({"default": {"ip_addresses": ["10.128.0.9/24"], "mac_address": "0a:00:00:00:00:07"}});
    let old = annotated(
        pod_at("a/old", "node0", "10.128.0.9/24"),
        POD_NETWORKS,
        networks,
    );
    let mut cluster = Simulation::new(V4, [node(0), old.clone()]);
    cluster.settle_with_database();
    assert_eq!(cluster.object("Pod", "a/old"), Some(old));
    assert_eq!(
        port_of(&cluster, "old").unwrap().to_string(),
        "0a:00:00:00:00:07 10.128.0.9"
    );
}

#[test]
fn a_new_mirror_gets_the_address_that_its_static_pod_runs_with() {
    let mirror = annotated(
        pod("a/static", "node0"),
        "kubernetes.io/config.mirror",
        "5a71c",
    );
    let mut cluster = Simulation::new(V4, [node(0), mirror.clone()]);
    cluster.delete("Pod", "a/static").settle_with_database();
    assert_eq!(
        cluster
            .put(mirror)
            .settle_with_database()
            .addresses("a/static"),
        ["10.128.0.4"]
    );

    let mut reported = cluster.object("Pod", "a/static").unwrap();
    reported["status"]["podIP"] = "10.128.0.3".into();
    cluster.put(reported).settle_with_database();
    let own = PodAddresses::derived(&[[10, 128, 0, 3].into()]);
    assert_eq!(port_of(&cluster, "static"), own);
    assert_eq!(
        stored(&cluster, "static").assigned_addresses(),
        own.as_ref()
    );
}

#[test]
fn a_pod_without_an_address_has_the_cause_in_its_condition_until_it_gets_one() {
    let tiny = annotated(node(0), NODE_SUBNETS, json!({"default": ["10.128.0.0/29"]}));
    let pods = (1..=5).map(|index| pod(&format!("a/{index}"), "node0"));
    let mut cluster = Simulation::new(V4, pods.chain([tiny]));
    let condition = |cluster: &Simulation| {
        cluster.object("Pod", "a/5").unwrap()["status"]["conditions"][0].take()
    };
    let refusal = condition(&cluster);
    assert_eq!(refusal["status"], "False");
    assert!(
        refusal["message"]
            .as_str()
            .unwrap()
            .starts_with("no address is free in 10.128.0.0/29")
    );
    cluster.delete("Pod", "a/1").settle();
    assert_eq!(condition(&cluster)["status"], "True");
}

#[test]
fn a_recreated_windows_pod_is_not_annotated_with_the_old_pods_address() {
    let mut cluster = Simulation::new(V4, [windows_node(0), pod("a/p", "win0")]);
    let mut successor = pod("a/p", "win0");
    successor["metadata"]["uid"] = "another".into();
    cluster.put(successor);
    let owner = Subject::Pod(ObjectKey::new("a", "p"));
    assert!(cluster.patch_for(&owner).is_none());
    assert_eq!(cluster.settle().addresses("a/p"), ["10.128.0.4"]);
}

#[test]
fn a_node_that_is_deleted_before_its_pods_leaves_nothing_behind() {
    let mut cluster = Simulation::new(V4, [node(0), pod("a/p", "node0")]);
    cluster.delete("Node", "node0").settle();
    cluster.delete("Pod", "a/p").settle();
    assert_eq!(cluster.inputs().pods.node_count(), 0);
}
