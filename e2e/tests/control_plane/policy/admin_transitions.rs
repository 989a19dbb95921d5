//! Checks that no commit lets through what both the old and the new admin policies and firewalls deny.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, ensure};
use ovnkube_e2e::objects;
use ovnkube_e2e::{ControlPlane, Kind};
use serde_json::{Value, json};

use super::{ADMIN_FLAGS, ADMIN_KINDS};
use crate::expect::{add_pod, addresses_of};
use crate::isolation::missing_sets;
use crate::observer::{ByRow, Observer, elements, entry, table};
use crate::sample_cluster::{self, GUARDED, one_ipv4_node};

/// Enough rules, each with a selector of its own, for a change to take several transactions.
const BULK: usize = 1100;
const NODE_ADDRESS: &str = "172.18.0.10";

/// Selects everything, in words that no other `version` has.
fn all(version: usize) -> Value {
    json!({"matchExpressions": [{"key": format!("absent{version}"), "operator": "DoesNotExist"}]})
}

/// Denies every pod to every pod, and the nodes to the pods of [`GUARDED`].
fn put_denies(plane: &ControlPlane, version: usize, bulk: usize) -> Result<()> {
    let pods = json!({"pods": {"namespaceSelector": {}, "podSelector": all(version)}});
    let unused = (0..bulk).map(|index| {
        let peer = json!({"pods": {"podSelector": objects::app(&format!("{version}-{index}"))}});
        json!({"action": "Allow", "from": [peer]})
    });
    let rules = Value::from_iter(unused.chain([json!({"action": "Deny", "from": [pods]})]));
    let spec = json!({"priority": 500, "subject": pods, "ingress": rules});
    plane.api.put_spec(Kind::ADMIN_POLICY, "deny", spec)?;
    let spec = json!({"egress": [{"type": "Deny", "to": {"nodeSelector": all(version)}}]});
    (plane
        .api
        .put_spec(Kind::EGRESS_FIREWALL, "guarded/default", spec))
    .map(drop)
}

/// Every pod's port is in the group of an ACL that drops every pod, and of one that drops the node.
fn check(rows: &ByRow<Value>) -> Result<()> {
    let missing = missing_sets(rows);
    ensure!(missing.is_empty(), "ACLs name {missing:?}");
    let members = |name, column: &str| {
        let sets = table(rows, name).map(|(_, row)| {
            let members = elements(&row[column]).iter();
            let members = members.filter_map(|it| it.as_str().or(it[1].as_str()));
            (
                row["name"].as_str().unwrap_or_default(),
                BTreeSet::from_iter(members),
            )
        });
        HashMap::<_, _>::from_iter(sets)
    };
    let (groups, sets) = (
        members("Port_Group", "ports"),
        members("Address_Set", "addresses"),
    );
    let denies = |tier: i64, port: &str, address: &str| {
        table(rows, "ACL").any(|(_, acl)| {
            let words = acl["match"]
                .as_str()
                .unwrap_or_default()
                .split([' ', '{', '}']);
            let holds = |sigil, all: &HashMap<&str, BTreeSet<&str>>, member| {
                let mut named = words
                    .clone()
                    .filter_map(|word| all.get(word.strip_prefix(sigil)?));
                named.any(|members| members.contains(member))
            };
            acl["action"] == "drop"
                && acl["tier"] == tier
                && holds('@', &groups, port)
                && holds('$', &sets, address)
        })
    };
    let pods = table(rows, "Logical_Switch_Port");
    let pods =
        Vec::from_iter(pods.filter(|(_, port)| entry(&port["external_ids"], "pod").is_some()));
    for (uuid, port) in &pods {
        ensure!(
            denies(2, uuid, NODE_ADDRESS),
            "{} can reach the node",
            port["name"]
        );
        for (_, peer) in &pods {
            let address = peer["addresses"]
                .as_str()
                .and_then(|it| it.split(' ').nth(1));
            let is_denied = address.is_some_and(|address| denies(1, uuid, address));
            ensure!(is_denied, "{} is open to {}", port["name"], peer["name"]);
        }
    }
    Ok(())
}

/// Checks every commit until the database is right, and returns how many there were.
fn follow(plane: &ControlPlane, observer: &mut Observer) -> Result<usize> {
    sample_cluster::converge_with(plane, &ADMIN_FLAGS)?;
    let mut commits = 0;
    observer.replay(|_, rows| {
        commits += 1;
        check(rows)
    })?;
    Ok(commits)
}

fn start() -> Result<ControlPlane> {
    let plane = one_ipv4_node()?;
    plane.api.install_crds(&ADMIN_KINDS)?;
    plane.api.create(&objects::namespace(GUARDED))?;
    Ok(plane)
}

