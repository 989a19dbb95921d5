//! OVN's two databases and ovn-northd.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::{Daemon, Ovn, Run, program, schema, scratch_dir};

/// An empty northbound and southbound database, each on a unix socket.
pub struct Databases {
    /// ovn-northd, once it has been started.
    pub northd: Option<Daemon>,
    /// The northbound server.
    pub nb: Daemon,
    /// The southbound server.
    pub sb: Daemon,
    dir: TempDir,
}

impl Databases {
    /// Starts both, with the one global row that `ovn-ctl` would give each.
    pub fn start() -> Result<Self> {
        let dir = scratch_dir()?;
        let nb = serve(dir.path(), "nb")?;
        let sb = serve(dir.path(), "sb")?;
        let databases = Self {
            northd: None,
            nb,
            sb,
            dir,
        };
        databases.ovn().nbctl(&["init"])?;
        databases.ovn().sbctl(&["init"])?;
        Ok(databases)
    }

    /// Their addresses.
    pub fn ovn(&self) -> Ovn {
        Ovn::in_folder(self.dir.path())
    }

    pub(super) fn folder(&self) -> &Path {
        self.dir.path()
    }

    /// Starts ovn-northd.
    pub fn start_northd(&mut self) -> Result<()> {
        self.start_northd_on(&self.ovn().nb)
    }

    /// Starts ovn-northd between another northbound database and this southbound one.
    pub fn start_northd_on(&mut self, nb: &str) -> Result<()> {
        let sb = self.ovn().sb;
        let flags = [format!("--ovnnb-db={nb}"), format!("--ovnsb-db={sb}")];
        let log = self.dir.path().join("ovn-northd.log");
        self.northd = Some(Daemon::spawn(log, &program("ovn-northd")?, flags)?);
        Ok(())
    }

    /// Restarts the northbound server on a copy of `backup`, or on a database with no row at all.
    pub fn replace_nb(&mut self, backup: Option<&Path>) -> Result<()> {
        replace(&mut self.nb, self.dir.path(), "nb", backup)
    }

    /// Restarts the southbound server on a database with no row at all.
    pub fn wipe_sb(&mut self) -> Result<()> {
        replace(&mut self.sb, self.dir.path(), "sb", None)
    }
}

fn replace(server: &mut Daemon, dir: &Path, name: &str, backup: Option<&Path>) -> Result<()> {
    let file = dir.join(format!("{name}.db"));
    server.kill()?;
    fs::remove_file(&file)?;
    match backup {
        Some(backup) => fs::write(file, fs::read(backup)?)?,
        None => create(dir, name)?,
    }
    server.restart()?;
    wait_for_socket(server, dir, name)
}

fn create(dir: &Path, name: &str) -> Result<()> {
    Command::new(program("ovsdb-tool")?)
        .arg("create")
        .arg(dir.join(format!("{name}.db")))
        .arg(schema(&format!("ovn-{name}"))?)
        .run()
        .map(drop)
}

fn serve(dir: &Path, name: &str) -> Result<Daemon> {
    create(dir, name)?;
    let flags = [
        format!("{}/{name}.db", dir.display()),
        format!("--remote=punix:ovn{name}_db.sock"),
    ];
    let mut server = Daemon::spawn(
        dir.join(format!("{name}.log")),
        &program("ovsdb-server")?,
        flags,
    )?;
    wait_for_socket(&mut server, dir, name)?;
    Ok(server)
}

fn wait_for_socket(server: &mut Daemon, dir: &Path, name: &str) -> Result<()> {
    let socket = dir.join(format!("ovn{name}_db.sock"));
    server.wait_until("ovsdb-server", || {
        Ok(UnixStream::connect(&socket).map(drop)?)
    })
}
