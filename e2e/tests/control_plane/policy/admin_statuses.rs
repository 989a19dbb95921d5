//! What the statuses of admin policies and firewalls say, and CRDs that are missing or forbidden.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Api, ApiServer, ControlPlane, Kind, eventually, eventually_eq, members};
use serde_json::{Value, json};

use super::explain::explain;
use super::{ADMIN_FLAGS, ADMIN_KINDS};
use crate::expect::{add_pod, wait_for_event};
use crate::observer::Observer;
use crate::sample_cluster::{self, one_ipv4_node};
use crate::zones::add_node;

const APPLIED: &str = "EgressFirewall Rules applied";
const NOT_APPLIED: &str = "EgressFirewall Rules not correctly applied";

fn deny_egress(peer: Value) -> Value {
    let rule = json!({"name": "no-pods", "action": "Deny", "to": [peer]});
    json!({"priority": 1000, "subject": {"namespaces": {}}, "egress": [rule]})
}

fn firewall(cidr: &str) -> Value {
    json!({"egress": [{"type": "Deny", "to": {"cidrSelector": cidr}}]})
}

/// Each condition of the policy `p` that is about its current spec, as `TYPE REASON`.
fn conditions(api: &Api) -> Result<Vec<String>> {
    let policy = api.get(Kind::ADMIN_POLICY, "p")?;
    let conditions = members(&policy["status"]["conditions"]).iter();
    let current =
        conditions.filter(|it| it["observedGeneration"] == policy["metadata"]["generation"]);
    Ok(current
        .map(|it| format!("{} {}", it["type"], it["reason"]).replace('"', ""))
        .collect())
}

fn firewall_status(api: &Api) -> Result<Value> {
    Ok(api.get(Kind::EGRESS_FIREWALL, "default/default")?["status"].take())
}

#[test]
fn pods_are_served_without_the_crds_and_objects_are_enforced_once_those_are_installed() -> Result<()>
{
    let server = ApiServer::start(&[])?;
    let (plane, api) = (ControlPlane::on(&server)?, &server.api);
    plane.add_node(0)?;
    let mut controller = sample_cluster::start(&plane, &ADMIN_FLAGS)?;
    add_pod(&plane, "default/a", "node0")?;
    // A leader that follows another must catch up with every kind, the missing ones too.
    controller.stop()?;
    let _successor = sample_cluster::start(
        &plane,
        &[&ADMIN_FLAGS[..], &["--init-master=next"]].concat(),
    )?;
    add_pod(&plane, "default/b", "node0")?;

    api.install_crds(&ADMIN_KINDS)?;
    api.put_spec(
        Kind::ADMIN_POLICY,
        "p",
        deny_egress(json!({"namespaces": {}})),
    )?;
    api.put_spec(
        Kind::EGRESS_FIREWALL,
        "default/default",
        firewall("192.0.2.0/24"),
    )?;
    eventually_eq("success", ["Ready-In-Zone-global SetupSucceeded"], || {
        conditions(api)
    })?;
    let applied = json!({"status": APPLIED, "messages": [format!("global: {APPLIED}")]});
    eventually_eq("success", applied.clone(), || firewall_status(api))?;

    let (status, answer) = explain(&plane, "default/a default/b -p 80")?;
    let decision = json!({"tier": "Admin", "kind": "AdminNetworkPolicy", "policy": "p", "rule": 0, "ruleName": "no-pods", "action": "Deny"});
    assert_eq!(
        (status, &answer["connections"][0]["egress"]["decidedBy"]),
        (1, &decision)
    );
    let (status, answer) = explain(&plane, "default/a 192.0.2.1 -p 80")?;
    assert_eq!(
        (status, &answer["connections"][0]["firewall"]["policy"]),
        (1, &json!("default/default"))
    );

    api.put_spec(Kind::ADMIN_POLICY, "p", deny_egress(json!({})))?;
    api.put_spec(
        Kind::EGRESS_FIREWALL,
        "default/default",
        firewall("192.0.2.0/33"),
    )?;
    eventually_eq("failure", ["Ready-In-Zone-global SetupFailed"], || {
        conditions(api)
    })?;
    eventually_eq("failure", json!(NOT_APPLIED), || {
        Ok(firewall_status(api)?["status"].take())
    })?;
    let message = wait_for_event(&plane, Kind::ADMIN_POLICY, "p", "InvalidAdminPolicy")?;
    assert!(message.starts_with("egress[0]: "), "{message}");
    api.put_spec(
        Kind::EGRESS_FIREWALL,
        "default/default",
        firewall("192.0.2.0/24"),
    )?;
    eventually_eq("success again", applied, || firewall_status(api))?;

    for name in [
        "adminnetworkpolicies.policy.networking.k8s.io",
        "egressfirewalls.k8s.ovn.org",
    ] {
        api.delete(Kind::CRD, name)?;
    }
    eventually("the rows to go", || {
        let acls = json!(plane.ovn.dump()?.rows("ACL")).to_string();
        ensure!(!acls.contains("Admin") && !acls.contains("EgressFirewall"));
        Ok(())
    })?;
    add_pod(&plane, "default/c", "node0").map(drop)
}

