//! What pods get on secondary and primary networks, and who may join one.

use serde_json::{Value, json};

use crate::fixtures::Simulation;
use crate::fixtures::objects::{
    annotated, attached_pod, definition, endpoint_slice, isolated_namespace, labelled, node,
    object, pod, service, windows_node, with_spec,
};
use crate::objects::annotations::{NODE_SUBNETS, POD_NETWORKS};
use crate::offline::plain_columns;

pub(super) const NETWORKS: &str = "--cluster-subnets=10.0.0.0/16/24,fd01::/48 --k8s-service-cidrs=172.30.0.0/16,fd02::/112 \
    --enable-network-segmentation --enable-multi-networkpolicy --enable-persistent-ips \
    --gateway-v4-masquerade-subnet=169.254.0.0/17 --gateway-v6-masquerade-subnet=fd69::/112";

pub(super) fn primary(topology: &str, subnets: &str) -> Value {
    json!({"topology": topology, "subnets": subnets, "role": "primary"})
}

pub(super) fn layer2(subnets: &str) -> Value {
    json!({"topology": "layer2", "subnets": subnets, "allowPersistentIPs": true})
}

pub(super) fn machine_pod(key: &str, node: &str, networks: impl ToString) -> Value {
    let pod = labelled(
        attached_pod(key, node, networks),
        json!({"kubevirt.io": "virt-launcher"}),
    );
    annotated(pod, "kubevirt.io/domain", "vm")
}

pub(super) fn created(mut object: Value, second: u8) -> Value {
    object["metadata"]["creationTimestamp"] = format!("2026-01-01T00:00:{second:02}Z").into();
    object
}

pub(super) fn cluster(objects: impl IntoIterator<Item = Value>) -> Simulation {
    let base = [
        node(0),
        node(1),
        object("Namespace", "a"),
        object("Namespace", "b"),
        isolated_namespace("t"),
    ];
    let mut cluster = Simulation::new(NETWORKS, base.into_iter().chain(objects));
    cluster.settle_networks();
    cluster
}

pub(super) fn row(cluster: &Simulation, name: &str) -> Value {
    let mut rows =
        (cluster.plans.values().chain(cluster.other_plans.values())).flat_map(|plan| &plan.rows);
    rows.find(|row| row.key.id == name)
        .map_or(Value::Null, |row| json!(plain_columns(row)))
}

pub(super) fn annotation(cluster: &Simulation, kind: &str, key: &str, name: &str) -> Value {
    let object = cluster.object(kind, key).unwrap();
    let text = object["metadata"]["annotations"][name].as_str();
    serde_json::from_str(text.unwrap_or("null")).unwrap()
}

pub(super) fn addresses(cluster: &Simulation, pod: &str, key: &str) -> Value {
    annotation(cluster, "Pod", pod, POD_NETWORKS)[key]["ip_addresses"].take()
}

#[test]
fn a_pod_gets_what_it_asks_for_on_each_topology() {
    let networks = json!([
        {"name": "l3"},
        {"name": "l2", "ips": ["10.6.0.9/24"], "default-route": ["10.6.0.254"]},
        {"name": "l2"},
        {"name": "vlan", "mac": "02:00:00:00:00:01"},
    ]);
    let mut flat = layer2("10.6.0.0/24");
    flat["excludeSubnets"] = "10.6.0.0/29".into();
    let cluster = cluster([
        definition(
            "a/l3",
            "1-l3",
            json!({"topology": "layer3", "subnets": "10.5.0.0/16/24"}),
        ),
        definition("a/l2", "l2", flat),
        definition(
            "a/vlan",
            "vlan",
            json!({"topology": "localnet", "vlanID": 7}),
        ),
        attached_pod("a/p", "node1", networks),
    ]);
    assert_eq!(cluster.warnings(), [""; 0]);
    let entries = annotation(&cluster, "Pod", "a/p", POD_NETWORKS);
    assert_eq!(
        entries["a/l3"]["routes"],
        json!([{"dest": "10.5.0.0/16", "nextHop": "10.5.0.1"}])
    );
    assert_eq!(entries["a/l2"]["gateway_ips"], json!(["10.6.0.254"]));
    assert_eq!(
        entries["default"]["gateway_ips"].as_array().unwrap().len(),
        1
    );
    for (port, expected) in [
        ("a.l3_a_p", "0a:58:0a:05:00:03 10.5.0.3"),
        ("a.l2_a_p", "0a:58:0a:06:00:09 10.6.0.9"),
        ("a.l2.1_a_p", "0a:58:0a:06:00:0a 10.6.0.10"),
        ("a.vlan_a_p", "02:00:00:00:00:01"),
    ] {
        assert_eq!(row(&cluster, port)["port_security"], expected);
    }
    assert_eq!(row(&cluster, "vlan_ovn_localnet_port")["tag_request"], 7);
    let placed = ["node0", "node1"].map(|node| !row(&cluster, &format!("1.l3_{node}")).is_null());
    assert_eq!(placed, [false, true]);
}

