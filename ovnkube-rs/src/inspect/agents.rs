//! Runs this program's subcommands in the chart's pods, through the API server's `pods/exec`.
//!
//! The user's own credentials and RBAC apply, and nothing listens on a node for it.

pub(super) mod attached;
mod chart_pod;
mod process;
mod wire;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::{Stream, StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::{AttachParams, ListParams, LogParams};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

pub(super) use self::chart_pod::{ChartPod, Component, Log};
pub(super) use self::process::Process;
use crate::api_server::client;
use crate::config::Config;

const SELECTOR: &str = "app.kubernetes.io/name=ovnkube-rs";
const PAGE_SIZE: u32 = 500;
/// For one page of pods, and for a kubelet to start a process.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// Each session holds a connection to the API server, and one from there to a kubelet.
pub(super) const CONCURRENCY: usize = 16;
/// The most output that [`Agents::run`] keeps.
const LARGEST_OUTPUT_MIB: u64 = 64;
const LOG_LINES: i64 = 20_000;
const PIPE_BYTES: usize = 64 << 10;

/// The chart's pods, as they were when they were listed.
pub(super) struct Agents {
    api: kube::Api<Pod>,
    namespace: String,
    /// By node.
    agents: BTreeMap<String, ChartPod>,
    others: Vec<ChartPod>,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Option<Vec<wire::Pod>>,
}

/// What a subcommand printed. Its verdict is part of that.
pub(super) struct Finished {
    pub stdout: Vec<u8>,
}

impl Finished {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(&self.stdout)
            .context("the pod's answer cannot be read; does it run this version of ovnkube-rs?")
    }
}

impl Agents {
    /// Lists the pods in the namespace that `--ovn-config-namespace` names. Fails if there are none.
    pub async fn find(config: &Config) -> Result<Self> {
        let namespace = config.kubernetes.config_namespace.to_string();
        let client = client::connect(&config.api_access)?;
        let mut found = Self {
            api: kube::Api::namespaced(client.clone(), &namespace),
            namespace,
            agents: BTreeMap::new(),
            others: Vec::new(),
        };
        let mut query = ListParams::default().labels(SELECTOR).limit(PAGE_SIZE);
        loop {
            let request = kube::core::Request::new(found.api.resource_url()).list(&query)?;
            let page = found.request("list", "pods", client.request(request)).await;
            let page: Page = page.context("cannot find the agents")?;
            for pod in page.items.into_iter().flatten().filter_map(ChartPod::of) {
                found.add(pod);
            }
            query.continue_token = page.metadata.continue_.filter(|it| !it.is_empty());
            if query.continue_token.is_none() {
                break;
            }
        }
        ensure!(
            found.pods().next().is_some(),
            "no pod in the namespace {} has the label {SELECTOR}; if the chart is in another, \
             name it with --ovn-config-namespace",
            found.namespace
        );
        Ok(found)
    }

    /// During an upgrade a node can have two agents' pods. The one that runs counts.
    fn add(&mut self, pod: ChartPod) {
        let is_agent = matches!(pod.component, Component::Node | Component::Windows);
        let has_rival = (self.agents.get(&pod.node)).is_some_and(|it| it.rank() >= pod.rank());
        if is_agent && !has_rival {
            (self.others).extend(self.agents.insert(pod.node.clone(), pod));
        } else {
            self.others.push(pod);
        }
    }

    /// Every pod of the chart that has a node.
    pub fn pods(&self) -> impl Iterator<Item = &ChartPod> {
        self.agents.values().chain(&self.others)
    }

    /// One agent for each Linux and Windows node, in order of the nodes' names.
    pub fn all(&self) -> impl Iterator<Item = &ChartPod> {
        self.agents.values()
    }

    pub fn linux(&self) -> impl Iterator<Item = &ChartPod> {
        self.all().filter(|pod| pod.component == Component::Node)
    }

    pub fn on_node(&self, node: &str) -> Result<&ChartPod> {
        let namespace = &self.namespace;
        (self.agents.get(node))
            .with_context(|| format!("node {node} has no agent's pod in the namespace {namespace}"))
    }

    /// One of the controller's pods, which with zones are the cluster manager's. Any can read the
    /// central databases, whether or not it leads.
    pub fn controller(&self) -> Result<&ChartPod> {
        let pods = (self.others.iter()).filter(|pod| pod.component == Component::Controller);
        let namespace = &self.namespace;
        (pods.max_by_key(|pod| pod.rank()))
            .with_context(|| format!("the namespace {namespace} has no controller's pod"))
    }

