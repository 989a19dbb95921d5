//! `flows --local`: prints what this node sees, until its time is up or its reader has gone.

use std::io::Write;

use anyhow::Result;

use super::Arguments;
use crate::config::Config;
use crate::inspect::Findings;

#[cfg(target_os = "linux")]
pub(super) async fn run(
    arguments: Arguments,
    config: Config,
    stream: &mut (dyn Write + Send),
    interrupt: impl Future<Output = ()>,
) -> Result<Findings> {
    use std::time::Duration;

    use crate::node::flows::{Observation, observe};

    /// Lets the report of the last second through.
    const MARGIN: Duration = Duration::from_millis(300);
    const QUEUE_LENGTH: usize = 256;

    let observation = Observation {
        filter: arguments.filter,
        only_drops: arguments.verdict == Some(super::Verdict::Dropped),
        only_open: arguments.open,
        duration: (!arguments.follow).then(|| Duration::from_secs(arguments.duration) + MARGIN),
    };
    let (sender, mut receiver) = tokio::sync::mpsc::channel(QUEUE_LENGTH);
    let mut observed = Ok(());
    let observe = async {
        observed = observe(&config, observation, sender).await;
        std::future::pending().await
    };
    let print = async {
        let mut lines = Vec::new();
        while receiver.recv_many(&mut lines, QUEUE_LENGTH).await > 0 {
            let mut text = Vec::new();
            for line in lines.drain(..) {
                serde_json::to_writer(&mut text, &line)?;
                text.push(b'\n');
            }
            if stream.write_all(&text).is_err() {
                break;
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        () = observe => {}
        printed = print => printed?,
        () = interrupt => {}
    }
    observed.map(|()| Findings::new(String::new(), 0))
}

#[cfg(not(target_os = "linux"))]
pub(super) async fn run(
    _: Arguments,
    _: Config,
    _: &mut (dyn Write + Send),
    _: impl Future<Output = ()>,
) -> Result<Findings> {
    anyhow::bail!("only a Linux node can show its flows")
}
