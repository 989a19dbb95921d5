//! Waits until the datapath's cached flows follow the OpenFlow tables. Until then, a cached drop stays
//! in force, also for the addresses near the one that caused it.

use std::io;
use std::path::Path;
use std::time::Duration;

use tokio::time::sleep;

use super::hooks::SAMPLE;
use super::openflow::{Command, Flow, Switch};
use crate::telemetry::ControlSocket;

const PROMPT_EVERY: Duration = Duration::from_millis(20);

/// The caller needs a timeout.
pub(in crate::node::linux) async fn until_revalidated(run_dir: &Path) -> io::Result<()> {
    let mut control = ControlSocket::connect(run_dir, "ovs-vswitchd").await?;
    // The round that ends first may have begun before the tables changed.
    for _ in 0..2 {
        tokio::select! {
            biased;
            ended = control.call("revalidator/wait", &[]) => ended.map(drop)?,
            failed = prompt_rounds(run_dir) => failed?,
        }
    }
    Ok(())
}

/// An idle switch begins a round only twice a second, but at once after any request to change a table.
async fn prompt_rounds(run_dir: &Path) -> io::Result<()> {
    let mut switch = Switch::connect(run_dir).await?;
    let no_flow = Flow {
        table: SAMPLE,
        cookie: u64::MAX - 1,
        ..Flow::default()
    };
    loop {
        (switch.apply(&[no_flow.message(Command::Delete(u64::MAX))])).await?;
        sleep(PROMPT_EVERY).await;
    }
}
