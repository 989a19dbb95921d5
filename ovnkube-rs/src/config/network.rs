//! Reads the address ranges, and checks them against each other.

use std::net::Ipv4Addr;

use ipnetwork::IpNetwork;

use super::parse::{self, Parsed};
use super::setting::Setting;
use super::sources::Sources;
use super::{ClusterSubnet, ConfigError, Network, table};
use crate::config::GLOBAL_ZONE;
use crate::net::{Family, PerFamily, Subnet};

const JOIN: PerFamily<&Setting> = PerFamily {
    v4: table::V4_JOIN,
    v6: table::V6_JOIN,
};
const MASQUERADE: PerFamily<&Setting> = PerFamily {
    v4: table::V4_MASQUERADE,
    v6: table::V6_MASQUERADE,
};
const TRANSIT: PerFamily<&Setting> = PerFamily {
    v4: table::V4_TRANSIT,
    v6: table::V6_TRANSIT,
};
const FROM_CLUSTER: [&Setting; 2] = [table::CLUSTER_SUBNETS, table::SERVICE_CIDRS];
/// The smallest subnet has eight addresses. Fewer cannot hold the masquerade addresses, or a node's
/// own addresses and one pod's.
const MIN_HOST_BITS: u8 = 3;

pub(super) fn read(sources: &Sources) -> Result<Network, ConfigError> {
    let internal = |settings: PerFamily<&Setting>| {
        let range = |family| sources.get(settings[family], |text| internal_range(text, family));
        Ok::<_, ConfigError>(PerFamily {
            v4: range(Family::V4)?,
            v6: range(Family::V6)?,
        })
    };
    let cluster_subnets = sources.get(table::CLUSTER_SUBNETS, cluster_subnets)?;
    let hybrid_subnets = sources.optional(table::HYBRID_SUBNETS, |text| {
        hybrid_subnets(text, &cluster_subnets)
    })?;
    let has_ipv6 = cluster_subnets.iter().any(|subnet| subnet.range.is_ipv6());
    let least_mtu = if has_ipv6 { 1280 } else { 576 };
    let network = Network {
        cluster_subnets,
        hybrid_subnets: hybrid_subnets.unwrap_or_default(),
        service_cidrs: sources.get(table::SERVICE_CIDRS, service_cidrs)?,
        join: internal(JOIN)?,
        masquerade: internal(MASQUERADE)?,
        mtu: sources.optional(table::MTU, parse::number(least_mtu..=65_535))?,
        transit: internal(TRANSIT)?,
        interconnect: sources.get(table::INTERCONNECT, parse::boolean)?,
        zone: sources.get(table::ZONE, |text| parse::name(text).map(Into::into))?,
    };
    if network.zone != GLOBAL_ZONE && !network.interconnect {
        return Err(sources.error(table::ZONE, "needs --enable-interconnect"));
    }
    check_overlaps(&network, sources)?;
    check_families(&network, sources)?;
    Ok(network)
}

fn cluster_subnets(text: &str) -> Parsed<Vec<ClusterSubnet>> {
    let subnets = parse::list(cluster_subnet)(text)?;
    let mut ipv4 = subnets.iter().filter(|subnet| subnet.range.is_ipv4());
    if let Some(first) = ipv4.next()
        && let Some(other) = ipv4.find(|other| other.host_prefix != first.host_prefix)
    {
        return Err(format!(
            "{} gives a node a /{} but {} a /{}; make them equal",
            first.range, first.host_prefix, other.range, other.host_prefix
        ));
    }
    Ok(subnets)
}

fn hybrid_subnets(text: &str, cluster: &[ClusterSubnet]) -> Parsed<Vec<ClusterSubnet>> {
    let subnets = parse::list(cluster_subnet)(text)?;
    let is_ipv4 = |subnet: &ClusterSubnet| subnet.range.is_ipv4();
    if !subnets.iter().all(is_ipv4) || !cluster.iter().any(is_ipv4) {
        return Err(
            "the hybrid overlay carries only IPv4, which --cluster-subnets must have too".into(),
        );
    }
    Ok(subnets)
}

