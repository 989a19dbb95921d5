//! What a Service expands to, counted without expanding it. The number of nodes plays no part, so
//! every zone decides alike, and a node that joins has no Service refused.

use std::net::IpAddr;

use foldhash::HashMap;

use super::Service;
use crate::net::{Family, PerFamily, Protocol};
use crate::objects::EndpointSlice;
use crate::objects::limit::Limit;

pub(super) const FRONTENDS: Limit = Limit {
    most: 25_000,
    what: "frontends (ports times addresses)",
};
const SOURCE_RANGES: Limit = Limit {
    most: 100_000,
    what: "filters (source ranges times ports times load balancer addresses)",
};
const SLICES: Limit = Limit {
    most: 1_000_000,
    what: "look-ups (ports times EndpointSlices)",
};
const BACKENDS: Limit = Limit {
    most: 500_000,
    what: "backends (ports times addresses times endpoints)",
};
const BACKENDS_PER_NODE: Limit = Limit {
    most: 100_000,
    what: "backends on each node (of node ports, UDP, hints, hosts or a Local policy)",
};

impl Service {
    /// Why it gets no backends, if it is past a limit. Fewer endpoints never count as more, so an
    /// agent, which keeps only some, refuses no Service that the controller serves.
    pub fn refusal(
        &self,
        slices: &[&EndpointSlice],
        is_pod_address: impl Fn(IpAddr) -> bool,
    ) -> Option<String> {
        let limit = self.check_size(slices, is_pod_address).err()?;
        Some(format!(
            "it needs {limit}, so it gets no backends; split it into smaller Services"
        ))
    }

    fn check_size(
        &self,
        slices: &[&EndpointSlice],
        is_pod_address: impl Fn(IpAddr) -> bool,
    ) -> Result<(), &'static Limit> {
        let ports = self.ports.len();
        let outer = by_family(self.ingress_ips.iter().chain(&self.external_ips).copied());
        // A manifest has no cluster IP yet.
        let addresses = self.cluster_ips.len().max(1) + outer[Family::V4] + outer[Family::V6];
        FRONTENDS.check(ports * addresses)?;
        let ranges = self.source_ranges.as_ref().map_or(0, Vec::len);
        SOURCE_RANGES.check(ranges * ports * self.ingress_ips.len())?;
        let slices = slices.iter().filter(|slice| !slice.endpoints.is_empty());
        let sizes = Vec::from_iter(
            slices.map(|slice| (slice, by_family(slice.endpoints.iter().map(|it| it.ip)))),
        );
        SLICES.check(ports * sizes.len())?;

        let endpoints = || sizes.iter().flat_map(|(slice, _)| &slice.endpoints);
        let hinted = endpoints().any(|it| !it.for_nodes.is_empty() || !it.for_zones.is_empty());
        let on_hosts = endpoints().any(|it| !is_pod_address(it.ip));
        let mut on_node = HashMap::<_, usize>::default();
        if self.internal_local || self.external_local {
            for endpoint in endpoints().filter(|it| !it.node.is_empty()) {
                let place = (&endpoint.node, Family::of(endpoint.ip));
                *on_node.entry(place).or_default() += 1;
            }
        }
        let busiest = on_node.into_values().max().unwrap_or(1);

        let has = |family: &Family| match self.cluster_ips.as_slice() {
            [] => *family == Family::V4,
            ips => ips.iter().any(|&ip| Family::of(ip) == *family),
        };
        let (mut total, mut per_node) = (0, 0);
        for family in Family::ALL.into_iter().filter(has) {
            for port in &self.ports {
                let serving = sizes.iter().filter(|it| it.0.target_port(port).is_some());
                let all = serving.map(|it| it.1[family]).sum::<usize>().max(1);
                let local = all.min(busiest);
                // Hints give nodes rows of their own, and every agent tracks every UDP backend.
                let repeated = hinted || port.protocol == Protocol::Udp;
                let for_cluster_ip = if repeated || on_hosts {
                    all
                } else {
                    local * usize::from(self.internal_local)
                };
                let for_outer_ip = if self.external_local && !repeated {
                    local
                } else {
                    all * usize::from(repeated || on_hosts)
                };
                let for_node_port = all * usize::from(port.node_port.is_some());
                total += all * (1 + outer[family]) + for_node_port;
                per_node += for_cluster_ip + for_outer_ip * outer[family] + for_node_port;
            }
        }
        BACKENDS.check(total)?;
        BACKENDS_PER_NODE.check(per_node)
    }
}

fn by_family(addresses: impl Iterator<Item = IpAddr>) -> PerFamily<usize> {
    let mut counts = PerFamily::<usize>::default();
    addresses.for_each(|address| counts[Family::of(address)] += 1);
    counts
}
