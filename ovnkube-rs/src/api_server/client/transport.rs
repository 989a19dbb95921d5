//! What kube's client sends over: connections that notice when the other end or our own address has gone.

use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use tower::util::BoxCloneService;
use tower::{BoxError, ServiceBuilder};

const IDLE_BEFORE_PROBE: Duration = Duration::from_secs(10);
const BETWEEN_PROBES: Duration = Duration::from_secs(3);
const PROBES: u32 = 3;
/// What the probes take in all, and so also how long a connection or an acknowledgement may.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) type Transport = BoxCloneService<Request<Body>, Response<Incoming>, BoxError>;

pub(super) fn new(config: &kube::Config) -> Result<Transport, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(PATIENCE));
    tcp.set_keepalive(Some(IDLE_BEFORE_PROBE));
    tcp.set_keepalive_interval(Some(BETWEEN_PROBES));
    tcp.set_keepalive_retries(Some(PROBES));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(PATIENCE));
    let http = hyper_util::client::legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(BoxCloneService::new(service))
}
