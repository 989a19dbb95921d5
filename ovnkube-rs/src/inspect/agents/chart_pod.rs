//! One of the chart's pods, and the command line that runs a subcommand in it.

use std::fmt;

use super::attached;
use super::wire::{Container, ContainerStatus, Pod};

const COMPONENT: &str = "app.kubernetes.io/component";
const PROGRAM: &str = "ovnkube-rs";
/// The flags that a subcommand takes over from its container. The others are left out, since one
/// may hold a token, and the API server's audit log records the command.
const INHERITED_FLAGS: [&str; 9] = [
    "--cni-bin-dir",
    "--cni-conf-dir",
    "--config-file",
    "--init-cluster-manager",
    "--init-master",
    "--init-node",
    "--init-ovnkube-controller",
    "--metrics-bind-address",
    "--zone",
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub(in crate::inspect) enum Component {
    /// A Linux node's agent, which with zones is also its zone's controller.
    Node,
    Windows,
    Controller,
    /// The central databases and ovn-northd.
    Database,
    /// Such as Open vSwitch.
    Other,
}

#[derive(Debug)]
pub(in crate::inspect) struct ChartPod {
    pub name: String,
    pub node: String,
    pub component: Component,
    /// The container in which ovnkube-rs runs.
    pub container: String,
    /// Why that container does not run.
    pub not_running: Option<String>,
    pub is_ready: bool,
    pub logs: Vec<Log>,
    is_terminating: bool,
    program: String,
    flags: Vec<String>,
}

#[derive(Debug)]
pub(in crate::inspect) struct Log {
    pub container: String,
    /// Of the run before the last restart.
    pub is_previous: bool,
}

impl ChartPod {
    /// `None` for a pod that has no node yet.
    pub(super) fn of(
        Pod {
            metadata,
            spec,
            status,
        }: Pod,
    ) -> Option<Self> {
        let (component, wanted) = match metadata.labels.get(COMPONENT)?.as_str() {
            "node" => (Component::Node, "agent"),
            "windows" => (Component::Windows, "agent"),
            "controller" => (Component::Controller, "controller"),
            "database" => (Component::Database, ""),
            _ => (Component::Other, ""),
        };
        let container = spec.containers.iter().find(|it| it.name == wanted);
        let container = container.or(spec.containers.first())?;
        let statuses = status.container_statuses;
        let state = statuses.iter().find(|it| it.name == container.name);
        let node = spec.node_name.filter(|name| !name.is_empty())?;
        let program = container.command.first();
        let program = program.filter(|it| it.contains("ovnkube"));
        Some(Self {
            name: metadata.name.into(),
            component,
            container: container.name.clone(),
            not_running: why_not_running(state),
            is_ready: state.is_some_and(|it| it.ready),
            logs: statuses.iter().flat_map(logs_of).collect(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            program: program.map_or(PROGRAM, String::as_str).to_owned(),
            flags: inherited_flags(container, &node, status.host_ip.as_deref()),
            node,
        })
    }

    /// Whether it runs the databases and the controller of a zone.
    pub fn has_own_zone(&self) -> bool {
        (self.flags.iter()).any(|it| it.starts_with("--init-ovnkube-controller="))
    }

    /// Whether its work is for all nodes, and not for the one that it runs on.
    pub fn serves_cluster(&self) -> bool {
        matches!(self.component, Component::Controller | Component::Database)
    }

    /// Higher for a pod that is more likely to answer.
    pub(super) fn rank(&self) -> (bool, bool, bool) {
        let runs = self.not_running.is_none();
        (runs, !self.is_terminating, self.is_ready)
    }

    /// The caller's arguments come last, and so win.
    pub(super) fn command(&self, args: &[impl AsRef<str>]) -> Vec<String> {
        let mut args = args.iter().map(|it| it.as_ref().to_owned());
        let mut command = vec![self.program.clone()];
        command.extend(args.next());
        command.push(format!("--{}", attached::FLAG));
        command.extend(self.flags.iter().cloned().chain(args));
        command
    }
}

impl fmt::Display for ChartPod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pod {} on node {}", self.name, self.node)
    }
}

fn logs_of(status: &ContainerStatus) -> impl Iterator<Item = Log> {
    let previous = (status.restart_count > 0).then_some(true);
    [false].into_iter().chain(previous).map(|is_previous| Log {
        container: status.name.clone(),
        is_previous,
    })
}

fn why_not_running(status: Option<&ContainerStatus>) -> Option<String> {
    let state = status.map(|it| it.state.clone()).unwrap_or_default();
    let reason = (state.waiting.and_then(|it| it.reason))
        .or(state.terminated.and_then(|it| it.reason))
        .unwrap_or_else(|| "its container has not started".to_owned());
    state.running.is_none().then_some(reason)
}

fn inherited_flags(container: &Container, node: &str, address: Option<&str>) -> Vec<String> {
    let words = container.command.iter().chain(&container.args);
    let flags = words.filter_map(|word| {
        let (flag, value) = word.split_once('=')?;
        let mut value = value.replace("$(NODE_NAME)", node);
        if let Some(address) = address {
            value = value.replace("$(NODE_IP)", address);
        }
        (INHERITED_FLAGS.contains(&flag) && !value.contains("$("))
            .then(|| format!("{flag}={value}"))
    });
    flags.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_command_gets_its_pods_node_and_zone_but_no_token() {
        let command = [
            "ovnkube-rs",
            "--init-node=$(NODE_NAME)",
            "--zone=$(NODE_NAME)",
            "--k8s-token=s3cret",
            "--cni-bin-dir=$(UNKNOWN)",
        ];
        let waiting = json!({"waiting": {"reason": "CrashLoopBackOff"}});
        let pod = json!({
            "metadata": {"name": "ovnkube-node-x", "labels": {COMPONENT: "node"}},
            "spec": {"nodeName": "n1", "containers": [{"name": "nb"}, {"name": "agent", "command": command}]},
            "status": {"containerStatuses": [{"name": "agent", "state": waiting}]},
        });
        let pod = ChartPod::of(serde_json::from_value(pod).unwrap()).unwrap();
        assert_eq!(
            pod.command(&["check", "-ojson"]).join(" "),
            "ovnkube-rs check --attached --init-node=n1 --zone=n1 -ojson"
        );
        assert_eq!(pod.container, "agent");
        assert_eq!(pod.not_running.as_deref(), Some("CrashLoopBackOff"));
    }
}
