//! The task behind a watch, and when it may resume rather than list.
//!
//! After a restore of etcd the API server uses the same resource versions for other changes, and
//! accepts a watch from any of them in silence. So a watch resumes only if the server's version is
//! not behind ours, and either the server replays our last event or there was no outage in which
//! etcd could have been restored.

use std::mem::take;
use std::pin::{Pin, pin};
use std::time::Duration;

use futures::{AsyncBufRead, AsyncBufReadExt};
use serde::Deserialize;
use serde::de::IgnoredAny;
use smol_str::SmolStr;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::{ListFailures, Page, all_pages, decode_object, url};
use crate::api_server::api::{Api, ApiError};
use crate::backoff::Backoff;
use crate::objects::store::Change;
use crate::objects::{Kind, Meta, Revision};
use crate::report::Report;

/// A healthy watch carries a bookmark every minute, so a longer silence is a dead link.
const SILENCE_LIMIT: Duration = Duration::from_secs(90);
/// How long the first request for the present version gets before a second is sent beside it.
const HEDGE_DELAY: Duration = Duration::from_secs(1);
/// A restore of etcd stops every API server for longer than this.
const SHORTEST_RESTORE: Duration = Duration::from_secs(2);
/// A server that still has an event replays it at once, so a longer wait means that it is gone.
const REPLAY_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a missing CRD's kind is asked for again, in case the CRD itself cannot be watched.
const OPTIONAL_RECHECK: Duration = Duration::from_secs(60);
const CRDS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
const WATCH_SECONDS: &str = "3600";
/// The server sends a bookmark two seconds before a watch times out.
const CATCH_UP_SECONDS: &str = "3";

type Stream = Pin<Box<dyn AsyncBufRead + Send>>;

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum Event<K> {
    Added(K),
    Modified(K),
    Deleted { metadata: Meta },
    Bookmark { metadata: Meta },
    Error { code: u16, message: String },
}

