//! `hand-back`, with the test in Go ovnkube's place. `make test-go` runs it against the real one.

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, Kind, eventually, members};
use serde_json::json;

use crate::commands::run;
use crate::observer::Observer;
use crate::sample_cluster::{self, IN_SYNC};

const MARKER: &str = "kube-system/ovnkube-rs-hand-back";

fn expect(plane: &ControlPlane, step: &str, status: i32, text: &str) -> Result<()> {
    let (found, output) = run(plane, &format!("hand-back {step}"))?;
    assert!(found == status && output.contains(text), "{found} {output}");
    Ok(())
}

fn add_gos_group(plane: &ControlPlane, name: &str, owner: &str) -> Result<()> {
    let id = format!(r#"external_ids:"k8s.ovn.org/id"="default-network-controller:{owner}""#);
    let create = ["create", "Port_Group", &format!("name={name}"), &id];
    plane.ovn.nbctl(&create).map(drop)
}

#[test]
fn our_rows_go_in_one_commit_and_only_once_go_has_its_own() -> Result<()> {
    let plane = ControlPlane::start()?;
    let api = &plane.api;
    api.install_crds(&[Kind::ADMIN_POLICY])?;
    let mut controller = sample_cluster::start(&plane, &["--enable-admin-network-policy"])?;
    sample_cluster::populate(&plane)?;
    let deny = json!({"priority": 100, "subject": {"namespaces": {}}, "ingress": [
        {"action": "Deny", "from": [{"namespaces": {}}]},
    ]});
    api.put_spec(Kind::ADMIN_POLICY, "deny", deny)?;
    api.create(&sample_cluster::allow("guarded/revoked", "other"))?;
    let ranges =
        json!({"spec": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["192.0.2.0/24"]}});
    api.create(&objects::service("default/narrow", &["172.30.0.11"]).with(ranges))?;
    controller.wait_for_log(IN_SYNC)?;

    expect(&plane, "database", 1, "hand-back begin")?;
    eventually("the policy's status", || {
        let policy = api.get(Kind::ADMIN_POLICY, "deny")?;
        ensure!(!members(&policy["status"]["conditions"]).is_empty());
        Ok(())
    })?;
    expect(
        &plane,
        "begin",
        1,
        "deny: its priority is above 99\n  Service default/narrow",
    )?;
    assert_eq!(api.find(Kind::NETWORK_POLICY, MARKER)?, None);
    expect(&plane, "begin --force", 0, "Start Go")?;
    eventually("the rows of the last objects", || {
        let rows = json!(plane.ovn.dump()?).to_string();
        ensure!(rows.contains("NP:guarded:revoked") && rows.contains("default/narrow"));
        Ok(())
    })?;
    controller.stop()?;
    let ours = plane.ovn.dump()?;

    // Without the marker, Go ovnkube deletes every group that has these ids.
    let allows = |group: &&serde_json::Value| group["acls"].to_string().contains(":revoked");
    let holders = Vec::from_iter(ours.rows("Port_Group").iter().filter(allows));
    assert!(!holders.is_empty());
    for group in holders {
        let ids = &group["external_ids"];
        assert_eq!(ids["k8s.ovn.org/owner-type"], "NetworkPolicy");
        assert_eq!(ids["k8s.ovn.org/name"], MARKER.replace('/', ":"));
    }

    add_gos_group(
        &plane,
        "a1",
        &format!("NetworkPolicy:{}", MARKER.replace('/', ":")),
    )?;
    add_gos_group(&plane, "a2", "NetworkPolicy:guarded:from-web")?;
    api.delete(Kind::NETWORK_POLICY, "guarded/revoked")?;
    let mut nb = Observer::connect(&plane.ovn.nb)?;
    expect(
        &plane,
        "database --timeout=0",
        1,
        "--force.\n  AdminNetworkPolicy deny\n",
    )?;
    assert_eq!(nb.commits()?.len(), 0);

    add_gos_group(&plane, "a3", "AdminNetworkPolicy:deny")?;
    nb.commits()?;
    expect(&plane, "database", 0, "only what Go ovnkube maintains")?;
    assert_eq!(nb.commits()?.len(), 1);
    let left = plane.ovn.dump()?;
    assert!(
        left.names("Port_Group")
            .iter()
            .all(|it| it.starts_with('a') && !it.contains('_'))
    );
    assert!(left.rows("Address_Set").is_empty());
    let kinds = left
        .rows("ACL")
        .iter()
        .map(|it| it["external_ids"]["k8s.ovn.org/owner-type"].as_str());
    let kinds = std::collections::BTreeSet::from_iter(kinds.flatten());
    assert_eq!(
        Vec::from_iter(kinds),
        ["NetpolDefault", "NetpolNamespace", "NetpolNode"]
    );
    let mut ports = ours.rows("Logical_Switch_Port").to_vec();
    ports.retain(|it| !it["name"].to_string().contains("ANCHOR-"));
    assert_eq!(left.rows("Logical_Switch_Port"), ports);
    for table in ["Logical_Router_Static_Route", "Load_Balancer"] {
        assert_eq!(left.rows(table), ours.rows(table), "{table}");
    }

    expect(&plane, "end", 0, "ended")?;
    assert_eq!(api.find(Kind::NETWORK_POLICY, MARKER)?, None);
    Ok(())
}
