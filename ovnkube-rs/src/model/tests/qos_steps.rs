//! Changes to multicast, EgressQoS and NetworkQoS, for the property test.

use proptest::prelude::*;
use serde_json::json;

use super::{Step, selectors};
use crate::fixtures::objects::{annotated, object, with_spec};

pub fn multicast_and_qos() -> impl Strategy<Value = Step> {
    let namespace = prop::sample::select(vec!["a", "b"]);
    let name = prop::sample::select(vec!["default", "other"]);
    (namespace, name, selectors(), selectors(), 0..8).prop_map(|(namespace, name, pods, peers, choice)| {
        let key = format!("{namespace}/{name}");
        match choice {
            0 => Step::Delete("EgressQoS", key),
            1 => Step::Delete("NetworkQoS", key),
            2 | 3 => {
                let spec = json!({"egress": [{"dscp": choice, "podSelector": pods}]});
                Step::Put(with_spec("EgressQoS", &key, spec))
            }
            4 | 5 => {
                let rule = json!({"dscp": choice, "classifier": {"to": [{"namespaceSelector": peers}]}});
                let spec = json!({"priority": 1, "podSelector": pods, "egress": [rule]});
                Step::Put(with_spec("NetworkQoS", &key, spec))
            }
            _ => Step::Put(annotated(object("Namespace", namespace), "k8s.ovn.org/multicast-enabled", true)),
        }
    })
}
