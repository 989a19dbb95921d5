use serde_json::{Value, json};

use crate::config::Config;
use crate::fixtures::Simulation;
use crate::fixtures::objects::{
    annotated, labelled, node, object, pod, pod_at, policy, windows_node,
};
use crate::networks::Subject;
use crate::objects::ObjectKey;
use crate::objects::annotations::{
    HYBRID_ROUTER_IP, HYBRID_ROUTER_MAC, HYBRID_SUBNET, NODE_ID, NODE_SUBNETS, ZONE_NAME,
};

const DUAL: &str =
    "--cluster-subnets=10.0.0.0/16/24,fd01::/48 --k8s-service-cidrs=172.30.0.0/16,fd02::/112";
/// Four pod addresses a node.
const CRAMPED: &str = "--cluster-subnets=10.0.0.0/24/29";

fn annotation(cluster: &Simulation, node: &str, key: &str) -> Value {
    cluster.object("Node", node).unwrap()["metadata"]["annotations"][key].take()
}

fn edit(cluster: &mut Simulation, node: &str, change: impl FnOnce(Value) -> Value) {
    let node = change(cluster.object("Node", node).unwrap());
    cluster.put(node).settle();
}

#[test]
fn a_windows_node_gets_an_ipv4_subnet_and_no_switch() {
    let beta = json!({"beta.kubernetes.io/os": "windows"});
    let nodes = [
        node(0),
        windows_node(0),
        labelled(object("Node", "win1"), beta),
    ];
    let pods = [pod("a/linux", "node0"), pod("a/windows", "win1")];
    let cluster = Simulation::new(DUAL, nodes.into_iter().chain(pods));
    assert_eq!(
        cluster.object("Node", "win1").unwrap()["metadata"]["annotations"],
        json!({HYBRID_SUBNET: "10.0.2.0/24"})
    );
    assert_eq!(cluster.addresses("a/windows"), ["10.0.2.3"]);
    assert_eq!(cluster.addresses("a/linux"), ["10.0.0.4", "fd01::3"]);
    assert_eq!(annotation(&cluster, "node0", HYBRID_ROUTER_IP), "10.0.0.3");
    assert_eq!(
        annotation(&cluster, "node0", HYBRID_ROUTER_MAC),
        "0a:58:0a:00:00:03"
    );
    let rows = &cluster.plans[&Subject::Node("win1".into())].rows;
    let tables = Vec::from_iter(rows.iter().map(|row| row.key.table.name));
    assert_eq!(tables, ["Logical_Router_Static_Route"]);
    assert!(
        !cluster
            .plans
            .contains_key(&Subject::Pod(ObjectKey::new("a", "windows")))
    );
}

#[test]
fn the_overlay_comes_with_the_first_windows_node_and_goes_with_the_last() {
    let mut cluster = Simulation::new(DUAL, [node(0), node(1), pod("a/old", "node0")]);
    let (plans, node0) = (cluster.plans.clone(), cluster.object("Node", "node0"));
    cluster.planned.clear();
    cluster.put(windows_node(0)).settle();
    assert_eq!(annotation(&cluster, "node0", HYBRID_ROUTER_IP), "10.0.0.4");
    assert_eq!(annotation(&cluster, "node1", HYBRID_ROUTER_IP), "10.0.1.3");
    assert!(
        !cluster
            .planned
            .iter()
            .any(|owner| matches!(owner, Subject::Pod(_)))
    );

    cluster.planned.clear();
    cluster.put(windows_node(1)).delete("Node", "win0").settle();
    let windows = ["win0", "win1"].map(|name| Subject::Node(name.into()));
    assert_eq!(cluster.planned, windows.into());

    cluster.delete("Node", "win1").settle();
    assert_eq!(cluster.plans, plans);
    assert_eq!(cluster.object("Node", "node0"), node0);
}

