//! Which cluster the API server belongs to, and whether that is still the one that we started with.

use std::future::pending;
use std::sync::Arc;

use http::Method;
use serde_json::Value;
use smol_str::SmolStr;
use tokio::sync::SetOnce;
use tracing::warn;

use super::{Api, ApiError, Cause};
use crate::backoff::Backoff;
use crate::report::Report;

/// Its UID is the cluster's id: it cannot be deleted, and a restore of etcd keeps it.
pub(crate) const ID_NAMESPACE: &str = "kube-system";
const NAMESPACES: &str = "/api/v1/namespaces";

#[derive(Debug, Clone, thiserror::Error)]
#[error(
    "the API server now belongs to cluster {found}, and this controller serves cluster {ours}; \
     stopping before anything is changed. Check where the API server's address leads"
)]
pub(crate) struct ClusterReplaced {
    ours: SmolStr,
    found: SmolStr,
}

pub(super) struct PinnedCluster {
    id: SmolStr,
    replaced: SetOnce<ClusterReplaced>,
}

impl Api {
    /// Waits for the API server. Returns its cluster's id, and a client whose watches and lease
    /// accept no other cluster.
    pub async fn pin_cluster(&self) -> (SmolStr, Self) {
        let mut backoff = Backoff::default();
        let id = loop {
            match self.cluster_id().await {
                Ok(id) => break id,
                Err(error) => warn!(
                    "cannot identify the cluster, will retry: {}",
                    Report(&error)
                ),
            }
            backoff.wait().await;
        };
        let pinned = Some(Arc::new(PinnedCluster {
            id: id.clone(),
            replaced: SetOnce::new(),
        }));
        (
            id,
            Self {
                pinned,
                ..self.clone()
            },
        )
    }

    /// Completes once [`Self::confirm_cluster`] has met another cluster.
    pub async fn until_replaced(&self) -> ClusterReplaced {
        match &self.pinned {
            Some(pinned) => pinned.replaced.wait().await.clone(),
            None => pending().await,
        }
    }

    /// Never completes if the server is another cluster's, so that the caller acts on nothing of it.
    pub(in crate::api_server) async fn confirm_cluster(&self) -> Result<(), ApiError> {
        let Some(pinned) = &self.pinned else {
            return Ok(());
        };
        let (ours, found) = (pinned.id.clone(), self.cluster_id().await?);
        if found == ours {
            return Ok(());
        }
        let _ = pinned.replaced.set(ClusterReplaced { ours, found });
        pending().await
    }

    /// The controller's role may list namespaces, but not get one.
    async fn cluster_id(&self) -> Result<SmolStr, ApiError> {
        let url = format!("{NAMESPACES}?fieldSelector=metadata.name%3D{ID_NAMESPACE}");
        let list: Value = self.get(&url).await?;
        let uid = list["items"][0]["metadata"]["uid"].as_str();
        uid.map(SmolStr::from).ok_or_else(|| ApiError {
            method: Method::GET,
            path: NAMESPACES.to_owned(),
            cause: Cause::Other(format!("it has no namespace {ID_NAMESPACE} yet").into()),
        })
    }
}
