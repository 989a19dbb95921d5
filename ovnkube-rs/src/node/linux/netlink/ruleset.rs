//! The nftables ruleset's generation.

use std::io;

use rtnetlink::sys::protocols::NETLINK_NETFILTER;

use super::socket::{HEADER_LENGTH, PREFIX_LENGTH, Socket, attribute};
use super::{ActionContext, KernelError};

const GET_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16;
const NFTA_GEN_ID: u16 = 1;

/// Reads the ruleset's generation, which every nftables transaction on the host increments.
pub(in crate::node::linux) fn generation() -> Result<u32, KernelError> {
    let ask = || {
        let mut generation = None;
        let mut socket = Socket::open(NETLINK_NETFILTER)?;
        socket.exchange(GET_GENERATION, 0, &[0; PREFIX_LENGTH], |reply| {
            let attributes = reply.get(HEADER_LENGTH + PREFIX_LENGTH..);
            let id = attributes.and_then(|all| attribute(all, NFTA_GEN_ID)?.first_chunk());
            generation = id.copied().map(u32::from_be_bytes);
            Ok(())
        })?;
        generation.ok_or_else(|| io::Error::other("the kernel's answer lacks it"))
    };
    ask().attempt(|| "read the generation of the nftables ruleset".into())
}
