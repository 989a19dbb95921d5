//! The floors, or lower bounds: the time that the API server alone needs for the writes that every
//! controller must make.

use std::time::Instant;

use anyhow::Result;
use ovnkube_e2e::workload::POD_NETWORKS;
use ovnkube_e2e::{Kind, Usage};
use serde_json::json;

use crate::cluster::Cluster;
use crate::controller::SAMPLES;
use crate::figures::{API_CPU, COLD, Column, LATENCY, percentile};
use crate::observer::Milestone;
use crate::requests::{create, patch_status, progress};

pub fn measure(cluster: &Cluster) -> Result<Column> {
    let Cluster {
        workload, sender, ..
    } = cluster;
    let annotate = |pod| {
        // Pad the message to the length of the one that the controller writes.
        let message = format!("{:17} {}; pod UID {:36}", "", workload.pod_address(pod), "");
        let assigned =
            json!({"type": "k8s.ovn.org/AddressesAssigned", "status": "True", "message": message});
        let patch = json!({
            "metadata": {"annotations": {POD_NETWORKS: workload.pod_networks(pod)}},
            "status": {"conditions": [assigned]},
        });
        patch_status(Kind::POD, &workload.pod_key(pod), &patch)
    };
    let milestone = |pod| Milestone::Annotation(workload.pod_key(pod));
    let mut column = Column::new("API server alone");

    let patches: Vec<_> = (0..workload.pods).map(annotate).collect();
    let milestones: Vec<_> = (0..workload.pods).map(milestone).collect();
    let server = Usage::of(&cluster.server.process);
    let (cpu, started) = (server.cpu()?, Instant::now());
    sender.send_all(patches, &progress("Patching", workload.pods)?)?;
    column.record_time(COLD, cluster.wait_for(&milestones, || Ok(()))? - started);
    column.record_time(API_CPU, server.cpu()? - cpu);

    let mut times = Vec::new();
    for pod in workload.pods..workload.pods + SAMPLES {
        sender.send(create(workload.pod(pod)))?;
        let (patch, started) = (annotate(pod), Instant::now());
        sender.send(patch)?;
        times.push(started.elapsed());
    }
    column.record_time(LATENCY, percentile(&times, 50));
    Ok(column)
}
