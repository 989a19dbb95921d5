//! A TCP proxy in front of a real server, which injects faults on request.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, bail};
use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

use crate::background;

#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    Cut,
    Stall,
    DropReplies,
}

#[derive(Clone, Copy, Default)]
struct State {
    fault: Fault,
    /// Counts resets. A connection ends once this differs from its value when it opened, however
    /// brief the fault was.
    resets: u64,
    /// Counts freezes. A connection is silent for good once this differs from its value when it
    /// opened.
    freezes: u64,
}

/// Listens on a loopback TCP port, and passes bytes to and from a server.
pub struct Relay {
    address: SocketAddr,
    state: watch::Sender<State>,
    counts: Arc<Counts>,
    listener: JoinHandle<()>,
}

#[derive(Default)]
struct Counts {
    connections: AtomicUsize,
    open: AtomicUsize,
    dropped_bytes: AtomicUsize,
    transactions: AtomicUsize,
}

impl Relay {
    /// Starts a relay in front of `server`, which is `unix:PATH` or `tcp:IP:PORT`.
    pub fn in_front_of(server: &str) -> Result<Self> {
        let server = server.to_owned();
        background::run(async move {
            let socket = TcpListener::bind("127.0.0.1:0").await?;
            let address = socket.local_addr()?;
            let (state, watcher) = watch::channel(State::default());
            let counts = Arc::<Counts>::default();
            let listener = tokio::spawn(accept(socket, server, watcher, counts.clone()));
            Ok(Self {
                address,
                state,
                counts,
                listener,
            })
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where it listens, as a value for `--nb-address`.
    pub fn ovsdb_address(&self) -> String {
        format!("tcp:{}", self.address)
    }

    /// Closes every connection, and new ones as they come.
    pub fn cut(&self) {
        self.set(Fault::Cut);
    }

    /// Holds back all bytes, and closes nothing.
    pub fn stall(&self) {
        self.set(Fault::Stall);
    }

    /// Silences the open connections for good, as a firewall that has lost their state would.
    pub fn freeze_open(&self) {
        self.state.send_modify(|state| state.freezes += 1);
    }

    /// Passes requests on, and discards what the server sends.
    pub fn drop_replies(&self) {
        self.set(Fault::DropReplies);
    }

    /// Ends the fault. Stalled connections go on; those that were losing bytes are closed.
    pub fn heal(&self) {
        self.set(Fault::None);
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.counts.connections.load(Ordering::Relaxed)
    }

    /// How many of those have not ended yet.
    pub fn open_connections(&self) -> usize {
        self.counts.open.load(Ordering::Relaxed)
    }

    /// How many of the server's bytes it has discarded.
    pub fn dropped_bytes(&self) -> usize {
        self.counts.dropped_bytes.load(Ordering::Relaxed)
    }

    /// How many OVSDB transactions its clients have sent in plain text, with or without an effect.
    pub fn transactions(&self) -> usize {
        self.counts.transactions.load(Ordering::Relaxed)
    }

    fn set(&self, fault: Fault) {
        self.state.send_modify(|state| {
            state.resets += u64::from(fault == Fault::Cut || state.fault == Fault::DropReplies);
            state.fault = fault;
        });
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn accept(
    socket: TcpListener,
    server: String,
    state: watch::Receiver<State>,
    counts: Arc<Counts>,
) {
    let mut links = JoinSet::new();
    while let Ok((client, _)) = socket.accept().await {
        counts.connections.fetch_add(1, Ordering::Relaxed);
        let State {
            fault,
            resets,
            freezes,
        } = *state.borrow();
        if fault != Fault::Cut {
            let link = Link {
                state: state.clone(),
                resets,
                freezes,
                counts: counts.clone(),
            };
            counts.open.fetch_add(1, Ordering::Relaxed);
            links.spawn(link.serve(client, server.clone()));
        }
        while links.try_join_next().is_some() {}
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    ToServer,
    ToClient,
}

/// One client's connection.
struct Link {
    state: watch::Receiver<State>,
    resets: u64,
    freezes: u64,
    counts: Arc<Counts>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.counts.open.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Link {
    async fn serve(self, client: TcpStream, server: String) -> Result<()> {
        client.set_nodelay(true)?;
        match server.split_once(':') {
            Some(("unix", path)) => {
                self.join(client, UnixStream::connect(Path::new(path)).await?)
                    .await
            }
            Some(("tcp", address)) => {
                let server = TcpStream::connect(address).await?;
                server.set_nodelay(true)?;
                self.join(client, server).await
            }
            _ => bail!("{server:?} is neither unix:PATH nor tcp:IP:PORT"),
        }
    }

    async fn join(&self, client: TcpStream, server: impl AsyncRead + AsyncWrite) -> Result<()> {
        let (from_client, to_client) = io::split(client);
        let (from_server, to_server) = io::split(server);
        let mut state = self.state.clone();
        let reset = async {
            state
                .wait_for(|state| state.resets != self.resets)
                .await
                .map(drop)
        };
        tokio::select! {
            result = reset => Ok(result?),
            result = self.copy(from_client, to_server, Direction::ToServer) => result,
            result = self.copy(from_server, to_client, Direction::ToClient) => result,
        }
    }

    async fn copy(
        &self,
        mut from: impl AsyncRead + Unpin,
        mut to: impl AsyncWrite + Unpin,
        direction: Direction,
    ) -> Result<()> {
        let mut state = self.state.clone();
        let mut buffer = vec![0; 64 * 1024];
        let mut transactions = TransactionCounter::default();
        loop {
            let length = from.read(&mut buffer).await?;
            let flows = |now: &State| now.fault != Fault::Stall && now.freezes == self.freezes;
            let now = *state.wait_for(flows).await?;
            if length == 0 || now.resets != self.resets {
                return Ok(());
            } else if direction == Direction::ToClient && now.fault == Fault::DropReplies {
                self.counts
                    .dropped_bytes
                    .fetch_add(length, Ordering::Relaxed);
            } else {
                if direction == Direction::ToServer {
                    let found = transactions.count(&buffer[..length]);
                    self.counts.transactions.fetch_add(found, Ordering::Relaxed);
                }
                to.write_all(&buffer[..length]).await?;
            }
        }
    }
}

/// Counts the occurrences of `"transact"` in a stream, even where one is split between reads.
#[derive(Default)]
struct TransactionCounter {
    matched: usize,
}

impl TransactionCounter {
    const METHOD: &[u8] = br#""transact""#;

    fn count(&mut self, bytes: &[u8]) -> usize {
        let mut found = 0;
        for &byte in bytes {
            self.matched = if byte == Self::METHOD[self.matched] {
                self.matched + 1
            } else {
                usize::from(byte == b'"')
            };
            if self.matched == Self::METHOD.len() {
                (self.matched, found) = (0, found + 1);
            }
        }
        found
    }
}
