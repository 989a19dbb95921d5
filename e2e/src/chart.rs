//! The Helm chart, on some cluster.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{Api, Run, program};

/// One release of the chart, driven as its user would.
pub struct Chart {
    kubeconfig: PathBuf,
}

impl Chart {
    /// Where it is installed.
    pub const NAMESPACE: &str = "ovn-kubernetes";

    /// This checkout's chart.
    pub const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/chart");

    /// A handle on the chart's release in the cluster of `api`. It installs nothing.
    pub fn on(api: &Api) -> Self {
        let kubeconfig = api.kubeconfig().to_owned();
        Self { kubeconfig }
    }

    /// The key of one of its objects.
    pub fn key(name: &str) -> String {
        format!("{}/{name}", Self::NAMESPACE)
    }

    /// Installs this checkout's chart, or upgrades to it. Each of `values` is a `--set`, over those
    /// of earlier calls.
    pub fn apply(&self, values: &[&str]) -> Result<String> {
        self.apply_from(Self::FOLDER.as_ref(), values)
    }

    /// Like [`Chart::apply`], with the chart in `folder`.
    pub fn apply_from(&self, folder: &Path, values: &[&str]) -> Result<String> {
        self.command("helm")?
            .args(["upgrade", "--install", "ovnkube-rs"])
            .arg(folder)
            .args(["--create-namespace", "--reset-then-reuse-values"])
            .args(values.iter().map(|value| format!("--set={value}")))
            .run()
    }

    /// Runs `helm template`, which cannot look at the cluster.
    pub fn render(&self, values: &[&str]) -> Result<String> {
        self.command("helm")?
            .args(["template", "ovnkube-rs", Self::FOLDER])
            .args(values.iter().map(|value| format!("--set={value}")))
            .run()
    }

    /// Runs `helm uninstall`.
    pub fn uninstall(&self) -> Result<String> {
        self.command("helm")?
            .args(["uninstall", "ovnkube-rs"])
            .run()
    }

    /// Runs `deploy/clean-up-nodes`.
    pub fn clean_up_nodes(&self) -> Result<String> {
        self.script("clean-up-nodes", &[])
    }

    /// Runs one of the scripts in `deploy`.
    pub fn script(&self, name: &str, arguments: &[&str]) -> Result<String> {
        let tools = [program("helm")?, program("kubectl")?];
        let folders = tools.iter().filter_map(|tool| tool.parent());
        let path = std::env::join_paths(folders.chain([Path::new("/usr/bin")]))?;
        Command::new(Path::new(Self::FOLDER).with_file_name(name))
            .env_clear()
            .envs(self.environment())
            .env("PATH", path)
            .args(arguments)
            .run()
    }

    /// Runs `helm` in its namespace, unless `arguments` name another.
    pub fn helm(&self, arguments: &[&str]) -> Result<String> {
        self.command("helm")?.args(arguments).run()
    }

    /// Runs `kubectl` in its namespace.
    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.command("kubectl")?.args(arguments).run()
    }

    fn environment(&self) -> impl Iterator<Item = (&str, &Path)> {
        let home = self.kubeconfig.parent().map(|folder| ("HOME", folder));
        home.into_iter().chain([("KUBECONFIG", &*self.kubeconfig)])
    }

    fn command(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(program(name)?);
        // The environment is cleared, so that the user's proxy, plugins and cache are not used.
        command
            .env_clear()
            .envs(self.environment())
            .args(["--namespace", Self::NAMESPACE]);
        Ok(command)
    }
}
