//! How AdminPolicyBasedExternalRoutes become rows. What those do to packets is tested in the lab.

use serde_json::{Value, json};

use crate::fixtures::Simulation;
use crate::fixtures::objects::{annotated, labelled, node, object, pod, pod_at, with_spec};
use crate::networks::Subject;
use crate::objects::annotations::{GATEWAY_CONFIG, HOST_CIDRS, NODE_ID, NODE_SUBNETS, ZONE_NAME};
use crate::objects::{ExternalRoute, Kind, ObjectKey};
use crate::offline::plain_columns;
use crate::ovn::plan::Plan;
use crate::ovn::release::OvnRelease;
use crate::ovn::rows::Table;
use crate::ovn::tables::{Bfd, Nat, Route, RouterPolicy, StaticMacBinding};

const FLAGS: &str = "--enable-multi-external-gateway --gateway-mode=shared \
                     --cluster-subnets=10.0.0.0/16/24,fd01::/48 --k8s-service-cidrs=172.30.0.0/16,fd02::/112";
const ZONE: &str = "--init-ovnkube-controller=c --enable-interconnect --zone=node0";
const OWN_ADDRESSES: &str = "--disable-snat-multiple-gws";
const FALL_BACK: &str = "--egress-fall-back-to-node";

fn allocated_node(index: u16) -> Value {
    let subnets =
        json!({"default": [format!("10.0.{index}.0/24"), format!("fd01:0:0:{index}::/64")]});
    let node = annotated(node(index), ZONE_NAME, format!("node{index}"));
    annotated(annotated(node, NODE_SUBNETS, subnets), NODE_ID, index + 2)
}

/// `node0` in local mode, with these addresses on its gateway router.
fn local_node(addresses: [&str; 2]) -> Value {
    let gateway = json!({"default": {
        "mode": "local", "bridge-id": "b", "interface-id": "b_node0",
        "mac-address": "02:00:00:00:00:01", "ip-addresses": addresses,
    }});
    annotated(allocated_node(0), GATEWAY_CONFIG, gateway)
}

fn policy(name: &str, hops: Value) -> Value {
    let from = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "a"}}});
    with_spec(
        ExternalRoute::KIND,
        name,
        json!({"from": from, "nextHops": hops}),
    )
}

fn with_hops(name: &str, addresses: &[&str]) -> Value {
    let hops = Vec::from_iter(addresses.iter().map(|ip| json!({"ip": ip})));
    policy(name, json!({"static": hops}))
}

fn cluster_of(flags: &str, objects: impl IntoIterator<Item = Value>) -> Simulation {
    let base = [
        allocated_node(0),
        allocated_node(1),
        object("Namespace", "a"),
        object("Namespace", "b"),
        pod_at("a/selected", "node0", "10.0.0.3/24"),
        pod_at("b/other", "node0", "10.0.0.4/24"),
    ];
    Simulation::new(&format!("{FLAGS} {flags}"), base.into_iter().chain(objects))
}

/// The chosen columns of each row whose id holds `text`, sorted.
fn rows(cluster: &Simulation, table: &Table, text: &str, columns: &[&str]) -> Vec<String> {
    let rows = cluster.plans.values().flat_map(|plan| &plan.rows);
    let rows = rows.filter(|row| row.key.table == table && row.key.id.contains(text));
    let mut lines = Vec::from_iter(rows.map(plain_columns).map(|row| {
        let values = Vec::from_iter(
            columns
                .iter()
                .filter_map(|it| row.get(*it))
                .map(Value::to_string),
        );
        values.join(" ").replace(['"', '{', '}'], "")
    }));
    lines.sort();
    lines
}

fn hops(cluster: &Simulation) -> Vec<String> {
    rows(cluster, Route::TABLE, "ExternalRoute", &["nexthop"])
}

fn verdicts(cluster: &Simulation, what: &str) -> Vec<String> {
    let id = format!("{what}:v4:node0");
    rows(
        cluster,
        RouterPolicy::TABLE,
        &id,
        &["action", "nexthops", "options"],
    )
}

fn message(cluster: &Simulation, name: &str) -> String {
    let status = cluster.next_status::<ExternalRoute>(name);
    status["messages"][0].as_str().unwrap().to_owned()
}

fn plan_of<'a>(cluster: &'a Simulation, name: &str) -> &'a Plan {
    &cluster.plans[&Subject::Pod(ObjectKey::new("a", name))]
}

