//! `hand-back`: our part of the way back to Go ovnkube.

use anyhow::{Result, bail};
use clap::Args;

use super::Findings;
use crate::config::Config;

#[derive(Debug, Args)]
pub(super) struct Arguments {}

pub(super) async fn run(_arguments: Arguments, _config: Config) -> Result<Findings> {
    bail!("not written")
}
