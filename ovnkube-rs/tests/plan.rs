//! End-to-end tests of `plan` on manifests.
#![cfg(test)]

use std::process::Command;

const MANIFESTS: &str = r#"
{apiVersion: v1, kind: Node, metadata: {name: a}}
---
{apiVersion: v1, kind: Pod, metadata: {name: 'we"b'}, spec: {nodeName: a}}
---
{apiVersion: v1, kind: Pod, metadata: {name: unscheduled}}
---
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {ports: [{port: 80}]}}
"#;

fn plan(manifests: &str, flags: &[&str]) -> (Option<i32>, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, manifests).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_ovnkube-rs"));
    let command = command.env_clear().args(["plan", "-f"]).arg(file.path());
    let output = command.arg("--config-file=/dev/null").args(flags).output();
    let output = output.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.code(), text.unwrap())
}

#[test]
fn rows_are_shown_with_what_only_a_cluster_could_decide() {
    let (status, text) = plan(MANIFESTS, &["--cluster-subnets=10.244.0.0/16"]);
    assert_eq!(status, Some(0), "{text}");
    for part in [
        "Logical_Switch a  (for Node a)\n",
        "    addresses: \"0a:58:0a:f4:00:03 10.244.0.3\"\n",
        "Note: Pod default/unscheduled has no port",
        "Note: Service default/web has no rows",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
}

#[test]
fn the_drawing_joins_routers_switches_and_pods() {
    insta::assert_snapshot!(plan(MANIFESTS, &["-o", "dot"]).1);
}

#[test]
fn a_problem_is_named_and_sets_the_status() {
    let node = |name| format!("---\n{{apiVersion: v1, kind: Node, metadata: {{name: {name}}}}}\n");
    let nodes = ["a", "b", "c"].map(node).concat();
    let (status, text) = plan(&nodes, &["--cluster-subnets=10.244.0.0/23/24"]);
    assert_eq!(status, Some(1), "{text}");
    assert!(text.contains("\nProblem: Node c: "), "{text}");
}

#[test]
fn ranges_that_no_flag_gives_are_taken_from_the_objects() {
    let dump = r#"
{apiVersion: v1, kind: Node, metadata: {name: a, annotations: {k8s.ovn.org/node-subnets: '{"default":["fd01:0:0:21::/64"]}'}}}
---
{apiVersion: v1, kind: Node, metadata: {name: b, annotations: {k8s.ovn.org/node-subnets: '{"default":["fd01:0:0:3::/64"]}'}}}
---
{apiVersion: v1, kind: Service, metadata: {name: web}, spec: {clusterIP: 'fd02::1', clusterIPs: ['fd02::1']}}
"#;
    let (status, text) = plan(dump, &[]);
    assert_eq!(status, Some(0), "{text}");
    for part in [
        "subnets is taken to be fd01::/58/64",
        "cidrs is taken to be fd02::/112",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
    let (status, text) = plan(dump, &["--cluster-subnets=fd09::/48"]);
    assert_eq!(status, Some(1), "{text}");
}

#[test]
fn user_defined_networks_get_their_definitions_ids_and_addresses() {
    let tenants = include_str!("data/tenants.yaml");
    let flags = [
        "--enable-network-segmentation",
        "--gateway-v4-masquerade-subnet=169.254.0.0/17",
    ];
    let (status, text) = plan(tenants, &flags);
    assert_eq!(status, Some(0), "{text}");
    for part in [
        "Logical_Switch red_net_a ",
        "Logical_Switch_Port red.net_red_web ",
        "    addresses: \"0a:58:0a:05:00:03 10.5.0.3\"\n",
        "Logical_Switch_Port red.storage_red_web ",
    ] {
        assert!(text.contains(part), "{part}: {text}");
    }
    let (status, text) = plan(tenants, &flags[..1]);
    let problem = "Problem: UserDefinedNetwork red/net: the masquerade subnet has no room";
    assert!(status == Some(1) && text.contains(problem), "{text}");
}
