//! The outside host, and long UDP flows to it. Each flow has a port of its own there, which tells
//! whose packet has arrived whatever its source is.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Host, Lab, Pod, Protocol};
use ovnkube_e2e::{eventually, members};
use serde_json::Value;

/// They are on no node's link, so only a default route leads there.
pub const FAR: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];
const PORTS: Range<u16> = 9100..9113;
const INTERVAL: Duration = Duration::from_millis(50);
/// A flow ends by itself after this many datagrams.
const MOST_DATAGRAMS: usize = 36_000;
/// So many datagrams in a row must fare alike.
const STREAK: usize = 10;

pub struct Outside {
    host: Host,
    next_port: AtomicU16,
}

impl Outside {
    pub fn start(lab: &Lab) -> Result<Self> {
        let host = lab.host("ext");
        let listen = PORTS.flat_map(|port| FAR.map(|ip| SocketAddr::new(ip, port)));
        lab.serve_at(&host, "far", &Vec::from_iter(listen))?;
        for (ip, address, far) in [("ip", "ipv4_addr", FAR[0]), ("ip6", "ipv6_addr", FAR[1])] {
            host.sh(&format!(
                "nft 'add table {ip} record
                add set {ip} record seen {{ type inet_service . ifname . {address}; flags dynamic; }}
                add chain {ip} record arrivals {{ type filter hook prerouting priority -400; }}
                add rule {ip} record arrivals {ip} daddr {far} meta l4proto {{ tcp, udp }} \
                    add @seen {{ th dport . iifname . {ip} saddr }}'"
            ))?;
        }
        Ok(Self {
            host,
            next_port: AtomicU16::new(PORTS.start),
        })
    }

    /// Starts a flow in each family, from `source_port` unless that is 0.
    pub fn flow<'a>(&'a self, pod: &Pod, source_port: u16) -> Result<Flow<'a>> {
        let port = self.next_port.fetch_add(1, Ordering::Relaxed);
        ensure!(PORTS.contains(&port), "the outside host has no port left");
        let answers = [Arc::default(), Arc::default()];
        for ((&own, far), answers) in pod.ips.iter().zip(FAR).zip(&answers) {
            let socket = pod
                .netns
                .enter(|| Ok(UdpSocket::bind((own, source_port))?))?;
            socket.connect((far, port))?;
            socket.set_nonblocking(true)?;
            let answers = Arc::downgrade(answers);
            thread::spawn(move || send(&socket, &answers));
        }
        Ok(Flow {
            outside: self,
            pod: pod.clone(),
            port,
            answers,
        })
    }

    /// Each port with a link and a source by which a packet has reached it.
    fn seen(&self) -> Result<BTreeSet<(u16, String, IpAddr)>> {
        let mut seen = BTreeSet::new();
        for family in ["ip", "ip6"] {
            let listing = self
                .host
                .sh(&format!("nft --json list set {family} record seen"))?;
            let listing: Value = serde_json::from_str(&listing)?;
            for element in members(&listing["nftables"][1]["set"]["elem"]) {
                seen.insert(serde_json::from_value(element["concat"].clone())?);
            }
        }
        Ok(seen)
    }

    /// Forgets the packets that have arrived so far.
    pub fn forget(&self) -> Result<()> {
        (self
            .host
            .sh("nft 'flush set ip record seen; flush set ip6 record seen'"))
        .map(drop)
    }
}

/// For each datagram, the source that the outside host reported before the next was sent.
type Answers = Mutex<Vec<Option<IpAddr>>>;

fn send(socket: &UdpSocket, answers: &Weak<Answers>) {
    for _ in 0..MOST_DATAGRAMS {
        // A failure shows as a missing answer.
        let _ = socket.send(b"?");
        thread::sleep(INTERVAL);
        let (mut reply, mut source) = ([0; 128], None);
        while let Ok(length) = socket.recv(&mut reply) {
            let text = String::from_utf8_lossy(&reply[..length]);
            source = text
                .split_whitespace()
                .last()
                .and_then(|it| it.parse().ok());
        }
        let Some(answers) = answers.upgrade() else {
            return;
        };
        (answers.lock().unwrap_or_else(PoisonError::into_inner)).push(source);
    }
}

/// Dropping it ends it.
pub struct Flow<'a> {
    outside: &'a Outside,
    pub pod: Pod,
    pub port: u16,
    answers: [Arc<Answers>; 2],
}

impl Flow<'_> {
    /// Waits until the datagrams from now on are answered, and are seen to come from `sources`. A new
    /// TCP connection must then have the same source.
    pub fn leaves_as(&self, sources: &[IpAddr]) -> Result<()> {
        self.wait_until(&format!("to leave as {sources:?}"), |family, answers| {
            let latest = answers.iter().rev().flatten().take(2);
            latest.eq([&sources[family]; 2])
        })?;
        for (far, source) in FAR.into_iter().zip(sources) {
            let answer = self.pod.netns.reach(Protocol::Tcp, (far, self.port))?;
            ensure!(answer.client == *source, "{}: {answer:?}", self.pod.name);
        }
        Ok(())
    }

    /// Waits until the datagrams from now on get no answers.
    pub fn is_dropped(&self) -> Result<()> {
        self.wait_until("to be dropped", |_, answers| {
            answers.ends_with(&[None; STREAK])
        })
    }

    /// Fails if a packet of this flow's port has arrived by another link or from another source.
    pub fn ensure_only(&self, allowed: &[(&str, &[IpAddr])]) -> Result<()> {
        let mut seen = self.outside.seen()?;
        seen.retain(|(port, link, source)| {
            *port == self.port
                && !allowed
                    .iter()
                    .any(|it| it.0 == link && it.1.contains(source))
        });
        ensure!(
            seen.is_empty(),
            "packets of {} arrived as {seen:?}",
            self.pod.name
        );
        Ok(())
    }

    /// Waits until packets of both families have arrived by `link` from `sources`.
    pub fn arrives_by(&self, link: &str, sources: &[IpAddr]) -> Result<()> {
        eventually(&format!("{} to arrive by {link}", self.pod.name), || {
            let seen = self.outside.seen()?;
            let has = |source: &IpAddr| seen.contains(&(self.port, link.to_owned(), *source));
            ensure!(sources.iter().all(has), "{seen:?}");
            Ok(())
        })
    }

    fn wait_until(
        &self,
        what: &str,
        holds: impl Fn(usize, &[Option<IpAddr>]) -> bool,
    ) -> Result<()> {
        let all = || {
            self.answers
                .iter()
                .map(|it| it.lock().unwrap_or_else(PoisonError::into_inner))
        };
        all().for_each(|mut answers| answers.clear());
        eventually(&format!("the flow of {} {what}", self.pod.name), || {
            let mut all = all().enumerate();
            all.try_for_each(|(family, answers)| {
                let last = &answers[answers.len().saturating_sub(3)..];
                (holds(family, &answers).then_some(()))
                    .with_context(|| format!("{}: {last:?}", FAR[family]))
            })
        })
    }
}
