//! A connection that reconnects by itself, and resumes its monitor.

mod cluster;
mod link;
mod rotation;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, OnceLock};

use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::connection::{Incoming, ReplyTo};
use crate::transaction::outcomes;
use crate::{
    Client, Endpoint, Error, Monitor, Notification, Options, Outcome, Schema, Transaction,
    TransactionError, Update,
};
use cluster::History;
use link::{Attempt, AttemptOutcome, Link, Position};
use rotation::Rotation;

/// Identifies a transaction given to [`Session::submit`]. Later ones compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransactionId(u64);

/// What happens to a session, in the order in which it happened.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// There is a new connection. Once `update` is applied, the replica is complete and current.
    #[non_exhaustive]
    Connected {
        /// The server.
        endpoint: Endpoint,
        /// The server's schema.
        schema: Arc<Schema>,
        /// Whether `update` holds only what was missed. If not, it is a replacement.
        resumed: bool,
        /// What brings the replica up to date.
        update: Update,
    },
    /// Monitored rows changed.
    Update(Update),
    /// A submitted transaction is over. If it committed, its updates came before this.
    #[non_exhaustive]
    Reply {
        /// What [`Session::submit`] returned.
        id: TransactionId,
        /// The outcome of each operation.
        result: Result<Vec<Outcome>, TransactionError>,
    },
    /// The connection now holds this lock, asked for through [`Session::client`].
    Locked(String),
    /// Another connection took this lock.
    Stolen(String),
    /// The connection ended, and its locks with it; or an attempt to connect failed.
    /// Every transaction that was in flight has had its reply.
    #[non_exhaustive]
    Disconnected {
        /// The server.
        endpoint: Endpoint,
        /// Why.
        reason: Error,
    },
}

/// Keeps one connection to a database, through restarts and changes of leader.
///
/// One task owns the session and a [`Replica`](crate::Replica), calls [`next`](Self::next) in a
/// loop, and applies every update before it calls again.
#[derive(Debug)]
pub struct Session {
    monitor: Arc<Monitor>,
    options: Options,
    rotation: Rotation,
    history: History,
    /// The connection attempt in progress. There is at most one, and none while `link` is set.
    attempt: JoinSet<AttemptOutcome>,
    link: Option<Link>,
    /// The state of the database after the updates returned so far, from which the next connection
    /// resumes.
    position: Option<Position>,
    /// Set by a replica that could not apply one of those updates.
    replica_failure: Arc<OnceLock<Error>>,
    /// The number of operations of each transaction that awaits its reply, if it was sent.
    in_flight: BTreeMap<TransactionId, Option<usize>>,
    last_id: u64,
    ready: VecDeque<Event>,
}

impl Session {
    /// A session with one server, or the members of one cluster. The first call of
    /// [`next`](Self::next) starts to connect, to the first endpoint.
    ///
    /// # Errors
    /// If there is no endpoint.
    pub fn new(
        endpoints: impl IntoIterator<Item = Endpoint>,
        monitor: Monitor,
        options: Options,
    ) -> Result<Self, Error> {
        let endpoints: Vec<_> = endpoints.into_iter().collect();
        if endpoints.is_empty() {
            return Err(Error::NoEndpoint);
        }
        Ok(Self {
            monitor: Arc::new(monitor),
            history: History::new(endpoints.len(), &options),
            rotation: Rotation::new(endpoints, &options),
            options,
            attempt: JoinSet::new(),
            link: None,
            position: None,
            replica_failure: Arc::default(),
            in_flight: BTreeMap::new(),
            last_id: 0,
            ready: VecDeque::new(),
        })
    }

    /// The next event. Cancel-safe: dropping the future loses nothing.
    pub async fn next(&mut self) -> Event {
        tokio::task::coop::consume_budget().await;
        if let Some(failure) = self.replica_failure.get().cloned() {
            self.replica_failure = Arc::default();
            self.position = None;
            self.disconnect(failure);
        }
        loop {
            if let Some(event) = self.ready.pop_front() {
                return event;
            }
            // Events that change the session are returned at once, never queued, so that its
            // state is always the one that its owner has seen.
            let event = match &mut self.link {
                Some(link) => {
                    let incoming = link.notifications.next_incoming().await;
                    incoming.and_then(|incoming| self.receive(incoming))
                }
                None => return self.connect().await,
            };
            match event {
                Ok(Some(event)) => return event,
                Ok(None) => {}
                Err(reason) => self.disconnect(reason),
            }
        }
    }

