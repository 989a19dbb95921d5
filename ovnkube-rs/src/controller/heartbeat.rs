//! Detects that the leader has lost the northbound database, whether the connection was reset or
//! has gone silent.
//!
//! The OVSDB session's own timeout is too slow for this: it waits a minute, which a large snapshot
//! can need.

use std::time::Duration;

use futures::future::{BoxFuture, FutureExt};
use ovnkube_ovsdb::Client;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

const PERIOD: Duration = Duration::from_secs(2);
/// How many periods may pass without an echo reply; enough for a RAFT election. Counting periods
/// rather than time means that a long plan, or a pause of this process, is not blamed on the
/// database.
const MAX_MISSES: u32 = 10;

#[derive(Debug, thiserror::Error)]
#[error("the northbound database has been out of use for {:?}", PERIOD * MAX_MISSES)]
pub(crate) struct DatabaseLost;

pub(super) struct Heartbeat {
    ticks: Interval,
    /// The echo in flight, which resolves to whether the server answered.
    echo: Option<BoxFuture<'static, bool>>,
    misses: u32,
}

impl Heartbeat {
    pub fn start() -> Self {
        let mut ticks = interval_at(Instant::now() + PERIOD, PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            ticks,
            echo: None,
            misses: 0,
        }
    }

    /// Completes when [`Self::check`] is due. Cancel safe.
    pub async fn due(&mut self) {
        self.ticks.tick().await;
    }

    /// Looks for the answer to the last echo, and sends the next through `client`, if there is one.
    pub fn check(&mut self, client: Option<Client>) -> Result<(), DatabaseLost> {
        self.poll_echo();
        if self.echo.is_none() {
            self.echo = client.map(|client| async move { client.echo().await.is_ok() }.boxed());
            self.poll_echo();
        }
        self.misses += 1;
        if self.misses > MAX_MISSES {
            return Err(DatabaseLost);
        }
        Ok(())
    }

    fn poll_echo(&mut self) {
        if let Some(answered) = self.echo.as_mut().and_then(FutureExt::now_or_never) {
            self.echo = None;
            if answered {
                self.misses = 0;
            }
        }
    }
}