#[test]
fn a_full_node_is_told_so_and_gives_the_overlay_the_next_free_address() {
    let pods = (0..5).map(|index| pod(&format!("a/{index}"), "node0"));
    let mut cluster = Simulation::new(CRAMPED, pods.chain([node(0)]));
    cluster.put(windows_node(0)).settle();
    let waiting = "a/4: PodAddressesExhausted";
    assert_eq!(
        cluster.warnings(),
        ["node0: HybridOverlayAddressUnavailable", waiting]
    );

    cluster.delete("Pod", "a/2").settle();
    assert_eq!(annotation(&cluster, "node0", HYBRID_ROUTER_IP), "10.0.0.5");
    assert_eq!(cluster.warnings(), [waiting]);

    cluster.delete("Node", "win0").settle();
    assert_eq!(cluster.addresses("a/4"), ["10.0.0.5"]);
}

#[test]
fn a_pod_and_the_overlay_never_take_each_others_address() {
    let mut cluster = Simulation::new(CRAMPED, [node(0), windows_node(0), pod("a/0", "node0")]);
    for wrong in ["10.0.0.4", "10.0.0.2", "10.0.0.11", "fd01::3", "third"] {
        edit(&mut cluster, "node0", |node| {
            annotated(node, HYBRID_ROUTER_IP, wrong)
        });
        assert_eq!(annotation(&cluster, "node0", HYBRID_ROUTER_IP), "10.0.0.3");
        assert_eq!(cluster.addresses("a/0"), ["10.0.0.4"]);
    }
    cluster
        .put(pod_at("a/claims", "node0", "10.0.0.3/29"))
        .settle();
    for cluster in [&cluster, &cluster.restarted()] {
        assert_eq!(cluster.warnings(), ["a/claims: InvalidPodAddress"]);
        assert_eq!(annotation(cluster, "node0", HYBRID_ROUTER_IP), "10.0.0.3");
    }
}

#[test]
fn a_windows_pod_that_go_ovnkube_left_without_an_annotation_keeps_its_address() {
    let mut running = pod("a/running", "win0");
    running["status"]["podIP"] = "10.0.7.3".into();
    let windows = annotated(windows_node(0), HYBRID_SUBNET, "10.0.7.0/24");
    let cluster = Simulation::new(DUAL, [windows, pod("a/new", "win0"), running]);
    assert_eq!(cluster.addresses("a/running"), ["10.0.7.3"]);
    assert_eq!(cluster.addresses("a/new"), ["10.0.7.4"]);
}

#[test]
fn selected_nodes_are_left_alone_or_put_on_the_overlay() {
    let foreign = labelled(node(1), json!({"network": "other"}));
    let objects = || [node(0), foreign.clone(), pod("a/0", "node1")];
    let flags = format!("{DUAL} --no-hostsubnet-nodes=network=other");
    let cluster = Simulation::new(&flags, objects());
    assert_eq!(cluster.object("Node", "node1").as_ref(), Some(&foreign));
    assert_eq!(cluster.object("Pod", "a/0"), Some(pod("a/0", "node1")));
    assert_eq!(cluster.plans, Simulation::new(DUAL, [node(0)]).plans);

    let range = "--hybrid-overlay-cluster-subnets=10.9.0.0/24/25";
    let mut cluster = Simulation::new(
        &format!("{flags} --enable-hybrid-overlay {range}"),
        objects(),
    );
    cluster
        .put(windows_node(0))
        .put(windows_node(1))
        .put(node(2))
        .settle();
    assert_eq!(cluster.addresses("a/0"), ["10.9.0.3"]);
    assert_eq!(cluster.subnets("win0"), ["10.9.0.128/25"]);
    assert_eq!(cluster.subnets("node2")[0], "10.0.1.0/24");
    assert_eq!(cluster.warnings(), ["win1: NodeSubnetsExhausted"]);
}