    /// Sends a transaction, once, on the connection of the last [`Event::Connected`]. Exactly
    /// one [`Event::Reply`] follows, before any later `Connected`. If that connection is known to
    /// be over, the reply is [`TransactionError::NotSent`].
    pub fn submit(&mut self, transaction: Transaction) -> TransactionId {
        self.last_id += 1;
        let (id, operations) = (TransactionId(self.last_id), transaction.len());
        let sent = (self.link.as_ref().ok_or(TransactionError::NotSent))
            .and_then(|link| (link.client).send_transaction(transaction, ReplyTo::Stream(id)));
        match sent {
            Ok(()) => drop(self.in_flight.insert(id, Some(operations))),
            // The connection has ended, but the owner has not seen that yet. The reply is held back
            // until then, or an owner that retries at once would never reach the disconnection.
            Err(TransactionError::NotSent) if self.link.is_some() => {
                self.in_flight.insert(id, None);
            }
            Err(error) => {
                let result = Err(error);
                self.ready.push_back(Event::Reply { id, result });
            }
        }
        id
    }

    /// The connection of the last [`Event::Connected`], unless it is known to be over. Other
    /// tasks can make requests with it; their replies may overtake the session's updates.
    pub fn client(&self) -> Option<Client> {
        self.link.as_ref().map(|link| link.client.clone())
    }

    /// Drops the connection, if there is one, and goes on to the next endpoint.
    pub fn reconnect(&mut self) {
        self.disconnect(Error::Abandoned);
    }

    async fn connect(&mut self) -> Event {
        let outcome = loop {
            match self.attempt.join_next().await {
                Some(Ok(outcome)) => break outcome,
                Some(Err(failure)) => match failure.try_into_panic() {
                    Ok(panic) => std::panic::resume_unwind(panic),
                    Err(_cancelled) => break AttemptOutcome::failed(Error::Abandoned),
                },
                None => drop(self.attempt.spawn(self.next_attempt().run())),
            }
        };
        let endpoint = self.rotation.endpoint().clone();
        let status = outcome.status.as_ref();
        (self.history).observe(self.rotation.place(), status, Instant::now());
        match outcome.result {
            Ok((link, schema, update)) => {
                self.history.follow(status);
                self.rotation.connected();
                self.link = Some(link);
                self.position = Some(Position {
                    schema: Arc::clone(&schema),
                    transaction: update.last_transaction(),
                });
                Event::Connected {
                    endpoint,
                    schema,
                    resumed: !update.is_replacement(),
                    update: self.attach_failure_slot(update),
                }
            }
            Err(reason) => {
                self.rotation.advance();
                Event::Disconnected { endpoint, reason }
            }
        }
    }

    fn next_attempt(&self) -> Attempt {
        Attempt {
            delay: self.rotation.delay(),
            endpoint: self.rotation.endpoint().clone(),
            options: self.options.clone(),
            monitor: Arc::clone(&self.monitor),
            requirements: self.history.requirements(),
            position: self.position.clone(),
        }
    }

    fn receive(&mut self, incoming: Incoming) -> Result<Option<Event>, Error> {
        let (monitor, update) = match incoming {
            Incoming::Reply(id, reply) => {
                let operations = self.in_flight.remove(&id).flatten();
                return Ok(operations.map(|operations| Event::Reply {
                    id,
                    result: outcomes(reply, operations),
                }));
            }
            Incoming::Notification(notification) => match notification {
                Notification::Locked(name) => return Ok(Some(Event::Locked(name))),
                Notification::Stolen(name) => return Ok(Some(Event::Stolen(name))),
                Notification::MonitorCanceled(_) => return Err(Error::DatabaseChanged),
                Notification::Update(monitor, update) => (monitor, update),
            },
        };
        match &mut self.link {
            Some(link) if monitor == link.data_monitor => {
                if let Some(position) = &mut self.position {
                    position.transaction = update.last_transaction();
                }
                Ok(Some(Event::Update(self.attach_failure_slot(update))))
            }
            Some(link) if monitor == link.status.monitor => {
                let status = link.status.apply(update)?;
                let verdict = self.history.requirements().admit(&status);
                self.history.follow(Some(&status));
                verdict?;
                // A conversion just before the monitor began would not have canceled it.
                if status.schema != link.schema_json {
                    return Err(Error::DatabaseChanged);
                }
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    fn attach_failure_slot(&self, mut update: Update) -> Update {
        update.failure = Some(Arc::clone(&self.replica_failure));
        update
    }

    fn disconnect(&mut self, reason: Error) {
        if self.link.take().is_none() {
            return;
        }
        for (id, sent) in std::mem::take(&mut self.in_flight) {
            let result = Err(match sent {
                Some(_) => TransactionError::OutcomeUnknown(reason.clone()),
                None => TransactionError::NotSent,
            });
            self.ready.push_back(Event::Reply { id, result });
        }
        let endpoint = self.rotation.endpoint().clone();
        (self.ready).push_back(Event::Disconnected { endpoint, reason });
        self.rotation.advance();
    }
}
