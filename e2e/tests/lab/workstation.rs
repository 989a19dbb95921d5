//! `kubectl ovnkube`, from outside the lab, with only a kubeconfig.

mod bundle;
pub mod capture;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Protocol};
use ovnkube_e2e::objects::{With, app, named, network_policy};
use ovnkube_e2e::{Kind, eventually, members};
use serde_json::{Value, json};

/// The exit status, standard output and standard error.
pub fn outcome(command: &mut Command) -> Result<(i32, String, String)> {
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

    let (status, help, _) = outcome(&mut workstation.command("")?)?;
    assert!(
        status == 0 && help.contains("Usage: kubectl ovnkube"),
        "{help}"
    );

    let elsewhere = "check --ovn-config-namespace default";
    let (status, _, complaint) = outcome(&mut workstation.command(elsewhere)?)?;
    assert_eq!(status, 2);
    assert!(complaint.contains("no pod in the namespace default"));
    Ok(())
}

#[test]
fn a_trace_follows_a_service_to_a_pod_on_another_node() -> Result<()> {
    let lab = Lab::shared()?;
    let (workstation, ns) = (lab.workstation()?, lab.namespace("trace")?);
    let rule = json!({"from": [{"podSelector": app("client")}], "ports": [{"port": "http"}]});
    let spec = json!({"podSelector": app("web"), "ingress": [rule]});
    lab.api()?.create(&network_policy(&ns.key("web"), spec))?;
    let one_family = json!({"spec": {"ipFamilyPolicy": "SingleStack"}});
    let address = ns.expose(&ns.service("web").with(one_family))?[0];
    let [client, _] = ns.run([ns.pod("client", "n1"), ns.pod("web", "n2")])?;
    client.netns.reach(Protocol::Tcp, (address, 80))?;

    let name = &ns.name;
    let (allowed, delivered) = (
        format!("NetworkPolicy {name}/web ingress[0] allows it"),
        format!("it is delivered to pod {name}/web"),
    );
    let denied = format!("the ingress isolation of namespace {name} denies it");
    for (port, wanted, hops) in [
        ("http", 0, [allowed.as_str(), &delivered]),
        ("udp", 1, [&denied, "it is DROPPED"]),
    ] {
        let question = format!("explain -n {name} client svc/web --port {port} --trace");
        let (status, text, complaint) = outcome(&mut workstation.command(&question)?)?;
        assert_eq!(status, wanted, "{text}{complaint}");
        for hop in hops.into_iter().chain(["its only backend", "OVN agrees"]) {
            assert!(text.contains(hop), "{hop}: {text}");
        }
        let crosses = text.contains("the tunnel to the zone of node n2");
        assert_eq!(crosses, lab.options.zones, "{text}");
    }
    Ok(())
}
