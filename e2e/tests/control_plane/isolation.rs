//! Finds the pods' ports that a state of the database does not isolate.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::observer::{ByRow, elements, entry, table};

/// The names of the ports in `namespace` that no group drops packets for in `direction`, which is
/// `to-lport` or `from-lport`.
pub fn open_ports(rows: &ByRow<Value>, namespace: &str, direction: &str) -> BTreeSet<String> {
    let denies = |group: &Value| {
        let name = format!("@{}", group["name"].as_str().unwrap_or_default());
        elements(&group["acls"]).iter().any(|reference| {
            let acl = &rows["ACL"][reference[1].as_str().unwrap_or_default()];
            let covers = acl["match"]
                .as_str()
                .is_some_and(|text| text.ends_with(&name));
            covers && acl["action"] == "drop" && acl["direction"] == direction
        })
    };
    let groups = table(rows, "Port_Group").filter(|(_, group)| denies(group));
    let isolated: BTreeSet<_> = groups
        .flat_map(|(_, group)| elements(&group["ports"]))
        .filter_map(|reference| reference[1].as_str())
        .collect();
    table(rows, "Logical_Switch_Port")
        .filter(|(_, port)| entry(&port["external_ids"], "namespace") == Some(namespace))
        .filter(|(uuid, _)| !isolated.contains(uuid.as_str()))
        .filter_map(|(_, port)| Some(port["name"].as_str()?.to_owned()))
        .collect()
}

/// The address sets and port groups that an ACL names and that do not exist.
pub fn missing_sets(rows: &ByRow<Value>) -> BTreeSet<&str> {
    let sets = table(rows, "Address_Set").chain(table(rows, "Port_Group"));
    let existing: BTreeSet<_> = sets.filter_map(|(_, set)| set["name"].as_str()).collect();
    let matches = table(rows, "ACL").filter_map(|(_, acl)| acl["match"].as_str());
    let words = matches.flat_map(|text| text.split([' ', '{', '}', ',']));
    let named = words.filter_map(|word| word.strip_prefix(['$', '@']));
    // ovn-northd keeps these two address sets for each port group.
    let named = named.map(|name| name.trim_end_matches("_ip4").trim_end_matches("_ip6"));
    named.filter(|name| !existing.contains(name)).collect()
}
