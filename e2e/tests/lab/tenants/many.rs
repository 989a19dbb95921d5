//! Many primary networks on one node, whose uplink carries broadcasts.

use std::mem::ManuallyDrop;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Mutex;

use anyhow::{Result, anyhow, ensure};
use ovnkube_e2e::lab::{Lab, Options, PORT, Protocol, TENANT_FLAGS};
use ovnkube_e2e::{eventually, side_by_side};

/// `OVNKUBE_TENANTS` gives another number.
const NETWORKS: usize = 4;

#[test]
fn broadcasts_reach_no_tenants_router_central_only() -> Result<()> {
    let count = std::env::var("OVNKUBE_TENANTS").map_or(Ok(NETWORKS), |it| it.parse())?;
    let lab = Lab::start(Options {
        nodes: 1,
        kubelets: false,
        flags: TENANT_FLAGS.map(str::to_owned).into(),
        ..Options::default()
    })?;
    run(&lab, count).inspect_err(|_| lab.show_logs())
}

fn run(lab: &Lab, count: usize) -> Result<()> {
    let (node, ext) = (lab.host("n1"), lab.host("ext"));
    lab.serve(&ext, PORT)?;
    let pods = Mutex::new(Vec::new());
    for batch in Vec::from_iter(0..count).chunks(50) {
        side_by_side(batch, |index| {
            // It goes with the lab, which is far quicker.
            let tenant = ManuallyDrop::new(lab.tenant(&format!("t{index}"), "layer3")?);
            let started = tenant.run([tenant.pod("client", "n1")])?;
            (pods.lock().map_err(|_| anyhow!("a thread panicked"))?).extend(started);
            Ok(())
        })?;
    }
    let pods = pods.into_inner()?;
    let (outside, own) = (lab.addresses(&ext)?, lab.addresses(&node)?);
    let everyone_gets_out = || {
        side_by_side(&pods, |pod| {
            for (&server, &source) in outside.iter().zip(&own) {
                let answer = pod.netns.reach(Protocol::Udp, (server, PORT))?;
                ensure!(answer.client == source, "{answer:?}");
            }
            Ok(())
        })
    };
    // Nobody has these addresses, so each datagram causes ARP broadcasts.
    let socket = (ext.netns()?).enter(|| Ok(UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?))?;
    let broadcast = |hosts: std::ops::Range<u8>| -> Result<()> {
        for host in hosts {
            socket.send_to(b"?", (Ipv4Addr::new(172, 18, 0, host), PORT))?;
        }
        Ok(())
    };
    let sent_to = |bridge: &str| -> Result<Vec<u64>> {
        let ports = node.sh(&format!("ovs-ofctl -O OpenFlow13 dump-ports {bridge}"))?;
        let counts = ports.split("port ").filter(|it| !it.starts_with("LOCAL"));
        let counts = counts.filter_map(|it| Some(it.split_once("tx pkts=")?.1.split_once(',')?.0));
        Ok(counts.map(str::parse).collect::<Result<_, _>>()?)
    };
    let total = |bridge| -> Result<u64> { Ok(sent_to(bridge)?.iter().sum()) };

    broadcast(100..170)?;
    everyone_gets_out()?;
    ensure!(
        sent_to("br-tenants")?.len() == count,
        "a network has no patch port"
    );
    // Counters lag, so a round may still show the answers to the pods.
    let mut rounds = (170..250).step_by(10).cycle();
    eventually("broadcasts that only the default router gets", || {
        let (first, before) = (
            rounds.next().unwrap_or(170),
            [total("br-ex")?, total("br-tenants")?],
        );
        broadcast(first..first + 10)?;
        eventually("the broadcasts to be counted", || {
            ensure!(total("br-ex")? >= before[0] + 20, "they have not arrived");
            Ok(())
        })?;
        ensure!(
            total("br-tenants")? == before[1],
            "the tenants' routers got packets"
        );
        Ok(())
    })?;
    let log = node.daemon("ovs-vswitchd").log()?;
    ensure!(!log.contains("resubmit actions"), "{log}");
    Ok(())
}
