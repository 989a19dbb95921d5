//! The control socket of an OVN or Open vSwitch daemon, which `ovs-appctl` also uses.
//!
//! A daemon answers from its main loop, so an answer shows that this loop runs. A paused daemon
//! accepts the connection and stays silent, so every caller needs a timeout.

use std::path::Path;
use std::{fs, io};

use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

const LARGEST_REPLY: u64 = 4 << 20;

pub(crate) struct ControlSocket(UnixStream);

#[derive(Deserialize)]
struct Reply {
    result: Option<String>,
    error: Option<String>,
}

impl ControlSocket {
    /// Connects to `NAME.ctl` or `NAME.PID.ctl`. Each is tried, since a daemon that was killed
    /// leaves its socket behind, and one in a container has another process id than we would see.
    pub async fn connect(run_dir: &Path, name: &str) -> io::Result<Self> {
        let is_its_socket = |file: &str| {
            let middle = file.strip_prefix(name)?.strip_suffix(".ctl")?;
            Some(middle.is_empty() || middle.strip_prefix('.')?.parse::<u32>().is_ok())
        };
        for entry in fs::read_dir(run_dir)?.flatten() {
            if entry.file_name().to_str().and_then(is_its_socket) == Some(true)
                && let Ok(stream) = UnixStream::connect(entry.path()).await
            {
                return Ok(Self(stream));
            }
        }
        Err(io::ErrorKind::NotFound.into())
    }

    /// Runs one command, and returns what it prints.
    pub async fn call(&mut self, command: &str, arguments: &[&str]) -> io::Result<String> {
        let request = json!({"id": 0, "method": command, "params": arguments});
        self.0.write_all(request.to_string().as_bytes()).await?;
        let (mut stream, mut text) = ((&mut self.0).take(LARGEST_REPLY), Vec::new());
        while stream.read_buf(&mut text).await? > 0 {
            match serde_json::from_slice::<Reply>(&text) {
                Err(error) if error.is_eof() => {}
                reply => {
                    let Reply { result, error } = reply?;
                    return result.ok_or_else(|| io::Error::other(error.unwrap_or_default()));
                }
            }
        }
        Err(io::ErrorKind::UnexpectedEof.into())
    }

    /// The daemon's process id, if it is in our PID namespace or below.
    pub(super) fn pid(&self) -> Option<i32> {
        self.0.peer_cred().ok()?.pid().filter(|&pid| pid > 0)
    }
}
