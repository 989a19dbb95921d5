//! From Go ovnkube to ovnkube-rs and back, a node at a time, under traffic. It needs root, an OVN that
//! Go ovnkube accepts in `$OVNKUBE_OVN`, and Go ovnkube's programs in `$OVNKUBE_GO_BIN_DIR`.

mod cluster;
mod probes;
mod workload;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Host, Lab};
use ovnkube_e2e::{eventually, eventually_eq};
use serde_json::json;

use cluster::{Cluster, Program};
use workload::{OPEN_AS_GO_STARTS, Workload};

#[test]
fn central() -> Result<()> {
    there_and_back(false)
}

#[test]
fn in_zones() -> Result<()> {
    there_and_back(true)
}

fn there_and_back(zones: bool) -> Result<()> {
    let cluster = Cluster::start(zones)?;
    let outcome = migrate(&cluster, zones);
    if outcome.is_err() {
        cluster.show_logs();
    }
    outcome
}

fn migrate(cluster: &Cluster, zones: bool) -> Result<()> {
    let (lab, cp) = (&cluster.lab, cluster.lab.host("cp"));
    let workload = Workload::start(lab)?;
    let (open_centrally, open_in_zones) = match zones {
        true => (None, Some(OPEN_AS_GO_STARTS)),
        false => (Some(OPEN_AS_GO_STARTS), None),
    };
    if !zones {
        workload.step_except(
            open_centrally,
            "for comparison, Go's master restarts",
            || cluster.replace(&cp, Program::Go),
        )?;
    }
    let gos_rows = rows(lab)?;

    workload.step("our controller takes over", || {
        cluster.replace(&cp, Program::Ours)
    })?;
    for node in lab.nodes() {
        workload.step(&format!("our agent takes {}", node.name()), || {
            cluster.replace(&node, Program::Ours)?;
            wait_until_without(
                &node,
                &["OVN-KUBE", "ovn-kubernetes", "CONNMARK", "lookup 7"],
            )
        })?;
    }
    workload.check_revocation("rules are revoked under ours", || Ok(()))?;

    if !zones {
        workload.check_revocation("Go's master leads unannounced", || {
            cluster.replace(&cp, Program::Go)
        })?;
        workload.step("our controller leads again", || {
            cluster.replace(&cp, Program::Ours)
        })?;
    }

    cluster.hand_back(&cp, "begin")?;
    for node in lab.nodes() {
        workload.step_except(
            open_in_zones,
            &format!("Go's agent takes {}", node.name()),
            || {
                cluster.replace(&node, Program::Go)?;
                if zones {
                    cluster.hand_back(&node, "database")?;
                }
                cluster.hand_back(&node, "node")?;
                wait_until_without(&node, &["inet ovnkube-rs", "ovnkube-rs:"])
            },
        )?;
    }
    workload.step_except(open_centrally, "Go's controller takes over", || {
        cluster.replace(&cp, Program::Go)?;
        match zones {
            true => Ok(()),
            false => cluster.hand_back(&cp, "database"),
        }
    })?;
    cluster.hand_back(&cp, "end")?;
    workload.check_revocation("rules are revoked under Go", || Ok(()))?;
    eventually_eq("the rows that Go ovnkube had", BTreeSet::new(), || {
        Ok(BTreeSet::from_iter(
            rows(lab)?.symmetric_difference(&gos_rows).cloned(),
        ))
    })
}

fn wait_until_without(node: &Host, marks: &[&str]) -> Result<()> {
    eventually("the other agent's rules to go", || {
        let rules =
            node.sh("iptables-save; ip6tables-save; nft list tables; ip rule; ip -6 rule")?;
        ensure!(!marks.iter().any(|it| rules.contains(it)), "{rules}");
        Ok(())
    })
}

/// What the rows that decide over packets say, in each database. A row that is there twice counts twice.
fn rows(lab: &Lab) -> Result<BTreeSet<String>> {
    let tables = [
        ("ACL", "priority tier match action"),
        ("Port_Group", "name"),
        ("Address_Set", "name"),
        ("Load_Balancer", "name vips"),
        ("QoS", "priority match"),
        ("NAT", "logical_ip external_ip match"),
        ("Logical_Router_Policy", "priority match action nexthops"),
        ("Logical_Router_Static_Route", "policy ip_prefix nexthop"),
    ];
    let mut found = BTreeSet::new();
    for node in lab.nodes() {
        let (dump, zone) = (lab.ovn_of(node.name()).dump()?, node.name());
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
