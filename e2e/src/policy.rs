//! A reference evaluator of NetworkPolicy, the admin tiers and EgressFirewall, which works from the
//! objects' JSON alone and shares no code with the product.

mod admin;
mod firewall;
pub mod random;

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use ipnetwork::IpNetwork;
use serde_json::Value;

use crate::{Api, Kind, members};

/// The first packet of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// A pod's address, or one outside the cluster.
    pub source: IpAddr,
    /// A pod's address or one outside the cluster, with the port.
    pub destination: SocketAddr,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: &'static str,
}

/// A cluster at one moment.
#[derive(Debug)]
pub struct Evaluator {
    namespaces: Vec<Value>,
    /// The pods that are on the pod network, with their annotated addresses.
    pub pods: Vec<(Value, Vec<IpAddr>)>,
    /// As the API server stores them, defaults included.
    pub policies: Vec<Value>,
    /// Of all three kinds.
    pub admin_policies: Vec<Value>,
    /// The EgressFirewalls.
    pub firewalls: Vec<Value>,
    nodes: Vec<Value>,
}

impl Evaluator {
    /// Reads the cluster.
    pub fn of(api: &Api) -> Result<Self> {
        Self::read(api, |_| "default".to_owned())
    }

    /// Like [`Self::of`], with each pod's addresses on the attachment definition `name` of its namespace.
    pub fn on_network(api: &Api, name: &str) -> Result<Self> {
        Self::read(api, |namespace| format!("{namespace}/{name}"))
    }

    fn read(api: &Api, entry_for: impl Fn(&str) -> String) -> Result<Self> {
        let mut pods = Vec::new();
        for pod in api.list(Kind::POD)? {
            let annotation = pod["metadata"]["annotations"]["k8s.ovn.org/pod-networks"].as_str();
            let ended = pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed";
            if let (Some(annotation), false) = (annotation, ended) {
                let mut networks: Value = serde_json::from_str(annotation)?;
                let entry = entry_for(pod["metadata"]["namespace"].as_str().unwrap_or_default());
                let addresses: Vec<IpNetwork> =
                    serde_json::from_value(networks[entry]["ip_addresses"].take())?;
                pods.push((pod, addresses.iter().map(IpNetwork::ip).collect()));
            }
        }
        let admin_kinds = [
            Kind::ADMIN_POLICY,
            Kind::BASELINE_POLICY,
            Kind::CLUSTER_POLICY,
        ];
        let admin_policies = admin_kinds.map(|kind| api.list_if_installed(kind));
        Ok(Self {
            admin_policies: admin_policies
                .into_iter()
                .collect::<Result<Vec<_>>>()?
                .concat(),
            firewalls: api.list_if_installed(Kind::EGRESS_FIREWALL)?,
            nodes: api.list(Kind::NODE)?,
            namespaces: api.list(Kind::NAMESPACE)?,
            pods,
            policies: api.list(Kind::NETWORK_POLICY)?,
        })
    }

    /// The pod that has this address.
    pub fn pod_at(&self, address: IpAddr) -> Option<&Value> {
        let holder = self.pods.iter().find(|(_, ips)| ips.contains(&address));
        holder.map(|(pod, _)| pod)
    }

    /// Whether both ends allow the probe.
    pub fn allows(&self, probe: Probe) -> bool {
        let (from, to) = (probe.source, probe.destination.ip());
        self.passes(probe, from, to, ["Egress", "egress", "to"])
            && self.firewall_allows(probe)
            && self.passes(probe, to, from, ["Ingress", "ingress", "from"])
    }

