//! The address on which one of our HTTP servers listens.

use std::fmt;
use std::net::IpAddr;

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
        // As in Go, IPv4 may be in brackets too, so that one template serves both families.
        let bracketed = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
        let host = match bracketed {
            Some(address) => Some(
                address
                    .parse::<IpAddr>()
                    .map_err(|_| problem())?
                    .to_string(),
            ),
            None if host.is_empty() => None,
            None => Some(parse::name(host).map_err(|_| problem())?.to_owned()),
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
        let bracketed = BindAddress::parse("[10.0.0.1]:9409").unwrap();
        assert_eq!(bracketed.to_string(), "10.0.0.1:9409");
        for text in [
            "9409",
            "[a]:1",
            "::1:9409",
            "localhost:",
            ":0",
            "http://a:1",
        ] {
            assert!(BindAddress::parse(text).is_err(), "{text}");
        }
    }
}
