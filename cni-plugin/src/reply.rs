//! The agent's answer to a call that succeeded.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::Serialize;
use serde_json::{Value, json};

use crate::Sandbox;

/// The body of a 200 response. The default is the answer to anything but ADD.
#[derive(Debug, Clone, Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Reply {
    /// This is never null, since Go ovnkube's plugin would then set up the interface itself.
    result: CniResult,
    /// Go ovnkube's plugin reads this without checking for null.
    kube_auth: Empty,
}

#[derive(Debug, Clone, Default, Serialize)]
struct Empty {}

#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct CniResult {
    cni_version: &'static str,
    interfaces: Vec<Value>,
    ips: Vec<Value>,
    routes: Vec<Value>,
}

impl Default for CniResult {
    fn default() -> Self {
        Self {
            cni_version: "1.0.0",
            interfaces: Vec::new(),
            ips: Vec::new(),
            routes: Vec::new(),
        }
    }
}

impl Reply {
    /// Lists an interface on the host.
    pub fn host_interface(&mut self, name: &str) {
        self.result.interfaces.push(json!({"name": name}));
    }

    /// Lists the sandbox's interface, with each address and its gateway.
    pub fn sandbox_interface(
        &mut self,
        sandbox: &Sandbox,
        mac: &str,
        mtu: u32,
        addresses: impl IntoIterator<Item = (IpNetwork, Option<IpAddr>)>,
    ) {
        let index = self.result.interfaces.len();
        self.result.interfaces.push(json!({
            "name": sandbox.attachment.interface,
            "mac": mac,
            "mtu": mtu,
            "sandbox": sandbox.netns,
        }));
        for (address, gateway) in addresses {
            let ip = json!({"interface": index, "address": address});
            self.result.ips.push(with(ip, "gateway", gateway));
        }
    }

    /// Lists a route in the sandbox.
    pub fn route(&mut self, destination: IpNetwork, gateway: Option<IpAddr>) {
        let route = json!({"dst": destination});
        self.result.routes.push(with(route, "gw", gateway));
    }
}

fn with(mut object: Value, key: &str, address: Option<IpAddr>) -> Value {
    if let Some(address) = address {
        object[key] = json!(address);
    }
    object
}