pub(crate) fn cluster_subnet(text: &str) -> Parsed<ClusterSubnet> {
    let (range, host_prefix) = match text.rsplit_once('/') {
        Some((range, host_prefix)) if range.contains('/') => (range, Some(host_prefix)),
        _ => (text, None),
    };
    let range = parse::cidr(range)?;
    let family = range.family();
    let host_prefix = host_prefix.map_or(Ok(family.pick(24, 64)), parse::number(1..=128))?;
    let problem = if family == Family::V6 && host_prefix != 64 {
        "but with IPv6 it must be a /64"
    } else if host_prefix > family.bits() - MIN_HOST_BITS {
        "which has no room for pods"
    } else if host_prefix <= range.prefix() {
        "which must be smaller than the range; write RANGE/PREFIX/NODE-PREFIX"
    } else {
        return Ok(ClusterSubnet { range, host_prefix });
    };
    Err(format!("{text} gives a node a /{host_prefix}, {problem}"))
}

fn service_cidrs(text: &str) -> Parsed<Vec<IpNetwork>> {
    let range = |text: &str| match text.parse::<Ipv4Addr>() {
        Ok(bare) => parse::cidr(&format!("{bare}/24")),
        Err(_) => parse::cidr(text),
    };
    parse::one_per_family(parse::list(range)(text)?, |range| range.family())
}

fn internal_range(text: &str, family: Family) -> Parsed<IpNetwork> {
    let range = parse::cidr(text)?;
    let longest = family.bits() - MIN_HOST_BITS;
    if range.family() != family || range.prefix() > longest {
        return Err(format!("{text} is not an {family} /{longest} or larger"));
    }
    Ok(range)
}

fn check_overlaps(network: &Network, sources: &Sources) -> Result<(), ConfigError> {
    let mut ranges = Vec::new();
    for family in Family::ALL {
        for (setting, subnets) in [
            (table::CLUSTER_SUBNETS, &network.cluster_subnets),
            (table::HYBRID_SUBNETS, &network.hybrid_subnets),
        ] {
            let pods = subnets.iter().filter(|it| it.range.family() == family);
            ranges.extend(pods.map(|subnet| (setting, subnet.range)));
        }
        let services = network.service_cidr(family);
        ranges.extend(services.map(|range| (table::SERVICE_CIDRS, range)));
        ranges.push((JOIN[family], network.join[family]));
        ranges.push((MASQUERADE[family], network.masquerade[family]));
        ranges.extend(
            network
                .interconnect
                .then_some((TRANSIT[family], network.transit[family])),
        );
    }
    ranges.retain(|(setting, _)| !awaits_discovery(setting, sources));
    // The error names the later of two overlapping ranges: internal ranges come last, and are the
    // easiest to change.
    for (index, &(setting, range)) in ranges.iter().enumerate() {
        let mut earlier = ranges[..index].iter();
        if let Some(&(other_setting, other)) = earlier.find(|(_, other)| other.overlaps(range)) {
            let problem = format!(
                "{} overlaps {} of {}; change one of them",
                described(range, setting, sources),
                described(other, other_setting, sources),
                sources.name(other_setting),
            );
            return Err(sources.error(setting, problem));
        }
    }
    Ok(())
}

fn check_families(network: &Network, sources: &Sources) -> Result<(), ConfigError> {
    if FROM_CLUSTER.iter().any(|it| awaits_discovery(it, sources)) {
        return Ok(());
    }
    let mut ranges = network.service_cidrs.iter();
    let Some(&range) = ranges.find(|range| !network.families().any(|f| f == range.family())) else {
        return Ok(());
    };
    let problem = format!(
        "{} is {}, but {} has no such range",
        described(range, table::SERVICE_CIDRS, sources),
        range.family(),
        sources.name(table::CLUSTER_SUBNETS),
    );
    Err(sources.error(table::SERVICE_CIDRS, problem))
}

/// Whether the setting holds a default that a range discovered from the cluster may still replace.
fn awaits_discovery(setting: &Setting, sources: &Sources) -> bool {
    let may_be_found = FROM_CLUSTER.iter().any(|it| it.flag == setting.flag);
    may_be_found && !sources.is_given(setting) && !sources.ranges_are_final
}

fn described(range: IpNetwork, setting: &Setting, sources: &Sources) -> String {
    if sources.is_given(setting) {
        range.to_string()
    } else {
        format!("the default {range}")
    }
}
