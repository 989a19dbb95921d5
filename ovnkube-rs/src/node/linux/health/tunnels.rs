//! Pings a few other nodes' management ports, which only a working tunnel can reach.
//!
//! The chassis form a ring in the order of their ids, and each probes the next few. So every node is
//! probed by as many as it probes, however large the cluster is. The ring comes from the tunnel ports
//! in Open vSwitch, so no agent has to watch every Node.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use futures::future::join_all;
use ovnkube_ovsdb::{Condition, Outcome, Transaction};
use prometheus::IntGaugeVec;
use serde::Deserialize;
use smol_str::SmolStr;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;
use tokio::time::{Instant, timeout};

use super::{Misses, PROBE_TIMEOUT};
use crate::controller::southbound::KIND;
use crate::net::{Family, Subnet};
use crate::node::linux::host::Readiness;
use crate::node::linux::ovs::{INTEGRATION_BRIDGE, OvsPort, Rows};
use crate::node::linux::{Agent, southbound};
use crate::objects::Node;
use crate::telemetry::reports::reason;
use crate::telemetry::{Problem, set};

const PEERS: usize = 3;
/// The pause between look-ups of a peer that is silent or unknown doubles, between these limits.
const SHORTEST_LOOKUP_PAUSE: Duration = Duration::from_secs(8);
const LONGEST_LOOKUP_PAUSE: Duration = Duration::from_secs(120);
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(12);
/// A probe sends up to this many requests, since the first may be lost while a MAC is resolved.
const REQUESTS: u32 = 4;

#[derive(Default)]
struct Peer {
    /// Its Node, and the address of its management port.
    target: Option<(SmolStr, IpAddr)>,
    looked_up: Option<Instant>,
    lookup_pause: Duration,
    misses: Misses,
}

pub(super) struct Tunnels {
    /// By chassis id.
    peers: BTreeMap<String, Peer>,
    gauges: IntGaugeVec,
    /// The nodes that have a series in `gauges`.
    shown: BTreeSet<SmolStr>,
}

impl Tunnels {
    pub fn new(gauges: IntGaugeVec) -> Self {
        Self {
            peers: BTreeMap::new(),
            gauges,
            shown: BTreeSet::new(),
        }
    }

    pub async fn probe(&mut self, agent: &Agent) {
        if matches!(*agent.readiness.borrow(), Readiness::NotReady(_)) {
            return;
        }
        let mut before = std::mem::take(&mut self.peers);
        for chassis in agent.ovs.read(next_in_ring) {
            let peer = before.remove(&chassis).unwrap_or_default();
            self.peers.insert(chassis, peer);
        }
        let mut probes = Vec::new();
        for (chassis, peer) in &mut self.peers {
            probes.push(peer.probe(agent, chassis));
        }
        join_all(probes).await;

        let mut gone = std::mem::take(&mut self.shown);
        for peer in self.peers.values() {
            if let Some((node, _)) = &peer.target {
                set(&self.gauges, node, !peer.misses.is_outage());
                gone.remove(node);
                self.shown.insert(node.clone());
            }
        }
        for node in gone {
            let _ = self.gauges.remove_label_values(&[node.as_str()]);
        }
    }

    pub fn is_failing(&self) -> bool {
        self.peers.values().any(|peer| peer.misses.any())
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let silent = self.peers.values().filter(|peer| peer.misses.is_outage());
        silent.filter_map(|peer| {
            let (node, address) = peer.target.as_ref()?;
            let message = format!(
                "Node {node} does not answer pings to {address} through the tunnel; it is down, \
                 or the network between the two blocks the tunnel's UDP port"
            );
            Some(Problem::new(reason::TUNNEL_DOWN, message))
        })
    }
}

impl Peer {
    async fn probe(&mut self, agent: &Agent, chassis: &str) {
        // A silent peer may have got another subnet, or may have left the cluster.
        let is_in_doubt = self.target.is_none() || self.misses.any();
        if is_in_doubt && (self.looked_up).is_none_or(|at| at.elapsed() >= self.lookup_pause) {
            self.lookup_pause =
                (self.lookup_pause * 2).clamp(SHORTEST_LOOKUP_PAUSE, LONGEST_LOOKUP_PAUSE);
            self.looked_up = Some(Instant::now());
            if let Ok(Ok(target)) = timeout(LOOKUP_TIMEOUT, look_up(agent, chassis)).await {
                self.target = target;
            }
        }
        let has_answered = match self.target {
            Some((_, address)) => ping(address).await.is_ok(),
            None => true,
        };
        self.misses.record(has_answered);
    }
}

