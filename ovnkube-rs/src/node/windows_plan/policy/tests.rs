use proptest::prelude::*;
use serde_json::{Value, json};

use super::addresses::Addresses;
use super::{Acl, PolicyPlan, block_everything, with_acls};
use crate::config::Config;
use crate::fixtures::objects::{
    annotated, labelled, node, object, pod_at, policy, windows_node, with_spec,
};
use crate::fixtures::seeded;
use crate::node::windows_plan::schema::Policy;
use crate::objects::annotations::NODE_SUBNETS;
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::warning::Warning;

const RANGES: &str = "--cluster-subnets=10.128.0.0/14/23 --k8s-service-cidrs=172.30.0.0/16";

/// The plan of a node with the pods `a/web` at 10.128.2.4 and `b/other` at 10.128.2.5.
fn plan(flags: &str, objects: impl IntoIterator<Item = Value>) -> PolicyPlan {
    let mut host = windows_node(0);
    host["status"]["addresses"] = json!([{"type": "InternalIP", "address": "172.18.0.50"}]);
    let usual = [
        host,
        object("Namespace", "a"),
        object("Namespace", "b"),
        pod_at("a/web", "win0", "10.128.2.4/23"),
        pod_at("b/other", "win0", "10.128.2.5/23"),
    ];
    let mut cluster = Cluster::default();
    for object in usual.into_iter().chain(objects) {
        cluster.apply(ClusterChange::applied(&object).unwrap().unwrap());
    }
    let config = Config::for_test(&format!("{RANGES} {flags}"));
    PolicyPlan::new(&cluster, &config, "win0")
}

/// The switch's ACLs of `a/web` in one direction, each as its action, protocol, addresses and ports.
fn lines(plan: &PolicyPlan, direction: &str) -> Vec<String> {
    let acls = plan.pods.values().next().unwrap().acls.iter();
    let acls = acls.map(|acl| json!(acl));
    let line = |acl: Value| {
        let fields = [
            "Action",
            "Protocols",
            "RemoteAddresses",
            "LocalPorts",
            "RemotePorts",
        ];
        Vec::from_iter(fields.iter().filter_map(|field| acl[field].as_str())).join(" ")
    };
    let chosen = acls.filter(|it| it["RuleType"] == "Switch" && it["Direction"] == direction);
    chosen.map(line).collect()
}

fn only_warning(plan: &PolicyPlan) -> String {
    assert_eq!(plan.warnings.len(), 1, "{:?}", plan.warnings);
    plan.warnings[0].to_string()
}

fn ingress(rules: Value) -> Value {
    policy(
        "a/p",
        json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": rules}),
    )
}

fn firewall(rules: Value) -> Value {
    with_spec("EgressFirewall", "a/default", json!({"egress": rules}))
}

/// The CIDR of one outside address. No two are adjacent.
fn outside(index: u32) -> String {
    format!(
        "{}/32",
        std::net::Ipv4Addr::from_bits(0x0b00_0000 + 2 * index)
    )
}