#[test]
fn a_network_leaves_a_node_after_its_last_pod_and_its_subnet_goes_with_the_network() {
    let l3 = definition(
        "a/x",
        "blue",
        json!({"topology": "layer3", "subnets": "10.5.0.0/16/24"}),
    );
    let mut cluster = cluster([l3, attached_pod("a/p", "node0", "x")]);
    cluster.delete("Pod", "a/p").settle_with_database();
    assert!(!row(&cluster, "blue_node0").is_null());
    assert!(cluster.settle_networks().other_plans.is_empty());
    assert_eq!(
        annotation(&cluster, "Node", "node0", NODE_SUBNETS)["blue"],
        json!(["10.5.0.0/24"])
    );
    cluster
        .delete("NetworkAttachmentDefinition", "a/x")
        .settle_networks();
    assert_eq!(
        annotation(&cluster, "Node", "node0", NODE_SUBNETS)["blue"],
        Value::Null
    );
}

#[test]
fn an_author_cannot_choose_an_address_by_writing_the_annotation() {
    let mut cluster = cluster([
        definition("a/x", "blue", layer2("10.6.0.0/24")),
        created(attached_pod("a/first", "node0", "x"), 9),
    ]);
    let stolen = annotation(&cluster, "Pod", "a/first", POD_NETWORKS);
    let thief = created(
        annotated(attached_pod("a/thief", "node1", "x"), POD_NETWORKS, &stolen),
        0,
    );
    cluster.put(thief).settle_networks();
    assert_eq!(
        addresses(&cluster, "a/thief", "a/x"),
        json!(["10.6.0.2/24"])
    );
    let edit = json!({"metadata": {"annotations": {POD_NETWORKS: stolen.to_string()}}});
    cluster.edit("Pod", "a/thief", edit).settle_networks();
    assert_eq!(
        addresses(&cluster, "a/thief", "a/x"),
        json!(["10.6.0.2/24"])
    );
    assert_eq!(
        addresses(&cluster, "a/first", "a/x"),
        json!(["10.6.0.1/24"])
    );
}

#[test]
fn a_tenant_cannot_name_or_join_another_tenants_network() {
    let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": "a"}});
    let spec = json!({"topology": "Layer2", "layer2": {
        "role": "Secondary", "subnets": ["10.6.0.0/24"], "ipam": {"lifecycle": "Persistent"},
    }});
    let cluster = cluster([
        with_spec("UserDefinedNetwork", "a/own", spec.clone()),
        with_spec(
            "ClusterUserDefinedNetwork",
            "all",
            json!({"namespaceSelector": selector, "network": spec}),
        ),
        definition("a/plain", "plain", layer2("10.6.0.0/24")),
        attached_pod("a/p", "node0", "own,all,plain"),
        created(definition("b/own", "a_own", layer2("10.6.0.0/24")), 0),
        definition("b/all", "cluster_udn_all", layer2("10.6.0.0/24")),
        attached_pod("b/p", "node0", "own,all,a/own,a/all,a/plain"),
    ]);
    let entries = |pod| {
        Vec::from_iter(
            annotation(&cluster, "Pod", pod, POD_NETWORKS)
                .as_object()
                .unwrap()
                .keys()
                .cloned(),
        )
    };
    assert_eq!(entries("a/p").len(), 4);
    assert_eq!(entries("b/p"), ["default"]);
    assert_eq!(
        cluster.warnings(),
        [
            &["b/p: AttachmentRefused"; 5][..],
            &["b/own: InvalidNetwork"]
        ]
        .concat()
    );
}

#[test]
fn a_bad_definition_fails_alone_and_a_typo_takes_no_network_away() {
    let good = created(definition("a/x", "a-b", layer2("10.6.0.0/24")), 0);
    let mut cluster = cluster([good, attached_pod("a/p", "node0", "x")]);
    let before = cluster.other_plans.clone();
    for (name, config) in [
        ("a.b", layer2("10.6.0.0/24")),
        ("a-b", layer2("10.7.0.0/24")),
        ("default", layer2("10.7.0.0/24")),
        ("q\" || 1", layer2("10.7.0.0/24")),
        ("overlap", layer2("10.0.0.0/24")),
        ("unlabelled", primary("layer2", "10.7.0.0/24")),
        ("evpn", json!({"topology": "layer2", "transport": "evpn"})),
    ] {
        cluster
            .put(created(definition("b/y", name, config), 1))
            .settle_networks();
        assert_eq!(cluster.warnings(), ["b/y: InvalidNetwork"], "{name}");
        cluster.delete("NetworkAttachmentDefinition", "b/y");
    }
    cluster
        .edit(
            "NetworkAttachmentDefinition",
            "a/x",
            json!({"spec": {"config": "{"}}),
        )
        .settle_networks();
    assert_eq!(cluster.warnings(), ["a/x: InvalidNetwork"]);
    assert_eq!(cluster.other_plans, before);
}

