//! EgressQoS and NetworkQoS, by the DSCP and the number of the packets that arrive.

use std::io::IoSliceMut;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use ovnkube_e2e::lab::{Lab, Netns, Pod};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Kind, eventually, eventually_eq};
use serde_json::json;
use socket2::SockRef;

fn listen(netns: &Netns, address: IpAddr, port: u16) -> Result<UdpSocket> {
    let socket = netns.enter(|| Ok(UdpSocket::bind((address, port))?))?;
    match address {
        IpAddr::V4(_) => SockRef::from(&socket).set_recv_tos_v4(true)?,
        IpAddr::V6(_) => SockRef::from(&socket).set_recv_tclass_v6(true)?,
    }
    socket.set_read_timeout(Some(Duration::from_millis(500)))?;
    Ok(socket)
}

fn sender(pod: &Pod, to: SocketAddr) -> Result<UdpSocket> {
    let any = if to.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let socket = pod.netns.enter(|| Ok(UdpSocket::bind(any)?))?;
    socket.connect(to)?;
    Ok(socket)
}

/// The DSCP of the first packet of a new flow to `to` that reaches `listener`.
fn dscp(from: &Pod, to: SocketAddr, listener: &UdpSocket) -> Result<i32> {
    eventually(&format!("a packet from {} to {to}", from.name), || {
        let sent = fastrand::u64(..).to_be_bytes();
        sender(from, to)?.send(&sent)?;
        loop {
            let (mut payload, mut control) = ([0; 8], nix::cmsg_space!(i32));
            let mut buffers = [IoSliceMut::new(&mut payload)];
            let message = recvmsg::<()>(
                listener.as_raw_fd(),
                &mut buffers,
                Some(&mut control),
                MsgFlags::empty(),
            )?;
            let class = match message.cmsgs()?.next() {
                Some(ControlMessageOwned::Ipv4Tos(tos)) => tos.into(),
                Some(ControlMessageOwned::Ipv6TClass(class)) => class,
                other => bail!("no traffic class in {other:?}"),
            };
            if payload == sent {
                return Ok(class >> 2);
            }
        }
    })
}

/// The DSCP in each of the families of `addresses`.
fn dscps(from: &Pod, to: &Netns, addresses: &[IpAddr], port: u16) -> Result<Vec<i32>> {
    let one = |&address| {
        let listener = listen(to, address, port)?;
        dscp(from, listener.local_addr()?, &listener)
    };
    addresses.iter().map(one).collect()
}

#[test]
fn packets_carry_the_dscp_of_the_rule_that_wins() -> Result<()> {
    let lab = Lab::shared()?;
    let api = lab.api()?;
    api.install_crds(&[Kind::EGRESS_QOS, Kind::NETWORK_QOS])?;
    let [own, other] = [lab.namespace("qos")?, lab.namespace("qos")?];
    let (ext, key) = (lab.host("ext"), own.key("default"));
    let (outside, outside_ips) = (ext.netns()?, lab.addresses(&ext)?);
    let rules = json!([
        {"dscp": 10, "dstCIDR": format!("{}/32", outside_ips[0])},
        {"dscp": 11, "dstCIDR": format!("{}/128", outside_ips[1])},
        {"dscp": 12, "podSelector": objects::app("marked")},
    ]);
    api.create(&objects::named(Kind::EGRESS_QOS, &key).with(json!({"spec": {"egress": rules}})))?;
    let summary = |kind| Ok(api.get(kind, &key)?["status"]["status"].take());
    eventually_eq("the status", "EgressQoS Rules applied", || {
        summary(Kind::EGRESS_QOS)
    })?;

    // These pods are newer than the rules, so even their first packets are marked.
    let [marked, plain] = own.run([own.pod("marked", "n1"), own.pod("plain", "n2")])?;
    let to_pod = |from, to: &Pod, port| dscps(from, &to.netns, &to.ips, port);
    assert_eq!(dscps(&marked, &outside, &outside_ips, 0)?, [10, 11]);
    assert_eq!(dscps(&plain, &outside, &outside_ips, 0)?, [10, 11]);
    assert_eq!(to_pod(&marked, &plain, 0)?, [12, 12]);
    assert_eq!(to_pod(&plain, &marked, 0)?, [0, 0]);
    let [stranger] = other.run([other.pod("marked", "n1")])?;
    assert_eq!(dscps(&stranger, &outside, &outside_ips, 0)?, [0, 0]);

    let rules = json!([
        {"dscp": 20, "classifier": {"to": [{"podSelector": {}}]}},
        {"dscp": 21, "classifier": {"ports": [{"protocol": "UDP", "port": 7001}]}},
    ]);
    let spec = json!({"spec": {"priority": 0, "egress": rules}});
    api.create(&objects::named(Kind::NETWORK_QOS, &key).with(spec))?;
    eventually_eq("the status", "NetworkQoS Destinations applied", || {
        summary(Kind::NETWORK_QOS)
    })?;
    eventually_eq("the NetworkQoS", [20, 20], || to_pod(&marked, &plain, 7000))?;
    eventually_eq("its last rule", [21, 21], || to_pod(&marked, &plain, 7001))?;
    assert_eq!(to_pod(&marked, &stranger, 7001)?, [21, 21]);
    assert_eq!(to_pod(&marked, &stranger, 7000)?, [12, 12]);
    assert_eq!(to_pod(&stranger, &plain, 7001)?, [0, 0]);

    let port = json!({"protocol": "UDP", "port": 80, "targetPort": 7000});
    let service = own
        .service("plain")
        .with(json!({"spec": {"ports": [port]}}));
    for (cluster_ip, &backend) in own.expose(&service)?.into_iter().zip(&plain.ips) {
        let listener = listen(&plain.netns, backend, 7000)?;
        assert_eq!(dscp(&marked, (cluster_ip, 80).into(), &listener)?, 20);
    }
    Ok(())
}

