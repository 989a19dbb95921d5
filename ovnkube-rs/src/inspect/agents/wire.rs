//! What is read of the chart's pods. The decoder of k8s-openapi's whole `Pod` is far larger.

use serde::Deserialize;

use crate::objects::Meta;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Pod {
    pub metadata: Meta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    pub node_name: Option<String>,
    pub containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Container {
    pub name: String,
    pub command: Vec<String>,
    pub args: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Status {
    #[serde(rename = "hostIP")]
    pub host_ip: Option<String>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ContainerStatus {
    pub name: String,
    pub ready: bool,
    pub restart_count: i32,
    pub state: States,
}

/// At most one is set.
#[derive(Clone, Default, Deserialize)]
pub(super) struct States {
    pub running: Option<State>,
    pub waiting: Option<State>,
    pub terminated: Option<State>,
}

#[derive(Clone, Deserialize)]
pub(super) struct State {
    pub reason: Option<String>,
}
