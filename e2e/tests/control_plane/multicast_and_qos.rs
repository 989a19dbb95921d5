//! Multicast, EgressQoS and NetworkQoS in the northbound database: edits, restarts and a take-over.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Kind, eventually, eventually_eq, members, product, scratch_dir};
use serde_json::{Value, json};

use crate::expect::addresses_of;
use crate::observer::{ByRow, Observer, table};
use crate::sample_cluster::{IN_SYNC, labelled_pod, one_ipv4_node};

const FLAGS: [&str; 3] = [
    "--enable-multicast",
    "--enable-egress-qos",
    "--enable-network-qos",
];
const KEY: &str = "default/default";

fn cluster_with_egress_qos() -> Result<ControlPlane> {
    let plane = one_ipv4_node()?;
    plane
        .api
        .install_crds(&[Kind::EGRESS_QOS, Kind::NETWORK_QOS])?;
    let spec = json!({"spec": {"egress": [{"dscp": 10, "podSelector": objects::app("web")}]}});
    plane
        .api
        .create(&objects::named(Kind::EGRESS_QOS, KEY).with(spec))?;
    plane
        .api
        .create(&labelled_pod("default/web", "node0", "web"))?;
    Ok(plane)
}

/// Whether the pod's port, if it has one, is in a port group that a QoS row matches.
fn is_marked(rows: &ByRow<Value>, port: &str) -> bool {
    let mut ports = table(rows, "Logical_Switch_Port");
    ports
        .find(|(_, row)| row["name"] == port)
        .is_none_or(|(uuid, _)| {
            let groups = table(rows, "Port_Group");
            let mut groups =
                groups.filter(|(_, group)| group["ports"].to_string().contains(uuid.as_str()));
            groups.any(|(_, group)| {
                let name = group["name"].as_str().unwrap_or_default();
                table(rows, "QoS").any(|(_, qos)| qos["match"].to_string().contains(name))
            })
        })
}

#[test]
fn no_commit_leaves_a_pod_unmarked_and_an_edit_keeps_the_row() -> Result<()> {
    let plane = cluster_with_egress_qos()?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let mut controller = plane.start_controller(&FLAGS)?;
    addresses_of(&plane, "default/web")?;
    let edit = |dscp: u8, pods: Value| {
        let rules = json!([{"dscp": dscp, "podSelector": pods}]);
        (plane.api).patch(Kind::EGRESS_QOS, KEY, &json!({"spec": {"egress": rules}}))
    };
    let applied = |dscp: u8| {
        eventually_eq("the edit", format!("dscp={dscp}"), || {
            let action = plane
                .ovn
                .nbctl(&["--bare", "--columns=action", "list", "QoS"])?;
            Ok(action.trim().to_owned())
        })
    };
    edit(11, json!({}))?;
    applied(11)?;
    controller.kill()?;
    edit(12, objects::app("web"))?;
    plane
        .api
        .create(&labelled_pod("default/new", "node0", "web"))?;
    controller.restart()?;
    applied(12)?;
    addresses_of(&plane, "default/new")?;
    nb.replay(|commit, rows| {
        assert!(
            is_marked(rows, "default_web") && is_marked(rows, "default_new"),
            "{commit:?}"
        );
        let mut changes = commit.get("QoS").into_iter().flatten();
        assert!(changes.all(|(_, change)| change.new.is_some()));
        Ok(())
    })?;

    plane.add_node(1)?;
    eventually("the rule on a new node's switch", || {
        let dump = plane.ovn.dump()?;
        ensure!(!members(&dump.row("Logical_Switch", "node1")?["qos_rules"]).is_empty());
        Ok(())
    })?;
    plane.api.delete(Kind::EGRESS_QOS, KEY)?;
    eventually_eq("the rule to go", "", || plane.ovn.nbctl(&["list", "QoS"]))
}

#[test]
fn the_status_has_gos_strings_and_names_a_bad_rule() -> Result<()> {
    let plane = cluster_with_egress_qos()?;
    let bad = json!({"dscp": 1, "classifier": {"to": [{"ipBlock": {"cidr": "nowhere"}}]}});
    let spec = json!({"spec": {"priority": 1, "egress": [{"dscp": 2}, bad]}});
    plane
        .api
        .create(&objects::named(Kind::NETWORK_QOS, KEY).with(spec))?;
    let _controller = plane.start_controller(&FLAGS)?;
    let expect = |kind, summary: &str, reason: &str, message: &str| {
        eventually("the status", || {
            let status = plane.api.get(kind, KEY)?["status"].take();
            let condition = &status["conditions"][0];
            let text = condition["message"].as_str().unwrap_or_default();
            ensure!(
                condition["type"] == "Ready-In-Zone-global" && text.starts_with(message),
                "{status}"
            );
            ensure!(
                status["status"] == summary && condition["reason"] == reason,
                "{status}"
            );
            Ok(())
        })
    };
    let applied = "EgressQoS Rules applied";
    expect(Kind::EGRESS_QOS, applied, "SetupSucceeded", applied)?;
    let failed = "NetworkQoS Destinations not correctly applied";
    expect(Kind::NETWORK_QOS, failed, "Failed", "egress[1]: ")?;
    (plane.api).patch(
        Kind::NETWORK_QOS,
        KEY,
        &json!({"spec": {"egress": [{"dscp": 2}]}}),
    )?;
    let applied = "NetworkQoS Destinations applied";
    expect(
        Kind::NETWORK_QOS,
        applied,
        "Success",
        "NetworkQoS was applied successfully",
    )
}

