//! Node subnets on a network other than the default one. A node's id is the same on all.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use super::NodeAllocator;
use crate::ipam::allocation::{Allocated, NodeAllocation, NodeProblem};
use crate::net::{Family, Subnet};
use crate::networks::Network;
use crate::objects::Node;
use crate::objects::annotations::NODE_SUBNETS;
use crate::objects::cluster::Cluster;

impl NodeAllocator {
    /// An empty allocator for another network of the same cluster.
    pub fn for_network(&self, network: &Network) -> Self {
        Self::new(self.config.clone(), network)
    }

    /// The nodes that the network is placed on.
    pub fn placed(&self) -> impl Iterator<Item = &SmolStr> {
        self.allocations.keys()
    }

    /// Brings the `changed` nodes up to date on `network`, and returns those whose allocation is now
    /// different. `placed` gives the addresses of a node's pods, or `None` if the network is not
    /// placed there. Only a placed node has an allocation, or gets a subnet.
    pub fn update_on(
        &mut self,
        network: &str,
        mut changed: BTreeSet<SmolStr>,
        cluster: &Cluster,
        default: &Self,
        placed: &dyn Fn(&str) -> Option<Vec<IpAddr>>,
    ) -> BTreeSet<SmolStr> {
        if !changed.is_empty() {
            changed.append(&mut self.waiting);
        }
        let mut all = Vec::new();
        for name in changed {
            let before = self.allocations.remove(&name);
            let old = (before.clone().or_else(|| self.unplaced.remove(&name))).unwrap_or_default();
            for subnet in Family::ALL.into_iter().filter_map(|it| old.subnets[it]) {
                self.subnets[subnet.value.family()].release(subnet.value.into(), &name);
            }
            all.push((
                cluster.node(&name),
                name,
                before,
                old,
                NodeAllocation::default(),
            ));
        }
        // Where two records conflict, the older node must win on every start.
        all.sort_by_key(|(node, ..)| node.map(|it| &it.created));
        let mut displaced = BTreeSet::new();
        for (node, .., new) in &mut all {
            displaced.extend(
                node.iter()
                    .flat_map(|node| self.read_subnets(network, node, new)),
            );
        }
        let mut different = BTreeSet::new();
        for (node, name, before, old, mut new) in all {
            let own = default
                .get(&name)
                .filter(|it| node.is_some() && it.placement.has_switch());
            if let Some((own, addresses)) = own.zip(placed(&name)) {
                (new.placement, new.id) = (own.placement, own.id);
                if self.config.roles.duties.manages_cluster && new.problems.is_empty() {
                    self.offer_subnets(&name, &mut new, &old, &addresses);
                }
                self.waiting
                    .extend((!new.problems.is_empty()).then(|| name.clone()));
                self.allocations.insert(name.clone(), new);
            } else if new.subnets().next().is_some() {
                self.unplaced.insert(name.clone(), new);
            }
            if before.as_ref() != self.get(&name) {
                different.insert(name);
            }
        }
        if !displaced.is_empty() {
            different.extend(self.update_on(network, displaced, cluster, default, placed));
        }
        different
    }

    /// Records the subnets in `node`'s annotation, and returns the nodes that had been offered one.
    fn read_subnets(
        &mut self,
        network: &str,
        node: &Node,
        allocation: &mut NodeAllocation,
    ) -> Vec<SmolStr> {
        let mut displaced = Vec::new();
        for subnet in node.subnets_on(network) {
            let family = subnet.family();
            // A subnet from before the network's ranges were changed is replaced.
            let is_current = (self.pools.iter()).any(|(pool, _)| {
                pool.range.contains(subnet.ip()) && pool.host_prefix == subnet.prefix()
            });
            if !is_current || allocation.subnets[family].is_some() {
                continue;
            }
            let ledger = &mut self.subnets[family];
            if let Some(holder) = ledger
                .conflicting_holder(subnet.into(), node.name())
                .cloned()
            {
                let annotation = NODE_SUBNETS;
                (allocation.problems).push(NodeProblem::SubnetTaken {
                    subnet,
                    holder,
                    annotation,
                });
                continue;
            }
            displaced.extend(ledger.record(subnet.into(), node.name()));
            allocation.subnets[family] = Some(Allocated {
                value: subnet,
                recorded: true,
            });
        }
        displaced
    }

    /// A node gets back what it had, or what its pods use, before it gets a new subnet.
    fn offer_subnets(
        &mut self,
        name: &SmolStr,
        new: &mut NodeAllocation,
        old: &NodeAllocation,
        addresses: &[IpAddr],
    ) {
        for family in Family::ALL {
            let pools = self
                .pools
                .iter_mut()
                .filter(|(it, _)| it.range.family() == family);
            let mut pools = Vec::from_iter(pools);
            if pools.is_empty() || new.subnets[family].is_some() {
                continue;
            }
            let ledger = &mut self.subnets[family];
            let in_use = addresses.iter().filter_map(|&ip| {
                let (pool, _) = pools.iter().find(|(it, _)| it.range.contains(ip))?;
                IpNetwork::new(ip, pool.host_prefix)
                    .ok()
                    .map(Subnet::truncated)
            });
            let known = (old.subnets[family]
                .map(|it| it.value)
                .into_iter()
                .chain(in_use))
            .find(|&subnet| ledger.holder(subnet.into()).is_none());
            let subnet = known.or_else(|| {
                pools.iter_mut().find_map(|(subnet, pool)| {
                    let free = ledger.next_free(pool, |_| true)?;
                    IpNetwork::new(family.address(free.first), subnet.host_prefix).ok()
                })
            });
            match subnet {
                Some(value) => {
                    ledger.offer(value.into(), name);
                    new.subnets[family] = Some(Allocated {
                        value,
                        recorded: false,
                    });
                }
                None => new.problems.push(NodeProblem::SubnetsExhausted {
                    family,
                    ranges: Vec::from_iter(pools.iter().map(|(it, _)| it.range.to_string()))
                        .join(", "),
                    flag: "the network's subnets",
                }),
            }
        }
    }

    /// The subnets that `node`'s annotation should hold for this network, if it does not.
    pub fn offered_subnets(&self, node: &str) -> Option<Vec<IpNetwork>> {
        let allocation = self.get(node)?;
        let held = Family::ALL
            .into_iter()
            .filter_map(|it| allocation.subnets[it]);
        (held.clone().any(|it| !it.recorded)).then(|| held.map(|it| it.value).collect())
    }

    /// Every node that has, or is offered, something on this network.
    pub fn holders(&self) -> impl Iterator<Item = &SmolStr> {
        self.allocations.keys().chain(self.unplaced.keys())
    }
}
