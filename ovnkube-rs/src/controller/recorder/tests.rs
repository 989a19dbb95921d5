use prometheus::core::Collector;
use serde_json::Value;

use super::*;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{node, pod};
use crate::telemetry::{Health, Registrar};

fn recorder(cluster: &Simulation) -> MetricsRecorder {
    let mut registrar = Registrar::new(prometheus::Registry::new());
    let metrics =
        ControllerMetrics::new(cluster.inputs().config, &mut registrar, &Health::default());
    MetricsRecorder::new(metrics.unwrap())
}

#[test]
fn a_new_pods_port_and_annotation_are_each_timed_once() {
    let mut cluster = Simulation::new("", [node(0)]);
    let mut recorder = recorder(&cluster);
    let mut see = |pod: Value, cluster: &Simulation, in_sync| {
        let change = ClusterChange::applied(&pod).unwrap().unwrap();
        recorder.observe(&change, cluster.inputs().cluster);
        recorder.planned(
            &Subject::Pod(ObjectKey::new("a", "p")),
            cluster.inputs(),
            in_sync,
        );
        let metrics = &recorder.metrics;
        [&metrics.port_created, &metrics.pod_annotated].map(|times| times.get_sample_count())
    };
    let (in_sync, not_in_sync) = (true, false);
    let annotated = cluster
        .put(pod("a/p", "node0"))
        .settle()
        .object("Pod", "a/p");
    assert_eq!(see(pod("a/p", "node0"), &cluster, not_in_sync), [0, 0]);
    for (version, counts) in [(pod("a/p", "node0"), [1, 0]), (annotated.unwrap(), [1, 1])] {
        assert_eq!(see(version.clone(), &cluster, in_sync), counts);
        assert_eq!(see(version, &cluster, in_sync), counts);
    }
}

#[test]
fn a_resolved_reason_reads_zero_and_a_deleted_node_has_no_gauge() {
    let mut cluster = Simulation::new("", [node(0), pod("a/p", "node0")]);
    let mut recorder = recorder(&cluster);
    let metrics = recorder.metrics.clone();
    let stuck = || metrics.stuck.with_label_values(&["Full"]).get();
    recorder.update_gauges(cluster.inputs(), ["Full", "Full"].into_iter());
    assert_eq!(stuck(), 2);
    assert_eq!(
        metrics
            .addresses_allocated
            .with_label_values(&["node0"])
            .get(),
        1
    );

    recorder.update_gauges(
        cluster.delete("Node", "node0").settle().inputs(),
        [].into_iter(),
    );
    assert_eq!(stuck(), 0);
    assert!(
        metrics.addresses_allocated.collect()[0]
            .get_metric()
            .is_empty()
    );
}
