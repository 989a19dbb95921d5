//! The sending half of a connection, which callers share with the I/O thread.
//!
//! A caller writes a lone, small request to the socket itself, which saves waking that thread. The
//! thread writes everything else, so that requests which come together leave together.

use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, io};

use bytes::{Buf, BytesMut};
use foldhash::HashMap;
use smol_str::ToSmolStr;
use tokio::io::{AsyncWrite, WriteHalf};

use super::{ReplyTo, Request};
use crate::MonitorId;
use crate::endpoint::Stream;
use crate::monitor::Layout;

/// The most bytes that a caller writes itself, which is one TLS record.
const LARGEST_DIRECT_WRITE: usize = 16 * 1024;

/// Holds an outbox from the start of its connection to the end.
#[derive(Clone, Default)]
pub(crate) struct SharedOutbox(Arc<Mutex<Option<Outbox>>>);

impl SharedOutbox {
    /// Puts another in its place. Whoever awaits a reply from the old one then fails.
    pub fn set(&self, outbox: Option<Outbox>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = outbox;
    }

    /// `None` once the connection has ended.
    pub fn with<T>(&self, action: impl FnOnce(&mut Outbox) -> T) -> Option<T> {
        let mut outbox = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        outbox.as_mut().map(action)
    }
}

impl fmt::Debug for SharedOutbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedOutbox").finish_non_exhaustive()
    }
}

pub(crate) struct Outbox {
    writer: WriteHalf<Box<dyn Stream>>,
    unsent: BytesMut,
    /// TLS may still hold bytes that have left `unsent`.
    needs_flush: bool,
    last_id: u64,
    /// Why writing has stopped. The connection stays, because what the server sent before it hung up
    /// is still to be read, and may say why.
    pub failure: Option<io::Error>,
    pub pending: HashMap<u64, ReplyTo>,
    pub monitors: HashMap<MonitorId, Arc<Layout>>,
}

impl Outbox {
    pub fn new(writer: WriteHalf<Box<dyn Stream>>) -> Self {
        let mut outbox = Self {
            writer,
            unsent: BytesMut::new(),
            needs_flush: false,
            last_id: 0,
            failure: None,
            pending: HashMap::default(),
            monitors: HashMap::default(),
        };
        // Without this, a server that reloads a database under the same schema version ends its
        // monitors silently, and replicas would go stale unnoticed.
        outbox.add_request("set_db_change_aware", b"[true]");
        outbox
    }

    /// Returns whether the I/O thread must be woken, to write what is left.
    pub fn send(&mut self, request: Request) -> bool {
        self.add_request(request.method, &request.params);
        self.pending.insert(self.last_id, request.reply_to);
        self.monitors.extend(request.monitor);
        if self.pending.len() == 1 && self.unsent.len() <= LARGEST_DIRECT_WRITE {
            self.write(&mut Context::from_waker(Waker::noop()));
        }
        self.needs_flush
    }

    /// Adds an echo for whose reply nobody waits.
    pub fn probe(&mut self) {
        self.add_request("echo", b"[]");
    }

    fn add_request(&mut self, method: &str, params: &[u8]) {
        self.last_id += 1;
        let id = self.last_id.to_smolstr();
        let (id, method) = (id.as_bytes(), method.as_bytes());
        self.add(id, &[br#","method":""#, method, br#"","params":"#, params]);
    }

    /// Adds a message, whose `members` each start with a comma.
    pub fn add(&mut self, id: &[u8], members: &[&[u8]]) {
        let parts = [&[br#"{"id":"#, id], members, &[b"}"]];
        let parts = parts.into_iter().flatten();
        (self.unsent).reserve(parts.clone().map(|part| part.len()).sum());
        parts.for_each(|part| self.unsent.extend_from_slice(part));
        self.needs_flush = true;
    }

    /// Writes as much as the socket takes. If some is left, `context` is woken when it takes more.
    pub fn write(&mut self, context: &mut Context<'_>) {
        if self.needs_flush
            && self.failure.is_none()
            && let Poll::Ready(written) = self.poll_write_all(context)
        {
            self.needs_flush = false;
            self.failure = written.err();
        }
    }

    fn poll_write_all(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.writer).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.unsent.advance(written),
            }
        }
        // Gives back the memory of a huge transaction.
        self.unsent = BytesMut::new();
        Pin::new(&mut self.writer).poll_flush(context)
    }
}
