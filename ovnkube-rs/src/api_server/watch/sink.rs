//! The part of a watch that knows its kind. The rest is compiled once, and calls this through `dyn`.

use futures::future::BoxFuture;
use smol_str::SmolStr;
use tokio::sync::mpsc::Sender;

use super::collection::Collection;
use crate::api_server::api::ApiError;
use crate::api_server::encoded::Encoded;
use crate::objects::store::Change;
use crate::objects::{Kind, ObjectKey, Revision};

/// Passes a change on, when it is awaited and the receiver has room. Dropping it passes on nothing.
pub(super) type Delivery<'a> = BoxFuture<'a, ()>;

pub(super) trait Sink: Send + Sync {
    /// Lists every object, and also returns the version that they are of.
    fn listed<'a>(
        &'a self,
        collection: &'a Collection,
    ) -> BoxFuture<'a, Result<(Delivery<'a>, SmolStr), ApiError>>;
    fn emptied(&self) -> Delivery<'_>;
    fn applied(&self, object: Encoded) -> serde_json::Result<(Delivery<'_>, Revision)>;
    fn deleted(&self, key: ObjectKey) -> Delivery<'_>;
}

fn deliver<K: Kind>(sender: &Sender<Change<K>>, change: Change<K>) -> Delivery<'_> {
    // The receiver goes only with the `Watch`, which aborts the task that sends.
    Box::pin(async move { drop(sender.send(change).await) })
}

impl<K: Kind> Sink for Sender<Change<K>> {
    fn listed<'a>(
        &'a self,
        collection: &'a Collection,
    ) -> BoxFuture<'a, Result<(Delivery<'a>, SmolStr), ApiError>> {
        Box::pin(async move {
            let (objects, version) = collection.list().await?;
            Ok((deliver(self, Change::Listed(objects)), version))
        })
    }

    fn emptied(&self) -> Delivery<'_> {
        deliver(self, Change::Listed(Vec::new()))
    }

    fn applied(&self, object: Encoded) -> serde_json::Result<(Delivery<'_>, Revision)> {
        let object: K = object.object()?;
        let revision = object.revision().clone();
        Ok((deliver(self, Change::Applied(object)), revision))
    }

    fn deleted(&self, key: ObjectKey) -> Delivery<'_> {
        deliver(self, Change::Deleted(key))
    }
}
