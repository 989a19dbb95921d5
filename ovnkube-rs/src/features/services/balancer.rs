//! One load balancer of a Service, before it becomes a row.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use smol_str::SmolStr;

use super::templates::variable;
use crate::net::{Family, Protocol};
use crate::objects::Service;
use crate::ovn::rows::SetKey;
use crate::topology::Inputs;

/// A Service that is too large refuses connections on this many ports, and has no rows for the rest.
const MOST_REFUSING_PORTS: usize = 1_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Vip {
    Fixed(SocketAddr),
    /// A port on each node's own address with this index.
    Template {
        family: Family,
        index: usize,
        port: u16,
    },
}

impl fmt::Display for Vip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Fixed(address) => address.fmt(f),
            Self::Template {
                family,
                index,
                port,
            } => write!(f, "^{}:{port}", variable(family, index)),
        }
    }
}

impl Vip {
    /// A row with templates has no other VIPs, and only one family.
    pub fn template_family(self) -> Option<Family> {
        match self {
            Self::Fixed(_) => None,
            Self::Template { family, .. } => Some(family),
        }
    }
}

/// The content of one `Load_Balancer` row.
#[derive(Default)]
pub(super) struct Balancer {
    pub vips: BTreeMap<Vip, SmolStr>,
    pub keeps_client_address: bool,
    pub on_routers: bool,
    pub attached_to: Vec<SetKey>,
    /// Whether a change of endpoints can change which nodes it serves.
    pub moves: bool,
}

impl Balancer {
    /// The cluster IPs of a Service that is too large, with no backends.
    pub fn refusing(inputs: Inputs, service: &Service, protocol: Protocol) -> Option<Self> {
        let ports = service.ports.iter().take(MOST_REFUSING_PORTS);
        let mut vips = BTreeMap::new();
        for port in ports.filter(|port| port.protocol == protocol) {
            for ip in service.served_ips(&inputs.config.network) {
                let vip = Vip::Fixed(SocketAddr::new(ip, port.port));
                vips.insert(vip, SmolStr::default());
            }
        }
        (!vips.is_empty()).then(|| Self {
            vips,
            on_routers: true,
            ..Self::default()
        })
    }

    /// A row without backends skips SNAT too. The router would otherwise SNAT its own TCP reset or
    /// ICMP error, which the client then does not recognise.
    pub fn skips_snat(&self) -> bool {
        self.keeps_client_address || (self.on_routers && self.vips.values().all(SmolStr::is_empty))
    }

    /// Moves the VIPs without backends to a row of their own, if this row does not skip SNAT.
    pub fn split_off_empty_vips(&mut self) -> Option<Self> {
        if !self.on_routers || self.skips_snat() {
            return None;
        }
        let vips: BTreeMap<_, _> = self
            .vips
            .extract_if(.., |_, backends| backends.is_empty())
            .collect();
        (!vips.is_empty()).then(|| Self {
            vips,
            keeps_client_address: false,
            on_routers: true,
            attached_to: self.attached_to.clone(),
            moves: self.moves,
        })
    }
}
