//! JSON-RPC 1.0: matches replies to their requests, and answers the server's echoes.

use std::sync::Arc;

use bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use smol_str::SmolStr;
use tokio::sync::{Semaphore, mpsc};

use super::{Incoming, Queued, ReplyTo, SharedOutbox};
use crate::frame::Message;
use crate::{Error, MonitorId, Notification, Update};

/// The backlog is counted in these units, rounded up, which also covers each entry's overhead.
const BACKLOG_UNIT: usize = 256;

pub(super) struct Router {
    pub outbox: SharedOutbox,
    incoming: mpsc::UnboundedSender<Queued>,
    backlog: Arc<Semaphore>,
    max_backlog_bytes: usize,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Rejection {
    Plain(String),
    Detailed {
        error: String,
        #[serde(default)]
        details: String,
    },
}

/// However the I/O thread ends, the socket closes and no caller is left waiting.
impl Drop for Router {
    fn drop(&mut self) {
        self.outbox.set(None);
    }
}

impl Router {
    pub fn new(
        outbox: SharedOutbox,
        incoming: mpsc::UnboundedSender<Queued>,
        max_backlog_bytes: usize,
    ) -> Self {
        Self {
            outbox,
            incoming,
            backlog: Arc::new(Semaphore::new(max_backlog_bytes / BACKLOG_UNIT)),
            max_backlog_bytes,
        }
    }

    fn answer(&self, id: &[u8], members: &[&[u8]]) {
        self.outbox.with(|outbox| outbox.add(id, members));
    }

    pub fn route(&self, message: Message) -> Result<(), Error> {
        let params = message.params.unwrap_or(Bytes::from_static(b"[]"));
        let method = message.method.map(|json| parse::<SmolStr>(&json));
        match (method.transpose()?, message.id) {
            (Some(method), Some(id)) if method == "echo" => {
                self.answer(&id, &[br#","error":null,"result":"#, &params]);
            }
            (Some(_), Some(id)) => {
                self.answer(&id, &[br#","error":"unknown method","result":null"#]);
            }
            (Some(method), None) => self.notify(&method, params)?,
            (None, Some(id)) => {
                let reply = match message.error {
                    Some(error) => Err(rejection(&error)?),
                    None => Ok(message.result.unwrap_or(Bytes::from_static(b"null"))),
                };
                let id = parse::<u64>(&id)?;
                match self.outbox.with(|it| it.pending.remove(&id)).flatten() {
                    Some(ReplyTo::Caller(caller)) => drop(caller.send(reply)),
                    Some(ReplyTo::Stream(id)) => self.enqueue(Incoming::Reply(id, reply), 0)?,
                    None => {}
                }
            }
            (None, None) => return Err(Error::Protocol("a message has no method or id".into())),
        }
        Ok(())
    }

    fn notify(&self, method: &str, params: Bytes) -> Result<(), Error> {
        let size = params.len();
        let notification = match method {
            "update3" => {
                let mut monitor = MonitorId(0);
                let update = Update::parse(params, |id| {
                    monitor = MonitorId(id);
                    let layout = self.outbox.with(|it| it.monitors.get(&monitor).cloned());
                    let layout = layout.flatten().ok_or_else(|| {
                        Error::Protocol("an update belongs to no known monitor".into())
                    })?;
                    Ok((layout, false))
                })?;
                Notification::Update(monitor, update)
            }
            "monitor_canceled" => {
                let monitor = MonitorId(parse::<(u64,)>(&params)?.0);
                self.outbox.with(|it| it.monitors.remove(&monitor));
                Notification::MonitorCanceled(monitor)
            }
            "locked" => Notification::Locked(parse::<(String,)>(&params)?.0),
            "stolen" => Notification::Stolen(parse::<(String,)>(&params)?.0),
            _ => return Ok(()),
        };
        self.enqueue(Incoming::Notification(notification), size)
    }

    fn enqueue(&self, incoming: Incoming, size: usize) -> Result<(), Error> {
        let units = u32::try_from(size.div_ceil(BACKLOG_UNIT)).unwrap_or(u32::MAX);
        let share = Arc::clone(&self.backlog).try_acquire_many_owned(units);
        let share = share.map_err(|_| Error::Limit {
            what: "bytes of notifications waiting to be taken",
            limit: self.max_backlog_bytes,
        })?;
        // A client's owner is free to drop its notifications.
        drop(self.incoming.send((incoming, share)));
        Ok(())
    }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(Error::decoding("a message"))
}

fn rejection(json: &[u8]) -> Result<Error, Error> {
    let (error, details) = match parse(json)? {
        Rejection::Plain(error) => (error, String::new()),
        Rejection::Detailed { error, details } => (error, details),
    };
    Ok(Error::Rejected { error, details })
}
