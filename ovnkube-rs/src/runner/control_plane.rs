//! Resolves the addresses of the API server and OVN's databases. No Service may claim one: an agent
//! that was cut off from the API server by a Service could never learn that the Service is gone.

use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use http::Uri;
use tokio::net::lookup_host;
use tokio::time::timeout;

use crate::config::Config;

/// The look-up is given up quickly, because after a reboot DNS may not work until the agent has
/// made the gateway bridge.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

/// The addresses of the API server at `url`, and of OVN's databases.
pub(super) async fn servers(url: Option<Uri>, config: &Config) -> Vec<SocketAddr> {
    let api_server = url.and_then(|url| {
        let usual_port = if url.scheme_str() == Some("http") {
            80
        } else {
            443
        };
        Some(format!(
            "{}:{}",
            url.host()?,
            url.port_u16().unwrap_or(usual_port)
        ))
    });
    let databases = (config.northbound.addresses.iter()).chain(&config.southbound.addresses);
    let databases = databases.filter_map(|it| it.strip_prefix("tcp:").or(it.strip_prefix("ssl:")));
    let names = databases.chain(api_server.as_deref());
    let found = join_all(names.map(|name| timeout(LOOKUP_TIMEOUT, lookup_host(name)))).await;
    found.into_iter().flatten().flatten().flatten().collect()
}
