//! The Kubernetes objects of a bundle.
//!
//! Only the kinds that shape the network are read, so never a Secret or a ConfigMap. Of pods,
//! annotations and Events, which hold whatever their authors like, only listed fields are kept.

use anyhow::Result;
use serde_json::{Value, json};

use super::archive::Archive;
use super::redact::Redactor;
use crate::api_server::api::Api;
use crate::api_server::events;
use crate::config::Config;
use crate::objects::attachment_definition::PLUGIN_TYPE;
use crate::objects::cluster::with_watched_kinds;
use crate::objects::{self, Kind};

const METADATA: &[&str] = &[
    "creationTimestamp",
    "deletionTimestamp",
    "finalizers",
    "generation",
    "labels",
    "name",
    "namespace",
    "ownerReferences",
    "resourceVersion",
    "uid",
];
/// The starts of the annotations that we read.
const ANNOTATIONS: &[&str] = &[
    "k8s.ovn.org/",
    "k8s.v1.cni.cncf.io/network",
    "k8s.v1.cni.cncf.io/policy-for",
    "kubernetes.io/config.mirror",
    "kubernetes.io/egress-bandwidth",
    "kubernetes.io/ingress-bandwidth",
    "kubevirt.io/domain",
    "kubevirt.io/migration-target-ready-timestamp",
    "service.kubernetes.io/topology-mode",
    "v1.multus-cni.io/default-network",
];
const CONTAINER: &[&str] = &["image", "name", "ports", "restartPolicy"];
const POD_STATUS: &[&str] = &["hostIP", "phase", "podIP", "podIPs", "reason", "startTime"];
const CONDITION: &[&str] = &["lastTransitionTime", "reason", "status", "type"];
const EVENT: &[&str] = &[
    "count",
    "firstTimestamp",
    "involvedObject",
    "lastTimestamp",
    "reason",
    "source",
    "type",
];

/// Where the objects of one kind are listed.
pub(super) struct Source {
    pub plural: &'static str,
    path: String,
    selector: String,
}

macro_rules! watched {
    ($($field:ident: $kind:ident),* $(,)?) => {
        fn watched(config: &Config) -> Vec<Source> {
            [$(Source::of::<objects::$kind>(config)),*].into_iter().flatten().collect()
        }
    };
}
with_watched_kinds!(watched);

pub(super) fn sources(config: &Config) -> Vec<Source> {
    let namespace = &config.kubernetes.config_namespace;
    let leases = format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases");
    let ours = format!("source={}", events::SOURCE);
    let others = [
        (
            "servicecidrs",
            "/apis/networking.k8s.io/v1/servicecidrs",
            "",
        ),
        ("leases", &leases, ""),
        ("events", "/api/v1/events", &ours),
        (
            "sandbox-events",
            "/api/v1/events",
            "reason=FailedCreatePodSandBox",
        ),
    ];
    let others = others.map(|(plural, path, selector)| Source {
        plural,
        path: path.to_owned(),
        selector: selector.to_owned(),
    });
    watched(config).into_iter().chain(others).collect()
}

impl Source {
    fn of<K: Kind>(config: &Config) -> Option<Self> {
        (K::source(config) != objects::Source::ThisProcess).then(|| Self {
            plural: K::PLURAL,
            path: K::collection_path(""),
            selector: String::new(),
        })
    }