#[derive(Debug, thiserror::Error)]
enum WatchError {
    #[error(transparent)]
    Request(#[from] ApiError),
    #[error("the stream ended")]
    Closed,
    #[error("the stream was silent for {SILENCE_LIMIT:?}")]
    Silent,
    #[error("the stream broke")]
    Broken(#[source] std::io::Error),
    #[error("an event could not be read")]
    Unreadable(#[source] serde_json::Error),
    #[error("{message} (HTTP {code})")]
    Ended { code: u16, message: String },
    #[error("the API server no longer has changes that it had, as after a restore of etcd")]
    Restored,
    #[error("etcd may have been restored while the API server was out of reach")]
    MaybeRestored,
}

impl WatchError {
    fn code(&self) -> Option<u16> {
        match self {
            Self::Request(error) => error.code(),
            Self::Ended { code, .. } => Some(*code),
            _ => None,
        }
    }

    fn is_expired(&self) -> bool {
        self.code() == Some(410)
    }

    fn needs_relist(&self) -> bool {
        self.is_expired() || matches!(self, Self::Unreadable(_) | Self::MaybeRestored)
    }

    /// A server that throttles or forbids is running, so those do not count.
    fn is_outage(&self) -> bool {
        matches!(self, Self::Silent)
            || matches!(self, Self::Request(_)) && matches!(self.code(), None | Some(500..))
    }
}

/// The point up to which changes have been delivered, from which a watch resumes.
struct Position {
    version: SmolStr,
    /// The object of the last event since the list.
    last_event: Option<Revision>,
    /// For how long no API server has answered since the last stream.
    outage: Duration,
    just_listed: bool,
}

impl Position {
    fn number(&self) -> Option<u64> {
        self.version.parse().ok()
    }

    fn advance_to(&mut self, event: Revision) {
        self.version = event.resource_version.clone();
        self.last_event = Some(event);
    }
}

pub(super) struct Watcher<K> {
    pub api: Api,
    pub path: String,
    pub selector: String,
    pub sender: mpsc::Sender<Change<K>>,
    pub failures: ListFailures,
}

impl<K: Kind> Watcher<K> {
    pub async fn run(self, mut catch_ups: mpsc::UnboundedReceiver<oneshot::Sender<()>>) {
        let mut restores = self.api.restores();
        let mut backoff = Backoff::default();
        let mut position = None;
        let mut catching_up = Vec::new();
        loop {
            if restores.borrow_and_update().has_changed() {
                position = None;
            }
            let started = Instant::now();
            let outcome = match &mut position {
                None => self.list().await.map(|listed| position = Some(listed)),
                Some(position) if !catching_up.is_empty() => {
                    // Dropping a sender completes its future.
                    self.catch_up(position).await.map(|()| catching_up.clear())
                }
                Some(position) => tokio::select! {
                    biased;
                    Ok(()) = restores.changed() => {
                        restores.mark_changed();
                        Ok(())
                    }
                    Some(request) = catch_ups.recv() => {
                        catching_up.push(request);
                        Ok(())
                    }
                    ended = self.follow_from(position) => ended,
                },
            };
            let failure = outcome.as_ref().err().filter(|error| {
                position.is_none() && !(K::IS_OPTIONAL && error.code() == Some(404))
            });
            self.report(failure);
            let Err(error) = outcome else { continue };
            if K::IS_OPTIONAL && error.code() == Some(404) {
                self.send(Change::Listed(Vec::new())).await;
                position = None;
                // A new leader must not wait for a kind that does not exist.
                catching_up.clear();
                tokio::select! {
                    () = self.until_crd_exists() => backoff.wait().await,
                    Some(request) = catch_ups.recv() => catching_up.push(request),
                }
                continue;
            }
            match &error {
                WatchError::Closed | WatchError::Silent => {}
                WatchError::Restored => {
                    warn!("listing everything again: {error}");
                    self.api.announce_restore();
                }
                _ if error.needs_relist() => {
                    debug!("listing {} again: {}", K::PLURAL, Report(&error));
                    position = None;
                }
                _ => warn!("cannot watch {}, will retry: {}", K::PLURAL, Report(&error)),
            }
            if position.is_some() && started.elapsed() > Duration::from_secs(1) {
                backoff.reset();
            }
            backoff.wait().await;
            if let Some(position) = position.as_mut().filter(|_| error.is_outage()) {
                position.outage += started.elapsed();
            }
        }
    }

    /// Completes when the kind's CRD exists, or after a minute if the CRD cannot be watched.
    async fn until_crd_exists(&self) {
        let group = K::API_VERSION.split('/').next().unwrap_or_default();
        let selector = format!("fieldSelector=metadata.name%3D{}.{group}", K::PLURAL);
        // With no version, the server would first wait for its cache to reach etcd's latest.
        let query = [
            ("watch", "true"),
            ("resourceVersion", "0"),
            ("timeoutSeconds", WATCH_SECONDS),
        ];
        match self.api.stream(&url(CRDS, &selector, &query)).await {
            // Such a watch starts with an event for the CRD if it exists already.
            Ok(stream) => drop(pin!(stream).fill_buf().await),
            Err(error) if error.is_transient() => {}
            Err(_) => sleep(OPTIONAL_RECHECK).await,
        }
    }

    fn report(&self, list_failure: Option<&WatchError>) {
        let cause = list_failure.map(|error| Report(error).to_string());
        self.failures.send_if_modified(|failures| match &cause {
            Some(text) => failures.insert(K::PLURAL, text.clone()) != cause,
            None => failures.remove(K::PLURAL).is_some(),
        });
    }

    /// Fails with a 404 if the server has no such kind. RBAC forbids a kind that no role names
    /// before the server looks for it, and Go ovnkube's roles name only its own kinds.
    async fn ensure_served(&self) -> Result<(), WatchError> {
        let group: serde_json::Value = self.api.get(&format!("/apis/{}", K::API_VERSION)).await?;
        match group["resources"].as_array() {
            Some(kinds) if kinds.iter().all(|it| it["name"] != K::PLURAL) => {
                let message = format!("the server has no {}", K::PLURAL);
                Err(WatchError::Ended { code: 404, message })
            }
            _ => Ok(()),
        }
    }

    async fn list(&self) -> Result<Position, WatchError> {
        let listed = all_pages(&self.api, &self.path, &self.selector).await;
        if K::IS_OPTIONAL && listed.as_ref().is_err_and(|it| it.code() == Some(403)) {
            self.ensure_served().await?;
        }
        let (objects, version) = listed?;
        self.api.confirm_cluster().await?;
        self.send(Change::Listed(objects)).await;
        Ok(Position {
            version,
            last_event: None,
            outage: Duration::ZERO,
            just_listed: true,
        })
    }

    /// Passes on changes until the stream ends. Cancel safe.
    async fn follow_from(&self, position: &mut Position) -> Result<(), WatchError> {
        let stream = if take(&mut position.just_listed) {
            self.open(&position.version, WATCH_SECONDS).await?
        } else {
            self.present_version(position).await?;
            self.reopen(position, WATCH_SECONDS).await?
        };
        self.follow(stream, position, None).await
    }

    /// Delivers every change up to now, by racing a new list against the watch. The list wins in a
    /// small cluster, and the watch's next event or bookmark in a large one.
    async fn catch_up(&self, position: &mut Position) -> Result<(), WatchError> {
        let present = tokio::select! {
            present = self.present_version(position) => present?,
            // The first may go out on a pooled connection that has died in silence.
            present = async {
                sleep(HEDGE_DELAY).await;
                self.present_version(position).await
            } => present?,
        };
        let following = async {
            let stream = self.reopen(position, CATCH_UP_SECONDS).await?;
            self.follow(stream, position, present).await
        };
        tokio::select! {
            Ok(()) = following => {}
            listed = self.list() => *position = listed?,
        }
        Ok(())
    }

    /// The server's current resourceVersion. It is an error if that is lower than ours.
    async fn present_version(&self, position: &Position) -> Result<Option<u64>, WatchError> {
        // With a selector, the server might have to search every object for the first match.
        let url = url(&self.path, "", &[("limit", "1")]);
        let page: Page<IgnoredAny> = self.api.get(&url).await?;
        self.api.confirm_cluster().await?;
        let present: Option<u64> = page.metadata.resource_version.parse().ok();
        match present.zip(position.number()) {
            Some((present, ours)) if present < ours => Err(WatchError::Restored),
            _ => Ok(present),
        }
    }

    /// A stream of the changes after `position`.
    async fn reopen(&self, position: &mut Position, seconds: &str) -> Result<Stream, WatchError> {
        let may_be_restored = position.outage >= SHORTEST_RESTORE;
        if let Some(last) = position.last_event.clone() {
            match self.replay(&last, seconds).await {
                Ok(stream) => {
                    position.advance_to(last);
                    return Ok(stream);
                }
                // Bookmarks may have brought us to a version that the server still has.
                Err(error) if error.is_expired() && !may_be_restored => {}
                Err(error) => return Err(error),
            }
        } else if may_be_restored {
            return Err(WatchError::MaybeRestored);
        }
        self.open(&position.version, seconds).await
    }

    /// Watches from just before `last`, and checks that the server has that event too.
    async fn replay(&self, last: &Revision, seconds: &str) -> Result<Stream, WatchError> {
        let Ok(version @ 2..) = last.resource_version.parse::<u64>() else {
            return Err(WatchError::MaybeRestored);
        };
        let mut stream = self.open(&(version - 1).to_string(), seconds).await?;
        let first = timeout(REPLAY_TIMEOUT, Self::read(&mut stream, &mut Vec::new())).await;
        let first = match first.map_err(|_| WatchError::MaybeRestored)?? {
            Event::Added(object) | Event::Modified(object) => object.revision().clone(),
            Event::Deleted { metadata } => metadata.revision(),
            Event::Bookmark { .. } => return Err(WatchError::MaybeRestored),
            Event::Error { code, message } => return Err(WatchError::Ended { code, message }),
        };
        if first.uid == last.uid && first.resource_version == last.resource_version {
            Ok(stream)
        } else {
            Err(WatchError::Restored)
        }
    }

    async fn open(&self, version: &str, seconds: &str) -> Result<Stream, WatchError> {
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", seconds),
            ("resourceVersion", version),
        ];
        let url = url(&self.path, &self.selector, &query);
        let stream = self.api.stream(&url).await?;
        debug!("watching {} from version {version}", K::PLURAL);
        Ok(Box::pin(stream))
    }

    /// Passes on changes until `position` has reached `goal`. Cancel safe: `position` advances only
    /// past what was passed on.
    async fn follow(
        &self,
        mut stream: Stream,
        position: &mut Position,
        goal: Option<u64>,
    ) -> Result<(), WatchError> {
        position.outage = Duration::ZERO;
        let mut line = Vec::new();
        while goal.is_none() || position.number() < goal {
            let waiting = Instant::now();
            let event = match timeout(SILENCE_LIMIT, Self::read(&mut stream, &mut line)).await {
                // After a pause of this process, old data can be there before the timer fires.
                Ok(event) if waiting.elapsed() < SILENCE_LIMIT => event?,
                _ => return Err(WatchError::Silent),
            };
            match event {
                Event::Added(object) | Event::Modified(object) => {
                    let revision = object.revision().clone();
                    self.send(Change::Applied(object)).await;
                    position.advance_to(revision);
                }
                Event::Deleted { metadata } => {
                    self.send(Change::Deleted(metadata.key())).await;
                    position.advance_to(metadata.revision());
                }
                Event::Bookmark { metadata } => position.version = metadata.resource_version,
                Event::Error { code, message } => return Err(WatchError::Ended { code, message }),
            }
        }
        Ok(())
    }

    async fn read(stream: &mut Stream, line: &mut Vec<u8>) -> Result<Event<K>, WatchError> {
        line.clear();
        let read = stream.read_until(b'\n', line).await;
        read.map_err(WatchError::Broken)?;
        if !line.ends_with(b"\n") {
            return Err(WatchError::Closed);
        }
        let event =
            serde_json::from_slice(line).or_else(|error| match serde_json::from_slice(line)? {
                Event::Added(object) | Event::Modified(object) => {
                    decode_object(&object).map(Event::Modified)
                }
                _ => Err(error),
            });
        event.map_err(WatchError::Unreadable)
    }

    async fn send(&self, change: Change<K>) {
        // The receiver goes only with the `Watch`, which aborts this task.
        let _ = self.sender.send(change).await;
    }
}
