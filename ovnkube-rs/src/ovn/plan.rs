//! What a planner yields for one owner, and the reconciler takes.

use super::rows::{Element, Member, Row, RowKey, SetKey};
use crate::objects::warning::Warning;

/// The order in which plans are committed when they do not all fit in one transaction. Whatever its
/// stage, a plan never precedes those whose rows it joins or refers to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// A pod that is waiting to start.
    NewPod,
    /// Rows that others build on.
    Foundation,
    Pod,
    /// What policies allow, once the pods are isolated.
    Policy,
    /// A pod whose port had to wait for the rows in its plan's `guards`.
    GuardedPod,
    Service,
    /// Deletions of rows that nothing needs any more.
    #[default]
    Removal,
}

/// All that one owner wants. An owner that is gone wants nothing.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Plan {
    pub stage: Stage,
    pub rows: Vec<Row>,
    pub members: Vec<Member>,
    /// Rows that this plan mentions by name, such as an address set in an ACL's match. They are
    /// committed first, or in the same transaction.
    pub needs: Vec<RowKey>,
    /// Rows whose owners' ACLs must apply to this plan's port from its first packet. A guard that no
    /// plan wants is ignored. Unlike `needs`, it makes this plan wait and does not bring the guard
    /// forward, which would change ACLs before their sets are filled.
    pub guards: Vec<RowKey>,
    /// What is wrong with the owner, for its Events.
    pub warnings: Vec<Warning>,
}

impl Plan {
    pub fn at(stage: Stage) -> Self {
        Self {
            stage,
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.members.is_empty() && self.warnings.is_empty()
    }

    pub fn add(&mut self, row: impl Into<Row>) -> RowKey {
        let row = row.into();
        let key = row.key.clone();
        self.rows.push(row);
        key
    }

    pub fn join(&mut self, set: SetKey, element: impl Into<Element>) {
        self.members.push(Member {
            set,
            element: element.into(),
        });
    }

    /// Adds a row as a member of its parent's set.
    pub fn add_to(&mut self, set: SetKey, row: impl Into<Row>) -> RowKey {
        let key = self.add(row);
        self.join(set, key.clone());
        key
    }
}
