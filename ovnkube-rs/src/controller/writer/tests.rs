//! Which requests are started, and when. These tests never yield, so none is sent.

use std::cell::RefCell;
use std::convert::Infallible;
use std::future::pending;

use serde_json::Value;

use super::*;

fn writer(concurrency: usize) -> Writer {
    type Answer = Result<http::Response<kube::client::Body>, Infallible>;
    let nowhere = tower::service_fn(|_: http::Request<kube::client::Body>| pending::<Answer>());
    Writer::new(Api::new(kube::Client::new(nowhere, "default")), concurrency)
}

fn pod(name: &str) -> Subject {
    Subject::Pod(ObjectKey::new("a", name))
}

/// Dispatches with every object at `version`, and returns the owners that were looked at.
fn dispatch(writer: &mut Writer, version: Option<&str>) -> Vec<Subject> {
    let asked = RefCell::new(Vec::new());
    writer.dispatch(|owner| {
        asked.borrow_mut().push(owner.clone());
        Some(Patch {
            path: String::new(),
            resource_version: version?.into(),
            body: Value::Null,
        })
    });
    asked.into_inner()
}

/// The one request under way succeeds.
fn answer(writer: &mut Writer, owner: Subject) {
    assert_eq!(std::mem::take(&mut writer.requests).len(), 1);
    writer.handle_reply(owner, Ok(()));
}

#[tokio::test]
async fn nodes_go_first_and_only_so_many_requests_are_under_way() {
    let mut writer = writer(2);
    let node = Subject::Node("node0".into());
    for owner in [pod("1"), pod("2"), pod("1"), node.clone()] {
        writer.consider(owner);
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
