//! What an egress address is to the host that holds it, and when the host fails its probes.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use ovnkube_e2e::lab::{Host, OVNKUBE, PORT, Protocol, is_timeout};
use ovnkube_e2e::{Kind, Run, eventually, eventually_eq, product, side_by_side};
use serde_json::json;

use super::HEALTH_PORT;
use super::scene::{ADDRESSES, HOST_PORT, Scene, at, spec};

pub fn only_answers_for_the_addresses(scene: &Scene) -> Result<()> {
    let (lab, api, n2) = (scene.lab, scene.lab.api()?, scene.lab.host("n2"));
    let (own, ext) = (lab.addresses(&n2)?, lab.addresses(&lab.host("ext"))?);
    let annotation = |name| api.wait_for_annotation(Kind::NODE, "n2", name);
    eventually_eq("the annotation", json!(ADDRESSES), || {
        annotation("k8s.ovn.org/bridge-egress-ips")
    })?;
    for name in ["k8s.ovn.org/host-cidrs", "k8s.ovn.org/l3-gateway-config"] {
        let text = annotation(name)?.to_string();
        ensure!(!text.contains("101/"), "{name} is {text}");
    }
    for (to, own) in at(&ext, PORT).into_iter().zip(&own) {
        let answer = n2.netns()?.reach(Protocol::Tcp, to)?;
        ensure!(answer.client == *own, "{answer:?}");
    }
    let ports = [PORT, scene.node_port, HOST_PORT];
    let calls = ports.into_iter().flat_map(|it| [(it, 0), (it, 1)]);
    side_by_side(calls, |(port, family)| {
        scene.ext.reach(Protocol::Tcp, (own[family], port))?;
        let ping = format!("ping -c 1 -W 5 {}", ADDRESSES[family]);
        eventually("an answer to ping", || scene.ext.sh(&ping))?;
        match scene.ext.ask(Protocol::Tcp, (ADDRESSES[family], port)) {
            Err(error) if is_timeout(&error) => Ok(()),
            outcome => bail!("port {port} of the egress address gave {outcome:?}"),
        }
    })?;

    let listening = n2.sh(&format!("ss -Htln sport = {HEALTH_PORT}"))?;
    let addresses = listening.split_whitespace().flat_map(str::parse);
    let addresses: Vec<SocketAddr> = addresses.collect();
    ensure!(addresses.len() == 2, "{listening}");
    let n1 = lab.host("n1").netns()?;
    addresses.iter().try_for_each(|to| {
        let connect = || Ok(TcpStream::connect_timeout(to, Duration::from_secs(5))?);
        eventually("the health service", || n1.enter(connect)).map(drop)
    })
}

/// Whether the host answers a probe. It comes by loopback, so that it needs no link and no switch.
fn answers_probes(host: &Host) -> Result<bool> {
    let to = (Ipv4Addr::LOCALHOST, HEALTH_PORT).into();
    let connect = || Ok(TcpStream::connect_timeout(&to, Duration::from_secs(1))?);
    let probe = host.netns()?.enter(connect);
    Ok(!probe.is_err_and(|error| is_timeout(&error)))
}

/// The address is on `eth1` of `n3`, whose probes come by `eth0`.
pub fn a_dead_link_moves_its_address(scene: &Scene) -> Result<()> {
    let (lab, api, n3) = (scene.lab, scene.lab.api()?, scene.lab.host("n3"));
    let address = IpAddr::from([172, 19, 0, 101]);
    let wait_for = |node: &str| {
        eventually_eq("the assignment", [node], || scene.holders("second"))?;
        let show = format!("ip address show dev eth1 | grep {address}/32");
        eventually("the address on eth1", || lab.host(node).sh(&show))?;
        eventually_eq("the annotation", json!([address]), || {
            api.wait_for_annotation(Kind::NODE, node, "k8s.ovn.org/secondary-host-egress-ips")
        })
    };
    // An object that is created sooner might be assigned before `n3` has answered a probe.
    scene.set_assignable("n3", true)?;
    eventually("the less loaded node to get the address", || {
        api.put_spec(Kind::EGRESS_IP, "second", spec(&[address], "none"))?;
        let holder = eventually("an assignment", || match scene.holders("second")?.pop() {
            Some(holder) => Ok(holder),
            None => bail!("there is none"),
        })?;
        if holder != "n3" {
            api.delete(Kind::EGRESS_IP, "second")?;
            bail!("{holder} has it");
        }
        Ok(())
    })?;
    wait_for("n3")?;

    lab.host("underlay").sh("ip link set n3-eth1 down")?;
    wait_for("n2")?;
    eventually("n3 to let go", || {
        n3.sh(&format!("! ip address | grep {address}/"))
    })?;
    ensure!(!answers_probes(&n3)?, "n3 answers again, with no carrier");
    let events = api.events(Kind::NODE, "n3")?;
    let is_reported = events.iter().any(|it| it["reason"] == "EgressLinkDown");
    ensure!(is_reported, "{events:?}");

    lab.host("underlay").sh("ip link set n3-eth1 up")?;
    api.delete(Kind::EGRESS_IP, "second")?;
    scene.set_assignable("n3", false)?;
    eventually_eq("n3 to answer", true, || answers_probes(&n3))
}

/// It leaves the lab of no further use.
pub fn gives_up_when_it_must(scene: &Scene) -> Result<()> {
    let (lab, n1, n2) = (scene.lab, scene.lab.host("n1"), scene.lab.host("n2"));
    ensure!(answers_probes(&n1)?, "n1 fails its probes already");
    n1.daemon("ovs-vswitchd").kill()?;
    eventually_eq("n1 to fail its probes", false, || answers_probes(&n1))?;
    n1.daemon("ovs-vswitchd").restart()?;
    eventually_eq("n1 to answer", true, || answers_probes(&n1))?;

    // Each way is tried in one mode. In zones, the flag would reach the zone's controller too.
    let agent = n2.daemon(OVNKUBE);
    if lab.options.zones {
        scene.checked_capture()?;
        agent.stop()?;
        let mut clean_up = n2.command(product("ovnkube-rs")?)?;
        clean_up.args(["--cleanup-node", "n2"]).run()?;
    } else {
        agent.restart_with(&["--enable-egress-ip=false"])?;
    }
    eventually_eq("no address", 0, || Ok(scene.held_by("n2")?.len()))?;
    eventually("the table to go", || {
        n2.sh("! nft list tables | grep ovnkube-rs-addresses")
    })?;
    Ok(())
}
