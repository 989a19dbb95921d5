//! Requests on one connection.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use crate::connection::{
    self, Channels, Command, Incoming, Queued, ReplyTo, Request, SharedOutbox,
};
use crate::monitor::Layout;
use crate::transaction::outcomes;
use crate::{
    Endpoint, Error, Monitor, Options, Outcome, Schema, Transaction, TransactionError, Update, Uuid,
};

/// A handle on one connection, which it never re-opens. Clones share the connection, and any
/// number of requests may be in flight at once.
///
/// The connection ends when every clone and the [`Notifications`] have been dropped.
#[derive(Clone, Debug)]
pub struct Client(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    commands: mpsc::UnboundedSender<Command>,
    outbox: SharedOutbox,
    end: Arc<OnceLock<Error>>,
    last_monitor: AtomicU64,
}

/// Tells the monitors of one connection apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MonitorId(pub(crate) u64);

/// What a server sends without a request.
#[derive(Debug)]
#[non_exhaustive]
pub enum Notification {
    /// Monitored rows changed.
    Update(MonitorId, Update),
    /// The monitor has ended, because its database was converted, reloaded or removed.
    MonitorCanceled(MonitorId),
    /// The connection now holds the lock with this name.
    Locked(String),
    /// Another connection took the lock with this name.
    Stolen(String),
}

/// The notifications of one connection, in order. Drop this if they are of no interest.
#[derive(Debug)]
pub struct Notifications {
    incoming: mpsc::UnboundedReceiver<Queued>,
    client: Client,
}

impl Notifications {
    /// The next notification or, after the last, why the connection ended. Cancel-safe.
    pub async fn next(&mut self) -> Result<Notification, Error> {
        loop {
            if let Incoming::Notification(notification) = self.next_incoming().await? {
                return Ok(notification);
            }
        }
    }

    pub(crate) async fn next_incoming(&mut self) -> Result<Incoming, Error> {
        match self.incoming.recv().await {
            Some((incoming, _backlog_share)) => Ok(incoming),
            None => Err(self.client.end()),
        }
    }
}

#[derive(Deserialize)]
struct LockReply {
    locked: bool,
}

impl Client {
    /// Opens a connection.
    pub async fn connect(
        endpoint: &Endpoint,
        options: &Options,
    ) -> Result<(Self, Notifications), Error> {
        let (commands, command_receiver) = mpsc::unbounded_channel();
        let (incoming_sender, incoming) = mpsc::unbounded_channel();
        let (outbox, end) = (SharedOutbox::default(), Arc::default());
        let channels = Channels {
            commands: command_receiver,
            outbox: outbox.clone(),
            incoming: incoming_sender,
            end: Arc::clone(&end),
        };
        connection::start(endpoint.clone(), options.clone(), channels).await?;
        let client = Self(Arc::new(Shared {
            commands,
            outbox,
            end,
            last_monitor: AtomicU64::new(0),
        }));
        Ok((client.clone(), Notifications { incoming, client }))
    }

    /// Ends the connection for every clone. Requests in flight fail.
    pub fn close(&self) {
        self.0.end.get_or_init(|| Error::Abandoned);
        drop(self.0.commands.send(Command::Close));
    }

    /// The names of the server's databases.
    pub async fn list_dbs(&self) -> Result<Vec<String>, Error> {
        self.call("list_dbs", json!([])).await
    }

    /// The schema of a database.
    pub async fn get_schema(&self, database: &str) -> Result<Schema, Error> {
        self.call("get_schema", json!([database])).await
    }

    /// Makes one round trip to the server.
    pub async fn echo(&self) -> Result<(), Error> {
        self.call::<IgnoredAny>("echo", json!([])).await.map(drop)
    }

    /// Asks for a lock, and returns whether it was free. If not, [`Notification::Locked`] comes
    /// in due course. A lock belongs to one server: members of a cluster do not share theirs.
    pub async fn lock(&self, name: &str) -> Result<bool, Error> {
        Ok(self.call::<LockReply>("lock", json!([name])).await?.locked)
    }

    /// Takes a lock from whoever holds it.
    pub async fn steal(&self, name: &str) -> Result<(), Error> {
        (self.call::<LockReply>("steal", json!([name])).await).map(drop)
    }

    /// Releases a lock, or stops waiting for it.
    pub async fn unlock(&self, name: &str) -> Result<(), Error> {
        (self.call::<IgnoredAny>("unlock", json!([name])).await).map(drop)
    }

    /// Sends a transaction once, and returns the outcome of each operation.
    /// Dropping the future does not take the transaction back.
    pub async fn transact(
        &self,
        transaction: Transaction,
    ) -> Result<Vec<Outcome>, TransactionError> {
        let operations = transaction.len();
        let (caller, reply) = oneshot::channel();
        self.send_transaction(transaction, ReplyTo::Caller(caller))?;
        outcomes(reply.await.unwrap_or_else(|_| Err(self.end())), operations)
    }

    /// Starts a monitor, given the server's schema. The update returned holds the changes after
    /// the transaction `since` if the server remembers it, and is a replacement otherwise. Later
    /// changes come as [`Notification::Update`].
    pub async fn monitor_cond_since(
        &self,
        monitor: &Monitor,
        schema: &Schema,
        since: Option<Uuid>,
    ) -> Result<(MonitorId, Update), Error> {
        let (layout, requests) = monitor.bind(schema)?;
        let layout = Arc::new(layout);
        let id = MonitorId(self.0.last_monitor.fetch_add(1, Ordering::Relaxed) + 1);
        let params = json!([monitor.database, id.0, requests, since.unwrap_or_default()]);
        let started = Some((id, Arc::clone(&layout)));
        let reply = self.request("monitor_cond_since", params, started).await?;
        let update = Update::parse(reply, |found: bool| Ok((layout, !found || since.is_none())))?;
        Ok((id, update))
    }

    pub(crate) fn send_transaction(
        &self,
        transaction: Transaction,
        reply_to: ReplyTo,
    ) -> Result<(), TransactionError> {
        let request = Request {
            method: "transact",
            params: transaction.into_params()?,
            reply_to,
            monitor: None,
        };
        self.send(request).map_err(|_| TransactionError::NotSent)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        method: &'static str,
        params: Value,
    ) -> Result<T, Error> {
        let reply = self.request(method, params, None).await?;
        serde_json::from_slice(&reply).map_err(Error::decoding("the server's reply"))
    }

    async fn request(
        &self,
        method: &'static str,
        params: Value,
        monitor: Option<(MonitorId, Arc<Layout>)>,
    ) -> Result<Bytes, Error> {
        let (caller, reply) = oneshot::channel();
        self.send(Request {
            method,
            params: params.to_string().into(),
            reply_to: ReplyTo::Caller(caller),
            monitor,
        })?;
        reply.await.unwrap_or_else(|_| Err(self.end()))
    }

    fn send(&self, request: Request) -> Result<(), Error> {
        if self.0.end.get().is_some() {
            return Err(self.end());
        }
        let is_unwritten = self.0.outbox.with(|outbox| outbox.send(request));
        if is_unwritten.ok_or_else(|| self.end())? {
            // If the thread has just ended, the request fails like any other in flight.
            drop(self.0.commands.send(Command::Write));
        }
        Ok(())
    }

    fn end(&self) -> Error {
        self.0.end.get().cloned().unwrap_or(Error::Abandoned)
    }
}
