//! A faulty link in front of a real server.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ovnkube_ovsdb::Endpoint;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::server::{OvsdbServer, Sandbox};

/// What happens to the bytes from the server. Bytes to the server always arrive.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// They vanish, and the connection stays open.
    Discard,
    /// The connection is closed instead of carrying any.
    Cut,
    /// A connection is closed once it has carried this many.
    CutAfter(usize),
    /// They arrive 4 KiB at a time, this far apart.
    Trickle(Duration),
    /// The first text is replaced with the second.
    Rewrite(&'static str, &'static str),
}

pub struct Relay {
    sandbox: Sandbox,
    fault: watch::Sender<Fault>,
    open: Arc<AtomicUsize>,
    listener: JoinHandle<()>,
}

impl Relay {
    pub fn to(server: &OvsdbServer) -> Self {
        let sandbox = Sandbox::new();
        let socket = UnixListener::bind(sandbox.path("relay")).unwrap();
        let target = server.sandbox.path("socket");
        let (fault, faults) = watch::channel(Fault::None);
        let open = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&open);
        let listener = tokio::spawn(async move {
            while let Ok((client, _)) = socket.accept().await {
                let (target, faults, open) = (target.clone(), faults.clone(), counter.clone());
                open.fetch_add(1, Ordering::SeqCst);
                tokio::spawn(async move {
                    drop(carry(client, &target, faults).await);
                    open.fetch_sub(1, Ordering::SeqCst);
                });
            }
        });
        Self {
            sandbox,
            fault,
            open,
            listener,
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::Unix(self.sandbox.path("relay").into())
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    pub fn open_connections(&self) -> usize {
        self.open.load(Ordering::SeqCst)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn carry(
    mut client: UnixStream,
    target: &str,
    fault: watch::Receiver<Fault>,
) -> io::Result<()> {
    let mut server = UnixStream::connect(target).await?;
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let downstream = async {
        let (mut buffer, mut carried) = ([0; 4096], 0);
        loop {
            let length = from_server.read(&mut buffer).await?;
            let mut bytes = buffer[..length].to_vec();
            carried += length;
            let fault = *fault.borrow();
            match fault {
                _ if length == 0 => return Ok(()),
                Fault::Cut => return Ok(()),
                Fault::CutAfter(limit) if carried > limit => return Ok(()),
                Fault::Discard => continue,
                Fault::Trickle(pause) => tokio::time::sleep(pause).await,
                Fault::Rewrite(old, new) => {
                    bytes = String::from_utf8_lossy(&bytes).replace(old, new).into();
                }
                Fault::None | Fault::CutAfter(_) => {}
            }
            to_client.write_all(&bytes).await?;
        }
    };
    tokio::select! {
        result = downstream => result,
        result = tokio::io::copy(&mut from_client, &mut to_server) => result.map(drop),
    }
}