#[test]
fn an_admin_policy_is_enforced_only_where_ovn_has_tiers_and_its_status_says_which() -> Result<()> {
    let plane = one_ipv4_node()?;
    let schema = Observer::without_monitor(&plane.ovn.nb)?.schema;
    let has_tiers = !schema["tables"]["ACL"]["columns"]["tier"].is_null();
    plane.api.install_crds(&ADMIN_KINDS)?;
    plane.api.put_spec(
        Kind::ADMIN_POLICY,
        "p",
        deny_egress(json!({"namespaces": {}})),
    )?;
    let _controller = sample_cluster::start(&plane, &ADMIN_FLAGS)?;
    let reason = if has_tiers {
        "SetupSucceeded"
    } else {
        "SetupFailed"
    };
    eventually_eq(
        "a status",
        [format!("Ready-In-Zone-global {reason}")],
        || conditions(&plane.api),
    )?;
    assert_eq!(
        json!(plane.ovn.dump()?.rows("ACL"))
            .to_string()
            .contains("Admin"),
        has_tiers
    );
    if !has_tiers {
        wait_for_event(&plane, Kind::ADMIN_POLICY, "p", "AdminPolicyNotEnforced")?;
    }
    Ok(())
}

#[test]
fn in_zones_success_costs_no_write_from_a_zone_and_go_ovnkubes_entries_are_removed() -> Result<()> {
    let plane = ControlPlane::start()?;
    let api = &plane.api;
    api.install_crds(&ADMIN_KINDS)?;
    add_node(&plane, 0, "east")?;
    api.put_spec(
        Kind::ADMIN_POLICY,
        "p",
        deny_egress(json!({"namespaces": {}})),
    )?;
    api.put_spec(
        Kind::EGRESS_FIREWALL,
        "default/default",
        firewall("192.0.2.0/24"),
    )?;
    for zone in ["east", "gone"] {
        let status = json!({"status": {"messages": [format!("{zone}: {NOT_APPLIED}: earlier")]}});
        let firewall = objects::named(Kind::EGRESS_FIREWALL, "default/default").with(status);
        api.apply_status(Kind::EGRESS_FIREWALL, zone, &firewall)?;
    }
    let start = |role: &[&str]| {
        let common = ["--init-master=", "--enable-interconnect"];
        plane.start_controller(&[&common, &ADMIN_FLAGS, role].concat())
    };
    let _manager = start(&["--init-cluster-manager=m"])?;
    let own = format!("cluster-manager: {APPLIED}");
    let failed =
        json!({"status": NOT_APPLIED, "messages": [format!("east: {NOT_APPLIED}: earlier"), own]});
    eventually_eq("the live zone's failure to count", failed, || {
        firewall_status(api)
    })?;

    let _east = start(&["--init-ovnkube-controller=c", "--zone=east"])?;
    add_pod(&plane, "default/a", "node0")?;
    let applied = json!({"status": APPLIED, "messages": [own]});
    eventually_eq("the zone to withdraw its entry", applied, || {
        firewall_status(api)
    })?;
    eventually_eq("one condition", ["Ready SetupSucceeded"], || {
        conditions(api)
    })?;
    let policy = api.get(Kind::ADMIN_POLICY, "p")?;
    assert!(
        !members(&policy["metadata"]["managedFields"])
            .iter()
            .any(|it| it["manager"] == "east")
    );
    Ok(())
}
