//! Tracks which ranges of addresses or ids are allocated and to whom, and finds free ones.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::net::{Subnet, numeric};

/// Consecutive numbers: a subnet, or one address or id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Span {
    pub first: u128,
    pub last: u128,
}

impl From<u128> for Span {
    fn from(number: u128) -> Self {
        Self {
            first: number,
            last: number,
        }
    }
}

impl From<IpAddr> for Span {
    fn from(address: IpAddr) -> Self {
        numeric(address).into()
    }
}

impl From<IpNetwork> for Span {
    fn from(subnet: IpNetwork) -> Self {
        let first = numeric(subnet.network());
        Self {
            first,
            last: first + subnet.last_offset(),
        }
    }
}

#[derive(Debug)]
struct Entry<H> {
    last: u128,
    holder: H,
    recorded: bool,
}

/// Spans that do not overlap, each with its holder.
#[derive(Debug)]
pub(super) struct Ledger<H> {
    entries: BTreeMap<u128, Entry<H>>,
}

impl<H> Default for Ledger<H> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
        }
    }
}

impl<H: Clone + PartialEq> Ledger<H> {
    /// The entries that overlap `span`, highest first.
    fn overlapping(&self, span: Span) -> impl Iterator<Item = (&u128, &Entry<H>)> {
        let below = self.entries.range(..=span.last).rev();
        below.take_while(move |(_, entry)| entry.last >= span.first)
    }

    pub fn holder(&self, span: Span) -> Option<&H> {
        self.overlapping(span)
            .next()
            .map(|(_, entry)| &entry.holder)
    }

    /// Another holder that has recorded part of `span`, which prevents `holder` from recording it.
    pub fn conflicting_holder(&self, span: Span, holder: &H) -> Option<&H> {
        let mut entries = self.overlapping(span).map(|(_, entry)| entry);
        let conflicting_holder = entries.find(|entry| entry.recorded && entry.holder != *holder);
        conflicting_holder.map(|entry| &entry.holder)
    }

    /// Records `span` for `holder`, and returns the other holders whose offers this withdraws. The
    /// caller must have checked [`Self::conflicting_holder`].
    pub fn record(&mut self, span: Span, holder: &H) -> Vec<H> {
        let displaced: Vec<u128> = self.overlapping(span).map(|(first, _)| *first).collect();
        let displaced = displaced
            .iter()
            .filter_map(|first| self.entries.remove(first));
        let others = displaced
            .map(|entry| entry.holder)
            .filter(|other| other != holder)
            .collect();
        self.insert(span, holder, true);
        others
    }

    /// Offers `span`, which must be free, to `holder`.
    pub fn offer(&mut self, span: Span, holder: &H) {
        self.insert(span, holder, false);
    }

    fn insert(&mut self, span: Span, holder: &H, recorded: bool) {
        let entry = Entry {
            last: span.last,
            holder: holder.clone(),
            recorded,
        };
        self.entries.insert(span.first, entry);
    }

    /// Does nothing unless `holder` holds `span`, so a late release cannot free another's
    /// allocation.
    pub fn release(&mut self, span: Span, holder: &H) {
        if self
            .entries
            .get(&span.first)
            .is_some_and(|entry| entry.holder == *holder)
        {
            self.entries.remove(&span.first);
        }
    }

    /// The next free block of `pool` that `usable` accepts. The search is round robin: it starts
    /// after the previous result, so that a freed block is not reused at once.
    pub fn next_free(&self, pool: &mut Pool, usable: impl Fn(u128) -> bool) -> Option<Span> {
        let Span { first, last } = pool.range;
        let highest_held = || {
            self.overlapping(pool.range)
                .next()
                .map(|(_, entry)| entry.last)
        };
        let previous = pool
            .previous
            .or_else(highest_held)
            .map_or(last, |held| held.min(last));
        let after = pool.block_after(previous).map(|first| Span { first, last });
        let before = Span {
            first,
            last: previous,
        };
        let found = (after.into_iter().chain([before]))
            .find_map(|within| self.first_free(pool, within, &usable))?;
        pool.previous = Some(found.last);
        Some(found)
    }

    fn first_free(&self, pool: &Pool, within: Span, usable: impl Fn(u128) -> bool) -> Option<Span> {
        let mut first = within.first;
        while first <= within.last {
            let block = Span {
                first,
                last: first | pool.block_mask,
            };
            let taken_up_to = match self.overlapping(block).next() {
                Some((_, entry)) => entry.last,
                None if usable(first) => return Some(block),
                None => block.last,
            };
            first = pool.block_after(taken_up_to)?;
        }
        None
    }
}

/// A range that is handed out in aligned blocks of one size.
#[derive(Debug)]
pub(super) struct Pool {
    range: Span,
    block_mask: u128,
    previous: Option<u128>,
}

impl Pool {
    /// `block_mask` is a block's size less one.
    pub fn new(range: Span, block_mask: u128) -> Self {
        Self {
            range,
            block_mask,
            previous: None,
        }
    }

    fn block_after(&self, number: u128) -> Option<u128> {
        (number | self.block_mask).checked_add(1)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::fixtures::seeded(200))]

        #[test]
        fn blocks_never_overlap_and_run_out_only_when_none_is_free(
            base in prop_oneof![Just(0), Just(u128::MAX - 63)],
            records in prop::collection::vec((0u128..64, 0u32..4), 0..6),
            steps in prop::collection::vec(prop::option::of(any::<prop::sample::Index>()), 0..60),
        ) {
            let mut ledger = Ledger::default();
            let mut pool = Pool::new(Span { first: base, last: base + 63 }, 3);
            let mut held: Vec<Span> = Vec::new();
            let is_free = |held: &[Span], span: Span| held.iter().all(|h| h.last < span.first || span.last < h.first);
            for (offset, bits) in records {
                let mask = (1 << bits) - 1;
                let span = Span { first: (base + offset) & !mask, last: (base + offset) | mask };
                if is_free(&held, span) {
                    ledger.record(span, &());
                    held.push(span);
                }
            }
            for step in steps {
                match step {
                    Some(index) if !held.is_empty() => ledger.release(held.swap_remove(index.index(held.len())), &()),
                    _ => {
                        let blocks = (0..16).map(|block| Span { first: base + block * 4, last: base + block * 4 + 3 });
                        let free: Vec<_> = blocks.filter(|block| is_free(&held, *block)).collect();
                        match ledger.next_free(&mut pool, |_| true) {
                            Some(block) => {
                                prop_assert!(free.contains(&block));
                                ledger.offer(block, &());
                                held.push(block);
                            }
                            None => prop_assert_eq!(free, []),
                        }
                    }
                }
            }
        }
    }
}
