//! Frees the connections that OVN has pinned to an external gateway, once that is removed or down.
//!
//! OVN's own `ecmp_nexthop_monitor_enable` cannot be used: with two routes to one hop, ovn-northd
//! inserts a duplicate row and commits nothing more.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use futures::future::OptionFuture;
use ovnkube_ovsdb::{Condition, Event, Monitor, Replica, Session, TableRequest};
use smol_str::SmolStr;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tracing::{info, warn};

use crate::net::Mac;
use crate::node::linux::ovs::INTEGRATION_BRIDGE;
use crate::node::linux::{Agent, openflow, program};
use crate::ovn::names::{self, Link};
use crate::report::Report;

/// When a lost hop's connections are flushed, in seconds. Until ovn-controller has removed its
/// flows, the hop's answers pin them again.
const FLUSH_DELAYS: [u64; 5] = [0, 1, 4, 15, 60];
/// A timeout is needed because a suspended ovs-vswitchd accepts connections but never answers.
const TIMEOUT: Duration = Duration::from_secs(60);
/// The lowest bit of the hop's MAC in a connection's label.
const LABEL_SHIFT: u32 = 32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum HopState {
    /// No route of this router asks BFD about it.
    Unwatched,
    Up,
    Down,
}

impl HopState {
    /// From the `status` of a BFD row. OVN already uses a hop whose session is being set up.
    fn of(status: &str) -> Self {
        match status {
            "admin_down" => Self::Unwatched,
            "down" => Self::Down,
            _ => Self::Up,
        }
    }
}

/// Every hop of this node's router.
pub(super) type HopStates = BTreeMap<IpAddr, HopState>;

/// A hop's address, and its MAC.
type Hop = (SmolStr, Mac);

#[derive(Default)]
struct Hops {
    /// The last MAC of each hop, which OVN may forget while connections still use it.
    macs: BTreeMap<SmolStr, Mac>,
    live: BTreeSet<Hop>,
    /// When each lost hop is still to be flushed, the latest time first.
    flushes: BTreeMap<Hop, Vec<Instant>>,
}

impl Hops {
    /// `states` has every hop of the router, with whether it is in use. `bindings` are its neighbours.
    fn update(&mut self, states: &BTreeMap<&str, bool>, bindings: Vec<(&str, Mac)>, now: Instant) {
        // A hop that is down when it is first seen may have gone down while no agent ran.
        let mut before = std::mem::take(&mut self.live);
        self.macs.retain(|hop, _| states.contains_key(hop.as_str()));
        for (hop, mac) in bindings.into_iter().filter(|it| states.contains_key(it.0)) {
            if self.macs.insert(hop.into(), mac).is_none() {
                before.insert((hop.into(), mac));
            }
        }
        let live = (self.macs.iter()).filter(|(hop, _)| states.get(hop.as_str()) == Some(&true));
        self.live = live.map(|(hop, mac)| (hop.clone(), *mac)).collect();
        self.flushes.retain(|hop, _| !self.live.contains(hop));
        for hop in before.difference(&self.live) {
            let times = FLUSH_DELAYS
                .iter()
                .rev()
                .map(|&it| now + Duration::from_secs(it));
            self.flushes.insert(hop.clone(), times.collect());
        }
    }

    fn next_flush(&self) -> Option<Instant> {
        self.flushes.values().flatten().min().copied()
    }

    fn take_due(&mut self, now: Instant) -> BTreeSet<Mac> {
        let mut due = BTreeSet::new();
        self.flushes.retain(|(_, mac), times| {
            due.extend(times.pop_if(|time| *time <= now).map(|_| *mac));
            !times.is_empty()
        });
        due
    }
}

