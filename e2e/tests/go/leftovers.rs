//! What one kind of ovnkube must not leave to the other, on hosts and in the northbound databases.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::Host;
use ovnkube_e2e::{Ovn, eventually, eventually_eq};
use serde_json::json;

pub const GOS_RULES: &[&str] = &["OVN-KUBE", "ovn-kubernetes", "CONNMARK", "lookup 7"];
pub const OUR_RULES: &[&str] = &["inet ovnkube-rs", "ovnkube-rs:"];

pub fn wait_until_without(node: &Host, marks: &[&str]) -> Result<()> {
    eventually("the other agent's rules to go", || {
        // Debian 12's nft crashes in `list tables` on the sets that a newer one has written.
        let tables = node.sh("nft list chains | grep ^table")?;
        let rules = tables + &node.sh("iptables-save; ip6tables-save; ip rule; ip -6 rule")?;
        ensure!(!marks.iter().any(|it| rules.contains(it)), "{rules}");
        Ok(())
    })
}

/// What the rows that decide over packets said at one time, in each database.
pub struct Rows {
    databases: Vec<Ovn>,
    texts: BTreeSet<String>,
}

impl Rows {
    pub fn of(databases: impl IntoIterator<Item = Ovn>) -> Result<Self> {
        let databases = Vec::from_iter(databases);
        let texts = texts(&databases)?;
        Ok(Self { databases, texts })
    }

    pub fn wait_until_restored(&self) -> Result<()> {
        eventually_eq("the rows that Go ovnkube had", BTreeSet::new(), || {
            let found = texts(&self.databases)?;
            let missing = self.texts.difference(&found).map(|it| format!("- {it}"));
            let extra = found.difference(&self.texts).map(|it| format!("+ {it}"));
            Ok(BTreeSet::from_iter(missing.chain(extra)))
        })
    }
}

/// A row that is there twice counts twice.
fn texts(databases: &[Ovn]) -> Result<BTreeSet<String>> {
    let tables = [
        ("ACL", "priority tier match action"),
        ("Port_Group", "name"),
        ("Address_Set", "name"),
        ("Load_Balancer", "name vips"),
        ("Load_Balancer_Group", "name"),
        ("Logical_Switch", "name"),
        ("Logical_Switch_Port", "name type"),
        ("Logical_Router_Port", "name networks"),
        ("Static_MAC_Binding", "logical_port ip mac"),
        ("Meter", "name"),
        ("QoS", "priority match"),
        ("NAT", "logical_ip external_ip match"),
        ("Logical_Router_Policy", "priority match action nexthops"),
        ("Logical_Router_Static_Route", "policy ip_prefix nexthop"),
    ];
    let mut found = BTreeSet::new();
    for (zone, database) in databases.iter().enumerate() {
        let dump = database.dump()?;
        for (table, columns) in tables {
            for row in dump.rows(table) {
                let values = Vec::from_iter(columns.split(' ').map(|column| &row[column]));
                let mut text = format!("{zone} {table} {}", json!(values));
                while !found.insert(text.clone()) {
                    text += " again";
                }
            }
        }
    }
    Ok(found)
}
