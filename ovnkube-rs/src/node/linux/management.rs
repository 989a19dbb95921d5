//! The management port: the host's own way into the pod network.

mod rules;

use ipnetwork::IpNetwork;
use ovnkube_ovsdb::{Condition, Datum};

use super::netlink::{KernelError, Link, Netlink, Route, set_sysctl};
use super::ovs::{Changes, INTEGRATION_BRIDGE, Rows};
use crate::config::Network;
use crate::net::{Family, Mac, Masquerade, Subnet};
use crate::ovn::names;

pub(super) const NAME: &str = "ovn-k8s-mp0";
pub(super) const NFT_TABLE: &str = "ovnkube-rs-management";

#[derive(Debug, Clone)]
pub(super) struct ManagementPort {
    pub network: Network,
    /// The node's subnets.
    pub subnets: Vec<IpNetwork>,
    pub mac: Mac,
    pub mtu: u32,
}

impl ManagementPort {
    pub fn plan(&self, node: &str, rows: Rows, changes: &mut Changes) {
        let logical_port = names::management_port(node);
        let (mac, mtu) = (self.mac.to_string(), i64::from(self.mtu));
        let mut columns = vec![
            ("type", Datum::from("internal")),
            ("mac", mac.as_str().into()),
            ("mtu_request", mtu.into()),
        ];
        let Some(current) = rows.interface(NAME) else {
            columns.push(("external_ids", Datum::map([("iface-id", logical_port)])));
            return changes.add_port(INTEGRATION_BRIDGE, NAME, Vec::new(), columns);
        };
        let row = [Condition::equal("name", NAME)];
        if current.kind != "internal"
            || current.mac != Some(mac)
            || current.mtu_request != Some(mtu)
        {
            changes.transaction.update("Interface", &row, columns);
        }
        let ids = [("iface-id", Some(logical_port.into()))];
        changes.set_keys(
            ("Interface", &row),
            "external_ids",
            &current.external_ids,
            &ids,
        );
    }

    /// Gives the link its addresses and routes, and takes away those of earlier subnets.
    pub fn configure(&self, netlink: &mut Netlink, link: &Link) -> Result<(), KernelError> {
        for subnet in &self.subnets {
            let (path, value) = match subnet.family() {
                Family::V4 => (format!("ipv4/conf/{NAME}/forwarding"), "1"),
                Family::V6 => (format!("ipv6/conf/{NAME}/disable_ipv6"), "0"),
            };
            set_sysctl(&path, value)?;
        }
        if !link.up {
            netlink.change_link(link, |link| link.up())?;
        }

        let wanted: Vec<_> = (self.subnets.iter())
            .map(|subnet| subnet.with_address(subnet.management_address()))
            .collect();
        let mut current = netlink.addresses()?;
        current.retain(|address| address.link == link.index && address.is_global());
        for stale in current.iter().filter(|it| !wanted.contains(&it.cidr)) {
            netlink.delete_address(link, stale.cidr)?;
        }
        for cidr in wanted {
            if !current.iter().any(|address| address.cidr == cidr) {
                netlink.add_address(link, cidr)?;
            }
        }

        // Pinned, so that no probe waits for ARP or ND through a busy ovn-controller.
        let routers = self.subnets.iter().map(|subnet| subnet.router_address());
        if let Some(mac) = Mac::of_port(routers.clone()) {
            for router in routers {
                netlink.set_neighbour(link, router, mac)?;
            }
        }

        let wanted = Vec::from_iter(self.routes(link));
        let mut current = netlink.routes()?;
        current.retain(|route| route.link == link.index);
        // Another program may have added routes through this port. Those stay, unless their next
        // hop is no longer in the node's subnets.
        for route in &current {
            let is_on_link = |hop| self.subnets.iter().any(|subnet| subnet.contains(hop));
            let is_ours = route.has_our_protocol_and_metric();
            if !route.gateway.is_none_or(is_on_link) || is_ours && !wanted.contains(route) {
                netlink.delete_route(route)?;
            }
        }
        for route in wanted.iter().filter(|route| !current.contains(route)) {
            netlink.set_route(route)?;
        }
        Ok(())
    }

    fn routes(&self, link: &Link) -> impl Iterator<Item = Route> {
        self.subnets.iter().flat_map(move |subnet| {
            let family = subnet.family();
            let local_policy = self
                .network
                .masquerade_address(family, Masquerade::LocalPolicy);
            (self.network.pod_ranges(family))
                // A range that equals the node's subnet already has the kernel's on-link route.
                .filter(move |range| range != subnet)
                .chain([local_policy.into()])
                .map(move |range| Route::new(range, link, Some(subnet.router_address())))
        })
    }
}
