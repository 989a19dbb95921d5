//! What a change of one Service costs a node in shared gateway mode.

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Lab, OVNKUBE, Options, Uplink};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Families, Kind, eventually_eq};
use serde_json::json;

/// Not the agent's, so replacing the whole flow table would remove it.
const MARKER_FLOW: &str = "table=99,priority=1,udp,tp_dst=31999";

#[test]
fn a_service_change_sends_only_its_flows_and_no_rule_waits_for_them_central_only() -> Result<()> {
    // The gateway is on the second NIC, so that the agent still reaches the API server while
    // ovs-vswitchd is paused.
    let flags = [
        "--gateway-interface=br-tunnel",
        "--gateway-nexthop=172.19.0.1",
    ];
    let lab = Lab::start(Options {
        families: Families::V4,
        nodes: 1,
        kubelets: false,
        uplink: Uplink::Nic,
        second_nic: true,
        tunnel_bridge: true,
        flags: flags.map(|flag| format!("n1:{flag}")).into(),
        ..Options::default()
    })?;
    let (api, node) = (lab.api()?, lab.host("n1"));
    let key = |port: u16| format!("default/port{port}");
    let create = |port: u16| {
        let spec = json!({"spec": {"type": "NodePort", "ports": [{"port": 80, "nodePort": port}]}});
        api.create(&objects::named(Kind::SERVICE, &key(port)).with(spec))
    };
    let expect_ports = |listing: &str, ports: &str| {
        let script = format!("{listing} | grep -ow '31[0-9][0-9][0-9]' | sort -u | xargs");
        eventually_eq(listing, ports, || node.sh(&script))
    };
    let rules = "nft list map inet ovnkube-rs-gateway ports4";
    let flows = "ovs-ofctl -O OpenFlow13 --no-stats dump-flows br-tunnel";

    create(31_001)?;
    expect_ports(flows, "31001")?;
    node.sh(&format!(
        "ovs-ofctl add-flow br-tunnel {MARKER_FLOW},actions=drop"
    ))?;

    let vswitchd = node.daemon("ovs-vswitchd");
    vswitchd.pause()?;
    create(31_002)?;
    expect_ports(rules, "31001 31002")?;
    // The write of the flows for port 31002 now hangs.
    create(31_003)?;
    api.delete(Kind::SERVICE, &key(31_001))?;
    expect_ports(rules, "31002 31003")?;
    vswitchd.resume()?;
    expect_ports(flows, "31002 31003 31999")?;

    // The agent's own deletion does not make it compare the whole table either.
    create(31_004)?;
    expect_ports(flows, "31002 31003 31004 31999")?;
    let log = node.daemon(OVNKUBE).log()?;
    ensure!(!log.contains("the flows of bridge"), "{log}");

    // Another program's deletion does.
    node.sh("ovs-ofctl del-flows br-tunnel tcp,tp_dst=31002")?;
    expect_ports(flows, "31002 31003 31004")
}
