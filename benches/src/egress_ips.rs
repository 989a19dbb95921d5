//! A new pod's latency under 200 EgressIPs that select every pod, and what one node's fail-over costs.

use std::time::Instant;

use anyhow::{Result, ensure};
use ovnkube_e2e::workload::Workload;
use ovnkube_e2e::{Api, Kind, eventually, members};
use serde_json::{Value, json};

use crate::controller::{Controller, SAMPLES};
use crate::figures::{Column, Figure, latency_under};

/// The workload's nodes are only API objects, and so cannot be probed.
pub const FLAGS: [&str; 1] = ["--egressip-reachability-total-timeout=0"];

const OBJECTS: usize = 200;
const EGRESS_NODES: usize = 4;

pub fn measure(controller: &mut Controller, column: &mut Column) -> Result<()> {
    let (api, workload) = (
        controller.cluster.server.api.clone(),
        controller.cluster.workload,
    );
    api.install_crds(&[Kind::EGRESS_IP])?;
    for node in (0..EGRESS_NODES).map(Workload::node_name) {
        set_ready(&api, &node, "True")?;
        let labels = json!({"k8s.ovn.org/egress-assignable": ""});
        api.patch(Kind::NODE, &node, &json!({"metadata": {"labels": labels}}))?;
    }
    controller.record_latency(column, latency_under!("no EgressIP"), Controller::add_pod)?;

    // Room is left for the apps of the pods that are yet to be added.
    let apps = Workload::app_of(2 * workload.pods + 10 * SAMPLES);
    for index in 0..OBJECTS {
        let own_apps = Vec::from_iter(
            (index..apps)
                .step_by(OBJECTS)
                .map(|app| format!("app{app}")),
        );
        let spec = json!({
            "egressIPs": [format!("172.18.200.{}", index + 1)],
            "namespaceSelector": {},
            "podSelector": {"matchExpressions": [{"key": "app", "operator": "In", "values": own_apps}]},
        });
        api.put_spec(Kind::EGRESS_IP, &format!("e{index}"), spec)?;
    }
    let failing = Workload::node_name(0);
    let held = wait_for_holders(&api, |_| true)?;
    controller.record_latency(column, latency_under!("200 EgressIPs"), Controller::add_pod)?;

    let (before, started) = (controller.wait_until_settled()?, Instant::now());
    set_ready(&api, &failing, "False")?;
    wait_for_holders(&api, |node| *node != failing)?;
    let recorded = started.elapsed();
    let cost = controller.cost_since(before)?;
    let moved = held.iter().filter(|node| **node == failing).count();
    column.record_count(Figure("A fail-over: addresses moved", ""), moved);
    column.record_time(
        Figure("The same: until every status is read back", "ms"),
        recorded,
    );
    column.record_count(Figure("The same: NB transactions", ""), cost.transactions);
    for index in 0..OBJECTS {
        api.delete(Kind::EGRESS_IP, &format!("e{index}"))?;
    }
    Ok(())
}

fn set_ready(api: &Api, node: &str, status: &str) -> Result<Value> {
    let conditions = json!([{"type": "Ready", "status": status}]);
    api.patch_status(Kind::NODE, node, &json!({"conditions": conditions}))
}

/// Waits until every address is on a node that `is_wanted` accepts, and returns those nodes.
fn wait_for_holders(api: &Api, is_wanted: impl Fn(&Value) -> bool) -> Result<Vec<Value>> {
    eventually("every address to be assigned", || {
        let objects = api.list(Kind::EGRESS_IP)?;
        let items = objects
            .iter()
            .flat_map(|it| members(&it["status"]["items"]));
        let nodes = Vec::from_iter(items.map(|item| item["node"].clone()).filter(&is_wanted));
        ensure!(nodes.len() == OBJECTS, "{} are", nodes.len());
        Ok(nodes)
    })
}
