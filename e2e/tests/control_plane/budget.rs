//! Upper bounds on the controller's rows, transactions and API writes. The benchmarks measure
//! times.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::running;
use ovnkube_e2e::workload::Workload;
use ovnkube_e2e::{ApiServer, ControlPlane, Daemon, Kind, Relay, eventually, scratch_dir};
use serde_json::{Value, json};

use crate::expect::{addresses_of, wait_for_port};

const CONCURRENCY: usize = 3;
const IN_SYNC: &str = "the northbound database is in sync";

fn load(plane: &ControlPlane, workload: Workload) -> Result<()> {
    let mut objects = workload.namespace_objects().chain(workload.objects());
    objects.try_for_each(|object| plane.api.create(&object).map(drop))
}

fn start(plane: &ControlPlane, workload: Workload, flag: &str) -> Result<Daemon> {
    let controller = plane.start_controller(&[&Workload::FLAGS[..], &[flag]].concat())?;
    for pod in 0..workload.pods {
        addresses_of(plane, &workload.pod_key(pod))?;
    }
    controller.wait_for_log(IN_SYNC)?;
    Ok(controller)
}

/// Creates a pod and waits for its addresses. The controller has then handled every earlier pod
/// event too.
fn serve_one_more(plane: &ControlPlane, workload: Workload, pod: usize) -> Result<()> {
    plane.api.create(&workload.pod(pod))?;
    wait_for_port(plane, &workload.pod_key(pod).replace('/', "_"))?;
    addresses_of(plane, &workload.pod_key(pod)).map(drop)
}

#[test]
fn rows_and_transactions_stay_within_their_budgets() -> Result<()> {
    const NODES: usize = 5;
    let (plane, workload) = (ControlPlane::start()?, Workload::of_nodes(NODES));
    load(&plane, workload)?;
    let relay = Relay::in_front_of(&plane.ovn.nb)?;
    let mut controller = start(
        &plane,
        workload,
        &format!("--nb-address={}", relay.ovsdb_address()),
    )?;

    // The budget for 250 nodes is 21,000 rows and 1,800 transactions, plus the cluster-wide rows.
    let rows: usize = plane.ovn.dump()?.0.values().map(Vec::len).sum();
    assert!(rows <= 21_000 * NODES / 250 + 40, "{rows} rows");
    let cold = relay.transactions();
    assert!(cold <= 1800 * NODES / 250, "{cold} transactions");

    controller.stop()?;
    let before = relay.transactions();
    controller.restart()?;
    serve_one_more(&plane, workload, workload.pods)?;
    assert_eq!(
        relay.transactions() - before,
        2,
        "the epoch and the new pod"
    );

    for pod in 0..20 {
        let key = workload.pod_key(pod);
        let status = running(&addresses_of(&plane, &key)?);
        plane.api.patch_status(Kind::POD, &key, &status)?;
        let alive = json!({"conditions": [{"type": "Ready", "status": "True", "message": key}]});
        (plane.api).patch_status(Kind::NODE, &Workload::node_name(pod % NODES), &alive)?;
    }
    serve_one_more(&plane, workload, workload.pods + 1)?;
    assert_eq!(
        relay.transactions() - before,
        3,
        "a status update was written"
    );
    Ok(())
}

#[test]
fn each_pod_is_written_once_and_no_more_at_a_time_than_the_flag_allows() -> Result<()> {
    let dir = scratch_dir()?;
    let (policy, log) = (dir.path().join("policy"), dir.path().join("audit"));
    let rule = json!({"level": "Metadata", "verbs": ["patch", "update"], "resources": [{"resources": ["pods/*"]}]});
    let rules = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule]});
    fs::write(&policy, rules.to_string())?;
    let server = ApiServer::start(&[
        &format!("--audit-policy-file={}", policy.display()),
        &format!("--audit-log-path={}", log.display()),
    ])?;
    let (plane, workload) = (ControlPlane::on(&server)?, Workload::of_nodes(3));
    load(&plane, workload)?;
    let mut controller = start(
        &plane,
        workload,
        &format!("--k8s-write-concurrency={CONCURRENCY}"),
    )?;
    controller.stop()?;
    controller.restart()?;
    serve_one_more(&plane, workload, workload.pods)?;

    let writes = eventually("the audit log", || {
        let text = fs::read_to_string(&log)?;
        let writes: Vec<Value> = text
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?;
        ensure!(
            writes.len() > workload.pods,
            "it has {} writes",
            writes.len()
        );
        Ok(writes)
    })?;
    assert_eq!(writes.len(), workload.pods + 1);
    // The timestamps have a fixed width, so they sort as text.
    let mut steps = BTreeMap::new();
    for write in &writes {
        for (field, step) in [("requestReceivedTimestamp", 1), ("stageTimestamp", -1)] {
            *steps
                .entry(write[field].as_str().context(field)?)
                .or_insert(0) += step;
        }
    }
    let under_way = steps.values().scan(0, |sum, step| {
        *sum += step;
        Some(*sum as usize)
    });
    let most = under_way.max().unwrap_or_default();
    assert!((2..=CONCURRENCY).contains(&most), "{most} writes at once");
    Ok(())
}
