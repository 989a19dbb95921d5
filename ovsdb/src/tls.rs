//! Mutual TLS with the certificates that `ovs-pki` makes.

mod verifier;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{AlertDescription, CertificateError, ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::Error;
use verifier::Verifier;

/// The PEM files for `ssl:` endpoints. Each connection reads them anew, so renewals take effect.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tls {
    /// This client's private key.
    pub private_key: PathBuf,
    /// This client's certificate, followed by any intermediate ones.
    pub certificate: PathBuf,
    /// The authorities, one of which must have signed the server's certificate.
    pub ca_certificate: PathBuf,
    /// A name that the server's certificate must bear: as an alternative name, or as its common
    /// name, with or without the ` id:` and UUID or date that `ovs-pki` appends.
    /// If `None`, any name will do.
    pub server_name: Option<String>,
}

impl Tls {
    /// Settings that check the server's chain, but not its name.
    pub fn new(
        private_key: impl Into<PathBuf>,
        certificate: impl Into<PathBuf>,
        ca_certificate: impl Into<PathBuf>,
    ) -> Self {
        Self {
            private_key: private_key.into(),
            certificate: certificate.into(),
            ca_certificate: ca_certificate.into(),
            server_name: None,
        }
    }

    pub(crate) async fn handshake(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> Result<TlsStream<TcpStream>, Error> {
        let failed = |source| {
            self.explain(&source).unwrap_or_else(|| {
                Error::io(format!("complete a TLS handshake with {host}"), source)
            })
        };
        // This name is used only for SNI, not for verification. For an IP address no SNI is sent.
        let announced = match ServerName::try_from(host) {
            Ok(name) => name.to_owned(),
            Err(_) => socket.peer_addr().map_err(failed)?.ip().into(),
        };
        let connector = TlsConnector::from(Arc::new(self.load()?));
        connector.connect(announced, socket).await.map_err(failed)
    }

    fn load(&self) -> Result<ClientConfig, Error> {
        let key = read_pem(
            &self.private_key,
            "private key",
            PrivateKeyDer::from_pem_slice,
        )?;
        let chain = read_pem(&self.certificate, "certificate", certificates)?;
        let mut roots = RootCertStore::empty();
        for authority in read_pem(&self.ca_certificate, "CA certificate", certificates)? {
            roots.add(authority).map_err(|source| {
                let file = self.ca_certificate.display();
                problem(format!("{file} holds an unusable CA certificate"), source)
            })?;
        }
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange; nothing else is amiss"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let verifier = Verifier {
            roots,
            name: self.server_name.clone(),
            algorithms: provider.signature_verification_algorithms,
        };
        ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|source| problem("no version of TLS is available".into(), source))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_auth_cert(chain, key)
            .map_err(|source| {
                let (key, certificate) = (self.private_key.display(), self.certificate.display());
                let text = format!("cannot use the key {key} with the certificate {certificate}");
                problem(text, source)
            })
    }

    /// Says in an operator's terms why one side does not trust the other, if that is the failure.
    pub(crate) fn explain(&self, failure: &io::Error) -> Option<Error> {
        use AlertDescription as Alert;
        let cause: &rustls::Error = failure.get_ref()?.downcast_ref()?;
        let text = match cause {
            rustls::Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            ) => format!(
                "the server's certificate is not signed by the CA in {}",
                self.ca_certificate.display()
            ),
            rustls::Error::InvalidCertificate(CertificateError::NotValidForNameContext {
                presented,
                ..
            }) => format!(
                "the server's certificate is for {presented:?}, not for the expected name {:?}",
                self.server_name.as_deref()?
            ),
            rustls::Error::InvalidCertificate(_) => "the server's certificate is not valid".into(),
            rustls::Error::AlertReceived(
                Alert::UnknownCA
                | Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateUnknown
                | Alert::DecryptError,
            ) => format!(
                "the server refused the certificate {}; check its dates, and that the server \
                 trusts its CA",
                self.certificate.display()
            ),
            _ => return None,
        };
        Some(problem(text, cause.clone()))
    }
}

fn problem(problem: String, source: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::Tls {
        problem,
        source: Some(Arc::new(source)),
    }
}

fn read_pem<T>(
    path: &Path,
    what: &str,
    parse: impl FnOnce(&[u8]) -> Result<T, pem::Error>,
) -> Result<T, Error> {
    let file = path.display();
    let text = std::fs::read(path)
        .map_err(|source| problem(format!("cannot read the {what} {file}"), source))?;
    // The parser's error quotes the file, which may be a key, so it is not kept as the source.
    parse(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text)).map_err(|_| Error::Tls {
        problem: format!("{file} holds no {what} in unencrypted PEM form"),
        source: None,
    })
}

fn certificates(text: &[u8]) -> Result<Vec<CertificateDer<'static>>, pem::Error> {
    let all = CertificateDer::pem_slice_iter(text).collect::<Result<Vec<_>, _>>()?;
    if all.is_empty() {
        return Err(pem::Error::NoItemsFound);
    }
    Ok(all)
}
