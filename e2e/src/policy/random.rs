//! Generates seeded random policies, labels and probes. The vocabulary is small, so that selectors
//! and ports often match.

mod admin;

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use ipnetwork::IpNetwork;
use serde_json::{Value, json};

use super::{Evaluator, Probe};

const KEYS: [&str; 2] = ["app", "tier"];
const VALUES: [&str; 3] = ["a", "b", "c"];
const PORT_NAMES: [&str; 2] = ["web", "dns"];
const PORTS: [u16; 5] = [1, 80, 81, 8080, 65535];
const PROTOCOLS: [&str; 4] = ["tcp", "tcp", "udp", "sctp"];
const OUTSIDE: [IpAddr; 4] = [
    IpAddr::V4(std::net::Ipv4Addr::new(198, 51, 100, 7)),
    IpAddr::V4(std::net::Ipv4Addr::new(198, 51, 100, 130)),
    IpAddr::V6(std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 7)),
    IpAddr::V6(std::net::Ipv6Addr::new(0x2001, 0xdb8, 0, 1, 0, 0, 0, 7)),
];

/// A seeded random generator.
pub struct Generator(pub Rng);

impl Generator {
    /// One of `choices`, which must not be empty.
    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())].clone()
    }

    fn up_to(&mut self, most: usize, mut make: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.0.usize(..=most)).map(|_| make(self)).collect()
    }

    /// A merge patch for labels, in which `null` removes one.
    pub fn labels(&mut self) -> Value {
        let label = |key| (key, json!(VALUES.get(self.0.usize(..=VALUES.len()))));
        KEYS.map(label).into_iter().collect()
    }

    /// A container's `ports`.
    pub fn named_ports(&mut self) -> Value {
        let count = self.0.usize(..=PORT_NAMES.len() + 1);
        let port = |name| json!({"name": name, "containerPort": self.pick(&PORTS), "protocol": self.pick(&PROTOCOLS).to_uppercase()});
        PORT_NAMES.into_iter().take(count).map(port).collect()
    }

    fn selector(&mut self) -> Value {
        match self.0.u8(..4) {
            0 => json!({}),
            1 => json!({"matchLabels": {self.pick(&KEYS): self.pick(&VALUES)}}),
            2 => json!({"matchExpressions": [self.expression()]}),
            _ => json!({"matchExpressions": [self.expression(), self.expression()]}),
        }
    }

    fn expression(&mut self) -> Value {
        let operator = self.pick(&["In", "NotIn", "Exists", "DoesNotExist"]);
        let values = operator
            .ends_with("In")
            .then(|| [self.pick(&VALUES), self.pick(&VALUES)]);
        json!({"key": self.pick(&KEYS), "operator": operator, "values": values})
    }

    /// An `ipBlock` that contains one of `addresses`, with `except` entries that cover some of
    /// them.
    fn block(&mut self, addresses: &[IpAddr]) -> Value {
        let around = |address: IpAddr, prefix| {
            let wide = IpNetwork::new(address, prefix).unwrap_or(address.into());
            IpNetwork::new(wide.network(), prefix).unwrap_or(wide)
        };
        let centre = self.pick(addresses);
        let bits = IpNetwork::from(centre).prefix();
        let cidr = around(centre, self.pick(&[0, 8, bits - 8, bits - 2, bits]));
        let inside = Vec::from_iter(addresses.iter().copied().filter(|&ip| cidr.contains(ip)));
        let holes = if cidr.prefix() < bits { 2 } else { 0 };
        let except = self.up_to(holes, |generator| {
            let prefix = generator.0.u8((cidr.prefix() + 1).max(bits - 7)..=bits);
            json!(around(generator.pick(&inside), prefix))
        });
        json!({"cidr": cidr, "except": except})
    }

    fn peer(&mut self, addresses: &[IpAddr], namespaces: &[&str]) -> Value {
        match self.0.u8(..6) {
            0 => json!({"podSelector": self.selector()}),
            1 => json!({"namespaceSelector": self.selector()}),
            2 => json!({"namespaceSelector": self.selector(), "podSelector": self.selector()}),
            3 => {
                json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.pick(namespaces)}}})
            }
            _ => json!({"ipBlock": self.block(addresses)}),
        }
    }

    fn port(&mut self) -> Value {
        let protocol = self.pick(&PROTOCOLS).to_uppercase();
        let (one, other) = (self.pick(&PORTS), self.pick(&PORTS));
        match self.0.u8(..5) {
            0 => json!({"protocol": protocol}),
            1 => json!({"protocol": protocol, "port": one}),
            2 => json!({"protocol": protocol, "port": one.min(other), "endPort": one.max(other)}),
            _ => json!({"protocol": protocol, "port": self.pick(&PORT_NAMES)}),
        }
    }

    /// A policy's `spec`, whose `ipBlock`s cover pods of `cluster` and outside addresses.
    pub fn policy(&mut self, cluster: &Evaluator, namespaces: &[&str]) -> Value {
        let addresses = addresses(cluster);
        let [ingress, egress] = ["from", "to"].map(|end| {
            self.up_to(3, |generator| {
                let peers = generator.up_to(3, |generator| generator.peer(&addresses, namespaces));
                json!({end: peers, "ports": generator.up_to(3, Self::port)})
            })
        });
        let types = self.pick(&[&[][..], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]);
        json!({"podSelector": self.selector(), "policyTypes": types, "ingress": ingress, "egress": egress})
    }

    /// A probe between two addresses, of which at least one is a pod's. `cluster` must have a pod.
    pub fn probe(&mut self, cluster: &Evaluator) -> Probe {
        let addresses = addresses(cluster);
        loop {
            let (source, to) = (self.pick(&addresses), self.pick(&addresses));
            if source != to
                && source.is_ipv4() == to.is_ipv4()
                && cluster.pod_at(source).or(cluster.pod_at(to)).is_some()
            {
                return Probe {
                    source,
                    destination: SocketAddr::new(to, self.pick(&PORTS)),
                    protocol: self.pick(&PROTOCOLS),
                };
            }
        }
    }
}

fn addresses(cluster: &Evaluator) -> Vec<IpAddr> {
    let pods = cluster.pods.iter().flat_map(|(_, addresses)| addresses);
    pods.chain(&OUTSIDE).copied().collect()
}
