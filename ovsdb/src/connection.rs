//! The task that owns a socket: it frames, routes and probes, and parses no rows.
//!
//! It has a thread to itself. On the caller's runtime, even a multi-threaded one, a task that
//! computes for long can keep sockets from being polled, and the server would then drop the
//! connection for not answering echoes.

mod outbox;
mod router;

use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::{io, pin, thread};

use bytes::Bytes;
use tokio::io::{AsyncReadExt, ReadHalf};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::endpoint::Stream;
use crate::frame::Framer;
use crate::monitor::Layout;
use crate::{Endpoint, Error, MonitorId, Notification, Options, TransactionId};
use outbox::Outbox;
pub(crate) use outbox::SharedOutbox;
use router::Router;

pub(crate) enum Command {
    /// The outbox has bytes to write.
    Write,
    Close,
}

pub(crate) struct Request {
    pub method: &'static str,
    pub params: Vec<u8>,
    pub reply_to: ReplyTo,
    /// The monitor that this request starts.
    pub monitor: Option<(MonitorId, Arc<Layout>)>,
}

pub(crate) enum ReplyTo {
    Caller(oneshot::Sender<Result<Bytes, Error>>),
    /// The reply goes to the session's stream, in order with the notifications.
    Stream(TransactionId),
}

pub(crate) enum Incoming {
    Notification(Notification),
    Reply(TransactionId, Result<Bytes, Error>),
}

/// A message for the connection's owner, with the permit that counts it against the backlog limit.
pub(crate) type Queued = (Incoming, OwnedSemaphorePermit);

pub(crate) struct Channels {
    pub commands: mpsc::UnboundedReceiver<Command>,
    pub outbox: SharedOutbox,
    pub incoming: mpsc::UnboundedSender<Queued>,
    /// Why the connection ended. It is set before any channel closes.
    pub end: Arc<OnceLock<Error>>,
}

/// Connects, and leaves a thread that serves `channels` until the connection ends.
pub(crate) async fn start(
    endpoint: Endpoint,
    options: Options,
    channels: Channels,
) -> Result<(), Error> {
    let (opened, outcome) = oneshot::channel();
    let serve = move || {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        match builder.enable_all().build() {
            Ok(runtime) => {
                runtime.block_on(run(&endpoint, &options, channels, opened));
                runtime.shutdown_background();
            }
            Err(source) => drop(opened.send(Err(Error::io("start an I/O runtime", source)))),
        }
    };
    (thread::Builder::new().name("ovsdb-io".into()).spawn(serve))
        .map_err(|source| Error::io("start an I/O thread", source))?;
    outcome.await.unwrap_or(Err(Error::Abandoned))
}

async fn run(
    endpoint: &Endpoint,
    options: &Options,
    mut channels: Channels,
    mut opened: oneshot::Sender<Result<(), Error>>,
) {
    let limit = options.connect_timeout;
    let stream = tokio::select! {
        stream = timeout(limit, endpoint.open(options.tls.as_ref())) => stream,
        () = opened.closed() => return,
    };
    let stream = match stream.unwrap_or(Err(Error::TimedOut(limit))) {
        Ok(stream) => stream,
        Err(error) => return drop(opened.send(Err(error))),
    };
    let (reader, writer) = tokio::io::split(stream);
    channels.outbox.set(Some(Outbox::new(writer)));
    let router = Router::new(
        channels.outbox,
        channels.incoming,
        options.max_backlog_bytes,
    );
    if opened.send(Ok(())).is_err() {
        return;
    }
    let Err(reason) = serve(reader, options, &mut channels.commands, &router).await;
    tracing::debug!(%endpoint, %reason, "OVSDB connection ended");
    channels.end.get_or_init(|| reason);
}

async fn serve(
    mut reader: ReadHalf<Box<dyn Stream>>,
    options: &Options,
    commands: &mut mpsc::UnboundedReceiver<Command>,
    router: &Router,
) -> Result<Infallible, Error> {
    let failed = |action, source: io::Error| match source.kind() {
        io::ErrorKind::UnexpectedEof => Error::Closed,
        _ => (options.tls.as_ref().and_then(|tls| tls.explain(&source)))
            .unwrap_or_else(|| Error::io(action, source)),
    };
    let mut framer = Framer::new(options);

    let interval = options.probe_interval.unwrap_or(std::time::Duration::MAX);
    let mut probe_timer = pin::pin!(sleep(interval));
    let mut last_heard = Instant::now();
    let mut probed = false;

    loop {
        let write = poll_fn(|context| {
            router.outbox.with(|outbox| outbox.write(context));
            Poll::<Infallible>::Pending
        });
        let read = async { reader.read_buf(&mut framer.space()).await };
        // The timer is polled last, so that bytes that arrived while this process was paused count
        // as activity.
        tokio::select! {
            biased;
            command = commands.recv() => match command {
                Some(Command::Write) => {}
                Some(Command::Close) | None => return Err(Error::Abandoned),
            },
            never = write => match never {},
            read = read => {
                if read.map_err(|source| failed("read from the server", source))? == 0 {
                    return Err(Error::Closed);
                }
                (last_heard, probed) = (Instant::now(), false);
                while let Some(message) = framer.next_message()? {
                    router.route(message)?;
                }
            }
            () = &mut probe_timer => {
                let silence = last_heard.elapsed();
                if let Some(Some(source)) = router.outbox.with(|it| it.failure.take()) {
                    return Err(failed("write to the server", source));
                } else if probed {
                    return Err(Error::Silent(interval.saturating_mul(2)));
                } else if silence < interval {
                    probe_timer.set(sleep(interval - silence));
                } else {
                    router.outbox.with(Outbox::probe);
                    probed = true;
                    probe_timer.set(sleep(interval));
                }
            }
        }
    }
}
