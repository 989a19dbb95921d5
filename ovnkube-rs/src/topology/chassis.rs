//! Which Node has which chassis, and what happens when two name one system-id or tunnel address.
//!
//! The older Node keeps it, as with a subnet, so that a cloned machine cannot displace a working one.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use foldhash::HashMap;
use smol_str::SmolStr;

use super::Inputs;
use super::gateway::Gateway;
use crate::networks::Subject;
use crate::objects::Node;
use crate::objects::warning::Warning;

/// What the southbound database's clean-up knows of a Node.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NodeChassis {
    pub id: Option<SmolStr>,
    pub addresses: Vec<IpAddr>,
    /// The name of its gateway router, if it should have one in this zone.
    pub gateway_router: Option<SmolStr>,
}

impl NodeChassis {
    /// `None` unless `subject` is a Node that exists.
    pub fn of(inputs: Inputs, subject: &Subject) -> Option<Self> {
        let Subject::Node(name) = subject else {
            return None;
        };
        let node = inputs.cluster.node(name)?;
        Some(Self {
            id: node.chassis_id().cloned(),
            addresses: node.tunnel_addresses().to_vec(),
            gateway_router: Gateway::of(inputs, name).map(Gateway::router),
        })
    }
}

/// A value that the southbound database allows only one chassis to have.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Claim {
    SystemId(SmolStr),
    TunnelAddress(IpAddr),
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SystemId(id) => write!(f, "system-id {id}"),
            Self::TunnelAddress(address) => write!(f, "tunnel address {address}"),
        }
    }
}

/// The oldest sorts first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Claimant {
    created: Option<SmolStr>,
    name: SmolStr,
}

#[derive(Debug, Default)]
pub(crate) struct ChassisClaims {
    claimants: HashMap<Claim, BTreeSet<Claimant>>,
    by_node: HashMap<SmolStr, (Claimant, Vec<Claim>)>,
}

impl ChassisClaims {
    /// Replaces the claims of the node `name`, which is `None` if it is gone or has no switch.
    /// Returns the nodes with which it shared or now shares one.
    pub fn update(&mut self, name: &SmolStr, node: Option<&Node>) -> Vec<SmolStr> {
        let mut affected = Vec::from_iter(self.rivals(name).map(|(_, it)| it.name.clone()));
        if let Some((claimant, claims)) = self.by_node.remove(name) {
            for claim in claims {
                if let Some(claimants) = self.claimants.get_mut(&claim) {
                    claimants.remove(&claimant);
                    if claimants.is_empty() {
                        self.claimants.remove(&claim);
                    }
                }
            }
        }
        if let Some((node, id)) = node.and_then(|node| Some((node, node.chassis_id()?))) {
            let claimant = Claimant {
                created: node.created.clone(),
                name: name.clone(),
            };
            let mut claims = vec![Claim::SystemId(id.clone())];
            let addresses = node.tunnel_addresses().iter().copied();
            claims.extend(addresses.map(Claim::TunnelAddress));
            for claim in &claims {
                let claimants = self.claimants.entry(claim.clone()).or_default();
                claimants.insert(claimant.clone());
            }
            self.by_node.insert(name.clone(), (claimant, claims));
            affected.extend(self.rivals(name).map(|(_, it)| it.name.clone()));
        }
        affected
    }

    fn rivals<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a Claim, &'a Claimant)> {
        let claims = self.by_node.get(name).into_iter().flat_map(|(_, it)| it);
        let all = claims.flat_map(move |claim| {
            let claimants = self.claimants.get(claim).into_iter().flatten();
            claimants.map(move |claimant| (claim, claimant))
        });
        all.filter(move |(_, claimant)| claimant.name != name)
    }

    fn older_rival<'a>(&'a self, name: &'a str) -> Option<(&'a Claim, &'a Claimant)> {
        let (own, _) = self.by_node.get(name)?;
        self.rivals(name).find(|(_, rival)| *rival < own)
    }
}

/// Whether this zone may write a remote node's chassis. It never does in place of one of its own
/// nodes', whose ovn-controller would fight for the row.
pub(super) fn is_undisputed(inputs: Inputs, name: &str) -> bool {
    let (claims, local) = (&inputs.index.chassis, &inputs.index.local_nodes);
    claims.older_rival(name).is_none()
        && !(claims.rivals(name)).any(|(_, rival)| local.contains(&rival.name))
}

pub(super) fn conflict(inputs: Inputs, node: &Node) -> Option<Warning> {
    let (claim, older) = inputs.index.chassis.older_rival(node.name())?;
    let message = format!(
        "its {claim} belongs to the older Node {}; delete that Node if its machine is gone, \
         or give this machine one of its own",
        older.name
    );
    Some(Warning::about(node, "ChassisConflict", message))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::fixtures::Simulation;
    use crate::fixtures::objects::{annotated, node};
    use crate::networks::Subject;
    use crate::objects::annotations::{CHASSIS_ID, ENCAP_IPS, ZONE_NAME};

    fn remote(index: u16, year: u16, id: &str, address: &str) -> Value {
        let mut node = annotated(node(index), ZONE_NAME, "elsewhere");
        node["metadata"]["creationTimestamp"] = format!("{year}-01-01T00:00:00Z").into();
        annotated(annotated(node, CHASSIS_ID, id), ENCAP_IPS, json!([address]))
    }

    fn with_chassis(cluster: &Simulation) -> Vec<&'static str> {
        let has_rows = |name: &&str| {
            let subject = Subject::Node((*name).into());
            let plan = cluster.inputs().plan_southbound(&subject).unwrap();
            !plan.rows.is_empty()
        };
        ["node0", "node1"].into_iter().filter(has_rows).collect()
    }

    #[test]
    fn the_older_node_keeps_a_system_id_or_an_address_until_it_goes() {
        for (id, address) in [("a", "192.0.2.2"), ("b", "192.0.2.1")] {
            let younger = remote(0, 2021, id, address);
            let mut cluster = Simulation::new("--enable-interconnect", [younger]);
            cluster.put(remote(1, 2020, "a", "192.0.2.1")).settle();
            for cluster in [&cluster, &cluster.restarted()] {
                assert_eq!(with_chassis(cluster), ["node1"]);
                assert_eq!(cluster.warnings(), ["node0: ChassisConflict"]);
            }
            cluster.delete("Node", "node1").settle();
            assert_eq!(with_chassis(&cluster), ["node0"]);
            assert_eq!(cluster.warnings(), [""; 0]);
        }
    }

    #[test]
    fn a_remote_node_never_takes_a_local_nodes_chassis() {
        let local = annotated(remote(0, 2021, "a", "192.0.2.1"), ZONE_NAME, "global");
        let nodes = [local, remote(1, 2020, "a", "192.0.2.2")];
        let cluster = Simulation::new("--enable-interconnect", nodes);
        assert_eq!(with_chassis(&cluster), [""; 0]);
    }
}
