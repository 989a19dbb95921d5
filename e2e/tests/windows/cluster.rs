//! The cluster around the Windows node. Tests that choose addresses annotate it themselves.

use std::fs;
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Families, Kind};
use serde_json::{Value, json};

use crate::machine::text;

pub const NODE: &str = "win";
pub const ADDRESS: &str = "172.18.0.50";
pub const SUBNET: &str = "k8s.ovn.org/hybrid-overlay-node-subnet";
pub const ROUTER_MAC: &str = "k8s.ovn.org/hybrid-overlay-distributed-router-gateway-mac";

pub struct Cluster {
    pub plane: ControlPlane,
}

impl Cluster {
    pub fn start() -> Result<Self> {
        let mut plane = ControlPlane::start()?;
        plane.families = Families::V4;
        Ok(Self { plane })
    }

    /// The administrator's kubeconfig, with its paths as Wine names them.
    pub fn kubeconfig(&self) -> Result<Value> {
        let text = fs::read_to_string(self.plane.api.kubeconfig())?;
        Ok(serde_json::from_str(&text.replace("\"/", "\"Z:/"))?)
    }

    /// Creates a Windows Node as kubelet would, with no annotations.
    pub fn register_windows_node(&self, name: &str, address: &str) -> Result<Value> {
        self.plane
            .api
            .create(&objects::named(Kind::NODE, name).with(json!({
                "metadata": {"labels": {"kubernetes.io/os": "windows"}},
                "status": {"addresses": [{"type": "InternalIP", "address": address}]},
            })))
    }

    pub fn add_windows_node(&self, name: &str, address: &str) -> Result<()> {
        self.register_windows_node(name, address)?;
        self.annotate(name, SUBNET, "10.128.2.0/23")
    }

    /// `node{index}`, with 10.129.(2 * index).0/23 at 172.18.0.(10 + index).
    pub fn add_linux_node(&self, index: u16) -> Result<()> {
        let name = format!("node{index}");
        let subnets = json!({"default": [format!("10.129.{}.0/23", 2 * index)]});
        self.plane.add_node(index)?;
        self.annotate(&name, "k8s.ovn.org/node-subnets", &subnets.to_string())?;
        self.annotate(&name, ROUTER_MAC, &format!("0a:58:0a:81:{index:02x}:03"))
    }

    pub fn annotate(&self, node: &str, key: &str, value: &str) -> Result<()> {
        (self.plane.api.annotate(Kind::NODE, node, key, Some(value))).map(drop)
    }

    pub fn annotation(&self, node: &str, key: &str) -> Result<String> {
        let node = self.plane.api.get(Kind::NODE, node)?;
        let value = node["metadata"]["annotations"].get(key);
        value.map(text).with_context(|| format!("no {key}"))
    }

    /// `default/NAME` at 10.128.2.`host`.
    pub fn add_pod(&self, name: &str, host: u8) -> Result<()> {
        let pod = objects::pod(&format!("default/{name}"), NODE);
        self.add_addressed(pod, Ipv4Addr::new(10, 128, 2, host))
    }

    /// Creates a pod with what a controller records when it assigns `address`.
    pub fn add_addressed(&self, pod: Value, address: Ipv4Addr) -> Result<()> {
        let [a, b, c, d] = address.octets();
        let mac = format!("0a:58:{a:02x}:{b:02x}:{c:02x}:{d:02x}");
        let networks = json!({"default": {
            "ip_addresses": [format!("{address}/23")],
            "mac_address": mac,
            "gateway_ips": [Ipv4Addr::new(a, b, c, 1)],
        }});
        let annotations = json!({"k8s.ovn.org/pod-networks": networks.to_string()});
        let pod = pod.with(json!({"metadata": {"annotations": annotations}}));
        let uid = text(&self.plane.api.create(&pod)?["metadata"]["uid"]);
        let message = format!("{mac} {address}; pod UID {uid}");
        let assigned =
            json!({"type": "k8s.ovn.org/AddressesAssigned", "status": "True", "message": message});
        let (key, status) = (objects::key_of(&pod), json!({"conditions": [assigned]}));
        (self.plane.api)
            .patch_status(Kind::POD, &key, &status)
            .map(drop)
    }

    /// `default/web` at 172.30.0.80:80 and node port 30080.
    pub fn add_service(&self, backends: &[&str]) -> Result<()> {
        let mut service = objects::service("default/web", &["172.30.0.80"]);
        service["spec"]["type"] = json!("NodePort");
        service["spec"]["ports"][0]["nodePort"] = json!(30080);
        self.plane.api.create(&service)?;
        let slice = objects::endpoint_slice("default/web-1", "web", backends);
        self.plane.api.create(&slice).map(drop)
    }

    pub fn set_backends(&self, backends: &[&str]) -> Result<()> {
        let slice = objects::endpoint_slice("default/web-1", "web", backends);
        (self
            .plane
            .api
            .patch(Kind::ENDPOINT_SLICE, "default/web-1", &slice))
        .map(drop)
    }
}
