//! Addresses that are set aside in each local node's subnet for something other than a pod.
//!
//! They share the pods' ledger, and are offered and recorded as a pod's addresses are.

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::net::IpAddr;

use foldhash::HashMap;
use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use super::{Context, ExistingPorts, Holder, PodAllocator, pod_addresses};
use crate::ipam::NodeAllocator;
use crate::ipam::ledger::Span;
use crate::net::{Family, Subnet, numeric};
use crate::objects::cluster::Cluster;
use crate::objects::placement::Placement;
use crate::objects::{Node, ObjectKey};

/// A request for one address in the subnet of every node of this zone.
#[derive(Debug)]
pub(crate) struct Reservation {
    /// Unique among reservations.
    pub name: &'static str,
    pub family: Family,
    /// The offset in the subnet that is tried before any other free address.
    pub preferred_offset: u128,
    /// Whether the cluster needs the addresses now. They are released when it no longer does.
    pub is_needed: fn(&NodeAllocator) -> bool,
    /// The address that a Node's annotation records, if any.
    pub recorded: fn(&Node) -> Option<IpAddr>,
    /// The name of the logical switch port that has the address, given the name of the node.
    pub port: fn(&str) -> SmolStr,
}

/// A node's subnet has no free address for a reservation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct SubnetFull(pub IpNetwork);

#[derive(Debug, Default)]
pub(super) struct Reservations {
    all: Vec<Reserved>,
    /// Before an update, the nodes to decide on again. After it, those whose addresses may differ.
    to_review: BTreeSet<SmolStr>,
}

/// One reservation, and the address that each node has for it.
#[derive(Debug)]
struct Reserved {
    reservation: &'static Reservation,
    was_needed: bool,
    by_node: HashMap<SmolStr, Result<IpAddr, SubnetFull>>,
}

/// A node that needs an address for a reservation.
pub(super) struct Claim<'a> {
    /// The reservation's index in [`Reservations::all`].
    index: usize,
    node: &'a Node,
    subnet: IpNetwork,
    previous: Option<IpAddr>,
}

impl Claim<'_> {
    fn holder(&self) -> Holder {
        Holder::Reservation(self.index, self.node.name().clone())
    }

    fn is_in_range(&self, ip: IpAddr) -> bool {
        let Span { first, last } = pod_addresses(self.subnet);
        Family::of(ip) == self.subnet.family() && (first..=last).contains(&numeric(ip))
    }
}

impl Reservations {
    /// `None` if `node` needs no address for the reservation at `index`.
    fn claim<'a>(
        &self,
        index: usize,
        node: &str,
        cluster: &'a Cluster,
        nodes: &NodeAllocator,
    ) -> Option<Claim<'a>> {
        let reservation = self.all[index].reservation;
        let allocation = nodes.get(node).filter(|_| (reservation.is_needed)(nodes))?;
        (allocation.placement == Placement::Local).then_some(Claim {
            index,
            node: cluster.node(node)?,
            subnet: allocation.subnet(reservation.family)?,
            previous: None,
        })
    }

    fn set_outcome(&mut self, claim: &Claim, outcome: Result<IpAddr, SubnetFull>) {
        let by_node = &mut self.all[claim.index].by_node;
        by_node.insert(claim.node.name().clone(), outcome);
    }
}

impl PodAllocator {
    /// Adds reservations. Call it before the first update. Earlier ones get their addresses first.
    pub fn with_reservations(
        mut self,
        reservations: impl IntoIterator<Item = &'static Reservation>,
    ) -> Self {
        let unallocated = |reservation| Reserved {
            reservation,
            was_needed: false,
            by_node: HashMap::default(),
        };
        (self.reservations.all).extend(reservations.into_iter().map(unallocated));
        self
    }

    /// `node`'s address for `reservation`, or `None` if it needs none.
    pub fn reserved_address(
        &self,
        reservation: &Reservation,
        node: &str,
    ) -> Option<Result<IpAddr, SubnetFull>> {
        let mut all = self.reservations.all.iter();
        let reserved = all.find(|it| it.reservation.name == reservation.name)?;
        reserved.by_node.get(node).copied()
    }

    /// Has the next update decide again on the reserved addresses of the `changed` nodes, or of all
    /// nodes if a reservation has started or stopped being needed.
    pub fn review_reservations(
        &mut self,
        changed: BTreeSet<SmolStr>,
        cluster: &Cluster,
        nodes: &NodeAllocator,
    ) {
        let Reservations { all, to_review } = &mut self.reservations;
        to_review.extend(changed);
        for reserved in all {
            let is_needed = (reserved.reservation.is_needed)(nodes);
            if replace(&mut reserved.was_needed, is_needed) != is_needed {
                to_review.extend(cluster.nodes.iter().map(|node| node.name().clone()));
            }
        }
    }

    /// Has the next update retry `node`'s reservations if one of them found its subnet full. Call
    /// it when an address there may have become free.
    pub fn retry_waiting_reservations(&mut self, node: &SmolStr) {
        let Reservations { all, to_review } = &mut self.reservations;
        if (all.iter()).any(|it| matches!(it.by_node.get(node), Some(Err(_)))) {
            to_review.insert(node.clone());
        }
    }

    /// The nodes whose reserved addresses the last update may have changed.
    pub fn take_reviewed(&mut self) -> BTreeSet<SmolStr> {
        take(&mut self.reservations.to_review)
    }

