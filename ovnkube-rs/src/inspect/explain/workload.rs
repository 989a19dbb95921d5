//! A Deployment or another workload as an end of a connection.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use smol_str::format_smolstr;

use super::ends::End;
use super::view::{ClusterView, template_pod};
use crate::api_server::api::Api;
use crate::inspect::manifests::Manifests;
use crate::net::selector::Selector;
use crate::objects::ObjectKey;
use crate::objects::store::Change;

/// Policies tell replicas apart only by their labels, their ports' names and their addresses. Two of
/// each sort are enough to ask about a connection between replicas.
const REPLICAS: usize = 2;

#[derive(Debug, PartialEq)]
pub(super) struct WorkloadKind {
    kind: &'static str,
    group: &'static str,
    pub short: &'static str,
}

const fn kind(kind: &'static str, group: &'static str, short: &'static str) -> WorkloadKind {
    WorkloadKind { kind, group, short }
}

static KINDS: [WorkloadKind; 7] = [
    kind("Deployment", "apis/apps", "deploy"),
    kind("StatefulSet", "apis/apps", "sts"),
    kind("DaemonSet", "apis/apps", "ds"),
    kind("ReplicaSet", "apis/apps", "rs"),
    kind("ReplicationController", "api", "rc"),
    kind("Job", "apis/batch", "job"),
    kind("CronJob", "apis/batch", "cj"),
];

impl WorkloadKind {
    /// Takes the names that kubectl does.
    pub fn named(word: &str) -> Option<&'static Self> {
        let word = word.trim_end_matches(".apps").trim_end_matches(".batch");
        let singular = word.strip_suffix('s').unwrap_or(word);
        (KINDS.iter()).find(|it| it.short == word || it.kind.eq_ignore_ascii_case(singular))
    }

    async fn read(&self, key: &ObjectKey, source: Origin<'_>) -> Result<Option<Value>> {
        match source {
            Origin::Manifests(manifests) => {
                let found = (manifests.iter()).find(|it| it.kind == self.kind && it.key == *key);
                Ok(found.map(|it| it.object.clone()))
            }
            Origin::Cluster(api) => {
                let (group, plural) = (self.group, self.kind.to_lowercase() + "s");
                let ObjectKey { namespace, name } = key;
                let path = format!("/{group}/v1/namespaces/{namespace}/{plural}/{name}");
                match api.get(&path).await {
                    Err(error) if error.is_not_found() => Ok(None),
                    object => Ok(Some(object?)),
                }
            }
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    Manifests(&'a Manifests),
    Cluster(&'a Api),
}

impl ClusterView {
    /// Turns `KIND/NAME` into what it stands for, and finds a workload's pods. Other ends stay.
    pub async fn expand(&mut self, end: &End, namespace: &str, source: Origin<'_>) -> Result<End> {
        let (kind, key) = match end {
            End::Workload(kind, key, _) => (*kind, key.clone()),
            // A namespace may be called `deploy` or `svc`, and what is in it comes first.
            End::Pod(key) if !self.has_pod_or_service(key) => {
                let short = ObjectKey::new(namespace, key.name.clone());
                match (key.namespace.as_str(), WorkloadKind::named(&key.namespace)) {
                    (_, Some(kind)) => (kind, short),
                    ("svc" | "service", _) => return Ok(End::Service(short)),
                    ("pod", _) => return Ok(End::Pod(short)),
                    _ => return Ok(end.clone()),
                }
            }
            _ => return Ok(end.clone()),
        };
        let object = kind.read(&key, source).await?;
        let place = self.place();
        let object =
            object.with_context(|| format!("there is no {} {key} in {place}", kind.kind))?;
        let pods = self.pods_of(kind, &key, &object);
        let pods = pods.with_context(|| format!("{} {key} is invalid", kind.kind))?;
        Ok(End::Workload(kind, key, pods))
    }

    fn has_pod_or_service(&self, key: &ObjectKey) -> bool {
        self.cluster.pods.get(key).is_some() || self.cluster.services.get(key).is_some()
    }

    /// Some of its running pods or, if it has none, a pod that is made from its template.
    fn pods_of(
        &mut self,
        kind: &WorkloadKind,
        key: &ObjectKey,
        object: &Value,
    ) -> Result<Vec<ObjectKey>> {
        let selector = match &object["spec"]["selector"] {
            labels if kind.kind == "ReplicationController" => json!({"matchLabels": labels}),
            selector => selector.clone(),
        };
        let selector = Selector::read(&selector).map_err(|problem| anyhow!(problem))?;
        let mut running = Vec::from_iter(self.cluster.pods.in_namespace(&key.namespace));
        running.retain(|pod| {
            let is_selected = !selector.is_empty() && selector.matches(&pod.labels);
            is_selected && !pod.finished && !self.workloads.contains(&pod.key)
        });
        let all = running.len();
        let mut sorts = BTreeMap::new();
        running.retain(|pod| {
            let ports = pod.named_ports.iter().map(|it| (&it.name, it.port));
            let sort = (Vec::from_iter(pod.labels.iter()), Vec::from_iter(ports));
            *sorts.entry(sort).and_modify(|it| *it += 1).or_insert(1) <= REPLICAS
        });
        if running.len() < all {
            self.notes.insert(format!(
                "Of the {all} pods of {} {key}, {} are shown. Each of the others has the labels and \
                 ports of one of these, but an ipBlock could tell it apart.",
                kind.kind,
                running.len()
            ));
        }
        if !running.is_empty() {
            return Ok(running.iter().map(|pod| pod.key.clone()).collect());
        }

        let mut pod = template_pod(kind.kind, key, object)?.context("it has no pod template")?;
        if self
            .cluster
            .pods
            .get(key)
            .is_some_and(|other| *other != pod)
        {
            pod.key.name = format_smolstr!("{}.{}", key.name, kind.short);
        }
        if !self.is_offline {
            let note = format!("{} {key} is judged by its pod template.", kind.kind);
            self.notes.insert(note);
        }
        let key = pod.key.clone();
        self.cluster.pods.apply(Change::Applied(pod));
        self.workloads.insert(key.clone());
        Ok(vec![key])
    }
}
