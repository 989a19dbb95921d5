//! etcd and kube-apiserver, with no controllers.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::pki::Pki;
use crate::programs::flags_with_overrides;
use crate::{Api, Daemon, Families, ReservedPort, Run, program, scratch_dir};

/// A dual-stack API server on loopback. Starting one costs several seconds of CPU.
pub struct ApiServer {
    /// An administrator's connection to it.
    pub api: Api,
    /// kube-apiserver. Follow a restart with [`ApiServer::wait_until_ready`].
    pub process: Daemon,
    /// Its store.
    pub etcd: Daemon,
    _port: ReservedPort,
    dir: TempDir,
}

impl ApiServer {
    /// Starts one. Each of `flags` replaces a default of the same name.
    pub fn start(flags: &[&str]) -> Result<Self> {
        Self::start_in(scratch_dir()?, flags)
    }

    /// Starts one on a copy of what [`ApiServer::save`] wrote.
    pub fn restore(saved: &Path, flags: &[&str]) -> Result<Self> {
        let dir = scratch_dir()?;
        copy_folder(saved, &dir.path().join("etcd"))?;
        Self::start_in(dir, flags)
    }

    /// Stops it, and writes its objects to a new folder.
    pub fn save(mut self, folder: &Path) -> Result<()> {
        self.process.kill()?;
        self.etcd.stop()?;
        copy_folder(&self.dir.path().join("etcd"), folder)
    }

    /// Copies etcd's data to a new folder. Requests wait meanwhile, and no connection breaks.
    pub fn snapshot_etcd(&mut self, folder: &Path) -> Result<()> {
        self.etcd.pause()?;
        let copied = copy_folder(&self.dir.path().join("etcd"), folder);
        self.etcd.resume().and(copied)
    }

    /// Restores the snapshot that [`ApiServer::snapshot_etcd`] wrote, resource versions included,
    /// and waits until the server takes requests again. Its address and keys stay the same.
    pub fn restore_etcd(&mut self, folder: &Path) -> Result<()> {
        self.process.kill()?;
        self.etcd.kill()?;
        let data = self.dir.path().join("etcd");
        std::fs::remove_dir_all(&data)?;
        copy_folder(folder, &data)?;
        // A killed etcd leaves its sockets behind, which would keep the next one from listening.
        for socket in ["etcd.sock:0", "peer.sock:0"] {
            std::fs::remove_file(self.dir.path().join(socket))?;
        }
        self.etcd.restart()?;
        self.process.restart()?;
        self.wait_until_ready()
    }

    fn start_in(dir: TempDir, flags: &[&str]) -> Result<Self> {
        let port = ReservedPort::reserve()?;
        let address = port.address();
        // etcd wants a port even in a socket's URL, and makes it part of the file name.
        let etcd_flags = [
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            "--listen-client-urls=unix://etcd.sock:0",
            "--advertise-client-urls=unix://etcd.sock:0",
            "--listen-peer-urls=unix://peer.sock:0",
        ];
        let etcd = Daemon::spawn(dir.path().join("etcd.log"), &program("etcd")?, etcd_flags)?;

        let pki = Pki::create(dir.path(), &[address.ip()])?;
        let kubeconfig = dir.path().join("kubeconfig");
        pki.write_kubeconfig(&kubeconfig, "admin", address)?;
        let defaults = [
            ("etcd-servers", "unix://etcd.sock:0".to_owned()),
            ("bind-address", address.ip().to_string()),
            ("secure-port", address.port().to_string()),
            // The API server accepts a loopback address to advertise only with the endpoint
            // reconciler off.
            ("advertise-address", address.ip().to_string()),
            ("endpoint-reconciler-type", "none".into()),
            ("service-cluster-ip-range", Families::Dual.service_cidrs()),
            ("authorization-mode", "AlwaysAllow".into()),
            ("disable-admission-plugins", "ServiceAccount".into()),
            ("enable-priority-and-fairness", "false".into()),
        ];
        let flags = [
            pki.api_server_flags(),
            flags_with_overrides(&defaults, flags),
        ]
        .concat();
        let process = Daemon::spawn(
            dir.path().join("kube-apiserver.log"),
            &program("kube-apiserver")?,
            flags,
        )?;

        let api = Api::connect(&kubeconfig)?;
        let mut server = Self {
            api,
            process,
            etcd,
            _port: port,
            dir,
        };
        server.wait_until_ready()?;
        Ok(server)
    }

    /// Waits until it takes requests.
    pub fn wait_until_ready(&mut self) -> Result<()> {
        self.process
            .wait_until("the API server", || self.api.ensure_ready())
    }
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    Command::new("cp").arg("-R").args([from, to]).run()?;
    Ok(())
}
