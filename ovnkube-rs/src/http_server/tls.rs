//! The server's side of TLS, from files that may be renewed at any time.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use crate::config::metrics::ServerTls;

/// Reads the files for each connection, so that a renewal takes effect.
#[derive(Clone)]
pub(crate) struct RenewedTls {
    files: Arc<ServerTls>,
    last_usable: watch::Sender<TlsAcceptor>,
}

impl RenewedTls {
    pub async fn load(files: &ServerTls) -> io::Result<Self> {
        Ok(Self {
            last_usable: watch::Sender::new(Self::read(files).await?),
            files: Arc::new(files.clone()),
        })
    }

    async fn read(files: &ServerTls) -> io::Result<TlsAcceptor> {
        acceptor(&files.private_key, &files.certificate, b"http/1.1").await
    }

    /// A certificate and its key are not replaced at the same instant, and no liveness probe may
    /// fail in between. So the last pair that could be used stays until another can.
    pub(super) async fn current(&self) -> TlsAcceptor {
        if let Ok(renewed) = Self::read(&self.files).await {
            self.last_usable.send_replace(renewed);
        }
        self.last_usable.borrow().clone()
    }
}

/// `protocol` is the one that is offered through ALPN.
pub(crate) async fn acceptor(
    private_key: &Path,
    certificate: &Path,
    protocol: &[u8],
) -> io::Result<TlsAcceptor> {
    let unusable = |cause: &dyn std::fmt::Display| {
        let [key, certificate] = [private_key, certificate].map(Path::display);
        io::Error::other(format!(
            "the key {key} and the certificate {certificate} cannot be used: {cause}"
        ))
    };
    let key = tokio::fs::read(private_key).await;
    let chain = tokio::fs::read(certificate).await;
    let key = key.map_err(|error| unusable(&error))?;
    let chain = chain.map_err(|error| unusable(&error))?;
    // The parser's error quotes the file, which may be a key.
    let not_pem = |_| unusable(&"one is not in unencrypted PEM form");
    let key = PrivateKeyDer::from_pem_slice(without_bom(&key)).map_err(not_pem)?;
    let chain: Result<_, _> = CertificateDer::pem_slice_iter(without_bom(&chain)).collect();
    let chain = chain.map_err(not_pem)?;
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange; nothing else is amiss"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| unusable(&error))?;
    config.alpn_protocols = vec![protocol.to_vec()];
    Ok(Arc::new(config).into())
}

fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}
