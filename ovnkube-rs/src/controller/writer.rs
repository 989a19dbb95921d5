//! Sends patches to the API server: a bounded number at once, and one for each version of an object.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use smol_str::SmolStr;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use crate::api_server::api::{Api, ApiError};
use crate::backoff::Backoff;
use crate::networks::Subject;
use crate::objects::cluster::ClusterChange;
use crate::objects::patch::Patch;
use crate::objects::store::Change;
use crate::objects::{Kind, ObjectKey};
use crate::report::Report;

/// Bounds the wait for free slots, so that slow answers do not hold up the leader's other work.
const LONGEST_WAIT_FOR_SLOTS: Duration = Duration::from_millis(30);

/// The latest patch of an object whose watch has not yet shown that it needs no more.
#[derive(Default)]
struct Attempt {
    /// `None` where the same version should be tried again.
    resource_version: Option<SmolStr>,
    under_way: bool,
    backoff: Backoff,
}

pub(super) struct Writer {
    api: Api,
    concurrency: usize,
    queue: VecDeque<Subject>,
    queued: HashSet<Subject>,
    attempts: HashMap<Subject, Attempt>,
    requests: JoinSet<(Subject, Result<(), ApiError>)>,
    /// Objects that the server refused, which wait without holding up the others.
    delays: JoinSet<Subject>,
    refusals: Vec<(Subject, String)>,
}

impl Writer {
    pub fn new(api: Api, concurrency: usize) -> Self {
        Self {
            api,
            concurrency,
            queue: VecDeque::new(),
            queued: HashSet::default(),
            attempts: HashMap::default(),
            requests: JoinSet::new(),
            delays: JoinSet::new(),
            refusals: Vec::new(),
        }
    }

    /// How many objects are waiting for a look or for an answer.
    pub fn backlog(&self) -> usize {
        self.queue.len() + self.requests.len() + self.delays.len()
    }

    /// Queues a look at whether `subject` needs a patch.
    pub fn consider(&mut self, subject: Subject) {
        if self.queued.insert(subject.clone()) {
            match subject {
                // A node goes first, since its pods cannot get addresses until it is annotated.
                Subject::Node(_) => self.queue.push_front(subject),
                _ => self.queue.push_back(subject),
            }
        }
    }

    /// Looks again at a patched object when its watch shows a new version. That version either has
    /// the patch, or is the one to patch after a conflict.
    pub fn observe(&mut self, change: &ClusterChange) {
        match change {
            ClusterChange::Pod(change) => {
                self.observe_kind(change, |key| Subject::Pod(key.clone()))
            }
            ClusterChange::Node(change) => {
                self.observe_kind(change, |key| Subject::Node(key.name.clone()))
            }
            _ => {}
        }
    }

    fn observe_kind<K: Kind>(
        &mut self,
        change: &Change<K>,
        subject: impl Fn(&ObjectKey) -> Subject,
    ) {
        let changed = match change {
            Change::Applied(object) => vec![subject(object.key())],
            Change::Deleted(key) => vec![subject(key)],
            Change::Listed(_) => {
                // A restore of etcd can bring back the very version that was patched.
                for attempt in self.attempts.values_mut() {
                    attempt.resource_version = None;
                }
                self.attempts.keys().cloned().collect()
            }
        };
        for subject in changed {
            // It has been through the queue once, so it goes to the front.
            if self.attempts.contains_key(&subject) && self.queued.insert(subject.clone()) {
                self.queue.push_front(subject);
            }
        }
    }

    /// Starts requests while there is room. Each patch is made at the last moment, from the newest state.
    pub fn dispatch(&mut self, patch_for: impl Fn(&Subject) -> Option<Patch>) {
        while self.requests.len() < self.concurrency
            && let Some(subject) = self.queue.pop_front()
        {
            self.queued.remove(&subject);
            if self
                .attempts
                .get(&subject)
                .is_some_and(|attempt| attempt.under_way)
            {
                continue;
            }
            let Some(patch) = patch_for(&subject) else {
                self.attempts.remove(&subject);
                continue;
            };
            let attempt = self.attempts.entry(subject.clone()).or_default();
            if attempt
                .resource_version
                .replace(patch.resource_version.clone())
                == Some(patch.resource_version)
            {
                continue;
            }
            attempt.under_way = true;
            debug!("annotating {subject}");
            let (api, mut backoff) = (self.api.clone(), attempt.backoff);
            self.requests.spawn(async move {
                let result = api.patch_status_at(&patch.path, &patch.body).await;
                if let Some(error) = result.as_ref().err().filter(|error| error.is_transient()) {
                    // Holding the slot eases the load on a server that is in trouble.
                    warn!("cannot annotate {subject}, will retry: {}", Report(error));
                    backoff.wait().await;
                }
                (subject, result)
            });
        }
    }

    /// Waits for a request or a delay to end. Cancel safe.
    pub async fn progress(&mut self) {
        tokio::select! {
            Some(Ok((subject, result))) = self.requests.join_next() => self.handle_reply(subject, result),
            Some(Ok(subject)) = self.delays.join_next() => self.requeue(subject),
            else => std::future::pending().await,
        }
    }

    /// Behind a long queue, waits until half the slots are free. Filling them together costs far
    /// less than a round for each answer, and the server has work meanwhile.
    pub async fn wait_for_free_slots(&mut self) {
        let half_free = async {
            while self.queue.len() > self.concurrency && self.requests.len() > self.concurrency / 2
            {
                self.progress().await;
            }
        };
        let _ = timeout(LONGEST_WAIT_FOR_SLOTS, half_free).await;
    }

    /// The patches that the server has refused for a reason of their object's own, with the cause.
    pub fn take_refusals(&mut self) -> Vec<(Subject, String)> {
        std::mem::take(&mut self.refusals)
    }

    fn handle_reply(&mut self, subject: Subject, result: Result<(), ApiError>) {
        let Some(attempt) = self.attempts.get_mut(&subject) else {
            return;
        };
        if let Some(error) = result
            .err()
            .filter(|error| !error.is_conflict() && !error.is_not_found())
        {
            attempt.resource_version = None;
            let delay = attempt.backoff.next_delay();
            if !error.is_transient() {
                (self.refusals).push((subject.clone(), Report(&error).to_string()));
                self.delays.spawn(async move {
                    sleep(delay).await;
                    subject
                });
                return;
            }
        }
        self.requeue(subject);
    }

    fn requeue(&mut self, subject: Subject) {
        let Some(attempt) = self.attempts.get_mut(&subject) else {
            return;
        };
        attempt.under_way = false;
        // After a failure it goes to the back, so that a few bad objects cannot hold every slot.
        if attempt.resource_version.is_none() {
            self.consider(subject);
        } else if self.queued.insert(subject.clone()) {
            self.queue.push_front(subject);
        }
    }
}
