//! A connection to a bridge's management socket: OpenFlow's framing, hello and echoes, which are the
//! same in every version.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::BytesMut;
use futures::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

/// A timeout is needed because a suspended ovs-vswitchd accepts connections but never reads.
const SEND_TIMEOUT: Duration = Duration::from_secs(20);
const HEADER_LENGTH: usize = 8;

pub(super) const VERSION_1_0: u8 = 1;
pub(super) const VERSION_1_3: u8 = 4;
pub(super) const VERSION_1_5: u8 = 6;

const HELLO: u8 = 0;
pub(super) const ERROR: u8 = 1;
const ECHO_REQUEST: u8 = 2;
const ECHO_REPLY: u8 = 3;

pub(super) fn socket(run_dir: &Path, bridge: &str) -> PathBuf {
    run_dir.join(format!("{bridge}.mgmt"))
}

pub(super) fn message(version: u8, kind: u8, body: &[u8]) -> Vec<u8> {
    let [high, low] = ((HEADER_LENGTH + body.len()) as u16).to_be_bytes();
    [&[version, kind, high, low, 0, 0, 0, 0][..], body].concat()
}

/// The body of `message`, if it is of this kind.
pub(super) fn body_of(kind: u8, message: &[u8]) -> Option<&[u8]> {
    (message.get(HEADER_LENGTH..)).filter(|_| message[1] == kind)
}

pub(super) struct Connection(FramedRead<UnixStream, LengthDelimitedCodec>);

impl Connection {
    /// Offers every version up to `version`.
    pub async fn open(socket: &Path, version: u8) -> io::Result<Self> {
        let frames = LengthDelimitedCodec::builder()
            .length_field_offset(2)
            .length_field_length(2)
            .num_skip(0)
            .new_read(UnixStream::connect(socket).await?);
        let mut connection = Self(frames);
        connection.send(&message(version, HELLO, &[])).await?;
        Ok(connection)
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        timeout(SEND_TIMEOUT, self.0.get_mut().write_all(bytes)).await?
    }

    /// The next message that is not an echo request. It has a whole header, whose second byte is its
    /// kind. Cancel safe, except that an echo's answer may be lost.
    pub async fn receive(&mut self) -> io::Result<BytesMut> {
        loop {
            let received = self.0.next().await.transpose()?;
            let received = received.filter(|it| it.len() >= HEADER_LENGTH);
            let mut received = received.ok_or(io::ErrorKind::UnexpectedEof)?;
            if received[1] != ECHO_REQUEST {
                return Ok(received);
            }
            received[1] = ECHO_REPLY;
            self.send(&received).await?;
        }
    }
}
