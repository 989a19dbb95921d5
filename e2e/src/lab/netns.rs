//! Probes sent from inside a network namespace, by a thread of the test itself.

use std::fs::File;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::sched::{CloneFlags, setns};
use socket2::{Domain, Socket, Type};

use crate::{Run, eventually, program};

/// How long one probe waits. It outlasts the first two retransmissions of a SYN.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Above every server of the lab, and below the node ports.
const SOURCE_PORTS: Range<u16> = 11_000..30_000;

/// The network namespace of a pod or a host.
#[derive(Clone, Debug)]
pub struct Netns(pub(super) PathBuf);

/// How a probe travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// An HTTP request.
    Tcp,
    /// One datagram each way.
    Udp,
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
        let reply = self.enter(|| match protocol {
            Protocol::Tcp => Ok(over_tcp(to)?),
            Protocol::Udp => Ok(over_udp(to)?),
        });
        let reply = reply.with_context(|| format!("{protocol:?} to {to}"))?;
        let words = reply
            .lines()
            .last()
            .and_then(|line| line.trim().split_once(" saw "));
        let (server, client) = words.with_context(|| format!("{to} answered {reply:?}"))?;
        Ok(Answer {
            server: server.to_owned(),
            client: client.parse()?,
        })
    }

    /// Sends probes until one is answered.
    pub fn reach(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<Answer> {
        let to = to.into();
        eventually("an answer", || self.ask(protocol, to))
    }

    /// Succeeds if one probe times out or is refused, and fails on any other error.
    pub fn ensure_denied(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<()> {
        use io::ErrorKind::{
            ConnectionRefused, HostUnreachable, PermissionDenied, TimedOut, WouldBlock,
        };
        match self.ask(protocol, to) {
            Ok(answer) => bail!("{} answered", answer.server),
            Err(error) => match error.downcast_ref().map(io::Error::kind) {
                Some(
                    ConnectionRefused | HostUnreachable | PermissionDenied | TimedOut | WouldBlock,
                ) => Ok(()),
                _ => Err(error),
            },
        }
    }

    /// Succeeds if one probe is turned away with a reset or an ICMP error, rather than lost.
    pub fn ensure_refused(&self, protocol: Protocol, to: impl Into<SocketAddr>) -> Result<()> {
        use io::ErrorKind::{ConnectionRefused, HostUnreachable, PermissionDenied};
        match self.ask(protocol, to) {
            Ok(answer) => bail!("{} answered", answer.server),
            Err(error) => match error.downcast_ref().map(io::Error::kind) {
                Some(ConnectionRefused | HostUnreachable | PermissionDenied) => Ok(()),
                _ => Err(error),
            },
        }
    }
}

/// The kernel's random ports repeat, and before 3.1.3 Open vSwitch's userspace datapath aborts on a
/// packet that matches a connection which has expired but is not yet swept away.
fn on_a_new_port(to: SocketAddr, kind: Type) -> io::Result<Socket> {
    static USED: AtomicUsize = AtomicUsize::new(0);
    let turn = USED.fetch_add(1, Ordering::Relaxed) + std::process::id() as usize * 1000;
    let port = SOURCE_PORTS.start + (turn % SOURCE_PORTS.len()) as u16;
    let any = if to.is_ipv4() {
        IpAddr::from(Ipv4Addr::UNSPECIFIED)
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let socket = Socket::new(Domain::for_address(to), kind, None)?;
    socket.bind(&SocketAddr::new(any, port).into())?;
    Ok(socket)
}

fn over_tcp(to: SocketAddr) -> io::Result<String> {
    let socket = on_a_new_port(to, Type::STREAM)?;
    // Or a connection that a new policy cuts would go on sending until it had expired.
    socket.set_tcp_user_timeout(Some(TIMEOUT))?;
    socket.connect_timeout(&to.into(), TIMEOUT)?;
    let mut stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    io::read_to_string(stream)
}

fn over_udp(to: SocketAddr) -> io::Result<String> {
    let socket = UdpSocket::from(on_a_new_port(to, Type::DGRAM)?);
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.connect(to)?;
    socket.send(b"?")?;
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply)?;
    Ok(String::from_utf8_lossy(&reply[..length]).into_owned())
}