    /// Releases the reserved addresses of the nodes under review, and returns the claims that those
    /// nodes have now. Adds to `changed` the waiting pods that may get a released address.
    pub(super) fn release_and_claim<'a>(
        &mut self,
        changed: &mut BTreeSet<ObjectKey>,
        cluster: &'a Cluster,
        nodes: &NodeAllocator,
    ) -> Vec<Claim<'a>> {
        let mut claims = Vec::new();
        for node in take(&mut self.reservations.to_review) {
            for index in 0..self.reservations.all.len() {
                let outcome = self.reservations.all[index].by_node.remove(&node);
                let previous = outcome.and_then(Result::ok);
                if let Some(ip) = previous {
                    let holder = Holder::Reservation(index, node.clone());
                    self.addresses[Family::of(ip)].release(ip.into(), &holder);
                    changed.extend(self.waiting_on(&node).cloned());
                }
                let claim = self.reservations.claim(index, &node, cluster, nodes);
                if outcome.is_some() || claim.is_some() {
                    self.reservations.to_review.insert(node.clone());
                }
                claims.extend(claim.map(|claim| Claim { previous, ..claim }));
            }
        }
        claims
    }

    /// Grants and removes each claim whose Node records an address that nobody else has recorded.
    /// Returns the holders that had only been offered one of those addresses and have lost it.
    pub(super) fn record_claims(&mut self, claims: &mut Vec<Claim>) -> Vec<Holder> {
        let mut displaced = Vec::new();
        claims.retain(|claim| {
            let (holder, ledger) = (claim.holder(), &mut self.addresses[claim.subnet.family()]);
            let recorded = (self.reservations.all[claim.index].reservation.recorded)(claim.node);
            let is_usable = |&ip: &IpAddr| {
                claim.is_in_range(ip) && ledger.conflicting_holder(ip.into(), &holder).is_none()
            };
            let Some(ip) = recorded.filter(is_usable) else {
                return true;
            };
            displaced.extend(ledger.record(ip.into(), &holder));
            self.reservations.set_outcome(claim, Ok(ip));
            false
        });
        displaced
    }

    /// The new claim of a node whose offered address turned out to be recorded by another holder.
    pub(super) fn renew_claim<'a>(
        &mut self,
        index: usize,
        node: SmolStr,
        cluster: &'a Cluster,
        nodes: &NodeAllocator,
    ) -> Option<Claim<'a>> {
        self.reservations.all[index].by_node.remove(&node);
        let claim = self.reservations.claim(index, &node, cluster, nodes);
        self.reservations.to_review.insert(node);
        claim
    }

    /// Offers the first free address among these: the one that the node had, the one in its logical
    /// port, the preferred one, and any other.
    pub(super) fn offer_to_claim(&mut self, claim: &Claim, context: &Context<impl ExistingPorts>) {
        let reservation = self.reservations.all[claim.index].reservation;
        let (node, ports) = (claim.node.name(), context.ports);
        let preferred = Some(claim.subnet.host(reservation.preferred_offset))
            .filter(|&ip| !ports.holds_address(ip));
        let in_port = ports.reserved_address(reservation, node);
        let is_free = |ip: IpAddr| self.addresses[Family::of(ip)].holder(ip.into()).is_none();
        let mut candidates = [claim.previous, in_port, preferred].into_iter().flatten();
        let usable = candidates.find(|&ip| claim.is_in_range(ip) && is_free(ip));
        let address = usable.or_else(|| self.next_free(node, claim.subnet, ports));
        if let Some(ip) = address {
            self.addresses[Family::of(ip)].offer(ip.into(), &claim.holder());
        }
        let outcome = address.ok_or(SubnetFull(claim.subnet));
        self.reservations.set_outcome(claim, outcome);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::config::Config;
    use crate::fixtures::Simulation;
    use crate::fixtures::objects::node;
    use crate::ipam::NoPorts;

    static UNRECORDED: Reservation = Reservation {
        name: "unrecorded",
        family: Family::V4,
        preferred_offset: 3,
        is_needed: |_| true,
        recorded: |_| None,
        port: |_| "port".into(),
    };
    static RECORDED: Reservation = Reservation {
        name: "recorded",
        recorded: |_| Some([10, 128, 0, 3].into()),
        ..UNRECORDED
    };
    static ALSO_RECORDED: Reservation = Reservation {
        name: "also recorded",
        ..RECORDED
    };

    #[test]
    fn reservations_on_one_node_get_distinct_addresses_and_the_first_record_wins() {
        let flags = "--cluster-subnets=10.128.0.0/14/24";
        let simulation = Simulation::new(flags, [node(0)]);
        let inputs = simulation.inputs();
        let all = [&UNRECORDED, &RECORDED, &ALSO_RECORDED];
        let mut pods = PodAllocator::new(Arc::new(Config::for_test(flags)), inputs.network)
            .with_reservations(all);
        pods.review_reservations(BTreeSet::new(), inputs.cluster, inputs.nodes);
        pods.update(&mut BTreeSet::new(), inputs.cluster, inputs.nodes, &NoPorts);
        assert_eq!(
            all.map(|reservation| pods.reserved_address(reservation, "node0")),
            [4, 3, 5].map(|host| Some(Ok([10, 128, 0, host].into())))
        );
    }
}
