//! A gateway through restarts, damage and changes to its network.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use ovnkube_e2e::lab::{Datapath, Host, OVNKUBE, PORT, Protocol};
use ovnkube_e2e::{Kind, eventually, repaired};
use serde_json::json;

use super::scene::{PodOrHost, Scene, Service};
use super::take_over;

fn gateway_bridge(node: &Host) -> Result<String> {
    let mapping = node.sh("ovs-vsctl get Open_vSwitch . external_ids:ovn-bridge-mappings")?;
    Ok(mapping
        .trim()
        .trim_matches('"')
        .trim_start_matches("physnet:")
        .to_owned())
}

/// Traffic that needs the flows, the routes and the rules of n1.
fn ensure_served(scene: &Scene, service: &Service) -> Result<()> {
    let Scene {
        client,
        near,
        n1,
        ext,
        ..
    } = scene;
    ext.reaches(near, &service.external_frontends(scene)?)?;
    n1.reaches(
        near,
        &[service.cluster_ips.clone(), service.node_port(n1)?].concat(),
    )?;
    client.reaches_as(Some(&n1.ips), ext, &ext.at(PORT))
}

pub fn flows_and_rules_return(scene: &Scene) -> Result<()> {
    let (node, service) = (
        scene.host(&scene.n1),
        scene.service("mended", json!({}), &[&scene.near])?,
    );
    ensure_served(scene, &service)?;
    let bridge = gateway_bridge(&node)?;
    let state = || {
        node.sh(&format!(
            "ovs-ofctl -O OpenFlow13 --no-stats --no-names dump-flows {bridge} | grep -c .
             nft --stateless list table inet ovnkube-rs-gateway | sort
             ip route show 172.30.0.0/16; ip -6 route show fd00:172:30::/112"
        ))
    };
    // The earlier checks' last changes may still be on their way.
    let mut last = String::new();
    let before = eventually("the node to come to rest", || {
        thread::sleep(Duration::from_secs(1));
        ensure!(
            std::mem::replace(&mut last, state()?) == last,
            "it is still changing"
        );
        Ok(last.clone())
    })?;
    let no_flows = format!("ovs-ofctl del-flows {bridge}");
    for damage in [
        // The damage is done twice, since a periodic check could explain one repair.
        &no_flows,
        &no_flows,
        "nft delete table inet ovnkube-rs-gateway",
        "nft flush chain inet ovnkube-rs-gateway frontends",
        // The chain is flushed again while the agent is still restoring the table.
        "nft delete table inet ovnkube-rs-gateway
         timeout 45 sh -c 'until nft flush chain inet ovnkube-rs-gateway frontends; do :; done'",
        "ip route flush 172.30.0.0/16; ip -6 route flush fd00:172:30::/112",
    ] {
        node.sh(damage)?;
        repaired(damage, before.as_str(), state)?;
        ensure_served(scene, &service).with_context(|| format!("after {damage}"))?;
    }
    node.daemon("ovs-vswitchd").restart()?;
    repaired("a restart of ovs-vswitchd", before, state)?;
    ensure_served(scene, &service)
}

/// Each call is tried once: it may be delayed by a lost packet, but not reset.
pub fn the_first_connection_needs_no_known_neighbour(scene: &Scene) -> Result<()> {
    let Scene {
        lab, near, n1, ext, ..
    } = scene;
    let service = scene.service("cold", json!({}), &[near])?;
    ext.reaches(near, &service.external_frontends(scene)?)?;
    let ovn = lab.ovn_of(&n1.name);
    let forget = || {
        ovn.sbctl(&["--all", "destroy", "MAC_Binding"])?;
        ovn.nbctl(&["--wait=hv", "sync"])
    };
    for to in service.external_frontends(scene)? {
        forget()?;
        ext.netns.ask(Protocol::Tcp, to)?;
    }

    forget()?;
    ext.ips.iter().try_for_each(|ip| {
        eventually(&format!("{ip} to be known with no traffic"), || {
            let filter = [
                format!("ip=\"{ip}\""),
                format!("logical_port=rtoe-GR_{}", n1.name),
            ];
            ensure!(
                !ovn.sbctl(&["find", "MAC_Binding", &filter[0], &filter[1]])?
                    .trim()
                    .is_empty()
            );
            Ok(())
        })
    })
}

