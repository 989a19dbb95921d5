//! Taking over EgressIPs and EgressServices. Their rows are written here in Go ovnkube's form, since
//! the recorded database has none.

use anyhow::Result;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Families, Kind};
use serde_json::{Value, json};

use super::{insert, left_by_go, owned_by};
use crate::observer::{ByRow, Observer, elements, table};
use crate::sample_cluster::{self, IN_SYNC};

const FLAGS: [&str; 3] = [
    "--enable-egress-ip",
    "--enable-egress-service",
    "--egressip-reachability-total-timeout=0",
];
const ADDRESS: &str = "172.18.0.100";
/// The pods of the namespace `front`, on both nodes.
const SELECTED: [&str; 3] = ["10.128.0.3", "10.128.0.4", "10.129.0.3"];
/// The pod behind the Service `back/egress`.
const ENDPOINT: &str = "10.129.0.4";

/// Whether a match names `pod` as the source, by its address or by a set that holds it.
fn names_source(rows: &ByRow<Value>, r#match: &Value, pod: &str) -> bool {
    let Some((_, source)) = r#match
        .as_str()
        .unwrap_or_default()
        .rsplit_once("ip4.src == ")
    else {
        return false;
    };
    let holds_pod = |(_, set): (_, &Value)| {
        source
            .strip_prefix('$')
            .is_some_and(|name| set["name"] == name)
            && elements(&set["addresses"]).contains(&pod.into())
    };
    source == pod || table(rows, "Address_Set").any(holds_pod)
}

/// The next hops of the router policy that decides for `pod`'s packets to the outside.
fn next_hops<'a>(rows: &'a ByRow<Value>, pod: &str) -> &'a [Value] {
    let policies = table(rows, "Logical_Router_Policy").map(|(_, policy)| policy);
    let matching = policies.filter(|policy| names_source(rows, &policy["match"], pod));
    let first = matching.max_by_key(|policy| policy["priority"].as_i64());
    first.map_or(&[], |policy| elements(&policy["nexthops"]))
}

#[test]
fn assignments_stay_and_every_commit_sends_each_pod_the_same_way() -> Result<()> {
    let plane = left_by_go(Families::V4)?;
    let api = &plane.api;
    api.install_crds(&[Kind::EGRESS_IP, Kind::EGRESS_SERVICE])?;
    let labels = |labels| json!({"metadata": {"labels": labels}});
    for node in ["node0", "node1"] {
        api.patch(
            Kind::NODE,
            node,
            &labels(json!({"k8s.ovn.org/egress-assignable": ""})),
        )?;
    }
    // A fresh choice would be the first node by name.
    let egress_ip = api.create(&objects::named(Kind::EGRESS_IP, "e").with(json!({
        "metadata": {"annotations": {"k8s.ovn.org/egressip-mark": "50007"}},
        "spec": {
            "egressIPs": [ADDRESS],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "front"}},
        },
        "status": {"items": [{"node": "node1", "egressIP": ADDRESS}]},
    })))?;
    let service = objects::service("back/egress", &["172.30.9.9"]);
    api.create(&service.with(json!({"spec": {"type": "LoadBalancer"}})))?;
    let ingress = json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.7"}]}});
    api.patch_status(Kind::SERVICE, "back/egress", &ingress)?;
    api.create(
        &objects::named(Kind::ENDPOINT_SLICE, "back/egress").with(json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "egress"}},
            "addressType": "IPv4",
            "endpoints": [{"addresses": [ENDPOINT], "nodeName": "node1"}],
        })),
    )?;
    api.put_spec(Kind::EGRESS_SERVICE, "back/egress", json!({}))?;
    let egress_service = api.patch_status(
        Kind::EGRESS_SERVICE,
        "back/egress",
        &json!({"host": "node1"}),
    )?;
    api.patch(
        Kind::NODE,
        "node1",
        &labels(json!({"egress-service.k8s.ovn.org/back-egress": ""})),
    )?;

    let mut nb = Observer::connect(&plane.ovn.nb)?;
    let reroute = |priority, pod, next_hop, ids| {
        let r#match = format!("ip4.src == {pod}");
        json!({"priority": priority, "match": r#match, "action": "reroute", "nexthops": next_hop, "external_ids": ids})
    };
    for pod in SELECTED {
        let ids = owned_by("EgressIP", &format!("e_front/{pod}"));
        insert(
            &mut nb,
            "Logical_Router_Policy",
            reroute(100, pod, "100.64.0.3", ids.clone()),
        )?;
        let snat = json!({"type": "snat", "logical_ip": pod, "external_ip": ADDRESS, "logical_port": "k8s-node1", "external_ids": ids});
        nb.transact([
            json!({"op": "insert", "table": "NAT", "row": snat, "uuid-name": "new"}),
            json!({"op": "mutate", "table": "Logical_Router", "where": [["name", "==", "GR_node1"]], "mutations": [["nat", "insert", ["named-uuid", "new"]]]}),
        ])?;
    }
    let ids = json!(["map", [["EgressSVC", "back/egress"]]]);
    insert(
        &mut nb,
        "Logical_Router_Policy",
        reroute(101, ENDPOINT, "10.129.0.2", ids),
    )?;
    nb.commits()?;

    let controller = sample_cluster::start(&plane, &FLAGS)?;
    controller.wait_for_log(IN_SYNC)?;
    let mut commits = 0;
    nb.replay(|_, rows| {
        commits += 1;
        for pod in SELECTED {
            assert_eq!(next_hops(rows, pod), ["100.64.0.3"], "{pod}");
            let mut snat = table(rows, "NAT").filter(|(_, it)| it["external_ip"] == ADDRESS);
            assert!(snat.any(|(_, it)| it["logical_ip"] == pod || names_source(rows, &it["match"], pod)));
        }
        assert_eq!(next_hops(rows, ENDPOINT), ["10.129.0.2"]);
        Ok(())
    })?;
    assert!(commits > 0);
    let left = json!([&nb.rows["NAT"], &nb.rows["Logical_Router_Policy"]]).to_string();
    assert!(
        !left.contains("e_front") && !left.contains("EgressSVC"),
        "{left}"
    );
    assert_eq!(api.get(Kind::EGRESS_IP, "e")?, egress_ip);
    assert_eq!(
        api.get(Kind::EGRESS_SERVICE, "back/egress")?,
        egress_service
    );
    Ok(())
}
