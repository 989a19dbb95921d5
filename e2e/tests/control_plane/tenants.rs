//! What a user with rights in one namespace can write on a Pod.

use anyhow::Result;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Kind, eventually_eq, members};
use serde_json::{Value, json};

use crate::expect::{POD_NETWORKS, add_pod, addresses_of};
use crate::sample_cluster::one_ipv4_node;

fn port_of(plane: &ControlPlane, name: &str) -> Result<Value> {
    Ok(plane.ovn.dump()?.row("Logical_Switch_Port", name)?["addresses"].clone())
}

#[test]
fn a_copy_of_a_pod_gets_fresh_addresses_and_an_edit_is_undone() -> Result<()> {
    let mut plane = one_ipv4_node()?;
    let (api, original) = (plane.api.clone(), "default/original");
    let mut controller = plane.start_controller(&[])?;
    let own = add_pod(&plane, original, "node0")?;
    let mut stored = api.get(Kind::POD, original)?;
    let conditions = members(&stored["status"]["conditions"]);
    assert_eq!(conditions[0]["type"], "k8s.ovn.org/AddressesAssigned");

    // The copy sorts before the original, and no logical port shows which of them owns the address.
    controller.kill()?;
    plane.databases.replace_nb(None)?;
    let backup = json!({
        "metadata": {"annotations": stored["metadata"]["annotations"].take()},
        "status": stored["status"].take(),
    });
    api.create(&objects::pod("default/copy", "node0").with(backup))?;
    let routers_mac =
        json!({"default": {"ip_addresses": ["10.128.0.9/23"], "mac_address": "0a:58:0a:80:00:01"}});
    api.annotate(
        Kind::POD,
        original,
        POD_NETWORKS,
        Some(&routers_mac.to_string()),
    )?;
    controller.restart()?;

    eventually_eq("fresh addresses", ["10.128.0.4"], || {
        addresses_of(&plane, "default/copy")
    })?;
    eventually_eq("the edit to be undone", own, || {
        addresses_of(&plane, original)
    })?;
    assert_eq!(
        port_of(&plane, "default_original")?,
        "0a:58:0a:80:00:03 10.128.0.3"
    );
    assert_eq!(
        port_of(&plane, "default_copy")?,
        "0a:58:0a:80:00:04 10.128.0.4"
    );
    Ok(())
}
