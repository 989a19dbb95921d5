//! What a policy expands to, counted without expanding it.

use std::collections::BTreeSet;

use super::{Direction, IpBlock, NetworkPolicy, Peer, Port, PortName, Rule};
use crate::net::selector::{Selector, Test};
use crate::objects::limit::Limit;

const ACLS: Limit = Limit {
    most: 10_000,
    what: "ACLs",
};
const TERMS: Limit = Limit {
    most: 200_000,
    what: "CIDRs, ports and label values in its rows",
};
const SELECTORS: Limit = Limit {
    most: 2_000,
    what: "address sets",
};
/// Any number of these can hold the same pod, and each then costs a member for every pod.
const BROAD_SELECTORS: Limit = Limit {
    most: 250,
    what: "selectors with NotIn, DoesNotExist or several values",
};
/// Stands for the numbers that other namespaces' pods give a named port. The true count would let
/// those namespaces have this policy refused.
const FOREIGN_NUMBERS: usize = 25;
/// A longer key or value counts as several terms.
const TERM_BYTES: usize = 64;

/// The selectors of namespaces and of pods.
type PeerSelectors<'a> = (Option<&'a Selector>, Option<&'a Selector>);

impl NetworkPolicy {
    /// Why it allows nothing, if it is past a limit. `numbers` says how many numbers a named port
    /// has on the pods of the policy's namespace that a selector picks.
    pub fn refusal(
        &self,
        numbers: impl Fn(Direction, Option<&Selector>, &PortName) -> usize,
    ) -> Option<String> {
        let limit = self.too_large.or_else(|| self.check_size(numbers).err())?;
        Some(format!(
            "it needs {limit}, so it isolates its pods and allows nothing; split it, or use fewer named ports"
        ))
    }

    pub(super) fn check_size(
        &self,
        numbers: impl Fn(Direction, Option<&Selector>, &PortName) -> usize,
    ) -> Result<(), &'static Limit> {
        let mut size = Size {
            subjects: &self.subjects,
            subject_terms: selector_terms(&self.subjects),
            acls: 0,
            terms: 0,
            sets: BTreeSet::new(),
            broad: BTreeSet::new(),
        };
        for direction in Direction::ALL {
            for rule in self.rules(direction).into_iter().flatten() {
                size.add_rule(rule, direction, &numbers)?;
            }
        }
        Ok(())
    }
}

/// Each step fails as soon as a limit is passed, so counting is bounded too.
struct Size<'a> {
    subjects: &'a Selector,
    subject_terms: usize,
    acls: usize,
    terms: usize,
    sets: BTreeSet<(PeerSelectors<'a>, Option<&'a PortName>)>,
    broad: BTreeSet<PeerSelectors<'a>>,
}

impl<'a> Size<'a> {
    fn add_rule(
        &mut self,
        rule: &'a Rule,
        direction: Direction,
        numbers: &impl Fn(Direction, Option<&Selector>, &PortName) -> usize,
    ) -> Result<(), &'static Limit> {
        let (mut selectors, mut cidrs) = (BTreeSet::new(), 0);
        for peer in rule.peers.iter().flatten() {
            match peer {
                Peer::Pods { namespaces, pods } => {
                    selectors.insert((namespaces.as_ref(), pods.as_ref()));
                }
                Peer::Block(block) => cidrs += most_cidrs(block),
            }
        }
        let (mut protocols, mut ranges, mut names) = (BTreeSet::new(), 0, BTreeSet::new());
        for port in rule.ports.iter().flatten() {
            match port {
                Port::Numbered(protocol, _) => {
                    protocols.insert(protocol);
                    ranges += 1;
                }
                Port::Named(name) => {
                    names.insert(name);
                }
            }
        }
        let by_address = rule.peers.is_none() || cidrs > 0;
        let peer_kinds = usize::from(by_address) + usize::from(!selectors.is_empty());
        let peer_terms = cidrs + selectors.iter().copied().map(peer_terms_of).sum::<usize>();
        let port_kinds = protocols.len() + usize::from(rule.ports.is_none());
        let terms = port_kinds.max(1) * peer_terms + peer_kinds * ranges;
        self.add(1, port_kinds * peer_kinds, terms)?;
        if port_kinds > 0 || direction == Direction::Ingress {
            (selectors.iter()).try_for_each(|&peer| self.add_set(peer, None))?;
        }
        for name in names {
            if direction == Direction::Ingress {
                let copies = numbers(direction, Some(self.subjects), name);
                self.add(copies, peer_kinds, peer_terms + self.subject_terms)?;
                continue;
            }
            for &peer in &selectors {
                let copies = match peer {
                    (None, pods) => numbers(direction, pods, name),
                    (Some(_), _) => FOREIGN_NUMBERS,
                };
                self.add(copies, 1, peer_terms_of(peer))?;
                self.add_set(peer, Some(name))?;
            }
            if by_address {
                self.add(FOREIGN_NUMBERS, 1, cidrs)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, copies: usize, acls: usize, terms: usize) -> Result<(), &'static Limit> {
        self.acls += copies.max(1) * acls;
        self.terms += copies.max(1) * terms;
        ACLS.check(self.acls)?;
        TERMS.check(self.terms)
    }

    fn add_set(
        &mut self,
        peer: PeerSelectors<'a>,
        port: Option<&'a PortName>,
    ) -> Result<(), &'static Limit> {
        self.sets.insert((peer, port));
        if [peer.0, peer.1].into_iter().flatten().any(is_broad) {
            self.broad.insert(peer);
        }
        SELECTORS.check(self.sets.len())?;
        BROAD_SELECTORS.check(self.broad.len())
    }
}

/// Taking out an exception leaves at most one CIDR for each bit by which its prefix is longer.
fn most_cidrs(block: &IpBlock) -> usize {
    let holes = block.except.iter();
    let bits = holes.map(|hole| hole.prefix().saturating_sub(block.cidr.prefix()));
    1 + bits.map(usize::from).sum::<usize>()
}

fn peer_terms_of((namespaces, pods): PeerSelectors) -> usize {
    let selectors = [namespaces, pods].into_iter().flatten();
    selectors.map(selector_terms).sum()
}

fn selector_terms(selector: &Selector) -> usize {
    let terms = selector.requirements().iter().map(|requirement| {
        let values = match &requirement.test {
            Test::In(values) | Test::NotIn(values) => {
                values.iter().map(|it| 1 + it.len() / TERM_BYTES).sum()
            }
            Test::Exists | Test::DoesNotExist => 1,
        };
        values + requirement.key.len() / TERM_BYTES
    });
    terms.sum::<usize>().max(1)
}

fn is_broad(selector: &Selector) -> bool {
    selector.requirements().iter().any(|it| match &it.test {
        Test::In(values) => values.len() > 1,
        Test::Exists => false,
        Test::NotIn(_) | Test::DoesNotExist => true,
    })
}