    fn passes(
        &self,
        probe: Probe,
        own: IpAddr,
        other: IpAddr,
        [kind, rules, peers]: [&str; 3],
    ) -> bool {
        let Some(pod) = self.pod_at(own) else {
            return true;
        };
        let tier = |tier| self.tier_verdict(tier, probe, pod, other, [rules, peers]);
        if let Some(verdict) = tier("Admin") {
            return verdict;
        }
        let mut isolating = (self.policies.iter())
            .filter(|policy| {
                policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
                    && members(&policy["spec"]["policyTypes"])
                        .iter()
                        .any(|listed| listed == kind)
                    && selects(&policy["spec"]["podSelector"], pod)
            })
            .peekable();
        if isolating.peek().is_none() {
            return tier("Baseline").unwrap_or(true);
        }
        isolating.any(|policy| {
            members(&policy["spec"][rules]).iter().any(|rule| {
                empty_or_any(&rule[peers], |peer| self.is_peer(peer, other, policy))
                    && empty_or_any(&rule["ports"], |port| self.is_port(port, probe))
            })
        })
    }

    fn is_peer(&self, peer: &Value, address: IpAddr, policy: &Value) -> bool {
        let holds = |cidr: &Value| cidr_holds(cidr, address);
        if let Some(block) = peer.get("ipBlock") {
            return holds(&block["cidr"]) && !members(&block["except"]).iter().any(holds);
        }
        self.pod_at(address).is_some_and(|pod| {
            let name = &pod["metadata"]["namespace"];
            let namespace_fits = match peer.get("namespaceSelector") {
                None => *name == policy["metadata"]["namespace"],
                Some(selector) => self.selects_namespace_of(selector, pod),
            };
            namespace_fits && selects(&peer["podSelector"], pod)
        })
    }

    fn selects_namespace_of(&self, selector: &Value, pod: &Value) -> bool {
        let is_its =
            |namespace: &&Value| namespace["metadata"]["name"] == pod["metadata"]["namespace"];
        (self.namespaces.iter().find(is_its)).is_some_and(|namespace| selects(selector, namespace))
    }

    /// The addresses of the nodes that `selector` matches.
    fn node_addresses(&self, selector: &Value) -> Vec<IpAddr> {
        let nodes = self.nodes.iter().filter(|node| selects(selector, node));
        let addresses = nodes.flat_map(|node| members(&node["status"]["addresses"]));
        addresses
            .filter_map(|it| it["address"].as_str()?.parse().ok())
            .collect()
    }

    fn is_port(&self, port: &Value, probe: Probe) -> bool {
        let (protocol, number) = (probe.protocol.to_uppercase(), probe.destination.port());
        port["protocol"] == protocol
            && match &port["port"] {
                Value::Null => true,
                Value::String(name) => self.pod_at(probe.destination.ip()).is_some_and(|pod| {
                    let containers = members(&pod["spec"]["containers"]).iter();
                    containers
                        .flat_map(|container| members(&container["ports"]))
                        .any(|own| {
                            own["name"] == *name
                                && own["protocol"] == protocol
                                && own["containerPort"] == number
                        })
                }),
                first => {
                    let last = port.get("endPort").unwrap_or(first);
                    (first.as_u64()..=last.as_u64()).contains(&Some(number.into()))
                }
            }
    }
}

fn cidr_holds(cidr: &Value, address: IpAddr) -> bool {
    serde_json::from_value(cidr.clone()).is_ok_and(|cidr: IpNetwork| cidr.contains(address))
}

fn empty_or_any(list: &Value, test: impl Fn(&Value) -> bool) -> bool {
    members(list).is_empty() || members(list).iter().any(test)
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    let mut pairs = selector["matchLabels"].as_object().into_iter().flatten();
    pairs.all(|(key, value)| labels[key] == *value)
        && members(&selector["matchExpressions"])
            .iter()
            .all(|expression| {
                let value = &labels[expression["key"].as_str().unwrap_or_default()];
                let listed = members(&expression["values"]).contains(value);
                match expression["operator"].as_str() {
                    Some("In") => listed,
                    Some("NotIn") => !listed,
                    Some("Exists") => !value.is_null(),
                    _ => value.is_null(),
                }
            })
}
