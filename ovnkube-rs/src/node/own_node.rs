//! Watches this host's Node, and keeps the agent's annotations on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use smol_str::SmolStr;
use tokio::sync::watch;
use tracing::warn;

use super::changed;
use crate::api_server::api::Api;
use crate::api_server::watch::{Scope, Watch};
use crate::backoff::Backoff;
use crate::objects::store::Change;
use crate::objects::warning::Warning;
use crate::objects::{Meta, Node, ObjectKey, Revision, kind};
use crate::report::Report;

/// The annotations that the Node should have. `None` means that the annotation must be absent.
type DesiredAnnotations = BTreeMap<&'static str, Option<String>>;

/// A Node with its annotations as text, to compare with those that are wanted.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
struct AnnotatedNode {
    key: ObjectKey,
    revision: Revision,
    annotations: BTreeMap<String, String>,
    node: Arc<Node>,
}

kind!(AnnotatedNode, "Node", "v1", "nodes");

impl TryFrom<Value> for AnnotatedNode {
    type Error = serde_json::Error;

    fn try_from(object: Value) -> Result<Self, Self::Error> {
        let metadata = Meta::deserialize(&object["metadata"])?;
        Ok(Self {
            key: metadata.key(),
            revision: metadata.revision(),
            annotations: metadata.annotations,
            node: Arc::new(Node::deserialize(&object)?),
        })
    }
}

#[derive(Clone)]
pub(super) struct OwnNode {
    api: Api,
    current: watch::Receiver<Option<Arc<Node>>>,
    #[cfg(target_os = "linux")]
    annotated: watch::Receiver<Option<AnnotatedNode>>,
    desired: watch::Sender<DesiredAnnotations>,
}

impl OwnNode {
    /// A handle, and the task that follows the Node and keeps its annotations right.
    pub fn new(name: &SmolStr, api: &Api) -> (Self, impl Future<Output = ()> + use<>) {
        let (publisher, current) = watch::channel(None);
        let (desired, desired_receiver) = watch::channel(DesiredAnnotations::new());
        let changes = Watch::start(api, Scope::Named(ObjectKey::cluster_scoped(name.clone())));
        let latest = watch::Sender::new(None);
        #[cfg(target_os = "linux")]
        let annotated = latest.subscribe();
        let task = sync_node(api.clone(), changes, publisher, latest, desired_receiver);
        let api = api.clone();
        (
            Self {
                api,
                current,
                #[cfg(target_os = "linux")]
                annotated,
                desired,
            },
            task,
        )
    }

    /// `None` while the API server has not answered, or has no such Node.
    pub fn get(&self) -> Option<Arc<Node>> {
        self.current.borrow().clone()
    }

    /// An annotation as the Node has it, which may be from an earlier agent.
    #[cfg(target_os = "linux")]
    pub fn annotation(&self, key: &str) -> Option<String> {
        let annotated = self.annotated.borrow();
        annotated.as_ref()?.annotations.get(key).cloned()
    }

    /// Waits for a change since this handle's last call. Cancel safe.
    #[cfg(target_os = "linux")]
    pub async fn changed(&mut self) {
        changed(&mut self.current).await;
    }

    /// Keeps these annotations at these values from now on; `None` keeps one absent.
    pub fn publish(&self, annotations: impl IntoIterator<Item = (&'static str, Option<String>)>) {
        self.desired.send_if_modified(|desired| {
            let before = desired.clone();
            desired.extend(annotations);
            *desired != before
        });
    }

    /// Logs a problem, and shows it as an Event on the Node if that can be done soon.
    pub async fn warn(&self, reason: &'static str, message: &str) {
        warn!("{message}");
        if let Some(node) = self.get() {
            super::publish(&self.api, Warning::about(&*node, reason, message)).await;
        }
    }
}

async fn sync_node(
    api: Api,
    mut changes: Watch<AnnotatedNode>,
    current: watch::Sender<Option<Arc<Node>>>,
    latest: watch::Sender<Option<AnnotatedNode>>,
    mut desired: watch::Receiver<DesiredAnnotations>,
) {
    let mut seen = latest.subscribe();
    let read = async {
        loop {
            let object = match changes.next().await {
                Change::Listed(mut objects) => objects.pop(),
                Change::Applied(object) => Some(object),
                Change::Deleted(_) => None,
            };
            let node = object.as_ref().map(|object| object.node.clone());
            latest.send_replace(object);
            current.send_if_modified(|current| std::mem::replace(current, node) != *current);
        }
    };
    let write = async {
        let mut backoff = Backoff::default();
        loop {
            let patch = (seen.borrow_and_update().as_ref())
                .and_then(|object| annotation_patch(object, &desired.borrow_and_update()));
            if let Some((key, patch)) = patch {
                if let Err(error) = api.patch_status::<Node>(&key, &patch).await {
                    warn!("cannot annotate node {key}, will retry: {}", Report(&error));
                }
                // Wait after a success too: the watch must catch up, and another writer may be
                // undoing our patch.
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            tokio::select! {
                () = changed(&mut seen) => {}
                () = changed(&mut desired) => {}
            }
        }
    };
    tokio::join!(read, write);
}

fn annotation_patch(
    object: &AnnotatedNode,
    desired: &DesiredAnnotations,
) -> Option<(ObjectKey, Value)> {
    let mut patch = desired.clone();
    patch.retain(|key, value| object.annotations.get(*key) != value.as_ref());
    let patch = (!patch.is_empty()).then(|| json!({"metadata": {"annotations": patch}}))?;
    Some((object.key.clone(), patch))
}
