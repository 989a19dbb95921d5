//! Refuses pod ranges that exclude running pods, as mistyped ranges would.
//!
//! The check uses the Nodes' subnets and the addresses that kubelet reports, because a pod's author
//! can write neither.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use crate::api_server::api::{Api, ApiError};
use crate::api_server::watch::{Scope, list};
use crate::config::Config;
use crate::net::Subnet;
use crate::objects::cluster::Cluster;
use crate::objects::placement::Placement;
use crate::objects::store::Change;
use crate::objects::{Node, ObjectKey};

#[derive(Debug, thiserror::Error)]
#[error(
    "the pod ranges {ranges} leave out running pods ({count}), such as {pod} at {address}; correct \
     --cluster-subnets. If those pods may lose their addresses, add --drop-cluster-subnets={to_drop}"
)]
pub(crate) struct StrandedPods {
    ranges: String,
    count: usize,
    pod: String,
    address: IpAddr,
    to_drop: String,
}

/// Fails if a running pod's address is outside the configured ranges. `records` are the pod ranges
/// that the last leader recorded. An address that was outside those too is ignored, or one pod on a
/// node with an out-of-range subnet could block every start.
pub(crate) fn check<'a>(
    cluster: &Cluster,
    config: &Config,
    records: impl IntoIterator<Item = &'a str>,
) -> Result<(), StrandedPods> {
    let previous: Vec<IpNetwork> = (records.into_iter())
        .flat_map(|record| record.split(','))
        .filter_map(|range| range.parse().ok())
        .collect();
    let dropped = &config.overrides.dropped_subnets;
    let is_left_out = |ip: IpAddr| {
        let holds = |ranges: &[IpNetwork]| ranges.iter().any(|range| range.contains(ip));
        !config.network.is_pod_address(ip)
            && !holds(dropped)
            && (previous.is_empty() || holds(&previous))
    };
    let (mut pods, mut subnets, mut example) = (BTreeSet::new(), BTreeSet::new(), None);
    for pod in cluster.pods.iter().filter(|pod| pod.is_on_pod_network()) {
        for &ip in pod.running_ips.iter().filter(|ip| is_left_out(**ip)) {
            // A pod outside its node's subnets has its address from another network plugin.
            let of_node = cluster.node(&pod.node).map(|node| subnets_of(node, config));
            if let Some(subnet) = of_node.into_iter().flatten().find(|it| it.contains(ip)) {
                pods.insert(&pod.key);
                subnets.insert(*subnet);
                example.get_or_insert((&pod.key, ip));
            }
        }
    }
    let Some((pod, address)) = example else {
        return Ok(());
    };
    let to_drop = dropped.iter().copied().chain(summarize(subnets, config));
    Err(StrandedPods {
        ranges: config.network.pod_ranges_text(),
        count: pods.len(),
        pod: pod.to_string(),
        address,
        to_drop: Vec::from_iter(to_drop.map(|range| range.to_string())).join(","),
    })
}

/// Lists the objects that an agent passes to [`check`]: its Node, and its pods if one of the Node's
/// subnets is outside the ranges.
pub(crate) async fn list_own_node(
    api: &Api,
    name: &SmolStr,
    config: &Config,
) -> Result<Cluster, ApiError> {
    let mut cluster = Cluster::default();
    let own = Scope::Named(ObjectKey::cluster_scoped(name.clone()));
    let nodes: Vec<Node> = list(api, own).await?;
    let is_covered = |subnet: &IpNetwork| {
        let mut ranges = config.network.pod_ranges(subnet.family());
        ranges.any(|range| range.contains(subnet.ip()) && range.prefix() <= subnet.prefix())
    };
    let switched = nodes
        .iter()
        .filter(|node| Placement::of(node, config).has_switch());
    if !switched
        .flat_map(|node| subnets_of(node, config))
        .all(is_covered)
    {
        let pods = list(api, Scope::OnNode(name.clone())).await?;
        cluster.pods.apply(Change::Listed(pods));
    }
    cluster.nodes.apply(Change::Listed(nodes));
    Ok(cluster)
}

fn subnets_of<'a>(node: &'a Node, config: &Config) -> &'a [IpNetwork] {
    match Placement::of(node, config) {
        Placement::Local | Placement::Remote => node.subnets.as_deref().unwrap_or_default(),
        Placement::Hybrid if config.roles.duties.manages_cluster => {
            (node.hybrid_subnet.as_ref().map(Option::as_slice)).unwrap_or_default()
        }
        Placement::Hybrid | Placement::Unmanaged => &[],
    }
}

