//! Notices that ovs-vswitchd is down, and keeps a fault that comes and goes from looking repaired.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::config::Config;
use crate::node::linux::openflow::{self, Connection, VERSION_1_5};
use crate::node::linux::ovs::INTEGRATION_BRIDGE;

const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(5);

/// A repaired fault counts for as long again as it lasted, up to a limit. So a glitch moves no
/// address, and a link that is mostly down is not given one each time that it comes up.
#[derive(Default)]
pub(super) struct HoldDown {
    broken_since: Option<Instant>,
    end: Option<Instant>,
}

impl HoldDown {
    /// Returns whether the node counts as down.
    pub fn update(&mut self, is_broken: bool, now: Instant) -> bool {
        if is_broken {
            self.broken_since.get_or_insert(now);
        } else if let Some(since) = self.broken_since.take() {
            self.end = (self.end).max(Some(now + LONGEST_HOLD_DOWN.min(now - since)));
        }
        self.end.take_if(|end| *end <= now);
        is_broken || self.end.is_some()
    }

    pub fn end(&self) -> Option<Instant> {
        self.end
    }
}

/// Reports whether ovs-vswitchd runs the integration bridge, by keeping a connection to it open.
pub(super) async fn follow_switch(config: Arc<Config>, is_up: watch::Sender<Option<bool>>) {
    let socket = openflow::socket(&config.node.ovs_run_dir, INTEGRATION_BRIDGE);
    let mut backoff = Backoff::default();
    loop {
        let connection = Connection::open(&socket, VERSION_1_5).await;
        // A full backlog belongs to a process that exists.
        let now = Some(match &connection {
            Ok(_) => true,
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        });
        is_up.send_if_modified(|before| std::mem::replace(before, now) != now);
        if let Ok(mut connection) = connection {
            let opened = Instant::now();
            while connection.receive().await.is_ok() {}
            if opened.elapsed() > Duration::from_secs(1) {
                backoff.reset();
            }
        }
        backoff.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glitch_is_soon_forgotten_and_a_flapping_link_stays_down() {
        let (mut hold_down, start) = (HoldDown::default(), Instant::now());
        for (milliseconds, is_broken, is_down) in [
            (0, false, false),
            (1_000, true, true),
            (1_200, false, true),
            (1_400, false, false),
            (10_000, true, true),
            (70_000, false, true),
            (71_000, true, true),
            (71_100, false, true),
            (74_900, false, true),
            (75_000, false, false),
        ] {
            let now = start + Duration::from_millis(milliseconds);
            assert_eq!(hold_down.update(is_broken, now), is_down, "{milliseconds}");
        }
        assert_eq!(hold_down.end(), None);
    }
}
