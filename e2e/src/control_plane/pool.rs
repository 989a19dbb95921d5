//! A pool of API servers that tests borrow, since emptying one is far cheaper than starting one.

use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::api::unless_missing;
use crate::crds::CUSTOM_KINDS;
use crate::objects::{With, key_of, named};
use crate::{Api, ApiServer, Kind, eventually};

/// The size of the pool. More servers would cost more time to start than they save.
const MAX_SERVERS: usize = 4;

struct Pool {
    idle: Vec<ApiServer>,
    lent: usize,
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    idle: Vec::new(),
    lent: 0,
});
static RETURNED: Condvar = Condvar::new();

/// Exclusive use of a server. Dropping it returns the server to the pool.
pub(super) struct BorrowedServer(Option<ApiServer>);

impl Drop for BorrowedServer {
    fn drop(&mut self) {
        let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        pool.idle.extend(self.0.take());
        pool.lent -= 1;
        RETURNED.notify_one();
    }
}

/// Borrows a server that holds only its built-in objects. It blocks while all are in use.
pub(super) fn borrow() -> Result<(BorrowedServer, Api)> {
    let (mut borrowed, used) = {
        let pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        let pool = RETURNED.wait_while(pool, |pool| pool.lent == MAX_SERVERS);
        let mut pool = pool.unwrap_or_else(PoisonError::into_inner);
        pool.lent += 1;
        (BorrowedServer(None), pool.idle.pop())
    };
    let server = match used {
        Some(server) => {
            wipe(&server.api).context("emptying a used API server")?;
            server
        }
        None => ApiServer::start(&[])?,
    };
    let api = server.api.clone();
    borrowed.0 = Some(server);
    Ok((borrowed, api))
}

/// The kinds that are wiped. Namespaces come last, since no controller would empty them.
const KINDS: [Kind; 9] = [
    Kind::POD,
    Kind::SERVICE,
    Kind::ENDPOINT_SLICE,
    Kind::NETWORK_POLICY,
    Kind::CONFIG_MAP,
    Kind::LEASE,
    Kind::NODE,
    Kind::EVENT,
    Kind::NAMESPACE,
];

fn wipe(api: &Api) -> Result<()> {
    for kind in CUSTOM_KINDS.into_iter().chain(KINDS) {
        eventually(&format!("every {} to go", kind.1), || {
            let (built_in, left): (Vec<_>, Vec<_>) = api
                .list_if_installed(kind)?
                .into_iter()
                .partition(|object| is_built_in(kind, object));
            if kind == Kind::NAMESPACE {
                built_in
                    .iter()
                    .try_for_each(|namespace| reset_namespace(api, namespace))?;
            }
            let keys: Vec<_> = left.iter().map(key_of).collect();
            for object in &left {
                unless_missing(remove(api, kind, object))?;
            }
            ensure!(keys.is_empty(), "{keys:?} were still there");
            Ok(())
        })?;
    }
    Ok(())
}

fn is_built_in(kind: Kind, object: &Value) -> bool {
    let key = key_of(object);
    match kind {
        Kind::NAMESPACE => {
            ["default", "kube-system", "kube-public", "kube-node-lease"].contains(&&*key)
        }
        Kind::SERVICE => key == "default/kubernetes",
        Kind::LEASE => key.starts_with("kube-system/apiserver-"),
        Kind::CONFIG_MAP => key.starts_with("kube-system/") && key.contains("-apiserver-"),
        _ => false,
    }
}

fn remove(api: &Api, kind: Kind, object: &Value) -> Result<()> {
    let key = key_of(object);
    if !object["metadata"]["finalizers"].is_null() {
        api.patch(kind, &key, &json!({"metadata": {"finalizers": null}}))?;
    }
    api.delete(kind, &key)?;
    if kind == Kind::NAMESPACE {
        let finalized = api
            .get(kind, &key)?
            .with(json!({"spec": {"finalizers": []}}));
        api.request(
            Method::PUT,
            &format!("{}/finalize", kind.path(&key)),
            Some(&finalized),
        )?;
    }
    Ok(())
}

/// Takes off the labels and annotations that a test put on a namespace that cannot be deleted.
fn reset_namespace(api: &Api, namespace: &Value) -> Result<()> {
    let key = key_of(namespace);
    let bare = named(Kind::NAMESPACE, &key);
    api.request(Method::PUT, &Kind::NAMESPACE.path(&key), Some(&bare))
        .map(drop)
}
