//! A child process that a test can stop, pause and start again.

use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{background, eventually, program};

/// The exit code of a Rust program that has panicked.
const PANIC_CODE: i32 = 101;

/// A running program. It dies when this value is dropped, or with the test process.
///
/// Dropping it panics if any of its runs ended in a panic, or by a signal that we did not send.
#[derive(Debug)]
pub struct Daemon {
    argv: Vec<OsString>,
    log: PathBuf,
    child: Child,
    /// The signals that this run has been sent.
    sent: Vec<i32>,
    /// The report of the first run that crashed.
    crash: Option<String>,
}

impl Daemon {
    /// Starts `program` in the folder of `log`, with an empty environment.
    pub fn spawn(
        log: PathBuf,
        program: &Path,
        args: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Result<Self> {
        let mut argv = vec![program.into()];
        argv.extend(args.into_iter().map(Into::into));
        let child = launch(&argv, &log)?;
        Ok(Self {
            argv,
            log,
            child,
            sent: Vec::new(),
            crash: None,
        })
    }

    /// Starts it again with the same arguments, killing it first if it still runs.
    pub fn restart(&mut self) -> Result<()> {
        self.kill()?;
        self.child = launch(&self.argv, &self.log)?;
        self.sent.clear();
        Ok(())
    }

    /// Asks it to end, with SIGTERM, and waits until it has.
    pub fn stop(&mut self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.wait()
    }

    /// Ends it with SIGKILL.
    pub fn kill(&mut self) -> Result<()> {
        if self.exit_status()?.is_none() {
            self.sent.push(Signal::SIGKILL as i32);
            self.child.kill()?;
            self.child.wait()?;
        }
        self.exit_status().map(drop)
    }

    /// Freezes it, leaving its connections open.
    pub fn pause(&mut self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    /// Undoes [`Daemon::pause`].
    pub fn resume(&mut self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    /// Waits for it to end by itself.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        eventually(&format!("{:?} to exit", self.argv[0]), || {
            self.exit_status()?.context("it still runs")
        })
    }

    /// Fails, with the end of its log, if it has ended.
    pub fn ensure_running(&mut self) -> Result<()> {
        match self.exit_status()? {
            None => Ok(()),
            Some(status) => bail!(
                "{:?} ended with {status}\n{}",
                self.argv[0],
                tail(&self.log)
            ),
        }
    }

    /// Waits until `ready` succeeds, but gives up at once if the process ends.
    pub fn wait_until<T>(&mut self, what: &str, mut ready: impl FnMut() -> Result<T>) -> Result<T> {
        eventually(what, || match self.ensure_running() {
            Ok(()) => ready().map(Ok),
            Err(ended) => Ok(Err(ended)),
        })?
    }

    /// Waits until its log holds `text`.
    pub fn wait_for_log(&self, text: &str) -> Result<()> {
        eventually(&format!("{text:?} in {}", self.log.display()), || {
            ensure!(self.log()?.contains(text), "it is not there");
            Ok(())
        })
    }

    /// All that it has printed, over all its runs.
    pub fn log(&self) -> Result<String> {
        read_log(&self.log)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once the child has been reaped, its id may be someone else's.
        self.ensure_running()?;
        self.sent.push(signal as i32);
        Ok(kill(Pid::from_raw(self.pid().cast_signed()), signal)?)
    }

    /// How it ended, if it has. A crash is remembered.
    fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.child.try_wait()?;
        if let Some(status) = status.filter(|&status| is_crash(status, &self.sent)) {
            self.crash.get_or_insert_with(|| {
                let (program, log) = (&self.argv[0], tail(&self.log));
                format!("{program:?} crashed, with {status}\n{log}")
            });
        }
        Ok(status)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.kill().ok();
        // The test runner shows this only for a test that failed.
        if !QUIET.load(Ordering::Relaxed) {
            eprintln!("{}", tail(&self.log));
        }
        if let Some(crash) = self.crash.take() {
            fail_test(&anyhow!(crash));
        }
    }
}

/// Whether a process panicked, or died of a signal other than those that it was `sent`.
pub(crate) fn is_crash(status: ExitStatus, sent: &[i32]) -> bool {
    status.code() == Some(PANIC_CODE) || status.signal().is_some_and(|got| !sent.contains(&got))
}

/// Fails the running test from a destructor. A second panic would abort every other test too.
pub(crate) fn fail_test(error: &anyhow::Error) {
    assert!(std::thread::panicking(), "{error:#}");
    eprintln!("{error:#}");
}

static QUIET: AtomicBool = AtomicBool::new(false);

impl Daemon {
    /// Stops daemons from printing their logs when they are dropped. For programs that are not
    /// tests.
    pub fn keep_quiet() {
        QUIET.store(true, Ordering::Relaxed);
    }
}

fn launch(argv: &[OsString], log: &Path) -> Result<Child> {
    let folder = log.parent().context("a log needs a folder")?;
    let output = File::options().create(true).append(true).open(log)?;
    let mut command = Command::new(program("setpriv")?);
    command
        .args(["--pdeathsig", "KILL"])
        .args(argv)
        .current_dir(folder)
        .env_clear()
        .envs(["OVS_RUNDIR", "OVN_RUNDIR"].map(|name| (name, folder)))
        .stdin(Stdio::null())
        .stdout(output.try_clone()?)
        .stderr(output);
    // Spawn from a background thread, because the parent-death signal is sent when the parent
    // *thread* ends, and a test's thread soon does.
    background::run(async move {
        command
            .spawn()
            .with_context(|| format!("starting {command:?}"))
    })
}

pub(crate) fn read_log(log: &Path) -> Result<String> {
    let bytes = fs::read(log).with_context(|| format!("reading {}", log.display()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The last lines of a log, under a heading.
pub(crate) fn tail(log: &Path) -> String {
    const LINES: usize = 30;
    let text = read_log(log).unwrap_or_else(|error| format!("{error:#}"));
    let lines: Vec<_> = text.lines().collect();
    let last = &lines[lines.len().saturating_sub(LINES)..];
    format!("---- {}\n{}", log.display(), last.join("\n"))
}
