//! The address on which one of our HTTP servers listens.

use std::fmt;
use std::net::SocketAddr;

use super::parse::{self, Parsed};

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct BindAddress {
    /// An address or a name; `None` for every address of the host.
    pub host: Option<String>,
    pub port: u16,
}

impl BindAddress {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        let problem = || format!("{text:?} is not HOST:PORT, [IPV6]:PORT or :PORT");
        let (host, port) = text.rsplit_once(':').ok_or_else(problem)?;
        let port = parse::number(1..=u16::MAX)(port)?;
        let host = match text.parse::<SocketAddr>() {
            Ok(address) => Some(address.ip().to_string()),
            Err(_) if host.is_empty() => None,
            Err(_) => Some(parse::name(host).map_err(|_| problem())?.to_owned()),
        };
        Ok(Self { host, port })
    }
}

impl fmt::Display for BindAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.as_deref().unwrap_or_default() {
            ipv6 if ipv6.contains(':') => write!(f, "[{ipv6}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_parses_the_listen_addresses_of_go() {
        for text in [":9409", "0.0.0.0:9409", "[::1]:9409", "localhost:9409"] {
            assert_eq!(BindAddress::parse(text).unwrap().to_string(), text);
        }
        for text in ["9409", "::1:9409", "localhost:", ":0", "http://a:1"] {
            assert!(BindAddress::parse(text).is_err(), "{text}");
        }
    }
}
