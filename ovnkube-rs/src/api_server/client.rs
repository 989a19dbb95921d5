//! The client of the API server, which follows the renewal of its credentials.

#[cfg(test)]
#[cfg(target_os = "linux")]
mod tests;
mod transport;

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use futures::future::BoxFuture;
use http::StatusCode;
use hyper::body::Incoming;
use kube::Client;
use kube::client::Body;
use kube::config::{AuthInfo, Kubeconfig, KubeconfigError};
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tower::{BoxError, ServiceExt};
use tracing::{info, warn};

use self::transport::Transport;
use crate::config::{ApiAccess, ConfigError, Credential};
use crate::report::Report;

/// The pause before files that could not be used, and have not changed, are tried again, and
/// between two runs of an exec plugin.
const RETRY_PAUSE: Duration = Duration::from_secs(10);
/// How often a request that waits for the node's first certificate looks for it.
const CERTIFICATE_POLL: Duration = Duration::from_millis(50);
const LARGEST_KUBECONFIG_MIB: u64 = 16;

/// Reads every file that `access` names, but sends nothing yet.
pub(crate) fn connect(access: &ApiAccess) -> Result<Client, ConfigError> {
    connect_with_url(access, None).map(|(client, _)| client)
}

/// Also returns the server's URL. Unless `access` is a kubeconfig, `certificate` replaces its token.
/// That file holds the key too, and need not exist yet: requests wait for it, since an anonymous one
/// would be forbidden, and callers take that as final.
pub(crate) fn connect_with_url(
    access: &ApiAccess,
    certificate: Option<PathBuf>,
) -> Result<(Client, http::Uri), ConfigError> {
    let mut settings = ClientSettings::new(access)?;
    let certificate = certificate.filter(|_| matches!(access, ApiAccess::Direct { .. }));
    settings.token.take_if(|_| certificate.is_some());
    let mut versions = settings.versions();
    let mut client = Some(settings.client()?);
    if let Some(path) = certificate {
        settings.files.push(path.clone());
        settings.certificate = Some(path);
        versions = settings.versions();
        client = settings.client().ok();
    }
    let config = settings.config()?;
    let has_plugin = config.auth_info.exec.is_some();
    let renewing = Arc::new(Mutex::new(RenewingClient {
        settings: Arc::new(settings),
        versions,
        client,
        retry_at: None,
        plugin_ran_at: None,
    }));
    let service = tower::service_fn(move |request| {
        let renewing = renewing.clone();
        async move {
            let client = loop {
                let current = lock(&renewing).current();
                match current {
                    Some(client) => break client,
                    None => sleep(CERTIFICATE_POLL).await,
                }
            };
            let reply = send(client, request).await;
            // The API server answers an expired certificate with 401, and a proxy ends the handshake.
            let is_accepted = reply
                .as_ref()
                .is_ok_and(|it| it.status() != StatusCode::UNAUTHORIZED);
            if has_plugin && !is_accepted {
                let _ = spawn_blocking(move || run_plugin_again(&renewing)).await;
            }
            reply
        }
    });
    Ok((
        Client::new(service, config.default_namespace),
        config.cluster_url,
    ))
}

/// Boxed outside any async block, where the compiler could not prove the future to be `Send`.
fn send(
    client: Transport,
    request: http::Request<Body>,
) -> BoxFuture<'static, Result<http::Response<Incoming>, BoxError>> {
    Box::pin(client.oneshot(request))
}

fn lock(renewing: &Mutex<RenewingClient>) -> MutexGuard<'_, RenewingClient> {
    renewing.lock().unwrap_or_else(PoisonError::into_inner)
}

/// kube asks an exec plugin again only for a token that has an expiry, never for a certificate.
fn run_plugin_again(renewing: &Mutex<RenewingClient>) {
    let settings = {
        let mut renewing = lock(renewing);
        if (renewing.plugin_ran_at).is_some_and(|at| at.elapsed() < RETRY_PAUSE) {
            return;
        }
        renewing.plugin_ran_at = Some(Instant::now());
        renewing.settings.clone()
    };
    match settings.client() {
        Ok(client) => lock(renewing).client = Some(client),
        // The error quotes the plugin's output, which may hold a key.
        Err(_) => warn!("the kubeconfig's exec plugin failed; the earlier credentials stay in use"),
    }
}

