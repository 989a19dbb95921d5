//! The cases that other network plugins have got wrong.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use ovnkube_e2e::objects::{self, With, app, network_policy};
use ovnkube_e2e::policy::Probe;
use ovnkube_e2e::{ControlPlane, Daemon, Kind, Verdict, eventually};
use serde_json::{Value, json};

use crate::expect::{addresses_of, wait_for_event};
use crate::sample_cluster::{self, labelled_pod};

fn start(flags: &[&str]) -> Result<(ControlPlane, Daemon)> {
    let plane = ControlPlane::with_northd()?;
    plane.add_node(0)?;
    plane.add_node(1)?;
    let controller = sample_cluster::start(&plane, flags)?;
    Ok((plane, controller))
}

fn run(plane: &ControlPlane, pod: &Value) -> Result<Vec<String>> {
    plane.api.create(pod)?;
    addresses_of(plane, &objects::key_of(pod))
}

/// The port that a TCP packet enters by, its source, its destination and port, and whether it arrives.
type Case<'a> = (&'a str, &'a str, &'a str, u16, bool);
const ARRIVES: bool = true;
const DROPPED: bool = false;

/// Waits for one state of the database in which all of `cases` hold.
fn expect(plane: &ControlPlane, cases: &[Case]) -> Result<()> {
    eventually("the verdicts", || {
        let mut tracer = plane.ovn.tracer(cases.len())?;
        for case @ &(from, source, to, port, arrives) in cases {
            let probe = Probe {
                source: source.parse()?,
                destination: SocketAddr::new(to.parse()?, port),
                protocol: "tcp",
            };
            let trace = tracer.send(from, probe)?;
            let as_wanted = match trace.verdict {
                Verdict::Delivered(_) => arrives,
                Verdict::Dropped => !arrives,
                _ => false,
            };
            ensure!(as_wanted, "not {case:?}:\n{}", trace.text);
        }
        Ok(())
    })
}

#[test]
fn a_named_port_is_each_destinations_own_number_and_no_other() -> Result<()> {
    let (plane, _controller) = start(&[])?;
    let client = run(&plane, &labelled_pod("default/client", "node0", "client"))?;
    let mut servers = Vec::new();
    for (name, web) in [("a", Some(80)), ("b", Some(8080)), ("c", None)] {
        let mut pod = labelled_pod(&format!("default/{name}"), "node1", "server");
        let ports = web.map(|number: u16| json!([{"name": "web", "containerPort": number}]));
        pod["spec"]["containers"][0]["ports"] = json!(ports);
        servers.push((run(&plane, &pod)?, web));
    }
    let cases = |isolated: bool| {
        let mut cases = Vec::new();
        for (addresses, web) in &servers {
            for (source, to) in client.iter().zip(addresses) {
                let case = |port| {
                    (
                        "default_client",
                        source.as_str(),
                        to.as_str(),
                        port,
                        !isolated || *web == Some(port),
                    )
                };
                cases.extend([80, 8080, 443].map(case));
            }
        }
        cases
    };
    let (isolated, open) = (true, false);
    let ports = json!([{"port": "web"}]);
    let everywhere = json!([{"ipBlock": {"cidr": "0.0.0.0/0"}}, {"ipBlock": {"cidr": "::/0"}}]);
    let egress =
        |to: Value| json!({"podSelector": app("client"), "egress": [{"to": to, "ports": ports}]});
    for spec in [
        json!({"podSelector": app("server"), "ingress": [{"ports": ports}]}),
        egress(json!([{"podSelector": app("server")}])),
        egress(json!([])),
        egress(everywhere),
    ] {
        plane.api.create(&network_policy("default/p", spec))?;
        expect(&plane, &cases(isolated))?;
        plane.api.delete(Kind::NETWORK_POLICY, "default/p")?;
        expect(&plane, &cases(open))?;
    }
    Ok(())
}

#[test]
fn an_exception_takes_nothing_from_other_policies_or_peers() -> Result<()> {
    let (plane, _controller) = start(&[])?;
    let server = &run(&plane, &labelled_pod("default/server", "node1", "server"))?[0];
    let block = json!({"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.0.1.0/24"]}});
    let host = json!({"ipBlock": {"cidr": "10.0.1.5/32"}});
    let verdicts = |host_arrives| {
        let sources = [
            ("10.0.0.255", ARRIVES),
            ("10.0.1.5", host_arrives),
            ("10.0.1.6", DROPPED),
            ("10.0.2.0", ARRIVES),
            ("11.0.0.0", DROPPED),
        ];
        expect(
            &plane,
            &sources.map(|(source, arrives)| ("k8s-node0", source, server.as_str(), 80, arrives)),
        )
    };
    let from = |peers: Value| json!({"ingress": [{"from": peers}]});
    plane
        .api
        .create(&network_policy("default/block", from(json!([block]))))?;
    verdicts(DROPPED)?;
    plane
        .api
        .create(&network_policy("default/host", from(json!([host]))))?;
    verdicts(ARRIVES)?;
    plane.api.delete(Kind::NETWORK_POLICY, "default/host")?;
    verdicts(DROPPED)?;
    plane.api.patch(
        Kind::NETWORK_POLICY,
        "default/block",
        &json!({"spec": from(json!([block, host]))}),
    )?;
    verdicts(ARRIVES)
}