#[test]
fn a_pod_gets_its_routes_with_its_port_and_after_the_policy_that_steers_it() {
    let policy = with_hops("p", &["172.18.0.5", "172.18.0.4", "fd00:18::4"]);
    let mut cluster = cluster_of("", [policy]);
    cluster
        .delete("Pod", "a/selected")
        .put(pod("a/new", "node1"))
        .settle();
    assert_eq!(
        rows(
            &cluster,
            Route::TABLE,
            "ExternalRoute",
            &["ip_prefix", "nexthop", "output_port", "options"]
        ),
        [
            "10.0.1.3/32 172.18.0.4 rtoe-GR_node1 ecmp_symmetric_reply:true",
            "10.0.1.3/32 172.18.0.5 rtoe-GR_node1 ecmp_symmetric_reply:true",
            "fd01:0:0:1::3/128 fd00:18::4 rtoe-GR_node1 ecmp_symmetric_reply:true",
        ]
    );
    let plan = plan_of(&cluster, "new");
    assert_eq!((plan.rows.len(), plan.guards.len()), (4, 2));
    let node = &cluster.plans[&Subject::Node("node1".into())];
    assert!((plan.guards.iter()).all(|guard| node.rows.iter().any(|row| row.key == *guard)));
    assert_eq!(
        message(&cluster, "p"),
        "global: configured external gateway IPs: 172.18.0.4,172.18.0.5,fd00:18::4"
    );
}

#[test]
fn another_pod_costs_only_its_own_plan() {
    let mut cluster = cluster_of("", [with_hops("p", &["172.18.0.4"])]);
    cluster.planned.clear();
    cluster
        .put(pod("a/new", "node0"))
        .put(pod("b/new", "node1"))
        .settle();
    let own = ["a", "b"].map(|namespace| Subject::Pod(ObjectKey::new(namespace, "new")));
    assert_eq!(cluster.planned, own.into());
}

#[test]
fn without_a_policy_the_flags_change_no_row() {
    let usual = cluster_of("", []).plans;
    let mut cluster = cluster_of(OWN_ADDRESSES, []);
    assert_eq!(cluster.plans, usual);
    cluster.put(with_hops("p", &["172.18.0.4"])).settle();
    let conditions = rows(&cluster, Nat::TABLE, "Snat:GR_node0:10.0", &["match"]);
    assert!(
        conditions[0].starts_with("pkt.mark != 1010, 1011"),
        "{conditions:?}"
    );
    assert_eq!(
        cluster.delete(ExternalRoute::KIND, "p").settle().plans,
        usual
    );
}

#[test]
fn with_no_hop_left_traffic_is_dropped_unless_it_may_fall_back() {
    let cluster = cluster_of("", [with_hops("p", &[])]);
    assert_eq!(
        verdicts(&cluster, "steer"),
        ["reroute 100.64.0.2 pkt_mark:1011"]
    );
    assert_eq!(verdicts(&cluster, "no-hop"), ["drop"]);
    assert!(
        message(&cluster, "p").starts_with("global: failed to apply policy: it has no next hop")
    );
    let cluster = cluster_of(FALL_BACK, [with_hops("p", &[])]);
    assert_eq!(verdicts(&cluster, "no-hop"), ["allow pkt_mark:1012"]);
}

#[test]
fn a_bad_hop_harms_no_other() {
    let addresses = [
        "172.18.0.4/24",
        "10.0.1.9",
        "224.0.0.1",
        "192.0.2.1",
        "172.18.0.10",
        "172.18.0.4",
    ];
    let cluster = cluster_of("", [with_hops("p", &addresses)]);
    assert_eq!(hops(&cluster), ["172.18.0.4"]);
    let mut reasons = vec!["p: InvalidExternalRoute"; 3];
    reasons.push("p: ExternalGatewayUnreachable");
    assert_eq!(cluster.warnings(), reasons);
    assert!(message(&cluster, "p").contains("node node0 leaves out next hop 192.0.2.1"));
}

#[test]
fn hops_past_the_limit_are_left_out() {
    let addresses = Vec::from_iter((100..120).map(|host| format!("172.18.0.{host}")));
    let cluster = cluster_of(
        "",
        [with_hops(
            "p",
            &Vec::from_iter(addresses.iter().map(String::as_str)),
        )],
    );
    assert_eq!(hops(&cluster), addresses[..16]);
    assert_eq!(cluster.warnings(), ["p: InvalidExternalRoute"]);
}

