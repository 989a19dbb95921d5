//! Inspects OVN with its own command-line tools, which share no code with the product.

mod dump;
mod trace;
mod tracer;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

pub use dump::{Dump, members};
pub use trace::{Trace, Verdict};
pub use tracer::Tracer;

use crate::wait::patience;
use crate::{Run, program};

/// The addresses of a northbound and a southbound database.
#[derive(Clone, Debug)]
pub struct Ovn {
    /// The northbound database, such as `unix:/run/ovn/ovnnb_db.sock`.
    pub nb: String,
    /// The southbound database.
    pub sb: String,
}

impl Ovn {
    /// The databases whose sockets have their usual names in `run_dir`.
    pub(crate) fn in_folder(run_dir: &Path) -> Self {
        let socket = |name| format!("unix:{}/ovn{name}_db.sock", run_dir.display());
        Self {
            nb: socket("nb"),
            sb: socket("sb"),
        }
    }

    /// Runs `ovn-nbctl`.
    pub fn nbctl(&self, args: &[&str]) -> Result<String> {
        tool("ovn-nbctl")?
            .arg(format!("--db={}", self.nb))
            .args(args)
            .run()
    }

    /// Runs `ovn-sbctl`.
    pub fn sbctl(&self, args: &[&str]) -> Result<String> {
        tool("ovn-sbctl")?
            .arg(format!("--db={}", self.sb))
            .args(args)
            .run()
    }

    /// The whole northbound database at one instant.
    pub fn dump(&self) -> Result<Dump> {
        let args = ["--format=json", "dump", &self.nb, "OVN_Northbound"];
        Dump::parse(&tool("ovsdb-client")?.args(args).run()?)
    }
}

fn tool(name: &str) -> Result<Command> {
    let mut command = Command::new(program(name)?);
    command.arg(format!("--timeout={}", patience().as_secs()));
    Ok(command)
}
