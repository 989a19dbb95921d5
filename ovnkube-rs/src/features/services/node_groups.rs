//! The nodes of this zone as a Service's layout sees them, and the groups of them that share a row.

use std::net::IpAddr;

use smol_str::{SmolStr, format_smolstr};

use super::holders::Attachment;
use crate::config::GatewayMode;
use crate::net::Family;
use crate::objects::Node;
use crate::topology::Inputs;
use crate::topology::gateway::Gateway;

/// Nodes that share a load balancer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum NodeGroup<'a> {
    Node(&'a str),
    Zone(&'a str),
    Others,
}

impl NodeGroup<'_> {
    pub fn scope(&self, attachment: &str) -> SmolStr {
        match self {
            Self::Node(name) => format_smolstr!("node_{attachment}_{name}"),
            Self::Zone(name) => format_smolstr!("zone_{attachment}_{name}"),
            Self::Others => format_smolstr!("other_{attachment}"),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) struct ZoneNode<'a> {
    pub object: &'a Node,
    pub gateway: Option<Gateway<'a>>,
}

impl<'a> ZoneNode<'a> {
    pub fn new(inputs: Inputs<'a>, object: &'a Node) -> Self {
        let gateway = Gateway::of(inputs, object.name());
        Self { object, gateway }
    }

    pub fn name(&self) -> &'a str {
        self.object.name()
    }

    pub fn gateway_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.gateway
            .filter(|gateway| gateway.shares_host_address())
            .into_iter()
            .flat_map(Gateway::addresses)
            .map(|address| address.ip())
    }

    /// The addresses that its ports are on. Its gateway's is first, and so keeps its template
    /// variable when others come and go.
    pub fn addresses(&self, family: Family) -> Vec<IpAddr> {
        let mut all = Vec::from_iter(self.object.host_addresses.iter().flatten().copied());
        all.extend(self.gateway_ips());
        all.retain(|ip| Family::of(*ip) == family);
        all.sort_by_cached_key(|&ip| (!self.gateway_ips().any(|own| own == ip), ip));
        all.dedup();
        all
    }

    /// In local mode the host turns a node port into the cluster IP before its router sees it.
    pub fn balances_node_ports(&self, attachment: Attachment) -> bool {
        self.gateway.is_some_and(|gateway| {
            gateway.config.node_port
                && (attachment == Attachment::Switch || gateway.config.mode == GatewayMode::Shared)
        })
    }
}
