//! A small HTTP server for probes and metrics scrapes, whose response depends only on the path.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::ready;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use http::{Request, Response};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::backoff::Backoff;
use crate::config::BindAddress;

/// These limits keep idle connections from using up file descriptors. A client needs only one
/// request.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
const CONNECTION_LIMIT: usize = 64;

/// Serves connections for ever.
pub(crate) async fn serve(
    listener: TcpListener,
    answer: impl Fn(&str) -> Response<String> + Clone + Send + 'static,
) {
    let mut connections = VecDeque::<AbortOnDropHandle<_>>::new();
    let mut backoff = Backoff::default();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            backoff.wait().await;
            continue;
        };
        backoff.reset();
        connections.retain(|connection| !connection.is_finished());
        // Close the oldest connection, so that idle clients cannot make a liveness probe fail.
        if connections.len() == CONNECTION_LIMIT {
            connections.pop_front();
        }
        let answer = answer.clone();
        let service = service_fn(move |request: Request<_>| {
            ready(Ok::<_, Infallible>(answer(request.uri().path())))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        let task = tokio::spawn(timeout(CONNECTION_LIFETIME, connection));
        connections.push_back(AbortOnDropHandle::new(task));
    }
}

pub(crate) async fn listen(
    BindAddress { host, port }: &BindAddress,
) -> io::Result<Vec<TcpListener>> {
    if let Some(host) = host {
        return Ok(vec![TcpListener::bind((host.as_str(), *port)).await?]);
    }
    // An IPv6 socket takes IPv4 as well on most Linux hosts, but not on Windows.
    let v6 = TcpListener::bind((Ipv6Addr::UNSPECIFIED, *port)).await;
    match (v6, TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port)).await) {
        (Err(_), Err(error)) => Err(error),
        (v6, v4) => Ok(v6.into_iter().chain(v4).collect()),
    }
}
