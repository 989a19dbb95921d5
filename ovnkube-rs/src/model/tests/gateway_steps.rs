//! Changes to AdminPolicyBasedExternalRoutes and their gateway pods, for the property test.

use proptest::prelude::*;
use serde_json::json;

use super::{Step, selectors};
use crate::fixtures::objects::{labelled, pod, with_spec};

const KIND: &str = "AdminPolicyBasedExternalRoute";

pub fn external_gateways() -> impl Strategy<Value = Step> {
    // Among them are node0's own address, one on no node's network, and a pod's.
    let address = prop::sample::select(vec![
        "172.18.0.4",
        "172.18.0.10",
        "192.0.2.1",
        "fd00:18::4",
        "10.0.0.3",
    ]);
    let namespace = prop::sample::select(vec!["a", "b"]);
    (0..2, namespace, address, selectors(), selectors(), any::<bool>(), 0..9).prop_map(
        |(index, namespace, address, from, gateways, bfd, choice)| {
            let (name, gateway) = (format!("r{index}"), format!("{namespace}/gateway{index}"));
            match choice {
                0 => Step::Delete(KIND, name),
                1 => Step::Delete("Pod", gateway),
                2 => Step::Edit("Pod", gateway, vec!["status", "conditions"], json!([])),
                3 | 4 => {
                    let mut pod = labelled(pod(&gateway, "node0"), json!({"app": "x"}));
                    pod["spec"]["hostNetwork"] = true.into();
                    pod["status"] = json!({"podIP": address, "conditions": [{"type": "Ready", "status": "True"}]});
                    Step::Put(pod)
                }
                _ => {
                    let hops = json!({
                        "static": Vec::from_iter((choice > 5).then(|| json!({"ip": address, "bfdEnabled": bfd}))),
                        "dynamic": [{"namespaceSelector": gateways, "podSelector": {}, "bfdEnabled": !bfd}],
                    });
                    Step::Put(with_spec(KIND, &name, json!({"from": {"namespaceSelector": from}, "nextHops": hops})))
                }
            }
        },
    )
}
