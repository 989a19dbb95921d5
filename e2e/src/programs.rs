//! Finding and running the servers, their tools and the product's own binaries.

use std::env;
use std::io::{Seek, Write};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// The folder in which `make setup` unpacks the programs that it does not install system-wide.
fn cache() -> PathBuf {
    let home = || env::home_dir().unwrap_or_default().join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from);
    cache.join("ovnkube-rs")
}

/// The install prefix of the OVN that `$OVNKUBE_OVN` selects, as `e2e/ovn-prefix` prints it.
fn ovn_prefix() -> PathBuf {
    let chosen = env::var("OVNKUBE_OVN").ok();
    match chosen.as_deref().unwrap_or_default() {
        "" => cache().join("ovn-25.03"),
        prefix if prefix.starts_with('/') => prefix.into(),
        version => cache().join(format!("ovn-{version}")),
    }
}

/// The folders to search for programs, in order: the chosen OVN's, `PATH`, the `sbin` folders that
/// an ordinary user's `PATH` lacks, and the cached Kubernetes.
pub(crate) fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    (["bin", "sbin"].map(|folder| ovn_prefix().join(folder)))
        .into_iter()
        .chain(env::split_paths(&path))
        .chain(["/usr/sbin", "/sbin"].map(PathBuf::from))
        .chain([cache().join("kubernetes/bin")])
        .collect()
}

/// The path of the chosen OVN's schema `ovn-nb`, `ovn-sb` or `vswitch`.
pub fn schema(name: &str) -> Result<String> {
    let project = match name {
        "vswitch" => "openvswitch",
        _ => "ovn",
    };
    let path = ovn_prefix().join(format!("share/{project}/{name}.ovsschema"));
    ensure!(
        path.is_file(),
        "{} is missing: run `make setup`, or see OVNKUBE_OVN in docs/testing.md",
        path.display()
    );
    Ok(path.display().to_string())
}

/// The chosen OVN's year and month, such as `(25, 3)`.
pub fn ovn_version() -> Result<(u32, u32)> {
    let banner = Command::new(program("ovn-northd")?)
        .arg("--version")
        .run()?;
    let numbers = banner.split_whitespace().nth(1).unwrap_or_default();
    let mut numbers = numbers.split('.').map_while(|number| number.parse().ok());
    (numbers.next().zip(numbers.next())).with_context(|| format!("no version in {banner:?}"))
}

/// The path of an installed server or tool.
pub fn program(name: &str) -> Result<PathBuf> {
    search_path()
        .into_iter()
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .with_context(|| format!("{name} is not installed: run `make setup`"))
}

/// The path of a binary of this workspace, beside the running executable.
pub(crate) fn built(name: &str) -> Result<PathBuf> {
    let mut path = env::current_exe()?;
    path.pop();
    if path.ends_with("deps") {
        path.pop();
    }
    path.push(name);
    ensure!(
        path.is_file(),
        "{} is missing: run `cargo build --workspace`",
        path.display()
    );
    Ok(path)
}

/// The path of a product binary: in `$OVNKUBE_BIN_DIR` if that is set, else the one just built.
pub fn product(name: &str) -> Result<PathBuf> {
    let Some(folder) = env::var_os("OVNKUBE_BIN_DIR") else {
        return built(name);
    };
    let path = PathBuf::from(folder).join(name);
    path.canonicalize()
        .with_context(|| format!("OVNKUBE_BIN_DIR names {}", path.display()))
}

/// `defaults` as flags, less those that `extra` sets itself, followed by `extra`.
pub(crate) fn flags_with_overrides(
    defaults: &[(&str, String)],
    extra: &[impl AsRef<str>],
) -> Vec<String> {
    let extra = extra.iter().map(AsRef::as_ref);
    let overridden = |name: &str| {
        extra.clone().any(|flag| {
            flag.starts_with('-') && flag.trim_start_matches('-').split('=').next() == Some(name)
        })
    };
    defaults
        .iter()
        .filter(|(name, _)| !overridden(name))
        .map(|(name, value)| format!("--{name}={value}"))
        .chain(extra.clone().map(String::from))
        .collect()
}

/// Runs a command to its end.
pub trait Run {
    /// Its standard output, trimmed. A failure carries the command line and all that it printed.
    fn run(&mut self) -> Result<String>;

    /// Like [`Run::run`], with `input` on its standard input.
    fn run_with_input(&mut self, input: &str) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<String> {
        let output = self
            .output()
            .with_context(|| format!("starting {self:?}"))?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{self:?}: {}\n{stdout}{stderr}",
            output.status
        );
        Ok(stdout.trim().to_owned())
    }

    fn run_with_input(&mut self, input: &str) -> Result<String> {
        let mut file = tempfile::tempfile()?;
        file.write_all(input.as_bytes())?;
        file.rewind()?;
        self.stdin(file).run()
    }
}
