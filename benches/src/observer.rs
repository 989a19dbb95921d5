//! Records when a controller's results first appear in the API server and in the northbound
//! database.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::AsyncBufReadExt;
use futures::TryStreamExt;
use http::Method;
use http::header::ACCEPT;
use ovnkube_e2e::Api;
use ovnkube_e2e::workload::{FIRST_POLICY_PORT, POD_NETWORKS};
use ovnkube_ovsdb::{Event, Monitor, Options, Record, Replica, Session, TableRequest};
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::runtime::Runtime;

use crate::requests::METADATA_ONLY;

/// A visible result of a controller's work. Go ovnkube produces the same ones.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Milestone {
    /// The annotation of the pod with this key.
    Annotation(String),
    /// A logical switch port of this name.
    PortRow(String),
    /// The load balancer of the Service with this key.
    Balancer(String),
    /// The ACL of the NetworkPolicy that selects this app.
    Rule(usize),
}

type ReadMilestone = fn(&str) -> Option<Milestone>;

const COLUMNS: [(&str, &str, ReadMilestone); 3] = [
    ("Logical_Switch_Port", "name", |name| {
        Some(Milestone::PortRow(name.to_owned()))
    }),
    ("Load_Balancer", "name", |name| {
        let (key, _) = name.strip_prefix("Service_")?.split_once('_')?;
        Some(Milestone::Balancer(key.to_owned()))
    }),
    ("ACL", "match", |text| {
        let (_, after) = text.split_once("tcp.dst")?;
        let mut numbers = after.split(|c: char| !c.is_ascii_digit());
        let port: usize = numbers.find_map(|number| number.parse().ok())?;
        port.checked_sub(FIRST_POLICY_PORT).map(Milestone::Rule)
    }),
];

#[derive(Default)]
struct Seen {
    milestones: HashMap<Milestone, Instant>,
    /// The only milestone that wakes the waiting thread. Waking it for others would take CPU from
    /// what is being measured.
    awaited: Option<Milestone>,
}

#[derive(Default)]
pub struct Observer {
    seen: Mutex<Seen>,
    arrived: Condvar,
}

impl Observer {
    /// Starts observing, for as long as `runtime` lasts.
    pub fn start(runtime: &Runtime, api: &Api, northbound: &str) -> Result<Arc<Self>> {
        let observer = Arc::<Self>::default();
        let list = api.request(Method::GET, "/api/v1/pods?limit=1", None)?;
        let version = list["metadata"]["resourceVersion"].as_str();
        let mut version = version.context("a list has no version")?.to_owned();
        let (pods, api) = (observer.clone(), api.clone());
        runtime.spawn(async move { while pods.follow_pods(&api, &mut version).await.is_ok() {} });

        let add = |monitor: Monitor, (table, column, _)| {
            monitor.table(TableRequest::records(table, [column]))
        };
        let monitor = COLUMNS
            .into_iter()
            .fold(Monitor::new("OVN_Northbound"), add);
        let replica = Replica::new(&monitor);
        let session = Session::new([northbound.parse()?], monitor, Options::default())?;
        runtime.spawn(observer.clone().follow_rows(session, replica));
        Ok(observer)
    }

    /// Waits for `milestone`, and returns when it was first seen; `None` after `timeout`.
    pub fn wait(&self, milestone: &Milestone, timeout: Duration) -> Option<Instant> {
        let mut seen = self.seen();
        seen.awaited = Some(milestone.clone());
        let absent = |seen: &mut Seen| !seen.milestones.contains_key(milestone);
        let waited = self.arrived.wait_timeout_while(seen, timeout, absent);
        let (seen, _) = waited.unwrap_or_else(PoisonError::into_inner);
        seen.milestones.get(milestone).copied()
    }

    /// Forgets the milestones that are rows. Call it after emptying the database.
    pub fn forget_rows(&self) {
        let milestones = &mut self.seen().milestones;
        milestones.retain(|milestone, _| matches!(milestone, Milestone::Annotation(_)));
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, milestone: Milestone) {
        let mut seen = self.seen();
        if seen.awaited.as_ref() == Some(&milestone) {
            self.arrived.notify_all();
        }
        seen.milestones
            .entry(milestone)
            .or_insert_with(Instant::now);
    }

    async fn follow_pods(&self, api: &Api, version: &mut String) -> Result<()> {
        #[derive(Deserialize)]
        struct Event {
            object: Object,
        }
        #[derive(Deserialize)]
        struct Object {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Metadata {
            namespace: String,
            name: String,
            resource_version: String,
            #[serde(default)]
            annotations: HashMap<String, IgnoredAny>,
        }

        let path = format!("/api/v1/pods?watch=true&resourceVersion={version}");
        let request = http::Request::get(path).header(ACCEPT, METADATA_ONLY);
        let stream = api
            .client()
            .request_stream(request.body(Vec::new())?)
            .await?;
        let mut lines = std::pin::pin!(stream.lines());
        while let Some(line) = lines.try_next().await? {
            let event: Event = serde_json::from_str(&line)
                .inspect_err(|_| eprintln!("the watch on pods has ended: {line}"))?;
            let pod = event.object.metadata;
            if pod.annotations.contains_key(POD_NETWORKS) {
                self.note(Milestone::Annotation(format!(
                    "{}/{}",
                    pod.namespace, pod.name
                )));
            }
            *version = pod.resource_version;
        }
        Ok(())
    }

    async fn follow_rows(
        self: Arc<Self>,
        mut session: Session,
        mut replica: Replica,
    ) -> Result<()> {
        loop {
            if let Event::Connected { update, .. } | Event::Update(update) = session.next().await {
                replica.apply(update, |change| {
                    let (.., read) = COLUMNS[change.table.index()];
                    let text = change.row::<Record>().and_then(|row| row[0].as_str());
                    text.and_then(read)
                        .into_iter()
                        .for_each(|milestone| self.note(milestone));
                })?;
            }
        }
    }
}