#[test]
fn the_older_policy_keeps_a_namespace_and_the_other_keeps_the_rest() {
    let [mut older, mut newer] = [
        with_hops("z", &["172.18.0.4"]),
        with_hops("a", &["172.18.0.5"]),
    ];
    older["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z".into();
    newer["metadata"]["creationTimestamp"] = "2026-01-02T00:00:00Z".into();
    newer["spec"]["from"]["namespaceSelector"] = json!({});
    let mut cluster = cluster_of("", [older, newer]);
    assert_eq!(
        rows(
            &cluster,
            Route::TABLE,
            "ExternalRoute",
            &["ip_prefix", "nexthop"]
        ),
        ["10.0.0.3/32 172.18.0.4", "10.0.0.4/32 172.18.0.5"]
    );
    assert_eq!(cluster.warnings(), ["a: InvalidExternalRoute"]);
    assert!(message(&cluster, "a").contains("namespace a stays with the older policy z"));
    cluster.delete(ExternalRoute::KIND, "z").settle();
    assert_eq!(hops(&cluster), ["172.18.0.5"; 2]);
    assert_eq!(cluster.warnings(), [""; 0]);
}

#[test]
fn a_slip_in_the_selector_releases_no_namespace() {
    let mut policy = with_hops("p", &["172.18.0.4"]);
    let mut cluster = cluster_of("", [policy.clone()]);
    policy["spec"]["from"]["namespaceSelector"] =
        json!({"matchExpressions": [{"key": "k", "operator": "Like"}]});
    assert_eq!(hops(cluster.put(policy).settle()), ["172.18.0.4"]);
    assert_eq!(cluster.warnings(), ["p: InvalidExternalRoute"]);
}

#[test]
fn a_gateway_pod_is_a_hop_while_it_is_ready() {
    let entry = |network| json!({"namespaceSelector": {}, "podSelector": {"matchLabels": {"app": "gw"}}, "networkAttachmentName": network});
    let gateway = |key| {
        let mut pod = labelled(pod(key, "elsewhere"), json!({"app": "gw"}));
        pod["status"] =
            json!({"podIP": "172.18.0.4", "conditions": [{"type": "Ready", "status": "True"}]});
        pod
    };
    let mut on_host = gateway("b/on-host");
    on_host["spec"]["hostNetwork"] = true.into();
    let networks = json!([
        {"name": "ovn-kubernetes", "ips": ["10.0.1.9"], "default": true},
        {"name": "b/outside", "ips": ["172.18.0.5", "nonsense"]},
        {"name": "b/storage", "ips": ["172.18.0.6"]},
    ]);
    let [mut attached, garbled] = [("b/attached", networks), ("b/garbled", json!("["))]
        .map(|(key, text)| annotated(gateway(key), "k8s.v1.cni.cncf.io/network-status", text));
    let policy = policy("p", json!({"dynamic": [entry(""), entry("b/outside")]}));
    let mut cluster = cluster_of("", [policy, on_host.clone(), attached.clone(), garbled]);
    assert_eq!(hops(&cluster), ["172.18.0.4", "172.18.0.5"]);

    on_host["status"]["conditions"][0]["status"] = "False".into();
    assert_eq!(hops(cluster.put(on_host).settle()), ["172.18.0.5"]);
    attached["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
    assert_eq!(hops(cluster.put(attached).settle()), [""; 0]);
}

#[test]
fn policies_share_a_routers_bfd_session_with_a_hop() {
    let hops = json!({"static": [{"ip": "172.18.0.4", "bfdEnabled": true}, {"ip": "172.18.0.5"}]});
    let cluster = cluster_of("", [policy("p", hops.clone()), policy("q", hops)]);
    assert_eq!(
        rows(&cluster, Bfd::TABLE, "node0", &["logical_port", "dst_ip"]),
        ["rtoe-GR_node0 172.18.0.4", "rtoe-GR_node0 172.18.0.5"]
    );
    let members = plan_of(&cluster, "selected").members.iter();
    let watched = Vec::from_iter(members.filter(|it| it.set.row.table == Route::TABLE));
    assert_eq!(watched.len(), 1);
    assert!(watched[0].set.row.id.contains("172.18.0.4"));
    assert_eq!(watched[0].element.name(), "rtoe-GR_node0 172.18.0.4");
}

#[test]
fn without_an_uplink_the_router_names_each_hop_on_the_hosts_links_by_a_mac() {
    let node = local_node(["169.254.169.1/32", "fd69::1/128"]);
    let cidrs = json!(["172.18.0.10/16", "172.19.0.10/24"]);
    let policy = with_hops("p", &["172.19.0.4", "172.20.0.4"]);
    let mut cluster = cluster_of(OWN_ADDRESSES, [annotated(node, HOST_CIDRS, cidrs), policy]);
    assert_eq!(
        rows(
            &cluster,
            Route::TABLE,
            "ExternalRoute",
            &["nexthop", "options"]
        ),
        ["172.19.0.4"; 2]
    );
    assert_eq!(
        rows(&cluster, StaticMacBinding::TABLE, "172.", &["ip", "mac"]),
        ["172.19.0.4 0a:58:ac:13:00:04"]
    );
    assert_eq!(verdicts(&cluster, "no-hop"), ["drop"]);
    assert_eq!(verdicts(&cluster, "replies-to-router"), [""; 0]);
    assert_eq!(cluster.warnings(), ["p: ExternalGatewayUnreachable"]);
    assert!(message(&cluster, "p").contains("node node0 leaves out next hop 172.20.0.4"));
    assert_eq!(
        cluster.delete("Pod", "a/selected").settle().warnings(),
        [""; 0]
    );
}

#[test]
fn a_node_with_a_single_address_and_no_uplink_leaves_the_hops_to_its_host() {
    for (own, expected) in [("172.18.0.10", 2), ("172.19.0.10", 0)] {
        let cidrs = json!(["172.18.0.10/32", "172.19.0.10/24"]);
        let mut node = annotated(
            local_node(["169.254.169.1/32", "fd69::1/128"]),
            HOST_CIDRS,
            cidrs,
        );
        node["status"]["addresses"] = json!([{"type": "InternalIP", "address": own}]);
        let cluster = cluster_of("", [node, with_hops("p", &["172.18.0.1"])]);
        let routes = rows(&cluster, Route::TABLE, "ExternalRoute", &["nexthop"]);
        assert_eq!(routes, vec!["172.18.0.1"; expected]);
    }
}

#[test]
fn in_local_mode_replies_pass_the_router_only_if_gateways_can_connect() {
    for (flags, detours) in [("", 0), (OWN_ADDRESSES, 1)] {
        let node = local_node(["172.18.0.10/16", "fd00:18::a/64"]);
        let cluster = cluster_of(flags, [node, with_hops("p", &["172.18.0.4"])]);
        for what in ["replies-to-router", "replies-to-host"] {
            assert_eq!(verdicts(&cluster, what).len(), detours);
        }
        assert_eq!(
            verdicts(&cluster, "steer"),
            ["reroute 100.64.0.2 pkt_mark:1011"]
        );
        assert_eq!(verdicts(&cluster, "to-nodes"), [""; 0]);
    }
}

#[test]
fn an_older_ovn_gets_each_route_twice_and_shows_no_pods_address() {
    let mut cluster = cluster_of("", [with_hops("p", &["172.18.0.4"])]);
    assert_eq!(hops(cluster.on_ovn(OvnRelease::V23_03)), ["172.18.0.4"; 2]);

    let mut cluster = cluster_of(OWN_ADDRESSES, [with_hops("p", &["172.18.0.4"])]);
    assert_eq!(
        verdicts(cluster.on_ovn(OvnRelease::V24_03), "steer"),
        ["drop"]
    );
    assert!(message(&cluster, "p").ends_with("needs OVN 24.09 or later"));
}

#[test]
fn a_zone_routes_only_its_own_pods_and_reports_only_failure() {
    let far = pod_at("a/far", "node1", "10.0.1.3/24");
    let mut cluster = cluster_of(ZONE, [far, with_hops("p", &["172.18.0.4"])]);
    assert_eq!(hops(&cluster), ["172.18.0.4"]);
    assert_eq!(cluster.next_status::<ExternalRoute>("p"), Value::Null);
    cluster.put(with_hops("p", &["172.18.0.10"])).settle();
    assert!(
        message(&cluster, "p")
            .starts_with("node0: failed to apply policy: node node0 has no next hop but")
    );
}
