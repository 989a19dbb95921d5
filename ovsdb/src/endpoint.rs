//! Where a server listens, and how to reach it.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fmt, io};

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use crate::{Error, Tls};

/// A server's address: `unix:PATH`, `tcp:HOST:PORT` or `ssl:HOST:PORT`.
/// A host is a name, an IPv4 address, or an IPv6 address in brackets.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Endpoint {
    /// The path of a Unix socket. Connecting to one fails on other systems.
    Unix(PathBuf),
    /// A host, without brackets, and a port, for plain TCP.
    Tcp(String, u16),
    /// A host, without brackets, and a port, for TLS.
    Ssl(String, u16),
}

/// Text that is not an [`Endpoint`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a database endpoint: {advice}")]
pub struct ParseEndpointError {
    text: String,
    advice: &'static str,
}

impl FromStr for Endpoint {
    type Err = ParseEndpointError;

    fn from_str(text: &str) -> Result<Self, ParseEndpointError> {
        let (scheme, address) = text.trim().split_once(':').unwrap_or_default();
        match scheme.to_ascii_lowercase().as_str() {
            "unix" if !address.is_empty() => Ok(Self::Unix(address.into())),
            "tcp" => host_and_port(address).map(|(host, port)| Self::Tcp(host, port)),
            "ssl" => host_and_port(address).map(|(host, port)| Self::Ssl(host, port)),
            _ => Err("write unix:PATH, tcp:HOST:PORT or ssl:HOST:PORT"),
        }
        .map_err(|advice| ParseEndpointError {
            text: text.into(),
            advice,
        })
    }
}

fn host_and_port(address: &str) -> Result<(String, u16), &'static str> {
    let (host, port) = (address.rsplit_once(':'))
        .and_then(|(host, port)| Some((host, port.parse().ok().filter(|&port| port != 0)?)))
        .ok_or("it must end with a port from 1 to 65535")?;
    let in_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(ip) if ip.parse::<Ipv6Addr>().is_ok() => Ok((ip.into(), port)),
        None if !host.is_empty() && host.chars().all(in_name) => Ok((host.into(), port)),
        _ => Err("the host must be a name, an IPv4 address, or an IPv6 address in brackets"),
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, host, port) = match self {
            Self::Unix(path) => return write!(f, "unix:{}", path.display()),
            Self::Tcp(host, port) => ("tcp", host, port),
            Self::Ssl(host, port) => ("ssl", host, port),
        };
        if host.contains(':') {
            write!(f, "{scheme}:[{host}]:{port}")
        } else {
            write!(f, "{scheme}:{host}:{port}")
        }
    }
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

impl Endpoint {
    pub(crate) async fn open(&self, tls: Option<&Tls>) -> Result<Box<dyn Stream>, Error> {
        let failed = |source| Error::io(format!("connect to {self}"), source);
        match self {
            Self::Unix(path) => open_unix(path).await.map_err(failed),
            Self::Tcp(host, port) => Ok(Box::new(open_tcp(host, *port).await.map_err(failed)?)),
            Self::Ssl(host, port) => {
                let tls = tls.ok_or_else(|| Error::Tls {
                    problem: format!("{self} needs a private key, a certificate and a CA file"),
                    source: None,
                })?;
                let socket = open_tcp(host, *port).await.map_err(failed)?;
                Ok(Box::new(tls.handshake(host, socket).await?))
            }
        }
    }
}

async fn open_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect((host, port)).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

#[cfg(unix)]
async fn open_unix(path: &Path) -> io::Result<Box<dyn Stream>> {
    Ok(Box::new(tokio::net::UnixStream::connect(path).await?))
}

#[cfg(not(unix))]
async fn open_unix(_: &Path) -> io::Result<Box<dyn Stream>> {
    let advice = "this system has no Unix sockets; use a tcp: or ssl: endpoint";
    Err(io::Error::new(io::ErrorKind::Unsupported, advice))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoints_read_back() {
        for text in [
            "unix:/run/a:b.sock",
            "tcp:10.0.0.1:6641",
            "ssl:nb-0.ovn:1",
            "ssl:[fd00::1]:6641",
        ] {
            assert_eq!(text.parse::<Endpoint>().unwrap().to_string(), text);
        }
        assert_eq!(
            " TCP:[::1]:1\r\n".parse(),
            Ok(Endpoint::Tcp("::1".into(), 1))
        );
    }

    #[test]
    fn mistakes_are_named() {
        for (text, advice) in [
            ("", "unix:PATH"),
            ("unix:", "unix:PATH"),
            ("10.0.0.1:6641", "tcp:HOST:PORT"),
            ("tcp:10.0.0.1", "port from"),
            ("tcp:[::1]", "port from"),
            ("tcp:db:0", "port from"),
            ("tcp:db:65536", "port from"),
            ("tcp::6641", "host must"),
            ("tcp://db:6641", "host must"),
            ("ssl:fd00::1:6641", "brackets"),
        ] {
            let message = text.parse::<Endpoint>().unwrap_err().to_string();
            assert!(message.contains(advice), "{message}");
        }
    }
}
