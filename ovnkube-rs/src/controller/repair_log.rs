//! Logs repairs. Another writer can undo each one at once, so there is at most one line a second.

use std::time::Duration;

use tokio::time::Instant;
use tracing::info;

const MIN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct RepairLog {
    unlogged: usize,
    first_owner: Option<String>,
    last_line: Option<Instant>,
}

impl RepairLog {
    /// Takes a number of repairs, and the owner of the first. Those that come too soon after the last
    /// line are logged by a later call.
    pub fn add(&mut self, database: &str, (count, first_owner): (usize, Option<String>)) {
        self.unlogged += count;
        self.first_owner = self.first_owner.take().or(first_owner);
        if self.unlogged == 0 || self.last_line.is_some_and(|at| at.elapsed() < MIN_INTERVAL) {
            return;
        }
        let what = match self.first_owner.take() {
            Some(owner) => format!("the rows of {owner}"),
            None => "a stray row or a set's members".to_owned(),
        };
        let others = match std::mem::take(&mut self.unlogged) - 1 {
            0 => String::new(),
            others => format!(", and {others} more,"),
        };
        info!("repairing {what}{others} after someone else changed the {database} database");
        self.last_line = Some(Instant::now());
    }
}
