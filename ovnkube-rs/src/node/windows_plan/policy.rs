//! The ACLs of this node's pods, from NetworkPolicy, the admin tiers and EgressFirewall.
//!
//! HCN has one list of ACLs for each direction, with no selectors, named ports or tiers. So `tiers`
//! resolves the policies to addresses and port numbers, `allowed` works out what they allow together,
//! and `acls` writes that down.

mod acls;
mod addresses;
mod allowed;
#[cfg(test)]
mod tests;
mod tiers;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use smol_str::SmolStr;

pub(in crate::node) use self::acls::{Acl, block_everything, with_acls};
use self::addresses::Addresses;
use self::allowed::{Allowed, Budget};
use self::tiers::Resolver;
use crate::config::Config;
use crate::net::Family;
use crate::objects::cluster::Cluster;
use crate::objects::limit::MOST_WARNINGS;
use crate::objects::network_policy::Direction;
use crate::objects::warning::Warning;
use crate::objects::{ObjectKey, Pod};

#[derive(Debug, PartialEq)]
pub(in crate::node) struct PodAcls {
    pub key: ObjectKey,
    pub uid: SmolStr,
    /// Empty for a pod that no policy restricts.
    pub acls: Vec<Acl>,
}

#[derive(Default)]
pub(in crate::node) struct PolicyPlan {
    pub pods: BTreeMap<IpAddr, Arc<PodAcls>>,
    /// Where a pod is allowed less than its policies say.
    pub warnings: Vec<Warning>,
    /// Whether the plan is right only if the cluster that it was made from has every Pod and Node,
    /// and not just this node's.
    pub needs_peers: bool,
}

/// One direction of a pod. Replicas share it.
struct Side {
    /// `None` if everything is allowed.
    acls: Option<Vec<Acl>>,
    /// The node's addresses, where they are admitted on every port.
    host: Addresses,
    problems: BTreeSet<String>,
}

impl PolicyPlan {
    pub fn new(cluster: &Cluster, config: &Config, node: &str) -> Self {
        let mut resolver = Resolver::new(cluster, config, node);
        let mut planned: Vec<(&Pod, [Side; 2])> = Vec::new();
        let mut plan = Self::default();
        let is_local = |pod: &&Pod| pod.node == node && pod.is_on_pod_network();
        for pod in cluster.pods.iter().filter(is_local) {
            let Some(&address) = pod.proven_ips().iter().find(|ip| ip.is_ipv4()) else {
                continue;
            };
            let replica = planned.iter().position(|(it, _)| are_alike(it, pod));
            let index = replica.unwrap_or_else(|| {
                let sides = Direction::ALL.map(|it| Side::new(&mut resolver, config, pod, it));
                planned.push((pod, sides));
                planned.len() - 1
            });
            let sides = &planned[index].1;
            let problems = sides.iter().flat_map(|side| &side.problems);
            let warnings = problems.map(|it| Warning::about(pod, "PolicyFailedClosed", it));
            plan.warnings.extend(warnings.take(MOST_WARNINGS));
            let acls = PodAcls {
                key: pod.key.clone(),
                uid: pod.revision.uid.clone(),
                acls: endpoint_acls(sides, address),
            };
            plan.pods.insert(address, Arc::new(acls));
        }
        plan.needs_peers = resolver.needs_peers;
        plan
    }
}

fn are_alike(one: &Pod, other: &Pod) -> bool {
    one.key.namespace == other.key.namespace
        && one.labels == other.labels
        && one.named_ports == other.named_ports
}

impl Side {
    fn new(resolver: &mut Resolver, config: &Config, pod: &Pod, direction: Direction) -> Self {
        let mut budget = Budget::default();
        let mut tiers = resolver.tiers(pod, direction, &mut budget);
        let allowed = Allowed::new(&tiers.rules, &mut budget);
        if budget.is_spent() {
            tiers.problems.insert(format!(
                "its {direction} policies take {} to work out on a Windows node, so some of what \
                 they allow is blocked; use fewer rules or fewer different ports",
                allowed::STEPS
            ));
        }
        let acls = (!allowed.is_everything()).then(|| {
            // With direct server return, ACLs see the backend. One that sees a cluster IP cannot
            // tell where the packet will go, so it must not let it through.
            let services = (config.network.service_cidr(Family::V4))
                .filter(|_| direction == Direction::Egress)
                .map(|range| Addresses::of([range]));
            acls::of(&allowed, services, direction, &mut tiers.problems)
        });
        Self {
            acls,
            host: tiers.host,
            problems: tiers.problems,
        }
    }
}

fn endpoint_acls(sides: &[Side; 2], own: IpAddr) -> Vec<Acl> {
    if sides.iter().all(|side| side.acls.is_none()) {
        return Vec::new();
    }
    // An endpoint with any ACL blocks whatever none allows, so an open direction needs one too.
    let lists = Direction::ALL
        .into_iter()
        .zip(sides)
        .map(|(direction, side)| {
            let Some(acls) = &side.acls else {
                return vec![Acl::allow(direction)];
            };
            // A Service may send a pod to itself.
            let mut always = side.host.clone();
            always.add(&Addresses::of([own]));
            let first = Acl::allow(direction).with_addresses(&always.cidrs());
            [first].into_iter().chain(acls.clone()).collect()
        });
    acls::numbered(lists)
}
