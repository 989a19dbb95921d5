//! The caller's side of a subcommand that runs in a pod.

use anyhow::{Context, Result, anyhow, bail};
use futures::FutureExt;
use futures::future::BoxFuture;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::AttachedProcess;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader, ReadHalf, SimplexStream, WriteHalf};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::attached::HEARTBEAT;

/// The exit statuses that are verdicts. 2 means that there is no answer.
const VERDICTS: [u8; 4] = [0, 1, 3, 4];
const KEPT_STDERR_BYTES: usize = 4096;

/// A running subcommand. Dropping it closes the connection, which ends the subcommand.
pub(in crate::inspect) struct Process {
    /// Keep reading it. While it is full no heartbeat is sent, and after a minute the subcommand ends.
    pub stdout: BufReader<ReadHalf<SimplexStream>>,
    place: String,
    status: BoxFuture<'static, Option<Status>>,
    stderr: AbortOnDropHandle<Vec<u8>>,
    interrupt: CancellationToken,
    _heartbeat: AbortOnDropHandle<()>,
    _connection: AttachedProcess,
}

impl Process {
    pub(super) fn new(mut connection: AttachedProcess, place: String) -> Result<Self> {
        let streams = (connection.stdin(), connection.stdout(), connection.stderr());
        let (Some(stdin), Some(stdout), Some(stderr)) = streams else {
            bail!("the session with {place} lacks a stream");
        };
        let status = connection.take_status();
        let interrupt = CancellationToken::new();
        let heartbeat = send_heartbeats(stdin, interrupt.clone());
        Ok(Self {
            stdout: BufReader::new(stdout),
            status: status.context("the session has no status")?.boxed(),
            stderr: AbortOnDropHandle::new(tokio::spawn(tail(stderr))),
            _heartbeat: AbortOnDropHandle::new(tokio::spawn(heartbeat)),
            _connection: connection,
            interrupt,
            place,
        })
    }

    /// Interrupts the subcommand, as Ctrl-C would. What it then prints can still be read, except
    /// from an API server older than 1.30.
    pub fn interrupt(&self) {
        self.interrupt.cancel();
    }

    /// Discards the remaining output, and waits for the exit status. If the subcommand has no
    /// answer or was killed, the error has the last line of its standard error.
    pub async fn finish(self) -> Result<u8> {
        Ok(self.finish_with_last_line().await?.0)
    }

    /// Like [`Process::finish`], and also returns the last line of standard error.
    pub async fn finish_with_last_line(mut self) -> Result<(u8, String)> {
        tokio::io::copy(&mut self.stdout, &mut tokio::io::sink()).await?;
        let (place, status) = (self.place, self.status.await);
        let status = status.with_context(|| format!("the connection to {place} broke"))?;
        let stderr = self.stderr.await.unwrap_or_default();
        let stderr = String::from_utf8_lossy(&stderr);
        let last_line = stderr.lines().rfind(|line| !line.trim().is_empty());
        if let Some(code) = exit_code(&status).filter(|code| VERDICTS.contains(code)) {
            return Ok((code, last_line.unwrap_or_default().to_owned()));
        }
        let complaint = last_line.or(status.message.as_deref()).unwrap_or("failed");
        let complaint = complaint.trim_start_matches("ovnkube-rs: ");
        let hint = match complaint.contains("no such flag")
            || complaint.contains("stray word")
            || complaint.contains("is not a flag")
        {
            true => " (the pod may run an older version of ovnkube-rs)",
            false => "",
        };
        Err(anyhow!("in {place}: {complaint}{hint}"))
    }
}

async fn send_heartbeats(mut stdin: WriteHalf<SimplexStream>, interrupt: CancellationToken) {
    let beat = async {
        sleep(HEARTBEAT).await;
        while stdin.write_all(b"\n").await.is_ok() {
            sleep(HEARTBEAT).await;
        }
    };
    interrupt.run_until_cancelled(beat).await;
    let _ = stdin.shutdown().await;
}

/// Reads to the end, since a full pipe would stall standard output too.
async fn tail(mut stream: ReadHalf<SimplexStream>) -> Vec<u8> {
    let (mut kept, mut chunk) = (Vec::new(), [0; 1024]);
    while let Ok(length @ 1..) = stream.read(&mut chunk).await {
        kept.extend_from_slice(&chunk[..length]);
        kept.drain(..kept.len().saturating_sub(KEPT_STDERR_BYTES));
    }
    kept
}

fn exit_code(status: &Status) -> Option<u8> {
    if status.status.as_deref() == Some("Success") {
        return Some(0);
    }
    let mut causes = status.details.as_ref()?.causes.iter().flatten();
    let cause = causes.find(|it| it.reason.as_deref() == Some("ExitCode"))?;
    cause.message.as_ref()?.parse().ok()
}