#[test]
fn an_isolated_pod_admits_its_node_and_itself_and_other_pods_get_no_acls() {
    let from = json!([{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.0.0/9"]}}]);
    let ports = json!([{"port": 80, "endPort": 90}, {"port": 443}]);
    let plan = plan("", [ingress(json!([{"from": from, "ports": ports}]))]);
    let wanted = [
        "Allow 10.128.2.4/32,172.18.0.50/32",
        "Allow 6 10.128.0.0/9,172.18.0.50/32 80-90,443",
        "Allow 6 172.18.0.50/32 1-79,91-442,444-65535",
        "Block 6",
        "Allow 172.18.0.50/32",
        "Block",
    ];
    assert_eq!(lines(&plan, "In"), wanted);
    assert_eq!(lines(&plan, "Out"), ["Allow"]);
    assert!(plan.pods.values().nth(1).unwrap().acls.is_empty());
    assert!(!plan.needs_peers && plan.warnings.is_empty());
}

#[test]
fn only_a_selector_in_a_policy_of_a_local_pod_needs_the_whole_cluster() {
    let mut selecting = ingress(json!([{"from": [{"podSelector": {}}]}]));
    assert!(plan("", [selecting.clone()]).needs_peers);
    selecting["spec"]["podSelector"] = json!({"matchLabels": {"app": "db"}});
    let remote = labelled(
        pod_at("a/db", "node0", "10.129.0.9/23"),
        json!({"app": "db"}),
    );
    assert!(!plan("", [selecting, remote]).needs_peers);
}

#[test]
fn the_host_network_namespace_stands_for_the_management_ports() {
    let linux = annotated(node(0), NODE_SUBNETS, json!({"default": ["10.129.0.0/23"]}));
    let hosts = json!({"matchLabels": {"kubernetes.io/metadata.name": "hosts"}});
    let admitting = ingress(json!([{"from": [{"namespaceSelector": hosts}]}]));
    let objects = [linux, object("Namespace", "hosts"), admitting];
    let admitted = |flags| lines(&plan(flags, objects.clone()), "In").remove(1);
    assert_eq!(admitted(""), "Allow 172.18.0.50/32");
    let flag = "--host-network-namespace=hosts";
    assert_eq!(admitted(flag), "Allow 10.129.0.2/32,172.18.0.50/32");
}

#[test]
fn an_admin_deny_outranks_the_nodes_own_admission() {
    let rules = json!([{"action": "Deny", "from": [{}]}]);
    let spec = json!({"priority": 1, "subject": {"namespaces": {}}, "ingress": rules});
    let plan = plan("", [with_spec("AdminNetworkPolicy", "p", spec)]);
    assert_eq!(lines(&plan, "In"), ["Allow 10.128.2.4/32", "Block"]);
}

#[test]
fn an_sctp_port_is_blocked_with_a_warning() {
    let plan = plan(
        "",
        [ingress(
            json!([{"ports": [{"protocol": "SCTP", "port": 9}]}]),
        )],
    );
    assert_eq!(
        lines(&plan, "In")[1..3],
        ["Allow 132 172.18.0.50/32", "Block 132"]
    );
    assert!(only_warning(&plan).contains("a/web: Windows cannot match SCTP ports"));
}

#[test]
fn a_denied_dns_name_denies_its_ports_everywhere_outside_and_cluster_ips_are_blocked() {
    let ports = json!([{"protocol": "TCP", "port": 25}]);
    let rule = json!({"type": "Deny", "to": {"dnsName": "example.test"}, "ports": ports});
    let plan = plan("", [firewall(json!([rule]))]);
    let wanted = [
        "Allow 10.128.2.4/32",
        "Block 172.30.0.0/16",
        "Allow 6 1-24,26-65535",
        "Allow 6 10.128.0.0/14,224.0.0.0/4 25",
        "Block 6",
        "Allow",
        "Block",
    ];
    assert_eq!(lines(&plan, "Out"), wanted);
    assert!(only_warning(&plan).ends_with("a/default deny every destination"));
}

#[test]
fn a_firewall_of_8000_rules_takes_three_acls_that_allow() {
    let allow = |index| json!({"type": "Allow", "to": {"cidrSelector": outside(index)}});
    let deny = json!({"type": "Deny", "to": {"cidrSelector": "0.0.0.0/0"}});
    let plan = plan("", [firewall((0..7999).map(allow).chain([deny]).collect())]);
    let sizes = Vec::from_iter(lines(&plan, "Out").iter().map(|it| it.split(',').count()));
    assert_eq!(sizes, [1, 1, 4000, 4000, 1, 1]);
    assert!(plan.warnings.is_empty());
}

#[test]
fn past_a_limit_a_pod_is_allowed_less_and_told_so() {
    let rules = |count| {
        let rule = |index| json!({"from": [{"ipBlock": {"cidr": outside(index)}}], "ports": [{"port": index}]});
        ingress((1..=count).map(rule).collect())
    };
    for (count, limit) in [(1100, "1000 ACLs"), (2500, "4000000 steps")] {
        let plan = plan("", [rules(count)]);
        let says_it = |it: &Warning| it.message.contains(limit);
        assert!(plan.warnings.iter().any(says_it), "{:?}", plan.warnings);
        let lines = lines(&plan, "In");
        assert_eq!(lines[0], "Allow 10.128.2.4/32,172.18.0.50/32");
        assert_eq!(lines[1], "Allow 6 11.0.0.2/32,172.18.0.50/32 1");
        assert!(lines.len() < 1010 && lines.last().unwrap() == "Block");
        for line in lines.iter().filter(|it| it.starts_with("Allow 6 11.")) {
            let port = line.rsplit(' ').next().unwrap().parse().unwrap();
            assert_eq!(
                *line,
                format!("Allow 6 {},172.18.0.50/32 {port}", outside(port))
            );
        }
    }
}

#[test]
fn acls_replace_only_acls_and_are_recognised_with_the_fields_that_windows_adds() {
    let nat = Policy::new("OutBoundNAT", json!({}));
    let old = Policy::new("ACL", json!({"Action": "Allow"}));
    let mut policies = with_acls(vec![old, nat.clone()], &block_everything());
    assert_eq!(policies[0], nat);
    for acl in &mut policies[1..] {
        acl.settings["Protocols"] = json!("256");
        acl.settings["Scope"] = json!(0);
    }
    assert_eq!(Acl::among(&policies), block_everything());
}

/// A set within 0.0.0.0/26, and the same as one bit for each address.
fn small_set() -> impl Strategy<Value = (Addresses, u64)> {
    any::<u64>().prop_map(|bits| (of_bits(bits), bits))
}

fn of_bits(bits: u64) -> Addresses {
    let members = (0..64_u8).filter(|index| bits >> index & 1 == 1);
    Addresses::of(members.map(|index| std::net::IpAddr::from([0, 0, 0, index])))
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn sets_of_ranges_behave_as_sets_of_bits((one, a) in small_set(), (other, b) in small_set()) {
        prop_assert_eq!(one.intersection(&other), of_bits(a & b));
        let mut changed = one.clone();
        changed.add(&other);
        prop_assert_eq!(&changed, &of_bits(a | b));
        let cidrs = changed.cidrs().into_iter().map(|it| it.parse::<ipnetwork::IpNetwork>().unwrap());
        prop_assert_eq!(&Addresses::of(cidrs), &changed);
        changed.subtract(&one);
        prop_assert_eq!(changed, of_bits(b & !a));
    }
}