/// Merges `subnets` into a few wider ranges, none of which overlaps a configured pod range.
fn summarize(subnets: BTreeSet<IpNetwork>, config: &Config) -> Vec<IpNetwork> {
    let mut ranges: Vec<IpNetwork> = Vec::new();
    for subnet in subnets {
        let family = subnet.family();
        let merged = ranges.last().and_then(|last| {
            let prefixes = (family.pick(8, 32)..=last.prefix().min(subnet.prefix())).rev();
            let mut wider = prefixes.filter_map(|prefix| IpNetwork::new(subnet.ip(), prefix).ok());
            let both = wider.find(|wider| wider.contains(last.ip()))?.truncated();
            let mut in_use = config.network.pod_ranges(family);
            in_use.all(|range| !range.overlaps(both)).then_some(both)
        });
        let range = merged.unwrap_or(subnet);
        ranges.retain(|earlier| !range.contains(earlier.ip()) || earlier.prefix() < range.prefix());
        ranges.push(range);
    }
    ranges
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::objects::{annotated, node, pod, pod_claiming};
    use crate::objects::annotations::NODE_SUBNETS;
    use crate::objects::cluster::ClusterChange;

    const DUAL: &str = "--cluster-subnets=10.128.0.0/14,fd01::/48";

    fn running(node: u16, ips: &[&str]) -> Value {
        let mut pod = pod(&format!("a/on-{node}"), &format!("node{node}"));
        let all = Vec::from_iter(ips.iter().map(|ip| json!({"ip": ip})));
        pod["status"] = json!({"phase": "Running", "podIP": ips[0], "podIPs": all});
        pod
    }

    /// The `--drop-cluster-subnets` value that the refusal suggests. Node 2's subnet is from a
    /// range that was dropped earlier.
    fn offer(flags: &str, record: Option<&str>, pods: &[Value]) -> Option<String> {
        let subnets = [
            json!(["10.128.0.0/24", "fd01::/64"]),
            json!(["10.128.3.0/24", "fd01:0:0:1::/64"]),
            json!(["10.9.0.0/24"]),
        ];
        let with_subnets =
            |(index, it)| annotated(node(index), NODE_SUBNETS, json!({"default": it}));
        let mut cluster = Cluster::default();
        for object in (0..)
            .zip(subnets)
            .map(with_subnets)
            .chain(pods.iter().cloned())
        {
            cluster.apply(ClusterChange::applied(&object).unwrap().unwrap());
        }
        let refusal = check(&cluster, &Config::for_test(flags), record).err()?;
        Some(refusal.to_drop)
    }

    #[test]
    fn ranges_that_leave_running_pods_out_are_refused_until_those_are_named() {
        let pods = [
            running(0, &["10.128.0.3", "fd01::3"]),
            running(1, &["10.128.3.3"]),
        ];
        assert_eq!(offer(DUAL, None, &pods), None);
        for (ranges, expected) in [
            ("10.28.0.0/14,fd01::/48", "10.128.0.0/22"),
            ("10.128.2.0/24/26,fd01::/48", "10.128.0.0/24,10.128.3.0/24"),
            ("fd01::/48", "10.128.0.0/22"),
            ("10.128.0.0/14", "fd01::/64"),
        ] {
            let flags = format!("--cluster-subnets={ranges}");
            let record = Some("10.128.0.0/14,fd01::/48");
            assert_eq!(offer(&flags, record, &pods).unwrap(), expected);
            let dropping = |ranges| {
                offer(
                    &format!("{flags} --drop-cluster-subnets={ranges}"),
                    None,
                    &pods,
                )
            };
            assert_eq!(dropping(expected), None);
            assert_eq!(
                dropping("10.1.0.0/16").unwrap(),
                format!("10.1.0.0/16,{expected}")
            );
        }
    }

    #[test]
    fn a_tenant_cannot_cause_a_refusal() {
        let forged = pod_claiming("a/forged", "node2", "10.9.0.3/24");
        assert_eq!(
            offer(DUAL, None, &[forged, running(0, &["192.0.2.1"])]),
            None
        );
        let on_the_stray_node = [running(2, &["10.9.0.3"])];
        assert_eq!(offer(DUAL, Some("10.128.0.0/14"), &on_the_stray_node), None);
        assert_eq!(
            offer(DUAL, None, &on_the_stray_node).unwrap(),
            "10.9.0.0/24"
        );
    }
}
