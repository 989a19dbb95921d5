//! Decides which addresses a pod verifiably owns. Its annotation alone is not trusted, since the
//! pod's author can write it, and a pod that is restored from a backup brings an outdated one.

use std::net::IpAddr;

use super::Assignment;
use crate::ipam::ExistingPort;
use crate::net::Mac;
use crate::objects::{Pod, PodAddresses};

/// Where two pods have proof of one address, the first in this order keeps it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Precedence {
    HasPort,
    Running,
    New,
}

pub(super) struct AddressEvidence<'a> {
    pod: &'a Pod,
    /// What this controller has given the pod so far.
    previous: Option<Assignment>,
    /// What the logical port with the pod's name holds, if it is this pod's port.
    port: Option<Assignment>,
    management_mac: Option<Mac>,
}

impl<'a> AddressEvidence<'a> {
    pub fn new(
        pod: &'a Pod,
        previous: Option<Assignment>,
        port: Option<ExistingPort>,
        management_mac: Option<Mac>,
    ) -> Self {
        let own_port = port.filter(|port| match &port.pod_uid {
            Some(uid) => *uid == pod.revision.uid,
            None => pod.annotated_addresses() == Some(&port.addresses),
        });
        Self {
            pod,
            previous,
            port: own_port.map(|port| Assignment {
                addresses: port.addresses,
                port_bears_uid: port.pod_uid.is_some(),
            }),
            management_mac,
        }
    }

    /// The addresses that the pod's status proves to be its own: those in our condition, or those
    /// that kubelet reports if the annotation has the same.
    pub fn record(&self) -> Option<(Precedence, Assignment)> {
        let running = &self.pod.running_ips;
        let addresses = match self.pod.assigned_addresses() {
            Some(assigned) => assigned.clone(),
            None if self.pod.annotated_addresses()?.has_ips(running) => self.with_mac(running)?,
            None => return None,
        };
        let precedence = match self.find_earlier(&addresses) {
            Some(_) => Precedence::HasPort,
            None if running.is_empty() => Precedence::New,
            None => Precedence::Running,
        };
        Some((precedence, self.assignment(addresses)))
    }

    /// The addresses to try for a pod that has none recorded, in order of preference.
    pub fn candidates(&self) -> impl Iterator<Item = Assignment> {
        let earlier = self.earlier().map(|it| &it.addresses.ips);
        let lists = [&self.pod.running_ips].into_iter().chain(earlier);
        lists.filter_map(|ips| Some(self.assignment(self.with_mac(ips)?)))
    }

    fn earlier(&self) -> impl Iterator<Item = &Assignment> {
        self.previous.iter().chain(&self.port)
    }

    fn find_earlier(&self, addresses: &PodAddresses) -> Option<&Assignment> {
        self.earlier().find(|it| it.addresses == *addresses)
    }

    fn assignment(&self, addresses: PodAddresses) -> Assignment {
        Assignment {
            port_bears_uid: self
                .find_earlier(&addresses)
                .is_none_or(|it| it.port_bears_uid),
            addresses,
        }
    }

    /// Pairs `ips` with the MAC that the pod is known to use, or else a derived one. Kubelet
    /// reports no MAC, and old releases of Go ovnkube did not derive it from the address. Returns
    /// `None` unless `ips` is one address, or one of each family.
    fn with_mac(&self, ips: &[IpAddr]) -> Option<PodAddresses> {
        match ips {
            [_] => {}
            [first, second] if first.is_ipv4() != second.is_ipv4() => {}
            _ => return None,
        }
        let earlier = self.earlier().map(|it| &it.addresses);
        let mut seen = earlier.chain(self.pod.annotated_addresses());
        let found = seen.find(|it| it.has_ips(ips) && self.has_safe_mac(it));
        found.cloned().or_else(|| PodAddresses::derived(ips))
    }

    /// Whether the MAC is unicast and cannot collide with the router's, the management port's or
    /// another pod's derived MAC.
    fn has_safe_mac(&self, PodAddresses { ips, mac }: &PodAddresses) -> bool {
        match mac.0 {
            [0x0a, 0x58, ..] => ips.iter().any(|&ip| Mac::derived_from(ip) == *mac),
            [first, ..] => first & 1 == 0 && Some(*mac) != self.management_mac,
        }
    }
}
