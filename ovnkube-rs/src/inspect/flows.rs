//! `flows`: connections as they happen.

use std::io::Write;

use anyhow::{Result, bail};
use clap::Args;

use super::Findings;
use crate::config::Config;

#[derive(Debug, Args)]
pub(super) struct Arguments {}

pub(super) async fn run(
    _arguments: Arguments,
    _config: Config,
    _stream: &mut (dyn Write + Send),
    _interrupt: impl Future<Output = ()>,
) -> Result<Findings> {
    bail!("not written")
}
