//! Node subnets and node ids.

mod other_networks;

use std::collections::{BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use super::Usage;
use super::allocation::{Allocated, NodeAllocation, NodeProblem};
use super::ledger::{Ledger, Pool, Span};
use crate::config::{ClusterSubnet, Config};
use crate::net::{Family, PerFamily, Subnet};
use crate::networks::{Network, Ranges};
use crate::objects::Node;
use crate::objects::cluster::Cluster;
use crate::objects::placement::Placement;
use crate::ovn::names;

/// Ids start at 2, because id 1 would give the cluster router's address in the join subnet.
const FIRST_ID: u32 = 2;
/// A node's id is also its transit port's tunnel key, and OVN allows no higher key.
const LAST_ID: u32 = 32_767;

#[derive(Debug)]
pub(crate) struct NodeAllocator {
    config: Arc<Config>,
    topology: Ranges,
    families: Vec<Family>,
    pools: Vec<(ClusterSubnet, Pool)>,
    subnets: PerFamily<Ledger<SmolStr>>,
    last_id: u32,
    id_pool: Pool,
    ids: Ledger<SmolStr>,
    allocations: HashMap<SmolStr, NodeAllocation>,
    /// Nodes with a problem, which a change to another node may solve.
    waiting: BTreeSet<SmolStr>,
    hybrid: BTreeSet<SmolStr>,
    /// On another network, the nodes that it is not placed on. They keep their subnets.
    unplaced: HashMap<SmolStr, NodeAllocation>,
}

impl NodeAllocator {
    pub fn new(config: Arc<Config>, network: &Network) -> Self {
        let topology = &network.ranges;
        let pool = |subnet: &ClusterSubnet| {
            let block_mask =
                subnet.range.last_offset() >> (subnet.host_prefix - subnet.range.prefix());
            (*subnet, Pool::new(subnet.range.into(), block_mask))
        };
        // A node's join and transit addresses are at the offset of its id, so those ranges limit
        // the ids.
        let transit = config.network.interconnect.then_some(topology.transit);
        let ranges = transit.into_iter().chain([topology.join]);
        let ranges = ranges.flat_map(|ranges| network.families().map(move |family| ranges[family]));
        let highest_offsets = ranges.map(|range| range.last_offset().saturating_sub(1));
        let last_id = highest_offsets.fold(LAST_ID, |last, room| {
            last.min(room.try_into().unwrap_or(last))
        });
        Self {
            families: network.families().collect(),
            pools: (topology.subnets.iter())
                .chain(&topology.hybrid_subnets)
                .filter(|_| network.segment().is_none())
                .map(pool)
                .collect(),
            subnets: PerFamily::default(),
            last_id,
            id_pool: Pool::new(
                Span {
                    first: FIRST_ID.into(),
                    last: last_id.into(),
                },
                0,
            ),
            ids: Ledger::default(),
            allocations: HashMap::default(),
            waiting: BTreeSet::new(),
            hybrid: BTreeSet::new(),
            unplaced: HashMap::default(),
            topology: topology.clone(),
            config,
        }
    }

    pub fn get(&self, node: &str) -> Option<&NodeAllocation> {
        self.allocations.get(node)
    }

    /// Counts node subnets.
    pub fn usage(&self, family: Family) -> Usage {
        let pools = self.pools.iter().map(|(pool, _)| pool);
        let sizes = pools
            .filter(|pool| pool.range.family() == family)
            .map(|pool| 2u64.saturating_pow((pool.host_prefix - pool.range.prefix()).into()));
        let holders = self.allocations.values();
        Usage {
            used: holders.filter(|it| it.subnets[family].is_some()).count(),
            capacity: sizes.fold(0, u64::saturating_add),
        }
    }

    /// Whether the cluster has a hybrid node, and so an overlay.
    pub fn has_hybrid(&self) -> bool {
        !self.hybrid.is_empty()
    }

    pub fn is_hybrid(&self, node: &str) -> bool {
        self.hybrid.contains(node)
    }

    /// The node whose subnet holds `address`.
    pub fn node_of(&self, address: IpAddr) -> Option<&SmolStr> {
        self.subnets[Family::of(address)].holder(address.into())
    }

    /// Brings the allocations of the `changed` nodes up to date, and returns the nodes whose
    /// allocation is now different. `pod_addresses` gives the recorded addresses of a node's pods.
    pub fn update(
        &mut self,
        mut changed: BTreeSet<SmolStr>,
        cluster: &Cluster,
        pod_addresses: impl Fn(&str) -> Vec<IpAddr>,
    ) -> Vec<SmolStr> {
        if !changed.is_empty() {
            changed.append(&mut self.waiting);
        }
        let mut before = HashMap::default();
        let mut nodes = Vec::new();
        for name in changed {
            before.insert(name.clone(), self.allocations.get(&name).cloned());
            let node = cluster.node(&name);
            self.set_placement(&name, node.map(|node| Placement::of(node, &self.config)));
            nodes.extend(node);
        }
        // Where two records conflict, the older node must win on every start.
        nodes.sort_by_key(|node| &node.created);

        let mut unread = VecDeque::from(nodes);
        let mut nodes = Vec::new();
        while let Some(node) = unread.pop_front() {
            for displaced in self.read_records(node) {
                if !before.contains_key(&displaced) {
                    before.insert(displaced.clone(), None);
                    unread.extend(cluster.node(&displaced));
                }
            }
            nodes.push(node);
        }
        nodes.retain(|node| node.name() != names::JOIN_SWITCH);
        for node in &nodes {
            self.recover_subnets(node, &pod_addresses);
        }
        for node in nodes {
            // Only the cluster manager allocates. A zone's controller just reads the annotations.
            if self.config.roles.duties.manages_cluster {
                self.offer_missing(node);
            }
            if self
                .get(node.name())
                .is_some_and(|allocation| !allocation.problems.is_empty())
            {
                self.waiting.insert(node.name().clone());
            }
        }
        let differs =
            |(name, old): &(SmolStr, Option<NodeAllocation>)| self.get(name) != old.as_ref();
        before
            .into_iter()
            .filter(differs)
            .map(|(name, _)| name)
            .collect()
    }

    /// Stores a node's placement. If the node is deleted, or changes between having a switch, being
    /// hybrid and being unmanaged, its allocation is released and then read again from its
    /// annotations.
    fn set_placement(&mut self, name: &SmolStr, placement: Option<Placement>) {
        let kind = |placement: Placement| (!placement.has_switch()).then_some(placement);
        if self.get(name).map(|it| kind(it.placement)) != placement.map(kind) {
            self.release(name);
        }
        if let Some(placement) = placement {
            self.allocations.entry(name.clone()).or_default().placement = placement;
        }
        match placement {
            Some(Placement::Hybrid) => self.hybrid.insert(name.clone()),
            _ => self.hybrid.remove(name),
        };
    }

    /// The families in which a node gets subnets.
    pub(super) fn families_of(&self, allocation: &NodeAllocation) -> &[Family] {
        match allocation.placement {
            Placement::Local | Placement::Remote => &self.families,
            Placement::Hybrid => &[Family::V4],
            Placement::Unmanaged => &[],
        }
    }

    fn release(&mut self, name: &SmolStr) {
        let Some(allocation) = self.allocations.remove(name) else {
            return;
        };
        for held in Family::ALL
            .into_iter()
            .filter_map(|family| allocation.subnets[family])
        {
            self.subnets[held.value.family()].release(held.value.into(), name);
        }
        if let Some(held) = allocation.id {
            self.ids.release(u128::from(held.value).into(), name);
        }
    }

    /// Records the subnets and the id in `node`'s annotations, and returns the other nodes that had
    /// been offered one of them and have lost it.
    fn read_records(&mut self, node: &Node) -> Vec<SmolStr> {
        let name = node.name();
        let mut allocation = self.allocations.remove(name).unwrap_or_default();
        allocation.problems.clear();
        let mut displaced = Vec::new();
        let has_switch = allocation.placement.has_switch();
        if name == names::JOIN_SWITCH {
            allocation.problems.push(NodeProblem::ReservedName);
            self.allocations.insert(name.clone(), allocation);
            return displaced;
        }

        for &family in &self.families {
            let mut annotated = allocation.annotated(node).into_iter().flatten();
            let Some(&subnet) = annotated.find(|subnet| subnet.family() == family) else {
                continue;
            };
            let ledger = &mut self.subnets[family];
            if let Some(holder) = ledger.conflicting_holder(subnet.into(), name).cloned() {
                let annotation = allocation.annotation();
                allocation.problems.push(NodeProblem::SubnetTaken {
                    subnet,
                    holder,
                    annotation,
                });
                continue;
            }
            if let Some(old) = allocation.subnets[family].replace(Allocated {
                value: subnet,
                recorded: true,
            }) {
                ledger.release(old.value.into(), name);
            }
            for other in ledger.record(subnet.into(), name) {
                if let Some(other) = self.allocations.get_mut(&other) {
                    other.subnets[family] = None;
                }
                displaced.push(other);
            }
            let covers = |(pool, _): &(ClusterSubnet, Pool)| {
                pool.range.contains(subnet.ip()) && pool.range.prefix() <= subnet.prefix()
            };
            if !self.pools.iter().any(covers) {
                allocation
                    .problems
                    .push(NodeProblem::SubnetOutsideRanges(subnet));
            }
        }

        // No pod depends on an id, so one that is taken or out of range is simply replaced.
        if let Ok(Some(id)) = node.id
            && has_switch
            && (FIRST_ID..=self.last_id).contains(&id)
            && self
                .ids
                .conflicting_holder(u128::from(id).into(), name)
                .is_none()
        {
            if let Some(old) = allocation.id.replace(Allocated {
                value: id,
                recorded: true,
            }) {
                self.ids.release(u128::from(old.value).into(), name);
            }
            for other in self.ids.record(u128::from(id).into(), name) {
                if let Some(other) = self.allocations.get_mut(&other) {
                    other.id = None;
                }
                displaced.push(other);
            }
        }
        self.allocations.insert(name.clone(), allocation);
        displaced
    }

    /// A node that lost its annotation gets back the subnets that its pods still use.
    fn recover_subnets(&mut self, node: &Node, pod_addresses: impl Fn(&str) -> Vec<IpAddr>) {
        let missing_families = self.get(node.name()).map(|it| self.missing_families(it));
        let (Some(missing_families), Some(allocation)) = (
            missing_families.filter(|missing_families| !missing_families.is_empty()),
            self.allocations.get_mut(node.name()),
        ) else {
            return;
        };
        for address in pod_addresses(node.name()) {
            let family = Family::of(address);
            let pool = self
                .pools
                .iter()
                .find(|(pool, _)| pool.range.contains(address));
            if let Some(Ok(subnet)) =
                pool.map(|(pool, _)| IpNetwork::new(address, pool.host_prefix))
                && missing_families.contains(&family)
                && allocation.subnets[family].is_none()
                && self.subnets[family].holder(subnet.into()).is_none()
            {
                self.subnets[family].record(subnet.into(), node.name());
                allocation.subnets[family] = Some(Allocated {
                    value: subnet.truncated(),
                    recorded: true,
                });
            }
        }
    }

    fn missing_families(&self, allocation: &NodeAllocation) -> Vec<Family> {
        let families = self.families_of(allocation).iter().copied();
        families
            .filter(|&family| allocation.subnets[family].is_none())
            .collect()
    }

    /// Offers `node` the subnets and the id that it still lacks.
    fn offer_missing(&mut self, node: &Node) {
        let name = node.name();
        let mut allocation = self.allocations.remove(name).unwrap_or_default();
        let mut missing_families = self.missing_families(&allocation);
        missing_families.retain(|&family| {
            let annotated = allocation.annotated(node);
            annotated.is_some_and(|subnets| subnets.iter().all(|it| it.family() != family))
        });
        match missing_families
            .into_iter()
            .map(|family| self.free_subnet(family, allocation.placement))
            .collect::<Result<Vec<_>, _>>()
        {
            Ok(subnets) => {
                for subnet in subnets {
                    self.subnets[subnet.family()].offer(subnet.into(), name);
                    allocation.subnets[subnet.family()] = Some(Allocated {
                        value: subnet,
                        recorded: false,
                    });
                }
            }
            Err(problem) => allocation.problems.push(problem),
        }

        if allocation.id.is_none() && allocation.placement.has_switch() {
            match self.ids.next_free(&mut self.id_pool, |_| true) {
                Some(id) => {
                    self.ids.offer(id, name);
                    // A malformed annotation is never overwritten, so the offer could never be
                    // recorded. It counts as recorded at once, so that the node can work.
                    allocation.id = Some(Allocated {
                        value: id.first as u32,
                        recorded: node.id.is_err(),
                    });
                }
                None => allocation.problems.push(NodeProblem::IdsExhausted),
            }
        }
        self.allocations.insert(name.clone(), allocation);
    }

    fn free_subnet(
        &mut self,
        family: Family,
        placement: Placement,
    ) -> Result<IpNetwork, NodeProblem> {
        let topology = &self.topology;
        let (ranges, flag) = match &topology.hybrid_subnets {
            own if placement == Placement::Hybrid && !own.is_empty() => {
                (own, "--hybrid-overlay-cluster-subnets")
            }
            _ => (&topology.subnets, "--cluster-subnets"),
        };
        if !self.families.contains(&family) {
            return Err(NodeProblem::NoIpv4);
        }
        let mut full = Vec::new();
        for (subnet, pool) in self
            .pools
            .iter_mut()
            .filter(|(subnet, _)| subnet.range.family() == family && ranges.contains(subnet))
        {
            let free = self.subnets[family].next_free(pool, |_| true);
            match free.map(|free| IpNetwork::new(family.address(free.first), subnet.host_prefix)) {
                Some(Ok(free)) => return Ok(free),
                _ => full.push(subnet.range.to_string()),
            }
        }
        Err(NodeProblem::SubnetsExhausted {
            family,
            ranges: full.join(", "),
            flag,
        })
    }
}
