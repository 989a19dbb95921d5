//! Publishes warnings as Kubernetes Events.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;

use super::api::{Api, ApiError};
use crate::objects::warning::{ObjectRef, Warning};

pub(crate) const SOURCE: &str = "ovnkube-rs";
/// The API server refuses a longer message in its newer Events API.
const MESSAGE_LIMIT: usize = 1024;

impl Warning {
    pub async fn publish(&self, api: &Api) -> Result<(), ApiError> {
        let ObjectRef {
            kind,
            api_version,
            key,
            uid,
        } = &self.subject;
        let namespace = if key.namespace.is_empty() {
            "default"
        } else {
            &key.namespace
        };
        let now = Time(Timestamp::now());
        let event = json!({
            "metadata": {"generateName": "ovnkube-rs-"},
            "involvedObject": {
                "kind": kind,
                "apiVersion": api_version,
                "namespace": key.namespace,
                "name": key.name,
                "uid": uid,
            },
            "type": "Warning",
            "reason": self.reason,
            "message": &self.message[..self.message.floor_char_boundary(MESSAGE_LIMIT)],
            "source": {"component": SOURCE},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let path = format!("/api/v1/namespaces/{namespace}/events");
        api.create(&path, &event).await.map(|IgnoredAny| ())
    }
}
