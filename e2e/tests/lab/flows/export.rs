//! `--ipfix-targets`, `--sflow-targets` and `--netflow-targets`, with real collectors' sockets.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Lab, OVNKUBE, PORT, Protocol};
use ovnkube_e2e::{Kind, eventually, eventually_eq, repaired};

#[test]
fn records_reach_their_collectors_while_the_flags_are_given_central_only() -> Result<()> {
    let lab = Lab::alone()?;
    let (node, outside) = (lab.host("n1"), lab.host("ext"));
    let (agent, ns) = (node.daemon(OVNKUBE), lab.namespace("export")?);
    let (own, far) = (lab.addresses(&node)?, lab.addresses(&outside)?);
    let places = [(&outside, far[0]), (&outside, far[1]), (&node, own[0])];
    let mut collectors = Vec::new();
    for (host, ip) in places {
        let socket = host.netns()?.enter(|| Ok(UdpSocket::bind((ip, 0))?))?;
        socket.set_nonblocking(true)?;
        collectors.push((socket.local_addr()?, socket));
    }
    let [ipfix, sflow, netflow]: [SocketAddr; 3] = std::array::from_fn(|it| collectors[it].0);
    let set = |column: &str, table: &str, target: &str| {
        node.sh(&format!(
            "ovs-vsctl -- --id=@it create {table} 'targets=\"{target}\"' -- set bridge br-int {column}=@it"
        ))
    };
    let targets =
        |table: &str| node.sh(&format!("ovs-vsctl --bare --columns=targets list {table}"));

    // Go ovnkube has left its IPFIX row, and an operator has set sFlow by hand.
    set("ipfix", "IPFIX", &ipfix.to_string())?;
    let theirs = SocketAddr::new(far[0], 9).to_string();
    set("sflow", "sFlow", &theirs)?;
    agent.restart_with(&[
        &format!("--ipfix-targets={ipfix}"),
        &format!("--sflow-targets={sflow}"),
        &format!("--netflow-targets=:{}", netflow.port()),
        "--ipfix-sampling=1",
        "--ipfix-cache-max-flows=7",
        "--ipfix-cache-active-timeout=1",
    ])?;
    let [client, server] = ns.run([ns.pod("client", "n1"), ns.pod("server", "n1")])?;
    eventually("an Event about the operator's row", || {
        let events = lab.api()?.events(Kind::NODE, "n1")?;
        let is_it = |it: &serde_json::Value| it["reason"] == "FlowExportFailed";
        ensure!(events.iter().any(is_it), "{events:?}");
        Ok(())
    })?;
    assert_eq!(targets("sFlow")?, theirs);
    let tuning = "ovs-vsctl get IPFIX br-int sampling cache_max_flows cache_active_timeout";
    for damage in [
        "ovs-vsctl set IPFIX br-int sampling=9",
        "ovs-vsctl clear bridge br-int ipfix sflow netflow",
    ] {
        node.sh(damage)?;
        repaired(damage, "1\n7\n1", || node.sh(tuning))?;
    }
    // The agent leaves alone the columns that have no flag.
    node.sh("ovs-vsctl set sFlow br-int sampling=1")?;

    let std::net::IpAddr::V4(source) = client.ips[0] else {
        anyhow::bail!("the pod has no IPv4 address");
    };
    let versions: [&[u8]; 3] = [&[0, 10], &[0, 0, 0, 5], &[0, 5]];
    for ((address, socket), version) in collectors.iter().zip(versions) {
        eventually(&format!("a record of the client at {address}"), || {
            client.netns.reach(Protocol::Tcp, (server.ips[0], PORT))?;
            // NetFlow reports a flow when the datapath forgets it.
            node.sh("ovs-appctl revalidator/purge")?;
            let mut buffer = [0; 2048];
            loop {
                let length = socket.recv(&mut buffer)?;
                let datagram = &buffer[..length];
                assert!(datagram.starts_with(version), "{datagram:?}");
                if datagram.windows(4).any(|it| it == source.octets()) {
                    return Ok(());
                }
            }
        })?;
    }

    agent.kill()?;
    set("sflow", "sFlow", &theirs)?;
    agent.restart_with(&[])?;
    let ours = || Ok(targets("IPFIX")? + &targets("NetFlow")?);
    eventually_eq("our rows to go with their flags", "", ours)?;
    assert_eq!(targets("sFlow")?, theirs);
    node.sh("ovs-vsctl clear bridge br-int sflow").map(drop)
}
