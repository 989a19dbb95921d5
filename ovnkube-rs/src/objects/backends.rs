//! Which endpoints take a Service's new connections. The planner and the agent must agree on this.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::net::SocketAddr;

use foldhash::HashMap;
use smol_str::SmolStr;

use super::{Endpoint, EndpointSlice, ServicePort};
use crate::net::Family;

/// The endpoints behind one port of a Service, in one family.
pub(crate) struct Backends<'a> {
    all: Vec<Backend<'a>>,
    /// Spares each of many nodes a look at every endpoint.
    by_node: OnceCell<HashMap<&'a str, Vec<Backend<'a>>>>,
}

type Backend<'a> = (SocketAddr, &'a Endpoint);

impl<'a> Backends<'a> {
    pub fn new(
        slices: impl IntoIterator<Item = &'a EndpointSlice>,
        port: &ServicePort,
        family: Family,
    ) -> Self {
        let mut backends = Vec::new();
        for slice in slices {
            // A named target port may have another number in each slice.
            let Some(target_port) = slice.target_port(port) else {
                continue;
            };
            let endpoints = slice.endpoints.iter();
            backends.extend(
                endpoints
                    .filter(|endpoint| Family::of(endpoint.ip) == family)
                    .map(|endpoint| (SocketAddr::new(endpoint.ip, target_port), endpoint)),
            );
        }
        Self {
            all: backends,
            by_node: OnceCell::new(),
        }
    }

    pub fn endpoints(&self) -> impl Iterator<Item = &'a Endpoint> {
        self.all.iter().map(|(_, endpoint)| *endpoint)
    }

    /// For the `Cluster` traffic policy, without hints.
    pub fn anywhere(&self) -> BTreeSet<SocketAddr> {
        ready_or_draining(&self.all)
    }

    /// For the `Local` traffic policy.
    pub fn on(&self, node: &str) -> BTreeSet<SocketAddr> {
        let by_node = self.by_node.get_or_init(|| {
            let mut by_node = HashMap::<_, Vec<_>>::default();
            for &(address, endpoint) in &self.all {
                by_node
                    .entry(endpoint.node.as_str())
                    .or_default()
                    .push((address, endpoint));
            }
            by_node
        });
        ready_or_draining(by_node.get(node).map_or(&[][..], Vec::as_slice))
    }

    /// For the `Cluster` traffic policy on a node: those hinted for it, else for its zone, else all.
    pub fn near(&self, node: &str, zone: Option<&str>) -> BTreeSet<SocketAddr> {
        let hinted_for = |name: &str, hints: Hints| {
            let chosen = select(&self.all, |endpoint| {
                endpoint.ready && hints(endpoint).iter().any(|hint| hint == name)
            });
            (self.all_have(hints) && !chosen.is_empty()).then_some(chosen)
        };
        hinted_for(node, NODE_HINTS)
            .or_else(|| hinted_for(zone?, ZONE_HINTS))
            .unwrap_or_else(|| self.anywhere())
    }

    /// Whether [`Self::near`] can differ from [`Self::anywhere`].
    pub fn are_hinted(&self) -> bool {
        self.all_have(NODE_HINTS) || self.all_have(ZONE_HINTS)
    }

    /// Hints on only some endpoints are a change under way, and following them could overload those.
    fn all_have(&self, hints: Hints) -> bool {
        let mut ready = self
            .endpoints()
            .filter(|endpoint| endpoint.ready)
            .peekable();
        ready.peek().is_some() && ready.all(|endpoint| !hints(endpoint).is_empty())
    }
}

fn ready_or_draining(backends: &[Backend]) -> BTreeSet<SocketAddr> {
    let any_ready = backends.iter().any(|(_, endpoint)| endpoint.ready);
    select(backends, |endpoint| endpoint.ready || !any_ready)
}

fn select(backends: &[Backend], eligible: impl Fn(&Endpoint) -> bool) -> BTreeSet<SocketAddr> {
    let chosen = backends.iter().filter(|(_, endpoint)| eligible(endpoint));
    chosen.map(|(address, _)| *address).collect()
}

type Hints = fn(&Endpoint) -> &[SmolStr];
const NODE_HINTS: Hints = |endpoint| &endpoint.for_nodes;
const ZONE_HINTS: Hints = |endpoint| &endpoint.for_zones;

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn slice(port: u16, endpoints: Value) -> EndpointSlice {
        let ports = json!([{"name": "web", "port": port}]);
        from_value(json!({"ports": ports, "endpoints": endpoints})).unwrap()
    }

    fn backends(slices: &[EndpointSlice], family: Family) -> Backends<'_> {
        let port = from_value(json!({"name": "web", "port": 80})).unwrap();
        Backends::new(slices, &port, family)
    }

    fn texts(addresses: BTreeSet<SocketAddr>) -> Vec<String> {
        addresses.iter().map(SocketAddr::to_string).collect()
    }

    #[test]
    fn a_draining_endpoint_is_the_last_resort_of_each_family_and_node() {
        let draining = json!({"ready": false, "serving": true, "terminating": true});
        let slices = [
            slice(81, json!([{"addresses": ["10.0.0.1"], "nodeName": "a"}])),
            slice(
                82,
                json!([{"addresses": ["10.0.0.2"], "nodeName": "b", "conditions": draining}]),
            ),
            slice(
                83,
                json!([{"addresses": ["fd00::2"], "nodeName": "b", "conditions": draining}]),
            ),
        ];
        let v4 = backends(&slices, Family::V4);
        assert_eq!(texts(v4.anywhere()), ["10.0.0.1:81"]);
        assert_eq!(texts(v4.on("b")), ["10.0.0.2:82"]);
        assert!(v4.on("c").is_empty());
        assert_eq!(
            texts(backends(&slices, Family::V6).anywhere()),
            ["[fd00::2]:83"]
        );
        assert_eq!(
            texts(backends(&slices[1..], Family::V4).anywhere()),
            ["10.0.0.2:82"]
        );
    }

    #[test]
    fn hints_prefer_the_node_then_the_zone_and_count_only_when_complete() {
        let hinted = |ip, node, zone| json!({"addresses": [ip], "hints": {"forNodes": [{"name": node}], "forZones": [{"name": zone}]}});
        let endpoints = [
            hinted("10.0.0.1", "a", "east"),
            hinted("10.0.0.2", "b", "east"),
            hinted("10.0.0.3", "c", "west"),
        ];
        let slices = [
            slice(80, json!(endpoints)),
            slice(80, json!([{"addresses": ["10.0.0.4"]}])),
        ];
        let complete = backends(&slices[..1], Family::V4);
        assert_eq!(texts(complete.near("a", Some("east"))), ["10.0.0.1:80"]);
        assert_eq!(
            texts(complete.near("d", Some("east"))),
            ["10.0.0.1:80", "10.0.0.2:80"]
        );
        assert_eq!(complete.near("d", Some("north")).len(), 3);
        assert_eq!(complete.near("d", None).len(), 3);

        let partial = backends(&slices, Family::V4);
        assert!(!partial.are_hinted());
        assert_eq!(partial.near("a", Some("east")).len(), 4);
    }
}
