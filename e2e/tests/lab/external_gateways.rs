//! AdminPolicyBasedExternalRoute, with real packets, and BIRD as the gateways' BFD peer.

mod scene;

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Capture, Namespace, OVNKUBE, PORT, Pod, Protocol};
use ovnkube_e2e::objects::{self, With, app};
use ovnkube_e2e::{Kind, eventually, eventually_eq, side_by_side};
use serde_json::json;

use self::scene::{GATEWAYS, NODES, OUTSIDE, POLICY, Scene, in_each_family};
use crate::egress_ip::Chatter;
use crate::forced_deletion::delete_by_force;

#[test]
fn selected_pods_leave_only_by_their_gateways_in_both_modes() -> Result<()> {
    let lab = scene::start_lab()?;
    let scene = Scene::new(&lab)?;
    scene.expect_exits(&scene.selected, &["ext"], false)?;
    stay_isolated_to_the_end(&scene).context("an isolated pod")?;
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
    let new = routed.run(NODES.map(|node| routed.pod(&format!("new-{node}"), node)))?;
    for (pod, family) in in_each_family(&new) {
        let first = pod.netns.reach(Protocol::Udp, (OUTSIDE[family], PORT))?;
        ensure!(first.server != "ext", "{} took the default route", pod.name);
    }
    // OVN has faults that show only once two pods of a node share a hop.
    scene.expect_exits(&new, &GATEWAYS, false)?;
    ensure_ext_never_hears(scene, routed, new.iter().zip(NODES))
}

/// No policy for gateways exists yet, so the NetworkPolicy alone must keep its pod in.
fn stay_isolated_to_the_end(scene: &Scene) -> Result<()> {
    let (plain, key) = (&scene.plain, scene.plain.key("isolated"));
    let spec = json!({"podSelector": app("isolated"), "policyTypes": ["Egress"]});
    let [pod] = plain.run([plain.pod("isolated", "n1")])?;
    let to = (OUTSIDE[0], PORT);
    pod.netns.reach(Protocol::Udp, to)?;
    (scene.lab.api()?).create(&objects::network_policy(&key, spec))?;
    eventually("isolation", || pod.netns.ensure_denied(Protocol::Udp, to))?;
    ensure_ext_never_hears(scene, plain, [(&pod, "n1")])?;
    scene.lab.api()?.delete(Kind::NETWORK_POLICY, &key)
}

/// Deletes pods by force while they send. Another pod sends too, and must be heard.
fn ensure_ext_never_hears<'a>(
    scene: &Scene,
    namespace: &Namespace,
    pods: impl IntoIterator<Item = (&'a Pod, &'a str)>,
) -> Result<()> {
    let (forbidden, allowed) = (9001, 9002);
    let capture = Capture::start(&scene.lab.host("ext").netns()?)?;
    let _other = Chatter::start(&scene.others[0].netns, allowed)?;
    side_by_side(pods, |(pod, node)| {
        let _chatter = Chatter::start(&pod.netns, forbidden)?;
        delete_by_force(scene.lab, node, &namespace.key(&pod.name))
    })?;
    let packets = capture.take()?.packets;
    let has = |port| packets.iter().any(|it| it.2 == Some(port));
    ensure!(has(allowed) && !has(forbidden), "{packets:?}");
    Ok(())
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
    // Without its routing rules, a host that chooses the hop must not use its default route.
    let n3 = scene.lab.host("n3");
    n3.daemon(OVNKUBE).pause()?;
    n3.sh("for family in -4 -6; do ip $family rule flush priority 4990; done")?;
    side_by_side(OUTSIDE, |to| {
        scene.selected[2]
            .netns
            .ensure_denied(Protocol::Udp, (to, PORT))
    })?;
    n3.daemon(OVNKUBE).resume()?;
    expect_flows_at(scene, "gw2")?;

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
    let on_host = &scene.selected[2];
    let long_flow = |family: usize| {
        let (from, to) = ((on_host.ips[family], 9003), (OUTSIDE[family], PORT));
        (on_host.netns).ask_from(Protocol::Udp, from.into(), to.into())
    };
    for family in [0, 1] {
        eventually_eq("a source", on_host.ips[family], || {
            Ok(long_flow(family)?.client)
        })?;
    }
    scene.select(false)?;
    scene.expect_exits(&scene.selected, &["ext"], false)?;
    for family in [0, 1] {
        eventually_eq("a long flow's server", "ext", || {
            Ok(long_flow(family)?.server)
        })?;
    }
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

/// It leaves n3 with no tunnels, since those of the userspace datapath need a subnet.
fn find_a_hop_from_a_single_address(scene: &Scene) -> Result<()> {
    let (api, n3) = (scene.lab.api()?, scene.lab.host("n3"));
    let own = scene.lab.addresses(&n3)?[0];
    n3.sh(&format!(
        "link=$(ip -o address show to {own} | cut -d' ' -f2)
        ip address add {own}/32 dev $link
        ip address del {own}/24 dev $link
        ip route replace 172.18.0.0/24 dev $link
        ip route replace default via 172.18.0.1"
    ))?;
    eventually("the node to lose its subnet", || {
        let cidrs = api.wait_for_annotation(Kind::NODE, "n3", "k8s.ovn.org/host-cidrs")?;
        ensure!(!cidrs.to_string().contains(&format!("{own}/24")), "{cidrs}");
        Ok(())
    })?;
    scene.set_static_hops(&["gw2"], false)?;
    scene.expect_exits(&scene.selected[2..], &["gw2"], true)
}

/// BFD has stopped on gw2.
fn fall_back(scene: &Scene) -> Result<()> {
    scene.restart_with(&["--disable-snat-multiple-gws", "--egress-fall-back-to-node"])?;
    scene.expect_exits(&scene.selected, &GATEWAYS, true)?;
    scene.set_static_hops(&["gw2"], true)?;
    scene.expect_exits(&scene.selected, &["ext"], false)?;
    find_a_hop_from_a_single_address(scene).context("a /32")?;

    scene.lab.api()?.delete(Kind::EXTERNAL_ROUTE, POLICY)?;
    let state = "nft list tables; ip -4 rule; ip -6 rule; ip route show table all";
    eventually("the host's part to go", || {
        let state = scene.lab.host("n3").sh(state)?;
        let ours = ["ovnkube-rs-hops", "4990:", "default via 172.18.0.5"];
        ensure!(!ours.iter().any(|it| state.contains(it)), "{state}");
        Ok(())
    })
}
