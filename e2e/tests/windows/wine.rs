//! One Wine prefix with the programs installed, which the tests take turns on.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use ovnkube_e2e::{Daemon, Run, program};

pub const INSTALLED: &str = r"C:\Program Files\ovnkube rs";

/// The prefix is kept between runs, since making one takes many seconds.
static WINE: LazyLock<Result<Mutex<Wine>>> = LazyLock::new(|| Wine::start().map(Mutex::new));

pub struct Wine {
    prefix: PathBuf,
    /// The Wine server. Every Windows process ends when it does.
    server: Option<Daemon>,
}

impl Wine {
    pub fn lock() -> Result<MutexGuard<'static, Self>> {
        let wine = WINE.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        Ok(wine.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn start() -> Result<Self> {
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let prefix = scratch.join("wine");
        let mut wine = Self {
            prefix,
            server: None,
        };
        let complete = wine.prefix.join("complete");
        if !complete.exists() {
            fs::remove_dir_all(&wine.prefix).ok();
            fs::create_dir_all(&wine.prefix)?;
            wine.boot()?;
            // The registry is written when the server ends.
            let mut wait = Command::new(program("env")?);
            wait.args(wine.launcher("wineserver")?).arg("-w").run()?;
            fs::write(complete, "")?;
        }
        wine.install(&scratch.join("../x86_64-pc-windows-gnu/debug"))?;
        let mut server = wine.launcher("wineserver")?;
        server.extend(["--foreground", "--persistent"].map(String::from));
        let log = wine.prefix.join("wineserver.log");
        fs::write(&log, "")?;
        let mut server = Daemon::spawn(log, &program("env")?, server)?;
        // A client that comes too soon would start a server of its own.
        server.wait_until("wineserver", || {
            let mut probe = Command::new(program("env")?);
            probe.args(wine.launcher("wineserver")?).arg("-k0").run()
        })?;
        wine.server = Some(server);
        wine.boot()?;
        Ok(wine)
    }

    /// Wine's own services inherit the first program's output, so that must not be a pipe.
    fn boot(&self) -> Result<()> {
        let mut boot = self.command("wineboot")?;
        let status = boot.stdout(Stdio::null()).stderr(Stdio::null()).status()?;
        ensure!(status.success(), "wineboot: {status}");
        Ok(())
    }

    fn install(&self, built: &Path) -> Result<()> {
        let folder = self.path(INSTALLED);
        fs::remove_dir_all(&folder).ok();
        fs::create_dir_all(&folder)?;
        for (file, name) in [
            ("ovnkube-rs.exe", "ovnkube-rs.exe"),
            ("ovnkube-rs.exe", "ovnkube.exe"),
            ("ovn-k8s-cni-overlay.exe", "ovn-k8s-cni-overlay.exe"),
            ("pipe-permissions.exe", "pipe-permissions.exe"),
            ("stand_in.dll", "computenetwork.dll"),
            ("stand_in.dll", "iphlpapi.dll"),
        ] {
            let file = built.join(file).canonicalize();
            let file =
                file.context("the Windows programs are missing: run `make build-windows`")?;
            symlink(file, folder.join(name))?;
        }
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("windows-stand-in");
        Command::new(program("x86_64-w64-mingw32-gcc")?)
            .args(["-shared", "-o"])
            .arg(folder.join("bcryptprimitives.dll"))
            .arg(source.join("bcryptprimitives.c"))
            .arg("-lbcrypt")
            .run()
            .map(drop)
    }

    /// Where a path on drive C is.
    pub fn path(&self, windows: &str) -> PathBuf {
        let relative = windows.trim_start_matches(r"C:\").replace('\\', "/");
        self.prefix.join("drive_c").join(relative)
    }

    pub fn command(&self, windows_program: &str) -> Result<Command> {
        let mut command = Command::new(program("env")?);
        command.env_clear().stdin(Stdio::null());
        command.args(self.launcher("wine")?).arg(windows_program);
        Ok(command)
    }

    /// Starts a program in the folder of `log`. Each of `variables` is `NAME=value`.
    pub fn spawn(&self, log: &str, variables: &[&str], argv: &[&str]) -> Result<Daemon> {
        let mut all: Vec<_> = variables.iter().map(|it| (*it).to_owned()).collect();
        all.extend(self.launcher("wine")?);
        all.extend(argv.iter().map(|it| (*it).to_owned()));
        Daemon::spawn(self.path(log), &program("env")?, all)
    }

    /// Arguments for `env`.
    fn launcher(&self, name: &str) -> Result<Vec<String>> {
        let prefix = self.prefix.display();
        Ok(vec![
            format!("WINEPREFIX={prefix}"),
            format!("HOME={prefix}"),
            "PATH=/usr/bin:/bin".to_owned(),
            "LC_ALL=C.UTF-8".to_owned(),
            "WINEDEBUG=-all,err+module".to_owned(),
            // Disable the first three components, which Wine would otherwise offer to download.
            "WINEDLLOVERRIDES=mscoree,mshtml,winemenubuilder.exe=d;iphlpapi=n,b".to_owned(),
            program(name)?.display().to_string(),
        ])
    }
}
