//! JSON-RPC 1.0: numbers requests, matches replies to them, and answers the server's echoes.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use foldhash::HashMap;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use smol_str::{SmolStr, ToSmolStr};
use tokio::sync::{Semaphore, mpsc};

use super::{Incoming, Queued, ReplyTo, Request};
use crate::frame::Message;
use crate::monitor::Layout;
use crate::{Error, MonitorId, Notification, Update};

/// The backlog is counted in these units, rounded up, which also covers each entry's overhead.
const BACKLOG_UNIT: usize = 256;

pub(super) struct Router {
    /// What is yet to be written to the socket.
    pub outgoing: BytesMut,
    last_id: u64,
    pending: HashMap<u64, ReplyTo>,
    monitors: HashMap<MonitorId, Arc<Layout>>,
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

impl Router {
    pub fn new(incoming: mpsc::UnboundedSender<Queued>, max_backlog_bytes: usize) -> Self {
        let mut router = Self {
            outgoing: BytesMut::new(),
            last_id: 0,
            pending: HashMap::default(),
            monitors: HashMap::default(),
            incoming,
            backlog: Arc::new(Semaphore::new(max_backlog_bytes / BACKLOG_UNIT)),
            max_backlog_bytes,
        };
        // Without this, a server that reloads a database under the same schema version ends its
        // monitors silently, and replicas would go stale unnoticed.
        router.write_request("set_db_change_aware", b"[true]");
        router
    }

    pub fn send(&mut self, request: Request) {
        self.write_request(request.method, &request.params);
        self.pending.insert(self.last_id, request.reply_to);
        self.monitors.extend(request.monitor);
    }

    /// Sends an echo for whose reply nobody waits.
    pub fn probe(&mut self) {
        self.write_request("echo", b"[]");
    }

    fn write_request(&mut self, method: &str, params: &[u8]) {
        self.last_id += 1;
        let id = self.last_id.to_smolstr();
        let (id, method) = (id.as_bytes(), method.as_bytes());
        self.write(id, &[br#","method":""#, method, br#"","params":"#, params]);
    }

    fn write(&mut self, id: &[u8], members: &[&[u8]]) {
        let parts = [&[br#"{"id":"#, id], members, &[b"}"]];
        let parts = parts.into_iter().flatten();
        (self.outgoing).reserve(parts.clone().map(|part| part.len()).sum());
        parts.for_each(|part| self.outgoing.extend_from_slice(part));
    }

    pub fn route(&mut self, message: Message) -> Result<(), Error> {
        let params = message.params.unwrap_or(Bytes::from_static(b"[]"));
        let method = message.method.map(|json| parse::<SmolStr>(&json));
        match (method.transpose()?, message.id) {
            (Some(method), Some(id)) if method == "echo" => {
                self.write(&id, &[br#","error":null,"result":"#, &params]);
            }
            (Some(_), Some(id)) => {
                self.write(&id, &[br#","error":"unknown method","result":null"#]);
            }
            (Some(method), None) => self.notify(&method, params)?,
            (None, Some(id)) => {
                let reply = match message.error {
                    Some(error) => Err(rejection(&error)?),
                    None => Ok(message.result.unwrap_or(Bytes::from_static(b"null"))),
                };
                match self.pending.remove(&parse::<u64>(&id)?) {
                    Some(ReplyTo::Caller(caller)) => drop(caller.send(reply)),
                    Some(ReplyTo::Stream(id)) => self.enqueue(Incoming::Reply(id, reply), 0)?,
                    None => {}
                }
            }
            (None, None) => return Err(Error::Protocol("a message has no method or id".into())),
        }
        Ok(())
    }

    fn notify(&mut self, method: &str, params: Bytes) -> Result<(), Error> {
        let size = params.len();
        let notification = match method {
            "update3" => {
                let mut monitor = MonitorId(0);
                let update = Update::parse(params, |id| {
                    monitor = MonitorId(id);
                    let layout = self.monitors.get(&monitor).ok_or_else(|| {
                        Error::Protocol("an update belongs to no known monitor".into())
                    })?;
                    Ok((Arc::clone(layout), false))
                })?;
                Notification::Update(monitor, update)
            }
            "monitor_canceled" => {
                let monitor = MonitorId(parse::<(u64,)>(&params)?.0);
                self.monitors.remove(&monitor);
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
