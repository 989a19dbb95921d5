//! `bundle`, on a cluster with a secret in every place that we could think of.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Namespace};
use ovnkube_e2e::objects::{With, key_of, named, network_policy};
use ovnkube_e2e::{Chart, Kind, Run, eventually, program};
use serde_json::{Value, json};

use super::outcome;

/// Every planted value begins with this, and says where it was.
const PLANTED: &str = "PLANTED";
/// How the same word begins in base64.
const ENCODED: &str = "UExBTlRF";

fn planted(place: &str) -> String {
    format!("{PLANTED}-{place}")
}

fn annotations(object: &str) -> Value {
    let last_applied = "kubectl.kubernetes.io/last-applied-configuration";
    json!({"metadata": {"annotations": {
        last_applied: planted(&format!("{object}-last-applied")),
        "example.com/note": planted(&format!("{object}-annotation")),
    }}})
}

fn plant_in_objects(lab: &Lab, ns: &Namespace) -> Result<()> {
    let api = lab.api()?;
    let secret = json!({"stringData": {"a": planted("secret")}});
    api.create(&named(Kind("v1", "Secret"), &ns.key("s")).with(secret))?;
    let config = json!({"data": {"ovn_k8s.conf": planted("config-map")}});
    api.create(&named(Kind::CONFIG_MAP, &ns.key("ovnkube-config")).with(config))?;
    api.patch(Kind::NAMESPACE, &ns.name, &annotations("namespace"))?;
    api.create(&ns.service("web").with(annotations("service")))?;
    let policy = network_policy(&ns.key("shut"), json!({"podSelector": {}}));
    api.create(&policy.with(annotations("policy")))?;
    let event = json!({
        "involvedObject": {"kind": "Pod", "namespace": ns.name, "name": "web"},
        "type": "Warning", "reason": "Unhealthy", "message": planted("event"),
    });
    api.create(&named(Kind::EVENT, &ns.key("e")).with(event))?;

    let mut pod = ns.pod("web", "n1").with(annotations("pod"));
    let header = json!({"name": "X-Key", "value": planted("probe-header")});
    let script = format!("echo {} >/dev/termination-log", planted("termination"));
    let init = json!({"name": "init", "image": pod["spec"]["containers"][0]["image"], "command": ["sh", "-c", script]});
    pod["spec"]["initContainers"] = json!([init]);
    let container = &mut pod["spec"]["containers"][0];
    container["env"] = json!([{"name": "A", "value": planted("env")}]);
    container["readinessProbe"] =
        json!({"periodSeconds": 1, "httpGet": {"port": "http", "httpHeaders": [header]}});
    container["lifecycle"] = json!({"postStart": {"exec": {"command": ["true", planted("hook")]}}});
    ns.run([pod]).map(drop)
}

/// Copies the chart's pods into `ns`, with a token in their flags, their log and their config file.
/// The agent of n2 does not start.
fn plant_in_chart(lab: &Lab, ns: &Namespace) -> Result<()> {
    let api = lab.api()?;
    let file = lab.host("n1").dir().join(format!("{}.conf", ns.name));
    let settings = format!("[kubernetes]\ntoken = {}\n", planted("config-file"));
    fs::write(&file, settings)?;
    let mut running = Vec::new();
    for name in ["ovnkube-controller", "ovnkube-node-n1", "ovnkube-node-n2"] {
        let mut original = api.get(Kind::POD, &format!("{}/{name}", Chart::NAMESPACE))?;
        let container = &mut original["spec"]["containers"][0];
        container["args"]
            .as_array_mut()
            .context("no args")?
            .extend([
                json!(format!("--config-file={}", file.display())),
                json!(format!("--k8s-token={}", planted("flag"))),
            ]);
        let is_broken = name.ends_with("n2");
        if is_broken {
            (container["image"], container["imagePullPolicy"]) =
                (json!("lab.invalid/none:1"), json!("Never"));
        }
        let copy = json!({"metadata": {"labels": original["metadata"]["labels"]}, "spec": original["spec"]});
        let copy = api.create(&named(Kind::POD, &ns.key(name)).with(copy))?;
        running.extend((!is_broken).then(|| key_of(&copy)));
    }
    running
        .iter()
        .try_for_each(|key| lab.wait_for_pod(key).map(drop))
}

