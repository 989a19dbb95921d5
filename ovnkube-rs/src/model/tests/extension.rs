//! What a new feature can rely on.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::config::Config;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{labelled, node, pod, service};
use crate::ipam::NoPorts;
use crate::model::{CommitState, CommitStates, Feature, Marks, Model};
use crate::net::selector::Selector;
use crate::networks::{Subject, SubjectKind};
use crate::objects::cluster::{ClusterChange, ClusterDelta};
use crate::objects::patch::Patch;
use crate::objects::{ObjectId, ObjectKey, Service};
use crate::ovn::plan::Plan;
use crate::ovn::tables::PortGroup;
use crate::selections::{Role, Selection};
use crate::topology::Inputs;

static GUARD: SubjectKind = SubjectKind {
    label: "the guard for",
    object: |_, _| None,
};

/// Guards the pods of the namespace that a Node's `guard` label names.
#[derive(Default)]
struct Guards;

impl Feature for Guards {
    fn on_change(&mut self, delta: &ClusterDelta, inputs: Inputs, marks: &mut Marks) {
        if let ClusterDelta::Node(delta) = delta {
            let node = inputs.cluster.nodes.get(&delta.key);
            let selection = node
                .and_then(|node| node.labels.get("guard"))
                .map(|namespace| {
                    Selection::in_namespace(
                        Role::Guarded("guarded".into()),
                        namespace,
                        &Selector::default(),
                    )
                });
            marks.declare(GUARD.subject(delta.key.clone()), Vec::from_iter(selection));
        }
    }

    fn plan(&self, _: &Subject, _: Inputs, _: &mut Plan) {}
}

#[test]
fn a_change_of_a_nodes_labels_reaches_a_feature_whose_guard_the_pods_then_join() {
    let objects = Simulation::new("", [node(0), pod("a/p", "node0"), pod("b/p", "node0")]);
    let config = Arc::new(Config::for_test(""));
    let mut model = Model::<Guards>::new(config, objects.inputs().cluster.clone());
    model.allocate_and_take_stale(&NoPorts);

    let guarded = Subject::Pod(ObjectKey::new("a", "p"));
    let guard = GUARD.subject(ObjectKey::cluster_scoped("node0"));
    for (labels, is_guarded) in [(json!({"guard": "a"}), true), (json!({}), false)] {
        let node = labelled(objects.object("Node", "node0").unwrap(), labels);
        model.apply(ClusterChange::applied(&node).unwrap().unwrap());
        let stale = model.allocate_and_take_stale(&NoPorts);
        let stale = Vec::from_iter(stale.iter().map(|owner| &owner.subject));
        assert_eq!(stale, [&guarded, &guard]);
        let plan = model.plan(&model.inputs().network.owner(guarded.clone()));
        let mut sets = plan.members.iter().map(|member| &member.set);
        assert_eq!(
            sets.any(|set| *set == PortGroup::ports("guarded")),
            is_guarded
        );
    }
}

static REPORTED: SubjectKind = SubjectKind {
    label: "the reported",
    object: |_, _| None,
};

/// Writes into each Service's status what became of its rows.
#[derive(Default)]
struct Reporter;

impl Feature for Reporter {
    fn on_change(&mut self, delta: &ClusterDelta, _: Inputs, marks: &mut Marks) {
        if let ClusterDelta::Service(delta) = delta {
            marks.stale.insert(REPORTED.subject(delta.key.clone()));
        }
    }

    fn plan(&self, _: &Subject, _: Inputs, _: &mut Plan) {}

    fn on_commit_state(
        &mut self,
        subject: &Subject,
        _: Inputs,
        _: &CommitStates,
        marks: &mut Marks,
    ) {
        if let Some(key) = REPORTED.key_of(subject) {
            marks.write(ObjectId::new::<Service>(key.clone()));
        }
    }

    fn patch(&self, object: &ObjectId, inputs: Inputs, commits: &CommitStates) -> Option<Patch> {
        let service = inputs.cluster.services.get(object.key_of::<Service>()?)?;
        let status = match commits.of(&REPORTED.subject(service.key.clone())) {
            CommitState::Pending => return None,
            CommitState::Committed => json!("applied"),
            CommitState::Refused(cause) => json!(cause),
        };
        Some(Patch::apply_status(service, "zone", status))
    }
}

#[test]
fn a_status_is_due_only_once_the_rows_of_the_objects_latest_version_are_committed_or_refused() {
    let mut model = Model::<Reporter>::new(Arc::new(Config::for_test("")), Default::default());
    let object = ObjectId::new::<Service>(ObjectKey::new("a", "s"));
    let owner = (model.inputs().network).owner(REPORTED.subject(object.key.clone()));
    let status = |model: &Model<Reporter>| {
        let patch = model.patch_for(&object, &NoPorts);
        patch.map_or(Value::Null, |patch| patch.body["status"].clone())
    };
    for address in ["172.16.1.1", "172.16.1.2"] {
        let service = service("a/s", address);
        model.apply(ClusterChange::applied(&service).unwrap().unwrap());
        assert_eq!(status(&model), Value::Null);
        assert!(model.allocate_and_take_stale(&NoPorts).contains(&owner));
        for (state, expected) in [
            (CommitState::Pending, Value::Null),
            (CommitState::Refused("no".into()), json!("no")),
            (CommitState::Pending, json!("no")),
            (CommitState::Committed, json!("applied")),
        ] {
            model.set_commit_state(&owner, state);
            assert_eq!(model.take_writes(), [object.clone()].into());
            assert_eq!(status(&model), expected);
        }
    }
}