#[test]
fn denies_hold_through_new_pods_edits_and_restarts() -> Result<()> {
    let plane = start()?;
    let mut observer = Observer::connect(&plane.ovn.nb)?;
    let create = |name| {
        plane
            .api
            .create(&objects::pod(&format!("{GUARDED}/{name}"), "node0"))
    };
    put_denies(&plane, 0, BULK)?;
    create("before")?;
    let mut controller = sample_cluster::start(&plane, &ADMIN_FLAGS)?;
    addresses_of(&plane, "guarded/before")?;
    ensure!(follow(&plane, &mut observer)? > 2);

    controller.pause()?;
    put_denies(&plane, 1, BULK)?;
    create("paused")?;
    controller.resume()?;
    addresses_of(&plane, "guarded/paused")?;
    ensure!(follow(&plane, &mut observer)? > 2);

    controller.kill()?;
    put_denies(&plane, 2, BULK)?;
    create("killed")?;
    controller.restart()?;
    addresses_of(&plane, "guarded/killed")?;
    ensure!(follow(&plane, &mut observer)? > 2);

    for version in 3..9 {
        put_denies(&plane, version, 0)?;
        add_pod(&plane, &format!("{GUARDED}/p{version}"), "node0")?;
    }
    follow(&plane, &mut observer)?;

    add_pod(&plane, "guarded/last", "node0")?;
    plane.api.delete(Kind::POD, "guarded/p3")?;
    sample_cluster::converge_with(&plane, &ADMIN_FLAGS)?;
    let changed = BTreeSet::from_iter(observer.changed_tables()?.concat());
    assert!(
        changed.contains("Port_Group") && !changed.contains("ACL"),
        "{changed:?}"
    );
    Ok(())
}

/// Rows with Go ovnkube's ids, tiers and priorities, which deny what [`put_denies`] does.
fn insert_gos_rows(plane: &ControlPlane, nb: &mut Observer, addresses: &[String]) -> Result<()> {
    let ports = table(&nb.rows, "Logical_Switch_Port")
        .filter(|(_, port)| entry(&port["external_ids"], "pod").is_some());
    let ports = json!(["set", Vec::from_iter(ports.map(|(uuid, _)| ["uuid", uuid]))]);
    let ids = |kind: &str, rest| {
        let id = format!("default-network-controller:{kind}:{rest}");
        json!([
            "map",
            [["k8s.ovn.org/id", id], ["k8s.ovn.org/owner-type", kind]]
        ])
    };
    let insert =
        |table, name, row| json!({"op": "insert", "table": table, "uuid-name": name, "row": row});
    let acl = |tier, priority, text, ids| json!({"direction": "to-lport", "action": "drop", "tier": tier, "priority": priority, "match": text, "external_ids": ids});
    let group = |name, acl, ids| json!({"name": name, "ports": ports, "acls": ["named-uuid", acl], "external_ids": ids});
    let set = |name, addresses: Value, ids| json!({"name": name, "addresses": ["set", addresses], "external_ids": ids});
    let (admin, firewall) = ("AdminNetworkPolicy", "EgressFirewall");
    nb.transact([
        insert(
            "Address_Set",
            "s1",
            set("a1", json!(addresses), ids(admin, "deny:Ingress:0:v4")),
        ),
        insert(
            "ACL",
            "admin",
            acl(
                1,
                25_000,
                "outport == @a2 && ((ip4.src == $a1 ))",
                ids(admin, "deny:Ingress:0:None"),
            ),
        ),
        insert("Port_Group", "g1", group("a2", "admin", ids(admin, "deny"))),
        insert(
            "Address_Set",
            "s2",
            set("a3", json!([NODE_ADDRESS]), ids("Cluster", "nodes:v4")),
        ),
        insert(
            "ACL",
            "firewall",
            acl(
                2,
                10_000,
                "(ip4.dst == $a3 ) && inport == @a4",
                ids(firewall, "guarded:0"),
            ),
        ),
        insert(
            "Port_Group",
            "g2",
            group("a4", "firewall", ids("Namespace", GUARDED)),
        ),
    ])?;
    put_denies(plane, 0, 0)
}

#[test]
fn go_ovnkubes_denies_hold_until_ours_replace_them() -> Result<()> {
    let plane = start()?;
    let mut controller = sample_cluster::start(&plane, &[])?;
    let pods = ["guarded/a", "guarded/b"].map(|key| add_pod(&plane, key, "node0"));
    let addresses = pods.into_iter().collect::<Result<Vec<_>>>()?.concat();
    controller.stop()?;
    let mut observer = Observer::connect(&plane.ovn.nb)?;
    insert_gos_rows(&plane, &mut observer, &addresses)?;
    let _controller = sample_cluster::start(&plane, &ADMIN_FLAGS)?;
    ensure!(follow(&plane, &mut observer)? > 1);
    Ok(())
}
