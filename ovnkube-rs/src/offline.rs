//! The allocators and the planner with no server. They give the result that a controller would.

mod allocator;
mod planner;
mod writes;

use std::collections::BTreeSet;
use std::mem::take;
use std::sync::Arc;

pub use allocator::{AllocationError, AllocationErrorKind, Allocator};
pub use planner::{PlannedRow, Planner, PlannerError, Problem};
pub(crate) use planner::{plain, plain_columns};

use crate::config::Config;
use crate::features::Model;
use crate::ipam::{ExistingPorts, NoPorts};
use crate::networks::Owner;
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::ovn::plan::Plan;
use crate::ovn::release::OvnRelease;
use crate::topology::Inputs;

/// A model whose objects are given at once the subnets, ids and addresses that a controller would record.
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
        let (mut plans, mut is_changed) = (Vec::new(), true);
        while take(&mut is_changed) {
            plans.extend(self.model.plan_stale(ports));
            for object in self.model.take_writes() {
                if let Some(change) = writes::written(&self.model, &object, ports) {
                    self.model.apply(change);
                    is_changed = true;
                }
            }
        }
        for (owner, plan) in plans {
            match plan.is_empty() {
                true => self.owners.remove(&owner),
                false => self.owners.insert(owner),
            };
        }
    }
}
