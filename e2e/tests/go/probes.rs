//! New UDP flows, twenty a second on each path, for as long as a step takes.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use ovnkube_e2e::eventually;
use ovnkube_e2e::lab::{Netns, Protocol};

const INTERVAL: Duration = Duration::from_millis(50);
/// A probe is judged when this many later ones have been sent.
const IN_FLIGHT: usize = 40;

#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    Answer,
    /// The server must see this address.
    AnswerAs(IpAddr),
    Silence,
}

#[derive(Clone)]
pub struct Path {
    pub name: &'static str,
    pub from: Netns,
    pub to: SocketAddr,
    pub expected: Expected,
}

#[derive(Default)]
pub struct Tally {
    pub sent: usize,
    pub lost: usize,
    /// Answered although denied, or with another source address.
    pub wrong: usize,
}

impl Path {
    pub fn wait_until_as_expected(&self) -> Result<()> {
        eventually(&format!("{} at {}", self.name, self.to), || {
            match self.expected {
                Expected::Silence => self.from.ensure_denied(Protocol::Udp, self.to),
                Expected::Answer => self.from.ask(Protocol::Tcp, self.to).map(drop),
                Expected::AnswerAs(source) => {
                    let answer = self.from.ask(Protocol::Tcp, self.to)?;
                    ensure!(answer.client == source, "{answer:?}");
                    Ok(())
                }
            }
        })
    }

    fn probe_until(&self, is_done: &AtomicBool) -> Result<Tally> {
        let any = match self.to {
            SocketAddr::V4(_) => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let (mut tally, mut waiting) = (Tally::default(), VecDeque::new());
        while !is_done.load(Ordering::Relaxed) {
            let socket = UdpSocket::bind((any, 0))?;
            socket.set_nonblocking(true)?;
            // Otherwise a late answer to another path's probe, from a port that is reused, would count.
            socket.connect(self.to)?;
            socket.send(b"?")?;
            waiting.push_back(socket);
            sleep(INTERVAL);
            if waiting.len() > IN_FLIGHT {
                waiting.pop_front().inspect(|it| self.judge(it, &mut tally));
            }
        }
        sleep(INTERVAL * IN_FLIGHT as u32);
        waiting.iter().for_each(|it| self.judge(it, &mut tally));
        Ok(tally)
    }

    fn judge(&self, socket: &UdpSocket, tally: &mut Tally) {
        let mut reply = [0; 512];
        let length = socket.recv(&mut reply).ok();
        let reply = length.map(|length| String::from_utf8_lossy(&reply[..length]).into_owned());
        tally.sent += 1;
        match (reply, self.expected) {
            (None, Expected::Silence) | (Some(_), Expected::Answer) => {}
            (None, _) => tally.lost += 1,
            (Some(reply), Expected::AnswerAs(it)) if reply.trim().ends_with(&format!(" {it}")) => {}
            (Some(_), _) => tally.wrong += 1,
        }
    }
}

/// Each path's tally, from before `work` until after it.
pub fn during(paths: &[Path], work: impl FnOnce() -> Result<()>) -> Result<Vec<Tally>> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let probe = |path: &Path| path.from.enter(|| path.probe_until(&is_done));
        let threads = Vec::from_iter(paths.iter().map(|it| scope.spawn(move || probe(it))));
        let outcome = work();
        is_done.store(true, Ordering::Relaxed);
        let joined = threads.into_iter().map(|it| it.join());
        let tallies = joined.map(|it| it.map_err(|_| anyhow!("a probe panicked"))?);
        outcome.and(tallies.collect())
    })
}
