//! Writes a bridge's flows, and notices when they are lost.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::node::linux::netlink::{IoContext, KernelError};
use crate::node::linux::program;

/// A timeout is needed because a suspended ovs-vswitchd accepts connections but never answers.
const TIMEOUT: Duration = Duration::from_secs(60);

const ERROR: u8 = 1;
const ECHO_REQUEST: u8 = 2;
const ECHO_REPLY: u8 = 3;
const STATS_REPLY: u8 = 17;
const HEADER_LENGTH: usize = 8;
/// An OpenFlow 1.0 hello, then Nicira's request to be told of every flow that is deleted or modified.
#[rustfmt::skip]
const SUBSCRIPTION: &[u8] = &[
    1, 0, 0, 8, 0, 0, 0, 1,                         // OFPT_HELLO
    1, 16, 0, 40, 0, 0, 0, 2,                       // OFPT_STATS_REQUEST
    0xff, 0xff, 0, 0, 0, 0, 0x23, 0x20,             // OFPST_VENDOR, Nicira
    0, 0, 0, 2, 0, 0, 0, 0,                         // NXST_FLOW_MONITOR
    0, 0, 0, 1, 0, 0b1100, 0xff, 0xff,              // id, NXFMF_DELETE | NXFMF_MODIFY, any port
    0, 0, 0xff, 0, 0, 0, 0, 0,                      // no match, every table
];

pub(in crate::node::linux) struct Switch {
    name: String,
    socket: PathBuf,
    installed: Option<String>,
    /// A task that ends when a flow is deleted or ovs-vswitchd exits.
    monitor: Option<AbortOnDropHandle<io::Result<u8>>>,
}

impl Switch {
    pub fn new(run_dir: &Path, bridge: &str) -> Self {
        Self {
            name: bridge.to_owned(),
            socket: run_dir.join(format!("{bridge}.mgmt")),
            installed: None,
            monitor: None,
        }
    }

    /// Makes `flows` the whole table, in one bundle that touches only those that differ. Starts no
    /// process if neither they nor the table have changed.
    pub async fn ensure(&mut self, flows: &str) -> Result<(), KernelError> {
        if self.installed.as_deref() != Some(flows) {
            // Watching before writing leaves no moment in which a loss goes unseen. The price is
            // one more pass, which changes nothing, after a write that deletes a flow.
            self.watch().await?;
            self.installed = None;
            self.replace(flows).await?;
            self.installed = Some(flows.to_owned());
        }
        Ok(())
    }

    pub async fn replace(&self, flows: &str) -> Result<(), KernelError> {
        let replaced = self
            .ofctl(&["--bundle", "replace-flows"], &["-"], flows)
            .await;
        replaced
            .map(drop)
            .attempt(|| format!("write the flows of bridge {}", self.name))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the table holds more than the one flow that a bridge starts with.
    pub async fn is_programmed(&mut self) -> Result<bool, KernelError> {
        self.watch().await?;
        let summary = self.ofctl(&["dump-aggregate"], &[], "").await;
        let summary = summary.attempt(|| format!("count the flows of bridge {}", self.name))?;
        let summary = String::from_utf8_lossy(&summary);
        Ok(!summary
            .split_whitespace()
            .any(|word| matches!(word, "flow_count=0" | "flow_count=1")))
    }

    /// Makes the next [`Self::ensure`] compare with the real table.
    pub fn invalidate(&mut self) {
        self.installed = None;
    }

    /// Waits until flows may have been lost. Cancel safe.
    pub async fn disturbed(&mut self) {
        match &mut self.monitor {
            Some(monitor) => drop(monitor.await),
            None => std::future::pending().await,
        }
        self.monitor = None;
        self.invalidate();
    }

    async fn ofctl(
        &self,
        command: &[&str],
        arguments: &[&str],
        input: &str,
    ) -> io::Result<Vec<u8>> {
        let socket = format!("unix:{}", self.socket.display());
        let arguments = [&["--protocols=OpenFlow13"], command, &[&socket], arguments].concat();
        timeout(TIMEOUT, program::run("ovs-ofctl", &arguments, input)).await?
    }

    /// Fails unless ovs-vswitchd is running the bridge.
    pub async fn watch(&mut self) -> Result<(), KernelError> {
        if self.monitor.is_none() {
            let stream = timeout(TIMEOUT, subscribe(&self.socket))
                .await
                .unwrap_or_else(|late| Err(late.into()));
            // A bridge that has OpenFlow 1.0 turned off is left to the periodic check.
            if stream
                .as_ref()
                .is_err_and(|error| error.kind() == io::ErrorKind::Unsupported)
            {
                return Ok(());
            }
            let mut stream =
                stream.attempt(|| format!("reach bridge {} in ovs-vswitchd", self.name))?;
            let monitor = tokio::spawn(async move { next_message(&mut stream).await });
            self.monitor = Some(AbortOnDropHandle::new(monitor));
        }
        Ok(())
    }
}

async fn subscribe(socket: &Path) -> io::Result<UnixStream> {
    let mut stream = UnixStream::connect(socket).await?;
    stream.write_all(SUBSCRIPTION).await?;
    loop {
        match next_message(&mut stream).await? {
            STATS_REPLY => return Ok(stream),
            ERROR => return Err(io::ErrorKind::Unsupported.into()),
            _ => {}
        }
    }
}

/// The type of the next message that is not an echo request.
async fn next_message(stream: &mut UnixStream) -> io::Result<u8> {
    loop {
        let mut message = vec![0; HEADER_LENGTH];
        stream.read_exact(&mut message).await?;
        let length = usize::from(u16::from_be_bytes([message[2], message[3]]));
        message.resize(length.max(HEADER_LENGTH), 0);
        stream.read_exact(&mut message[HEADER_LENGTH..]).await?;
        if message[1] != ECHO_REQUEST {
            return Ok(message[1]);
        }
        message[1] = ECHO_REPLY;
        stream.write_all(&message).await?;
    }
}