/// kube reads client certificates only once, and sends a token file's last line break too.
struct RenewingClient {
    settings: Arc<ClientSettings>,
    versions: Vec<Option<(SystemTime, u64)>>,
    /// `None` until the node has its first certificate.
    client: Option<Transport>,
    retry_at: Option<Instant>,
    plugin_ran_at: Option<Instant>,
}

impl RenewingClient {
    fn current(&mut self) -> Option<Transport> {
        let versions = self.settings.versions();
        if versions != self.versions || self.retry_at.is_some_and(|at| at <= Instant::now()) {
            self.versions = versions;
            match self.settings.client() {
                Ok(client) => {
                    info!("the credentials for the API server were renewed");
                    (self.client, self.retry_at) = (Some(client), None);
                }
                // A certificate and its key are not replaced at the same instant.
                Err(error) => {
                    warn!("{error}; the earlier credentials stay in use");
                    self.retry_at = Some(Instant::now() + RETRY_PAUSE);
                }
            }
        }
        self.client.clone()
    }
}

/// The kubeconfig itself is read only once: a change of context must not move a running
/// controller to another cluster.
struct ClientSettings {
    setting: String,
    kubeconfig: Kubeconfig,
    token: Option<Credential>,
    certificate: Option<PathBuf>,
    files: Vec<PathBuf>,
}

impl ClientSettings {
    fn new(access: &ApiAccess) -> Result<Self, ConfigError> {
        let (setting, kubeconfig, token) = match access {
            ApiAccess::Kubeconfig {
                setting,
                paths,
                context,
            } => {
                let mut kubeconfig = merged(setting, paths)?;
                kubeconfig.current_context = context.clone().or(kubeconfig.current_context);
                (setting, kubeconfig, None)
            }
            ApiAccess::Direct {
                setting,
                server,
                token,
                authority,
            } => {
                let authority = authority.as_ref().filter(|_| is_encrypted(server));
                // The URL is checked already, and a token names its own setting.
                let setting = authority.map_or(setting, Credential::setting);
                let kubeconfig = kubeconfig_for(setting, server, authority)?;
                (setting, kubeconfig, token.clone())
            }
        };
        let mut settings = Self {
            setting: setting.clone(),
            kubeconfig,
            token,
            certificate: None,
            files: Vec::new(),
        };
        let proxy = settings.cluster().and_then(|it| it.proxy_url.as_ref());
        if proxy.is_some_and(|url| !url.is_empty()) {
            let problem = "proxy-url is not supported; the API server must be reached directly";
            return Err(ConfigError::new(setting, problem));
        }
        let config = settings.config()?;
        let user = config.auth_info;
        if let Some(path) = &user.token_file {
            let (setting, path) = (setting.clone(), path.into());
            settings.token = Some(Credential::File { setting, path });
        }
        if !is_encrypted(&config.cluster_url) {
            if settings.token.take().is_some() || user.token.is_some() || user.password.is_some() {
                warn!("{setting}: the API server's URL is plain http, so no credentials are sent");
            }
            return Ok(settings);
        }
        let authority = settings
            .cluster()
            .and_then(|it| it.certificate_authority.clone());
        let files = [user.client_certificate, user.client_key, authority];
        settings.files = files.into_iter().flatten().map(PathBuf::from).collect();
        if let Some(Credential::File { path, .. }) = &settings.token {
            settings.files.push(path.clone());
        }
        Ok(settings)
    }

    fn cluster(&self) -> Option<&kube::config::Cluster> {
        let kubeconfig = &self.kubeconfig;
        let current = kubeconfig.current_context.as_ref()?;
        let context = kubeconfig.contexts.iter().find(|it| it.name == *current)?;
        let name = &context.context.as_ref()?.cluster;
        let cluster = kubeconfig.clusters.iter().find(|it| it.name == *name)?;
        cluster.cluster.as_ref()
    }

