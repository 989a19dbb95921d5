//! Admin and baseline policies, with real packets.
//!
//! Each case runs at once against two subjects: one under AdminNetworkPolicies and the
//! BaselineAdminNetworkPolicy, and one under the equivalent ClusterNetworkPolicies.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Lab, Namespace, PORT, Pod, Protocol};
use ovnkube_e2e::objects::app;
use ovnkube_e2e::{Api, Kind, eventually};
use serde_json::{Value, json};

use crate::policy::{Probe, expect};

const OTHER_PORT: u16 = 8091;
const KINDS: [Kind; 3] = [
    Kind::ADMIN_POLICY,
    Kind::BASELINE_POLICY,
    Kind::CLUSTER_POLICY,
];

/// The pods `near` and `far` share a namespace, and `near` shares the subjects' node.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Peer {
    Near,
    Far,
    /// Another node's host. It is only ever a destination.
    Node,
    Outside,
}

#[derive(Clone, Copy)]
enum Ports {
    Any,
    TcpNumber,
    UdpRange,
    Named,
}

#[derive(Clone, Copy)]
enum To {
    Namespace,
    FarPod,
    AllNetworks,
    Nodes,
}

#[derive(Clone, Copy)]
enum Place {
    Admin(u16),
    Baseline,
}

type Rule = (&'static str, To, Ports);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug)]
struct Connection {
    direction: Direction,
    peer: Peer,
    protocol: Protocol,
    port: u16,
}

struct Case {
    name: &'static str,
    directions: &'static [Direction],
    policies: &'static [(Place, &'static [Rule])],
    /// A NetworkPolicy that isolates the subject both ways, and allows only `near`.
    is_isolated: bool,
    is_allowed: fn(Connection) -> bool,
}

const BOTH: &[Direction] = &[Direction::Ingress, Direction::Egress];
const ALLOW_FAR: Rule = ("Allow", To::FarPod, Ports::Any);
const DENY_ALL: Rule = ("Deny", To::Namespace, Ports::Any);
const ALLOW_ALL: Rule = ("Allow", To::Namespace, Ports::Any);
const PASS_ALL: Rule = ("Pass", To::Namespace, Ports::Any);

fn is_pod(it: Connection) -> bool {
    matches!(it.peer, Peer::Near | Peer::Far)
}

