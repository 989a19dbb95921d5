//! Installs the CNI plugin and its network configuration. Once that file exists, the runtime
//! reports the node's network as ready.

use std::env::{self, consts::EXE_SUFFIX};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::config;

/// Go ovnkube uses the same file name, so either agent replaces the other's file, and Multus keeps
/// finding it.
pub(in crate::node) const FILE_NAME: &str = "10-ovn-kubernetes.conf";
const PLUGIN: &str = "ovn-k8s-cni-overlay";

#[derive(Debug, thiserror::Error)]
pub(crate) enum CniInstallError {
    #[error("cannot write the CNI configuration {}; check --cni-conf-dir", path.display())]
    Configuration {
        path: PathBuf,
        #[source]
        cause: io::Error,
    },
    #[error(
        "cannot copy {PLUGIN} from beside this program to {}; check --cni-bin-dir",
        folder.display()
    )]
    Plugin {
        folder: PathBuf,
        #[source]
        cause: io::Error,
    },
}

pub(in crate::node) fn remove(node: &config::Node) -> Result<(), CniInstallError> {
    let path = node.cni_conf_dir.join(FILE_NAME);
    match fs::remove_file(&path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(CniInstallError::Configuration { path, cause })
        }
        _ => Ok(()),
    }
}

/// Installs the plugin and then writes the configuration, since a runtime may call the plugin as
/// soon as the configuration exists.
pub(in crate::node) fn write(node: &config::Node) -> Result<(), CniInstallError> {
    // On Windows it is the plugin that gives a pod its DNS settings.
    let capability = if cfg!(windows) { "dns" } else { "bandwidth" };
    if let Some(folder) = node.cni_bin_dir.clone() {
        env::current_exe()
            .map(|agent| agent.with_file_name(format!("{PLUGIN}{EXE_SUFFIX}")))
            .and_then(|source| install_plugin(&source, &folder, &node.cni_plugin))
            .map_err(|cause| CniInstallError::Plugin { folder, cause })?;
    }
    let mut config = json!({
        // containerd before 2.0 cannot read a result of 1.1.0.
        "cniVersion": "1.0.0",
        "name": "ovn-kubernetes",
        "type": node.cni_plugin,
        "capabilities": {capability: true, "portMappings": true},
    });
    if let Some(log_file) = &node.cni_log_file {
        config["logFile"] = log_file.to_string_lossy().into();
    }
    let path = node.cni_conf_dir.join(FILE_NAME);
    replace(&path, format!("{config:#}\n").as_bytes(), None)
        .map_err(|cause| CniInstallError::Configuration { path, cause })
}

/// Copies `source` into `folder` as the plugin `name`.
fn install_plugin(source: &Path, folder: &Path, name: &str) -> io::Result<()> {
    let permissions = fs::metadata(source)?.permissions();
    let target = folder.join(format!("{name}{EXE_SUFFIX}"));
    replace(&target, &fs::read(source)?, Some(permissions))
}

/// Replaces a file atomically, so that a runtime never reads half of it and a running plugin is not
/// disturbed. An up-to-date file is left alone, because runtimes reload on every change.
pub(in crate::node) fn replace(
    path: &Path,
    content: &[u8],
    permissions: Option<Permissions>,
) -> io::Result<()> {
    let is_right = fs::read(path).is_ok_and(|current| current == content)
        && (permissions.iter()).all(|it| path.metadata().is_ok_and(|now| now.permissions() == *it));
    if is_right {
        return Ok(());
    }
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let draft = path.with_extension("tmp");
    let mut file = fs::File::create(&draft)?;
    file.write_all(content)?;
    permissions.map_or(Ok(()), |it| file.set_permissions(it))?;
    file.sync_all()?;
    // A program cannot be run while it is open for writing.
    drop(file);
    fs::rename(draft, path)
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use super::*;

    #[test]
    fn the_plugin_is_replaced_whole_and_only_if_it_differs() {
        let dir = tempfile::tempdir().unwrap();
        let (source, folder) = (dir.path().join("source"), dir.path().join("cni/bin"));
        let target = folder.join("plugin");
        let install = |content: &str| {
            fs::write(&source, content).unwrap();
            fs::set_permissions(&source, Permissions::from_mode(0o755)).unwrap();
            install_plugin(&source, &folder, "plugin").unwrap();
            assert_eq!(fs::read_to_string(&target).unwrap(), content);
            assert_eq!(target.metadata().unwrap().mode() & 0o777, 0o755);
            target.metadata().unwrap().ino()
        };
        assert_eq!(install("old"), install("old"));

        let running = fs::File::open(&target).unwrap();
        install("new");
        assert_eq!(io::read_to_string(running).unwrap(), "old");

        fs::set_permissions(&target, Permissions::from_mode(0o644)).unwrap();
        install("new");
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

        install_plugin(&dir.path().join("absent"), &folder, "plugin").unwrap_err();
        assert_eq!(fs::read_to_string(&target).unwrap(), "new");
    }
}
