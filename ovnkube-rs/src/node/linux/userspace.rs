//! What OVS's userspace datapath needs and the kernel's does not.
//!
//! It reads a copy of each frame from its ports, and the host's stack still gets the original.

use std::collections::BTreeSet;

use super::gateway;
use super::netlink::{KernelError, Link, Netlink, set_sysctl};
use super::nftables::{self, Table, quoted};
use super::ovs::Rows;

const FILTER_TABLE: &str = "ovnkube-rs-uplinks";

/// Stops the host's stack from answering a pod directly on its veth, which would bypass OVN.
pub(super) fn ignore_on_host(netlink: &mut Netlink, veth: &Link) -> Result<(), KernelError> {
    // No source passes the reverse path check on an interface that has no address.
    set_sysctl(&format!("ipv4/conf/{}/rp_filter", veth.name), "1")?;
    match set_sysctl(&format!("ipv6/conf/{}/disable_ipv6", veth.name), "1") {
        // A host without IPv6 has no such file.
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    netlink.change_link(veth, |link| link.arp(false))
}

/// Drops what a bridge's uplinks receive once OVS has its copy. Otherwise the host sees each
/// frame twice, and resets the connections that OVN has translated to the host's address.
pub(super) struct UplinkFilter(pub Table);

impl UplinkFilter {
    pub fn new() -> Result<Self, KernelError> {
        Table::new("netdev", FILTER_TABLE).map(Self)
    }

    pub async fn remove() -> Result<(), KernelError> {
        nftables::remove("netdev", FILTER_TABLE).await
    }

    pub async fn ensure(&mut self, uplinks: &[String]) -> Result<(), KernelError> {
        let devices = BTreeSet::from_iter(uplinks)
            .into_iter()
            .filter_map(|name| quoted(name));
        let chains = devices.enumerate().map(|(index, device)| {
            let hook = format!("type filter hook ingress device {device} priority 0; policy drop;");
            format!("chain uplink{index} {{ {hook} }}\n")
        });
        self.0.ensure(&chains.collect::<String>().into()).await
    }
}

/// The physical ports of the bridge `name`; `None` if there is no such bridge.
pub(super) fn uplinks(rows: Rows, name: &str) -> Option<Vec<String>> {
    let devices = (rows.interfaces_of(rows.bridge(name)?))
        .filter(|interface| matches!(interface.kind.as_str(), "" | "system"))
        .filter(|interface| interface.ofport.is_some_and(|number| number > 0));
    Some(devices.map(|interface| interface.name.clone()).collect())
}

/// The physical ports of the gateway bridge, once the host's addresses are on that bridge. Until
/// then the host needs what they receive.
pub(super) fn gateway_uplinks(
    rows: Rows,
    has_address: impl Fn(&str) -> bool,
) -> Option<Vec<String>> {
    let name = gateway::mapped_bridge(rows)?;
    let mut interfaces = rows.interfaces_of(rows.bridge(&name)?);
    let is_in_use = interfaces.any(|it| it.kind == "internal" && has_address(&it.name));
    uplinks(rows, &name).filter(|_| is_in_use)
}
