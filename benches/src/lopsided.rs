//! Lopsided cases: single events that change many rows, and floods of events that should change
//! none.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{key_of, running};
use ovnkube_e2e::workload::Workload;
use ovnkube_e2e::{Kind, eventually};
use ovnkube_ovsdb::{Condition, Outcome, Transaction};
use serde_json::json;

use crate::controller::{Controller, all_milestones};
use crate::figures::{Column, Figure, percentile};
use crate::observer::Milestone;
use crate::requests::{create, patch_status, progress};

pub fn measure(controller: &mut Controller, column: &mut Column) -> Result<()> {
    join_nodes(controller, column)?;
    update_statuses(controller, column)?;
    roll_endpoints(controller, column)?;
    resync(controller, column)
}

fn join_nodes(controller: &mut Controller, column: &mut Column) -> Result<()> {
    const NODES: usize = 10;
    let (workload, before) = (controller.cluster.workload, controller.cost()?);
    let mut times = Vec::new();
    for node in workload.nodes..workload.nodes + NODES {
        controller
            .cluster
            .sender
            .send(create(workload.node(node)))?;
        let created = Instant::now();
        let gateway = Milestone::PortRow(format!("jtor-GR_{}", Workload::node_name(node)));
        times.push(controller.wait_for(&[gateway])? - created);
    }
    let cpu = controller.cost_since(before)?.cpu / NODES as u32;
    column.record_time(
        Figure("A node joins: until its gateway is in NB", "ms"),
        percentile(&times, 50),
    );
    column.record_time(Figure("A node joins: CPU", "ms"), cpu);
    Ok(())
}

/// Pods become ready, and nodes report that they are alive.
fn update_statuses(controller: &mut Controller, column: &mut Column) -> Result<()> {
    const EACH: usize = 1000;
    let (workload, before) = (controller.cluster.workload, controller.cost()?);
    let updates = (0..EACH).flat_map(|index| {
        let pod = index % workload.pods;
        let ready = json!({"status": running(&[workload.pod_address(pod).to_string()])});
        let alive =
            json!({"status": {"conditions": [{"type": "Ready", "message": index.to_string()}]}});
        [
            patch_status(Kind::POD, &workload.pod_key(pod), &ready),
            patch_status(
                Kind::NODE,
                &Workload::node_name(index % workload.nodes),
                &alive,
            ),
        ]
    });
    (controller.cluster.sender).send_all(updates, &progress("Updating", 2 * EACH)?)?;
    let cost = controller.cost_since(before)?;
    column.record_time(
        Figure("Status updates: CPU for one", "ms"),
        cost.cpu / (2 * EACH as u32),
    );
    column.record_count(
        Figure("Status updates: NB transactions for 2,000", ""),
        cost.transactions,
    );
    Ok(())
}

/// Replaces every endpoint of one Service, ten at a time, as fast as the API server takes them.
fn roll_endpoints(controller: &mut Controller, column: &mut Column) -> Result<()> {
    const ENDPOINTS: usize = 5000;
    const PER_SLICE: usize = 100;
    const PER_STEP: usize = 10;
    let workload = controller.cluster.workload;
    // Choose an app that has no pods, and whose Service is not a NodePort.
    let app = (Workload::app_of(workload.pods) + 100).next_multiple_of(10);
    let slice = |first: usize, replaced: usize| {
        let pod = |place| first + place + if place < replaced { ENDPOINTS } else { 0 };
        workload.slice_of(app, &format!("-{first}"), (0..PER_SLICE).map(pod))
    };
    let slices = (0..ENDPOINTS).step_by(PER_SLICE);
    let objects = slices
        .clone()
        .map(|first| slice(first, 0))
        .chain([workload.service(app)]);
    (controller.cluster.sender)
        .send_all(objects.map(create), &progress("Loading", slices.len())?)?;
    wait_for_backend(controller, app, ENDPOINTS - 1)?;

    let before = controller.wait_until_settled()?;
    for first in slices {
        for replaced in (PER_STEP..=PER_SLICE).step_by(PER_STEP) {
            let slice = slice(first, replaced);
            (controller.cluster.server.api).patch(Kind::ENDPOINT_SLICE, &key_of(&slice), &slice)?;
        }
    }
    let lag = wait_for_backend(controller, app, 2 * ENDPOINTS - 1)?;
    let cost = controller.cost_since(before)?;
    let steps = (ENDPOINTS / PER_STEP) as u32;
    column.record_time(
        Figure("5,000 endpoints roll: CPU for one of 500 steps", "ms"),
        cost.cpu / steps,
    );
    column.record_count(
        Figure("5,000 endpoints roll: NB transactions", ""),
        cost.transactions,
    );
    column.record_time(Figure("5,000 endpoints roll: lag at the end", "ms"), lag);
    Ok(())
}

/// Polls the load balancer. A monitor would make the server send every version of its backend list
/// a second time.
fn wait_for_backend(controller: &Controller, app: usize, pod: usize) -> Result<Duration> {
    let (cluster, started) = (&controller.cluster, Instant::now());
    let client = cluster.connect(&cluster.databases.ovn().nb)?;
    let name = format!("Service_{}_TCP_cluster", cluster.workload.app_key(app));
    let backend = format!("{}:8080", cluster.workload.pod_address(pod));
    eventually(&backend, || {
        let mut transaction = Transaction::new("OVN_Northbound");
        transaction.select(
            "Load_Balancer",
            &[Condition::equal("name", &*name)],
            &["vips"],
        );
        let outcomes = cluster
            .sender
            .runtime
            .block_on(client.transact(transaction))?;
        let found = matches!(&outcomes[..], [rows @ Outcome::Rows(_)] if format!("{rows:?}").contains(&backend));
        ensure!(found, "{name} lacks it");
        Ok(started.elapsed())
    })
}

/// Empties the database, and creates pods for as long as the controller is filling it again.
fn resync(controller: &mut Controller, column: &mut Column) -> Result<()> {
    let mut missing = all_milestones(controller.cluster.workload);
    let all = missing.clone();
    controller.cluster.relay.cut();
    controller.cluster.databases.replace_nb(None)?;
    controller.cluster.observer.forget_rows();
    let connections = controller.cluster.relay.connections();
    controller.cluster.relay.heal();
    while controller.cluster.relay.connections() == connections {
        controller.ensure_running()?;
        std::thread::sleep(Duration::from_millis(1));
    }

    let (started, mut times) = (Instant::now(), Vec::new());
    while let Some(milestone) = missing.last() {
        match controller.cluster.observer.wait(milestone, Duration::ZERO) {
            Some(_) => drop(missing.pop()),
            None => times.push(controller.add_pod()?),
        }
    }
    column.record_time(
        Figure("NB is emptied: until it is full again", "s"),
        controller.wait_for(&all)? - started,
    );
    column.record_time(
        Figure("NB is emptied: a new pod meanwhile", "ms"),
        percentile(&times, 50),
    );
    column.record_time(
        Figure("NB is emptied: a new pod, at worst", "ms"),
        percentile(&times, 100),
    );
    Ok(())
}
