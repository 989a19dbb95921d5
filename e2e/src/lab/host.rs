//! One machine of the lab, seen from outside.

use std::env;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::Pid;

use super::init::{self, Processes, Request};
use super::{HostDaemon, Netns, cgroup, crash, filesystem};
use crate::daemon::{read_log, tail};
use crate::programs::{built, search_path};
use crate::{Run, eventually, program};

/// A PID 1 in its own network, mount, PID, UTS and IPC namespaces.
#[derive(Clone, Debug)]
pub struct Host {
    lab: PathBuf,
    name: String,
}

impl Host {
    pub(super) fn new(lab: &Path, name: &str) -> Self {
        Self {
            lab: lab.to_owned(),
            name: name.to_owned(),
        }
    }

    /// Its host name, which is also the name of its Node.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn is_node(&self) -> bool {
        self.name.starts_with('n')
    }

    /// Its folder, which has the same path inside and outside.
    pub fn dir(&self) -> PathBuf {
        self.lab.join(&self.name)
    }

    /// Where the host's file `inside`, such as `/run/openvswitch/db.sock`, is found from outside.
    /// An absolute symbolic link, such as `/var/run`, leads out of the host: do not go through one.
    pub fn path(&self, inside: &str) -> Result<PathBuf> {
        Ok(format!("/proc/{}/root{inside}", self.pid()?).into())
    }

    /// Its network namespace, to send probes from.
    pub fn netns(&self) -> Result<Netns> {
        Ok(Netns(format!("/proc/{}/ns/net", self.pid()?).into()))
    }

    /// A command that runs `program` on this host, with the lab's environment and none of ours.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = self.clean_command("nsenter")?;
        command.arg(format!("--target={}", self.pid()?));
        command
            .args(["--net", "--mount", "--pid", "--uts", "--ipc"])
            .arg(program);
        Ok(command)
    }

    /// Runs a shell script on this host, up to its first failure, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.command("sh")?.args(["-ec", script]).run()
    }

    /// A daemon of this host, such as `ovnkube`, `kubelet` or `ovs-vswitchd`.
    pub fn daemon(&self, name: &str) -> HostDaemon {
        HostDaemon::new(self, name)
    }

    /// Every daemon that was ever started on this host and not removed.
    pub fn daemons(&self) -> Result<Vec<HostDaemon>> {
        let entries = fs::read_dir(self.dir().join("daemons"))?;
        entries
            .map(|entry| Ok(self.daemon(&entry?.file_name().to_string_lossy())))
            .collect()
    }

    /// Starts the host. Only one that will run containers needs cgroups of its own.
    pub(super) fn boot(&self, cgroups: bool) -> Result<()> {
        let dir = self.dir();
        for folder in ["daemons", "log", crash::FOLDER] {
            fs::create_dir_all(dir.join(folder))?;
        }
        if cgroups {
            cgroup::create(&dir)?;
        }
        let log = dir.join("log/init.log");
        let output = File::create(&log)?;
        self.clean_command("setsid")?
            .args([
                "--fork", "unshare", "--net", "--mount", "--pid", "--uts", "--ipc",
            ])
            .args(["--fork", "--kill-child", "--mount-proc"])
            .arg(built("lab")?)
            .arg("init")
            .arg(&dir)
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output)
            .run()?;
        // Init prints nothing unless it fails.
        eventually(&format!("{} to boot", self.name), || {
            match read_log(&log)?.is_empty() {
                true => self.ask(&Request::List).map(|_| Ok(())),
                false => Ok(Err(anyhow!("{} did not boot\n{}", self.name, tail(&log)))),
            }
        })?
    }

    /// Kills PID 1, upon which the kernel ends the host's processes and frees its mounts and links.
    pub(super) fn destroy(&self) -> Result<()> {
        if let Ok(pid) = self.pid() {
            kill(pid, Signal::SIGKILL)?;
            eventually(&format!("{} to end", self.name), || {
                ensure!(kill(pid, None).is_err(), "process {pid} is still there");
                Ok(())
            })?;
        }
        cgroup::remove(&self.dir())
    }

    pub(super) fn is_on(&self) -> bool {
        self.dir().join(init::SOCKET).exists()
    }

    /// Kills the host, and keeps its persistent files for the next [`Host::boot`].
    pub fn power_off(&self) -> Result<()> {
        // Init records the daemons that have crashed before it answers.
        self.ask(&Request::List)?;
        filesystem::save_overlays(self)?;
        self.destroy()?;
        fs::remove_dir_all(self.dir().join("run"))?;
        Ok(fs::remove_file(self.dir().join(init::SOCKET))?)
    }

    pub(super) fn ask(&self, request: &Request) -> Result<Processes> {
        init::ask(self.connect()?, request).with_context(|| format!("on {}", self.name))
    }

    /// The process id of the host's init. It comes from the socket's peer credentials, so it is
    /// never stale or reused.
    fn pid(&self) -> Result<Pid> {
        let pid = getsockopt(&self.connect()?, PeerCredentials)?.pid();
        ensure!(
            pid > 1,
            "{} cannot be reached from within the lab",
            self.name
        );
        Ok(Pid::from_raw(pid))
    }

    fn connect(&self) -> Result<UnixStream> {
        UnixStream::connect(self.dir().join(init::SOCKET))
            .with_context(|| format!("the lab has no running host {:?}", self.name))
    }

    fn clean_command(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(program(name)?);
        command
            .env_clear()
            .env("PATH", env::join_paths(search_path())?)
            .env("HOME", self.dir())
            // Kubernetes' servers then spend less CPU on collecting garbage, for some more memory.
            .env("GOGC", "400");
        Ok(command)
    }
}
