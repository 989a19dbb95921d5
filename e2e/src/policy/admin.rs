//! What the admin and baseline tiers say of a probe.

use std::net::IpAddr;

use serde_json::{Value, json};

use super::{Evaluator, Probe, cidr_holds, empty_or_any, selects};
use crate::members;

fn tier_of(policy: &Value) -> &str {
    match policy["kind"].as_str() {
        Some("AdminNetworkPolicy") => "Admin",
        Some("BaselineAdminNetworkPolicy") => "Baseline",
        _ => policy["spec"]["tier"].as_str().unwrap_or_default(),
    }
}

impl Evaluator {
    /// Whether `tier` allows the probe at `pod`; `None` if no rule matches, or one passes.
    pub(super) fn tier_verdict(
        &self,
        tier: &str,
        probe: Probe,
        pod: &Value,
        other: IpAddr,
        [rules, peers]: [&str; 2],
    ) -> Option<bool> {
        let policies = self.admin_policies.iter().filter(|it| tier_of(it) == tier);
        let mut policies =
            Vec::from_iter(policies.filter(|it| self.selects_pod(&it["spec"]["subject"], pod)));
        // The API leaves the order of equal priorities open, and the product documents this one.
        policies.sort_by_key(|it| {
            let priority = it["spec"]["priority"].as_u64().unwrap_or(u64::MAX);
            (
                priority,
                it["kind"].as_str(),
                it["metadata"]["name"].as_str(),
            )
        });
        for rule in policies.iter().flat_map(|it| members(&it["spec"][rules])) {
            let allows = rule["action"] == "Allow" || rule["action"] == "Accept";
            let peers = members(&rule[peers]);
            if peers.contains(&json!({})) {
                match allows {
                    true => continue,
                    false => return Some(false),
                }
            }
            let ports = rule.get("ports").unwrap_or(&rule["protocols"]);
            if peers.iter().any(|peer| self.is_admin_peer(peer, other))
                && empty_or_any(ports, |port| self.is_admin_port(port, probe))
            {
                return (rule["action"] != "Pass").then_some(allows);
            }
        }
        None
    }

    fn selects_pod(&self, selector: &Value, pod: &Value) -> bool {
        match (selector.get("namespaces"), selector.get("pods")) {
            (Some(namespaces), _) => self.selects_namespace_of(namespaces, pod),
            (_, Some(pods)) => {
                self.selects_namespace_of(&pods["namespaceSelector"], pod)
                    && selects(&pods["podSelector"], pod)
            }
            _ => false,
        }
    }

    fn is_admin_peer(&self, peer: &Value, address: IpAddr) -> bool {
        self.pod_at(address)
            .is_some_and(|pod| self.selects_pod(peer, pod))
            || members(&peer["networks"])
                .iter()
                .any(|cidr| cidr_holds(cidr, address))
            || (peer.get("nodes"))
                .is_some_and(|nodes| self.node_addresses(nodes).contains(&address))
    }

    /// Rewrites the port in the form of a NetworkPolicy's.
    fn is_admin_port(&self, port: &Value, probe: Probe) -> bool {
        let own_protocol = json!(probe.protocol.to_uppercase());
        let of_own_protocol = &port[probe.protocol]["destinationPort"];
        let name = port
            .get("namedPort")
            .unwrap_or(&port["destinationNamedPort"]);
        let forms = [
            (&own_protocol, name, None),
            (&own_protocol, &of_own_protocol["number"], None),
            (
                &own_protocol,
                &of_own_protocol["range"]["start"],
                Some(&of_own_protocol["range"]["end"]),
            ),
            (
                &port["portNumber"]["protocol"],
                &port["portNumber"]["port"],
                None,
            ),
            (
                &port["portRange"]["protocol"],
                &port["portRange"]["start"],
                Some(&port["portRange"]["end"]),
            ),
        ];
        forms.into_iter().any(|(protocol, first, last)| {
            let port =
                json!({"protocol": protocol, "port": first, "endPort": last.unwrap_or(first)});
            !first.is_null() && self.is_port(&port, probe)
        })
    }
}