#[test]
fn a_claim_keeps_its_address_for_one_machine_at_a_time() {
    let claiming = json!([{"name": "x", "ipam-claim-reference": "c"}]);
    let mut cluster = cluster([
        definition("a/x", "blue", layer2("10.6.0.0/30")),
        with_spec("IPAMClaim", "a/c", json!({"network": "blue"})),
        attached_pod("a/one", "node0", &claiming),
    ]);
    cluster
        .put(attached_pod("a/two", "node1", &claiming))
        .settle_networks();
    assert_eq!(cluster.warnings(), ["a/two: AttachmentRefused"]);
    cluster.delete("Pod", "a/one").settle_networks();
    let status = cluster.object("IPAMClaim", "a/c").unwrap()["status"].take();
    assert_eq!(
        [&status["ips"], &status["ownerPod"]["name"]],
        [&json!(["10.6.0.1/30"]), &json!("two")]
    );
    assert_eq!(addresses(&cluster, "a/two", "a/x"), status["ips"]);

    cluster
        .put(attached_pod("a/other", "node0", "x"))
        .put(attached_pod("a/third", "node0", "x"));
    for (kind, key) in [("IPAMClaim", "a/c"), ("Pod", "a/two")] {
        assert_eq!(
            addresses(cluster.settle_networks(), "a/third", "a/x"),
            Value::Null
        );
        cluster.delete(kind, key);
    }
    assert_eq!(
        addresses(cluster.settle_networks(), "a/third", "a/x"),
        status["ips"]
    );
}

#[test]
fn a_migrating_machine_has_one_enabled_port_at_a_time() {
    let mut cluster = cluster([
        definition("a/x", "blue", layer2("10.6.0.0/24")),
        created(machine_pod("a/source", "node0", "x"), 0),
    ]);
    let holders = |cluster: &mut Simulation| {
        cluster.settle_networks();
        ["source", "target"].map(|pod| {
            row(cluster, &format!("a.x_a_{pod}"))["addresses"] == "0a:58:0a:06:00:01 10.6.0.1"
        })
    };
    assert_eq!(
        holders(cluster.put(created(machine_pod("a/target", "node1", "x"), 1))),
        [true, false]
    );
    let arrived =
        json!({"metadata": {"annotations": {"kubevirt.io/migration-target-ready-timestamp": "1"}}});
    assert_eq!(
        holders(cluster.edit("Pod", "a/target", arrived)),
        [false, true]
    );
    assert_eq!(
        holders(cluster.edit("Pod", "a/target", json!({"status": {"phase": "Failed"}}))),
        [true, false]
    );
}

#[test]
fn a_labelled_namespace_never_falls_back_and_its_services_are_its_networks() {
    let mut cluster = cluster([pod("t/p", "node0"), service("t/s", "172.30.0.9")]);
    assert_eq!(cluster.warnings(), ["t/p: NoPrimaryNetwork"]);
    assert_eq!(
        [
            row(&cluster, "t_p"),
            row(&cluster, "Service_t/s_TCP_cluster")
        ],
        [Value::Null, Value::Null]
    );

    cluster
        .put(definition(
            "t/x",
            "t_x",
            primary("layer3", "10.5.0.0/16/24"),
        ))
        .settle_networks();
    let entries = annotation(&cluster, "Pod", "t/p", POD_NETWORKS);
    assert_eq!(
        [&entries["default"]["role"], &entries["t/x"]["role"]],
        ["infrastructure-locked", "primary"]
    );
    assert_eq!(entries["default"]["gateway_ips"], json!([]));
    let locked = cluster.addresses("t/p").remove(0);
    cluster
        .put(endpoint_slice(
            "t/s1",
            "s",
            json!([{"addresses": [locked]}]),
        ))
        .settle_networks();
    assert_eq!(
        row(&cluster, "t_x_Service_t/s_TCP_cluster")["vips"],
        json!({"172.30.0.9:80": "10.5.0.3:8080"})
    );
    assert_eq!(row(&cluster, "Service_t/s_TCP_cluster"), Value::Null);
}

