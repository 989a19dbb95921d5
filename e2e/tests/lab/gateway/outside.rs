//! Between pods and the world.

use std::io;
use std::net::UdpSocket;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ovnkube_e2e::eventually;
use ovnkube_e2e::lab::{Datapath, PORT, is_timeout};
use serde_json::json;

use super::changes::gateway_bridge;
use super::scene::Scene;
use super::udp::Flow;

pub fn pods_leave_with_their_nodes_address(scene: &Scene) -> Result<()> {
    let Scene {
        client,
        far,
        n1,
        n2,
        ext,
        ..
    } = scene;
    client.reaches_as(Some(&n1.ips), ext, &ext.at(PORT))?;
    far.reaches_as(Some(&n2.ips), ext, &ext.at(PORT))?;
    client.reaches_as(Some(&n1.ips), n2, &n2.at(PORT))?;
    client.reaches_as(Some(&client.ips), n1, &n1.at(PORT))?;
    n1.reaches_as(Some(&n1.ips), ext, &ext.at(PORT))?;
    ext.reaches_as(Some(&ext.ips), n1, &n1.at(PORT))?;
    scene.internet.iter().try_for_each(|ip| {
        eventually(&format!("a ping through the next hop to {ip}"), || {
            client.netns.sh(&format!("ping -c1 -W2 {ip}")).map(drop)
        })
    })
}

/// One way only, since an underlay that filters sources would hide the answer to a probe.
pub fn a_route_through_a_node_does_not_lead_to_its_pods(scene: &Scene) -> Result<()> {
    let Scene { near, n1, cp, .. } = scene;
    let node = scene.host(n1);
    let bridge = gateway_bridge(&node)?;
    for ((&pod, via), source) in near.ips.iter().zip(&n1.ips).zip(&cp.ips) {
        cp.netns.sh(&format!("ip route add {pod} via {via}"))?;
        let deliver = || {
            let server = near.netns.enter(|| Ok(UdpSocket::bind((pod, 0))?))?;
            server.set_read_timeout(Some(Duration::from_secs(2)))?;
            Flow::open(cp, server.local_addr()?)?.socket.send(b"?")?;
            anyhow::Ok(server.recv(&mut [0]).map_err(anyhow::Error::from))
        };
        // With a hole in the bridge's flows it arrives, so they are what stops it.
        let ip = if pod.is_ipv4() { "ip" } else { "ipv6" };
        let hole = format!("priority=71,{ip},{ip}_src={source},{ip}_dst={pod}");
        eventually("a datagram through a hole", || {
            node.sh(&format!("ovs-ofctl add-flow {bridge} {hole},actions=LOCAL"))?;
            deliver()?
        })?;
        node.sh(&format!("ovs-ofctl --strict del-flows {bridge} {hole}"))?;
        eventually("the datagram to be dropped", || match deliver()? {
            Ok(_) => bail!("it reached {pod}"),
            Err(error) if is_timeout(&error) => Ok(()),
            Err(error) => Err(error),
        })?;
    }
    Ok(())
}

pub fn oversized_packets_get_an_icmp_answer(scene: &Scene) -> Result<()> {
    let Scene {
        lab,
        client,
        far,
        ext,
        ..
    } = scene;
    let service = scene.service("large", json!({}), &[far])?;
    ext.reaches(far, &service.outer)?;
    let pod_mtu: usize = client
        .netns
        .sh("ip -o link show eth0 | sed 's/.* mtu \\([0-9]*\\).*/\\1/'")?
        .trim()
        .parse()?;
    for (index, &to) in service.outer.iter().enumerate() {
        let headers = if to.is_ipv4() { 28 } else { 48 };
        let flow = Flow::open(ext, to)?;
        eventually("the largest packet that fits to pass", || {
            flow.ask(pod_mtu - headers)
        })?;
        eventually(&format!("an ICMP error from {to}"), || {
            ext.netns
                .sh("ip route flush cache; ip -6 route flush cache")?;
            ensure_too_big(flow.ask(usize::from(lab.options.mtu) - headers))?;
            let route = ext.netns.sh(&format!("ip route get {}", to.ip()))?;
            ensure!(route.contains(&format!("mtu {pod_mtu}")), "{route}");
            Ok(())
        })?;

        // The same for an answer to a pod that called out.
        let server = ext
            .netns
            .enter(|| Ok(UdpSocket::bind((scene.internet[index], 0))?))?;
        server.set_read_timeout(Some(Duration::from_secs(2)))?;
        let call = Flow::open(client, server.local_addr()?)?;
        eventually("an ICMP error for the answer", || {
            call.socket.send(b"?")?;
            server.connect(server.recv_from(&mut [0])?.1)?;
            server.send(&vec![0; usize::from(lab.options.mtu) - headers])?;
            ensure_too_big(server.recv(&mut [0]).map_err(Into::into))
        })?;

        // The userspace datapath does not put fragments together before it balances them.
        if lab.options.datapath == Datapath::Kernel {
            eventually("a fragmented datagram to pass", || flow.ask(3000))
                .with_context(|| format!("to {to}"))?;
        }
    }
    Ok(())
}

fn ensure_too_big<T>(outcome: Result<T>) -> Result<()> {
    let Err(error) = outcome else {
        bail!("it was delivered");
    };
    let code = error.downcast_ref().and_then(io::Error::raw_os_error);
    ensure!(code == Some(nix::libc::EMSGSIZE), "{error}");
    Ok(())
}
