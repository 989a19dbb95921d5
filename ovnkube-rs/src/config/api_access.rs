//! Reads where the API server is, and which credentials to show it.

use std::fmt;
use std::path::PathBuf;

use http::Uri;

use super::parse::Parsed;
use super::setting::Setting;
use super::sources::{Host, Layer, Sources};
use super::{ConfigError, file, table};

/// How to reach the API server. Each `setting` names the flag, key or variable for error messages.
#[derive(Debug, Clone)]
pub(crate) enum ApiAccess {
    Kubeconfig {
        setting: String,
        /// The files are merged, and the first to set a value wins.
        paths: Vec<PathBuf>,
        /// A subcommand's `--context`.
        context: Option<String>,
    },
    Direct {
        setting: String,
        server: Uri,
        token: Option<Credential>,
        authority: Option<Credential>,
    },
}

/// A token or a certificate, given as it is or as a file.
#[derive(Clone)]
pub(crate) enum Credential {
    Inline { setting: String, text: String },
    File { setting: String, path: PathBuf },
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Inline { .. } => f.write_str("(hidden)"),
            Self::File { path, .. } => path.fmt(f),
        }
    }
}

impl Credential {
    pub fn setting(&self) -> &String {
        let (Self::Inline { setting, .. } | Self::File { setting, .. }) = self;
        setting
    }

    /// Returns the credential, reading the file again if it is one. Surrounding white space is
    /// trimmed.
    pub fn read(&self) -> Result<String, ConfigError> {
        match self {
            Self::Inline { text, .. } => Ok(text.clone()),
            Self::File { setting, path } => match file::read_text(path) {
                Ok(text) if text.trim().is_empty() => Err(format!("{} is empty", path.display())),
                Ok(text) => Ok(text.trim().to_owned()),
                Err(error) => Err(format!("cannot read {}: {error}", path.display())),
            }
            .map_err(|problem| ConfigError::new(setting, problem)),
        }
    }
}

pub(super) fn read(sources: &Sources, host: &Host) -> Result<ApiAccess, ConfigError> {
    if let Some(layer) = sources.layer(table::KUBECONFIG) {
        let text = sources.text(table::KUBECONFIG);
        let mut paths = match layer {
            Layer::Environment => std::env::split_paths(text).collect(),
            Layer::Cluster | Layer::File | Layer::Flag => vec![PathBuf::from(text)],
        };
        paths.retain(|path| !path.as_os_str().is_empty());
        let setting = sources.name(table::KUBECONFIG);
        return Ok(ApiAccess::Kubeconfig {
            setting,
            paths,
            context: None,
        });
    }
    let mounted = |name| {
        let path = host.service_account.as_ref()?.join(name);
        let setting = "the service account".to_owned();
        path.exists().then_some(Credential::File { setting, path })
    };
    Ok(ApiAccess::Direct {
        setting: sources.name(table::API_SERVER),
        server: sources.get(table::API_SERVER, server)?,
        token: credential(sources, table::TOKEN, table::TOKEN_FILE).or_else(|| mounted("token")),
        authority: credential(sources, table::CA_DATA, table::CA_FILE)
            .or_else(|| mounted("ca.crt")),
    })
}

/// Chooses between an inline credential and a file. The source with higher precedence wins; within
/// one source the file does, because it can be renewed.
fn credential(sources: &Sources, inline: &Setting, file: &Setting) -> Option<Credential> {
    if sources.layer(inline) > sources.layer(file) {
        return Some(Credential::Inline {
            setting: sources.name(inline),
            text: sources.text(inline).to_owned(),
        });
    }
    sources.given_text(file).map(|path| Credential::File {
        setting: sources.name(file),
        path: path.into(),
    })
}

fn server(text: &str) -> Parsed<Uri> {
    if text.contains('@') {
        return Err("the URL may not hold a user name or password".to_owned());
    }
    let usable = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
    let url = text.parse().ok().filter(usable);
    url.ok_or_else(|| format!("{text:?} is not a URL such as https://HOST:6443"))
}
