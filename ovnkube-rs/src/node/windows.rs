//! The agent on Windows: an overlay network of the Host Network Service, and no OVN.

mod adapter;
mod cache;
mod hcn;
mod host;
mod listener;
mod networks;
mod policy;
mod reconciler;
mod sandbox;
mod stored;

use std::io;
use std::sync::Arc;

use smol_str::SmolStr;
use tokio::sync::{Notify, watch};

use self::host::{Host, SharedHost};
use self::listener::Listener;
use self::policy::PlannedAcls;
use self::sandbox::Sandboxes;
use super::cni::{CniServer, config_file};
use super::own_node::OwnNode;
use super::pods::Pods;
use super::proxy_health::ProxyHealth;
use super::windows_plan::Overlay;
use super::windows_plan::network::OVERLAY;
use super::windows_plan::schema::Network;
use super::{Check, spawn};
use crate::api_server::api::Api;
use crate::config::Config;
use crate::objects::annotations::Malformed;
use crate::report::Report;
use crate::telemetry::{NodeMetrics, RoleHealth};

/// Why the agent cannot set the node up.
#[derive(Debug, thiserror::Error)]
pub(crate) enum AgentError {
    #[error(transparent)]
    Hcn(#[from] hcn::HcnError),
    #[error("cannot {action}")]
    System {
        action: String,
        #[source]
        cause: io::Error,
    },
    #[error(transparent)]
    CniConfig(#[from] config_file::CniInstallError),
    #[error(transparent)]
    Annotation(#[from] Malformed),
    #[error(transparent)]
    Interrupted(#[from] tokio::task::JoinError),
    #[error(
        "this agent may not list {0}, so it starts no pod and updates no pod's ACLs; give its user \
         the role in deploy/windows/rbac.yaml"
    )]
    Forbidden(String),
    #[error("the ACLs of {0} are not planned yet")]
    Unplanned(String),
    #[error("pod {pod} {effect}")]
    Acls {
        pod: String,
        effect: &'static str,
        #[source]
        cause: hcn::HcnError,
    },
    /// The agent needs something from the controller, kubelet or Windows. This is normal soon after
    /// start.
    #[error("waiting for {0}")]
    Waiting(String),
}

trait ActionContext<T> {
    /// Adds to an error the action that failed.
    fn attempt(self, action: impl FnOnce() -> String) -> Result<T, AgentError>;
}

impl<T> ActionContext<T> for io::Result<T> {
    fn attempt(self, action: impl FnOnce() -> String) -> Result<T, AgentError> {
        self.map_err(|cause| AgentError::System {
            action: action(),
            cause,
        })
    }
}

/// The overlay network that pods join, or why it does not exist yet.
type Readiness = Result<Overlay, String>;

#[derive(Clone)]
struct Agent {
    name: SmolStr,
    config: Arc<Config>,
    api: Api,
    node: OwnNode,
    pods: Pods,
    host: SharedHost,
    readiness: watch::Receiver<Readiness>,
    acls: watch::Receiver<PlannedAcls>,
    /// Wakes the reconciler.
    recheck: Arc<Notify>,
    proxy_health: ProxyHealth,
}

/// Runs the agent. It returns only if it cannot start; later failures are retried.
pub(super) async fn run(
    name: SmolStr,
    config: Arc<Config>,
    api: Api,
    metrics: NodeMetrics,
) -> Result<(), AgentError> {
    // This also keeps a second agent from working on the same host.
    let listener = Listener::bind()?;
    // Windows writes a computer's name in capitals, and kubelet registers it in small letters.
    let name = SmolStr::from(name.to_lowercase());
    let (node, node_task) = OwnNode::new(&name, &api);
    let (pods, pods_task) = Pods::new(&name, &api);
    let _tasks = [spawn(node_task), spawn(pods_task)];
    let (report, readiness) = watch::channel(Err("waiting for the API server".to_owned()));
    let _reporting = spawn(report_health(readiness.clone(), metrics.health.clone()));
    let proxy_health = ProxyHealth::default();
    let answering = proxy_health.clone().serve(config.clone(), node.clone());
    let _answering = (!config.has_kube_proxy).then(|| spawn(answering));
    let (planned, acls) = policy::unplanned();
    let agent = Agent {
        name,
        proxy_health,
        host: SharedHost::new(&config, acls.clone()),
        acls,
        config,
        api,
        node,
        pods,
        readiness,
        recheck: Arc::default(),
    };

    let server = CniServer::new(Sandboxes(agent.clone()), metrics);
    let serve = async {
        tokio::join!(listener.serve(&server), sandbox::collect_orphans(&server));
        Ok(())
    };
    let policies = policy::run(agent.clone(), planned);
    tokio::try_join!(reconciler::run(agent, report), policies, serve).map(drop)
}

async fn report_health(mut readiness: watch::Receiver<Readiness>, health: RoleHealth) {
    loop {
        match &*readiness.borrow_and_update() {
            Ok(_) => health.ready(),
            Err(why) => health.not_ready(why),
        }
        super::changed(&mut readiness).await;
    }
}

pub(super) async fn prerequisites(_: &Config) -> Vec<Check> {
    let networks = hcn::ids::<Network>().map(|ids| format!("{} networks", ids.len()));
    let outcome = networks.map_err(|error| Report(&error).to_string());
    vec![Check::new("Host Network Service", outcome)]
}

pub(super) async fn clean_up(config: &Config) -> Result<(), AgentError> {
    let _no_agent_runs = Listener::bind()?;
    config_file::remove(&config.node)?;
    let host = SharedHost::new(&Arc::new(config.clone()), policy::unplanned().1);
    host.with(remove_everything).await?;
    let state = stored::directory(config);
    match std::fs::remove_dir_all(&state) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.attempt(|| format!("remove {}", state.display())),
    }
}

fn remove_everything(host: &mut Host) -> Result<(), AgentError> {
    if let Some((network, _)) = networks::find(OVERLAY)? {
        host.remove_endpoints_of(network)?;
    }
    host.networks.remove()
}
