//! IPv4 datagrams from outside that exceed the pod MTU and may be fragmented.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Datapath, is_timeout};
use ovnkube_e2e::{Kind, eventually};
use serde_json::json;

use super::scene::{PodOrHost, Scene};
use super::udp::Flow;

/// What `ext` sends from this port has no DF bit, and no ICMP error makes it smaller.
const DEAF_PORT: u16 = 7777;

fn listen(host: &PodOrHost, at: SocketAddr) -> Result<UdpSocket> {
    let socket = host.netns.enter(|| Ok(UdpSocket::bind(at)?))?;
    socket.set_read_timeout(Some(Duration::from_secs(1)))?;
    Ok(socket)
}

/// Sends `size` bytes until they arrive, and then expects them no second time.
fn arrives_once(sender: &UdpSocket, to: SocketAddr, size: usize, at: &UdpSocket) -> Result<()> {
    let (mut round, mut received) = (0_u8, vec![0; size + 1]);
    let mut is_next = |sent: &[u8]| at.recv(&mut received).map(|it| received[..it] == *sent);
    let sent = eventually(&format!("{size} bytes to pass {to}"), || {
        round = round.wrapping_add(1);
        let sent = Vec::from_iter((0..size).map(|index| (index / 7) as u8 ^ round));
        sender.send_to(&sent, to)?;
        while !is_next(&sent)? {}
        Ok(sent)
    })?;
    match is_next(&sent).map_err(anyhow::Error::from) {
        Ok(is_same) => ensure!(!is_same, "it came twice through {to}"),
        Err(error) => ensure!(is_timeout(&error), error),
    }
    Ok(())
}

/// It leaves `ext` with a lower path MTU, so nothing may run beside it.
pub fn oversized_datagrams_without_df_arrive(scene: &Scene) -> Result<()> {
    let Scene {
        lab,
        client,
        far,
        n1,
        n2,
        ext,
        ..
    } = scene;
    let (outside, node, mtu) = (scene.internet[0], n1.ips[0], lab.options.mtu);
    ext.netns.sh(&format!(
        "ip route replace default via {node} mtu lock {mtu} table 77
         ip rule add ipproto udp sport {DEAF_PORT} table 77"
    ))?;
    let sender = listen(ext, SocketAddr::new(outside, DEAF_PORT))?;
    let is_kernel = lab.options.datapath == Datapath::Kernel;
    // The userspace datapath refuses the small fragment that is left over from a full-size one.
    let sizes = [usize::from(mtu) - 28, 4000];
    let sizes = &sizes[..if is_kernel { 2 } else { 1 }];

    let call = Flow::open(client, sender.local_addr()?)?;
    let caller = eventually("a pod's call", || {
        call.socket.send(b"?")?;
        Ok(sender.recv_from(&mut [0])?.1)
    })?;
    (sizes.iter()).try_for_each(|&size| arrives_once(&sender, caller, size, &call.socket))?;

    for backend in [far, n2] {
        let server = listen(backend, SocketAddr::new(backend.ips[0], 0))?;
        let service = scene.service(&format!("whole-{}", backend.name), json!({}), &[backend])?;
        let port = json!({"name": "udp", "protocol": "UDP", "port": server.local_addr()?.port()});
        let slice = format!("{}-a0", service.key);
        (scene.api).patch(Kind::ENDPOINT_SLICE, &slice, &json!({"ports": [port]}))?;
        for to in [service.outer[0], service.node_port(n1)?[0]] {
            if !is_kernel {
                // There a fragmented datagram cannot be the first of a Service's flow.
                eventually("a small exchange", || {
                    sender.send_to(b"?", to)?;
                    server.send_to(b"!", server.recv_from(&mut [0])?.1)?;
                    Ok(sender.recv(&mut [0])?)
                })?;
            }
            (sizes.iter()).try_for_each(|&size| arrives_once(&sender, to, size, &server))?;
        }
    }
    ext.netns.sh("ip rule del table 77; ip route flush cache")?;
    Ok(())
}
