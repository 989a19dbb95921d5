//! The one address that a node with a switch gives up to the hybrid overlay.
//!
//! It is in the pods' ledger, under the node's key, which has no namespace and so is no pod's.

use std::collections::BTreeSet;
use std::mem::{replace, take};
use std::net::IpAddr;

use foldhash::HashMap;
use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use super::{Context, ExistingPorts, PodAllocator, pod_addresses};
use crate::ipam::NodeAllocator;
use crate::ipam::ledger::Span;
use crate::net::{Family, Subnet, numeric};
use crate::objects::cluster::Cluster;
use crate::objects::placement::Placement;
use crate::objects::{Node, ObjectKey};

/// Go ovnkube's choice.
const PREFERRED_OFFSET: u128 = 3;

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
#[error(
    "no address is free in {0} for the hybrid overlay, so pods here and on Windows nodes cannot \
     reach each other; it gets one as soon as a pod here ends"
)]
pub(crate) struct NodeFull(IpNetwork);

#[derive(Debug, Default)]
pub(super) struct Overlay {
    outcomes: HashMap<SmolStr, Result<IpAddr, NodeFull>>,
    /// The nodes to look at in the next update.
    due: BTreeSet<SmolStr>,
    is_needed: bool,
}

/// A node that needs an address.
pub(super) struct Claim<'a> {
    node: &'a Node,
    subnet: IpNetwork,
    previous: Option<IpAddr>,
}

impl Claim<'_> {
    fn fits(&self, ip: IpAddr) -> bool {
        let Span { first, last } = pod_addresses(self.subnet);
        ip.is_ipv4() && (first..=last).contains(&numeric(ip))
    }
}

impl<'a> Claim<'a> {
    fn of(name: &str, cluster: &'a Cluster, nodes: &NodeAllocator) -> Option<Self> {
        let allocation = nodes.get(name).filter(|_| nodes.has_hybrid())?;
        (allocation.placement == Placement::Local).then_some(Self {
            node: cluster.node(name)?,
            subnet: allocation.subnet(Family::V4)?,
            previous: None,
        })
    }
}

impl PodAllocator {
    /// `None` for a node that needs none.
    pub fn overlay_address(&self, node: &str) -> Option<Result<IpAddr, NodeFull>> {
        self.overlay.outcomes.get(node).copied()
    }

    /// Has the next update decide again on the overlay addresses of the `changed` nodes, or of all
    /// nodes when the first hybrid node has come or the last has gone.
    pub fn review_overlay(
        &mut self,
        changed: BTreeSet<SmolStr>,
        cluster: &Cluster,
        nodes: &NodeAllocator,
    ) {
        self.overlay.due.extend(changed);
        if replace(&mut self.overlay.is_needed, nodes.has_hybrid()) != nodes.has_hybrid() {
            let all = cluster.nodes.iter().map(|node| node.name().clone());
            self.overlay.due.extend(all);
        }
    }

    /// An address of `node` may have become free.
    pub fn retry_overlay_if_waiting(&mut self, node: &SmolStr) {
        if let Some(Err(_)) = self.overlay_address(node) {
            self.overlay.due.insert(node.clone());
        }
    }

    /// The nodes whose overlay address the last update may have changed.
    pub fn take_reviewed(&mut self) -> BTreeSet<SmolStr> {
        take(&mut self.overlay.due)
    }

    /// Lets go of the addresses under review, and adds to `changed` the pods that may get them.
    pub(super) fn overlay_claims<'a>(
        &mut self,
        changed: &mut BTreeSet<ObjectKey>,
        cluster: &'a Cluster,
        nodes: &NodeAllocator,
    ) -> Vec<Claim<'a>> {
        let mut claims = Vec::new();
        for name in take(&mut self.overlay.due) {
            let outcome = self.overlay.outcomes.remove(&name);
            let previous = outcome.and_then(Result::ok);
            if let Some(ip) = previous {
                let holder = ObjectKey::cluster_scoped(name.clone());
                self.addresses.v4.release(ip.into(), &holder);
                changed.extend(self.waiting_on(&name).cloned());
            }
            let claim = Claim::of(&name, cluster, nodes);
            if outcome.is_some() || claim.is_some() {
                self.overlay.due.insert(name);
            }
            claims.extend(claim.map(|claim| Claim { previous, ..claim }));
        }
        claims
    }

    /// Settles the claims whose annotation names an address that no pod has recorded, and returns
    /// the pods whose offers gave way.
    pub(super) fn record_overlay(&mut self, claims: &mut Vec<Claim>) -> Vec<ObjectKey> {
        let mut displaced = Vec::new();
        claims.retain(|claim| {
            let (node, ledger) = (claim.node, &mut self.addresses.v4);
            let annotated = node.hybrid_router_ip.as_ref().ok().copied().flatten();
            let is_its_own = |&ip: &IpAddr| ledger.rival(ip.into(), &node.key).is_none();
            let Some(ip) = annotated.filter(|&ip| claim.fits(ip)).filter(is_its_own) else {
                return true;
            };
            displaced.extend(ledger.record(ip.into(), &node.key));
            self.overlay.outcomes.insert(node.name().clone(), Ok(ip));
            false
        });
        displaced
    }

    /// The claim of a node whose offer has given way to a pod's record.
    pub(super) fn renew_claim<'a>(
        &mut self,
        name: SmolStr,
        cluster: &'a Cluster,
        nodes: &NodeAllocator,
    ) -> Option<Claim<'a>> {
        self.overlay.outcomes.remove(&name);
        let claim = Claim::of(&name, cluster, nodes);
        self.overlay.due.insert(name);
        claim
    }

    /// Offers the address that the node had, or that its port has, else the third, else any.
    pub(super) fn offer_overlay(&mut self, claim: &Claim, context: &Context<impl ExistingPorts>) {
        let (name, ports) = (claim.node.name(), context.ports);
        let preferred =
            Some(claim.subnet.host(PREFERRED_OFFSET)).filter(|&ip| !ports.holds_address(ip));
        let is_free = |ip: IpAddr| self.addresses.v4.holder(ip.into()).is_none();
        let candidates = [claim.previous, ports.overlay_address(name), preferred];
        let usable = (candidates.into_iter().flatten()).find(|&ip| claim.fits(ip) && is_free(ip));
        let address = usable.or_else(|| self.next_free(name, claim.subnet, ports));
        if let Some(ip) = address {
            self.addresses.v4.offer(ip.into(), &claim.node.key);
        }
        let outcome = address.ok_or(NodeFull(claim.subnet));
        self.overlay.outcomes.insert(name.clone(), outcome);
    }
}
