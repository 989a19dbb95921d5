//! `kubectl ovnkube`, from outside the lab, with only a kubeconfig.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::Lab;
use ovnkube_e2e::objects::{With, named};
use ovnkube_e2e::{Kind, eventually, members};
use serde_json::{Value, json};

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> Result<(i32, String, String)> {
    let output = command.output()?;
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into_owned());
    Ok((output.status.code().context("killed")?, stdout, stderr))
}

#[test]
fn every_node_is_checked_with_the_users_own_rights() -> Result<()> {
    let lab = Lab::shared()?;
    let workstation = lab.workstation()?;
    let (status, report, progress) = outcome(&mut workstation.command("check -ojson")?)?;
    assert_eq!(status, 0, "{report}{progress}");
    assert!(progress.ends_with("nodes: 2 of 2\n"), "{progress}");
    let report: Value = serde_json::from_str(&report)?;
    for node in ["n1", "n2"] {
        let is_its_id =
            |it: &Value| it["node"] == node && it["detail"] == format!("chassis-{node}");
        let checks = members(&report["checks"]);
        assert!(checks.iter().any(is_its_id), "{report:#}");
    }

    // A second context impersonates a user who may do nothing at first.
    let user = format!("visitor-{}", std::process::id());
    let api = lab.api()?;
    let mut config: Value = serde_json::from_slice(&fs::read(api.kubeconfig())?)?;
    let (mut visitor, mut context) = (config["users"][0].clone(), config["contexts"][0].clone());
    (visitor["name"], visitor["user"]["as"]) = (json!("visitor"), json!(user));
    (context["name"], context["context"]["user"]) = (json!("visit"), json!("visitor"));
    config["users"] = json!([config["users"][0], visitor]);
    config["contexts"] = json!([config["contexts"][0], context]);
    fs::write(workstation.folder().join("two"), config.to_string())?;
    let visit = || outcome(&mut workstation.command("--kubeconfig two --context visit check")?);
    let grant = |name: &str, resources: &[&str], verbs: &[&str]| {
        let (group, name) = ("rbac.authorization.k8s.io", format!("{user}-{name}"));
        let object = |kind| named(Kind("rbac.authorization.k8s.io/v1", kind), &name);
        let rules = json!([{"apiGroups": [""], "resources": resources, "verbs": verbs}]);
        api.create(&object("ClusterRole").with(json!({"rules": rules})))?;
        api.create(&object("ClusterRoleBinding").with(json!({
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": name},
            "subjects": [{"apiGroup": group, "kind": "User", "name": user}],
        })))
    };
    let ends_with = |wanted_status, wanted: &str| {
        eventually(wanted, || {
            let (status, report, complaint) = visit()?;
            let all = report + &complaint;
            ensure!(status == wanted_status && all.contains(wanted), "{all}");
            Ok(())
        })
    };
    ends_with(2, "may list pods in the namespace ovn-kubernetes")?;
    grant("list", &["pods", "nodes"], &["list"])?;
    ends_with(2, "may get and create pods/exec in the namespace")?;
    grant("exec", &["pods/exec"], &["get", "create"])?;
    ends_with(0, "checks passed\n")?;

    let elsewhere = "check --ovn-config-namespace default";
    let (status, _, complaint) = outcome(&mut workstation.command(elsewhere)?)?;
    assert_eq!(status, 2);
    assert!(complaint.contains("no pod in the namespace default"));
    Ok(())
}
