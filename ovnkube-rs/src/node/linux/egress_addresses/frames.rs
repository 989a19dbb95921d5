//! The Ethernet frames by which a host claims an address: ARP, and neighbour advertisements.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::net::Mac;

pub(super) const ARP: u16 = 0x0806;
pub(super) const IPV6: u16 = 0x86dd;
pub(super) const ICMPV6: u8 = 58;
pub(super) const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
/// Offsets in a frame that holds ICMPv6.
pub(super) const NEXT_HEADER_AT: usize = 20;
pub(super) const ICMP_TYPE_AT: usize = 54;

/// Ethernet and IPv4, with the lengths of their addresses.
const ARP_FORMAT: [u8; 6] = [0, 1, 8, 0, 6, 4];
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// A frame that makes every neighbour which knows `address` send to `mac` from now on.
pub(super) fn announcement(address: IpAddr, mac: Mac) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => gratuitous_arp(address, mac),
        IpAddr::V6(address) => unsolicited_advertisement(address, mac),
    }
}

/// RFC 5227, section 2.3.
fn gratuitous_arp(address: Ipv4Addr, Mac(mac): Mac) -> Vec<u8> {
    let (address, request) = (address.octets(), [0, 1]);
    let ethernet = [&[0xff; 6][..], &mac, &ARP.to_be_bytes()].concat();
    let parties = [&mac[..], &address, &[0; 6], &address].concat();
    [&ethernet[..], &ARP_FORMAT, &request, &parties].concat()
}

/// RFC 4861, section 7.2.6.
fn unsolicited_advertisement(address: Ipv6Addr, Mac(mac): Mac) -> Vec<u8> {
    const OVERRIDE: u8 = 0x20;
    const TARGET_MAC_OPTION: [u8; 2] = [2, 1];
    let header = [NEIGHBOUR_ADVERTISEMENT, 0, 0, 0, OVERRIDE, 0, 0, 0];
    let mut icmp = [&header[..], &address.octets(), &TARGET_MAC_OPTION, &mac].concat();
    let (ends, length) = (
        [address.octets(), ALL_NODES.octets()].concat(),
        icmp.len() as u8,
    );
    let sum = checksum(&[&ends[..], &[0, length, 0, ICMPV6], &icmp].concat());
    icmp[2..4].copy_from_slice(&sum.to_be_bytes());
    let ethernet = [&[0x33, 0x33, 0, 0, 0, 1][..], &mac, &IPV6.to_be_bytes()].concat();
    let ip = [0x60, 0, 0, 0, 0, length, ICMPV6, 255];
    [&ethernet[..], &ip, &ends, &icmp].concat()
}

/// The Internet checksum of an even number of bytes.
pub(in crate::node::linux) fn checksum(bytes: &[u8]) -> u16 {
    let (words, _) = bytes.as_chunks();
    !words.iter().fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes(*word));
        sum + u16::from(carry)
    })
}

/// The address that a frame from the wire claims, and for which MAC.
pub(super) fn claim(frame: &[u8]) -> Option<(IpAddr, Mac)> {
    fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
        frame.get(offset..)?.first_chunk().copied()
    }
    match u16::from_be_bytes(at(frame, 12)?) {
        ARP if at(frame, 14)? == ARP_FORMAT => {
            Some((at::<4>(frame, 28)?.into(), Mac(at(frame, 22)?)))
        }
        IPV6 if at(frame, NEXT_HEADER_AT)? == [ICMPV6]
            && at(frame, ICMP_TYPE_AT)? == [NEIGHBOUR_ADVERTISEMENT] =>
        {
            Some((at::<16>(frame, 62)?.into(), Mac(at(frame, 6)?)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_announcement_is_a_claim_and_a_runt_is_none() {
        let mac = Mac([2, 0, 0, 0, 0, 7]);
        for (address, needed) in [("192.0.2.9", 32), ("2001:db8::9", 78)] {
            let address = address.parse().unwrap();
            let frame = announcement(address, mac);
            assert_eq!(claim(&frame), Some((address, mac)));
            assert!((0..needed).all(|length| claim(&frame[..length]).is_none()));
        }
    }
}
