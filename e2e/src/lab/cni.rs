//! Calling the CNI plugin as a container runtime does.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::product::PLUGIN;
use super::{Host, Netns};
use crate::objects::With;
use crate::{Run, eventually};

impl Host {
    /// What a runtime would pass the plugin, from the first file in `/etc/cni/net.d`.
    pub fn cni_config(&self) -> Result<Value> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.dir().join("cni-conf"))? {
            let file = entry?.path();
            if file
                .extension()
                .is_some_and(|end| end == "conf" || end == "conflist")
            {
                files.push(file);
            }
        }
        let file = files
            .into_iter()
            .min()
            .context("/etc/cni/net.d has no config")?;
        let config: Value = serde_json::from_slice(&fs::read(file)?)?;
        Ok(match config["plugins"].get(0) {
            Some(plugin) => plugin
                .clone()
                .with(json!({"name": config["name"], "cniVersion": config["cniVersion"]})),
            None => config,
        })
    }

    /// The plugin on this node, set to do `verb`. It wants a config on its standard input.
    pub fn cni_command(&self, verb: &str) -> Result<Command> {
        let mut command = self.command(format!("/opt/cni/bin/{PLUGIN}"))?;
        command
            .env("CNI_COMMAND", verb)
            .env("CNI_PATH", "/opt/cni/bin");
        Ok(command)
    }

    /// Waits until CNI STATUS succeeds. A kubelet starts no pod while the network is not ready.
    pub fn wait_for_agent(&self) -> Result<()> {
        eventually(&format!("the agent of {}", self.name()), || {
            let config = self.cni_config()?.with(json!({"cniVersion": "1.1.0"}));
            let mut status = self.cni_command("STATUS")?;
            status.run_with_input(&config.to_string()).map(drop)
        })
    }
}

/// An empty network namespace on a node, as a runtime makes for a pod.
#[derive(Clone, Debug)]
pub struct Sandbox {
    /// The container id, which is also the name of the namespace.
    pub id: String,
    node: Host,
    args: String,
}

impl Sandbox {
    /// Makes one for `pod`, an object as the API server returned it.
    pub fn create(node: &Host, pod: &Value) -> Result<Self> {
        let id = format!("{:032x}{:032x}", fastrand::u128(..), fastrand::u128(..));
        node.sh(&format!("ip netns add {id}; ip -netns {id} link set lo up"))?;
        let [namespace, name, uid] = ["namespace", "name", "uid"]
            .map(|field| pod["metadata"][field].as_str().unwrap_or_default());
        let args = format!(
            "IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};\
             K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={uid}"
        );
        Ok(Self {
            id,
            node: node.clone(),
            args,
        })
    }

    /// The plugin, set to do `verb` for this sandbox's `eth0`.
    pub fn cni_command(&self, verb: &str) -> Result<Command> {
        let mut command = self.node.cni_command(verb)?;
        command
            .env("CNI_CONTAINERID", &self.id)
            .env("CNI_NETNS", self.file())
            .env("CNI_IFNAME", "eth0")
            .env("CNI_ARGS", &self.args);
        Ok(command)
    }

    /// Runs `verb` with the node's own config, and returns what the plugin printed.
    pub fn cni(&self, verb: &str) -> Result<String> {
        self.cni_command(verb)?
            .run_with_input(&self.node.cni_config()?.to_string())
    }

    /// The namespace, to send probes from.
    pub fn netns(&self) -> Result<Netns> {
        Ok(Netns(self.node.path(&self.file())?))
    }

    /// Removes the namespace, and tells the plugin nothing.
    pub fn remove(&self) -> Result<()> {
        self.node
            .sh(&format!("ip netns delete {}", self.id))
            .map(drop)
    }

    /// Its path on the node.
    pub(super) fn file(&self) -> String {
        format!("/run/netns/{}", self.id)
    }
}
