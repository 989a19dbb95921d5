//! Decides when an epoch that is not our current one may be replaced.
//!
//! Another leader writes its epoch only after it has the lease. So an epoch that we saw before our
//! own lease was renewed is an earlier leader's, and may be replaced.

use std::future::pending;

use futures::future::{BoxFuture, FutureExt};
use tokio::time::sleep;

use super::fence::ObservedEpoch;
use crate::api_server::lease::Term;

pub(super) struct EpochTakeover {
    term: Term,
    request: Option<BoxFuture<'static, ObservedEpoch>>,
}

impl EpochTakeover {
    pub fn new(term: Term) -> Self {
        Self {
            term,
            request: None,
        }
    }

    /// Starts to confirm our lease after observing the epoch, unless that is already under way.
    pub fn request(&mut self, observe_epoch: impl FnOnce() -> ObservedEpoch) {
        self.request.get_or_insert_with(|| {
            let (seen, term) = (observe_epoch(), self.term.clone());
            let allowed = async move {
                sleep(seen.delay).await;
                if !seen.is_own {
                    term.confirm().await;
                }
                seen
            };
            allowed.boxed()
        });
    }

    /// Waits until the requested epoch may be replaced, and returns it. Cancel safe.
    pub async fn allowed(&mut self) -> ObservedEpoch {
        let Some(request) = &mut self.request else {
            return pending().await;
        };
        let seen = request.await;
        self.request = None;
        seen
    }
}