const PACKETS: u32 = 200;
const PAYLOAD: [u8; 1000] = [0; 1000];
/// In kbit/s, and also the burst in kbit. It is ten of those packets.
const RATE: u32 = 80;

/// Sends [`PACKETS`], and returns how many arrived and the most that [`RATE`] allows in that time.
fn arrivals(from: &Pod, to: &Pod, address: IpAddr) -> Result<(u32, u32)> {
    let listener = listen(&to.netns, address, 0)?;
    dscp(from, listener.local_addr()?, &listener)?;
    listener.set_nonblocking(true)?;
    let (socket, started) = (sender(from, listener.local_addr()?)?, Instant::now());
    let mut arrived = 0;
    for _ in 0..PACKETS {
        socket.send(&PAYLOAD)?;
        sleep(Duration::from_millis(2));
        while listener.recv(&mut [0]).is_ok() {
            arrived += 1;
        }
    }
    let allowed_kbit = f64::from(RATE) * (1.0 + started.elapsed().as_secs_f64());
    Ok((
        arrived,
        (allowed_kbit * 125.0) as u32 / PAYLOAD.len() as u32,
    ))
}

#[test]
fn a_rate_drops_the_excess_of_the_selected_pods_alone() -> Result<()> {
    let lab = Lab::shared()?;
    let api = lab.api()?;
    api.install_crds(&[Kind::NETWORK_QOS])?;
    let namespace = lab.namespace("rate")?;
    let rule = json!({"dscp": 8, "bandwidth": {"rate": RATE, "burst": RATE}});
    let spec = json!({"priority": 1, "podSelector": objects::app("limited"), "egress": [rule]});
    api.create(
        &objects::named(Kind::NETWORK_QOS, &namespace.key("rate")).with(json!({"spec": spec})),
    )?;
    let pods = [("limited", "n1"), ("free", "n1"), ("sink", "n2")];
    let [limited, free, sink] =
        namespace.run(pods.map(|(name, node)| namespace.pod(name, node)))?;
    eventually_eq("the rule", [8, 8], || {
        dscps(&limited, &sink.netns, &sink.ips, 0)
    })?;
    for &address in &sink.ips {
        // A busy machine can lose packets but not add any, so only the lower bounds get more tries.
        eventually("some packets within the rate", || {
            let (arrived, allowed) = arrivals(&limited, &sink, address)?;
            assert!(
                arrived <= 2 * allowed,
                "{arrived} arrived, for a limit of {allowed}"
            );
            ensure!(
                arrived > 0 && 2 * allowed < PACKETS,
                "{arrived} of {allowed} arrived"
            );
            Ok(())
        })?;
        eventually("another pod to exceed the rate", || {
            let (arrived, allowed) = arrivals(&free, &sink, address)?;
            ensure!(
                arrived > 2 * allowed,
                "{arrived} arrived, for a limit of {allowed}"
            );
            Ok(())
        })?;
    }
    Ok(())
}
