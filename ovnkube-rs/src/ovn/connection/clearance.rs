//! Decides when an epoch that is not our current one may be replaced.
//!
//! Another leader writes its epoch only after it has the lease. So one that was seen before our
//! lease was confirmed is from the past.

use std::future::pending;

use futures::future::{BoxFuture, FutureExt};
use tokio::time::sleep;

use super::fence::Sighting;
use crate::api_server::lease::Term;

pub(super) struct Clearance {
    term: Term,
    sought: Option<BoxFuture<'static, Sighting>>,
}

impl Clearance {
    pub fn new(term: Term) -> Self {
        Self { term, sought: None }
    }

    /// Asks about what `sight` shows, unless an earlier question is still open.
    pub fn seek(&mut self, sight: impl FnOnce() -> Sighting) {
        self.sought.get_or_insert_with(|| {
            let (seen, term) = (sight(), self.term.clone());
            let granted = async move {
                sleep(seen.delay).await;
                if !seen.is_own {
                    term.confirm().await;
                }
                seen
            };
            granted.boxed()
        });
    }

    /// The epoch that may now be replaced. Cancel safe.
    pub async fn granted(&mut self) -> Sighting {
        let Some(sought) = &mut self.sought else {
            return pending().await;
        };
        let seen = sought.await;
        self.sought = None;
        seen
    }
}
