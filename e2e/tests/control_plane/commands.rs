//! Compares the output of `status`, `diff` and `plan` with what a real controller does.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Kind, eventually, members, product, scratch_dir};
use serde_json::{Value, json};

use crate::expect::{POD_NETWORKS, add_pod};
use crate::sample_cluster::{self, GATEWAY};

/// The exit status, and all that was printed.
pub fn run(plane: &ControlPlane, words: &str) -> Result<(i32, String)> {
    let (subcommand, flags) = words.split_once(' ').unwrap_or((words, ""));
    let mut command = Command::new(product("ovnkube-rs")?);
    command.env_clear().arg(subcommand).args([
        "--config-file=/dev/null".to_owned(),
        format!("--kubeconfig={}", plane.api.kubeconfig().display()),
        format!("--cluster-subnets={}", plane.families.cluster_subnets()),
        format!("--k8s-service-cidrs={}", plane.families.service_cidrs()),
        format!("--nb-address={}", plane.ovn.nb),
        format!("--sb-address={}", plane.ovn.sb),
    ]);
    let output = command
        .args(GATEWAY)
        .args(flags.split_whitespace())
        .output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    Ok((output.status.code().unwrap_or(-1), text))
}

pub fn json(plane: &ControlPlane, words: &str, status: i32) -> Result<Value> {
    let (found, text) = run(plane, &format!("{words} -o json"))?;
    ensure!(found == status, "exit status {found}: {text}");
    Ok(serde_json::from_str(&text)?)
}

/// The `fields` of each element, joined by spaces.
pub fn lines(list: &Value, fields: &[&str]) -> BTreeSet<String> {
    let line = |item: &Value| {
        let words = fields.iter().filter_map(|field| item[field].as_str());
        words.collect::<Vec<_>>().join(" ")
    };
    members(list).iter().map(line).collect()
}

