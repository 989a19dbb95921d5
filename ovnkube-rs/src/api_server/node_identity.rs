//! Requests and renews the node's client certificate, in the form that Go ovnkube's approver accepts.

mod store;

use std::convert::Infallible;
use std::io;
use std::time::{Duration, SystemTime};

use k8s_openapi::ByteString;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

pub(crate) use self::store::CertificateStore;
use super::api::{Api, ApiError};
use super::client;
use crate::backoff::Backoff;
use crate::config::ConfigError;
use crate::config::node_identity::NodeIdentity;
use crate::report::Report;

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
const ORGANIZATION: &str = "system:ovn-nodes";
/// After this long a request is given up for a new one.
const APPROVAL_TIMEOUT: Duration = Duration::from_secs(900);
/// How long a request may be pending before that is logged.
const USUAL_APPROVAL: Duration = Duration::from_secs(10);
/// The API server keeps each request for an hour, so one that came to nothing is not soon repeated.
const PAUSE_AFTER_REQUEST: Duration = Duration::from_secs(30);
/// The file is read this often, since it can be deleted and the clock can jump.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
enum RenewalError {
    #[error(transparent)]
    NotSent(#[from] ApiError),
    #[error("cannot make a key and its request")]
    Key(#[from] rcgen::Error),
    #[error("CertificateSigningRequest {0} {1}")]
    NotIssued(String, String),
    #[error("cannot keep it in --cert-dir")]
    Store(#[from] io::Error),
}

/// Keeps a valid certificate in the store.
pub(crate) struct Renewer {
    store: CertificateStore,
    duration: Duration,
    bootstrap: Api,
}

impl Renewer {
    /// `None` if another process requests the certificate.
    pub fn new(identity: &NodeIdentity) -> Result<Option<Self>, ConfigError> {
        let Some(bootstrap) = &identity.bootstrap else {
            return Ok(None);
        };
        let store = CertificateStore::of(identity);
        store.prepare().map_err(|error| {
            let directory = identity.directory.display();
            ConfigError::new("--cert-dir", format!("cannot use {directory}: {error}"))
        })?;
        Ok(Some(Self {
            store,
            duration: identity.duration,
            bootstrap: Api::new(client::connect(bootstrap)?),
        }))
    }

    /// `own` shows the stored certificate. While that is valid it requests its own successor, so the
    /// bootstrap credentials need not last.
    pub async fn run(self, own: Api) -> Infallible {
        // Nodes that started together must not renew together.
        let share = 0.6 + fastrand::f64() / 5.0;
        let (mut backoff, mut has_own_failed) = (Backoff::default(), false);
        loop {
            let (now, validity) = (SystemTime::now(), self.store.validity());
            let due = validity.as_ref().map(|validity| {
                let lifetime = validity.end.duration_since(validity.start);
                validity.start + lifetime.unwrap_or_default().mul_f64(share)
            });
            if let Some(wait) = due.and_then(|due| due.duration_since(now).ok()) {
                sleep(wait.min(RECHECK)).await;
                continue;
            }
            let uses_own = !has_own_failed && validity.is_some_and(|it| now < it.end);
            let api = if uses_own { &own } else { &self.bootstrap };
            let outcome = self.renew(api).await;
            has_own_failed = uses_own && outcome.is_err();
            let Err(error) = outcome else {
                backoff.reset();
                continue;
            };
            warn!("no new certificate for this node: {}", Report(&error));
            match error {
                RenewalError::NotSent(_) => backoff.wait().await,
                _ => sleep(PAUSE_AFTER_REQUEST).await,
            }
        }
    }

    async fn renew(&self, api: &Api) -> Result<(), RenewalError> {
        let key = KeyPair::generate()?;
        let mut subject = DistinguishedName::new();
        subject.push(DnType::OrganizationName, ORGANIZATION);
        subject.push(DnType::CommonName, self.store.user());
        let mut parameters = CertificateParams::default();
        parameters.distinguished_name = subject;
        let request = json!({
            "metadata": {"generateName": "csr-"},
            "spec": {
                "request": ByteString(parameters.serialize_request(&key)?.pem()?.into_bytes()),
                "signerName": "kubernetes.io/kube-apiserver-client",
                "usages": ["digital signature", "client auth"],
                "expirationSeconds": self.duration.as_secs(),
            },
        });
        let created: Value = api.create(REQUESTS, &request).await?;
        let name = created["metadata"]["name"].as_str().unwrap_or_default();
        let not_issued = |why: String| RenewalError::NotIssued(name.to_owned(), why);
        let issued = timeout(APPROVAL_TIMEOUT, async {
            if let Ok(outcome) = timeout(USUAL_APPROVAL, self.until_issued(api, name)).await {
                return outcome;
            }
            warn!("waiting for CertificateSigningRequest {name}; is ovnkube-identity running?");
            self.until_issued(api, name).await
        });
        let issued = issued.await.unwrap_or(Err("was not approved".to_owned()));
        self.store
            .replace(&issued.map_err(not_issued)?, &key.serialize_pem())?;
        match self.store.validity() {
            Some(validity) if SystemTime::now() < validity.end => {
                info!("this node has a new certificate, from CertificateSigningRequest {name}");
                Ok(())
            }
            _ => Err(not_issued(
                "gave a certificate that has expired; check this host's clock".to_owned(),
            )),
        }
    }

    /// The certificate in PEM form, or why there will be none.
    async fn until_issued(&self, api: &Api, name: &str) -> Result<Vec<u8>, String> {
        let (path, mut backoff) = (format!("{REQUESTS}/{name}"), Backoff::default());
        loop {
            backoff.wait().await;
            // Our own certificate can expire during the wait.
            let reply = match api.get::<Value>(&path).await {
                Err(error) if error.code() == Some(401) => self.bootstrap.get(&path).await,
                reply => reply,
            };
            let status = match reply {
                Ok(mut request) => request["status"].take(),
                Err(error) if error.is_transient() => continue,
                Err(error) => return Err(format!("cannot be read: {}", Report(&error))),
            };
            let mut conditions = status["conditions"].as_array().into_iter().flatten();
            if let Some(end) =
                conditions.find(|it| it["type"] == "Denied" || it["type"] == "Failed")
            {
                let why = end["message"].as_str().unwrap_or_default();
                return Err(format!("was refused: {why}"));
            }
            if let Ok(Some(ByteString(certificate))) = Option::deserialize(&status["certificate"]) {
                return Ok(certificate);
            }
        }
    }
}
