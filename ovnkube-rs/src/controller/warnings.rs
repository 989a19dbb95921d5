//! Logs each object's problems and publishes them as Events, once for as long as they last.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use crate::api_server::api::Api;
use crate::backoff::Backoff;
use crate::networks::Owner;
use crate::objects::warning::Warning;
use crate::report::Report;

/// Beyond this many waiting Events, a problem is only logged.
const BACKLOG: usize = 10_000;
/// The time between two Events, so that many problems at once do not overload the API server.
const PAUSE: Duration = Duration::from_millis(20);

#[derive(Default)]
struct OwnerWarnings {
    /// From the owner's latest plan.
    planned: Vec<Warning>,
    /// Writes that were refused since it was last in sync.
    refused: Vec<Warning>,
}

pub(super) struct Warnings {
    active: HashMap<Owner, OwnerWarnings>,
    outbox: mpsc::Sender<Warning>,
    _publisher: AbortOnDropHandle<()>,
}

impl Warnings {
    pub fn new(api: Api) -> Self {
        let (outbox, inbox) = mpsc::channel(BACKLOG);
        Self {
            active: HashMap::default(),
            outbox,
            _publisher: AbortOnDropHandle::new(tokio::spawn(publish(api, inbox))),
        }
    }

    /// Takes the warnings of `owner`'s new plan.
    pub fn replace(&mut self, owner: &Owner, planned: Vec<Warning>, in_sync: bool) {
        let mut active = self.active.remove(owner).unwrap_or_default();
        for warning in planned
            .iter()
            .filter(|warning| !active.planned.contains(warning))
        {
            self.announce(warning);
        }
        active.planned = planned;
        if in_sync {
            active.refused.clear();
        }
        if !active.planned.is_empty() || !active.refused.is_empty() {
            self.active.insert(owner.clone(), active);
        }
    }

    /// Adds the warning about a refused write. The server's message can differ from try to try, so
    /// only a new reason is announced.
    pub fn add(&mut self, owner: &Owner, warning: Warning) {
        let refused = &mut self.active.entry(owner.clone()).or_default().refused;
        if refused.iter().all(|known| known.reason != warning.reason) {
            refused.push(warning.clone());
            self.announce(&warning);
        }
    }

    /// Each active reason, once for every object that has it.
    pub fn reasons(&self) -> impl Iterator<Item = &'static str> {
        self.active.values().flat_map(|active| {
            let warnings = active.planned.iter().chain(&active.refused);
            BTreeSet::from_iter(warnings.map(|warning| warning.reason))
        })
    }

    fn announce(&self, warning: &Warning) {
        warn!("{warning}");
        let _ = self.outbox.try_send(warning.clone());
    }
}

async fn publish(api: Api, mut inbox: mpsc::Receiver<Warning>) {
    while let Some(warning) = inbox.recv().await {
        let mut backoff = Backoff::default();
        while let Err(error) = warning.publish(&api).await {
            if !error.is_transient() {
                warn!("cannot publish an Event: {}", Report(&error));
                break;
            }
            backoff.wait().await;
        }
        tokio::time::sleep(PAUSE).await;
    }
}
