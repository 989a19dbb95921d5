//! Seeded admin policies and firewalls.

use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use super::{Evaluator, Generator, OUTSIDE, PORT_NAMES, PORTS, PROTOCOLS, Probe, addresses};
use crate::Kind;

const PRIORITIES: [u16; 6] = [0, 7, 99, 100, 101, 1000];

impl Generator {
    fn one_to(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.0.usize(1..=most)).map(|_| make(self)).collect()
    }

    fn pods(&mut self) -> Value {
        match self.0.bool() {
            true => json!({"namespaces": self.selector()}),
            false => {
                json!({"pods": {"namespaceSelector": self.selector(), "podSelector": self.selector()}})
            }
        }
    }

    fn admin_port(&mut self, kind: Kind, may_be_named: bool) -> Value {
        let (protocol, number) = (self.pick(&PROTOCOLS), self.pick(&PORTS));
        let (start, end) = (self.pick(&[1, 80, 81]), self.pick(&[82, 8080, 65535]));
        let choice = self.0.u8(..if may_be_named { 4 } else { 2 });
        match (kind == Kind::CLUSTER_POLICY, choice) {
            (true, 0) => json!({protocol: {"destinationPort": {"number": number}}}),
            (true, 1) => {
                json!({protocol: {"destinationPort": {"range": {"start": start, "end": end}}}})
            }
            (true, _) => json!({"destinationNamedPort": self.pick(&PORT_NAMES)}),
            (false, 0) => {
                json!({"portNumber": {"protocol": protocol.to_uppercase(), "port": number}})
            }
            (false, 1) => {
                json!({"portRange": {"protocol": protocol.to_uppercase(), "start": start, "end": end}})
            }
            (false, _) => json!({"namedPort": self.pick(&PORT_NAMES)}),
        }
    }

    fn admin_rule(&mut self, kind: Kind, end: &str, addresses: &[IpAddr]) -> Value {
        let (actions, ports): (&[&str], _) = match kind {
            Kind::CLUSTER_POLICY => (&["Accept", "Deny", "Pass"], "protocols"),
            Kind::BASELINE_POLICY => (&["Allow", "Deny"], "ports"),
            _ => (&["Allow", "Deny", "Pass"], "ports"),
        };
        let only_pods = end == "from" || self.0.bool();
        let peers = self.one_to(2, |it| match it.0.u8(..60) {
            // What is left of a peer whose only field the CRD lacks.
            0 => json!({}),
            1..20 if !only_pods => json!({"nodes": it.selector()}),
            20..45 if !only_pods => json!({"networks": [it.block(addresses)["cidr"]]}),
            _ => it.pods(),
        });
        let mut rule = json!({"action": self.pick(actions), end: peers});
        if self.0.u8(..3) > 0 {
            rule[ports] = self.one_to(3, |it| it.admin_port(kind, only_pods));
        }
        rule
    }

    /// The `spec` of an AdminNetworkPolicy, a BaselineAdminNetworkPolicy or a ClusterNetworkPolicy.
    pub fn admin_policy(&mut self, kind: Kind, cluster: &Evaluator) -> Value {
        let addresses = [addresses(cluster), cluster.node_addresses(&Value::Null)].concat();
        let [ingress, egress] =
            ["from", "to"].map(|end| self.up_to(3, |it| it.admin_rule(kind, end, &addresses)));
        let mut spec = json!({"subject": self.pods(), "ingress": ingress, "egress": egress});
        if kind != Kind::BASELINE_POLICY {
            spec["priority"] = self.pick(&PRIORITIES).into();
        }
        if kind == Kind::CLUSTER_POLICY {
            spec["tier"] = self.pick(&["Admin", "Baseline"]).into();
        }
        spec
    }

    /// The `spec` of an EgressFirewall.
    pub fn firewall(&mut self, cluster: &Evaluator) -> Value {
        let addresses = [OUTSIDE.to_vec(), cluster.node_addresses(&Value::Null)].concat();
        let rules = self.up_to(5, |it| {
            let to = match it.0.u8(..4) {
                0 => json!({"nodeSelector": it.selector()}),
                _ => json!({"cidrSelector": it.block(&addresses)["cidr"]}),
            };
            let ports = it.up_to(2, |it| json!({"protocol": it.pick(&PROTOCOLS).to_uppercase(), "port": it.pick(&PORTS)}));
            json!({"type": it.pick(&["Allow", "Deny", "Deny"]), "to": to, "ports": ports})
        });
        json!({"egress": rules})
    }

    /// Like [`Generator::probe`], but now and then from a pod to a node's address.
    pub fn probe_or_one_to_a_node(&mut self, cluster: &Evaluator) -> Probe {
        let probe = self.probe(cluster);
        let mut nodes = cluster.node_addresses(&Value::Null);
        nodes.retain(|it| it.is_ipv4() == probe.source.is_ipv4());
        if nodes.is_empty() || cluster.pod_at(probe.source).is_none() || self.0.u8(..5) > 0 {
            return probe;
        }
        let destination = SocketAddr::new(self.pick(&nodes), probe.destination.port());
        Probe {
            destination,
            ..probe
        }
    }
}