pub fn a_late_node_serves_what_was_there_before(scene: &Scene) -> Result<()> {
    let Scene {
        lab, ns, near, ext, ..
    } = scene;
    let plain = scene.service("early", json!({}), &[near])?;
    let hinted = scene.service("early-hinted", json!({}), &[])?;
    let hint = json!({"hints": {"forZones": [{"name": "east"}]}});
    scene.set_slice(&hinted, "a", &[near.endpoint(hint.clone())])?;
    near.reaches(near, &hinted.cluster_ips)?;

    let node = lab.add_node()?;
    let [late] = ns
        .run([ns.pod("late", node.name())])?
        .map(PodOrHost::of_pod);
    scene.set_backends(&plain, &[&late])?;
    scene.set_slice(&hinted, "a", &[late.endpoint(hint)])?;
    late.reaches(
        &late,
        &[plain.cluster_ips.clone(), hinted.cluster_ips].concat(),
    )?;
    let host = PodOrHost::of_host(lab, node.name())?;
    ext.reaches(&host, &host.at(PORT))?;
    ext.reaches(&late, &plain.node_port(&host)?)?;
    near.reaches_as(Some(&near.ips), &late, &late.at(PORT))?;
    late.reaches_as(Some(&late.ips), near, &near.at(PORT))?;

    // A deleted node's rows are removed, and ovn-northd keeps committing.
    node.daemon(OVNKUBE).remove()?;
    node.daemon("ovn-controller").remove()?;
    scene.api.delete(Kind::NODE, node.name())?;
    scene.set_backends(&plain, &[near])?;
    ensure_served(scene, &plain)?;
    eventually("the node's rows to go", || {
        let tables = [
            "Logical_Router",
            "Logical_Switch",
            "Logical_Switch_Port",
            "Static_MAC_Binding",
            "NAT",
            "Load_Balancer",
        ];
        for table in tables {
            let rows = lab.ovn_of("n1").nbctl(&["list", table])?;
            ensure!(
                !rows.contains("_n3") && !rows.contains("172.18.0.13"),
                "{table} still has them"
            );
        }
        Ok(())
    })
}

pub fn a_restarted_agent_drops_nothing(scene: &Scene) -> Result<()> {
    let Scene {
        lab,
        client,
        near,
        n1,
        ext,
        ..
    } = scene;
    let service = scene.service("steady", json!({}), &[near])?;
    ensure_served(scene, &service)?;
    let (node, api_server) = (scene.host(n1), lab.host("cp").daemon("kube-apiserver"));
    let calls = [
        (ext, service.node_port(n1)?[0]),
        (n1, service.node_port(n1)?[0]),
        (client, ext.at(PORT)[0]),
    ];
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        let traffic = scope.spawn(|| {
            let mut calls = calls
                .iter()
                .cycle()
                .take(15_000)
                .take_while(|_| !done.load(Ordering::Relaxed));
            calls.try_for_each(|(party, to)| {
                thread::sleep(Duration::from_millis(10));
                party.netns.ask(Protocol::Udp, *to).map(drop)
            })
        });
        let restart = || {
            api_server.pause()?;
            node.daemon(OVNKUBE).kill()?;
            node.sh("ovs-vsctl remove Open_vSwitch . external_ids ovn-openflow-probe-interval")?;
            node.daemon(OVNKUBE).restart()?;
            // A restored setting shows that the new agent works without the API server.
            node.sh("ovs-vsctl --timeout=120 wait-until Open_vSwitch . external_ids:ovn-openflow-probe-interval=0")?;
            api_server.resume()?;
            ensure_served(scene, &scene.service("after-restart", json!({}), &[near])?)
        };
        let restarted = restart();
        done.store(true, Ordering::Relaxed);
        restarted.and(
            traffic
                .join()
                .map_err(|_| anyhow!("the traffic panicked"))?,
        )
    })
}

pub fn the_next_hops_new_mac_is_learnt(scene: &Scene) -> Result<()> {
    let Scene {
        client,
        far,
        ext,
        internet,
        ..
    } = scene;
    // The MAC changes with no gratuitous ARP, as when a router is replaced.
    ext.netns.sh("ip link set eth0 address 02:18:00:00:01:01")?;
    [client, far].into_iter().try_for_each(|pod| {
        eventually("a ping through the new router", || {
            pod.netns
                .sh(&format!("ping -c1 -W1 {}", internet[0]))
                .map(drop)
        })
    })
}

