//! The roles' client of the API server, with the task that renews its certificate.

use std::convert::Infallible;

use tokio_util::task::AbortOnDropHandle;

use crate::api_server::api::Api;
use crate::api_server::client;
#[cfg(target_os = "linux")]
use crate::api_server::node_identity::{CertificateStore, Renewer};
use crate::config::{Config, ConfigError};

pub(super) struct Connection {
    pub api: Api,
    /// `None` for an embedder's client.
    pub url: Option<http::Uri>,
    _renewing: Option<AbortOnDropHandle<Infallible>>,
}

impl Connection {
    pub fn of(client: kube::Client) -> Self {
        Self {
            api: Api::new(client),
            url: None,
            _renewing: None,
        }
    }

    /// It does not wait for the node's certificate, since after a reboot the API server may be
    /// reachable only through the bridge that the agent sets up.
    pub fn open(config: &Config) -> Result<Self, ConfigError> {
        #[cfg(target_os = "linux")]
        if let Some(identity) = &config.node_identity {
            let renewer = Renewer::new(identity)?;
            let certificate = CertificateStore::of(identity).current();
            let mut connection = Self::showing(config, Some(certificate))?;
            let renewing = renewer.map(|it| tokio::spawn(it.run(connection.api.clone())));
            connection._renewing = renewing.map(AbortOnDropHandle::new);
            return Ok(connection);
        }
        Self::showing(config, None)
    }

    fn showing(
        config: &Config,
        certificate: Option<std::path::PathBuf>,
    ) -> Result<Self, ConfigError> {
        let (client, url) = client::connect_with_url(&config.api_access, certificate)?;
        Ok(Self {
            url: Some(url),
            ..Self::of(client)
        })
    }
}
