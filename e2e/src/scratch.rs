//! Folders and ports that no other test uses, in this process or any other.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow};
use tempfile::TempDir;

/// This process's folder, and the shell that removes it once its standard input closes.
/// Destructors cannot do that: shared servers are never dropped, and a test may be killed.
static ROOT: LazyLock<std::io::Result<(PathBuf, Child)>> = LazyLock::new(|| {
    let root = TempDir::with_prefix("ovnkube-e2e-")?.keep();
    let cleaner = Command::new("sh")
        .args([
            "-c",
            r#"read -r _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#,
        ])
        .arg(&root)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    Ok((root, cleaner))
});

/// An empty folder, removed when it is dropped or when the process ends.
pub fn scratch_dir() -> Result<TempDir> {
    let (root, _) = ROOT
        .as_ref()
        .map_err(|error| anyhow!("making a temporary folder: {error}"))?;
    Ok(TempDir::new_in(root)?)
}

/// A loopback TCP port that stays reserved while its server is stopped.
#[derive(Debug)]
pub struct ReservedPort {
    number: u16,
    _claim: UnixListener,
}

impl ReservedPort {
    /// Picks a port below the kernel's ephemeral range, where no outgoing connection can take it.
    /// An abstract socket of the same name keeps other tests away from it.
    pub fn reserve() -> Result<Self> {
        let claim = |number: u16| {
            let name = net::SocketAddr::from_abstract_name(format!("ovnkube-e2e-{number}")).ok()?;
            let _claim = UnixListener::bind_addr(&name).ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Self { number, _claim })
        };
        (20_000..30_000)
            .find_map(claim)
            .context("no free port from 20000 to 29999")
    }

    /// The port on 127.0.0.1.
    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }
}
