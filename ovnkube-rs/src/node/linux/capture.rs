//! Copies of the packets on a pod's interface, taken from the host's end of its veth.

use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::egress_addresses::open_packet_socket;
use super::netlink::Netlink;
use super::ovs::{INTEGRATION_BRIDGE, Ovs};
use crate::node::spawn;
use crate::objects::ObjectKey;
use crate::ovn::names;

/// Bounds the kernel's queue. What does not fit is counted as missed, and the pod loses nothing.
const QUEUE_BYTES: usize = 4 << 20;
const SIOCGSTAMP: u32 = 0x8906;

pub(crate) struct Tap(AsyncFd<Socket>);

pub(crate) struct Packet {
    /// Since 1970.
    pub time: Duration,
    /// On the wire. It may be more than the buffer held.
    pub length: usize,
}

impl Tap {
    pub async fn open(pod: &ObjectKey, ovs_run_dir: &Path) -> Result<Self> {
        let (ovs, task) = Ovs::new(ovs_run_dir);
        let _task = spawn(task);
        let port = names::pod_port(pod);
        let name = ovs.current(|rows| {
            let mut interfaces = rows.interfaces_of(rows.bridge(INTEGRATION_BRIDGE)?);
            let interface = interfaces.find(|it| it.id("iface-id") == Some(port.as_str()));
            interface.map(|it| it.name.clone())
        });
        let name = (name.await?).with_context(|| format!("pod {pod} has no port on this node"))?;
        let link = Netlink::open()?.existing_link(&name)?;
        let socket = open_packet_socket((link.index, libc::ETH_P_ALL as u16));
        let socket = socket.with_context(|| format!("cannot capture on {name}; it needs root"))?;
        setsockopt(socket.get_ref(), sockopt::RcvBufForce, &QUEUE_BYTES)
            .or_else(|_| setsockopt(socket.get_ref(), sockopt::RcvBuf, &QUEUE_BYTES))?;
        let tap = Self(socket);
        // The first request for a time makes the kernel record them.
        tap.arrival_time();
        Ok(tap)
    }

    /// Waits for a packet, and puts its start in `buffer`. `None` once the interface has gone.
    /// Cancel safe.
    pub async fn next(&self, buffer: &mut [u8]) -> io::Result<Option<Packet>> {
        let receive = |socket: &Socket| Ok(recv(socket.as_raw_fd(), buffer, MsgFlags::MSG_TRUNC)?);
        let interest = Interest::READABLE | Interest::ERROR;
        let length = match self.0.async_io(interest, receive).await {
            Err(error) if error.kind() == io::ErrorKind::NetworkDown => return Ok(None),
            length => length?,
        };
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let time = self.arrival_time().unwrap_or_else(now);
        Ok(Some(Packet { time, length }))
    }

    /// When the kernel saw the packet that was read last.
    #[expect(unsafe_code, reason = "this ioctl has no safe wrapper")]
    fn arrival_time(&self) -> Option<Duration> {
        let mut time = libc::timeval {
            tv_sec: 0,
            tv_usec: 0,
        };
        // SAFETY: this request writes one timeval, and `time` outlives the call.
        let status = unsafe { libc::ioctl(self.0.as_raw_fd(), SIOCGSTAMP as _, &raw mut time) };
        let seconds = Duration::from_secs(time.tv_sec.try_into().ok()?);
        (status == 0).then_some(seconds + Duration::from_micros(time.tv_usec.try_into().ok()?))
    }

    /// How many packets did not fit in the queue.
    #[expect(unsafe_code, reason = "this socket option has no safe wrapper")]
    pub fn missed(self) -> io::Result<u32> {
        let mut counts = libc::tpacket_stats {
            tp_packets: 0,
            tp_drops: 0,
        };
        let mut length = size_of_val(&counts) as libc::socklen_t;
        let (level, name) = (libc::SOL_PACKET, libc::PACKET_STATISTICS);
        let (socket, value) = (self.0.as_raw_fd(), (&raw mut counts).cast());
        // SAFETY: `value` points to `length` writable bytes, and both outlive the call.
        let status = unsafe { libc::getsockopt(socket, level, name, value, &raw mut length) };
        nix::Error::result(status)?;
        Ok(counts.tp_drops)
    }
}
