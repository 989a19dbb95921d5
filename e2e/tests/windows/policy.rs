//! Policies on Windows pods, judged by the ACLs that the stand-in holds.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::{self, With, app};
use ovnkube_e2e::{ApiServer, ControlPlane, Families, Kind};
use ovnkube_e2e::{eventually, eventually_eq, members, scratch_dir};
use serde_json::{Value, json};

use crate::acl::Direction::{self, In, Out};
use crate::acl::{Acls, Packet};
use crate::cluster::{ADDRESS, Cluster, NODE};
use crate::cni::runtime_config;
use crate::machine::{Machine, policies, ready, text};

/// The address of the pod in sandbox 1.
const POD: &str = "10.128.2.11";
const CLIENT: &str = "10.129.2.5";
const STRANGER: &str = "10.129.2.6";
const OUTSIDE: &str = "198.51.100.7";

/// Whether an endpoint at [`POD`] with these policies lets a TCP connection to `port` through.
fn passes(policies: &Value, direction: Direction, peer: &str, port: u16) -> Result<bool> {
    let (own_port, peer_port) = match direction {
        In => (port, 50_000),
        Out => (50_000, port),
    };
    let packet = Packet {
        direction,
        protocol: 6,
        local: (POD.parse()?, own_port),
        remote: (peer.parse::<Ipv4Addr>()?, peer_port),
    };
    Ok((Acls::read(policies).map_err(anyhow::Error::msg)?).allow(packet))
}

fn passes_now(machine: &Machine, direction: Direction, peer: &str, port: u16) -> Result<bool> {
    let endpoint = machine.state()?.endpoint(POD)?;
    passes(&endpoint["Policies"], direction, peer, port)
}

/// Each list of policies that an endpoint at [`POD`] has had.
fn history(machine: &Machine) -> Result<Vec<Value>> {
    Ok(members(&machine.state()?.0["policy_history"][POD]).to_vec())
}

fn wait_for_event(machine: &Machine, kind: Kind, key: &str, words: [&str; 2]) -> Result<()> {
    let [reason, part] = words;
    eventually(reason, || {
        let events = machine.cluster.plane.api.events(kind, key)?;
        let says_it = |it: &Value| it["reason"] == reason && text(&it["message"]).contains(part);
        ensure!(events.iter().any(says_it), "found {events:?}");
        Ok(())
    })
}

fn admit_clients(machine: &Machine, port: u16) -> Result<()> {
    let rule = json!({"from": [{"podSelector": app("client")}], "ports": [{"port": port}]});
    let spec = json!({"podSelector": {}, "ingress": [rule]});
    (machine.cluster.plane.api)
        .put_spec(Kind::NETWORK_POLICY, "default/clients", spec)
        .map(drop)
}

#[test]
fn a_pod_is_never_open_at_its_start_during_edits_or_across_restarts() -> Result<()> {
    let machine = Machine::start()?;
    let cluster = &machine.cluster;
    for (name, address) in [("client", CLIENT), ("stranger", STRANGER)] {
        let pod = objects::pod(&format!("default/{name}"), "node1");
        let labels = json!({"metadata": {"labels": {"app": name}}});
        cluster.add_addressed(pod.with(labels), address.parse()?)?;
    }
    admit_clients(&machine, 80)?;
    let agent = machine.start_agent(&[])?;
    machine.run_pod("a", 1, runtime_config(5353))?;
    let first = history(&machine)?.remove(0);
    assert!(passes(&first, In, CLIENT, 80)? && !passes(&first, In, CLIENT, 81)?);

    admit_clients(&machine, 81)?;
    eventually_eq("the edit", true, || passes_now(&machine, In, CLIENT, 81))?;
    assert!(!passes_now(&machine, In, CLIENT, 80)?);

    drop(agent);
    machine.edit(json!({"changes": []}))?;
    let _agent = machine.start_agent(&[])?;
    admit_clients(&machine, 82)?;
    eventually_eq("the edit", true, || passes_now(&machine, In, CLIENT, 82))?;
    assert_eq!(machine.state()?.0["changes"], json!(["HcnModifyEndpoint"]));

    let before = history(&machine)?.len();
    machine.lose_all_but_the_base_network(json!({}))?;
    eventually_eq(
        "a new endpoint",
        before + 1,
        || Ok(history(&machine)?.len()),
    )?;
    assert!(passes_now(&machine, In, CLIENT, 82)?);

    cluster.plane.api.delete(Kind::POD, "default/client")?;
    eventually_eq("the client to go", false, || {
        passes_now(&machine, In, CLIENT, 82)
    })?;
    for list in history(&machine)? {
        for port in 80..=82 {
            assert!(!passes(&list, In, STRANGER, port)?, "{list}");
        }
        assert!(passes(&list, In, ADDRESS, 9)?, "kubelet's probes: {list}");
        assert!(passes(&list, Out, OUTSIDE, 443)?, "{list}");
        assert_eq!(policies(&json!({"Policies": list}), "PortMapping").len(), 1);
    }

    (cluster.plane.api).delete(Kind::NETWORK_POLICY, "default/clients")?;
    eventually_eq("the ACLs to go", 0, || {
        Ok(policies(&machine.state()?.endpoint(POD)?, "ACL").len())
    })
}

