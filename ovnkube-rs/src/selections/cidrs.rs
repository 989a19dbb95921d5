//! `ipBlock`s as plain CIDRs. OVN takes minutes over a long list of `!=`.

use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;

use crate::net::{Family, Subnet, numeric};
use crate::objects::network_policy::IpBlock;

/// The first and the last address.
type Span = (u128, u128);

/// The fewest CIDRs that cover a set of addresses, in ascending order.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Cidrs(Arc<[IpNetwork]>);

impl Cidrs {
    /// What any of `blocks` holds. A block's exceptions take nothing from the others.
    pub fn of<'a>(blocks: impl Iterator<Item = &'a IpBlock> + Clone) -> Self {
        let mut cidrs = Vec::new();
        for family in Family::ALL {
            let blocks = blocks.clone().filter(|block| block.cidr.family() == family);
            for span in merged(blocks.flat_map(remainder).collect()) {
                cover(span, family, &mut cidrs);
            }
        }
        Self(cidrs.into())
    }

    /// Every address of `family` that is in none of `ranges`.
    pub fn outside(family: Family, ranges: impl Iterator<Item = IpNetwork>) -> Self {
        let except = ranges.collect();
        let everything = IpNetwork::new(family.address(0), 0).ok();
        Self::of(everything.map(|cidr| IpBlock { cidr, except }).iter())
    }

    pub fn all(&self) -> &[IpNetwork] {
        &self.0
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let after = self.0.partition_point(|cidr| cidr.ip() <= address);
        (self.0[..after].last()).is_some_and(|cidr| cidr.contains(address))
    }
}

fn span(cidr: IpNetwork) -> Span {
    let first = numeric(cidr.network());
    (first, first + cidr.last_offset())
}

fn merged(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let touches = next.0 <= kept.1.saturating_add(1);
        if touches {
            kept.1 = kept.1.max(next.1);
        }
        touches
    });
    spans
}

fn remainder(block: &IpBlock) -> Vec<Span> {
    let holes = block.except.iter().filter(|hole| hole.overlaps(block.cidr));
    let (mut first, last) = span(block.cidr);
    let mut left = Vec::new();
    for hole in merged(holes.copied().map(span).collect()) {
        if first < hole.0 {
            left.push((first, hole.0 - 1));
        }
        if hole.1 >= last {
            return left;
        }
        first = hole.1 + 1;
    }
    left.push((first, last));
    left
}

fn cover((mut first, last): Span, family: Family, cidrs: &mut Vec<IpNetwork>) {
    loop {
        let fitting = (last - first)
            .checked_add(1)
            .map_or(u128::BITS, u128::ilog2);
        let host_bits = fitting.min(first.trailing_zeros());
        cidrs.extend(IpNetwork::new(
            family.address(first),
            family.bits() - host_bits as u8,
        ));
        let end = first | u128::MAX.checked_shr(u128::BITS - host_bits).unwrap_or(0);
        if end == last {
            return;
        }
        first = end + 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn cidrs(cidr: &str, except: &[&str]) -> Vec<String> {
        let block = IpBlock {
            cidr: cidr.parse().unwrap(),
            except: except.iter().map(|hole| hole.parse().unwrap()).collect(),
        };
        let cidrs = Cidrs::of([&block].into_iter());
        cidrs.all().iter().map(ToString::to_string).collect()
    }

    #[test]
    fn subtraction_holds_at_both_ends_of_each_family() {
        assert_eq!(cidrs("0.0.0.0/0", &[]), ["0.0.0.0/0"]);
        assert_eq!(cidrs("::/0", &[]), ["::/0"]);
        assert_eq!(cidrs("::/0", &["8000::/1", "::/2"]), ["4000::/2"]);
        assert_eq!(cidrs("::/0", &["::/1", "10.0.0.0/8"]), ["8000::/1"]);
        assert_eq!(cidrs("0.0.0.0/0", &["255.255.255.255/32"]).len(), 32);
        assert!(cidrs("10.0.0.0/8", &["10.0.0.0/9", "10.128.0.0/9"]).is_empty());
    }

    #[test]
    fn what_is_outside_some_ranges_is_the_rest_of_their_family() {
        let ranges = ["0.0.0.0/2", "192.0.0.0/3"].map(|it| it.parse().unwrap());
        let outside = Cidrs::outside(Family::V4, ranges.into_iter());
        let outside = Vec::from_iter(outside.all().iter().map(IpNetwork::to_string));
        assert_eq!(outside, ["64.0.0.0/2", "128.0.0.0/2", "224.0.0.0/3"]);
    }

    fn blocks() -> impl Strategy<Value = Vec<IpBlock>> {
        let cidr = (any::<u8>(), 24..=32_u8).prop_map(|(host, prefix)| {
            let address = IpAddr::from([10, 0, 0, host]);
            IpNetwork::new(address, prefix).unwrap().truncated()
        });
        let block = (cidr.clone(), prop::collection::vec(cidr, 0..6));
        prop::collection::vec(
            block.prop_map(|(cidr, except)| IpBlock { cidr, except }),
            0..5,
        )
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn the_cidrs_hold_just_what_some_block_does(blocks in blocks()) {
            let cidrs = Cidrs::of(blocks.iter());
            for address in (0..=255).map(|host| IpAddr::from([10, 0, 0, host])) {
                let held = blocks.iter().any(|block| block.contains(address));
                let covering = cidrs.all().iter().filter(|cidr| cidr.contains(address));
                prop_assert_eq!(covering.count(), usize::from(held));
                prop_assert_eq!(cidrs.contains(address), held);
            }
        }
    }
}