    /// Writes one object on each line, which `plan -f` and `explain -f` read. A kind that is not
    /// installed, or has no object, gets no file.
    pub async fn copy(&self, api: &Api, archive: &Archive, file: &str) -> Result<()> {
        let (mut draft, mut token) = (None, String::new());
        loop {
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs([("limit", "500"), ("continue", &token)])
                .append_pair("fieldSelector", &self.selector)
                .finish();
            let page: Value = match api.get(&format!("{}?{query}", self.path)).await {
                Err(error) if error.is_not_found() => return Ok(()),
                page => page?,
            };
            let kind = page["kind"].as_str().unwrap_or_default();
            let kind = kind.trim_end_matches("List");
            for object in page["items"].as_array().into_iter().flatten() {
                let mut object = without_secrets(kind, object);
                (object["kind"], object["apiVersion"]) = (kind.into(), page["apiVersion"].clone());
                let draft = match &mut draft {
                    Some(draft) => draft,
                    none => none.insert(archive.draft(file)?),
                };
                draft.write(&format!("{object}\n"))?;
            }
            token = (page["metadata"]["continue"].as_str().unwrap_or_default()).to_owned();
            if token.is_empty() {
                return Ok(());
            }
        }
    }
}

fn filtered(object: &Value, keeps: impl Fn(&str) -> bool) -> Value {
    let fields = object.as_object().into_iter().flatten();
    let kept = fields.filter(|(name, _)| keeps(name));
    kept.map(|(name, value)| (name, value.clone())).collect()
}

fn only(object: &Value, names: &[&str]) -> Value {
    filtered(object, |name| names.contains(&name))
}

fn each(list: &Value, keep: impl Fn(&Value) -> Value) -> Value {
    list.as_array().into_iter().flatten().map(keep).collect()
}

fn without_secrets(kind: &str, object: &Value) -> Value {
    let mut kept = match kind {
        "Pod" => pod(object),
        "Event" => {
            let mut event = only(object, EVENT);
            let message = object["message"].as_str().unwrap_or_default();
            event["message"] = Redactor::default().text(message).into();
            event
        }
        "NetworkAttachmentDefinition" => {
            json!({"spec": {"config": cni_config(&object["spec"]["config"])}})
        }
        "Node" => {
            let status = only(&object["status"], &["addresses", "conditions", "nodeInfo"]);
            json!({"spec": object["spec"], "status": status})
        }
        _ => filtered(object, |name| name != "metadata"),
    };
    let is_read = |name: &str| ANNOTATIONS.iter().any(|start| name.starts_with(start));
    kept["metadata"] = only(&object["metadata"], METADATA);
    kept["metadata"]["annotations"] = filtered(&object["metadata"]["annotations"], is_read);
    kept
}

/// Another plugin's configuration may hold a credential, so only its type is kept.
fn cni_config(text: &Value) -> String {
    let Ok(whole) = serde_json::from_str::<Value>(text.as_str().unwrap_or("{}")) else {
        return "(not JSON)".to_owned();
    };
    let plugin = whole.pointer("/plugins/0").unwrap_or(&whole);
    let mut kept = filtered(plugin, |name| {
        name == "type" || plugin["type"] == PLUGIN_TYPE
    });
    kept["name"] = whole["name"].clone();
    kept.to_string()
}

/// A message in its status may quote its log or its environment, so only ours is kept.
fn pod(object: &Value) -> Value {
    let mut spec = only(&object["spec"], &["dnsPolicy", "hostNetwork", "nodeName"]);
    for list in ["containers", "initContainers"] {
        spec[list] = each(&object["spec"][list], |it| only(it, CONTAINER));
    }
    let mut status = only(&object["status"], POD_STATUS);
    status["conditions"] = each(&object["status"]["conditions"], |condition| {
        let kind = condition["type"].as_str().unwrap_or_default();
        match kind.starts_with("k8s.ovn.org/") {
            true => condition.clone(),
            false => only(condition, CONDITION),
        }
    });
    status["containerStatuses"] = each(&object["status"]["containerStatuses"], |container| {
        let mut kept = only(container, &["name", "ready", "restartCount"]);
        for when in ["state", "lastState"] {
            let states = container[when].as_object().into_iter().flatten();
            let facts = ["exitCode", "finishedAt", "reason", "startedAt"];
            kept[when] = states.map(|(name, it)| (name, only(it, &facts))).collect();
        }
        kept
    });
    json!({"spec": spec, "status": status})
}