/// n2's gateway bridge gets a trunk to a second bridge, which stands for a switch's access port.
pub fn a_given_next_hop_and_vlan_are_used(scene: &Scene) -> Result<()> {
    let Scene {
        far, n2, cp, ext, ..
    } = scene;
    let node = scene.host(n2);
    let service = scene.service("tagged", json!({}), &[far])?;
    node.daemon(OVNKUBE).kill()?;
    node.sh("
        ip link add trunk up type veth peer name wire
        ip link set wire up
        ovs-vsctl del-port eth0 -- add-port br-ex trunk -- add-br br-wire -- set Bridge br-wire datapath_type=netdev
        ovs-vsctl add-port br-wire wire trunks=100 -- add-port br-wire eth0 tag=100
        ovs-ofctl del-flows br-ex")?;
    let next_hop = format!("--gateway-nexthop={}", cp.ips[0]);
    node.daemon(OVNKUBE).restart_with(&[
        "--gateway-interface=trunk",
        "--gateway-vlanid=100",
        &next_hop,
    ])?;

    far.reaches_as(Some(&n2.ips), ext, &ext.at(PORT))?;
    ext.reaches(far, &service.node_port(n2)?)?;
    n2.reaches(far, &service.cluster_ips)?;
    scene.client.reaches(far, &far.at(PORT))?;
    // Only the given next hop has this address.
    cp.netns.sh("ip address add 192.0.2.1/32 dev lo")?;
    eventually("a ping through the given next hop", || {
        far.netns.sh("ping -c1 -W1 192.0.2.1").map(drop)
    })
}

pub fn a_new_address_is_followed(scene: &Scene) -> Result<()> {
    let Scene {
        api,
        client,
        near,
        far,
        n1,
        ext,
        ..
    } = scene;
    let service = scene.service("moved", json!({}), &[near])?;
    let address: IpAddr = "172.18.0.111".parse()?;
    let moved = PodOrHost {
        ips: vec![address],
        ..n1.clone()
    };
    let node = scene.host(n1);

    // As a second address, it has the node ports and can be a backend.
    node.sh(&format!("sysctl -qw net.ipv4.conf.br-ex.promote_secondaries=1; ip address add {address}/24 dev br-ex"))?;
    let server = scene.lab.serve_at(&node, "second", &moved.at(PORT))?;
    let on_second = scene.service("on-second", json!({}), &[&moved])?;
    for caller in [ext, &scene.n2, far] {
        caller.reaches(near, &service.node_port(&moved)?)?;
    }
    n1.reaches(&moved, &on_second.cluster_ips)?;
    server.remove()?;

    node.sh(&format!("ip address delete {}/24 dev br-ex", n1.ips[0]))?;
    client.reaches_as(Some(&moved.ips), ext, &ext.at(PORT))?;
    ext.reaches(near, &service.node_port(&moved)?)?;
    n1.reaches(near, &service.cluster_ips)?;
    // The tunnel moves once the Node has the new address. A kubelet would write that.
    api.patch_status(
        Kind::NODE,
        "n1",
        &json!({"addresses": [{"type": "InternalIP", "address": address}]}),
    )?;
    client.reaches(far, &far.at(PORT))
}

/// Only the kernel datapath can do without a bridge around the NIC, so there it is given back first.
pub fn switch_to_local_mode(scene: &Scene) -> Result<()> {
    for node in scene.lab.nodes() {
        if scene.lab.options.datapath == Datapath::Kernel {
            take_over::clean_up(scene.lab, &node)?;
        }
        node.daemon(OVNKUBE)
            .restart_with(&["--gateway-mode=local"])?;
    }
    scene.lab.nodes().iter().try_for_each(|node| {
        eventually("pods' traffic to leave through their host", || {
            let routes = scene
                .lab
                .ovn_of(node.name())
                .nbctl(&["lr-route-list", "ovn_cluster_router"])?;
            let mut by_source = routes.lines().filter(|route| route.contains("src-ip"));
            ensure!(
                !by_source.any(|route| route.contains("100.64.") || route.contains("fd98:")),
                "{routes}"
            );
            Ok(())
        })
    })
}

pub fn clean_up_leaves_the_operators_bridge(scene: &Scene) -> Result<()> {
    let node = scene.host(&scene.n1);
    take_over::clean_up(scene.lab, &node)?;
    let flows = node.sh("ovs-ofctl --no-stats dump-flows br-ex")?;
    assert_eq!(flows.trim(), "priority=0 actions=NORMAL");
    assert_eq!(node.sh("ovs-vsctl list-ports br-ex")?.trim(), "eth0");
    scene.ext.reaches(&scene.n1, &scene.n1.at(PORT))
}
