//! An API server and OVN's databases with no nodes behind them, for tests of the controller.

mod api_server;
mod chassis;
mod databases;
mod pool;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use serde_json::Value;
use tempfile::TempDir;

pub use api_server::ApiServer;
pub use chassis::Chassis;
pub use databases::Databases;

use crate::programs::flags_with_overrides;
use crate::{Api, Daemon, Families, Ovn, Relay, objects, product, scratch_dir};

/// An empty cluster for one test.
pub struct ControlPlane {
    /// Its Kubernetes objects.
    pub api: Api,
    /// Its OVN rows. Tracing needs [`Databases::start_northd`].
    pub ovn: Ovn,
    /// The servers behind `ovn`, which are this test's alone.
    pub databases: Databases,
    /// The families of the nodes and controllers made from now on; dual stack at first.
    pub families: Families,
    dir: TempDir,
    controllers: AtomicUsize,
    _borrowed: Option<pool::BorrowedServer>,
}

impl ControlPlane {
    /// Starts fresh databases, and borrows an API server that earlier tests may have used.
    pub fn start() -> Result<Self> {
        let (borrowed, api) = pool::borrow()?;
        Self::new(api, Some(borrowed))
    }

    /// Like [`ControlPlane::start`], with ovn-northd running.
    pub fn with_northd() -> Result<Self> {
        let mut plane = Self::start()?;
        plane.databases.start_northd()?;
        Ok(plane)
    }

    /// Starts fresh databases beside an API server of the test's own, which it may stop.
    pub fn on(server: &ApiServer) -> Result<Self> {
        Self::new(server.api.clone(), None)
    }

    fn new(api: Api, borrowed: Option<pool::BorrowedServer>) -> Result<Self> {
        let databases = Databases::start()?;
        Ok(Self {
            api,
            ovn: databases.ovn(),
            databases,
            families: Families::default(),
            dir: scratch_dir()?,
            controllers: AtomicUsize::new(0),
            _borrowed: borrowed,
        })
    }

    /// Starts `ovnkube-rs --init-master` on this cluster. Each of `flags` replaces a default of
    /// the same name. Bind the result after the control plane, so that it is dropped first.
    pub fn start_controller(&self, flags: &[&str]) -> Result<Daemon> {
        self.start_controller_under(&[], flags)
    }

    /// Like [`ControlPlane::start_controller`], through a command such as `prlimit --as=BYTES`.
    pub fn start_controller_under(&self, wrapper: &[&str], flags: &[&str]) -> Result<Daemon> {
        let defaults = [
            ("init-master", "master".to_owned()),
            (
                "k8s-kubeconfig",
                self.api.kubeconfig().display().to_string(),
            ),
            ("cluster-subnets", self.families.cluster_subnets()),
            ("k8s-service-cidrs", self.families.service_cidrs()),
            ("nb-address", self.ovn.nb.clone()),
            ("sb-address", self.ovn.sb.clone()),
        ];
        let number = self.controllers.fetch_add(1, Ordering::Relaxed);
        let log = self.dir.path().join(format!("controller-{number}.log"));
        let (product, flags) = (
            product("ovnkube-rs")?,
            flags_with_overrides(&defaults, flags),
        );
        let Some((name, options)) = wrapper.split_first() else {
            return Daemon::spawn(log, &product, flags);
        };
        let options = options.iter().map(OsString::from).chain([product.into()]);
        let args = options.chain(flags.into_iter().map(OsString::from));
        Daemon::spawn(log, &crate::program(name)?, args)
    }

    /// Creates the Node `node{index}`: see [`objects::node`].
    pub fn add_node(&self, index: u16) -> Result<Value> {
        self.api.create(&objects::node(
            &format!("node{index}"),
            index,
            self.families,
        ))
    }

    /// A relay in front of the API server, and a kubeconfig that connects through it.
    pub fn api_relay(&self) -> Result<(Relay, PathBuf)> {
        let mut config: Value = serde_json::from_slice(&std::fs::read(self.api.kubeconfig())?)?;
        let server = &mut config["clusters"][0]["cluster"]["server"];
        let relay = Relay::in_front_of(
            &server
                .as_str()
                .unwrap_or_default()
                .replace("https://", "tcp:"),
        )?;
        *server = format!("https://{}", relay.address()).into();
        let path = self
            .dir
            .path()
            .join(format!("kubeconfig-{}", relay.address().port()));
        std::fs::write(&path, config.to_string())?;
        Ok((relay, path))
    }
}