#[test]
fn a_new_network_costs_the_same_beside_few_others_and_many() {
    let tenant = |index: usize| {
        let (namespace, key) = (format!("t{index}"), format!("t{index}/x"));
        [
            isolated_namespace(&namespace),
            definition(
                &key,
                &format!("{namespace}_x"),
                primary("layer3", "10.5.0.0/16/24"),
            ),
            pod(&key, "node0"),
        ]
    };
    let [few, many] = [2, 20].map(|count| {
        let mut cluster = cluster((0..count).flat_map(tenant));
        (cluster.planned_on_others, cluster.planned) = Default::default();
        for object in tenant(count) {
            cluster.put(object);
        }
        cluster.settle_networks();
        (cluster.planned_on_others, cluster.planned.len())
    });
    assert_eq!(few, many);
}

#[test]
fn an_edited_definition_moves_no_running_pod_onto_another_network() {
    let selector =
        json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "a"}}});
    let mut cluster = cluster([
        with_spec("ClusterUserDefinedNetwork", "x", selector),
        definition("a/x", "cluster_udn_x", layer2("10.6.0.0/24")),
        created(attached_pod("a/p", "node0", "x"), 9),
        definition("b/x", "own", layer2("10.6.0.0/24")),
        created(attached_pod("b/p", "node0", "x"), 0),
    ]);
    cluster
        .put(definition("b/x", "cluster_udn_x", layer2("10.6.0.0/24")))
        .settle_networks();
    assert_eq!(
        ["a.x_a_p", "b.x_b_p"].map(|it| row(&cluster, it).is_null()),
        [false, true]
    );
}

#[test]
fn a_pod_whose_attachments_contend_loses_one_and_stalls_nothing() {
    let [a, b] = ["a/a", "a/b"].map(|key| definition(key, "blue", layer2("10.6.0.0/24")));
    let mut cluster = cluster([a, b, attached_pod("a/p", "node0", "b,a")]);
    let both = json!(["b", "a"].map(|name| json!({"name": name, "ipam-claim-reference": "c"})));
    let pod = annotated(
        cluster.object("Pod", "a/p").unwrap(),
        "k8s.v1.cni.cncf.io/networks",
        both,
    );
    cluster
        .put(with_spec("IPAMClaim", "a/c", json!({"network": "blue"})))
        .put(pod)
        .plan();
    assert_eq!(cluster.warnings(), ["a/p: AttachmentRefused"]);
}

#[test]
fn running_pods_get_their_subnet_back_when_a_network_is_defined_again() {
    let l3 = definition(
        "a/x",
        "blue",
        json!({"topology": "layer3", "subnets": "10.5.0.0/16/24"}),
    );
    let mut cluster = cluster([l3.clone(), attached_pod("a/old", "node1", "x")]);
    cluster
        .delete("NetworkAttachmentDefinition", "a/x")
        .settle_networks();
    cluster
        .put(attached_pod("a/new", "node0", "x"))
        .put(l3)
        .settle_networks();
    assert_eq!(
        row(&cluster, "a.x_a_old")["port_security"],
        "0a:58:0a:05:00:03 10.5.0.3"
    );
    assert_eq!(addresses(&cluster, "a/new", "a/x"), json!(["10.5.1.3/24"]));
}

#[test]
fn an_admin_policy_has_rows_only_on_the_networks_of_the_namespaces_that_it_selects() {
    let deny = json!({
        "priority": 1,
        "subject": {"namespaces": {"matchLabels": {"guarded": "yes"}}},
        "ingress": [{"action": "Deny", "from": [{"namespaces": {}}]}],
    });
    let mut cluster = Simulation::new(
        &format!("{NETWORKS} --enable-admin-network-policy"),
        [
            node(0),
            isolated_namespace("t"),
            definition("t/x", "t_x", primary("layer3", "10.5.0.0/16/24")),
            pod("t/p", "node0"),
            with_spec("AdminNetworkPolicy", "deny", deny),
        ],
    );
    let acls = |cluster: &mut Simulation| {
        let rows = cluster
            .settle_networks()
            .other_plans
            .values()
            .flat_map(|plan| &plan.rows);
        rows.filter(|row| row.key.id.contains("AdminNetworkPolicy"))
            .count()
    };
    assert_eq!(acls(&mut cluster), 0);
    let label = json!({"metadata": {"labels": {"guarded": "yes"}}});
    assert_eq!(acls(cluster.edit("Namespace", "t", label)), 1);
}

#[test]
fn a_tenants_pod_gets_no_address_on_a_node_without_ovn() {
    let network = definition("t/x", "t_x", primary("layer3", "10.5.0.0/16/24"));
    let cluster = cluster([windows_node(0), network, pod("t/p", "win0")]);
    assert!(
        cluster
            .warnings()
            .contains(&"t/p: NoPrimaryNetwork".to_owned())
    );
    assert_eq!(
        annotation(&cluster, "Pod", "t/p", POD_NETWORKS),
        Value::Null
    );
}
