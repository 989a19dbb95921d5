//! How long an egress address takes to fail over, with the default timeouts.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use ovnkube_e2e::lab::{Lab, Netns, Options, PORT, Protocol};
use ovnkube_e2e::{Kind, eventually, members};
use serde_json::json;

use crate::figures::{Column, Figure, percentile};

const NAME: &str = "measured";
const ROUNDS: usize = 5;
const PROBE_INTERVAL: Duration = Duration::from_millis(20);
const MOST_PROBES: usize = 750;
/// For the node that was cut off to rejoin, and for its peers to hear from it again.
const RECOVERY: Duration = Duration::from_secs(12);

/// Each egress address, and the names of its figures.
const FAMILIES: [(&str, [&str; 2]); 2] = [
    (
        "172.18.0.101",
        [
            "EgressIP fail-over, IPv4: median",
            "EgressIP fail-over, IPv4: longest",
        ],
    ),
    (
        "fd00:18::101",
        [
            "EgressIP fail-over, IPv6: median",
            "EgressIP fail-over, IPv6: longest",
        ],
    ),
];

pub fn measure(column: &mut Column) -> Result<()> {
    let lab = Lab::start(Options {
        nodes: 3,
        kubelets: false,
        flags: vec!["--enable-egress-ip".into()],
        ..Options::default()
    })?;
    let (api, namespace, outside) = (lab.api()?, lab.namespace("egress")?, lab.host("ext"));
    api.install_crds(&[Kind::EGRESS_IP])?;
    for node in ["n2", "n3"] {
        let label = json!({"metadata": {"labels": {"k8s.ovn.org/egress-assignable": ""}}});
        api.patch(Kind::NODE, node, &label)?;
    }
    let spec = json!({"egressIPs": FAMILIES.map(|it| it.0), "namespaceSelector": {}});
    api.put_spec(Kind::EGRESS_IP, NAME, spec)?;
    lab.serve(&outside, PORT)?;
    let [pod] = namespace.run([namespace.pod("client", "n1")])?;

    for ((address, names), server) in FAMILIES.into_iter().zip(lab.addresses(&outside)?) {
        let (source, server) = (address.parse()?, SocketAddr::new(server, PORT));
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            eventually("an answer to the egress address", || {
                let answer = pod.netns.ask(Protocol::Udp, server)?;
                ensure!(answer.client == source, "{answer:?}");
                Ok(())
            })?;
            let holder = lab.host(&holder_of(&lab, address)?);
            let started = Instant::now();
            lab.cut_off(&holder)?;
            wait_for_answer(&pod.netns, server, source)?;
            times.push(started.elapsed());
            ensure!(
                holder_of(&lab, address)? != holder.name(),
                "{address} was answered without a move"
            );
            lab.reconnect(&holder)?;
            sleep(RECOVERY);
        }
        for (name, percent) in names.into_iter().zip([50, 100]) {
            column.record_time(Figure(name, "s"), percentile(&times, percent));
        }
    }
    Ok(())
}

fn holder_of(lab: &Lab, address: &str) -> Result<String> {
    let object = lab.api()?.get(Kind::EGRESS_IP, NAME)?;
    let mut items = members(&object["status"]["items"]).iter();
    let item = items.find(|item| item["egressIP"] == address);
    let node = item.and_then(|item| item["node"].as_str());
    Ok(node.context("the address is not assigned")?.to_owned())
}

/// Sends each datagram as a new connection, and returns at the first answer to any of them.
fn wait_for_answer(pod: &Netns, server: SocketAddr, source: IpAddr) -> Result<()> {
    pod.enter(|| {
        let (mut sockets, mut reply) = (Vec::new(), [0; 128]);
        for _ in 0..MOST_PROBES {
            let socket = UdpSocket::bind(if server.is_ipv4() {
                "0.0.0.0:0"
            } else {
                "[::]:0"
            })?;
            socket.set_nonblocking(true)?;
            socket.send_to(b"?", server)?;
            sockets.push(socket);
            sleep(PROBE_INTERVAL);
            if let Some(length) = sockets.iter().find_map(|it| it.recv(&mut reply).ok()) {
                let reply = String::from_utf8_lossy(&reply[..length]);
                let expected = format!(" saw {source}\n");
                ensure!(reply.ends_with(&expected), "the answer was {reply:?}");
                return Ok(());
            }
        }
        bail!("{source} did not fail over")
    })
}
