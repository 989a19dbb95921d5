//! `/metrics`, `/healthz` and `/readyz`.

use std::io;

use futures::future::{OptionFuture, join_all};
use http::{HeaderValue, Response, StatusCode, header};
use prometheus::{Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::TcpListener;

use super::Readiness;
#[cfg(target_os = "linux")]
use super::exporter::{self, Exporter};
use crate::config::{BindAddress, Config};
use crate::http_server;
use crate::http_server::tls::RenewedTls;

#[derive(Debug, thiserror::Error)]
pub(crate) enum BindError {
    #[error("{0}: cannot listen on {1}")]
    Listen(&'static str, BindAddress, #[source] io::Error),
    #[error("--node-server-cert: cannot serve TLS")]
    Tls(#[source] io::Error),
}

/// What `/metrics` shows at one address.
#[derive(Clone, Default)]
struct Contents {
    has_own_metrics: bool,
    #[cfg(target_os = "linux")]
    exporter: Option<Exporter>,
}

pub(crate) struct MetricsServer {
    listeners: Vec<(TcpListener, Contents)>,
    tls: Option<RenewedTls>,
}

impl MetricsServer {
    /// Listens on the addresses that are given, which may be none.
    pub async fn bind(config: &Config) -> Result<Self, BindError> {
        let mut wanted = Vec::new();
        if let Some(address) = &config.metrics_address {
            let contents = Contents {
                has_own_metrics: true,
                #[cfg(target_os = "linux")]
                exporter: None,
            };
            wanted.push(("--metrics-bind-address", address, contents));
        }
        #[cfg(target_os = "linux")]
        if let Some(address) = &config.metrics_export.ovn_address {
            // As in Go ovnkube, one address may be given for both.
            if config.metrics_address.as_ref() != Some(address) {
                wanted.push(("--ovn-metrics-bind-address", address, Contents::default()));
            }
            if let Some((.., contents)) = wanted.last_mut() {
                contents.exporter = Some(Exporter::new(config));
            }
        }
        let files = (config.metrics_export.tls.as_ref()).filter(|_| !wanted.is_empty());
        let tls = OptionFuture::from(files.map(RenewedTls::load)).await;
        let tls = tls.transpose().map_err(BindError::Tls)?;
        let mut listeners = Vec::new();
        for (flag, address, contents) in wanted {
            let bound = http_server::listen(address).await;
            let bound = bound.map_err(|cause| BindError::Listen(flag, address.clone(), cause))?;
            listeners.extend(bound.into_iter().map(|it| (it, contents.clone())));
        }
        Ok(Self { listeners, tls })
    }

    /// Serves requests for ever.
    pub async fn serve(self, registry: Registry, readiness: Readiness) {
        let servers = self.listeners.into_iter().map(|(listener, contents)| {
            let routes = Routes {
                contents,
                registry: registry.clone(),
                readiness: readiness.clone(),
            };
            let answer = move |path| routes.clone().answer(path);
            http_server::serve_async(listener, self.tls.clone(), answer)
        });
        join_all(servers).await;
    }
}

/// Serves `--ovn-metrics-bind-address` for a process that has no role, and so no metrics of its own.
pub(crate) async fn export_until(
    config: &Config,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let server = MetricsServer::bind(config).await?;
    anyhow::ensure!(
        !server.listeners.is_empty(),
        "give --ovn-metrics-bind-address"
    );
    let (_no_roles, readiness) = tokio::sync::watch::channel(Some(Default::default()));
    tokio::select! {
        () = server.serve(Registry::new(), Readiness(readiness)) => {}
        () = stop => {}
    }
    Ok(())
}

#[derive(Clone)]
struct Routes {
    contents: Contents,
    registry: Registry,
    readiness: Readiness,
}

impl Routes {
    async fn answer(self, path: String) -> Response<String> {
        let (status, text) = match path.as_str() {
            "/metrics" => match self.metrics().await {
                Ok(text) => (StatusCode::OK, text),
                Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            },
            // This is the liveness probe. Restarting this process would cure none of the problems
            // that it reports, so none of them shows here.
            "/healthz" => (StatusCode::OK, "ok\n".to_owned()),
            "/readyz" => {
                let (status, mut lines) = match self.readiness.reasons_not_ready() {
                    none if none.is_empty() => (StatusCode::OK, vec!["ok".to_owned()]),
                    reasons => (StatusCode::SERVICE_UNAVAILABLE, reasons),
                };
                lines.extend(self.readiness.warnings());
                (status, lines.join("\n") + "\n")
            }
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

    async fn metrics(&self) -> prometheus::Result<String> {
        let mut families = Vec::new();
        if self.contents.has_own_metrics {
            families.extend(self.registry.gather());
            // An embedder's registry may have a process collector of its own.
            #[cfg(target_os = "linux")]
            if !families.iter().any(|it| it.name().starts_with("process_")) {
                families.extend(exporter::own_process());
            }
        }
        #[cfg(target_os = "linux")]
        if let Some(exporter) = &self.contents.exporter {
            families.extend(exporter.gather().await);
        }
        TextEncoder::new().encode_to_string(&families)
    }
}
