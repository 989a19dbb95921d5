//! What several tiers of rules allow together, as a set of peers for each protocol and port.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use super::addresses::Addresses;
use crate::net::Protocol;
use crate::objects::admin_policy::Action;
use crate::objects::limit::Limit;

/// A step is one look at a rule's port or at a range of addresses.
pub(super) static STEPS: Limit = Limit {
    most: 4_000_000,
    what: "steps",
};

/// The work done for one direction of one pod. It is bounded, because the node's other pods wait
/// for it.
#[derive(Default)]
pub(super) struct Budget(usize);

impl Budget {
    /// `None` once the limit is passed.
    pub fn spend(&mut self, steps: usize) -> Option<()> {
        self.0 = self.0.saturating_add(steps);
        STEPS.check(self.0).ok()
    }

    pub fn is_spent(&self) -> bool {
        STEPS.check(self.0).is_err()
    }
}

pub(super) type Ports = RangeInclusive<u16>;

/// A rule whose peers and ports have been resolved.
pub(super) struct Rule {
    pub action: Action,
    pub peers: Vec<Rc<Addresses>>,
    /// `None` is every port of every protocol.
    pub ports: Option<Vec<(Protocol, Ports)>>,
}

/// Each distinct set of allowed peers, with the ports on which it is allowed.
pub(super) type PortsByPeers = BTreeMap<Rc<Addresses>, Vec<Ports>>;

pub(super) struct Allowed {
    /// The protocols whose peers differ from `otherwise` on some port.
    pub protocols: Vec<(Protocol, PortsByPeers)>,
    /// The peers for every other protocol, such as ICMP.
    pub otherwise: Rc<Addresses>,
}

impl Allowed {
    /// `tiers` is in the order of evaluation. Whatever is not worked out within the budget allows
    /// no peer.
    pub fn new(tiers: &[Vec<Rule>], budget: &mut Budget) -> Self {
        let otherwise = peers(tiers, |_| false, budget).unwrap_or_default();
        let otherwise = Rc::new(otherwise);
        let mut protocols = Vec::new();
        for protocol in Protocol::ALL {
            let by_peers = ports_by_peers(tiers, protocol, &otherwise, budget);
            if by_peers.keys().any(|peers| *peers != otherwise) {
                protocols.push((protocol, by_peers));
            }
        }
        Self {
            protocols,
            otherwise,
        }
    }

    pub fn is_everything(&self) -> bool {
        self.protocols.is_empty() && self.otherwise.is_all()
    }
}

/// Cuts the ports wherever a rule's range starts or ends. All ports of one piece match the same rules.
fn ports_by_peers(
    tiers: &[Vec<Rule>],
    protocol: Protocol,
    otherwise: &Rc<Addresses>,
    budget: &mut Budget,
) -> PortsByPeers {
    let listed = tiers
        .iter()
        .flatten()
        .flat_map(|rule| &rule.ports)
        .flatten();
    // At each cut, the change in how many ranges cover the ports. Port 0 is left out, because no
    // connection uses it.
    let mut cuts = BTreeMap::from([(1, 0_i64)]);
    for (_, ports) in listed.filter(|(own, ports)| *own == protocol && !ports.is_empty()) {
        *cuts.entry(*ports.start().max(&1)).or_default() += 1;
        if let Some(after) = ports.end().checked_add(1) {
            *cuts.entry(after).or_default() -= 1;
        }
    }
    let starts = Vec::from_iter(cuts.keys().copied());
    let ends = starts.iter().skip(1).map(|next| next - 1).chain([u16::MAX]);
    let mut by_peers = PortsByPeers::new();
    let mut covering = 0;
    for ((start, change), end) in cuts.into_iter().zip(ends) {
        covering += change;
        let is_port = |(own, ports): &(Protocol, Ports)| *own == protocol && ports.contains(&start);
        let allowed = match covering {
            0 => otherwise.clone(),
            _ => Rc::new(peers(tiers, is_port, budget).unwrap_or_default()),
        };
        let ranges = by_peers.entry(allowed).or_default();
        match ranges.last_mut().filter(|last| *last.end() == start - 1) {
            Some(last) => *last = *last.start()..=end,
            None => ranges.push(start..=end),
        }
    }
    by_peers
}

/// The peers that are allowed on one port. The rules are applied from the last to the first, so that
/// the first that matches a peer has the last word.
fn peers(
    tiers: &[Vec<Rule>],
    is_port: impl Fn(&(Protocol, Ports)) -> bool,
    budget: &mut Budget,
) -> Option<Addresses> {
    let mut allowed = Addresses::all();
    for tier in tiers.iter().rev() {
        budget.spend(allowed.range_count())?;
        let by_later_tiers = allowed.clone();
        for rule in tier.iter().rev() {
            budget.spend(rule.ports.as_ref().map_or(1, Vec::len))?;
            if !(rule.ports.as_ref()).is_none_or(|ports| ports.iter().any(&is_port)) {
                continue;
            }
            for peers in &rule.peers {
                budget.spend(1 + peers.range_count())?;
                match rule.action {
                    Action::Allow => allowed.add(peers),
                    Action::Deny => allowed.subtract(peers),
                    Action::Pass => {
                        let passed = peers.intersection(&by_later_tiers);
                        budget.spend(passed.range_count())?;
                        allowed.subtract(peers);
                        allowed.add(&passed);
                    }
                }
            }
        }
    }
    Some(allowed)
}
