//! A daemon on a lab host. The lab remembers its command line, so any process can restart it.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;

use super::Host;
use super::init::{Process, Request};
use crate::daemon::{is_crash, read_log, tail};
use crate::eventually;

/// A daemon on a lab host, by name. Nothing restarts it unless a test does.
///
/// If it ends without being stopped or killed, the test fails when it lets go of the lab, unless
/// it has called [`HostDaemon::expect_exit`].
#[derive(Clone, Debug)]
pub struct HostDaemon {
    host: Host,
    name: String,
}

impl HostDaemon {
    pub(super) fn new(host: &Host, name: &str) -> Self {
        Self {
            host: host.clone(),
            name: name.to_owned(),
        }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it has been created, and not removed.
    pub fn exists(&self) -> bool {
        self.argv_file().exists()
    }

    /// Starts a new daemon, and remembers `argv` as its usual command line.
    pub fn create(&self, argv: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        let argv: Vec<String> = argv.into_iter().map(Into::into).collect();
        let saved = serde_json::to_vec(&argv)?;
        self.spawn(argv)?;
        Ok(fs::write(self.argv_file(), saved)?)
    }

    /// Kills it and forgets it.
    pub fn remove(&self) -> Result<()> {
        fs::remove_file(self.argv_file())?;
        self.kill()
    }

    /// Starts it with its usual command line, killing it first if it still runs.
    pub fn restart(&self) -> Result<()> {
        self.restart_with(&[])
    }

    /// Like [`HostDaemon::restart`], with more flags for this one run.
    pub fn restart_with(&self, flags: &[&str]) -> Result<()> {
        let mut argv = self.usual_argv()?;
        argv.extend(flags.iter().map(|&flag| flag.to_owned()));
        self.kill()?;
        self.spawn(argv)
    }

    /// Asks it to end, with SIGTERM, and waits until it has.
    pub fn stop(&self) -> Result<()> {
        self.end(Signal::SIGTERM)
    }

    /// Ends it with SIGKILL.
    pub fn kill(&self) -> Result<()> {
        self.end(Signal::SIGKILL)
    }

    /// Freezes it, leaving its connections open.
    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    /// Undoes [`HostDaemon::pause`].
    pub fn resume(&self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    /// Waits for it to exit by itself, and returns its exit code. That one exit then does not fail
    /// the test. A panic or a fatal signal still does.
    pub fn expect_exit(&self) -> Result<i32> {
        self.wait_for_end()?;
        let mut crashes = self.host.crashes()?.into_iter();
        let end = crashes.rfind(|crash| crash.daemon == self.name);
        let end = end.with_context(|| format!("{} did not exit by itself", self.name))?;
        let code = end.status().code().filter(|_| !is_crash(end.status(), &[]));
        let code = code.context(end.report)?;
        fs::remove_file(end.file)?;
        Ok(code)
    }

    /// Fails, with the end of its log, if it has ended.
    pub fn ensure_running(&self) -> Result<()> {
        self.running().map(drop)
    }

    /// Its folder in `/proc`, as seen from outside.
    pub fn proc_dir(&self) -> Result<PathBuf> {
        self.host.path(&format!("/proc/{}", self.running()?.pid))
    }

    /// All that it has printed, over all its runs.
    pub fn log(&self) -> Result<String> {
        read_log(&self.log_file())
    }

    /// The end of its log, under a heading.
    pub fn tail(&self) -> String {
        tail(&self.log_file())
    }

    /// Resumes the daemon if a test paused it, and stops it if a test started it with extra flags.
    pub(super) fn undo_test_changes(&self) -> Result<()> {
        self.resume()?;
        match self.process()? {
            Some(process) if process.argv != self.usual_argv()? => self.stop(),
            _ => Ok(()),
        }
    }

    fn running(&self) -> Result<Process> {
        let ended = || {
            format!(
                "{} has ended on {}\n{}",
                self.name,
                self.host.name(),
                self.tail()
            )
        };
        self.process()?.with_context(ended)
    }

    fn process(&self) -> Result<Option<Process>> {
        Ok(self.host.ask(&Request::List)?.remove(&self.name))
    }

    fn spawn(&self, argv: Vec<String>) -> Result<()> {
        self.host
            .ask(&Request::Spawn {
                name: self.name.clone(),
                argv,
            })
            .map(drop)
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        self.host
            .ask(&Request::Signal {
                name: self.name.clone(),
                signal: signal as i32,
            })
            .map(drop)
    }

    fn end(&self, signal: Signal) -> Result<()> {
        self.signal(signal)?;
        self.wait_for_end()
    }

    fn wait_for_end(&self) -> Result<()> {
        eventually(
            &format!("{} to end on {}", self.name, self.host.name()),
            || {
                ensure!(self.process()?.is_none(), "it still runs");
                Ok(())
            },
        )
    }

    fn usual_argv(&self) -> Result<Vec<String>> {
        let missing = || format!("{} has no daemon {:?}", self.host.name(), self.name);
        Ok(serde_json::from_slice(
            &fs::read(self.argv_file()).with_context(missing)?,
        )?)
    }

    fn argv_file(&self) -> PathBuf {
        self.host.dir().join("daemons").join(&self.name)
    }

    fn log_file(&self) -> PathBuf {
        self.host.dir().join(format!("log/{}.log", self.name))
    }
}
