//! The HTTP connections under kube's client, which notice when the server or our own address has gone.
//!
//! All watches share one HTTP/2 connection. Other requests use HTTP/1.1, where a request that times
//! out closes its connection, so that one dead connection cannot cost the leader its lease.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Builder, Client, Error};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use tokio::time::sleep;
use tower::util::BoxCloneService;
use tower::{BoxError, ServiceBuilder};

const KEEPALIVE_IDLE: Duration = Duration::from_secs(10);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(3);
const KEEPALIVE_PROBES: u32 = 3;
/// For a connect and a TCP acknowledgement. The keepalive probes take as long in all.
const TIMEOUT: Duration = Duration::from_secs(20);
/// A server answers a watch at once, so a longer wait suggests that the shared connection is dead.
const HEDGE_DELAY: Duration = Duration::from_secs(1);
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
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW);
    let requests = client.build(connector().enable_http1().wrap_connector(tcp()));
    let connector = connector().enable_all_versions().wrap_connector(tcp());
    let watches = Arc::new(WatchClient {
        current: Mutex::new(Arc::new(client.build(connector.clone()))),
        builder: client,
        connector,
    });
    let http = tower::service_fn(move |request: Request<Body>| match is_watch(&request) {
        true => watches.clone().send(request).boxed(),
        false => requests.request(request).boxed(),
    });
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(BoxCloneService::new(service))
}

type Connector = HttpsConnector<HttpConnector>;

/// The client whose connection the watches share.
struct WatchClient {
    current: Mutex<Arc<Client<Connector, Body>>>,
    builder: Builder,
    connector: Connector,
}

impl WatchClient {
    fn current(&self) -> MutexGuard<'_, Arc<Client<Connector, Body>>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A connection can die in silence behind a proxy or a firewall. So a request that gets no
    /// answer is sent again on a new connection, which later watches then share.
    async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Incoming>, Error> {
        let (head, _) = request.into_parts();
        let request = || Request::from_parts(head.clone(), Body::empty());
        let first = self.current().clone();
        let second = async {
            sleep(HEDGE_DELAY).await;
            let reply = {
                let mut current = self.current();
                if Arc::ptr_eq(&current, &first) {
                    *current = Arc::new(self.builder.build(self.connector.clone()));
                }
                current.request(request())
            };
            reply.await
        };
        tokio::select! {
            reply = first.request(request()) => reply,
            reply = second => reply,
        }
    }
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
