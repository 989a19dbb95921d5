use serde::Deserialize;

use super::*;
use crate::fixtures::objects::pod;
use crate::networks::{NetworkId, Subject};
use crate::objects::Pod;

/// The warnings, and the Events that they would publish.
fn unpublished() -> (Warnings, impl FnMut() -> Vec<String>) {
    let (outbox, mut inbox) = mpsc::channel(BACKLOG);
    let warnings = Warnings {
        active: HashMap::default(),
        outbox,
        _publisher: AbortOnDropHandle::new(tokio::spawn(async {})),
    };
    (warnings, move || {
        let events = std::iter::from_fn(|| inbox.try_recv().ok());
        events.map(|warning| warning.message).collect()
    })
}

fn about(key: &str, reason: &'static str, message: &str) -> (Owner, Warning) {
    let pod = Pod::deserialize(pod(key, "node0")).unwrap();
    (
        Owner {
            network: NetworkId::DEFAULT,
            subject: Subject::Pod(pod.key.clone()),
        },
        Warning::about(&pod, reason, message),
    )
}

#[tokio::test]
async fn a_problem_gives_one_event_while_it_lasts_and_another_if_it_returns() {
    let (mut warnings, mut events) = unpublished();
    let (owner, full) = about("a/p", "Full", "full");
    for _ in 0..2 {
        warnings.replace(&owner, vec![full.clone()], true);
        warnings.replace(&owner, vec![full.clone()], true);
        assert_eq!(events(), ["full"]);
        warnings.replace(&owner, Vec::new(), true);
        assert!(warnings.active.is_empty());
    }
}

#[tokio::test]
async fn a_refusal_stands_until_its_owner_is_in_sync_however_it_is_worded() {
    let (mut warnings, mut events) = unpublished();
    for (message, in_sync) in [("first", false), ("second", true), ("third", false)] {
        let (owner, refusal) = about("a/p", "Refused", message);
        warnings.add(&owner, refusal);
        warnings.replace(&owner, Vec::new(), in_sync);
    }
    assert_eq!(events(), ["first", "third"]);
}

#[tokio::test]
async fn a_reason_counts_once_for_each_object() {
    let (mut warnings, _) = unpublished();
    for key in ["a/p", "a/q"] {
        let [(owner, first), (_, second)] = ["one", "two"].map(|text| about(key, "Bad", text));
        warnings.replace(&owner, vec![first, second], true);
    }
    assert_eq!(Vec::from_iter(warnings.reasons()), ["Bad", "Bad"]);
}
