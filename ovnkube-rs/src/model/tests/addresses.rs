//! Pod addresses, while the database and the annotations lag behind the plans and the controller restarts.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use serde_json::json;

use super::{CRAMPED, HYBRID_RANGE};
use crate::fixtures::objects::{node, object, pod, policy, windows_node};
use crate::fixtures::{Simulation, seeded};
use crate::ipam::ExistingPorts;
use crate::networks::Subject;
use crate::objects::ObjectKey;
use crate::objects::annotations::POD_NETWORKS;

/// More than the first node has room for.
const PODS: usize = 7;

#[derive(Debug, Clone)]
enum Step {
    /// A pod on a node, in place of any with its name.
    Create(usize, u16),
    Delete(usize),
    Finish(usize),
    /// Somebody removes a running pod's annotation, which leaves its port as the only record.
    RemoveAnnotation(usize),
    /// The bits choose the owners.
    Commit(u16),
    Annotate(u16),
    Restart,
    RestartOnEmptyDatabase,
}

fn steps() -> impl Strategy<Value = Step> {
    let owners = || prop_oneof![any::<u16>(), Just(u16::MAX)];
    prop_oneof![
        10 => (0..PODS, 0..4u16).prop_map(|(index, node)| Step::Create(index, node / 3)),
        2 => (0..PODS).prop_map(Step::Delete),
        1 => (0..PODS).prop_map(Step::Finish),
        3 => (0..PODS).prop_map(Step::RemoveAnnotation),
        6 => owners().prop_map(Step::Commit),
        4 => owners().prop_map(Step::Annotate),
        3 => Just(Step::Restart),
        1 => Just(Step::RestartOnEmptyDatabase),
    ]
}

fn key(index: usize) -> String {
    format!("a/{index}")
}

fn chosen(mut bits: u16) -> impl FnMut(&Subject) -> bool {
    move |_| {
        bits = bits.rotate_right(1);
        bits & 1 == 1
    }
}

struct History {
    cluster: Simulation,
    created: usize,
    /// The addresses that each running pod was told by its annotation.
    running: BTreeMap<usize, Vec<String>>,
}

impl History {
    fn annotated(&self, index: usize) -> Option<Vec<String>> {
        let pods = &self.cluster.inputs().cluster.pods;
        let pod = pods.get(&ObjectKey::new("a", index.to_string()))?;
        let recorded = pod.recorded.clone().unwrap().filter(|_| !pod.finished)?;
        Some(recorded.ips.iter().map(ToString::to_string).collect())
    }

    fn apply(&mut self, step: &Step) {
        let cluster = &mut self.cluster;
        match *step {
            Step::Create(index, node) => {
                self.created += 1;
                let mut pod = pod(&key(index), &format!("node{node}"));
                pod["metadata"]["uid"] = self.created.to_string().into();
                cluster.put(pod);
            }
            Step::Delete(index) => drop(cluster.delete("Pod", &key(index))),
            Step::Finish(index) => {
                if let Some(mut pod) = cluster.object("Pod", &key(index)) {
                    pod["status"]["phase"] = "Succeeded".into();
                    cluster.put(pod);
                }
            }
            Step::RemoveAnnotation(index) => {
                let port = cluster
                    .database
                    .port(&ObjectKey::new("a", index.to_string()));
                if let Some(mut pod) = port.and(cluster.object("Pod", &key(index))) {
                    pod["metadata"]["annotations"] = json!({});
                    cluster.put(pod);
                }
            }
            Step::Commit(bits) => drop(cluster.commit(chosen(bits))),
            Step::Annotate(bits) => drop(cluster.annotate(chosen(bits))),
            Step::Restart => *cluster = cluster.restarted_with_database(),
            Step::RestartOnEmptyDatabase => {
                cluster.database = Default::default();
                *cluster = cluster.restarted_with_database();
                // A pod with no annotation has now lost both of its records.
                self.running.clear();
            }
        }
        if let Step::Create(index, _) | Step::Delete(index) | Step::Finish(index) = step {
            self.running.remove(index);
        }
        for index in 0..PODS {
            if let Some(addresses) = self.annotated(index) {
                self.running.entry(index).or_insert(addresses);
            }
        }
    }

    fn check(&self) {
        for (&index, told) in &self.running {
            assert_eq!(
                &self.cluster.addresses(&key(index)),
                told,
                "pod {index} was renumbered"
            );
        }
        let mut given = BTreeSet::new();
        for address in (0..PODS).flat_map(|index| self.cluster.addresses(&key(index))) {
            assert!(
                given.insert(address.clone()),
                "two pods were given {address}"
            );
        }
        let mut held = BTreeMap::new();
        for (name, port) in self.cluster.database.ports() {
            for address in &port.addresses.ips {
                let other = held.insert(address, name);
                assert_eq!(other, None, "port {name} also has {address}");
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(50))]

    #[test]
    fn no_running_pod_is_renumbered_and_no_address_is_given_twice(
        has_overlay in any::<bool>(),
        steps in prop::collection::vec((steps(), prop::bool::weighted(0.7)), 0..60),
    ) {
        let peers = policy("a/p", json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {}}]}]}));
        let objects = [node(0), node(1), object("Namespace", "a"), peers];
        let objects = objects.into_iter().chain(has_overlay.then(|| windows_node(0)));
        let cluster = Simulation::new(&format!("{CRAMPED} {HYBRID_RANGE}"), objects);
        let mut history = History { cluster, created: 0, running: BTreeMap::new() };
        for (step, plans_at_once) in &steps {
            // The leader plans what has changed before it writes anything.
            if matches!(step, Step::Commit(_) | Step::Annotate(_)) {
                history.cluster.plan();
            }
            history.apply(step);
            if *plans_at_once {
                history.cluster.plan();
                history.check();
            }
        }
        history.cluster.settle_with_database();
        history.check();

        let pods = &history.cluster.inputs().cluster.pods;
        for node in ["node0", "node1"] {
            let live = Vec::from_iter(pods.iter().filter(|pod| pod.node == node && !pod.finished));
            let served = live.iter().filter(|pod| matches!(pod.recorded, Ok(Some(_)))).count();
            prop_assert_eq!(served, live.len().min(4 - usize::from(has_overlay)), "on {}", node);
        }
    }
}

#[test]
fn a_port_is_adopted_by_its_own_pod_and_not_by_a_new_one_with_the_name() {
    let mut cluster = Simulation::new(CRAMPED, [node(0)]);
    cluster.put(pod("a/z", "node0")).plan();
    cluster.commit(|_| true);
    let in_port = cluster.addresses("a/z");
    cluster.put(pod("a/a", "node0"));
    assert!(
        cluster.object("Pod", "a/z").unwrap()["metadata"]["annotations"][POD_NETWORKS].is_null()
    );
    assert_eq!(cluster.restarted_with_database().addresses("a/z"), in_port);

    let mut successor = pod("a/z", "node0");
    successor["metadata"]["uid"] = "another".into();
    let restarted = cluster.put(successor).restarted_with_database();
    for pod in ["a/a", "a/z"] {
        let addresses = restarted.addresses(pod);
        assert!(addresses.len() == 2 && addresses.iter().all(|it| !in_port.contains(it)));
    }
}
