//! Reads how an agent gets its node's certificate.

use std::path::PathBuf;
use std::time::Duration;

use smol_str::SmolStr;

use super::sources::Sources;
use super::{ApiAccess, ConfigError, parse, table};

/// The API server refuses a request for less.
const SHORTEST_DURATION: Duration = Duration::from_secs(600);

/// This process writes as the user `system:ovn-node:NODE`, whom Go ovnkube's webhook allows only
/// Go ovnkube's own annotations.
#[derive(Debug, Clone)]
#[cfg_attr(
    not(target_os = "linux"),
    expect(dead_code, reason = "refused on Windows")
)]
pub(crate) struct NodeIdentity {
    pub node: SmolStr,
    pub directory: PathBuf,
    /// `None` if another process requests the certificate.
    pub bootstrap: Option<ApiAccess>,
    pub duration: Duration,
}

/// `None` also in a process that serves no node, which may share the agents' config file.
pub(super) fn read(sources: &Sources) -> Result<Option<NodeIdentity>, ConfigError> {
    let duration = sources.get(table::CERT_DURATION, |text| match parse::duration(text)? {
        duration if duration < SHORTEST_DURATION => Err(format!("{text:?} is less than 10m")),
        duration => Ok(duration),
    })?;
    let bootstrap = sources.given_text(table::BOOTSTRAP_KUBECONFIG);
    let Some(directory) = sources.given_text(table::CERT_DIR) else {
        return match bootstrap {
            Some(_) => Err(sources.error(table::BOOTSTRAP_KUBECONFIG, "needs --cert-dir")),
            None => Ok(None),
        };
    };
    let node = sources.given_text(table::INIT_NODE);
    let Some(node) = node.or(sources.given_text(table::INIT_ZONE_CONTROLLER)) else {
        return Ok(None);
    };
    let is_encrypted = sources.text(table::API_SERVER).starts_with("https:");
    let problem = if cfg!(windows) {
        "a Windows node cannot use a node's certificate"
    } else if sources.is_given(table::INIT_MASTER) || sources.is_given(table::INIT_CLUSTER_MANAGER)
    {
        "a node's certificate cannot write to other nodes; run the cluster manager apart"
    } else if !is_encrypted && !sources.is_given(table::KUBECONFIG) {
        "needs an https URL in --k8s-apiserver"
    } else {
        return Ok(Some(NodeIdentity {
            node: node.into(),
            directory: directory.into(),
            bootstrap: bootstrap.map(|path| ApiAccess::Kubeconfig {
                context: None,
                setting: sources.name(table::BOOTSTRAP_KUBECONFIG),
                paths: vec![path.into()],
            }),
            duration,
        }));
    };
    Err(sources.error(table::CERT_DIR, problem))
}