fn next_in_ring(rows: Rows) -> Vec<String> {
    let bridge = rows.bridge(INTEGRATION_BRIDGE).into_iter();
    let ports = (bridge.flat_map(|bridge| &bridge.ports))
        .filter_map(|port| rows.table::<OvsPort>().get(*port));
    // ovn-controller marks a tunnel with `CHASSIS@ADDRESS`.
    let chassis =
        ports.filter_map(|port| port.external_ids.get("ovn-chassis-id")?.split('@').next());
    successors(rows.setting("system-id").unwrap_or_default(), chassis)
}

fn successors<'a>(own: &str, others: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut nearest = BTreeSet::new();
    for id in others.filter(|id| *id != own) {
        nearest.insert((id < own, id));
        if nearest.len() > PEERS {
            nearest.pop_last();
        }
    }
    nearest.into_iter().map(|(_, id)| id.to_owned()).collect()
}

/// `None` for a chassis that is not a Node with a subnet.
async fn look_up(agent: &Agent, chassis: &str) -> anyhow::Result<Option<(SmolStr, IpAddr)>> {
    #[derive(Deserialize)]
    struct Nodes {
        items: Vec<Node>,
    }

    let mut query = Transaction::new(KIND.name);
    query.select(
        "Chassis",
        &[Condition::equal("name", chassis)],
        &["hostname"],
    );
    let found = southbound::transact(&agent.config.southbound, query).await?;
    let name = match found.first() {
        Some(Outcome::Rows(rows)) => rows.first().and_then(|row| row.get("hostname")?.as_str()),
        _ => None,
    };
    let Some(name) = name.filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    // An agent may list Nodes, but not get one. Version 0 is answered from the server's cache.
    let query = form_urlencoded::Serializer::new(String::new())
        .append_pair("fieldSelector", &format!("metadata.name={name}"))
        .append_pair("resourceVersion", "0")
        .finish();
    let nodes: Nodes = agent.api.get(&format!("/api/v1/nodes?{query}")).await?;
    let mut nodes = nodes.items.iter();
    let node = nodes.find(|node| node.chassis_id().is_some_and(|id| id == chassis));
    Ok(node.and_then(|node| {
        let subnet = node.subnets.as_ref().ok()?.first()?;
        Some((node.name().clone(), subnet.management_address()))
    }))
}

/// The peer's kernel answers, so a dead agent there is not mistaken for a broken tunnel.
async fn ping(address: IpAddr) -> io::Result<()> {
    let (family, address) = (Family::of(address), SocketAddr::new(address, 0));
    let protocol = family.pick(Protocol::ICMPV4, Protocol::ICMPV6);
    let socket = Socket::new(
        Domain::for_address(address),
        Type::RAW.nonblocking(),
        Some(protocol),
    )?;
    socket.connect(&address.into())?;
    let socket = UdpSocket::from_std(socket.into())?;
    // An id and its complement add nothing to a checksum, so that of IPv4 depends only on the type.
    // The kernel computes that of IPv6.
    let [high, low] = fastrand::u16(..).to_be_bytes();
    let (request_type, reply_type) = family.pick((8, 0), (128, 129));
    let request = [request_type, 0, !request_type, 0xff, high, low, !high, !low];
    let is_reply = |packet: &[u8]| {
        // An IPv4 socket also delivers the IP header, so the message is found from the end.
        (packet.last_chunk::<8>()).is_some_and(|it| it[0] == reply_type && it[4..] == request[4..])
    };
    for _ in 0..REQUESTS {
        socket.send(&request).await?;
        let reply = async {
            let mut packet = [0; 128];
            loop {
                let length = socket.recv(&mut packet).await?;
                if is_reply(&packet[..length]) {
                    return Ok(());
                }
            }
        };
        if let Ok(outcome) = timeout(PROBE_TIMEOUT / REQUESTS, reply).await {
            return outcome;
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_node_probes_and_is_probed_by_the_same_few_in_a_cluster_of_any_size() {
        for size in [1, 2, 4, 300] {
            let ids = Vec::from_iter((0..size).map(|index| format!("chassis-{index}")));
            let mut probed = BTreeMap::from_iter(ids.iter().map(|id| (id.clone(), 0)));
            for own in &ids {
                // A chassis with two tunnel addresses has two ports.
                let peers = successors(own, ids.iter().chain(&ids).map(String::as_str));
                assert_eq!(peers.len(), PEERS.min(size - 1));
                for peer in peers {
                    *probed.get_mut(&peer).unwrap() += 1;
                }
            }
            assert!(probed.values().all(|&count| count == PEERS.min(size - 1)));
        }
    }
}
