//! `/metrics`, `/healthz` and `/readyz`.

use std::io;

use futures::future::join_all;
use http::{HeaderValue, Response, StatusCode, header};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;

use super::Readiness;
use crate::config::BindAddress;
use crate::http_server;

#[derive(Debug, thiserror::Error)]
#[error("--metrics-bind-address: cannot listen on {0}")]
pub(crate) struct BindError(BindAddress, #[source] io::Error);

pub(crate) struct MetricsServer(Vec<TcpListener>);

impl MetricsServer {
    pub async fn bind(address: &BindAddress) -> Result<Self, BindError> {
        let listeners = http_server::listen(address).await;
        (listeners.map(Self)).map_err(|cause| BindError(address.clone(), cause))
    }

    /// Serves requests for ever.
    pub async fn serve(self, registry: Registry, readiness: Readiness) {
        let answer = move |path: &str| answer(path, &registry, &readiness);
        let listeners = self.0.into_iter();
        join_all(listeners.map(|listener| http_server::serve(listener, answer.clone()))).await;
    }
}

fn answer(path: &str, registry: &Registry, readiness: &Readiness) -> Response<String> {
    let (status, text) = match path {
        "/metrics" => match TextEncoder::new().encode_to_string(&registry.gather()) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
        "/readyz" => match readiness.reasons_not_ready().as_slice() {
            [] => (StatusCode::OK, "ok\n".to_owned()),
            lines => (StatusCode::SERVICE_UNAVAILABLE, lines.join("\n") + "\n"),
        },
        _ => (
            StatusCode::NOT_FOUND,
            "try /metrics, /healthz or /readyz\n".to_owned(),
        ),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    let format = HeaderValue::from_static(TEXT_FORMAT);
    response.headers_mut().insert(header::CONTENT_TYPE, format);
    response
}
