//! The veth pair between a pod and the host, and what is set up inside the pod.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use ovnkube_cni::{Attachment, Expected};
use sha2::{Digest, Sha256};

use super::port::PodPort;
use crate::net::Family;
use crate::node::linux::netlink::{KernelError, Link, Namespace, Netlink, Route, Veth};
use crate::node::linux::userspace;
use crate::objects::annotations::PodNetwork;

const NAME_LENGTH: usize = 15;

/// The name of the veth's host end. For a 64-digit container id it is the name that Go ovnkube
/// uses, so that Go's DEL finds it. Other ids may share a prefix, so they are hashed.
pub(super) fn name(attachment: &Attachment) -> String {
    let Attachment {
        container,
        interface,
        ..
    } = attachment;
    let mut name = container.clone();
    if interface != "eth0" || container.len() != 64 || !is_hexadecimal(container) {
        let digest = Sha256::digest(format!("{container}/{interface}"));
        name = digest.iter().map(|byte| format!("{byte:02x}")).collect();
    }
    name.truncate(NAME_LENGTH);
    name
}

/// Whether a link is named like a pod's veth and belongs to no bridge, bond or kernel datapath.
pub(super) fn is_unattached(link: &Link) -> bool {
    let named_by_us = link.name.len() == NAME_LENGTH && is_hexadecimal(&link.name);
    link.is_veth && named_by_us && link.controller.is_none()
}

fn is_hexadecimal(text: &str) -> bool {
    text.bytes()
        .all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'))
}

/// The token bucket's burst: a tenth of a second of traffic, and at least one jumbo frame.
pub(super) fn burst_bytes(bits_per_second: u64) -> u32 {
    (bits_per_second / 80).clamp(16 << 10, 64 << 20) as u32
}

/// The pod's routes, the default ones last, as a destination and a next hop.
pub(super) fn routes(network: &PodNetwork) -> impl Iterator<Item = (IpNetwork, Option<IpAddr>)> {
    let listed = network
        .routes
        .iter()
        .map(|it| (it.destination, it.next_hop));
    let gateways = network.gateways.iter();
    listed.chain(gateways.map(|ip| (Route::default_destination(Family::of(*ip)), Some(*ip))))
}

pub(super) struct VethSpec {
    pub name: String,
    pub inner_name: String,
    pub network: PodNetwork,
    pub mtu: u32,
    /// In bits a second; zero is no limit.
    pub egress_limit: u64,
    pub userspace: bool,
}

impl VethSpec {
    /// Creates and configures the veth pair, and removes it again on failure. An interface that
    /// already has one of the names is left alone.
    pub fn create(&self, host: &mut Netlink, namespace: &Namespace) -> Result<(), KernelError> {
        host.add_veth(&Veth {
            name: &self.name,
            mtu: self.mtu,
            peer_name: &self.inner_name,
            peer_mac: self.network.mac,
            peer_namespace: namespace,
        })?;
        let link = host.existing_link(&self.name)?;
        let configured = (self.configure_host(host, &link))
            .and_then(|()| namespace.enter(|pod| self.configure_pod(pod)));
        if configured.is_err() {
            host.delete_link(&link)?;
        }
        configured
    }

    fn configure_host(&self, host: &mut Netlink, link: &Link) -> Result<(), KernelError> {
        if self.userspace {
            userspace::ignore_on_host(host, link)?;
        }
        host.change_link(link, |link| link.up())
    }

    fn configure_pod(&self, pod: &mut Netlink) -> Result<(), KernelError> {
        let link = pod.existing_link(&self.inner_name)?;
        if self.userspace {
            // The userspace datapath would forward packets whose checksum was left for hardware to
            // fill in.
            link.disable_checksum_offload()?;
        }
        if self.egress_limit > 0 {
            let burst = burst_bytes(self.egress_limit);
            pod.limit_rate(&link, self.egress_limit.div_ceil(8), burst)?;
        }
        pod.change_link(&link, |link| link.up())?;
        for address in &self.network.addresses {
            pod.add_address(&link, *address)?;
        }
        // If a cluster range equals the pod's own subnet, the connected route covers it already.
        let is_own = |range: &IpNetwork| {
            let mut addresses = self.network.addresses.iter();
            addresses.any(|own| own.network() == range.network() && own.prefix() == range.prefix())
        };
        routes(&self.network)
            .filter(|(destination, _)| !is_own(destination))
            .try_for_each(|(destination, hop)| pod.set_route(&Route::new(destination, &link, hop)))
    }
}

pub(super) fn delete(host: &mut Netlink, name: &str) -> Result<(), KernelError> {
    let veth = host.link(name)?.filter(|link| link.is_veth);
    veth.map_or(Ok(()), |veth| host.delete_link(&veth))
}

/// For CHECK: describes the first difference from what ADD set up, worded to follow the
/// attachment's name.
pub(super) fn find_fault(
    host: &mut Netlink,
    namespace: &Namespace,
    port: &PodPort,
    expected: &Expected,
) -> Result<Option<String>, KernelError> {
    if !host.link(&port.name)?.is_some_and(|link| link.up) {
        return Ok(Some(format!("has no running host end {}", port.name)));
    }
    namespace.enter(|pod| {
        let Some(link) = pod.link(&port.attachment.interface)?.filter(|it| it.up) else {
            return Ok(Some("is missing or down".to_owned()));
        };
        if let Some(mac) = port.mac.filter(|mac| link.mac != Some(*mac)) {
            return Ok(Some(format!("no longer has MAC {mac}")));
        }
        let held = pod.addresses()?;
        let mut addresses = port.addresses.iter().chain(&expected.addresses);
        let is_held = |cidr| (held.iter()).any(|it| it.link == link.index && it.cidr == cidr);
        if let Some(lost) = addresses.find(|cidr| !is_held(**cidr)) {
            return Ok(Some(format!("lacks address {lost}")));
        }
        let messages = pod.route_messages()?;
        let routes: Vec<_> = messages.iter().filter_map(Route::read).collect();
        let is_routed = |range| routes.iter().any(|route| route.destination == range);
        let lost = expected.routes.iter().find(|range| !is_routed(**range));
        Ok(lost.map(|lost| format!("lacks its route to {lost}")))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_real_sandbox_gets_the_name_that_go_ovnkube_gives_it() {
        let id = "0123456789abcdef".repeat(4);
        assert_eq!(name(&Attachment::new(id, "eth0")), "0123456789abcde");
    }

    #[test]
    fn ids_with_a_common_start_get_distinct_names() {
        let real = "ab".repeat(32);
        let names = [
            (real.as_str(), "eth0"),
            (real.as_str(), "net1"),
            ("a-rather-long-sandbox-1", "eth0"),
            ("a-rather-long-sandbox-2", "eth0"),
            ("lo", "eth0"),
        ]
        .map(|(container, interface)| name(&Attachment::new(container, interface)));
        assert!(names.iter().all(|it| it.len() == 15 && is_hexadecimal(it)));
        assert_eq!(HashSet::from(names).len(), 5);
    }
}
