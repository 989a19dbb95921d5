//! Pods with the chart's labels, through which a workstation reaches the lab's agents.
//!
//! The lab's agents are daemons of their hosts. In each of these pods, `ovnkube-rs` is a script that
//! runs the real program on the pod's host.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Host, IMAGE, Lab, Role};
use crate::objects::{self, With, key_of};
use crate::programs::search_path;
use crate::{Chart, Kind, product, program, scratch_dir};

/// A machine outside the lab that has only kubectl, our plugin and an administrator's kubeconfig.
pub struct Workstation {
    home: TempDir,
    kubeconfig: PathBuf,
}

impl Workstation {
    /// `kubectl ovnkube WORDS`, where the words are separated by spaces. kubectl replaces itself
    /// with the plugin, so a signal to this process reaches it.
    pub fn command(&self, words: &str) -> Result<Command> {
        let mut command = Command::new(program("kubectl")?);
        command.env_clear().current_dir(self.folder());
        command
            .env("PATH", self.folder())
            .env("HOME", self.folder());
        command.env("KUBECONFIG", &self.kubeconfig);
        command.arg("ovnkube").args(words.split_whitespace());
        Ok(command)
    }

    /// The folder in which its commands run.
    pub fn folder(&self) -> &Path {
        self.home.path()
    }
}

impl Lab {
    /// Makes sure that every node has the pod `ovnkube-node-NODE`, and that `n1` has
    /// `ovnkube-controller`. They stay for later tests. The lab needs kubelets.
    pub fn workstation(&self) -> Result<Workstation> {
        let lock = File::create(self.dir.join("chart-pods.lock"))?;
        lock.lock()?;
        let (agent, controller) = match self.options.zones {
            true => (Role::Zone, Role::ClusterManager),
            false => (Role::Node, Role::Master),
        };
        let mut pods = vec![self.chart_pod(&self.host("n1"), controller)?];
        for node in self.nodes() {
            pods.push(self.chart_pod(&node, agent)?);
        }
        let api = self.api()?;
        if api.find(Kind::NAMESPACE, Chart::NAMESPACE)?.is_none() {
            api.create(&objects::namespace(Chart::NAMESPACE))?;
        }
        for pod in &pods {
            // A new namespace gets its service account a moment later.
            self.wait_until("a pod to be accepted", || {
                (api.find(Kind::POD, &key_of(pod))?).map_or_else(|| api.create(pod), Ok)
            })?;
        }
        for pod in &pods {
            self.wait_for_pod(&key_of(pod))?;
        }
        let home = scratch_dir()?;
        symlink(product("ovnkube-rs")?, home.path().join("kubectl-ovnkube"))?;
        let kubeconfig = api.kubeconfig().to_owned();
        Ok(Workstation { home, kubeconfig })
    }

    /// As in the chart, the role and the zone are in the pod's spec, and a process that is started
    /// in the pod gets only the other settings.
    fn chart_pod(&self, node: &Host, role: Role) -> Result<Value> {
        let (name, component, container) = match role {
            Role::Node | Role::Zone => (format!("ovnkube-node-{}", node.name()), "node", "agent"),
            _ => ("ovnkube-controller".to_owned(), "controller", "controller"),
        };
        let flags = self.product_flags(node, role, &[])?.into_iter();
        let (own, shared): (Vec<_>, Vec<_>) =
            flags.partition(|flag| flag.starts_with("--init-") || flag.starts_with("--zone="));
        let own = own.iter().map(|it| it.replace(node.name(), "$(NODE_NAME)"));
        let folder = self.dir.join("chart-pods").join(&name);
        self.write_script(&folder, &shared)?;
        let key = format!("{}/{name}", Chart::NAMESPACE);
        Ok(objects::named(Kind::POD, &key).with(json!({
            "metadata": {"labels": {
                "app.kubernetes.io/name": "ovnkube-rs",
                "app.kubernetes.io/component": component,
            }},
            "spec": {
                "nodeName": node.name(),
                "hostNetwork": true,
                "hostPID": true,
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 0,
                "volumes": [{"name": "script", "hostPath": {"path": folder}}],
                "containers": [{
                    "name": container,
                    "image": IMAGE,
                    "command": ["sh", "-c", "echo started with \"$@\"; exec sleep 1000d", "sh"],
                    "args": Vec::from_iter(own),
                    "env": [
                        {"name": "PATH", "value": "/script:/bin"},
                        {"name": "NODE_NAME", "value": node.name()},
                    ],
                    "securityContext": {"privileged": true},
                    "volumeMounts": [{"name": "script", "mountPath": "/script"}],
                }],
            },
        })))
    }

    fn write_script(&self, folder: &Path, flags: &[String]) -> Result<()> {
        let script = folder.join("ovnkube-rs");
        if script.exists() {
            return Ok(());
        }
        let flags = Vec::from_iter(flags.iter().map(|flag| format!("'{flag}'")));
        let text = format!(
            "#!/bin/sh\nsubcommand=$1\nshift\n\
             exec nsenter -t 1 -m /usr/bin/env PATH='{}' '{}' \"$subcommand\" {} \"$@\"\n",
            env::join_paths(search_path())?.display(),
            self.dir.join("ovnkube-rs").display(),
            flags.join(" "),
        );
        fs::create_dir_all(folder)?;
        fs::write(&script, text)?;
        let executable = fs::Permissions::from_mode(0o755);
        Ok(fs::set_permissions(script, executable)?)
    }
}