#[test]
fn a_node_that_changes_its_kind_keeps_the_subnet_of_its_pods() {
    let mut cluster = Simulation::new(CRAMPED, [node(0), node(1), pod("a/0", "node1")]);
    let before = cluster.object("Node", "node1").unwrap();
    let os = |os| move |node| labelled(node, json!({"kubernetes.io/os": os}));
    edit(&mut cluster, "node1", os("windows"));
    assert_eq!(annotation(&cluster, "node1", HYBRID_SUBNET), "10.0.0.8/29");
    assert!(annotation(&cluster, "node1", NODE_SUBNETS).is_null());
    edit(&mut cluster, "node1", os("linux"));
    assert!(annotation(&cluster, "node1", HYBRID_SUBNET).is_null());
    assert_eq!(
        annotation(&cluster, "node1", NODE_SUBNETS),
        before["metadata"]["annotations"][NODE_SUBNETS]
    );

    cluster.planned.clear();
    edit(&mut cluster, "node1", os("plan9"));
    assert_eq!(cluster.planned, [].into());
}

#[test]
fn the_manager_addresses_windows_pods_and_each_zone_its_own_nodes() {
    let zones = format!("{CRAMPED} --enable-interconnect");
    let nodes =
        [(0, "east"), (1, "west")].map(|(index, zone)| annotated(node(index), ZONE_NAME, zone));
    let objects = nodes
        .into_iter()
        .chain([windows_node(0), pod("a/0", "win0")]);
    let manager = Simulation::new(&format!("{zones} --init-cluster-manager=m"), objects);
    assert_eq!(manager.addresses("a/0"), ["10.0.0.19"]);
    assert_eq!(annotation(&manager, "node0", NODE_ID), "2");
    assert!(annotation(&manager, "node0", HYBRID_ROUTER_IP).is_null());

    let nodes = ["node0", "node1", "win0"].map(|name| manager.object("Node", name).unwrap());
    let flags = format!("{zones} --init-ovnkube-controller=c --zone=east");
    let east = Simulation::new(&flags, nodes.into_iter().chain([pod("a/1", "win0")]));
    assert_eq!(annotation(&east, "node0", HYBRID_ROUTER_IP), "10.0.0.3");
    assert!(annotation(&east, "node1", HYBRID_ROUTER_IP).is_null());
    assert_eq!(east.object("Pod", "a/1"), Some(pod("a/1", "win0")));
}

#[test]
fn a_hybrid_pod_is_warned_of_its_policies_unless_its_node_runs_windows() {
    let web = |key, node| labelled(pod(key, node), json!({"app": "web"}));
    let objects = [
        web("a/linux", "node0"),
        web("a/windows", "win0"),
        web("a/hybrid", "edge"),
        pod("a/other", "edge"),
        node(0),
        windows_node(0),
        labelled(object("Node", "edge"), json!({"edge": "yes"})),
    ];
    let flags = format!("{DUAL} --enable-hybrid-overlay --no-hostsubnet-nodes=edge=yes");
    let mut cluster = Simulation::new(&flags, objects);
    for key in ["a/one", "a/two", "b/three"] {
        let spec = json!({"podSelector": {"matchLabels": {"app": "web"}}});
        cluster.put(policy(key, spec)).settle();
    }
    assert_eq!(cluster.warnings(), ["a/hybrid: NetworkPolicyNotEnforced"]);
    let warning = &cluster.plans[&Subject::Pod(ObjectKey::new("a", "hybrid"))].warnings[0];
    assert!(warning.message.ends_with(": one, two"), "{warning}");
}

#[test]
fn the_overlay_needs_an_ipv4_range_of_its_own() {
    let v6 = [
        "--cluster-subnets=fd01::/48",
        "--k8s-service-cidrs=fd02::/112",
    ];
    let cluster = Simulation::new(&v6.join(" "), [node(0), windows_node(0)]);
    assert_eq!(cluster.warnings(), ["win0: HybridOverlayNeedsIPv4"]);

    for (others, range, problem) in [
        (&v6[..], "10.9.0.0/16", "only IPv4"),
        (&[], "fd09::/48", "only IPv4"),
        (
            &["--cluster-subnets=10.128.0.0/14"],
            "10.129.0.0/16",
            "overlaps",
        ),
    ] {
        let flag = format!("--hybrid-overlay-cluster-subnets={range}");
        let error = Config::from_args([others, &[&flag]].concat()).unwrap_err();
        assert!(error.to_string().contains(problem), "{error}");
    }
}
