//! The record of daemons that ended without being asked to. It outlasts a restart of the daemon.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::init::{self, Request};
use super::{Host, Lab};
use crate::daemon::tail;

/// The subfolder of a host's folder that has one file for each crash.
pub(super) const FOLDER: &str = "crashes";

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Crash {
    pub daemon: String,
    /// As `waitpid` gives it.
    status: i32,
    /// The cause, and the end of the log as it was then.
    pub report: String,
    pub file: PathBuf,
}

impl Crash {
    /// Records a crash in `host`, the folder of the daemon's host.
    pub fn record(host: &Path, daemon: &str, status: ExitStatus) -> Result<()> {
        let name = host.file_name().unwrap_or_default().display();
        let log = tail(&host.join(format!("log/{daemon}.log")));
        let time = UNIX_EPOCH.elapsed()?.as_nanos();
        let crash = Self {
            daemon: daemon.to_owned(),
            status: status.into_raw(),
            report: format!("{daemon} on {name} ended unexpectedly, with {status}\n{log}"),
            file: host.join(FOLDER).join(format!("{time}-{daemon}")),
        };
        // Renaming keeps a reader from seeing half of it.
        let new = host.join("crash.new");
        fs::write(&new, serde_json::to_vec(&crash)?)?;
        Ok(fs::rename(new, crash.file)?)
    }

    pub fn status(&self) -> ExitStatus {
        ExitStatus::from_raw(self.status)
    }
}

impl Host {
    /// The host's recorded crashes, oldest first.
    pub(super) fn crashes(&self) -> Result<Vec<Crash>> {
        // Init records every daemon that has ended before it answers.
        self.ask(&Request::List)?;
        let mut crashes = fs::read_dir(self.dir().join(FOLDER))?
            .map(|entry| Ok(serde_json::from_slice(&fs::read(entry?.path())?)?))
            .collect::<Result<Vec<Crash>>>()?;
        crashes.sort_by(|a, b| a.file.cmp(&b.file));
        Ok(crashes)
    }
}

impl Lab {
    pub(super) fn crashes(&self) -> Result<Vec<Crash>> {
        let mut crashes = Vec::new();
        for host in self.hosts()? {
            crashes.extend(host.crashes()?);
        }
        Ok(crashes)
    }

    /// Fails if a daemon has crashed and is still down. Crashes from before a host's last boot do
    /// not count, since its daemons may not have started yet.
    pub(super) fn ensure_no_daemon_is_down_after_a_crash(&self) -> Result<()> {
        let written = |file: &Path| file.metadata()?.modified();
        for host in self.hosts()? {
            let booted = written(&host.dir().join(init::SOCKET))?;
            for crash in host.crashes()? {
                let daemon = host.daemon(&crash.daemon);
                let counts = written(&crash.file)? >= booted && daemon.exists();
                ensure!(!counts || daemon.ensure_running().is_ok(), crash.report);
            }
        }
        Ok(())
    }

    /// Fails with the report of every crash that is not among the `earlier` ones.
    pub(super) fn ensure_no_crash_since(&self, earlier: &[Crash]) -> Result<()> {
        let crashes = self.crashes()?;
        let new = crashes.iter().filter(|crash| !earlier.contains(crash));
        let reports: Vec<_> = new.map(|crash| crash.report.as_str()).collect();
        ensure!(reports.is_empty(), "{}", reports.join("\n"));
        Ok(())
    }
}
