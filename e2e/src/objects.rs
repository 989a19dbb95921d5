//! Minimal Kubernetes objects. [`With::with`] adds whatever else a test needs.

use std::net::{Ipv4Addr, Ipv6Addr};

use serde_json::{Map, Value, json};

use crate::{Families, Kind};

/// Merges more fields into a JSON value.
pub trait With {
    /// Applies a JSON merge patch: objects merge, `null` removes, and anything else replaces.
    #[must_use]
    fn with(self, patch: Value) -> Value;
}

impl With for Value {
    fn with(self, patch: Value) -> Value {
        let Value::Object(changes) = patch else {
            return patch;
        };
        let mut fields = match self {
            Value::Object(fields) => fields,
            _ => Map::new(),
        };
        for (name, change) in changes {
            let old = fields.remove(&name).unwrap_or_default();
            if !change.is_null() {
                fields.insert(name, old.with(change));
            }
        }
        Value::Object(fields)
    }
}

/// An object that has only a name.
pub fn named(Kind(version, kind): Kind, key: &str) -> Value {
    let (namespace, name) = split_key(key);
    json!({"apiVersion": version, "kind": kind})
        .with(json!({"metadata": {"name": name, "namespace": namespace}}))
}

/// A Namespace.
pub fn namespace(name: &str) -> Value {
    named(Kind::NAMESPACE, name)
}

/// A ready Linux Node with the annotations that its agent would publish.
///
/// Its chassis is `chassis-NAME`, and its addresses are 172.18.0.10 and fd00:172:18::a plus `index`.
pub fn node(name: &str, index: u16, families: Families) -> Value {
    let host = index + 10;
    let [high, low] = host.to_be_bytes();
    let v4 = Ipv4Addr::new(172, 18, high, low).to_string();
    let v6 = Ipv6Addr::new(0xfd00, 0x172, 0x18, 0, 0, 0, 0, host).to_string();
    let cidrs = families.pick(format!("{v4}/16"), format!("{v6}/64"));
    let primary: Value = families
        .pick("ipv4", "ipv6")
        .into_iter()
        .zip(cidrs.clone())
        .collect();
    let gateway = json!({"default": {
        "mode": "shared",
        "bridge-id": "breth0",
        "interface-id": format!("breth0_{name}"),
        "mac-address": format!("02:42:ac:12:{high:02x}:{low:02x}"),
        "ip-addresses": cidrs,
        "next-hops": families.pick("172.18.0.1", "fd00:172:18::1"),
        "node-port-enable": "true",
        "vlan-id": "0",
    }});
    let addresses = families.pick(v4, v6).into_iter();
    let addresses: Value = addresses
        .map(|ip| json!({"type": "InternalIP", "address": ip}))
        .collect();
    named(Kind::NODE, name).with(json!({
        "metadata": {
            "labels": {"kubernetes.io/os": "linux"},
            "annotations": {
                "k8s.ovn.org/node-chassis-id": format!("chassis-{name}"),
                "k8s.ovn.org/l3-gateway-config": gateway.to_string(),
                "k8s.ovn.org/node-primary-ifaddr": primary.to_string(),
                "k8s.ovn.org/host-cidrs": json!(cidrs).to_string(),
                "k8s.ovn.org/zone-name": "global",
            },
        },
        "status": {"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]},
    }))
}

/// A Pod scheduled on `node`, whose port 8080 is named `http`.
pub fn pod(key: &str, node: &str) -> Value {
    named(Kind::POD, key).with(json!({"spec": {
        "nodeName": node,
        "containers": [{
            "name": "app",
            "image": "example.invalid/app",
            "ports": [{"name": "http", "containerPort": 8080}],
        }],
    }}))
}

/// The status that a kubelet gives a running pod, for [`crate::Api::patch_status`].
pub fn running(addresses: &[impl AsRef<str>]) -> Value {
    let addresses: Vec<_> = addresses.iter().map(AsRef::as_ref).collect();
    json!({
        "phase": "Running",
        "podIP": addresses.first(),
        "podIPs": addresses.iter().map(|ip| json!({"ip": ip})).collect::<Value>(),
        "conditions": [{"type": "Ready", "status": "True"}],
    })
}

/// A ClusterIP Service on `cluster_ips`, whose TCP port 80 is named `http` and leads to 8080.
pub fn service(key: &str, cluster_ips: &[&str]) -> Value {
    named(Kind::SERVICE, key).with(json!({"spec": {
        "clusterIP": cluster_ips.first(),
        "clusterIPs": cluster_ips,
        "ipFamilies": cluster_ips.iter().map(|ip| family(ip)).collect::<Value>(),
        "ipFamilyPolicy": if cluster_ips.len() > 1 { "RequireDualStack" } else { "SingleStack" },
        "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": 8080}],
    }}))
}

/// An EndpointSlice for a [`service`] of that name, with ready `addresses` of one family.
pub fn endpoint_slice(key: &str, service: &str, addresses: &[impl AsRef<str>]) -> Value {
    let addresses: Vec<_> = addresses.iter().map(AsRef::as_ref).collect();
    let conditions = json!({"ready": true, "serving": true, "terminating": false});
    let endpoints = addresses
        .iter()
        .map(|ip| json!({"addresses": [ip], "conditions": conditions}));
    named(Kind::ENDPOINT_SLICE, key).with(json!({
        "metadata": {"labels": {"kubernetes.io/service-name": service}},
        "addressType": addresses.first().map_or("IPv4", |ip| family(ip)),
        "ports": [{"name": "http", "protocol": "TCP", "port": 8080}],
        "endpoints": endpoints.collect::<Value>(),
    }))
}

/// A NetworkPolicy.
pub fn network_policy(key: &str, spec: Value) -> Value {
    named(Kind::NETWORK_POLICY, key).with(json!({"spec": spec}))
}

/// A selector for the label `app=NAME`.
pub fn app(name: &str) -> Value {
    json!({"matchLabels": {"app": name}})
}

/// The `namespace/name` or `name` of an object.
pub fn key_of(object: &Value) -> String {
    let parts = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
    parts.into_iter().flatten().collect::<Vec<_>>().join("/")
}

pub(crate) fn split_key(key: &str) -> (Option<&str>, &str) {
    key.split_once('/')
        .map_or((None, key), |(namespace, name)| (Some(namespace), name))
}

fn family(address: &str) -> &'static str {
    if address.contains(':') {
        "IPv6"
    } else {
        "IPv4"
    }
}