    /// The end of a container's log.
    pub async fn log(&self, pod: &ChartPod, log: &Log) -> Result<String> {
        let options = LogParams {
            container: Some(log.container.clone()),
            previous: log.is_previous,
            tail_lines: Some(LOG_LINES),
            ..LogParams::default()
        };
        let stream = self.api.log_stream(&pod.name, &options);
        let stream = self.request("get", "pods/log", stream).await?;
        let mut bytes = Vec::new();
        let mut bounded = pin!(futures::AsyncReadExt::take(
            stream,
            LARGEST_OUTPUT_MIB << 20
        ));
        futures::AsyncReadExt::read_to_end(&mut bounded, &mut bytes).await?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Starts `ovnkube-rs ARGS` in `pod`, where `args` begins with a subcommand. The subcommand also
    /// gets the flags that say which node, zone and role the pod has.
    ///
    /// There is no time limit once it has started. It is interrupted, as by Ctrl-C, when the
    /// [`Process`] is dropped or this program ends in any way.
    pub async fn start(&self, pod: &ChartPod, args: &[impl AsRef<str>]) -> Result<Process> {
        if let Some(problem) = &pod.not_running {
            return Err(anyhow!("{pod} does not run: {problem}"));
        }
        let options = (AttachParams::default().container(&pod.container))
            .stdin(true)
            .max_stdout_buf_size(PIPE_BYTES);
        let exec = self.api.exec(&pod.name, pod.command(args), &options);
        let attached = self.request("get and create", "pods/exec", exec).await;
        let attached = attached.with_context(|| format!("cannot run a command in {pod}"))?;
        Process::new(attached, pod.to_string())
    }

    /// Like [`Agents::start`], and waits up to `limit` for all of the output.
    pub async fn run(
        &self,
        pod: &ChartPod,
        args: &[impl AsRef<str>],
        limit: Duration,
    ) -> Result<Finished> {
        let mut process = self.start(pod, args).await?;
        let work = async {
            let (mut stdout, largest) = (Vec::new(), LARGEST_OUTPUT_MIB << 20);
            let mut bounded = (&mut process.stdout).take(largest + 1);
            bounded.read_to_end(&mut stdout).await?;
            ensure!(
                stdout.len() as u64 <= largest,
                "{pod} printed more than {LARGEST_OUTPUT_MIB} MiB"
            );
            process.finish().await?;
            Ok(Finished { stdout })
        };
        let outcome = timeout(limit, work).await;
        outcome.map_err(|_| anyhow!("{pod} did not finish in {limit:?}"))?
    }

    /// [`Agents::run`] in each of `pods`, a few at a time. Outcomes come as they are ready, and one
    /// pod's failure does not affect another.
    pub fn run_in_each<'a>(
        &'a self,
        pods: Vec<&'a ChartPod>,
        args: &'a [&'a str],
        limit: Duration,
    ) -> impl Stream<Item = (&'a ChartPod, Result<Finished>)> + Send + Unpin + 'a {
        let runs = (pods.into_iter())
            .map(|pod| Box::pin(async move { (pod, self.run(pod, args, limit).await) }));
        stream::iter(Vec::from_iter(runs)).buffer_unordered(CONCURRENCY)
    }

    /// Awaits a request, and turns a refusal into the rule that RBAC lacks.
    async fn request<T>(
        &self,
        verbs: &str,
        resource: &str,
        reply: impl Future<Output = kube::Result<T>>,
    ) -> Result<T> {
        match timeout(REQUEST_TIMEOUT, reply).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => Err(Forbidden {
                rule: format!("{verbs} {resource} in the namespace {}", self.namespace),
                message: status.message,
            }
            .into()),
            Ok(Err(kube::Error::Api(status))) => Err(anyhow!("{}", status.message)),
            Ok(Err(error)) => Err(error.into()),
            Err(_) => Err(anyhow!(
                "the API server, or the kubelet behind it, did not answer in {REQUEST_TIMEOUT:?}"
            )),
        }
    }
}

/// The user lacks a right. `error.is::<Forbidden>()` tells that trying other pods is useless.
#[derive(Debug, thiserror::Error)]
#[error("you need a Role that may {rule} ({message})")]
pub(super) struct Forbidden {
    rule: String,
    message: String,
}
