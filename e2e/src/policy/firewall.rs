//! What the EgressFirewall of a probe's source says of it.

use serde_json::Value;

use super::{Evaluator, Probe, cidr_holds, empty_or_any};
use crate::members;

impl Evaluator {
    pub(super) fn firewall_allows(&self, probe: Probe) -> bool {
        let to = probe.destination.ip();
        let (Some(pod), None) = (self.pod_at(probe.source), self.pod_at(to)) else {
            return true;
        };
        let is_its = |it: &&Value| it["metadata"]["namespace"] == pod["metadata"]["namespace"];
        let firewalls = self.firewalls.iter().filter(is_its);
        let mut rules = firewalls.flat_map(|it| members(&it["spec"]["egress"]));
        let first = rules.find(|rule| {
            let is_destination = match rule["to"].get("nodeSelector") {
                Some(nodes) => self.node_addresses(nodes).contains(&to),
                None => cidr_holds(&rule["to"]["cidrSelector"], to),
            };
            is_destination && empty_or_any(&rule["ports"], |port| self.is_port(port, probe))
        });
        first.is_none_or(|rule| rule["type"] == "Allow")
    }
}
