//! Sets of IPv4 addresses, kept as ranges.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;

const END: u64 = 1 << 32;

/// The start of each range, and the address after its last. No two ranges touch, so equal sets are
/// equal values.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Addresses(BTreeMap<u64, u64>);

impl Addresses {
    pub fn all() -> Self {
        Self(BTreeMap::from([(0, END)]))
    }

    /// IPv6 is left out, because a Windows pod has none.
    pub fn of(networks: impl IntoIterator<Item = impl Into<IpNetwork>>) -> Self {
        let mut set = Self::default();
        for network in networks {
            if let IpNetwork::V4(network) = network.into() {
                let start = u64::from(network.network().to_bits());
                set.insert(start, start + (END >> network.prefix()));
            }
        }
        set
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_all(&self) -> bool {
        self.0.get(&0) == Some(&END)
    }

    pub fn range_count(&self) -> usize {
        self.0.len()
    }

    pub fn add(&mut self, other: &Self) {
        for (&start, &end) in &other.0 {
            self.insert(start, end);
        }
    }

    pub fn subtract(&mut self, other: &Self) {
        for (&start, &end) in &other.0 {
            self.remove(start, end);
        }
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let mut common = BTreeMap::new();
        for (&start, &end) in &self.0 {
            let earlier = other.0.range(..end).rev();
            let overlapping = earlier.take_while(|(_, to)| **to > start);
            common.extend(overlapping.map(|(&from, &to)| (from.max(start), to.min(end))));
        }
        Self(common)
    }

    /// The fewest CIDRs that make up the set, in order.
    pub fn cidrs(&self) -> Vec<String> {
        let mut cidrs = Vec::new();
        for (&first, &end) in &self.0 {
            let mut start = first;
            while start < end {
                let host_bits = start.trailing_zeros().min((end - start).ilog2());
                let address = Ipv4Addr::from_bits(start as u32);
                cidrs.push(format!("{address}/{}", 32 - host_bits));
                start += 1 << host_bits;
            }
        }
        cidrs
    }

    fn insert(&mut self, start: u64, end: u64) {
        self.remove(start, end);
        let end = self.0.remove(&end).unwrap_or(end);
        let before = self.0.range(..start).next_back();
        let touching = before.filter(|(_, to)| **to == start);
        self.0.insert(touching.map_or(start, |it| *it.0), end);
    }

    fn remove(&mut self, start: u64, end: u64) {
        while let Some((&from, &to)) = self.0.range(..end).next_back().filter(|it| *it.1 > start) {
            self.0.remove(&from);
            if from < start {
                self.0.insert(from, start);
            }
            if to > end {
                self.0.insert(end, to);
            }
        }
    }
}
