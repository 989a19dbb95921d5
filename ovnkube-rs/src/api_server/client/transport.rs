//! The HTTP connections under kube's client, which notice when the server or our own address has gone.
//!
//! All watches share one HTTP/2 connection. Other requests use HTTP/1.1, where a request that times
//! out closes its connection, so that one dead connection cannot cost the leader its lease.

use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use tower::util::BoxCloneService;
use tower::{BoxError, ServiceBuilder};

const KEEPALIVE_IDLE: Duration = Duration::from_secs(10);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(3);
const KEEPALIVE_PROBES: u32 = 3;
/// For a connect, a TCP acknowledgement and an HTTP/2 ping. The keepalive probes take as long in all.
const TIMEOUT: Duration = Duration::from_secs(20);
/// A proxy answers TCP keepalives even when the server behind it is gone, but cannot answer a ping.
const PING_AFTER_SILENCE: Duration = Duration::from_secs(65);
const STREAM_WINDOW: u32 = 1 << 20;
/// Far above the sum of the streams' windows, so that a watch that nobody reads blocks no other.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub(super) type Transport = BoxCloneService<Request<Body>, Response<Incoming>, BoxError>;

pub(super) fn new(config: &kube::Config) -> Result<Transport, BoxError> {
    let tls = config.rustls_client_config()?;
    let server_name = (config.tls_server_name.clone().map(TryInto::try_into)).transpose()?;
    let connector = || {
        let builder = HttpsConnectorBuilder::new().with_tls_config(tls.clone());
        let resolvers = server_name
            .iter()
            .cloned()
            .map(FixedServerNameResolver::new);
        resolvers.fold(builder.https_or_http(), |builder, resolver| {
            builder.with_server_name_resolver(resolver)
        })
    };
    let mut client = Client::builder(TokioExecutor::new());
    client
        .pool_timer(TokioTimer::new())
        .timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_AFTER_SILENCE)
        .http2_keep_alive_timeout(TIMEOUT)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW);
    let requests = client.build(connector().enable_http1().wrap_connector(tcp()));
    let watches = client.build(connector().enable_all_versions().wrap_connector(tcp()));
    let http = tower::service_fn(move |request: Request<Body>| match is_watch(&request) {
        true => watches.request(request),
        false => requests.request(request),
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(BoxCloneService::new(service))
}

fn is_watch(request: &Request<Body>) -> bool {
    let query = request.uri().query().unwrap_or_default();
    query.split('&').any(|pair| pair == "watch=true")
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_IDLE));
    tcp.set_keepalive_interval(Some(KEEPALIVE_INTERVAL));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(TIMEOUT));
    tcp
}
