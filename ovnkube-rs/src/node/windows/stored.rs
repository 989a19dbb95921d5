//! State that the agent saves to disk, to restore endpoints and routes that Windows loses.

use std::path::PathBuf;
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tracing::warn;

use super::{ActionContext, AgentError};
use crate::config::Config;
use crate::node::cni::config_file;

/// The state's folder. It is inside `--cni-conf-dir`, whose permissions already decide who controls
/// this host's network.
pub(super) fn directory(config: &Config) -> PathBuf {
    config.node.cni_conf_dir.join("ovnkube-rs-state")
}

pub(super) struct StateFile<T> {
    path: PathBuf,
    value: T,
}

impl<T: Default + PartialEq + Serialize + DeserializeOwned> StateFile<T> {
    /// A damaged file counts as empty: the agent then only cannot restore what the file described.
    pub fn load(config: &Config, name: &str) -> Self {
        let path = directory(config).join(name);
        let value = fs::read(&path)
            .and_then(|bytes| Ok(serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)?));
        let value = value.unwrap_or_else(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                warn!("cannot read {}, so it is ignored: {error}", path.display());
            }
            T::default()
        });
        Self { path, value }
    }

    pub fn get(&self) -> &T {
        &self.value
    }

    pub fn set(&mut self, value: T) -> Result<(), AgentError> {
        if value != self.value {
            config_file::replace(&self.path, format!("{:#}\n", json!(value)).as_bytes(), None)
                .attempt(|| format!("write {}", self.path.display()))?;
            self.value = value;
        }
        Ok(())
    }
}
