//! The allocators and the planner with no server. They give the result that a controller would.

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
use crate::networks::Owner;
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::store::Change;
use crate::objects::{Node, ObjectId};
use crate::ovn::plan::Plan;
use crate::ovn::release::OvnRelease;
use crate::topology::{Inputs, records};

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
        projection.plan_until_stable(ports);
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
        self.plan_until_stable(&NoPorts);
    }

    fn plan_until_stable(&mut self, ports: &impl ExistingPorts) {
        let mut plans = self.model.plan_stale(ports);
        for object in self.model.take_writes() {
            if let Some(node) = self.annotated_node(&object) {
                self.model.apply(Change::Applied(node));
            }
        }
        plans.extend(self.model.plan_stale(ports));
        self.model.take_writes();
        for (owner, plan) in plans {
            match plan.is_empty() {
                true => self.owners.remove(&owner),
                false => self.owners.insert(owner),
            };
        }
    }

    /// The Node as it would be after the controller's patch.
    fn annotated_node(&self, object: &ObjectId) -> Option<Node> {
        let node = self.inputs().cluster.nodes.get(object.key_of::<Node>()?)?;
        node.with_allocation(&records::node_edits(node, self.inputs())?.annotations)
    }
}