    fn versions(&self) -> Vec<Option<(SystemTime, u64)>> {
        let version = |path| {
            let file = fs::metadata(path).ok()?;
            Some((file.modified().ok()?, file.len()))
        };
        self.files.iter().map(version).collect()
    }

    fn config(&self) -> Result<kube::Config, ConfigError> {
        kube::Config::try_from(self.kubeconfig.clone())
            .map_err(|error| ConfigError::new(&self.setting, Report(&error)))
    }

    fn client(&self) -> Result<Transport, ConfigError> {
        let mut config = self.config()?;
        if !is_encrypted(&config.cluster_url) {
            config.auth_info = AuthInfo::default();
        } else if config.root_cert.as_ref().is_some_and(Vec::is_empty) {
            let problem = "the API server's CA certificate is not in PEM form";
            return Err(ConfigError::new(&self.setting, problem));
        } else if let Some(token) = &self.token {
            config.auth_info.token = Some(token.read()?.into());
        } else if let Some(path) = &self.certificate {
            let path = Some(path.to_string_lossy().into_owned());
            config.auth_info.client_certificate.clone_from(&path);
            config.auth_info.client_key = path;
        }
        transport::new(&config).map_err(|error| ConfigError::new(&self.setting, Report(&*error)))
    }
}

fn is_encrypted(server: &http::Uri) -> bool {
    server.scheme() == Some(&http::uri::Scheme::HTTPS)
}

fn merged(setting: &str, paths: &[PathBuf]) -> Result<Kubeconfig, ConfigError> {
    paths.iter().try_fold(Kubeconfig::default(), |all, path| {
        let next = read_kubeconfig(path).and_then(|next| all.merge(next));
        next.map_err(|error| ConfigError::new(setting, unreadable(path, &error)))
    })
}

fn read_kubeconfig(path: &Path) -> Result<Kubeconfig, KubeconfigError> {
    let read = || -> io::Result<Vec<u8>> {
        let (limit, mut bytes) = (LARGEST_KUBECONFIG_MIB << 20, Vec::new());
        fs::File::open(path)?
            .take(limit + 1)
            .read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit {
            let problem = format!("it is larger than {LARGEST_KUBECONFIG_MIB} MiB");
            return Err(io::Error::other(problem));
        }
        Ok(bytes)
    };
    let bytes = read().map_err(|cause| KubeconfigError::ReadConfig(cause, path.into()))?;
    if path.is_file() {
        // Only this resolves relative paths.
        Kubeconfig::read_from(path)
    } else {
        // A pipe can be read only once.
        Kubeconfig::from_yaml(&String::from_utf8_lossy(&bytes))
    }
}

fn unreadable(path: &Path, error: &KubeconfigError) -> String {
    let path = path.display();
    match error {
        KubeconfigError::ReadConfig(cause, _) => format!("cannot read {path}: {cause}"),
        // The parser's own message quotes the file, and so its keys.
        KubeconfigError::Parse(cause) => match cause.location() {
            Some(place) => format!("{path} is not a kubeconfig: see line {}", place.line()),
            None => format!("{path} is not a kubeconfig"),
        },
        other => format!("cannot use {path}: {other}"),
    }
}

fn kubeconfig_for(
    setting: &str,
    server: &http::Uri,
    authority: Option<&Credential>,
) -> Result<Kubeconfig, ConfigError> {
    let mut cluster = json!({"server": server.to_string()});
    match authority {
        Some(Credential::Inline { text, .. }) => {
            cluster["certificate-authority-data"] = json!(text)
        }
        Some(Credential::File { path, .. }) => {
            cluster["certificate-authority"] = json!(path.to_string_lossy());
        }
        None => {}
    }
    let kubeconfig = json!({
        "current-context": "only",
        "contexts": [{"name": "only", "context": {"cluster": "only"}}],
        "clusters": [{"name": "only", "cluster": cluster}],
    });
    serde_json::from_value(kubeconfig).map_err(|error| ConfigError::new(setting, error))
}
