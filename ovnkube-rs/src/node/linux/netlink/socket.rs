//! Netlink's framing, which is the same for every protocol.

use std::io;

use futures::FutureExt;
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use rtnetlink::sys::{self, AsyncSocket, AsyncSocketExt, TokioSocket};
use tokio::task::unconstrained;

use super::{ActionContext, KernelError};

pub(super) const HEADER_LENGTH: usize = 16;
/// What precedes the attributes of a netfilter message: a family, a version and a resource id.
pub(super) const PREFIX_LENGTH: usize = 4;
/// The kernel fills no datagram beyond 32 KiB.
const DATAGRAM_LIMIT: usize = 32 * 1024;

pub(super) struct Socket {
    socket: sys::Socket,
    sequence: u32,
    datagram: Vec<u8>,
}

impl Socket {
    pub fn open(protocol: isize) -> io::Result<Self> {
        Ok(Self {
            socket: sys::Socket::new(protocol)?,
            sequence: 0,
            datagram: Vec::with_capacity(DATAGRAM_LIMIT),
        })
    }

    /// Sends one request and passes each reply, with its header, to `each`. A dump that a
    /// concurrent change interrupted ends in [`io::ErrorKind::Interrupted`].
    pub fn exchange(
        &mut self,
        kind: u16,
        flags: u16,
        body: &[u8],
        mut each: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.sequence += 1;
        let mut request = [&[0; HEADER_LENGTH], body].concat();
        let mut header = NetlinkBuffer::new(&mut request[..]);
        header.set_length((HEADER_LENGTH + body.len()) as u32);
        header.set_message_type(kind);
        header.set_flags(flags | NLM_F_REQUEST | NLM_F_ACK);
        header.set_sequence_number(self.sequence);
        self.socket.send(&request, 0)?;

        // A dump is read to its end whatever happens, or the socket could not start another.
        let mut outcome = Ok(());
        loop {
            self.datagram.clear();
            self.socket.recv(&mut self.datagram, 0)?;
            let mut rest = &self.datagram[..];
            while !rest.is_empty() {
                let reply = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                let length = reply.length() as usize;
                let bytes = &rest[..length];
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
                if reply.sequence_number() != self.sequence {
                    continue;
                }
                if reply.flags() & NLM_F_DUMP_INTR != 0 {
                    outcome = Err(io::ErrorKind::Interrupted.into());
                }
                if matches!(reply.message_type(), NLMSG_DONE | NLMSG_ERROR) {
                    let code = reply.payload().first_chunk().copied();
                    return match code.map_or(0, i32::from_ne_bytes) {
                        0.. => outcome,
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                outcome = outcome.and_then(|()| each(bytes));
            }
        }
    }
}

pub(super) fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    let found = attributes.find(|attribute| attribute.kind() == kind)?;
    let length = found.length().into();
    found.into_inner().get(4..length)
}

/// Netlink notifications. They serve only as a signal to read the state again.
pub(in crate::node::linux) struct Notifications {
    socket: TokioSocket,
    datagram: Vec<u8>,
}

impl Notifications {
    pub fn subscribe(protocol: isize, groups: &[u32]) -> Result<Self, KernelError> {
        let open = || {
            let mut socket = TokioSocket::new(protocol)?;
            socket.socket_mut().bind_auto()?;
            for group in groups {
                socket.socket_ref().add_membership(*group)?;
            }
            io::Result::Ok(socket)
        };
        Ok(Self {
            socket: open().attempt(|| "subscribe to the kernel's network changes".into())?,
            datagram: Vec::with_capacity(DATAGRAM_LIMIT),
        })
    }

    /// Waits for a change, and discards those queued behind it. Cancel safe.
    pub async fn changed(&mut self) {
        self.changed_matching(|_| true).await;
    }

    /// Like [`Self::changed`], but only for notifications whose bytes `is_relevant` accepts.
    pub async fn changed_matching(&mut self, is_relevant: impl Fn(&[u8]) -> bool) {
        // An error means that the socket overflowed, and a lost notification may have mattered.
        while self.receive().await.is_ok() && !is_relevant(&self.datagram) {}
        self.discard();
    }

    /// Discards the notifications that are queued.
    pub fn discard(&mut self) {
        while unconstrained(self.receive()).now_or_never().is_some() {}
    }

    async fn receive(&mut self) -> io::Result<()> {
        self.datagram.clear();
        self.socket.recv(&mut self.datagram).await
    }
}
