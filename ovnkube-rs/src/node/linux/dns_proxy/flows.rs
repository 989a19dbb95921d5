//! Waits for the OpenFlow flow that ovn-controller makes of a DNSAnswers' serial.

use std::io;
use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::node::linux::ovs::INTEGRATION_BRIDGE;
use crate::objects::dns_answers::serial_mac;

const ERROR: u8 = 1;
const STATS_REPLY: u8 = 17;
const HEADER_LENGTH: usize = 8;

/// An OpenFlow 1.0 hello, then Nicira's request to be told of flows with a source MAC, which follows.
#[rustfmt::skip]
const SUBSCRIPTION: &[u8] = &[
    1, 0, 0, 8, 0, 0, 0, 1,                         // OFPT_HELLO
    1, 16, 0, 56, 0, 0, 0, 2,                       // OFPT_STATS_REQUEST
    0xff, 0xff, 0, 0, 0, 0, 0x23, 0x20,             // OFPST_VENDOR, Nicira
    0, 0, 0, 2, 0, 0, 0, 0,                         // NXST_FLOW_MONITOR
    0, 0, 0, 1, 0, 0b11, 0xff, 0xff,                // id, NXFMF_INITIAL | NXFMF_ADD, any port
    0, 10, 0xff, 0, 0, 0, 0, 0,                     // the match's length, every table
    0, 0, 4, 6,                                     // NXM_OF_ETH_SRC
];

pub(super) async fn until_installed(ovs_run_dir: &Path, serial: u64) -> io::Result<()> {
    let socket = ovs_run_dir.join(format!("{INTEGRATION_BRIDGE}.mgmt"));
    let (mut stream, mac) = (UnixStream::connect(socket).await?, serial_mac(serial));
    (stream.write_all(&[SUBSCRIPTION, &mac, &[0; 6]].concat())).await?;
    loop {
        let mut header = [0; HEADER_LENGTH];
        stream.read_exact(&mut header).await?;
        let length = usize::from(u16::from_be_bytes([header[2], header[3]]));
        let mut body = vec![0; length.saturating_sub(HEADER_LENGTH)];
        stream.read_exact(&mut body).await?;
        match header[1] {
            ERROR => return Err(io::Error::other("ovs-vswitchd refused a flow monitor")),
            STATS_REPLY if body.windows(mac.len()).any(|it| it == mac) => return Ok(()),
            _ => {}
        }
    }
}
