//! Which controller writes which part of a status.

use serde::Deserialize;

use super::*;
use crate::fixtures::Simulation;
use crate::fixtures::objects::node;
use crate::objects::patch::PatchMethod;

const FORMAT: StatusFormat = StatusFormat {
    entry: EntryFormat::Message,
    success: "ok",
    summary: Some(Summary {
        success: "ok",
        failure: "bad",
    }),
};
const MANAGER: &str = "--enable-interconnect --init-cluster-manager=m";
const ZONE: &str = "--enable-interconnect --init-ovnkube-controller=node0 --zone=east";

/// The field manager and the status of the next write.
fn next(
    flags: &str,
    status: Value,
    problems: &[&str],
    rows: CommitState,
) -> Option<(String, Value)> {
    let mut node = node(0);
    node["metadata"]["annotations"]["k8s.ovn.org/zone-name"] = "east".into();
    let cluster = Simulation::new(flags, [node]);
    let report = Report {
        status: &Status::deserialize(status).unwrap(),
        generation: 1,
        problems: &Vec::from_iter(problems.iter().map(ToString::to_string)),
        zone_problem: None,
        rows: &rows,
    };
    let inputs = cluster.inputs();
    let mut patch = FORMAT.patch(inputs.cluster.node("node0")?, &report, inputs)?;
    let PatchMethod::ApplyStatus { field_manager } = patch.method else {
        panic!("{patch:?}")
    };
    Some((field_manager.into(), patch.body["status"].take()))
}

#[test]
fn a_central_controller_writes_its_entry_and_then_the_summary_once_the_rows_are_committed() {
    let next = |status, rows| next("", status, &[], rows);
    assert_eq!(next(json!({}), CommitState::Pending), None);
    let entry = json!({"messages": ["global: ok"]});
    assert_eq!(
        next(json!({}), CommitState::Committed),
        Some(("global".into(), entry.clone()))
    );
    let summary = json!({"messages": [], "status": "ok"});
    assert_eq!(
        next(entry, CommitState::Committed),
        Some(("cluster-manager".into(), summary))
    );
    let done = json!({"messages": ["global: ok"], "status": "ok"});
    assert_eq!(next(done, CommitState::Committed), None);
}

#[test]
fn a_zone_writes_only_its_own_failure_and_withdraws_it() {
    assert_eq!(
        next(ZONE, json!({}), &["a bad rule"], CommitState::Committed),
        None
    );
    let (refused, failure) = (
        CommitState::Refused("no: never".into()),
        json!({"messages": ["east: bad: no: never"]}),
    );
    assert_eq!(
        next(ZONE, json!({}), &[], refused.clone()),
        Some(("east".into(), failure.clone()))
    );
    assert_eq!(next(ZONE, failure.clone(), &[], refused), None);
    for earlier in [failure, json!({"messages": ["east: ok"]})] {
        let withdrawal = ("east".into(), json!({"messages": []}));
        assert_eq!(
            next(ZONE, earlier, &[], CommitState::Committed),
            Some(withdrawal)
        );
    }
}

#[test]
fn the_cluster_manager_sums_up_the_zones_that_exist_and_removes_the_others() {
    let next = |status, problems| next(MANAGER, status, problems, CommitState::Committed).unwrap();
    let invalid = json!({"messages": ["cluster-manager: bad: x; y"], "status": "bad"});
    assert_eq!(
        next(json!({}), &["x", "y"]),
        ("cluster-manager".into(), invalid)
    );
    let with = |entry| json!({"messages": ["cluster-manager: ok", entry], "status": "ok"});
    assert_eq!(next(with("east: bad: no"), &[]).1["status"], "bad");
    assert_eq!(
        next(with("west: bad: no"), &[]),
        ("west".into(), json!({"messages": []}))
    );
}