#[test]
fn a_thousand_cidrs_and_exceptions_make_one_acl_without_a_negation() -> Result<()> {
    let (plane, _controller) = start(&[])?;
    let server = &run(&plane, &labelled_pod("default/server", "node1", "server"))?[0];
    let cidrs = |first| (0..1000).map(move |n| format!("{first}.{}.{}.0/24", n / 100, n % 100 * 2));
    let holed = json!({"ipBlock": {"cidr": "12.0.0.0/8", "except": Vec::from_iter(cidrs(12))}});
    let peers = cidrs(11)
        .map(|cidr| json!({"ipBlock": {"cidr": cidr}}))
        .chain([holed]);
    let spec = json!({"ingress": [{"from": Vec::from_iter(peers)}]});
    plane.api.create(&network_policy("default/p", spec))?;
    let sources = [
        ("11.9.198.1", ARRIVES),
        ("11.9.197.1", DROPPED),
        ("12.9.198.1", DROPPED),
        ("12.9.197.1", ARRIVES),
    ];
    expect(
        &plane,
        &sources.map(|(source, arrives)| ("k8s-node0", source, server.as_str(), 80, arrives)),
    )?;
    let dump = plane.ovn.dump()?;
    let acls = dump.rows("ACL").iter();
    let acls =
        Vec::from_iter(acls.filter(|acl| acl["external_ids"]["k8s.ovn.org/name"] == "default:p"));
    assert_eq!(acls.len(), 1);
    assert!(!acls[0]["match"].to_string().contains("!="));
    Ok(())
}

#[test]
fn odd_but_legal_policy_names_get_rules_of_their_own() -> Result<()> {
    let (plane, _controller) = start(&[])?;
    let client = &run(&plane, &labelled_pod("default/client", "node0", "client"))?[0];
    let long_namespace = "n".repeat(63);
    let long_names = ["1", "2"].map(|last| "p".repeat(252) + last);
    let names = [
        ("a", vec!["1abc", "a-b", "a.b", "b-c"]),
        ("a-b", vec!["c"]),
        (&long_namespace, vec![&long_names[0], &long_names[1]]),
    ];
    let mut servers = Vec::new();
    let mut next_port = 1;
    for (namespace, policies) in names {
        let logging = json!({"k8s.ovn.org/acl-logging": r#"{"allow":"info","deny":"alert"}"#});
        plane.api.create(
            &objects::namespace(namespace).with(json!({"metadata": {"annotations": logging}})),
        )?;
        let first_port = next_port;
        for name in policies {
            let spec = json!({"ingress": [{"ports": [{"port": next_port}]}]});
            plane
                .api
                .create(&network_policy(&format!("{namespace}/{name}"), spec))?;
            next_port += 1;
        }
        let addresses = run(
            &plane,
            &objects::pod(&format!("{namespace}/server"), "node1"),
        )?;
        servers.push((addresses, first_port..next_port));
    }
    let cases = servers.iter().flat_map(|(addresses, open)| {
        (1..next_port).map(|port| {
            (
                "default_client",
                client.as_str(),
                addresses[0].as_str(),
                port,
                open.contains(&port),
            )
        })
    });
    expect(&plane, &Vec::from_iter(cases))
}

#[test]
fn the_hosts_are_in_the_host_network_namespace_and_reach_their_own_pods_anyway() -> Result<()> {
    let (plane, _controller) = start(&["--host-network-namespace=hosts"])?;
    let server = &run(&plane, &labelled_pod("default/server", "node1", "server"))?[0];
    let dump = plane.ovn.dump()?;
    let address = |table, name, column| {
        let text = dump.row(table, name)?[column].to_string();
        let mut words = text.split([' ', '"', '/']).map(str::to_owned);
        words
            .find(|word| word.contains('.'))
            .ok_or(anyhow::anyhow!("{name} has no IPv4 address"))
    };
    let other = address("Logical_Switch_Port", "k8s-node0", "addresses")?;
    let own = address("Logical_Switch_Port", "k8s-node1", "addresses")?;
    let router = address("Logical_Router_Port", "rtoj-GR_node0", "networks")?;
    let verdicts = |hosts_arrive| {
        expect(
            &plane,
            &[
                ("k8s-node1", &own, server, 80, ARRIVES),
                ("k8s-node0", &other, server, 80, hosts_arrive),
                ("k8s-node0", &router, server, 80, false),
                ("k8s-node0", "198.51.100.7", server, 80, DROPPED),
            ],
        )
    };
    let from = |peer: Value| json!({"ingress": [{"from": [peer]}]});
    plane.api.create(&network_policy(
        "default/p",
        from(json!({"namespaceSelector": app("hosts")})),
    ))?;
    plane.api.create(&objects::namespace("hosts"))?;
    verdicts(DROPPED)?;
    plane.api.patch(
        Kind::NAMESPACE,
        "hosts",
        &json!({"metadata": {"labels": {"app": "hosts"}}}),
    )?;
    verdicts(ARRIVES)?;
    let with_pods = from(json!({"namespaceSelector": app("hosts"), "podSelector": {}}));
    plane.api.patch(
        Kind::NETWORK_POLICY,
        "default/p",
        &json!({"spec": with_pods}),
    )?;
    verdicts(DROPPED)?;

    plane.api.annotate(
        Kind::NAMESPACE,
        "hosts",
        "k8s.ovn.org/acl-logging",
        Some(r#"{"deny":"loud"}"#),
    )?;
    let message = wait_for_event(&plane, Kind::NAMESPACE, "hosts", "MalformedAnnotation")?;
    assert!(message.contains("alert, warning"), "{message}");
    Ok(())
}
