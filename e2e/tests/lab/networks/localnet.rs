//! Localnet networks, on the gateway bridge and on one of their own.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::eventually;
use ovnkube_e2e::lab::{Lab, PORT, Protocol};
use serde_json::json;

use super::{Scene, addresses, ensure_connected, ensure_unanswered, link};

#[test]
fn the_gateway_bridge_switches_tagged_and_untagged_frames() -> Result<()> {
    let lab = Lab::shared()?;
    let scene = Scene::new(&lab, "localnet")?;
    let on_vlan = |id: u16| json!({"topology": "localnet", "physicalNetworkName": "physnet", "vlanID": id, "subnets": "10.55.0.0/24,fd55::/64"});
    scene.define("tagged", on_vlan(30))?;
    scene.define("other", on_vlan(31))?;
    scene.define(
        "untagged",
        json!({"topology": "localnet", "physicalNetworkName": "physnet"}),
    )?;
    let beside_nodes = json!({"name": "untagged", "ips": ["172.18.0.231/24", "fd00:18::231/64"]});
    let on_other = json!({"name": "other", "ips": ["10.55.0.99/24", "fd55::99/64"]});
    let [a, b, c] = scene.namespace.run([
        scene.pod("a", "n1", json!([{"name": "tagged"}, beside_nodes])),
        scene.pod("b", "n2", json!("tagged")),
        scene.pod("c", "n1", json!([on_other])),
    ])?;

    ensure_connected((&a, "net1"), (&b, "net1"))?;
    let learned = lab.host("n1").sh("ovs-appctl fdb/show br-ex")?;
    let mac = link(&b, "net1")?["address"].take();
    let has_tag = |line: &str| matches!(Vec::from_iter(line.split_whitespace())[..], [_, "30", it, _] if mac == it);
    ensure!(
        learned.lines().any(has_tag),
        "{mac} is not on VLAN 30: {learned}"
    );
    ensure_unanswered(
        &c.netns,
        [addresses(&a, "net1")?, addresses(&b, "net1")?].concat(),
    )?;

    // A pod of the default network leaves with its node's address.
    let clients = [
        (lab.host("ext").netns()?, "ext"),
        (lab.host("n1").netns()?, "n1"),
        (c.netns.clone(), "n1"),
        (b.netns.clone(), "n2"),
    ];
    for (client, host) in clients {
        for (to, from) in addresses(&a, "net2")?
            .into_iter()
            .zip(lab.addresses(&lab.host(host))?)
        {
            let answer = client.reach(Protocol::Tcp, (to, PORT))?;
            assert_eq!((answer.server.as_str(), answer.client), ("a", from));
        }
    }
    // A neighbour that only ever answers is learned too, or all that it is sent would be flooded.
    let (node, mac) = (lab.host("n1"), link(&a, "net2")?["address"].take());
    let mac = mac.as_str().context("the interface has no MAC")?;
    for ip in addresses(&a, "net2")? {
        node.sh(&format!(
            "ovs-appctl fdb/flush br-ex; ip neighbour flush {ip}"
        ))?;
        node.netns()?.reach(Protocol::Tcp, (ip, PORT))?;
        eventually("the MAC to be learned", || {
            node.sh(&format!("ovs-appctl fdb/show br-ex | grep {mac}"))
        })?;
    }
    // The router's frames to the uplink take another path while the bridge is shared.
    scene.namespace.ensure_new_service_works("beside", "c")
}

#[test]
fn a_localnet_uses_the_bridge_that_the_operator_maps_central_only() -> Result<()> {
    let lab = Lab::shared()?;
    let (scene, node) = (Scene::new(&lab, "mapped")?, lab.host("n2"));
    let key = "Open_vSwitch . external_ids:ovn-bridge-mappings";
    node.sh(&format!(
        "ovs-vsctl --may-exist add-br br-side -- set Bridge br-side \
            datapath_type=$(ovs-vsctl get Bridge br-int datapath_type)
        ovs-vsctl set {key}='\"side:br-side,physnet:br-ex\"'
        ip address replace 10.57.0.1/24 dev br-side; ip link set br-side up"
    ))?;
    let settings = json!({
        "topology": "localnet", "physicalNetworkName": "side",
        "subnets": "10.57.0.0/24", "excludeSubnets": "10.57.0.0/29",
    });
    scene.define("side", settings)?;
    let [pod] = scene.namespace.run([scene.pod("a", "n2", json!("side"))])?;
    let own = addresses(&pod, "net1")?;
    assert!(own[0] > IpAddr::from([10, 57, 0, 7]), "{own:?}");
    eventually("a ping", || {
        pod.netns.sh("ping -I net1 -c 1 -W 1 10.57.0.1")
    })?;
    let mappings = node.sh(&format!("ovs-vsctl get {key}"))?;
    assert_eq!(mappings, "\"side:br-side,physnet:br-ex\"");
    let undo = format!("ovs-vsctl set {key}='\"physnet:br-ex\"' -- del-br br-side");
    node.sh(&undo).map(drop)
}
