//! Which link each egress address belongs on, and the changes that put it there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use tracing::info;

use crate::node::linux::netlink::{Address, KernelError, Link, Netlink};
use crate::node::linux::ovs::Ovs;
use crate::node::linux::userspace;
use crate::objects::Node;
use crate::objects::egress_node::EgressPath;
use crate::report::Report;

pub(super) struct Inputs {
    pub node: Option<Arc<Node>>,
    pub held: BTreeSet<IpAddr>,
    /// What the Node's annotations list, until those addresses have been marked.
    pub recorded: Option<BTreeSet<IpAddr>>,
    pub dead_links: BTreeSet<u32>,
    pub ovs: Ovs,
}

pub(super) struct Place {
    pub link: Link,
    pub path: EgressPath,
}

#[derive(Default)]
pub(super) struct Layout {
    pub wanted: BTreeMap<IpAddr, Place>,
    /// Those of `wanted` that are not on their links yet, or not with our settings.
    pub missing: Vec<IpAddr>,
    /// The names of the links that should carry egress traffic and have no carrier, by index.
    pub dead_links: BTreeMap<u32, String>,
    pub problems: BTreeSet<String>,
}

impl Inputs {
    /// Removes the egress addresses that are not wanted where they are, and says what is left to do.
    pub fn remove_stale(self, netlink: &mut Netlink) -> Result<Layout, KernelError> {
        let (own, present) = read_addresses(netlink, &self.recorded.unwrap_or_default())?;
        let own = Vec::from_iter(own.iter().map(|it| (it.link, it.cidr)));
        let (mut layout, mut links) = (Layout::default(), BTreeMap::new());
        let mut link_at = |netlink: &mut Netlink, index| match links.get(&index) {
            Some(known) => Ok(Option::clone(known)),
            None => (netlink.link_at(index)).inspect(|it| drop(links.insert(index, it.clone()))),
        };
        for &address in &self.held {
            let node = self.node.as_deref();
            match node.map_or(Ok(None), |node| choose_link(node, &own, address)) {
                Ok(Some((index, path))) => {
                    let place = link_at(netlink, index)?.map(|link| Place { link, path });
                    layout.wanted.extend(place.map(|place| (address, place)));
                }
                Ok(None) => {}
                Err(problem) => _ = layout.problems.insert(problem),
            }
        }

        let mut in_place = BTreeSet::new();
        for address in &present {
            let place = layout.wanted.get(&address.cidr.ip());
            if place.is_none_or(|place| place.link.index != address.link) {
                remove(netlink, address)?;
            } else if address.has_egress_metric() {
                in_place.insert(address.cidr.ip());
            }
        }
        let missing = layout.wanted.keys().filter(|it| !in_place.contains(it));
        layout.missing = missing.copied().collect();

        let mut in_use = self.dead_links;
        in_use.retain(|index| own.iter().any(|(link, _)| link == index));
        in_use.extend(layout.wanted.values().map(|place| place.link.index));
        for index in in_use {
            if let Some(link) = link_at(netlink, index)?
                && !has_carrier(netlink, &self.ovs, &link.name)?
            {
                layout.dead_links.insert(index, link.name);
            }
        }
        Ok(layout)
    }
}

impl Layout {
    /// An address that the kernel refuses becomes a problem, and is no longer wanted.
    pub fn add_missing(&mut self, netlink: &mut Netlink) {
        for address in std::mem::take(&mut self.missing) {
            let Some(Place { link, .. }) = self.wanted.get(&address) else {
                continue;
            };
            match netlink.add_egress_address(link, address) {
                Ok(()) => info!("holding egress address {address} on {}", link.name),
                Err(error) => {
                    self.problems.insert(Report(&error).to_string());
                    self.wanted.remove(&address);
                }
            }
        }
    }
}

