//! Records which cluster owns a database. A leader writes its cluster's id beside its epoch, and
//! refuses to write to a database with another id.

use smol_str::SmolStr;

use super::Kind;
use crate::api_server::api::ID_NAMESPACE;
use crate::config::Config;

pub(super) const ID_KEY: &str = "k8s.ovn.org/cluster-id";
pub(super) const POD_RANGES_KEY: &str = "k8s.ovn.org/cluster-subnets";
/// The FROM value of `--reassign-database` for a database that records no cluster id.
const UNKNOWN: &str = "unknown";

#[derive(Debug, Clone)]
pub(crate) struct ClusterRecord {
    pub(super) id: SmolStr,
    pub(super) pod_ranges: String,
    /// The clusters whose databases this one may take.
    may_replace: Vec<SmolStr>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the {} database {problem}, and the API server is that of cluster {ours} (the UID of namespace \
     {ID_NAMESPACE}); correct --k8s-kubeconfig or {}. To delete the network that the database holds \
     and use it for this cluster, add --reassign-database={found}:{ours}",
    kind.label,
    kind.flag
)]
pub(crate) struct OtherCluster {
    kind: &'static Kind,
    problem: String,
    found: SmolStr,
    ours: SmolStr,
}

impl ClusterRecord {
    pub fn new(id: SmolStr, config: &Config) -> Self {
        let reassignments = config.overrides.reassignments.iter();
        let to_us = reassignments.filter(|(_, to)| *to == id);
        Self {
            may_replace: to_us.map(|(from, _)| from.clone()).collect(),
            pod_ranges: config.network.pod_ranges_text(),
            id,
        }
    }

    /// Fails if the database's recorded cluster id, `found`, is another cluster's and has not been
    /// reassigned to ours.
    pub(super) fn check_recorded(
        &self,
        kind: &'static Kind,
        found: &str,
    ) -> Result<(), OtherCluster> {
        if found == self.id {
            return Ok(());
        }
        self.refuse(kind, found, format!("belongs to cluster {found}"))
    }

    /// Fails, unless it has been reassigned, for a database that records no cluster id and holds
    /// only nodes that this cluster lacks, such as `node`.
    pub fn check_unrecorded(&self, kind: &'static Kind, node: &str) -> Result<(), OtherCluster> {
        let problem = format!("holds only other nodes and pods, such as node {node}");
        self.refuse(kind, UNKNOWN, problem)
    }

    fn refuse(
        &self,
        kind: &'static Kind,
        found: &str,
        problem: String,
    ) -> Result<(), OtherCluster> {
        if self.may_replace.iter().any(|other| other == found) {
            return Ok(());
        }
        Err(OtherCluster {
            kind,
            problem,
            found: found.into(),
            ours: self.id.clone(),
        })
    }
}