/// Adds rows in Go ovnkube's form to the switch of `node0`.
fn add_gos_rows(nb: &mut Observer) -> Result<()> {
    let ids = |kind: &str, rest: &str| {
        let id = format!("default-network-controller:{kind}:{rest}");
        json!([
            "map",
            [["k8s.ovn.org/id", id], ["k8s.ovn.org/owner-type", kind]]
        ])
    };
    let insert =
        |table, name, row| json!({"op": "insert", "table": table, "uuid-name": name, "row": row});
    let qos = |priority, ids| json!({"direction": "to-lport", "priority": priority, "match": "ip4.src == $go", "external_ids": ids});
    let acl = json!({"direction": "from-lport", "action": "allow", "match": "inport == @go", "external_ids": ids("MulticastNS", "default:Egress")});
    let join = |column, name| json!([column, "insert", ["named-uuid", name]]);
    nb.transact([
        insert("Address_Set", "set", json!({"name": "go", "external_ids": ids("EgressQoS", "default:1000:v4")})),
        insert("QoS", "egress", qos(1000, ids("EgressQoS", "1000:default"))),
        insert("QoS", "network", qos(10_010, ids("NetworkQoS", "default:gone:0"))),
        insert("ACL", "acl", acl),
        json!({"op": "mutate", "table": "Logical_Switch", "where": [["name", "==", "node0"]],
            "mutations": [join("qos_rules", "egress"), join("qos_rules", "network"), join("acls", "acl")]}),
    ])
}

#[test]
fn gos_rows_are_replaced_and_the_multicast_options_follow_the_flag() -> Result<()> {
    let plane = cluster_with_egress_qos()?;
    let run = |flags: &[&str]| {
        let mut controller = plane.start_controller(flags)?;
        controller.wait_for_log(IN_SYNC)?;
        addresses_of(&plane, "default/web")?;
        controller.stop()
    };
    let count = |table: &str, text: &str| -> Result<usize> {
        Ok(plane.ovn.nbctl(&["list", table])?.matches(text).count())
    };
    let options = || -> Result<_> {
        Ok([
            count("Logical_Switch", "mcast_")?,
            count("Logical_Router", "mcast_relay")?,
        ])
    };
    let enable = |value| {
        (plane.api).annotate(
            Kind::NAMESPACE,
            "default",
            "k8s.ovn.org/multicast-enabled",
            value,
        )
    };
    run(&[])?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    add_gos_rows(&mut nb)?;
    enable(Some("true"))?;
    run(&FLAGS)?;
    nb.replay(|commit, rows| {
        let has_gos = table(rows, "QoS")
            .any(|(_, row)| row["priority"] == 1000 && row["match"] == "ip4.src == $go");
        assert!(has_gos || is_marked(rows, "default_web"), "{commit:?}");
        Ok(())
    })?;
    assert_eq!(
        [
            count("QoS", "_uuid")?,
            count("QoS", "$go")?,
            count("ACL", "@go")?
        ],
        [1, 0, 0]
    );
    assert_eq!(count("Address_Set", "EgressQoS")?, 0);
    assert_eq!(count("ACL", ":MulticastNS:")?, 2);
    assert_eq!(options()?, [4, 1]);

    enable(None)?;
    run(&FLAGS)?;
    run(&FLAGS[1..])?;
    assert_eq!(options()?, [0, 0]);
    assert_eq!(count("ACL", "Multicast")?, 0);
    Ok(())
}

#[test]
fn explain_answers_for_a_multicast_group() -> Result<()> {
    let enabled = json!({"metadata": {"annotations": {"k8s.ovn.org/multicast-enabled": "true"}}});
    let deny_all = json!({"podSelector": {}, "policyTypes": ["Egress"]});
    let manifests = [
        objects::namespace("tv").with(enabled),
        objects::network_policy("tv/deny-all", deny_all),
        objects::pod("tv/sender", "node0"),
        objects::pod("other/sender", "node0"),
    ];
    let folder = scratch_dir()?;
    let file = folder.path().join("manifests.json");
    fs::write(&file, manifests.map(|it| it.to_string()).concat())?;
    for (question, status, text) in [
        (
            "tv/sender 239.1.2.3 --enable-multicast",
            0,
            "bypasses NetworkPolicy",
        ),
        (
            "tv/sender ff3e::1 --enable-multicast",
            0,
            "the multicast group ff3e::1",
        ),
        (
            "other/sender 239.1.2.3 --enable-multicast",
            1,
            "multicast-enabled=true",
        ),
        (
            "tv/sender 192.0.2.1 --enable-multicast",
            1,
            "isolated by tv/deny-all",
        ),
        ("tv/sender 239.1.2.3", 1, "Without --enable-multicast"),
    ] {
        let mut command = Command::new(product("ovnkube-rs")?);
        command.args(["explain", "-p", "5000/udp", "-f"]).arg(&file);
        let output = command.args(question.split(' ')).output()?;
        let answer = String::from_utf8([output.stdout, output.stderr].concat())?;
        assert!(
            output.status.code() == Some(status) && answer.contains(text),
            "{question}: {answer}"
        );
    }
    Ok(())
}
