//! Notices that ovs-vswitchd is down, and keeps a fault that comes and goes from looking repaired.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::backoff::Backoff;
use crate::config::Config;
use crate::node::linux::ovs::INTEGRATION_BRIDGE;

const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(5);

/// An OpenFlow hello that offers every version up to 1.5.
const HELLO: [u8; 8] = [6, 0, 0, 8, 0, 0, 0, 1];
const ECHO_REQUEST: u8 = 2;
const ECHO_REPLY: u8 = 3;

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
    let socket = (config.node.ovs_run_dir).join(format!("{INTEGRATION_BRIDGE}.mgmt"));
    let mut backoff = Backoff::default();
    loop {
        let stream = UnixStream::connect(&socket).await;
        // A full backlog belongs to a process that exists.
        let now = Some(match &stream {
            Ok(_) => true,
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        });
        is_up.send_if_modified(|before| std::mem::replace(before, now) != now);
        if let Ok(stream) = stream {
            let opened = Instant::now();
            let _ = stay_connected(stream).await;
            if opened.elapsed() > Duration::from_secs(1) {
                backoff.reset();
            }
        }
        backoff.wait().await;
    }
}

async fn stay_connected(mut stream: UnixStream) -> io::Result<()> {
    stream.write_all(&HELLO).await?;
    loop {
        let mut message = vec![0; HELLO.len()];
        stream.read_exact(&mut message).await?;
        let length = usize::from(u16::from_be_bytes([message[2], message[3]]));
        message.resize(length.max(HELLO.len()), 0);
        stream.read_exact(&mut message[HELLO.len()..]).await?;
        if message[1] == ECHO_REQUEST {
            message[1] = ECHO_REPLY;
            stream.write_all(&message).await?;
        }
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