#[test]
fn diff_predicts_what_a_start_changes_and_writes_nothing() -> Result<()> {
    let mut plane = ControlPlane::start()?;
    plane.add_node(7)?;
    let (empty, versions) = (plane.ovn.dump()?, sample_cluster::versions(&plane)?);
    let first = lines(
        &json(&plane, "diff", 1)?["changes"],
        &["action", "table", "row"],
    );
    assert!(first.contains("insert Logical_Switch node7"), "{first:#?}");
    assert!(plane.ovn.dump()? == empty && sample_cluster::versions(&plane)? == versions);

    let mut controller = sample_cluster::start(&plane, &[])?;
    sample_cluster::populate(&plane)?;
    sample_cluster::converge(&plane)?;
    controller.stop()?;
    assert_eq!(
        run(&plane, "diff")?,
        (0, "A start would change nothing.\n".into())
    );

    plane.api.delete(Kind::POD, "default/other")?;
    let damage = "lsp-set-addresses stor-node0 unknown -- ls-add foreign -- \
                  clear Logical_Switch node0 load_balancer_group";
    plane
        .ovn
        .nbctl(&Vec::from_iter(damage.split_whitespace()))?;
    let changes = &json(&plane, "diff", 1)?["changes"];
    let found = lines(changes, &["action", "table", "row", "member"]);
    for wanted in [
        "delete Logical_Switch_Port default_other",
        "update Logical_Switch_Port stor-node0",
        "add Logical_Switch node0 clusterLBGroup",
    ] {
        assert!(found.contains(wanted), "{wanted}: {found:#?}");
    }
    assert!(!changes.to_string().contains("foreign"));
    assert!(
        run(&plane, "diff")?
            .1
            .contains(r#"addresses: "unknown" -> "router""#)
    );
    controller.restart()?;
    eventually("no difference", || json(&plane, "diff", 0))?;

    plane.databases.nb.kill()?;
    let (status, complaint) = run(&plane, "diff")?;
    assert!(
        status == 2 && complaint.contains("--nb-address"),
        "{complaint}"
    );
    Ok(())
}

#[test]
fn plan_gives_the_rows_that_a_controller_writes() -> Result<()> {
    let plane = ControlPlane::start()?;
    let _controller = sample_cluster::start(&plane, &[])?;
    sample_cluster::populate(&plane)?;
    let written = sample_cluster::converge(&plane)?;
    let dir = scratch_dir()?;
    for kind in [
        Kind::NODE,
        Kind::NAMESPACE,
        Kind::POD,
        Kind::SERVICE,
        Kind::ENDPOINT_SLICE,
        Kind::NETWORK_POLICY,
    ] {
        let items = plane.api.list(kind)?;
        let list = json!({"apiVersion": kind.0, "kind": format!("{}List", kind.1), "items": items});
        std::fs::write(
            dir.path().join(format!("{}.json", kind.1)),
            list.to_string(),
        )?;
    }
    let plan = json(&plane, &format!("plan -f {}", dir.path().display()), 0)?;
    for (table, rows) in &written.0 {
        let mut planned = members(&plan["rows"]).to_vec();
        planned.retain(|row| row["table"] == *table);
        assert_eq!(planned.len(), rows.len(), "{table}");
    }
    let planned = lines(&plan["rows"], &["table", "name", "owner"]);
    assert!(planned.contains("Logical_Switch_Port guarded_db Pod guarded/db"));
    Ok(())
}

#[test]
fn status_names_the_first_step_that_each_object_lacks() -> Result<()> {
    let mut plane = ControlPlane::start()?;
    let stuck = |report: &Value| Vec::from_iter(lines(&report["stuck"], &["object", "reason"]));
    let mut controller = sample_cluster::start(&plane, &[])?;
    plane.add_node(0)?;
    add_pod(&plane, "default/a", "node0")?;
    let unreadable = json!({"metadata": {"annotations": {POD_NETWORKS: "{"}}});
    (plane.api).create(&objects::pod("default/bad", "node0").with(unreadable))?;
    sample_cluster::converge(&plane)?;
    let report = json(&plane, "status", 1)?;
    let wanted = [
        "Node node0 NoChassis",
        "Pod default/a NoPortBinding",
        "Pod default/bad MalformedAnnotation",
    ];
    assert_eq!(stuck(&report), wanted);
    assert_eq!(
        report["leaders"],
        json!([{"of": "cluster", "holder": "master", "standbys": [], "problem": null}])
    );
    let node = json!({
        "name": "node0",
        "zone": "global",
        "subnets": ["10.128.0.0/23", "fd00:10:128::/64"],
        "pods": {"used": 1, "capacity": 508},
        "chassis": "chassis-node0",
    });
    assert_eq!(report["nodes"], json!([node]));

    plane.api.delete(Kind::POD, "default/bad")?;
    plane.api.delete(Kind::POD, "default/a")?;
    plane.databases.start_northd()?;
    (plane.ovn).sbctl(&["chassis-add", "former", "geneve", "172.18.0.10"])?;
    assert_eq!(
        stuck(&json(&plane, "status", 1)?),
        ["Node node0 TunnelAddressTaken"]
    );
    plane.ovn.sbctl(&["chassis-del", "former"])?;
    (plane.ovn).sbctl(&["chassis-add", "chassis-node0", "geneve", "172.18.0.10"])?;
    let well = eventually("all to be well", || {
        let (status, text) = run(&plane, "status")?;
        ensure!(status == 0, "{text}");
        Ok(text)
    })?;
    assert!(well.contains("  0/508  chassis-node0\n"), "{well}");

    controller.stop()?;
    plane.databases.sb.kill()?;
    plane.add_node(1)?;
    let pod = plane.api.create(&objects::pod("default/b", "node0"))?;
    let uid = &pod["metadata"]["uid"];
    for (name, reason, uid, year) in [
        ("standing", "NorthboundRefused", uid, 2001),
        ("cured", "PodAddressesExhausted", uid, 2002),
        ("predecessors", "NorthboundRefused", &json!("another"), 2003),
    ] {
        plane.api.create(
            &objects::named(Kind::EVENT, &format!("default/{name}")).with(json!({
                "involvedObject": {"kind": "Pod", "namespace": "default", "name": "b", "uid": uid},
                "reason": reason,
                "message": name,
                "source": {"component": "ovnkube-rs"},
                "lastTimestamp": format!("{year}-01-01T00:00:00Z"),
            })),
        )?;
    }
    plane.api.create(&objects::pod("default/c", "node1"))?;
    let report = json(&plane, "status", 1)?;
    let wanted = [
        "Node node1 NoSubnet",
        "Pod default/b NotProgrammed",
        "Pod default/c NoSubnet",
        "the cluster DatabaseUnavailable",
    ];
    assert_eq!(stuck(&report), wanted);
    let mut all = members(&report["stuck"]).iter();
    let pod = all
        .find(|it| it["object"] == "Pod default/b")
        .context("not stuck")?;
    assert_eq!(pod["lastEvent"], "standing");
    assert!(pod["lastEventAge"].as_u64() > Some(86_400));
    assert_eq!(report["leaders"][0]["problem"], "no controller is running");
    assert_eq!(report["databases"][0]["role"], "standalone");
    assert!(report["databases"][1]["problem"].is_string());
    Ok(())
}

#[test]
fn status_shows_every_zone_and_diff_one() -> Result<()> {
    let plane = ControlPlane::start()?;
    crate::zones::add_node(&plane, 0, "east")?;
    crate::zones::add_node(&plane, 1, "west")?;
    let _manager = crate::zones::start_manager(&plane)?;
    let zone = "--enable-interconnect --zone=east";
    let _east = plane.start_controller(
        &[
            &GATEWAY[..],
            &Vec::from_iter(zone.split(' ')),
            &["--init-master=", "--init-ovnkube-controller=c"],
        ]
        .concat(),
    )?;
    add_pod(&plane, "default/a", "node0")?;
    eventually("no difference", || json(&plane, &format!("diff {zone}"), 0))?;
    let other = json(&plane, "diff --enable-interconnect --zone=west", 1)?;
    assert!(
        other["refusal"]
            .to_string()
            .contains("belongs to zone east")
    );

    let report = json(&plane, &format!("status {zone}"), 1)?;
    let leaders = Vec::from_iter(lines(&report["leaders"], &["of", "holder"]));
    assert_eq!(leaders, ["cluster m", "zone east c", "zone west"]);
    let nodes = Vec::from_iter(lines(&report["nodes"], &["name", "zone"]));
    assert_eq!(nodes, ["node0 east", "node1 west"]);
    assert!(!report["stuck"].to_string().contains("NotProgrammed"));
    let beside_the_manager = json(&plane, "status --enable-interconnect", 1)?;
    assert_eq!(beside_the_manager["databases"], json!([]));
    eventually("a workstation to learn of the zones", || {
        let report = status_from_a_workstation(&plane, 1)?;
        ensure!(report["nodes"] == beside_the_manager["nodes"], "{report:#}");
        Ok(())
    })?;
    Ok(())
}

/// It is given only a kubeconfig, and a folder for local sockets that has none.
fn status_from_a_workstation(plane: &ControlPlane, status: i32) -> Result<Value> {
    let empty = scratch_dir()?;
    let output = (Command::new(product("ovnkube-rs")?).env_clear())
        .args(["status", "-ojson", "--config-file=/dev/null"])
        .args(["nb", "sb"].map(|it| format!("--{it}-run-dir={}", empty.path().display())))
        .env("KUBECONFIG", plane.api.kubeconfig())
        .output()?;
    let text = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.code() == Some(status), "{text}");
    Ok(serde_json::from_str(&text)?)
}

