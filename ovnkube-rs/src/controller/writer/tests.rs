//! Which requests are started, and when. These tests never yield, so none is sent.

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::pending;

use serde_json::Value;

use super::*;
use crate::objects::store::Change;
use crate::objects::{EgressIp, ObjectKey, Pod, Service};

fn writer(concurrency: usize) -> Writer {
    type Answer = Result<http::Response<kube::client::Body>, Infallible>;
    let nowhere = tower::service_fn(|_: http::Request<kube::client::Body>| pending::<Answer>());
    Writer::new(Api::new(kube::Client::new(nowhere, "default")), concurrency)
}

fn pod(name: &str) -> ObjectId {
    ObjectId::new::<Pod>(ObjectKey::new("a", name))
}

/// Dispatches with every object at `version`, and returns the objects that were looked at.
fn dispatch(writer: &mut Writer, version: Option<&str>) -> Vec<ObjectId> {
    let asked = RefCell::new(Vec::new());
    writer.dispatch(|object| {
        asked.borrow_mut().push(object.clone());
        Some(Patch {
            path: String::new(),
            resource_version: version?.into(),
            method: PatchMethod::MergeStatus,
            body: Value::Null,
        })
    });
    asked.into_inner()
}

/// The one request under way succeeds.
fn answer(writer: &mut Writer, object: ObjectId) {
    assert_eq!(std::mem::take(&mut writer.requests).len(), 1);
    writer.handle_reply(object, Ok(()));
}

#[tokio::test]
async fn nodes_go_first_and_only_so_many_requests_are_under_way() {
    let mut writer = writer(2);
    let node = ObjectId::new::<Node>(ObjectKey::cluster_scoped("node0"));
    for object in [pod("1"), pod("2"), pod("1"), node.clone()] {
        writer.consider(object);
    }
    assert_eq!(dispatch(&mut writer, Some("1")), [node, pod("1")]);
    assert_eq!(writer.backlog(), 3);
}

#[tokio::test]
async fn each_version_of_an_object_is_patched_once_and_then_the_object_is_forgotten() {
    let mut writer = writer(8);
    let changed = ClusterChange::Pod(Change::Listed(Vec::new()));
    writer.consider(pod("p"));
    for version in ["1", "2"] {
        dispatch(&mut writer, Some(version));
        writer.consider(pod("p"));
        assert_eq!(
            dispatch(&mut writer, Some("9")),
            [],
            "a request is under way"
        );
        answer(&mut writer, pod("p"));
        dispatch(&mut writer, Some(version));
        assert_eq!(writer.backlog(), 0, "the watch has not yet shown the patch");
        writer.observe(&changed);
    }
    assert_eq!(dispatch(&mut writer, None), [pod("p")]);
    writer.observe(&changed);
    assert_eq!(writer.backlog(), 0);
}

#[tokio::test]
async fn a_version_that_a_new_list_brings_back_is_patched_again() {
    let mut writer = writer(8);
    writer.consider(pod("p"));
    dispatch(&mut writer, Some("1"));
    answer(&mut writer, pod("p"));
    writer.observe(&ClusterChange::Pod(Change::Listed(Vec::new())));
    dispatch(&mut writer, Some("1"));
    assert_eq!(writer.requests.len(), 1);
}

#[tokio::test]
async fn other_kinds_wait_for_pods_and_leave_them_half_of_the_slots() {
    let mut writer = writer(4);
    let other = |name: &str| ObjectId::new::<Service>(ObjectKey::new("a", name));
    for object in [other("1"), other("2"), other("3"), pod("1")] {
        writer.consider(object);
    }
    assert_eq!(dispatch(&mut writer, Some("1")), [pod("1"), other("1")]);
    writer.consider(pod("2"));
    assert_eq!(dispatch(&mut writer, Some("1")), [pod("2")]);
}

#[tokio::test]
async fn a_fail_over_passes_waiting_pods_and_leaves_them_half_of_the_slots() {
    let mut writer = writer(4);
    let address = |name: &str| ObjectId::new::<EgressIp>(ObjectKey::cluster_scoped(name));
    for object in ["1", "2", "3"]
        .map(pod)
        .into_iter()
        .chain(["1", "2", "3"].map(address))
    {
        writer.consider(object);
    }
    let first = [address("1"), address("2"), pod("1"), pod("2")];
    assert_eq!(dispatch(&mut writer, Some("1")), first);
}
