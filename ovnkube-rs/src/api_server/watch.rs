//! List, then watch, for ever: outages, expired versions and restores of etcd only delay the next
//! change.

#[cfg(test)]
#[cfg(target_os = "linux")]
mod crd_tests;
#[cfg(test)]
mod tests;
mod watcher;

use std::collections::BTreeMap;

use futures::future::{BoxFuture, FutureExt};
use serde::Deserialize;
use serde_json::Value;
use smol_str::SmolStr;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::api::{Api, ApiError};
use crate::config::Config;
use crate::objects::store::Change;
use crate::objects::{Kind, ObjectKey, Source, dns_answers};
use watcher::Watcher;

const PAGE_SIZE: usize = 500;
const QUEUE_LENGTH: usize = 1024;

/// Why the last attempt to list a kind failed, by the kind's plural name.
pub(super) type ListFailures = watch::Sender<BTreeMap<&'static str, String>>;

/// Which objects a watch covers.
#[derive(Debug, Clone)]
pub(crate) enum Scope {
    All,
    Named(ObjectKey),
    /// The pods that are scheduled to this node.
    OnNode(SmolStr),
    /// The objects that have this label with this value.
    Labelled(&'static str, String),
    /// The objects that have this label, whatever its value.
    #[cfg(target_os = "linux")]
    HasLabel(&'static str),
}

impl Scope {
    /// The selector is encoded as a part of a URL's query.
    fn path_and_selector<K: Kind>(&self) -> (String, String) {
        let (namespace, parameter, selector) = match self {
            Self::All => ("", "fieldSelector", String::new()),
            Self::Named(key) => (
                key.namespace.as_str(),
                "fieldSelector",
                format!("metadata.name={}", key.name),
            ),
            Self::OnNode(node) => ("", "fieldSelector", format!("spec.nodeName={node}")),
            Self::Labelled(label, value) => ("", "labelSelector", format!("{label}={value}")),
            #[cfg(target_os = "linux")]
            Self::HasLabel(label) => ("", "labelSelector", (*label).to_owned()),
        };
        let mut query = form_urlencoded::Serializer::new(String::new());
        let selector = query.append_pair(parameter, &selector).finish();
        (K::collection_path(namespace), selector)
    }

    /// The DNSAnswers that the agent of `node` writes.
    pub fn dns_answers_of(node: &str) -> Self {
        Self::Labelled(dns_answers::NODE_LABEL, dns_answers::node_label(node))
    }
}

/// The changes to one kind of object. The first is always a list that reflects every write that
/// the API server had committed when the watch was started. Dropping it ends the watch.
pub(crate) struct Watch<K> {
    changes: mpsc::Receiver<Change<K>>,
    catch_ups: mpsc::UnboundedSender<oneshot::Sender<()>>,
    _task: Option<AbortOnDropHandle<()>>,
}

impl<K: Kind> Watch<K> {
    pub fn start(api: &Api, scope: Scope) -> Self {
        Self::reporting_to(api, scope, ListFailures::default())
    }

    /// Follows every object of the kind, from where [`Kind::source`] says. The sender is for a kind
    /// that this process produces itself.
    pub(super) fn of_source(
        api: &Api,
        source: Source,
        failures: ListFailures,
    ) -> (Self, Option<mpsc::Sender<Change<K>>>) {
        if source == Source::ApiServer {
            return (Self::reporting_to(api, Scope::All, failures), None);
        }
        let (sender, changes) = mpsc::channel(QUEUE_LENGTH);
        if source == Source::Disabled {
            let _ = sender.try_send(Change::Listed(Vec::new()));
        }
        let watch = Self {
            changes,
            // With no receiver, a request to catch up completes at once.
            catch_ups: mpsc::unbounded_channel().0,
            _task: None,
        };
        (watch, (source != Source::Disabled).then_some(sender))
    }

    pub(super) fn reporting_to(api: &Api, scope: Scope, failures: ListFailures) -> Self {
        let (sender, changes) = mpsc::channel(QUEUE_LENGTH);
        let (catch_ups, catch_up_requests) = mpsc::unbounded_channel();
        let (path, selector) = scope.path_and_selector::<K>();
        let watcher = Watcher {
            api: api.clone(),
            path,
            selector,
            sender,
            failures,
        };
        Self {
            changes,
            catch_ups,
            _task: Some(AbortOnDropHandle::new(tokio::spawn(
                watcher.run(catch_up_requests),
            ))),
        }
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Change<K> {
        match self.changes.recv().await {
            Some(change) => change,
            // No more changes will come, as for a kind that is disabled.
            None => std::future::pending().await,
        }
    }

    /// The changes that have arrived so far.
    pub fn waiting(&mut self) -> impl Iterator<Item = Change<K>> {
        (0..self.changes.len()).map_while(|_| self.changes.try_recv().ok())
    }

    /// Completes once every write that the API server has committed by now has arrived.
    pub fn catch_up(&self) -> BoxFuture<'static, ()> {
        let (done, caught_up) = oneshot::channel();
        let _ = self.catch_ups.send(done);
        caught_up.map(drop).boxed()
    }
}

#[derive(Deserialize)]
struct Page<K> {
    metadata: PageMeta,
    items: Option<Vec<K>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageMeta {
    resource_version: SmolStr,
    r#continue: String,
}

/// One look at the objects of a kind.
pub(crate) async fn list<K: Kind>(api: &Api, scope: Scope) -> Result<Vec<K>, ApiError> {
    let (path, selector) = scope.path_and_selector::<K>();
    Ok(all_pages(api, &path, &selector).await?.0)
}

/// Which kinds one look at the cluster covers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kinds {
    /// Those that a controller with the same flags would watch.
    Enabled,
    /// Also the objects of other kinds that have a status, which shows that a controller applies
    /// them. Such a kind stays unlisted if it is forbidden.
    InEffect,
}

pub(super) async fn list_for<K: Kind>(
    api: &Api,
    config: &Config,
    kinds: Kinds,
) -> Result<Option<Change<K>>, ApiError> {
    let is_enabled = K::source(config) == Source::ApiServer;
    if !is_enabled && (kinds == Kinds::Enabled || !K::MAY_BE_IN_EFFECT) {
        return Ok(Some(Change::Listed(Vec::new())));
    }
    let mut objects = match list::<K>(api, Scope::All).await {
        Err(error) if K::IS_OPTIONAL && error.is_not_found() => Vec::new(),
        Err(error) if !is_enabled && error.code() == Some(403) => return Ok(None),
        listed => listed?,
    };
    objects.retain(|it| is_enabled || it.is_in_effect());
    Ok(Some(Change::Listed(objects)))
}

/// Decodes item by item only if the page does not decode as a whole, since that is slower.
fn decode_page<K: Kind>(text: &[u8]) -> serde_json::Result<Page<K>> {
    serde_json::from_slice(text).or_else(|_| {
        let Page::<Value> { metadata, items } = serde_json::from_slice(text)?;
        let items = items.iter().flatten().map(decode_object);
        Ok(Page {
            metadata,
            items: Some(items.collect::<Result<_, _>>()?),
        })
    })
}

/// The object, or its kind's stand-in for it, or an error that names it.
fn decode_object<K: Kind>(object: &Value) -> serde_json::Result<K> {
    K::deserialize(object).or_else(|error| {
        let metadata = &object["metadata"];
        let text = |field: &str| metadata[field].as_str().unwrap_or_default();
        let key = ObjectKey::new(text("namespace"), text("name"));
        let message = format!("{} {key} cannot be read: {error}", K::KIND);
        let stand_in = K::stand_in(metadata, &error.to_string());
        (stand_in.inspect(|_| warn!("{message}"))).ok_or_else(|| serde::de::Error::custom(&message))
    })
}

fn url(path: &str, selector: &str, query: &[(&str, &str)]) -> String {
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(query)
        .finish();
    format!("{path}?{query}&{selector}")
}

/// The objects, and the version that they are of.
async fn all_pages<K: Kind>(
    api: &Api,
    path: &str,
    selector: &str,
) -> Result<(Vec<K>, SmolStr), ApiError> {
    let limit = PAGE_SIZE.to_string();
    let mut objects = Vec::new();
    let mut token = String::new();
    loop {
        let url = url(path, selector, &[("limit", &limit), ("continue", &token)]);
        let page: Page<K> = api.get_with(&url, decode_page).await?;
        for mut object in page.items.into_iter().flatten() {
            if let Some(neighbour) = objects.last() {
                object.share(neighbour);
            }
            objects.push(object);
        }
        token = page.metadata.r#continue;
        if token.is_empty() {
            return Ok((objects, page.metadata.resource_version));
        }
    }
}
