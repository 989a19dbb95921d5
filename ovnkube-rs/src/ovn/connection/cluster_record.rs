//! Which cluster a database is for. A leader writes that beside its epoch, and writes nothing to the
//! database of another.

use smol_str::SmolStr;

use super::Kind;
use crate::api_server::api::ID_NAMESPACE;
use crate::config::Config;

pub(super) const ID_KEY: &str = "k8s.ovn.org/cluster-id";
pub(super) const POD_RANGES_KEY: &str = "k8s.ovn.org/cluster-subnets";
/// Stands in `--reassign-database` for the cluster of a database that has no record.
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

    /// Judges a database whose record says `found`.
    pub(super) fn admit(&self, kind: &'static Kind, found: &str) -> Result<(), OtherCluster> {
        if found == self.id {
            return Ok(());
        }
        self.refuse(kind, found, format!("belongs to cluster {found}"))
    }

    /// Judges a database that has no record, and holds nodes that the cluster lacks, such as `node`.
    pub fn admit_unknown(&self, kind: &'static Kind, node: &str) -> Result<(), OtherCluster> {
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
