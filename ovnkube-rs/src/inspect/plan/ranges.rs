//! The ranges that the objects imply, for `plan` without the controller's flags.

use std::net::IpAddr;

use ipnetwork::IpNetwork;

use crate::config::{Config, FoundRanges, Origin};
use crate::net::{Family, Subnet};
use crate::objects::cluster::Cluster;

/// Adds the ranges that `found` lacks, and returns a note on each.
pub(super) fn complete(found: &mut FoundRanges, cluster: &Cluster, config: &Config) -> Vec<String> {
    let implied = implied(cluster, config);
    let mut notes = Vec::new();
    for (flag, known, implied) in [
        ("--cluster-subnets", &mut found.pods, implied.pods),
        ("--k8s-service-cidrs", &mut found.services, implied.services),
    ] {
        if let (None, Some(Origin { ranges, source })) = (&*known, &implied) {
            notes.push(format!("{flag} is taken to be {ranges}, from {source}."));
            *known = implied;
        }
    }
    notes
}

/// Supplies a range only where no setting gives it, and the default does not hold the objects.
fn implied(cluster: &Cluster, config: &Config) -> FoundRanges {
    let network = &config.network;
    let nodes = cluster.nodes.iter();
    let subnets = Vec::from_iter(nodes.flat_map(|node| node.subnets.iter().flatten().copied()));
    let mut found = FoundRanges::default();
    let mut families = Vec::from_iter(network.families());
    if config.defaulted.cluster_subnets && !subnets.iter().all(|it| network.is_pod_address(it.ip()))
    {
        let ranges = Family::ALL.into_iter().filter_map(|family| {
            let own = subnets.iter().filter(|it| it.family() == family);
            let prefix = own.clone().next()?.prefix();
            // It leaves room for nodes that have no subnet yet.
            let range = covering(own.map(IpNetwork::ip), prefix.saturating_sub(4))?;
            Some((family, format!("{range}/{prefix}")))
        });
        let (in_use, ranges): (_, Vec<_>) = ranges.unzip();
        families = in_use;
        found.pods = Origin::new(ranges.join(","), "the Nodes' subnets".to_owned());
    }

    let services = cluster.services.iter();
    let mut ips = Vec::from_iter(services.flat_map(|it| it.cluster_ips.iter().copied()));
    ips.retain(|ip| families.contains(&Family::of(*ip)));
    let is_served = |ip: &IpAddr| network.service_cidrs.iter().any(|it| it.contains(*ip));
    if config.defaulted.service_cidrs && !ips.iter().all(is_served) {
        let ranges = families.iter().filter_map(|&family| {
            let own = ips.iter().copied().filter(|ip| Family::of(*ip) == family);
            Some(covering(own, family.pick(24, 112))?.to_string())
        });
        let ranges = Vec::from_iter(ranges).join(",");
        found.services = Origin::new(ranges, "the Services' cluster IPs".to_owned());
    }
    found
}

/// The smallest range that holds all of `ips`, and whose prefix is at most `longest`.
fn covering(mut ips: impl Iterator<Item = IpAddr> + Clone, longest: u8) -> Option<IpNetwork> {
    let first = ips.next()?;
    let ranges = (0..=longest).rev();
    let mut ranges = ranges.filter_map(|prefix| IpNetwork::new(first, prefix).ok());
    let range = ranges.find(|range| ips.clone().all(|ip| range.contains(ip)));
    range.map(Subnet::truncated)
}
