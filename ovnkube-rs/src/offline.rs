//! The allocators and the planner with no server: what a controller would arrive at.

mod allocator;
mod planner;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use allocator::{AllocationError, AllocationErrorKind, Allocator};
pub use planner::{PlannedRow, Planner, PlannerError, Problem};
pub(crate) use planner::{plain, plain_columns};

use crate::config::Config;
use crate::features::Model;
use crate::ipam::{ExistingPorts, NoPorts};
use crate::networks::{Owner, Subject};
use crate::objects::Node;
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::store::Change;
use crate::ovn::plan::Plan;
use crate::ovn::release::OvnRelease;
use crate::topology::Inputs;

/// A model whose nodes are given at once the annotations that a controller would write.
#[derive(Debug)]
pub(crate) struct Projection {
    model: Model,
    owners: BTreeSet<Owner>,
}

impl Projection {
    pub fn new(
        config: Config,
        cluster: Cluster,
        ports: &impl ExistingPorts,
        ovn: OvnRelease,
    ) -> Self {
        let mut projection = Self {
            model: Model::new(Arc::new(config), cluster),
            owners: BTreeSet::new(),
        };
        projection.model.set_ovn_release(ovn);
        projection.settle(ports);
        projection
    }

    pub fn inputs(&self) -> Inputs<'_> {
        self.model.inputs()
    }

    pub fn plans(&self) -> impl Iterator<Item = (&Owner, Plan)> {
        (self.owners.iter()).map(|owner| (owner, self.model.plan(owner)))
    }

    fn apply(&mut self, change: impl Into<ClusterChange>) {
        self.model.apply(change);
        self.settle(&NoPorts);
    }

    fn settle(&mut self, ports: &impl ExistingPorts) {
        let mut stale = self.model.allocate_and_take_stale(ports);
        let nodes = stale.iter().filter_map(|owner| match &owner.subject {
            Subject::Node(name) => annotated(self.inputs(), name),
            _ => None,
        });
        for node in Vec::from_iter(nodes) {
            self.model.apply(Change::Applied(node));
        }
        stale.extend(self.model.allocate_and_take_stale(ports));
        for owner in stale {
            if self.model.plan(&owner).is_empty() {
                self.owners.remove(&owner);
            } else {
                self.owners.insert(owner);
            }
        }
    }
}

fn annotated(inputs: Inputs, name: &str) -> Option<Node> {
    let (old, allocation) = (inputs.cluster.node(name)?, inputs.nodes.get(name)?);
    let mut node = old.clone();
    match allocation.subnets_to_record(old) {
        Some(subnets) if allocation.is_hybrid() => {
            node.hybrid_subnet = Ok(subnets.first().copied())
        }
        Some(subnets) => node.subnets = Ok(subnets),
        None => {}
    }
    if let Some(id) = allocation.id_to_record(old) {
        node.id = Ok(Some(id));
    }
    if let Some(transit) = allocation.transit_to_record(old, inputs.config, inputs.network) {
        node.transit_addresses = Ok(transit);
    }
    inputs.config.roles.duties.manages_cluster.then_some(node)
}
