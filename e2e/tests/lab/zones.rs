//! Moving a running cluster into zones, and what one zone's trouble means for the others.
//! Everything else about zones is shown by running the other tests with `$OVNKUBE_LAB_ZONES`.

use std::net::IpAddr;

use anyhow::Result;
use ovnkube_e2e::lab::{Host, Lab, OVNKUBE, Options, Ping, Pod, Protocol, Role};

use crate::pods::assert_full_mesh;

const STACK: [&str; 3] = ["ovn-northd", "nb", "sb"];

fn change_role(lab: &Lab, host: &Host, role: Role) -> Result<()> {
    host.daemon(OVNKUBE).stop()?;
    lab.start_product(host, role, &["--enable-interconnect"])?;
    match role {
        Role::Node | Role::Zone => host.wait_for_agent(),
        Role::Master | Role::ClusterManager => Ok(()),
    }
}

fn assert_all_works(pods: &[Pod], service: &[IpAddr]) -> Result<()> {
    assert_full_mesh(pods)?;
    for (pod, &address) in pods
        .iter()
        .flat_map(|pod| service.iter().map(move |address| (pod, address)))
    {
        assert_eq!(pod.netns.reach(Protocol::Tcp, (address, 80))?.server, "c");
    }
    Ok(())
}

/// The steps of `docs/zones.md`.
#[test]
fn a_cluster_moves_into_zones_node_by_node_and_then_survives_the_loss_of_one() -> Result<()> {
    let lab = Lab::start(Options {
        nodes: 3,
        kubelets: false,
        zones: false,
        ..Options::default()
    })?;
    let (cp, nodes) = (lab.host("cp"), lab.nodes());
    let ns = lab.namespace("zones")?;
    let pods = ns.run([ns.pod("a", "n1"), ns.pod("b", "n2"), ns.pod("c", "n3")])?;
    let service = ns.expose(&ns.service("c"))?;
    assert_all_works(&pods, &service)?;
    // Pings between the two pods that are not on node `index`.
    let ping_without =
        |index: usize| Ping::start(&pods[(index + 1) % 3].netns, pods[(index + 2) % 3].ips[0]);

    let ping = ping_without(0)?;
    change_role(&lab, &cp, Role::Master)?;
    nodes
        .iter()
        .try_for_each(|node| change_role(&lab, node, Role::Node))?;
    ns.ensure_new_service_works("while-central", "c")?;
    assert_eq!(ping.loss()?.packets, 0, "turning interconnect on");

    // Until the last has moved, the central databases are a zone of several nodes.
    for (index, node) in nodes.iter().enumerate() {
        let (others, moving) = (ping_without(index)?, ping_without(index + 1)?);
        lab.start_databases(node)?;
        change_role(&lab, node, Role::Zone)?;
        ns.run([ns.pod(&format!("after-{index}"), node.name())])?;
        assert_all_works(&pods, &service)?;
        println!("moving {}: {:?}", node.name(), moving.loss()?);
        assert_eq!(others.loss()?.packets, 0, "moving {}", node.name());
    }
    change_role(&lab, &cp, Role::ClusterManager)?;
    STACK
        .iter()
        .try_for_each(|daemon| cp.daemon(daemon).remove())?;

    let others = ping_without(2)?;
    STACK
        .iter()
        .try_for_each(|daemon| nodes[2].daemon(daemon).remove())?;
    assert_full_mesh(&pods)?;
    assert_eq!(others.loss()?.packets, 0, "stopping a third zone");
    ns.run([ns.pod("while-down", "n1")])?;

    let others = ping_without(2)?;
    nodes[2].sh("rm /var/lib/ovn/*.db")?;
    lab.start_databases(&nodes[2])?;
    ns.run([ns.pod("after-wipe", "n3")])?;
    assert_all_works(&pods, &service)?;
    assert_eq!(others.loss()?.packets, 0, "wiping a third zone");
    Ok(())
}
