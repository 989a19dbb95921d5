//! Splits an IPv4 packet as a router does (RFC 791).

use std::net::IpAddr;

use crate::net::Mac;
use crate::node::linux::egress_addresses::checksum;

/// The destination of the frames between the bridge and the fragmenter. No interface has it.
pub(super) const FRAGMENTER: Mac = Mac([0x0a, 0x59, 0x66, 0x72, 0x61, 0x67]);
pub(super) const ETHERNET_HEADER: usize = 14;

const SHORTEST_HEADER: usize = 20;
const DONT_FRAGMENT: u16 = 0x4000;
const MORE_FRAGMENTS: u16 = 0x2000;
const OFFSET: u16 = 0x1fff;
const UDP: u8 = 17;
const END_OF_OPTIONS: u8 = 0;
const NO_OPERATION: u8 = 1;
/// In an option's type: every fragment has it, and not only the first.
const COPIED: u8 = 0x80;

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn set_word(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

/// The frames that carry the packet of `frame` within `mtu`. `None` if it is malformed, or must
/// not be fragmented. The packet may itself be a fragment.
pub(super) fn split(
    frame: &[u8],
    mtu: usize,
    ignores_df: impl Fn(IpAddr) -> bool,
) -> Option<Vec<Vec<u8>>> {
    let (ethernet, packet) = frame.split_at_checked(ETHERNET_HEADER)?;
    let packet = packet.get(..word(packet, 2)?.into())?;
    let (header, payload) = packet.split_at_checked(usize::from(packet.first()? & 0xf) * 4)?;
    let fixed: &[u8; SHORTEST_HEADER] = header.first_chunk()?;
    let (flags, source) = (
        word(header, 6)?,
        IpAddr::from(*fixed[12..].first_chunk::<4>()?),
    );
    let start = usize::from(flags & OFFSET) * 8;
    let is_valid = fixed[0] >> 4 == 4
        && checksum(header) == 0
        && start + packet.len() <= usize::from(u16::MAX);
    let is_allowed = flags & DONT_FRAGMENT == 0 || ignores_df(source);
    if !ethernet.starts_with(&FRAGMENTER.0) || !is_valid || !is_allowed {
        return None;
    }
    let mut payload = payload.to_vec();
    if fixed[9] == UDP && flags & (MORE_FRAGMENTS | OFFSET) == 0 {
        finish_udp_checksum(fixed, &mut payload);
    }
    let size = Some(mtu.checked_sub(header.len())? / 8 * 8).filter(|&size| size > 0)?;
    let later_header = without_uncopied_options(header)?;
    let fragment = |(index, part): (usize, &[u8])| {
        let is_last = index * size + part.len() == payload.len();
        let more = if is_last { flags } else { MORE_FRAGMENTS } & MORE_FRAGMENTS;
        let mut header = if index == 0 { header } else { &later_header }.to_vec();
        let length = header.len() + part.len();
        set_word(&mut header, 2, length as u16);
        set_word(&mut header, 6, more | ((start + index * size) / 8) as u16);
        set_word(&mut header, 10, 0);
        let sum = checksum(&header);
        set_word(&mut header, 10, sum);
        [ethernet, &header, part].concat()
    };
    Some(payload.chunks(size).enumerate().map(fragment).collect())
}

/// Blanks the options that only a first fragment has. `None` if one is malformed.
fn without_uncopied_options(header: &[u8]) -> Option<Vec<u8>> {
    let (mut header, mut at) = (header.to_vec(), SHORTEST_HEADER);
    while let Some(&kind) = header.get(at).filter(|&&kind| kind != END_OF_OPTIONS) {
        let length = match kind {
            NO_OPERATION => 1,
            _ => usize::from(*header.get(at + 1).filter(|&&length| length >= 2)?),
        };
        let option = header.get_mut(at..at + length)?;
        if kind & COPIED == 0 {
            option.fill(NO_OPERATION);
        }
        at += length;
    }
    Some(header)
}

/// A sender on the same machine leaves the checksum to a NIC, with only the pseudo-header's sum in
/// its place. No NIC could finish it in a fragment.
fn finish_udp_checksum(header: &[u8; SHORTEST_HEADER], datagram: &mut [u8]) {
    let length = (datagram.len() as u16).to_be_bytes();
    let pseudo_header = [&header[12..], &[0, UDP], &length].concat();
    if word(datagram, 6) == Some(!checksum(&pseudo_header)) {
        // The zero pads an odd length, and is otherwise left out of the sum.
        let sum = checksum(&[datagram, &[0][..]].concat());
        set_word(datagram, 6, if sum == 0 { u16::MAX } else { sum });
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fixtures::seeded;

    fn frame(flags: u16, options: &[u8], payload: &[u8]) -> Vec<u8> {
        let fixed = [0x45, 0, 0, 0, 0, 7, 0, 0, 64, UDP, 0, 0];
        let mut header = [&fixed[..], &[192, 0, 2, 1, 192, 0, 2, 2], options].concat();
        header[0] += options.len() as u8 / 4;
        let length = header.len() + payload.len();
        set_word(&mut header, 2, length as u16);
        set_word(&mut header, 6, flags);
        let sum = checksum(&header);
        set_word(&mut header, 10, sum);
        [&FRAGMENTER.0[..], &[2; 6], &[8, 0], &header, payload].concat()
    }

    #[test]
    fn a_packet_or_a_fragment_is_split_at_multiples_of_eight() {
        let payload = Vec::from_iter((0..1480).map(|index| index as u8));
        let (first, rest) = payload.split_at(1376);
        for flags in [0, MORE_FRAGMENTS, MORE_FRAGMENTS | 185, 185] {
            let parts = vec![
                frame(flags | MORE_FRAGMENTS, &[], first),
                frame(flags + 172, &[], rest),
            ];
            let whole = frame(flags, &[], &payload);
            assert_eq!(split(&whole, 1400, |_| false), Some(parts));
        }
        // A router alert is copied, and a record of the route is not.
        let (all, copied) = ([0x94, 4, 0, 0, 7, 3, 4, 0], [0x94, 4, 0, 0, 1, 1, 1, 0]);
        let parts = vec![
            frame(MORE_FRAGMENTS, &all, first),
            frame(172, &copied, rest),
        ];
        let whole = frame(0, &all, &payload);
        assert_eq!(split(&whole, 1408, |_| false), Some(parts));
    }

    #[test]
    fn df_counts_unless_the_sender_ignores_the_error() {
        let [with, without] = [DONT_FRAGMENT, 0].map(|flags| frame(flags, &[], &[9; 1480]));
        assert_eq!(split(&with, 1400, |_| false), None);
        let parts = split(&with, 1400, |it| it == IpAddr::from([192, 0, 2, 1]));
        assert_eq!(parts, Some(split(&without, 1400, |_| false).unwrap()));
    }

    #[test]
    fn a_checksum_that_was_left_to_the_nic_is_finished() {
        let pseudo_header = [192, 0, 2, 1, 192, 0, 2, 2, 0, UDP, 0, 11];
        let mut datagram = [0, 53, 0, 53, 0, 11, 0, 0, 1, 2, 3];
        set_word(&mut datagram, 6, !checksum(&pseudo_header));
        let parts = split(&frame(0, &[], &datagram), 1400, |_| false).unwrap();
        let covered = [&pseudo_header, &parts[0][34..], &[0]].concat();
        assert_eq!(checksum(&covered), 0);
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn whatever_arrives_nothing_larger_than_the_mtu_leaves(
            flags: u16,
            options: [u8; 4],
            has_options: bool,
            length in 0..2000_usize,
            cut in prop::option::of(0..60_usize),
            mtu in 0..1500_usize,
        ) {
            let mut frame = frame(flags, &options[..4 * usize::from(has_options)], &vec![0; length]);
            frame.truncate(cut.unwrap_or(usize::MAX));
            for part in split(&frame, mtu, |_| true).into_iter().flatten() {
                prop_assert!(part.len() <= ETHERNET_HEADER + mtu);
            }
        }
    }
}
