//! What reaches a host, whether or not it is answered.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read};
use std::net::IpAddr;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, Socket, Type};

use super::Netns;

/// Room for some hundred thousand frames. The kernel takes only what is used.
const BUFFER_BYTES: usize = 256 << 20;
const EVERY_ETHER_TYPE: u16 = 3;
const UDP: u8 = 17;
/// The ICMPv6 protocol number, and the type of a neighbour advertisement.
const ADVERTISEMENT: (u8, u8) = (58, 136);

/// Keeps every frame on the links of a network namespace, in both directions, until it is read.
pub struct Capture(Socket);

/// A summary of frames.
#[derive(Debug, Default)]
pub struct Captured {
    /// The source and the destination of each IP packet, and its destination port if it is UDP.
    pub packets: BTreeSet<(IpAddr, IpAddr, Option<u16>)>,
    /// Each address that ARP or a neighbour advertisement has claimed, and the MAC that sent it.
    pub claims: BTreeSet<(IpAddr, [u8; 6])>,
}

impl Capture {
    /// Starts capturing.
    pub fn start(netns: &Netns) -> Result<Self> {
        netns.enter(|| {
            let protocol = i32::from(EVERY_ETHER_TYPE.to_be()).into();
            let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(protocol))?;
            setsockopt(&socket, RcvBufForce, &BUFFER_BYTES)?;
            Ok(Self(socket))
        })
    }

    /// What has been captured since the last call.
    pub fn take(&self) -> Result<Captured> {
        let (mut captured, mut frame) = (Captured::default(), [0; 128]);
        loop {
            match (&self.0).read(&mut frame) {
                Ok(length) => _ = captured.add(&frame[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(captured),
                Err(error) => return Err(error.into()),
            }
        }
    }
}

impl Captured {
    fn add(&mut self, frame: &[u8]) -> Option<()> {
        fn at<const N: usize>(frame: &[u8], offset: usize) -> Option<[u8; N]> {
            frame.get(offset..)?.first_chunk().copied()
        }
        // A host tells itself over loopback, which has no MACs, that a neighbour does not answer.
        if at(frame, 0)? == [0; 12] {
            return None;
        }
        let v4 = |offset| at::<4>(frame, offset).map(IpAddr::from);
        let v6 = |offset| at::<16>(frame, offset).map(IpAddr::from);
        let (source, destination, protocol, payload) = match at(frame, 12)? {
            [0x08, 0x06] => return self.claims.insert((v4(28)?, at(frame, 6)?)).then_some(()),
            [0x08, 0x00] => (v4(26)?, v4(30)?, *frame.get(23)?, 34),
            [0x86, 0xdd] => (v6(22)?, v6(38)?, *frame.get(20)?, 54),
            _ => return None,
        };
        let port = at(frame, payload + 2).filter(|_| protocol == UDP);
        (self.packets).insert((source, destination, port.map(u16::from_be_bytes)));
        if (protocol, *frame.get(payload)?) == ADVERTISEMENT {
            self.claims.insert((v6(payload + 8)?, at(frame, 6)?));
        }
        Some(())
    }
}
