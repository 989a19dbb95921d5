//! PID 1 of a host. It starts and signals daemons on request, records those that crash, and reaps
//! every orphan.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use super::crash::Crash;
use super::{filesystem, state};
use crate::daemon::is_crash;

pub(super) const SOCKET: &str = "init.sock";

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    List,
    Spawn { name: String, argv: Vec<String> },
    Signal { name: String, signal: i32 },
}

/// The daemons that are running, by name. Every request is answered with them.
pub(super) type Processes = BTreeMap<String, Process>;

#[derive(Serialize, Deserialize)]
pub(super) struct Process {
    /// In the host's PID namespace.
    pub pid: i32,
    pub argv: Vec<String>,
    /// The signals that it has been sent on request.
    sent: Vec<i32>,
}

impl Process {
    /// Whether the exit followed a requested signal. After SIGTERM, some servers exit with a code
    /// other than 0.
    fn ended_as_asked(&self, status: ExitStatus) -> bool {
        let asked = status.signal().is_some() || self.sent.contains(&(Signal::SIGTERM as i32));
        asked && !is_crash(status, &self.sent)
    }
}

pub(super) fn ask(mut socket: UnixStream, request: &Request) -> Result<Processes> {
    socket.write_all(&serde_json::to_vec(request)?)?;
    socket.shutdown(Shutdown::Write)?;
    let answer: Result<Processes, String> =
        serde_json::from_str(&std::io::read_to_string(socket)?)?;
    answer.map_err(|error| anyhow!(error))
}

/// Runs as PID 1 of the host whose folder is `dir`, until it is killed. The caller has created the
/// namespaces.
pub fn run_as_init(dir: &Path) -> Result<()> {
    ensure!(
        std::process::id() == 1,
        "this is for the first process of a lab host only"
    );
    let listener = UnixListener::bind(dir.join(SOCKET))?;
    ensure!(
        !dir.with_file_name(state::CLOSING).exists(),
        "the lab is being taken down"
    );
    let name = dir
        .file_name()
        .context("a host needs a name")?
        .to_string_lossy();
    std::fs::write("/proc/sys/kernel/hostname", &*name)?;
    filesystem::make_private(dir, &name)?;
    listener.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(serve(dir, listener))
}

async fn serve(dir: &Path, listener: UnixListener) -> Result<()> {
    let listener = tokio::net::UnixListener::from_std(listener)?;
    let mut exits = signal(SignalKind::child())?;
    let mut processes = Processes::new();
    loop {
        tokio::select! {
            _ = exits.recv() => reap(dir, &mut processes)?,
            client = listener.accept() => {
                reap(dir, &mut processes)?;
                // Errors are ignored, since a client that only wanted our process id disconnects
                // without a request.
                answer(dir, client?.0.into_std()?, &mut processes).ok();
            }
        }
    }
}

fn reap(dir: &Path, processes: &mut Processes) -> Result<()> {
    while let Ok(exit) = waitpid(None, Some(WaitPidFlag::WNOHANG))
        && let Some(pid) = exit.pid()
    {
        let status = ExitStatus::from_raw(match exit {
            WaitStatus::Exited(_, code) => code << 8,
            WaitStatus::Signaled(_, signal, _) => signal as i32,
            _ => continue,
        });
        for (name, process) in processes.extract_if(.., |_, process| process.pid == pid.as_raw()) {
            if !process.ended_as_asked(status) {
                Crash::record(dir, &name, status)?;
            }
        }
    }
    Ok(())
}

fn answer(dir: &Path, mut client: UnixStream, processes: &mut Processes) -> Result<()> {
    client.set_nonblocking(false)?;
    let request = serde_json::from_str(&std::io::read_to_string(&client)?)?;
    let outcome = handle_request(dir, request, processes).map_err(|error| format!("{error:#}"));
    Ok(client.write_all(&serde_json::to_vec(&outcome.map(|()| processes))?)?)
}

fn handle_request(dir: &Path, request: Request, processes: &mut Processes) -> Result<()> {
    match request {
        Request::List => {}
        Request::Spawn { name, argv } => {
            ensure!(!processes.contains_key(&name), "{name} is already running");
            let (program, args) = argv.split_first().context("the command is empty")?;
            let log = File::options()
                .create(true)
                .append(true)
                .open(dir.join(format!("log/{name}.log")))?;
            let child = Command::new(program)
                .args(args)
                .stdout(log.try_clone()?)
                .stderr(log)
                .spawn();
            let child = child.with_context(|| {
                format!("starting {program} (`make setup` installs the servers)")
            })?;
            processes.insert(
                name,
                Process {
                    pid: child.id().cast_signed(),
                    argv,
                    sent: Vec::new(),
                },
            );
        }
        Request::Signal { name, signal } => {
            if let Some(process) = processes.get_mut(&name) {
                process.sent.push(signal);
                kill(Pid::from_raw(process.pid), Signal::try_from(signal)?)?;
            }
        }
    }
    Ok(())
}
