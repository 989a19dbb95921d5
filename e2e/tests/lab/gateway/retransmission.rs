//! Connections through a gateway router whose first packet is lost after its NAT.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Datapath, PORT, Protocol};
use ovnkube_e2e::{eventually, ovn_version, side_by_side};
use serde_json::json;

use super::scene::{PodOrHost, Scene};

/// The source ports whose first packet a backend drops. No other check uses them.
const FIRST_PORT: u16 = 8200;
const LAST_PORT: u16 = 8999;

/// Before 24.09, OVN has no NAT row that could SNAT a retransmission on the userspace datapath.
pub fn stalls(scene: &Scene) -> Result<bool> {
    Ok(scene.lab.options.datapath != Datapath::Kernel && ovn_version()? < (24, 9))
}

/// The router reaches a pod by its join port and another host by its external port, with a
/// different SNAT for each.
pub fn a_connection_survives_losing_its_first_packet(scene: &Scene) -> Result<()> {
    let Scene {
        far, n1, n2, ext, ..
    } = scene;
    let next_port = AtomicU16::new(FIRST_PORT);
    side_by_side([far, n2], |backend| {
        let name = format!("lost-syn-{}", backend.name);
        let service = scene.service(&name, json!({}), &[backend])?;
        let clients = [(ext, service.node_port(n1)?), (n1, service.cluster_ips)];
        let lossy = format!(
            "meta l4proto {{ tcp, udp }} th dport {PORT} th sport {FIRST_PORT}-{LAST_PORT}"
        );
        backend.netns.sh(&format!(
            "nft 'add table inet first
             add set inet first seen {{ type inet_proto . inet_service; flags dynamic; }}
             add chain inet first in {{ type filter hook input priority 0; }}
             add rule inet first in {lossy} meta l4proto . th sport @seen accept
             add rule inet first in {lossy} add @seen {{ meta l4proto . th sport }} drop'"
        ))?;
        for (client, addresses) in clients {
            client.reaches(backend, &addresses)?;
            side_by_side(addresses, |to| {
                let usual = client.netns.reach(Protocol::Tcp, to)?.client;
                eventually(&format!("{} to retransmit to {to}", client.name), || {
                    let port = next_port.fetch_add(1, Ordering::Relaxed);
                    ensure!(port <= LAST_PORT, "no source port is left");
                    let any = match to {
                        SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
                        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
                    };
                    let from = SocketAddr::new(any, port);
                    let by_tcp = client.netns.ask_from(Protocol::Tcp, from, to);
                    if stalls(scene)? {
                        ensure!(by_tcp.is_err(), "the documented stall is gone: {by_tcp:?}");
                        return Ok(());
                    }
                    let by_tcp = by_tcp?.client;
                    let by_udp = send_twice(client, from, to)?;
                    ensure!(
                        [by_tcp, by_udp] == [usual; 2],
                        "seen as {by_tcp} and {by_udp}, not {usual}"
                    );
                    let seen = backend.netns.sh("nft list set inet first seen")?;
                    let was_dropped = |protocol| seen.contains(&format!("{protocol} . {port}"));
                    ensure!(
                        was_dropped("tcp") && was_dropped("udp"),
                        "port {port} lost nothing: {seen}"
                    );
                    Ok(())
                })
            })?;
        }
        backend.netns.sh("nft delete table inet first").map(drop)
    })
}

/// Sends two datagrams at once, and returns the client address that the server answers with.
fn send_twice(client: &PodOrHost, from: SocketAddr, to: SocketAddr) -> Result<IpAddr> {
    let socket = client.netns.enter(|| Ok(UdpSocket::bind(from)?))?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    socket.connect(to)?;
    socket.send(b"?")?;
    socket.send(b"?")?;
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply)?;
    let reply = String::from_utf8_lossy(&reply[..length]);
    let (_, seen) = reply.split_once(" saw ").context("a garbled answer")?;
    Ok(seen.trim().parse()?)
}
