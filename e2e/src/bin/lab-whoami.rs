//! `lab-whoami NAME IP:PORT...` answers each HTTP request and each datagram with `NAME saw CLIENT`.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;
use std::{env, thread};

use socket2::SockRef;

/// The TCP user timeout. Without it a late retransmission could hit an expired conntrack entry,
/// which crashes Open vSwitch 3.1.0.
const GIVE_UP_AFTER: Duration = Duration::from_secs(15);

fn main() -> io::Result<()> {
    let args: Vec<String> = env::args().skip(1).collect();
    let (name, addresses) = args
        .split_first()
        .ok_or_else(|| io::Error::other("usage: NAME IP:PORT..."))?;
    let bind = |address| Ok((UdpSocket::bind(address)?, TcpListener::bind(address)?));
    let sockets: Vec<_> = addresses.iter().map(bind).collect::<io::Result<_>>()?;
    thread::scope(|scope| {
        for (udp, tcp) in &sockets {
            scope.spawn(move || serve_udp(name, udp));
            scope.spawn(move || {
                for stream in tcp.incoming().flatten() {
                    scope.spawn(move || answer_http(name, &stream));
                }
            });
        }
    });
    Ok(())
}

fn greeting(name: &str, client: SocketAddr) -> String {
    format!("{name} saw {}\n", client.ip().to_canonical())
}

/// Pads each reply to the size of its request, so that a large probe is large in both directions.
fn serve_udp(name: &str, socket: &UdpSocket) {
    let mut question = vec![0; usize::from(u16::MAX)];
    while let Ok((size, client)) = socket.recv_from(&mut question) {
        let answer = format!("{:>size$}", greeting(name, client));
        // A failed send is ignored, since the client notices the missing reply.
        socket.send_to(answer.as_bytes(), client).ok();
    }
}

fn answer_http(name: &str, mut stream: &TcpStream) -> io::Result<()> {
    SockRef::from(stream).set_tcp_user_timeout(Some(GIVE_UP_AFTER))?;
    for line in BufReader::new(stream).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let body = greeting(name, stream.peer_addr()?);
    let response = format!(
        "HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(response.as_bytes())
}