/// The first allows everything, since a probe must have been answered before it can count as denied.
/// No two in a row have the same verdicts, so that each shows its own policies at work.
#[rustfmt::skip]
const CASES: &[Case] = {
    use Direction::{Egress, Ingress};
    use Place::{Admin, Baseline};
    const fn case(name: &'static str, policies: &'static [(Place, &'static [Rule])], is_allowed: fn(Connection) -> bool) -> Case {
        Case { name, directions: BOTH, policies, is_isolated: false, is_allowed }
    }
    &[
        case("no rule", &[], |_| true),
        case("an Allow before a Deny", &[(Admin(0), &[ALLOW_FAR, DENY_ALL])], |it| it.peer != Peer::Near),
        case("a Deny before an Allow", &[(Admin(0), &[DENY_ALL, ALLOW_FAR])], |it| !is_pod(it)),
        case("the lower priority first", &[(Admin(1000), &[DENY_ALL]), (Admin(999), &[ALLOW_FAR])], |it| it.peer != Peer::Near),
        Case { directions: &[Ingress], ..case("only ingress, with replies to egress", &[(Admin(100), &[DENY_ALL])],
            |it| it.direction == Egress) },
        case("a TCP port and a range of UDP ports", &[(Admin(5), &[("Deny", To::Namespace, Ports::TcpNumber), ("Deny", To::FarPod, Ports::UdpRange)])],
            |it| !is_pod(it) || it.port == PORT || (it.protocol, it.peer) == (Protocol::Udp, Peer::Near)),
        case("a named port", &[(Admin(5), &[("Deny", To::Namespace, Ports::Named)])],
            |it| !is_pod(it) || (it.protocol, it.port) != (Protocol::Tcp, PORT)),
        Case { is_isolated: true, ..case("Allow and Deny outrank NetworkPolicy", &[(Admin(5), &[ALLOW_FAR, DENY_ALL])],
            |it| it.peer == Peer::Far) },
        Case { is_isolated: true, ..case("Pass leaves it to NetworkPolicy, which outranks the baseline",
            &[(Admin(5), &[PASS_ALL]), (Admin(6), &[ALLOW_FAR, DENY_ALL]), (Baseline, &[ALLOW_FAR, DENY_ALL])], |it| it.peer == Peer::Near) },
        case("Pass leaves it to the baseline", &[(Admin(5), &[PASS_ALL, ALLOW_ALL]), (Baseline, &[ALLOW_FAR, DENY_ALL])],
            |it| it.peer != Peer::Near),
        case("Pass on one port", &[(Admin(5), &[("Pass", To::Namespace, Ports::TcpNumber), DENY_ALL])],
            |it| !is_pod(it) || (it.protocol, it.port) == (Protocol::Tcp, OTHER_PORT)),
        Case { directions: &[Egress], ..case("networks cover pods too, and replies to ingress pass",
            &[(Admin(5), &[ALLOW_FAR, ("Deny", To::AllNetworks, Ports::Any)])], |it| it.direction == Ingress || it.peer == Peer::Far) },
        Case { directions: &[Egress], ..case("nodes", &[(Baseline, &[("Deny", To::Nodes, Ports::Any)])], |it| it.peer != Peer::Node) },
    ]
};

fn named(namespace: &Namespace) -> Value {
    json!({"matchLabels": {"kubernetes.io/metadata.name": namespace.name}})
}

fn rule_json((action, to, ports): Rule, end: &str, peers: &Namespace, kind: Kind) -> Value {
    let peer = match to {
        To::Namespace => json!({"namespaces": named(peers)}),
        To::FarPod => {
            json!({"pods": {"namespaceSelector": named(peers), "podSelector": app("far")}})
        }
        To::AllNetworks => json!({"networks": ["0.0.0.0/0", "::/0"]}),
        To::Nodes => json!({"nodes": {}}),
    };
    let range = json!({"start": OTHER_PORT - 1, "end": OTHER_PORT + 1});
    let is_new_api = kind == Kind::CLUSTER_POLICY;
    let action = if is_new_api && action == "Allow" {
        "Accept"
    } else {
        action
    };
    let mut rule = json!({"action": action, end: [peer]});
    rule[if is_new_api { "protocols" } else { "ports" }] = match (ports, is_new_api) {
        (Ports::Any, _) => Value::Null,
        (Ports::TcpNumber, true) => json!([{"tcp": {"destinationPort": {"number": OTHER_PORT}}}]),
        (Ports::TcpNumber, false) => {
            json!([{"portNumber": {"protocol": "TCP", "port": OTHER_PORT}}])
        }
        (Ports::UdpRange, true) => json!([{"udp": {"destinationPort": {"range": range}}}]),
        (Ports::UdpRange, false) => {
            json!([{"portRange": {"protocol": "UDP", "start": range["start"], "end": range["end"]}}])
        }
        (Ports::Named, true) => json!([{"destinationNamedPort": "http"}]),
        (Ports::Named, false) => json!([{"namedPort": "http"}]),
    };
    rule
}

/// Creates the objects of `case` for one subject, and returns their kinds and keys.
fn apply(
    api: &Api,
    case: &Case,
    subject: &Namespace,
    peers: &Namespace,
    family: Kind<'static>,
) -> Result<Vec<(Kind<'static>, String)>> {
    let mut created = Vec::new();
    for (index, &(place, rules)) in case.policies.iter().enumerate() {
        let (kind, name) = match (place, family) {
            (Place::Baseline, Kind::ADMIN_POLICY) => (Kind::BASELINE_POLICY, "default".to_owned()),
            _ => (family, format!("p{index}")),
        };
        let mut spec = json!({"subject": {"namespaces": named(subject)}});
        match (place, kind) {
            (Place::Admin(priority), Kind::ADMIN_POLICY) => spec["priority"] = priority.into(),
            (Place::Admin(priority), _) => {
                [spec["tier"], spec["priority"]] = [json!("Admin"), json!(priority)]
            }
            (Place::Baseline, Kind::CLUSTER_POLICY) => {
                [spec["tier"], spec["priority"]] = [json!("Baseline"), json!(0)]
            }
            (Place::Baseline, _) => {}
        }
        for direction in case.directions {
            let (field, end) = match direction {
                Direction::Ingress => ("ingress", "from"),
                Direction::Egress => ("egress", "to"),
            };
            spec[field] = rules
                .iter()
                .map(|&it| rule_json(it, end, peers, kind))
                .collect();
        }
        api.put_spec(kind, &name, spec)?;
        let logging = r#"{"allow": "info", "deny": "alert", "pass": "notice"}"#;
        api.annotate(kind, &name, "k8s.ovn.org/acl-logging", Some(logging))?;
        created.push((kind, name));
    }
    if case.is_isolated {
        let near = json!([{"namespaceSelector": named(peers), "podSelector": app("near")}]);
        let spec =
            json!({"podSelector": {}, "ingress": [{"from": near}], "egress": [{"to": near}]});
        api.put_spec(Kind::NETWORK_POLICY, &subject.key("p"), spec)?;
        created.push((Kind::NETWORK_POLICY, subject.key("p")));
    }
    Ok(created)
}

fn run_pod(namespace: &Namespace, name: &str, node: &str) -> Result<Pod> {
    let mut pod = namespace.pod(name, node);
    if let Value::Array(command) = &mut pod["spec"]["containers"][0]["command"] {
        command.push(format!("[::]:{OTHER_PORT}").into());
    }
    namespace.run([pod]).map(|[pod]| pod)
}

#[test]
fn the_conformance_behaviours_hold_in_both_versions_of_the_api() -> Result<()> {
    let lab = Lab::shared()?;
    let api = lab.api()?;
    api.install_crds(&KINDS)?;
    let (peers, old, new) = (
        lab.namespace("peers")?,
        lab.namespace("anp")?,
        lab.namespace("cnp")?,
    );
    let (near, far) = (
        run_pod(&peers, "near", "n1")?,
        run_pod(&peers, "far", "n2")?,
    );
    let subjects = [run_pod(&old, "anp", "n1")?, run_pod(&new, "cnp", "n1")?];
    let hosts = [
        (Peer::Node, lab.host("n2")),
        (Peer::Outside, lab.host("ext")),
    ];
    let mut servers = Vec::new();
    let mut connections = Vec::new();
    for (peer, host) in &hosts {
        servers.push(lab.serve(host, OTHER_PORT)?);
        for subject in &subjects {
            connections.push((
                Direction::Egress,
                *peer,
                subject,
                lab.addresses(host)?,
                &[OTHER_PORT][..],
            ));
        }
    }
    for subject in &subjects {
        for (peer, pod) in [(Peer::Near, &near), (Peer::Far, &far)] {
            connections.push((
                Direction::Egress,
                peer,
                subject,
                pod.ips.clone(),
                &[PORT, OTHER_PORT],
            ));
            connections.push((
                Direction::Ingress,
                peer,
                pod,
                subject.ips.clone(),
                &[PORT, OTHER_PORT],
            ));
        }
    }
    for case in CASES {
        let mut created = apply(api, case, &old, &peers, Kind::ADMIN_POLICY)?;
        created.extend(apply(api, case, &new, &peers, Kind::CLUSTER_POLICY)?);
        let mut probes = Vec::new();
        for &(direction, peer, client, ref addresses, ports) in &connections {
            for (&port, protocol) in ports
                .iter()
                .flat_map(|port| [(port, Protocol::Tcp), (port, Protocol::Udp)])
            {
                let connection = Connection {
                    direction,
                    peer,
                    protocol,
                    port,
                };
                probes.extend(addresses.iter().map(|&ip| Probe {
                    label: format!("from {}: {connection:?}", client.name),
                    from: &client.netns,
                    protocol,
                    to: SocketAddr::new(ip, port),
                    answered: (case.is_allowed)(connection),
                }));
            }
        }
        expect(case.name, &probes)?;
        created
            .iter()
            .try_for_each(|(kind, key)| api.delete(*kind, key))?;
    }
    servers.iter().try_for_each(|server| server.remove())?;
    eventually("a verdict of each kind in ovn-controller's log", || {
        let log = lab.host("n1").daemon("ovn-controller").log()?;
        for kind in ["ANP", "BANP", "CNP"] {
            ensure!(log.contains(&format!("name=\"{kind}:")), "none of {kind}");
        }
        Ok(())
    })
}
