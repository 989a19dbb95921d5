//! A DNS server whose every answer is a new address, and a client for it.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use hickory_proto::op::{Message, OpCode, Query};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use ovnkube_e2e::lab::{Netns, Protocol};

/// The ranges of its answers. The test routes them to the host `ext`.
pub const RANGES: [&str; 2] = ["198.18.0.0/16", "2001:db8:53::/64"];
pub const TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// The address in [`RANGES`] with this number.
pub fn address(is_ipv4: bool, number: u16) -> IpAddr {
    match is_ipv4 {
        true => Ipv4Addr::from_bits(0xc612_0000 | u32::from(number)).into(),
        false => Ipv6Addr::new(0x2001, 0xdb8, 0x53, 0, 0, 0, 0, number).into(),
    }
}

/// Serves until it is dropped. The TTL is 1 s, or an hour for a name that starts with `long`.
pub struct RotatingServer {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl RotatingServer {
    /// The numbers of its addresses count up from `first`.
    pub fn start(netns: &Netns, port: u16, first: u16) -> Result<Self> {
        let (udp, tcp) = netns.enter(|| {
            Ok((
                UdpSocket::bind(("::", port))?,
                TcpListener::bind(("::", port))?,
            ))
        })?;
        udp.set_read_timeout(Some(POLL))?;
        tcp.set_nonblocking(true)?;
        let stop = Arc::new(AtomicBool::new(false));
        let (stopped, count) = (stop.clone(), AtomicU16::new(first));
        // A failed exchange is ignored here, since the client reports it.
        let thread = thread::spawn(move || {
            let mut packet = [0; 512];
            while !stopped.load(Ordering::Relaxed) {
                if let Ok((size, client)) = udp.recv_from(&mut packet)
                    && let Ok(reply) = reply_to(&packet[..size], &count)
                {
                    udp.send_to(&reply, client).ok();
                }
                if let Ok((stream, _)) = tcp.accept() {
                    let reply = read_framed(&stream).and_then(|query| reply_to(&query, &count));
                    reply.and_then(|reply| write_framed(&stream, &reply)).ok();
                }
            }
        });
        let thread = Some(thread);
        Ok(Self { stop, thread })
    }
}

impl Drop for RotatingServer {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

fn reply_to(packet: &[u8], count: &AtomicU16) -> Result<Vec<u8>> {
    let mut request = Message::from_vec(packet)?;
    let query = request.queries.pop().context("no question")?;
    let is_long = query.name.to_ascii().starts_with("long");
    let number = count.fetch_add(1, Ordering::Relaxed);
    let data = RData::from(address(query.query_type == RecordType::A, number));
    let ttl = if is_long { 3600 } else { 1 };
    let mut reply = Message::response(request.metadata.id, OpCode::Query);
    reply.add_answers([Record::from_rdata(query.name.clone(), ttl, data)]);
    reply.add_query(query);
    Ok(reply.to_vec()?)
}

fn read_framed(mut stream: &TcpStream) -> Result<Vec<u8>> {
    stream.set_read_timeout(Some(TIMEOUT))?;
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message)?;
    Ok(message)
}

fn write_framed(mut stream: &TcpStream, message: &[u8]) -> Result<()> {
    let length = u16::try_from(message.len())?.to_be_bytes();
    Ok(stream.write_all(&[&length, message].concat())?)
}

/// Asks `server` once for an address of `name`. It must run in the pod's network namespace.
pub fn look_up(server: IpAddr, protocol: Protocol, name: &str, is_ipv4: bool) -> Result<IpAddr> {
    let kind = if is_ipv4 {
        RecordType::A
    } else {
        RecordType::AAAA
    };
    let mut request = Message::new(1, hickory_proto::op::MessageType::Query, OpCode::Query);
    request.add_query(Query::query(Name::from_ascii(name)?, kind));
    let (request, server) = (request.to_vec()?, SocketAddr::new(server, 53));
    let reply = if protocol == Protocol::Tcp {
        let stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
        write_framed(&stream, &request)?;
        read_framed(&stream)?
    } else {
        let socket = UdpSocket::bind(("::", new_port()))?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.connect(server)?;
        socket.send(&request)?;
        let mut reply = [0; 512];
        let size = socket.recv(&mut reply)?;
        reply[..size].to_vec()
    };
    let answers = Message::from_vec(&reply)?.answers;
    (answers.iter().find_map(|it| it.data.ip_addr())).context("no address in the answer")
}

/// A port that no earlier query had. One that repeats would follow the earlier one's conntrack entry.
fn new_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(2000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