/// Runs `work` while the databases of n1 hold secrets. No daemon reads these rows and keys.
fn with_secrets_in_databases<T>(lab: &Lab, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (node, zone) = (lab.host("n1"), lab.zone_host("n1"));
    let (psk, token, key) = (planted("psk"), planted("ovs"), planted("ssl"));
    node.sh(&format!(
        "ovs-vsctl set Bridge br-int external_ids:psk={psk} external_ids:api-token={token}"
    ))?;
    for ctl in ["ovn-nbctl", "ovn-sbctl"] {
        zone.sh(&format!("{ctl} set-ssl {key} {key} {key}"))?;
    }
    let outcome = work();
    node.sh("ovs-vsctl remove Bridge br-int external_ids psk api-token")?;
    zone.sh("ovn-nbctl del-ssl; ovn-sbctl del-ssl")?;
    outcome
}

#[test]
fn a_bundle_holds_no_secret_and_notes_a_node_that_it_cannot_reach() -> Result<()> {
    let lab = Lab::shared()?;
    let (workstation, ns) = (lab.workstation()?, lab.namespace("bundle")?);
    plant_in_chart(&lab, &ns)?;
    plant_in_objects(&lab, &ns)?;
    let name = &ns.name;
    let broken = ns.key("ovnkube-node-n2");
    eventually("the broken agent's status", || {
        let status = lab.api()?.get(Kind::POD, &broken)?["status"].to_string();
        ensure!(status.contains("ErrImageNeverPull"), "{status}");
        Ok(())
    })?;

    let no_databases = "--nb-run-dir . --sb-run-dir .";
    let words = format!("bundle --file b.tar.gz --ovn-config-namespace {name} {no_databases}");
    let (status, text, progress) =
        with_secrets_in_databases(&lab, || outcome(&mut workstation.command(&words)?))?;
    assert_eq!(status, 1, "{text}{progress}");
    assert!(progress.ends_with("nodes: 2 of 2\n"), "{progress}");
    let mut missing = text.lines().filter(|line| line.starts_with("Missing: "));
    assert!(
        missing.all(|line| line.starts_with("Missing: nodes/n2")),
        "{text}"
    );

    let folder = workstation.folder().join("unpacked");
    fs::create_dir(&folder)?;
    let mut tar = Command::new(program("tar")?);
    tar.current_dir(&folder)
        .args(["-xzf", "../b.tar.gz", "--strip-components=1"])
        .run()?;
    let databases = if lab.options.zones {
        "nodes/n1"
    } else {
        "databases"
    };
    let port = format!("{name}_web");
    for (file, wanted) in [
        ("README.txt", "does not run: ErrImageNeverPull"),
        ("status.txt", "chassis-n2"),
        ("objects/pods.json", name),
        (&format!("{databases}/northbound.jsonl"), &port),
        (&format!("{databases}/southbound.jsonl"), "ls_out_acl"),
        ("nodes/n1/open-vswitch.jsonl", r#""psk":"(redacted)""#),
        ("nodes/n1/br-int-flows.txt", "table=0"),
        ("nodes/n1/br-ex-flows.txt", "nw_dst=172.30.0.0/16"),
        ("nodes/n1/nftables.txt", "chain "),
        ("nodes/n1/routes-ipv6.txt", "fd00:10:128::"),
        ("nodes/n1/rules-ipv4.txt", "lookup main"),
        ("nodes/n1/check.txt", "chassis-n1"),
        ("nodes/n1/settings.txt", "172.30.0.0"),
        (
            "nodes/n1/logs/ovnkube-node-n1/agent.log",
            "--k8s-token(redacted)",
        ),
        ("logs/ovnkube-controller/controller.log", "started with"),
    ] {
        let found = fs::read_to_string(folder.join(file)).context(file.to_owned())?;
        assert!(found.contains(wanted), "{file} lacks {wanted}");
    }
    let mut grep = Command::new(program("grep")?);
    let secrets = format!("({PLANTED}|{ENCODED}|PRIVATE KEY).{{0,30}}");
    let (status, leaks, _) = outcome(grep.args(["-raoE", &secrets]).arg(&folder))?;
    assert_eq!((status, leaks.as_str()), (1, ""));

    // The objects are enough to ask about a policy afterwards.
    let files = ["pods", "nodes", "namespaces"].map(|it| format!("-f unpacked/objects/{it}.json"));
    let question = format!("explain 192.0.2.1 {name}/web -p http {}", files.join(" "));
    let (status, text, complaint) = outcome(&mut workstation.command(&question)?)?;
    assert!(
        status == 0 && text.contains("(10.128."),
        "{text}{complaint}"
    );
    Ok(())
}
