//! Changes to EgressIPs, EgressServices and their nodes, for the property test.

use proptest::prelude::*;
use serde_json::json;

use super::{Step, selectors};
use crate::fixtures::objects::{endpoint_slice, service, with_spec};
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

/// EgressServices in a namespace that may have a primary network.
pub fn tenant_services() -> impl Strategy<Value = Step> {
    let spec = prop::sample::select(vec![
        json!({}),
        json!({"network": "100"}),
        json!({"sourceIPBy": "Network"}),
        json!({"sourceIPBy": "Network", "network": "100"}),
    ]);
    (spec, 0..3, 3..6, 0..8).prop_map(|(spec, node, host, choice)| match choice {
        0 => Step::Delete("EgressService", "b/mail".to_owned()),
        1 => {
            let endpoints = json!([{"addresses": [format!("10.0.{node}.{host}")]}]);
            Step::Put(endpoint_slice("b/mail1", "mail", endpoints))
        }
        2..=4 => {
            let mut balancer = service("b/mail", "172.30.0.25");
            balancer["spec"]["type"] = "LoadBalancer".into();
            balancer["spec"]["selector"] = json!((choice > 2).then(|| json!({"app": "x"})));
            balancer["status"]["loadBalancer"] = json!({"ingress": [{"ip": "198.51.100.8"}]});
            Step::Put(balancer)
        }
        _ => {
            let mut object = with_spec("EgressService", "b/mail", spec);
            object["status"]["host"] = format!("node{node}").into();
            Step::Put(object)
        }
    })
}
