//! Changes to EgressIPs, EgressServices and their nodes, for the property test.

use proptest::prelude::*;
use serde_json::json;

use super::{Step, selectors};
use crate::fixtures::objects::with_spec;
use crate::objects::egress_node::ASSIGNABLE_LABEL;

pub fn egress() -> impl Strategy<Value = Step> {
    let address = prop::sample::select(vec!["172.18.0.100", "192.0.2.100", "fd00:18::100"]);
    (0..2, 0..3, address, selectors(), selectors(), 0..12).prop_map(
        |(index, node, address, namespaces, pods, choice)| {
            let (name, service, node) = (format!("e{index}"), format!("a/s{index}"), format!("node{node}"));
            match choice {
                0 => Step::Delete("EgressIP", name),
                1 => Step::Delete("EgressService", service),
                2..=4 => Step::Edit("Node", node, vec!["metadata", "labels", ASSIGNABLE_LABEL], "".into()),
                5 => {
                    let mut object = with_spec("EgressService", &service, json!({}));
                    object["status"]["host"] = node.into();
                    Step::Put(object)
                }
                6 => {
                    let ingress = json!({"ingress": [{"ip": "198.51.100.7"}]});
                    Step::Edit("Service", service, vec!["status", "loadBalancer"], ingress)
                }
                7 => Step::Edit("Service", service, vec!["spec", "type"], "LoadBalancer".into()),
                _ => {
                    let spec = json!({"egressIPs": [address], "namespaceSelector": namespaces, "podSelector": pods});
                    let mut object = with_spec("EgressIP", &name, spec);
                    object["status"]["items"] = json!([{"egressIP": address, "node": node}]);
                    Step::Put(object)
                }
            }
        },
    )
}
