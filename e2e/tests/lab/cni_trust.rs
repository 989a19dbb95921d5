//! ADD for a pod whose annotation the controller has not confirmed.

use anyhow::Result;
use ovnkube_e2e::lab::OVNKUBE;
use ovnkube_e2e::workload::POD_NETWORKS;
use ovnkube_e2e::{Kind, eventually};
use serde_json::json;

use crate::cni_runtime::{BarePod, idle_bare_lab, reach};

#[test]
fn only_the_addresses_of_the_pods_own_port_are_set_up_central_only() -> Result<()> {
    let lab = idle_bare_lab()?;
    let (api, namespace) = (lab.api()?, lab.namespace("trust")?);
    let (pod, key) = (
        BarePod::create(&lab, &namespace, "a", "n1")?,
        namespace.key("a"),
    );
    let own = api.wait_for_annotation(Kind::POD, &key, POD_NETWORKS)?;
    // Stop the controller, which would undo each of the changes below.
    lab.host("cp").daemon(OVNKUBE).stop()?;
    let fails = |words: &str, seconds: u8| {
        eventually(words, || {
            let outcome = pod
                .call("ADD", json!({"addTimeoutSeconds": seconds}))?
                .fails(11, words);
            pod.del().and(outcome)
        })
    };

    let mut forged = own.clone();
    forged["default"]["ip_addresses"][0] = "10.128.1.77/23".into();
    api.annotate(Kind::POD, &key, POD_NETWORKS, Some(&forged.to_string()))?;
    fails("has not given the pod an address", 1)?;

    api.patch_status(Kind::POD, &key, &json!({"conditions": null}))?;
    fails("are unconfirmed: its logical port has others", 60)?;

    // Go ovnkube's controller leaves a pod like this: correctly annotated, but not confirmed.
    api.annotate(Kind::POD, &key, POD_NETWORKS, Some(&own.to_string()))?;
    reach(&pod, &eventually("ADD to succeed", || pod.add())?)?;

    let waiting = BarePod::create(&lab, &namespace, "waiting", "n1")?;
    let uid = waiting.object["metadata"]["uid"]
        .as_str()
        .unwrap_or_default();
    let message = format!("the subnet is full; pod UID {uid}");
    let refusal =
        json!({"type": "k8s.ovn.org/AddressesAssigned", "status": "False", "message": message});
    api.patch_status(
        Kind::POD,
        &namespace.key("waiting"),
        &json!({"conditions": [refusal]}),
    )?;
    eventually("the controller's own words", || {
        let add = waiting.call("ADD", json!({"addTimeoutSeconds": 1}))?;
        add.fails(11, "the pod gets no address: the subnet is full")
    })
}
