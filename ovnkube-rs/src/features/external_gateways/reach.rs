//! Which next hops a node's gateway router can send to.

use std::net::IpAddr;

use crate::config::Config;
use crate::net::{Family, Subnet};
use crate::objects::Node;
use crate::objects::annotations::GatewayConfig;
use crate::objects::external_route::Hops;
use crate::ovn::release::OvnRelease;

/// A node whose gateway router is on the outside network, or sends there through its host.
#[derive(Clone, Copy)]
pub(super) struct Reach<'a> {
    node: &'a Node,
    gateway: &'a GatewayConfig,
    config: &'a Config,
}

impl<'a> Reach<'a> {
    /// Fails with the reason why the node can use no hop at all.
    pub fn of(node: &'a Node, config: &'a Config, ovn: OvnRelease) -> Result<Self, String> {
        let name = node.name();
        let gateway = node.gateway_config().ok_or_else(|| {
            format!("node {name} has no gateway; give its agent a --gateway-mode")
        })?;
        if config.egress.shows_pods_to_gateways && !ovn.has_conditional_nat() {
            return Err("--disable-snat-multiple-gws needs OVN 24.09 or later".to_owned());
        }
        Ok(Self {
            node,
            gateway,
            config,
        })
    }

    /// Without one, the router has addresses in the masquerade subnet, and the host delivers to hops.
    pub fn has_uplink(self) -> bool {
        let masquerade = &self.config.network.masquerade;
        !(self.gateway.addresses.iter()).any(|it| masquerade[it.family()].contains(it.ip()))
    }

    /// The hops that the router can send to, each with whether BFD watches it.
    pub fn usable(self, hops: &Hops, family: Family) -> impl Iterator<Item = (IpAddr, bool)> {
        (hops.of_family(family)).filter(move |&(hop, _)| self.is_on_link(hop) && !self.is_own(hop))
    }

    /// The source of what the router translates.
    pub fn address(self, family: Family) -> Option<IpAddr> {
        let mut addresses = self.gateway.addresses.iter();
        Some(addresses.find(|it| it.family() == family)?.ip())
    }

    /// A gateway pod on the node itself is no problem while another hop is left.
    pub fn problem(self, hops: &Hops) -> Option<String> {
        let name = self.node.name();
        self.config.network.families().find_map(|family| {
            let mut all = hops.of_family(family).map(|(hop, _)| hop);
            if let Some(hop) = all.find(|&hop| !self.is_on_link(hop) && !self.is_own(hop)) {
                let links = match self.has_uplink() {
                    true => "its gateway interface",
                    false => "any of its interfaces",
                };
                return Some(format!(
                    "node {name} leaves out next hop {hop}, which is not in the subnet of {links}"
                ));
            }
            let (hop, _) = hops.of_family(family).next()?;
            self.usable(hops, family).next().is_none().then(|| {
                format!("node {name} has no next hop but its own address {hop}; add another")
            })
        })
    }

    /// A cloud may give a node a /32, and a default next hop beside it. Without an uplink only the
    /// host's routes then show its neighbours, so the agent decides.
    fn is_on_link(self, hop: IpAddr) -> bool {
        if !self.has_uplink() {
            return self.node.host_cidrs.iter().any(|it| {
                let is_single = it.last_offset() == 0 && it.family() == Family::of(hop);
                it.contains(hop) || (is_single && self.node.internal_ips.contains(&it.ip()))
            });
        }
        self.gateway.addresses.iter().any(|it| it.contains(hop))
            || self.gateway.next_hops.contains(&hop)
    }

    /// The host shares the router's MAC, so the router cannot send to it as to a neighbour.
    fn is_own(self, hop: IpAddr) -> bool {
        self.address(Family::of(hop)) == Some(hop)
            || self
                .node
                .host_addresses
                .iter()
                .flatten()
                .any(|it| *it == hop)
    }
}
