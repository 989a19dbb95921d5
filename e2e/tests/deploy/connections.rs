//! Connections that must outlast a change, and probes that must be denied throughout it.

use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use ovnkube_e2e::eventually;
use ovnkube_e2e::lab::{Netns, Protocol};

/// The port on which a [`Connection`] is accepted.
pub const TCP_PORT: u16 = 8081;
/// A connection that carries nothing for this long counts as broken.
const BROKEN_AFTER: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(20);

/// Both ends of an established TCP connection.
pub struct Connection {
    name: String,
    client: TcpStream,
    server: TcpStream,
    traffic: Traffic,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Traffic {
    Busy,
    /// It sends nothing during the change, so nothing can rebuild its conntrack entries.
    Idle,
}

impl Connection {
    /// Opens a busy and an idle connection from `client` to `to`, which must lead to `server`.
    pub fn open(path: &str, client: &Netns, to: SocketAddr, server: &Netns) -> Result<[Self; 2]> {
        let listener = server.enter(|| Ok(TcpListener::bind((any(to.ip()), TCP_PORT))?))?;
        listener.set_nonblocking(true)?;
        let open = |traffic| {
            let name = format!("{path} ({to}), {traffic:?}");
            let connect = || Ok(TcpStream::connect_timeout(&to, Duration::from_secs(5))?);
            let client = eventually(&name, || client.enter(connect))?;
            let (server, _) = eventually(&name, || Ok(listener.accept()?))?;
            for end in [&client, &server] {
                end.set_read_timeout(Some(BROKEN_AFTER))?;
            }
            let connection = Self {
                name,
                client,
                server,
                traffic,
            };
            connection.exchange()?;
            anyhow::Ok(connection)
        };
        Ok([open(Traffic::Busy)?, open(Traffic::Idle)?])
    }

    /// Sends a byte each way. The server sends first, since NAT and policies pass that direction
    /// only for a tracked connection.
    fn exchange(&self) -> Result<Duration> {
        let start = Instant::now();
        for (mut from, mut to) in [(&self.server, &self.client), (&self.client, &self.server)] {
            from.write_all(b"?")
                .and_then(|()| to.read_exact(&mut [0]))
                .with_context(|| format!("{} broke", self.name))?;
        }
        Ok(start.elapsed())
    }

    /// Returns how long the slowest exchange took.
    fn run(&self, done: &AtomicBool) -> Result<Duration> {
        let mut slowest = Duration::ZERO;
        while !done.load(Ordering::Relaxed) {
            if self.traffic == Traffic::Busy {
                slowest = slowest.max(self.exchange()?);
            }
            thread::sleep(PAUSE);
        }
        Ok(slowest.max(self.exchange()?))
    }
}

/// A path that works now, and that a policy will close.
pub struct ForbiddenPath {
    from: Netns,
    to: SocketAddr,
    sender: UdpSocket,
    receiver: UdpSocket,
}

impl ForbiddenPath {
    /// Shows that the path works. `lab-whoami` must answer on `to`, in the namespace `server`.
    pub fn while_open(from: &Netns, to: SocketAddr, server: &Netns) -> Result<Self> {
        let path = Self {
            from: from.clone(),
            to,
            sender: from.enter(|| Ok(UdpSocket::bind((any(to.ip()), 0))?))?,
            receiver: server.enter(|| Ok(UdpSocket::bind((to.ip(), 0))?))?,
        };
        path.receiver.set_read_timeout(Some(PAUSE))?;
        from.reach(Protocol::Tcp, to)?;
        eventually("a datagram to arrive", || {
            path.datagram_arrives()?.then_some(()).context("none has")
        })?;
        Ok(path)
    }

    /// Waits until the policy is in force.
    pub fn wait_until_denied(&self) -> Result<()> {
        eventually("the policy", || self.ensure_denied())?;
        // Datagrams from before the policy may still be queued.
        while self.receiver.recv(&mut [0]).is_ok() {}
        Ok(())
    }

    fn ensure_denied(&self) -> Result<()> {
        (self.from.ensure_denied(Protocol::Tcp, self.to))
            .with_context(|| format!("TCP to {} must be denied", self.to))
    }

    fn datagram_arrives(&self) -> Result<bool> {
        self.sender.send_to(b"?", self.receiver.local_addr()?)?;
        match self.receiver.recv(&mut [0]) {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Sends one datagram that must be dropped. TCP retries at most once a second, so only a stream
    /// of datagrams can find shorter openings.
    fn ensure_datagram_dropped(&self) -> Result<()> {
        if self.datagram_arrives()? {
            bail!("a datagram reached {}", self.to.ip());
        }
        Ok(())
    }
}

/// Runs `change`, and fails if it fails or a forbidden path opens meanwhile. Prints each
/// connection's outcome, and returns the errors of those that broke.
pub fn broken_by(
    connections: &[Connection],
    forbidden: &[ForbiddenPath],
    change: impl FnOnce() -> Result<()>,
) -> Result<Vec<String>> {
    let done = &AtomicBool::new(false);
    thread::scope(|scope| {
        let finish = SetOnDrop(done);
        let running: Vec<_> = (connections.iter())
            .map(|connection| (&connection.name, scope.spawn(|| connection.run(done))))
            .collect();
        let mut probes = Vec::new();
        for path in forbidden {
            for probe in [
                ForbiddenPath::ensure_denied,
                ForbiddenPath::ensure_datagram_dropped,
            ] {
                probes.push(scope.spawn(move || {
                    while !done.load(Ordering::Relaxed) {
                        probe(path)?;
                    }
                    probe(path)
                }));
            }
        }
        let outcome = change();
        drop(finish);

        let mut broken = Vec::new();
        for (name, thread) in running {
            match join(thread) {
                Ok(slowest) => println!("{name}: kept, the slowest exchange took {slowest:.2?}"),
                Err(error) => {
                    println!("{error:#}");
                    broken.push(format!("{error:#}"));
                }
            }
        }
        outcome?;
        probes.into_iter().try_for_each(join)?;
        Ok(broken)
    })
}

/// Ends the threads even if the change panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn join<T>(thread: ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a probe panicked"))?
}

fn any(family_of: IpAddr) -> IpAddr {
    match family_of {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    }
}
