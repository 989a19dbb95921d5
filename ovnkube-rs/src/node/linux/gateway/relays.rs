//! How a shared gateway's host passes a client from outside to a pod.
//!
//! A pod answers such a client through the gateway router, so the call must come that way too, or the
//! answer would miss the host's NAT. The host sends it into the bridge, to a port of an address that
//! nobody holds, and the bridge puts the pod in its place. The client keeps its address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use super::service_rules::{Forwarding, ServiceRules};
use crate::config::{Config, GatewayMode};
use crate::net::{Family, Masquerade, Protocol, numeric};

/// The relay address for each pod address and port.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Relays(BTreeMap<(Protocol, SocketAddr), SocketAddr>);

impl Relays {
    pub fn new(config: &Config, service_rules: &ServiceRules) -> Self {
        if config.gateway.mode != Some(GatewayMode::Shared) {
            return Self::default();
        }
        let network = &config.network;
        let external = (service_rules.iter())
            .filter(|(_, it)| !matches!(it.forwarding, Forwarding::InternalLocal(_)));
        let targets = external.flat_map(|(frontend, service_rule)| {
            let pods = service_rule
                .forwarding
                .targets()
                .filter(|it| network.is_pod_address(it.ip()));
            pods.map(|pod| (frontend.protocol, pod))
        });
        let (mut relays, mut taken) = (BTreeMap::new(), BTreeSet::new());
        for (protocol, pod) in BTreeSet::from_iter(targets) {
            let ip = network.masquerade_address(Family::of(pod.ip()), Masquerade::Relay);
            // The relay's port is derived from the target, so it seldom changes when other relays
            // come and go.
            let first = (numeric(pod.ip()) as u16)
                .wrapping_mul(251)
                .wrapping_add(pod.port());
            let mut ports = (first..=u16::MAX).chain(0..first).filter(|&port| port != 0);
            if let Some(port) = ports.find(|&port| taken.insert((protocol, ip, port))) {
                relays.insert((protocol, pod), SocketAddr::new(ip, port));
            }
        }
        Self(relays)
    }

    /// The address to which the host DNATs an external client's connection to `target`.
    pub fn towards(&self, protocol: Protocol, target: SocketAddr) -> SocketAddr {
        self.0.get(&(protocol, target)).copied().unwrap_or(target)
    }

    /// Each relay's protocol and address, and its pod.
    pub fn iter(&self) -> impl Iterator<Item = (Protocol, SocketAddr, SocketAddr)> {
        (self.0.iter()).map(|(&(protocol, pod), &relay)| (protocol, relay, pod))
    }
}