/// The index of the link for `address`, given the host's `own` addresses with their links. `None`
/// if the Node says that it cannot hold the address, which the cluster manager then takes away.
fn choose_link(
    node: &Node,
    own: &[(u32, IpNetwork)],
    address: IpAddr,
) -> Result<Option<(u32, EgressPath)>, String> {
    let Some((subnet, path)) = node.egress_subnet(address).zip(node.egress_path(address)) else {
        return Ok(None);
    };
    if own.iter().any(|(_, cidr)| cidr.ip() == address) {
        return Err(format!(
            "egress address {address} is one of this host's own; give its EgressIP another"
        ));
    }
    let shared = node.gateway_config().map_or(&[][..], |it| &it.addresses);
    let in_subnet = own.iter().filter(|(_, cidr)| subnet.contains(cidr.ip()));
    let best = in_subnet.min_by_key(|(_, cidr)| {
        let is_shared = shared.iter().any(|it| it.ip() == cidr.ip());
        (!is_shared, *cidr != subnet)
    });
    match best {
        Some(&(index, _)) => Ok(Some((index, path))),
        None => Err(format!(
            "cannot hold egress address {address}, since no interface has an address in {subnet}"
        )),
    }
}

/// A bridge's own interface always has a carrier, so one of its uplinks must have one too.
fn has_carrier(netlink: &mut Netlink, ovs: &Ovs, name: &str) -> Result<bool, KernelError> {
    let uplinks = ovs.read(|rows| userspace::uplinks(rows, &rows.bridge_of(name)?.name));
    let uplinks = uplinks.unwrap_or_default();
    let mut has_uplink = uplinks.is_empty();
    for uplink in &uplinks {
        has_uplink |= netlink.has_carrier(uplink)?;
    }
    Ok(has_uplink && netlink.has_carrier(name)?)
}

/// The host's own global addresses, and its egress addresses.
pub(super) fn read_addresses(
    netlink: &mut Netlink,
    recorded: &BTreeSet<IpAddr>,
) -> Result<(Vec<Address>, Vec<Address>), KernelError> {
    let global = netlink.addresses()?.into_iter().filter(Address::is_global);
    let (mut egress, own): (Vec<_>, _) = global.partition(|it| is_recorded(it, recorded));
    egress.extend(netlink.egress_addresses()?);
    Ok((own, egress))
}

pub(super) fn is_recorded(address: &Address, recorded: &BTreeSet<IpAddr>) -> bool {
    address.is_single() && recorded.contains(&address.cidr.ip())
}

pub(super) fn remove(netlink: &mut Netlink, address: &Address) -> Result<(), KernelError> {
    if let Some(link) = netlink.link_at(address.link)? {
        netlink.delete_address(&link, address.cidr)?;
        let ip = address.cidr.ip();
        info!("removed egress address {ip} from {}", link.name);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_address_goes_to_the_link_of_its_subnet_unless_the_host_has_it() {
        let own = [
            (2, "172.18.0.5/24"),
            (3, "172.18.0.11/24"),
            (4, "172.19.0.11/16"),
            (5, "172.19.1.11/24"),
        ];
        let cidrs = Vec::from_iter(own.iter().map(|it| it.1).chain(["172.20.0.11/24"]));
        let gateway = json!({"default": {
            "mode": "shared",
            "bridge-id": "br-ex",
            "interface-id": "br-ex_n1",
            "mac-address": "02:00:00:00:00:01",
            "ip-addresses": ["172.18.0.11/24"],
            "next-hops": ["172.18.0.1"],
        }});
        let node: Node = from_value(json!({"metadata": {
            "name": "n1",
            "labels": {"k8s.ovn.org/egress-assignable": ""},
            "annotations": {
                "k8s.ovn.org/host-cidrs": json!(cidrs).to_string(),
                "k8s.ovn.org/l3-gateway-config": gateway.to_string(),
            },
        }}))
        .unwrap();
        let own = own.map(|(link, cidr)| (link, cidr.parse().unwrap()));
        let choose = |address: &str| choose_link(&node, &own, address.parse().unwrap());
        assert_eq!(choose("172.18.0.99"), Ok(Some((3, EgressPath::Router))));
        assert_eq!(choose("172.19.0.99"), Ok(Some((4, EgressPath::Host))));
        assert_eq!(choose("172.19.1.99"), Ok(Some((5, EgressPath::Host))));
        assert_eq!(choose("192.0.2.1"), Ok(None));
        assert!(choose("172.18.0.5").unwrap_err().contains("host's own"));
        assert!(choose("172.20.0.99").unwrap_err().contains("no interface"));
    }
}
