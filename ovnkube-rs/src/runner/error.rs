//! Why a runner stopped.

use std::error::Error;

use crate::report::Report;

/// Why the roles could not start or go on.
///
/// It displays as one line with all its causes. It has no `source`, so that a reporter which walks
/// the chain does not print them again; [`RunError::get_ref`] leads to them.
#[derive(Debug, thiserror::Error)]
#[error("{}", Report(&**.cause))]
pub struct RunError {
    kind: RunErrorKind,
    cause: Box<dyn Error + Send + Sync>,
}

/// The kinds of [`RunError`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum RunErrorKind {
    /// The settings name no role, or their ranges or API credentials cannot be used.
    Config,
    /// The cluster's address ranges cannot be read, or running pods lie outside the ranges.
    Ranges,
    /// The metrics cannot be registered or served.
    Metrics,
    /// The controller failed.
    Controller,
    /// The node agent failed, or its clean-up did.
    Agent,
    /// A role's task panicked.
    Panic,
}

impl RunError {
    /// What failed, for a program to act on.
    pub fn kind(&self) -> RunErrorKind {
        self.kind
    }

    /// The underlying error, to downcast or to follow through its sources.
    pub fn get_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.cause
    }

    /// A function that wraps a cause, for `map_err`.
    pub(super) fn of<E: Error + Send + Sync + 'static>(kind: RunErrorKind) -> impl Fn(E) -> Self {
        move |cause| Self {
            kind,
            cause: Box::new(cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("cannot connect")]
    struct Outer(#[source] io::Error);

    #[test]
    fn each_cause_is_printed_once_by_any_reporter() {
        let error = RunError::of(RunErrorKind::Agent)(Outer(io::Error::other("refused")));
        assert!(error.get_ref().is::<Outer>());
        assert_eq!(error.to_string(), "cannot connect: refused");
        assert_eq!(
            format!("{:#}", anyhow::Error::new(error)),
            "cannot connect: refused"
        );
    }
}
