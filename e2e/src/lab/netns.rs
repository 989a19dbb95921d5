//! Probes sent from inside a network namespace, by a thread of the test itself.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use crate::{Run, eventually, program};

/// How long one probe waits. It outlasts the first two retransmissions of a SYN.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a probe that should be denied waits. It outlasts the first retransmission of a SYN.
const DENIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// The source ports of probes: above the ports of the lab's servers, and below the node ports.
const SOURCE_PORTS: Range<u16> = 11_000..30_000;

/// Every probe that has been answered, by its namespace, protocol and destination.
static ANSWERED: Mutex<BTreeSet<(PathBuf, Protocol, SocketAddr)>> = Mutex::new(BTreeSet::new());

/// The network namespace of a pod or a host.
#[derive(Clone, Debug)]
pub struct Netns(pub(super) PathBuf);

/// How a probe travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    /// An HTTP request.
    Tcp,
    /// One datagram each way.
    Udp,
    /// An HTTP request over SCTP, which `lab-whoami` does not serve.
    Sctp,
}

/// What `lab-whoami` said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The name of the pod or host that answered.
    pub server: String,
    /// The address that it saw the probe come from.
    pub client: IpAddr,
}

impl Netns {
    /// Its file, as seen from outside the lab.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Runs `work` on a thread in the namespace. Sockets that it returns stay in there.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let file = File::open(&self.0).with_context(|| format!("opening {}", self.0.display()))?;
        let inside = || {
            setns(file, CloneFlags::CLONE_NEWNET)
                .map_err(Into::into)
                .and_then(|()| work())
        };
        thread::scope(|scope| scope.spawn(inside).join())
            .map_err(|_| anyhow!("a probe panicked"))?
    }

    /// Runs a shell script with this namespace's network and the machine's programs.
    pub fn sh(&self, script: &str) -> Result<String> {
        let path = std::env::join_paths(crate::programs::search_path())?;
        let net = format!("--net={}", self.0.display());
        Command::new(program("nsenter")?)
            .env("PATH", path)
            .args([&net, "sh", "-ec", script])
            .run()
    }

    /// Sends one probe, from a new port. A failure on the wire downcasts to [`io::Error`].
    pub fn ask(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<Answer> {
        let to = to.into();
        self.ask_within(TIMEOUT, protocol, new_source(to), to)
    }

    /// Like [`Netns::ask`], from the address and the port that are given. Port 0 is a new one.
    pub fn ask_from(&self, protocol: Protocol, from: SocketAddr, to: SocketAddr) -> Result<Answer> {
        let port = match from.port() {
            0 => new_source(to).port(),
            port => port,
        };
        self.ask_within(TIMEOUT, protocol, (from.ip(), port).into(), to)
    }

    fn ask_within(
        &self,
        limit: Duration,
        protocol: Protocol,
        from: SocketAddr,
        to: SocketAddr,
    ) -> Result<Answer> {
        // A failure to open the socket says nothing about the network, so it must not downcast to
        // `io::Error`.
        let socket = self.enter(|| Ok(bound_to(protocol, from)?));
        let socket = socket.map_err(|error| anyhow!("opening a probe's socket: {error:#}"))?;
        let reply = match protocol {
            Protocol::Tcp | Protocol::Sctp => over_stream(socket, to, limit),
            Protocol::Udp => over_udp(socket.into(), to, limit),
        };
        let reply = reply.with_context(|| format!("{protocol:?} to {to}"))?;
        let words = reply
            .lines()
            .last()
            .and_then(|line| line.trim().split_once(" saw "));
        let (server, client) = words.with_context(|| format!("{to} answered {reply:?}"))?;
        let (server, client) = (server.to_owned(), client.parse()?);
        answered().insert((self.0.clone(), protocol, to));
        Ok(Answer { server, client })
    }

    /// Sends probes until one is answered.
    pub fn reach(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<Answer> {
        let to = to.into();
        eventually("an answer", || self.ask(protocol, to))
    }

    /// Succeeds if one probe times out or is refused. The same probe must have been answered
    /// before, or a wrong address or a missing route would pass for a denial.
    pub fn ensure_denied(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<()> {
        let to = to.into();
        ensure!(
            answered().contains(&(self.0.clone(), protocol, to)),
            "{protocol:?} to {to} has never been answered, so its failure would show nothing"
        );
        match self.ask_within(DENIAL_TIMEOUT, protocol, new_source(to), to) {
            Ok(answer) => bail!("{} answered {protocol:?} at {to}", answer.server),
            Err(error) if is_timeout(&error) || is_refusal(&error) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Succeeds if one probe is turned away with a reset or an ICMP error, rather than lost.
    pub fn ensure_refused(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<()> {
        match self.ask(protocol, to) {
            Ok(answer) => bail!("{} answered", answer.server),
            Err(error) if is_refusal(&error) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

/// Whether a socket gave up waiting for its peer.
pub fn is_timeout(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::TimedOut | ErrorKind::WouldBlock))
}

/// Whether a socket was turned away with a reset or an ICMP error.
pub fn is_refusal(error: &anyhow::Error) -> bool {
    use ErrorKind::{ConnectionRefused, HostUnreachable, PermissionDenied};
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(
        kind,
        Some(ConnectionRefused | HostUnreachable | PermissionDenied)
    )
}

fn answered() -> MutexGuard<'static, BTreeSet<(PathBuf, Protocol, SocketAddr)>> {
    ANSWERED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Chooses the next source port in sequence. The kernel's random ports repeat, and a probe that
/// matched an earlier one's conntrack entry would get that one's backend and verdict.
fn new_source(to: SocketAddr) -> SocketAddr {
    static USED: AtomicUsize = AtomicUsize::new(0);
    let turn = USED.fetch_add(1, Ordering::Relaxed) + std::process::id() as usize * 1000;
    let port = SOURCE_PORTS.start + (turn % SOURCE_PORTS.len()) as u16;
    let any = if to.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    SocketAddr::new(any, port)
}

fn bound_to(protocol: Protocol, from: SocketAddr) -> io::Result<Socket> {
    let (kind, number) = match protocol {
        Protocol::Tcp => (Type::STREAM, socket2::Protocol::TCP),
        Protocol::Udp => (Type::DGRAM, socket2::Protocol::UDP),
        Protocol::Sctp => (Type::STREAM, socket2::Protocol::SCTP),
    };
    let socket = Socket::new(Domain::for_address(from), kind, Some(number))?;
    if protocol == Protocol::Tcp {
        // Without this timeout, a connection that a new policy cuts would keep retransmitting for
        // minutes.
        socket.set_tcp_user_timeout(Some(TIMEOUT))?;
    }
    socket.bind(&from.into())?;
    Ok(socket)
}

fn over_stream(socket: Socket, to: SocketAddr, limit: Duration) -> Result<String> {
    socket.connect_timeout(&to.into(), limit)?;
    let mut stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(TIMEOUT))?;
    let reply = stream
        .write_all(b"GET / HTTP/1.0\r\n\r\n")
        .and_then(|()| io::read_to_string(stream));
    // The handshake succeeded, so a later error must not count as a timeout or a refusal.
    reply.map_err(|error| anyhow!("connected, and then: {error}"))
}

fn over_udp(socket: UdpSocket, to: SocketAddr, limit: Duration) -> Result<String> {
    socket.set_read_timeout(Some(limit))?;
    socket.connect(to)?;
    socket.send(b"?")?;
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply)?;
    Ok(String::from_utf8_lossy(&reply[..length]).into_owned())
}
