//! The pod's side of a subcommand that a workstation runs: it ends when its caller has gone.
//!
//! A container runtime does not signal a process whose exec session has closed, but it does close
//! its standard input. The caller also writes there regularly, in case the connection dies in silence.

use std::io::{self, Read};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub(in crate::inspect) const FLAG: &str = "attached";
pub(super) const HEARTBEAT: Duration = Duration::from_secs(10);
const LONGEST_SILENCE: Duration = Duration::from_secs(60);
/// How long an interrupted subcommand has to clean up.
pub(in crate::inspect) const GRACE: Duration = Duration::from_secs(5);

/// A token that is cancelled when the caller has gone. If the process is still there well after
/// that, as when it is blocked in a write that nobody reads, it exits.
pub(in crate::inspect) fn watch_caller() -> io::Result<CancellationToken> {
    let (beat, beats) = mpsc::sync_channel(1);
    thread::Builder::new().spawn(move || {
        while matches!(io::stdin().read(&mut [0; 64]), Ok(1..)) && beat.send(()).is_ok() {}
    })?;
    let has_gone = CancellationToken::new();
    let token = has_gone.clone();
    thread::Builder::new().spawn(move || {
        while beats.recv_timeout(LONGEST_SILENCE).is_ok() {}
        token.cancel();
        thread::sleep(2 * GRACE);
        std::process::exit(2);
    })?;
    Ok(has_gone)
}
