//! AdminPolicyBasedExternalRoute, with real packets, and BIRD as the gateways' BFD peer.

mod scene;

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{PORT, Pod, Protocol};
use ovnkube_e2e::objects::{self, With, app};
use ovnkube_e2e::{Kind, eventually, eventually_eq, side_by_side};
use serde_json::json;

use self::scene::{GATEWAYS, OUTSIDE, POLICY, Scene, in_each_family};

#[test]
fn selected_pods_leave_only_by_their_gateways_in_both_modes() -> Result<()> {
    let lab = scene::start_lab()?;
    let scene = Scene::new(&lab)?;
    scene.expect_exits(&scene.selected, &["ext"], false)?;
    spread_over_static_hops(&scene).context("static hops")?;
    pin_flows_until_their_hop_goes(&scene).context("pinned flows")?;
    follow_bfd(&scene).context("BFD")?;
    follow_a_gateway_pod(&scene).context("a dynamic hop")?;
    keep_their_own_addresses(&scene).context("--disable-snat-multiple-gws")?;
    yield_to_an_egress_ip(&scene).context("an EgressIP")?;
    fall_back(&scene).context("--egress-fall-back-to-node")
}

fn spread_over_static_hops(scene: &Scene) -> Result<()> {
    scene.set_static_hops(&GATEWAYS, false)?;
    scene.expect_exits(&scene.selected, &GATEWAYS, false)?;
    scene.expect_exits(&scene.others, &["ext"], false)?;
    scene.expect_the_cluster_unaffected()?;
    eventually_eq("the status", "Success", || {
        Ok(scene.lab.api()?.get(Kind::EXTERNAL_ROUTE, POLICY)?["status"]["status"].take())
    })?;

    let routed = &scene.routed;
    let new = routed.run([routed.pod("new-1", "n1"), routed.pod("new-2", "n2")])?;
    for (pod, family) in in_each_family(&new) {
        let first = pod.netns.reach(Protocol::Udp, (OUTSIDE[family], PORT))?;
        ensure!(first.server != "ext", "{} took the default route", pod.name);
    }
    // OVN has faults that show only once two pods of a node share a hop.
    scene.expect_exits(&new, &GATEWAYS, false)?;
    new.iter().try_for_each(|pod| routed.delete(pod))
}

/// Who answers the one UDP flow that each pod keeps in each family.
fn server_of_flow(pod: &Pod, family: usize) -> Result<String> {
    let (from, to) = ((pod.ips[family], 9000), (OUTSIDE[family], PORT));
    Ok((pod.netns.ask_from(Protocol::Udp, from.into(), to.into()))?.server)
}

fn expect_flows_at(scene: &Scene, gateway: &str) -> Result<()> {
    side_by_side(in_each_family(&scene.selected), |(pod, family)| {
        eventually_eq("a flow's hop", gateway, || server_of_flow(pod, family))
    })
}

/// A gateway goes on answering when it is no hop any more, so only a flush moves its flows.
fn pin_flows_until_their_hop_goes(scene: &Scene) -> Result<()> {
    scene.set_static_hops(&["gw2"], false)?;
    scene.expect_exits(&scene.selected, &["gw2"], false)?;
    expect_flows_at(scene, "gw2")?;
    scene.set_static_hops(&GATEWAYS, false)?;
    side_by_side(in_each_family(&scene.selected), |(pod, family)| {
        let server = eventually("the new hop to be used", || {
            let fresh = pod.netns.ask(Protocol::Tcp, (OUTSIDE[family], PORT));
            let pinned = server_of_flow(pod, family)?;
            ensure!(fresh?.server == "gw1");
            Ok(pinned)
        })?;
        ensure!(server == "gw2", "a new hop moved a flow of {}", pod.name);
        Ok(())
    })?;
    scene.set_static_hops(&["gw1"], false)?;
    expect_flows_at(scene, "gw1")
}

fn follow_bfd(scene: &Scene) -> Result<()> {
    let [first, second] = GATEWAYS.map(|name| scene.lab.host(name).daemon("bird"));
    second.kill()?;
    scene.set_static_hops(&GATEWAYS, true)?;
    scene.expect_exits(&scene.selected, &["gw1"], false)?;
    expect_flows_at(scene, "gw1")?;
    second.restart()?;
    scene.expect_exits(&scene.selected, &GATEWAYS, false)?;
    first.kill()?;
    expect_flows_at(scene, "gw2")?;
    scene.expect_exits(&scene.selected, &["gw2"], false)?;

    second.kill()?;
    scene.expect_no_exit()?;
    scene.expect_the_cluster_unaffected()?;
    first.restart()?;
    scene.expect_exits(&scene.selected, &["gw1"], false)
}

