//! One load balancer of a Service, before it becomes a row.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use smol_str::SmolStr;

use crate::net::Protocol;
use crate::objects::Service;
use crate::ovn::rows::SetKey;
use crate::topology::Inputs;

/// A Service that is too large refuses connections on this many ports, and has no rows for the rest.
const MOST_REFUSING_PORTS: usize = 1_000;

/// The content of one `Load_Balancer` row.
#[derive(Default)]
pub(super) struct Balancer {
    pub vips: BTreeMap<SocketAddr, SmolStr>,
    pub keeps_client_address: bool,
    pub on_routers: bool,
    pub attached_to: Vec<SetKey>,
}

impl Balancer {
    /// The cluster IPs of a Service that is too large, with no backends.
    pub fn refusing(inputs: Inputs, service: &Service, protocol: Protocol) -> Option<Self> {
        let ports = service.ports.iter().take(MOST_REFUSING_PORTS);
        let mut vips = BTreeMap::new();
        for port in ports.filter(|port| port.protocol == protocol) {
            for ip in service.served_ips(&inputs.config.network) {
                vips.insert(SocketAddr::new(ip, port.port), SmolStr::default());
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
        })
    }
}