#[test]
fn a_pod_whose_acls_windows_refuses_is_cut_off_until_it_accepts_them() -> Result<()> {
    let machine = Machine::start()?;
    let _agent = machine.start_agent(&[])?;
    machine.run_pod("a", 1, json!({}))?;
    assert!(passes_now(&machine, In, STRANGER, 80)?);
    // That leaves room for the four ACLs that block everything.
    let most = members(&history(&machine)?[0]).len() + 4;
    machine.edit(json!({"most_policies": most}))?;
    admit_clients(&machine, 80)?;
    let words = ["PolicyProblem", "default/a is cut off"];
    wait_for_event(&machine, Kind::NODE, NODE, words)?;
    assert!(!passes_now(&machine, In, STRANGER, 80)? && !passes_now(&machine, Out, OUTSIDE, 80)?);

    machine.cluster.add_pod("b", 12)?;
    let (_, message) = machine.fails("ADD", "b", 2, json!({}))?;
    assert!(message.contains("too many policies"), "{message}");
    assert_eq!(machine.state()?.addresses(0), [POD]);

    machine.edit(json!({"most_policies": 100}))?;
    admit_clients(&machine, 81)?;
    eventually_eq("egress", true, || passes_now(&machine, Out, OUTSIDE, 80))?;
    assert!(!passes_now(&machine, In, STRANGER, 80)?);
    Ok(())
}

#[test]
fn an_agent_without_the_flag_enforces_the_firewall_that_the_controller_does() -> Result<()> {
    let machine = Machine::start()?;
    let api = &machine.cluster.plane.api;
    api.install_crds(&[Kind::EGRESS_FIREWALL])?;
    let rules = [
        json!({"type": "Allow", "to": {"dnsName": "example.test"}}),
        json!({"type": "Deny", "to": {"cidrSelector": "0.0.0.0/0"}}),
    ];
    let key = "default/default";
    api.put_spec(Kind::EGRESS_FIREWALL, key, json!({"egress": rules}))?;
    let _agent = machine.start_agent(&[])?;
    machine.run_pod("a", 1, json!({}))?;
    assert!(passes_now(&machine, Out, OUTSIDE, 443)?);

    let status = json!({"status": "EgressFirewall Rules applied"});
    api.patch_status(Kind::EGRESS_FIREWALL, key, &status)?;
    eventually_eq("the firewall", false, || {
        passes_now(&machine, Out, OUTSIDE, 443)
    })?;
    assert!(passes_now(&machine, Out, CLIENT, 443)?);
    let words = ["PolicyProblem", "--enable-egress-firewall"];
    wait_for_event(&machine, Kind::NODE, NODE, words)?;
    let words = ["PolicyFailedClosed", "egress[0] of EgressFirewall"];
    wait_for_event(&machine, Kind::POD, "default/a", words)
}

#[test]
fn an_agent_that_may_not_read_policies_starts_no_pod_until_it_has_the_shipped_role() -> Result<()> {
    let rbac = |kind| Kind("rbac.authorization.k8s.io/v1", kind);
    let folder = scratch_dir()?;
    let tokens = folder.path().join("tokens.csv");
    fs::write(&tokens, "test-token,agent,1\n")?;
    let tokens = format!("--token-auth-file={}", tokens.display());
    let server = ApiServer::start(&["--authorization-mode=RBAC", &tokens])?;
    let mut machine = Machine::unregistered()?;
    let mut plane = ControlPlane::on(&server)?;
    plane.families = Families::V4;
    machine.cluster = Cluster { plane };
    let api = &machine.cluster.plane.api;
    let mut kubeconfig = machine.cluster.kubeconfig()?;
    kubeconfig["users"][0]["user"] = json!({"token": "test-token"});
    machine.write("kubeconfig", kubeconfig.to_string())?;
    let grant = |role: &Value| {
        let name = text(&api.create(role)?["metadata"]["name"]);
        api.create(
            &objects::named(rbac("ClusterRoleBinding"), &name).with(json!({
                "roleRef": {"kind": "ClusterRole", "name": name},
                "subjects": [{"kind": "User", "name": "agent"}],
            })),
        )
    };
    let rules = json!([
        {"apiGroups": ["", "discovery.k8s.io"], "resources": ["nodes", "pods", "services", "endpointslices"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes/status", "events"], "verbs": ["patch", "create"]},
    ]);
    grant(&objects::named(rbac("ClusterRole"), "no-policies").with(json!({"rules": rules})))?;
    machine.cluster.add_windows_node(NODE, ADDRESS)?;
    machine.cluster.add_pod("a", 11)?;
    admit_clients(&machine, 80)?;

    let agent = machine.spawn_agent(&[])?;
    let words = ["PolicyProblem", "may not list namespaces, networkpolicies"];
    wait_for_event(&machine, Kind::NODE, NODE, words)?;
    eventually("ADD to name the remedy", || {
        let (_, message) = machine.fails("ADD", "a", 1, json!({"addTimeoutSeconds": 1}))?;
        ensure!(message.contains("deploy/windows/rbac.yaml"), "{message}");
        Ok(())
    })?;
    assert!(history(&machine)?.is_empty());

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../deploy/windows/rbac.yaml");
    grant(&serde_saphyr::from_str(&fs::read_to_string(path)?).context("rbac.yaml")?)?;
    let _agent = ready(agent)?;
    machine.succeeds("ADD", "a", 1, json!({}))?;
    assert!(!passes(&history(&machine)?[0], In, STRANGER, 80)?);
    Ok(())
}