fn follow_a_gateway_pod(scene: &Scene) -> Result<()> {
    let (api, key) = (scene.lab.api()?, "default/gateway");
    let ips = scene.lab.addresses(&scene.lab.host("gw2"))?;
    let networks = json!([{"name": "default/outside", "ips": ips}]).to_string();
    let metadata = json!({"labels": {"app": "gateway"}, "annotations": {"k8s.v1.cni.cncf.io/network-status": networks}});
    api.create(&objects::pod(key, "").with(json!({"metadata": metadata})))?;
    let set_ready = |status| {
        let conditions = json!({"conditions": [{"type": "Ready", "status": status}]});
        api.patch_status(Kind::POD, key, &conditions)
    };
    set_ready("True")?;
    let hop = json!({"namespaceSelector": {}, "podSelector": app("gateway"), "networkAttachmentName": "default/outside"});
    scene.set_hops(json!({"dynamic": [hop]}))?;
    scene.expect_exits(&scene.selected, &["gw2"], false)?;
    set_ready("False")?;
    scene.expect_no_exit()
}

fn keep_their_own_addresses(scene: &Scene) -> Result<()> {
    scene.set_static_hops(&GATEWAYS, false)?;
    scene.restart_with(&["--disable-snat-multiple-gws"])?;
    scene.expect_exits(&scene.selected, &GATEWAYS, true)?;
    scene.expect_exits(&scene.others, &["ext"], false)?;
    scene.expect_the_cluster_unaffected()?;

    // Both gateways call from one address, so a reply that took the other hop would be lost.
    for gateway in GATEWAYS {
        let netns = scene.lab.host(gateway).netns()?;
        side_by_side(in_each_family(&scene.selected), |(pod, family)| {
            let (from, to) = ((OUTSIDE[family], 0).into(), (pod.ips[family], PORT).into());
            eventually(&format!("{gateway} to reach {to}"), || {
                for protocol in [Protocol::Tcp, Protocol::Udp].repeat(8) {
                    ensure!(netns.ask_from(protocol, from, to)?.client == OUTSIDE[family]);
                }
                Ok(())
            })
        })?;
    }

    admit_no_more(scene)?;

    // The policy stays, and now selects no pod.
    scene.select(false)?;
    scene.expect_exits(&scene.selected, &["ext"], false)?;
    let netns = scene.lab.host("gw1").netns()?;
    side_by_side(in_each_family(&scene.selected), |(pod, family)| {
        eventually("the bridge to close", || {
            netns.ensure_denied(Protocol::Tcp, (pod.ips[family], PORT))
        })
    })?;
    scene.select(true)?;
    scene.expect_exits(&scene.selected, &GATEWAYS, true)
}

/// Looks at what arrives, since the answers to these datagrams would be lost in any case.
fn admit_no_more(scene: &Scene) -> Result<()> {
    let gateway = scene.lab.host("gw1");
    let inner: [IpAddr; 2] = ["10.131.0.9".parse()?, "fd00:10:128:ff::9".parse()?];
    for address in inner {
        gateway.sh(&format!("ip address add {address} dev lo"))?;
    }
    let arrives = |source: IpAddr, pod: &Pod, family: usize| {
        let receiver = (pod.netns).enter(|| Ok(UdpSocket::bind((pod.ips[family], 0))?))?;
        let sender = gateway
            .netns()?
            .enter(|| Ok(UdpSocket::bind((source, 0))?))?;
        receiver.set_read_timeout(Some(Duration::from_secs(2)))?;
        sender.send_to(b"?", receiver.local_addr()?)?;
        anyhow::Ok(receiver.recv(&mut [0]).is_ok())
    };
    side_by_side(in_each_family(&scene.selected), |(pod, family)| {
        eventually_eq("a datagram", true, || arrives(OUTSIDE[family], pod, family))?;
        ensure!(
            !arrives(inner[family], pod, family)?,
            "{} got a forged source",
            pod.name
        );
        Ok(())
    })?;
    side_by_side(in_each_family(&scene.others), |(pod, family)| {
        ensure!(
            !arrives(OUTSIDE[family], pod, family)?,
            "{} is open",
            pod.name
        );
        Ok(())
    })
}

/// No node may hold the address, so any answer would be to another.
fn yield_to_an_egress_ip(scene: &Scene) -> Result<()> {
    let api = scene.lab.api()?;
    let spec = json!({"egressIPs": ["172.18.0.100"], "namespaceSelector": Scene::selector()});
    api.put_spec(Kind::EGRESS_IP, "unassigned", spec)?;
    scene.expect_no_exit()?;
    scene.expect_the_cluster_unaffected()?;
    api.delete(Kind::EGRESS_IP, "unassigned")
}

/// BFD has stopped on gw2.
fn fall_back(scene: &Scene) -> Result<()> {
    scene.restart_with(&["--disable-snat-multiple-gws", "--egress-fall-back-to-node"])?;
    scene.expect_exits(&scene.selected, &GATEWAYS, true)?;
    scene.set_static_hops(&["gw2"], true)?;
    scene.expect_exits(&scene.selected, &["ext"], false)
}
