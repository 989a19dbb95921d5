//! What must hold throughout, whatever the faults.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::key_of;
use ovnkube_e2e::{ControlPlane, Kind, members};
use serde_json::Value;

use super::tenants;
use crate::expect::{NODE_SUBNETS, POD_NETWORKS};
use crate::isolation::open_ports;
use crate::observer::{ByRow, RowChange, elements, entry, table};
use crate::sample_cluster::GUARDED;

/// The column of `NB_Global` that the test increments with each damage, to tell those commits from
/// the controller's.
pub const DAMAGE_COUNTER: &str = "nb_cfg";

#[derive(Default)]
pub struct Invariants {
    /// By UID, the first entry for each network of every node and pod that ever had one.
    first_annotations: BTreeMap<String, BTreeMap<String, Value>>,
    forgotten: usize,
    open: BTreeSet<String>,
    commits: usize,
}

impl Invariants {
    /// No two ports of a network share an address, and only damage opens an isolated pod or a tenant.
    pub fn check_commit(&mut self, commit: &ByRow<RowChange>, rows: &ByRow<Value>) -> Result<()> {
        self.commits += 1;
        let mut holders = BTreeMap::new();
        for (_, port) in table(rows, "Logical_Switch_Port") {
            let texts = elements(&port["addresses"])
                .iter()
                .filter_map(Value::as_str);
            let words = texts.flat_map(str::split_whitespace);
            let network = entry(&port["external_ids"], "k8s.ovn.org/network");
            for address in words.filter_map(|word| word.parse::<IpAddr>().ok()) {
                let other_holder = holders.insert((network, address), &port["name"]);
                ensure!(
                    other_holder.is_none(),
                    "{} and {other_holder:?} hold {address}",
                    port["name"]
                );
            }
        }

        let counted = |change: &RowChange| {
            change
                .old
                .as_ref()
                .is_some_and(|old| !old[DAMAGE_COUNTER].is_null())
        };
        let is_damage = table(commit, "NB_Global").any(|(_, change)| counted(change));
        let mut open = open_ports(rows, GUARDED, "to-lport");
        open.extend(tenants::breaches(rows));
        // Damage may open pods. A transaction that was already in flight may then add a port to the
        // damaged group, which is not the controller's fault.
        let still_damaged = !open.is_disjoint(&self.open);
        ensure!(
            is_damage || still_damaged || open.is_empty(),
            "{open:?} were opened by {commit:?}"
        );
        self.open = open;
        Ok(())
    }

    /// A restore of etcd takes back the annotations that were written since the snapshot.
    pub fn forget_annotations(&mut self) {
        self.forgotten += std::mem::take(&mut self.first_annotations).len();
    }

    /// No entry changes, and no two of a network share an address. Returns how many objects have none.
    pub fn check_annotations(&mut self, plane: &ControlPlane) -> Result<usize> {
        let mut waiting = 0;
        for (kind, annotation) in [(Kind::NODE, NODE_SUBNETS), (Kind::POD, POD_NETWORKS)] {
            let mut holders = BTreeMap::new();
            for object in plane.api.list(kind)? {
                let (key, uid) = (key_of(&object), object["metadata"]["uid"].to_string());
                let text = object["metadata"]["annotations"][annotation].as_str();
                let entries: BTreeMap<String, Value> = serde_json::from_str(text.unwrap_or("{}"))?;
                waiting += usize::from(!entries.contains_key("default"));
                let first = self.first_annotations.entry(uid).or_default();
                ensure!(
                    first
                        .iter()
                        .all(|(network, it)| entries.get(network) == Some(it)),
                    "{key} went from {first:?} to {text:?}"
                );
                for (network, entry) in entries {
                    for address in members(entry.get("ip_addresses").unwrap_or(&entry)) {
                        let held = (network.clone(), address.to_string());
                        let other_holder = holders.insert(held, key.clone());
                        ensure!(
                            other_holder.is_none(),
                            "{key} and {other_holder:?} were both told {address} on {network}"
                        );
                    }
                    // A node outlasts this network, and then loses its subnet.
                    if network != tenants::TRANSIENT_NETWORK {
                        first.insert(network, entry);
                    }
                }
            }
        }
        Ok(waiting)
    }
}

impl fmt::Display for Invariants {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "checked {} commits, {} annotations of nodes and pods",
            self.commits,
            self.forgotten + self.first_annotations.len()
        )
    }
}
