//! A bound on what one object may expand to. docs/limits.md lists them.

use std::fmt;

/// An object's further problems are not reported, so that it cannot crowd out the Events of others.
pub(crate) const MOST_WARNINGS: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Limit {
    pub most: usize,
    /// What is counted, in the plural.
    pub what: &'static str,
}

impl Limit {
    pub fn check(&'static self, count: usize) -> Result<(), &'static Self> {
        if count <= self.most {
            Ok(())
        } else {
            Err(self)
        }
    }
}

/// Leaves out the count, which would make a new Event of every change.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "more than {} {}", self.most, self.what)
    }
}
