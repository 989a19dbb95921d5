//! The allocators and planners, for the benchmarks. This is no part of the API.

use std::collections::BTreeSet;
use std::hint::black_box;
use std::sync::Arc;

use serde_json::Value;

use crate::Config;
use crate::features::Model;
use crate::ipam::NoPorts;
use crate::networks::Owner;
use crate::objects::cluster::{Cluster, ClusterChange};

/// Kubernetes objects, as the controller keeps them.
#[derive(Clone)]
pub struct Objects(Cluster);

impl Objects {
    /// Reads manifests.
    pub fn read(manifests: impl IntoIterator<Item = Value>) -> serde_json::Result<Self> {
        let mut cluster = Cluster::default();
        for manifest in manifests {
            if let Some(change) = ClusterChange::applied(&manifest)? {
                cluster.apply(change);
            }
        }
        Ok(Self(cluster))
    }
}

/// Objects with their allocations.
pub struct Planner {
    model: Model,
    owners: BTreeSet<Owner>,
}

impl Planner {
    /// Indexes `objects`, and allocates whatever they lack.
    pub fn allocate(config: &Arc<Config>, objects: Objects) -> Self {
        let mut model = Model::new(config.clone(), objects.0);
        let owners = model.allocate_and_take_stale(&NoPorts);
        Self { model, owners }
    }

    /// Gives a function that plans every object of a kind, and counts the rows.
    pub fn of_kind(&self, kind: &str) -> impl Fn() -> usize {
        let is_of_kind = |owner: &&Owner| owner.to_string().split(' ').next() == Some(kind);
        let owners: Vec<_> = self.owners.iter().filter(is_of_kind).collect();
        move || self.plan(owners.iter().copied())
    }

    /// Takes in one object, plans what that makes stale, and counts the rows.
    pub fn apply(&mut self, manifest: &Value) -> serde_json::Result<usize> {
        if let Some(change) = ClusterChange::applied(manifest)? {
            self.model.apply(change);
        }
        let plans = self.model.plan_stale(&NoPorts);
        Ok(plans.iter().map(|(_, plan)| plan.rows.len()).sum())
    }

    fn plan<'a>(&self, owners: impl IntoIterator<Item = &'a Owner>) -> usize {
        let rows = |owner| black_box(self.model.plan(owner)).rows.len();
        owners.into_iter().map(rows).sum()
    }
}