#[test]
fn status_on_a_workstation_lists_standbys_and_silent_agents() -> Result<()> {
    let plane = ControlPlane::with_northd()?;
    let start = |name: &str| {
        let ranges = "--cluster-subnets=10.200.0.0/16/26,fd00:200::/48";
        sample_cluster::start(&plane, &[&format!("--init-master={name}"), ranges])
    };
    let _leader = start("one")?;
    plane.add_node(0)?;
    plane.add_node(1)?;
    add_pod(&plane, "default/a", "node0")?;
    let mut standby = start("two")?;
    let report = eventually("a healthy cluster with a standby", || {
        let report = status_from_a_workstation(&plane, 0)?;
        ensure!(
            report["leaders"][0]["standbys"] == json!(["two"]),
            "{report:#}"
        );
        Ok(report)
    })?;
    assert_eq!(
        report["nodes"][0]["pods"],
        json!({"used": 1, "capacity": 60})
    );
    assert!(
        report["notes"]
            .to_string()
            .contains("databases are not read")
    );

    standby.stop()?;
    let key = "k8s.ovn.org/health-report";
    plane.api.create(
        &objects::named(Kind::LEASE, "ovn-kubernetes/ovnkube-node-node0").with(json!({
            "metadata": {"labels": {key: "node"}, "annotations": {key: r#"{"name": "node0"}"#}},
            "spec": {"leaseDurationSeconds": 1},
        })),
    )?;
    eventually(
        "one agent that fell silent, and one that never spoke",
        || {
            let report = status_from_a_workstation(&plane, 1)?;
            let problems = Vec::from_iter(lines(&report["problems"], &["object", "reason"]));
            let wanted = ["Node node0 AgentSilent", "Node node1 AgentSilent"];
            ensure!(
                problems == wanted && report["leaders"][0]["standbys"] == json!([]),
                "{report:#}"
            );
            Ok(())
        },
    )
}