/// The controller gives the router a BFD row for every hop, which stays `admin_down` unless it is used.
pub(super) async fn run(agent: Agent, publisher: watch::Sender<Option<HopStates>>) {
    let port = Link::external(&names::gateway_router(&agent.name)).router_port;
    let of_port = |table, columns: [&'static str; 2]| {
        let condition = Condition::equal("logical_port", port.as_str());
        TableRequest::records(table, columns).condition(condition)
    };
    let mut monitor = Monitor::new("OVN_Southbound");
    let sessions = monitor.add(of_port("BFD", ["dst_ip", "status"]));
    let neighbours = monitor.add(of_port("MAC_Binding", ["ip", "mac"]));
    let (mut replica, database) = (Replica::new(&monitor), &agent.config.southbound);
    let Ok(mut session) = Session::new(database.endpoints(), monitor, database.options()) else {
        return;
    };
    let (mut hops, mut is_outage_logged, mut is_failure_logged) = (Hops::default(), false, false);
    loop {
        tokio::select! {
            event = session.next() => match event {
                Event::Connected { update, .. } | Event::Update(update) => {
                    is_outage_logged = false;
                    // After a failure the session reconnects, and loads everything again.
                    if replica.apply(update, |_| {}).is_ok() {
                        let pairs = |table| {
                            let rows = replica.records(table).iter();
                            rows.filter_map(|(_, row)| row[0].as_str().zip(row[1].as_str()))
                        };
                        let states = pairs(sessions).filter_map(|(hop, status)| Some((hop.parse().ok()?, HopState::of(status))));
                        publisher.send_if_modified(|known| known.replace(states.collect()) != *known);
                        let states = pairs(sessions).map(|(hop, status)| (hop, HopState::of(status) != HopState::Down));
                        let bindings = pairs(neighbours).filter_map(|(ip, mac)| Some((ip, mac.parse().ok()?)));
                        hops.update(&states.collect(), bindings.collect(), Instant::now());
                    }
                }
                Event::Disconnected { endpoint, reason, .. } if !is_outage_logged => {
                    is_outage_logged = true;
                    info!("cannot follow external gateways at {endpoint}, will retry: {}", Report(&reason));
                }
                _ => {}
            },
            Some(()) = OptionFuture::from(hops.next_flush().map(sleep_until)) => {
                for mac in hops.take_due(Instant::now()) {
                    let outcome = flush(&agent, mac).await;
                    if let (Err(error), false) = (&outcome, is_failure_logged) {
                        warn!("cannot flush the connections of the external gateway at {mac}, which needs Open vSwitch 3.3 or later: {error}");
                    }
                    is_failure_logged = outcome.is_err();
                }
            }
        }
    }
}

async fn flush(agent: &Agent, Mac(bytes): Mac) -> std::io::Result<()> {
    let value = (bytes.into_iter()).fold(0u128, |value, byte| value << 8 | u128::from(byte));
    let mask = 0xffff_ffff_ffff_u128;
    let labels = format!(
        "labels={:#x}/{:#x}",
        value << LABEL_SHIFT,
        mask << LABEL_SHIFT
    );
    let socket = openflow::socket(&agent.config.node.ovs_run_dir, INTEGRATION_BRIDGE);
    let arguments = ["ct-flush", &format!("unix:{}", socket.display()), &labels];
    timeout(TIMEOUT, program::run("ovs-ofctl", &arguments, ""))
        .await?
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hop_is_flushed_when_it_goes_down_away_or_to_another_mac_and_until_it_returns() {
        let (mut hops, mut now) = (Hops::default(), Instant::now());
        let mut step = |states: &[(&'static str, bool)], macs: &[(&'static str, u8)]| {
            now += Duration::from_secs(100);
            let bindings = macs.iter().map(|&(ip, mac)| (ip, Mac([mac; 6])));
            hops.update(&states.iter().copied().collect(), bindings.collect(), now);
            Vec::from_iter(hops.take_due(now).into_iter().map(|mac| mac.0[0]))
        };
        let both = [("a", true), ("b", true)];
        assert_eq!(step(&both, &[("a", 1), ("b", 2), ("no hop", 3)]), [0; 0]);
        assert_eq!(step(&both, &[]), [0; 0]);
        assert_eq!(step(&[("a", false), ("b", true)], &[]), [1]);
        assert_eq!(step(&[("a", false), ("b", true)], &[]), [1]);
        assert_eq!(step(&both, &[]), [0; 0]);
        assert_eq!(step(&both, &[("b", 4)]), [2]);
        assert_eq!(step(&[("b", true), ("c", false)], &[("c", 5)]), [1, 2, 5]);
    }
}
