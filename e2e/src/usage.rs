//! The CPU time and memory that a process has used, read from `/proc`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::Daemon;

/// The unit of `/proc/PID/stat`, on every architecture that OVN runs on.
const TICK: Duration = Duration::from_millis(10);

/// A process's folder in `/proc`.
pub struct Usage(pub PathBuf);

impl Usage {
    /// The usage of a daemon's current process.
    pub fn of(daemon: &Daemon) -> Self {
        Self(format!("/proc/{}", daemon.pid()).into())
    }

    /// User and system time, with that of the children that it has waited for.
    pub fn cpu(&self) -> Result<Duration> {
        let stat = fs::read_to_string(self.0.join("stat"))?;
        let (_, after_name) = stat.rsplit_once(") ").context("stat names no program")?;
        let times = after_name.split(' ').skip(11).take(4);
        Ok(TICK * times.map(str::parse::<u32>).sum::<Result<u32, _>>()?)
    }

    /// The most memory that it has had resident.
    pub fn peak_mebibytes(&self) -> Result<f64> {
        Ok(status(&self.0, "VmHWM:")? as f64 / 1024.0)
    }

    /// How often each of its present threads has gone to sleep.
    pub fn sleeps(&self) -> Result<BTreeMap<PathBuf, usize>> {
        let threads = fs::read_dir(self.0.join("task"))?;
        threads
            .map(|thread| {
                let thread = thread?.path();
                let sleeps = status(&thread, "voluntary_ctxt_switches:")?;
                Ok((thread, sleeps))
            })
            .collect()
    }
}

fn status(folder: &Path, field: &str) -> Result<usize> {
    let status = fs::read_to_string(folder.join("status"))?;
    let mut lines = status.lines();
    let value = lines.find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(value
        .with_context(|| format!("no {field} in {}", folder.display()))?
        .parse()?)
}
