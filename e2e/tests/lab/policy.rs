//! NetworkPolicy, with real packets.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Netns, PORT, Protocol};
use ovnkube_e2e::objects::{With, app, network_policy};
use ovnkube_e2e::{Kind, eventually, side_by_side};
use serde_json::{Value, json};

/// Who sends what to whom, and whether an answer should come.
pub struct Probe<'a> {
    pub label: String,
    pub from: &'a Netns,
    pub protocol: Protocol,
    pub to: SocketAddr,
    pub answered: bool,
}

/// Waits until all of `probes`, sent at once, fare as they should.
pub fn expect(what: &str, probes: &[Probe]) -> Result<()> {
    eventually(what, || {
        side_by_side(probes, |probe| {
            probe.check().with_context(|| probe.label.clone())
        })
    })
}

impl Probe<'_> {
    fn check(&self) -> Result<()> {
        if !self.answered {
            return self.from.ensure_denied(self.protocol, self.to);
        }
        // A lost datagram is not sent again, so it gets three tries.
        let ask = || self.from.ask(self.protocol, self.to).map(drop);
        ask().or_else(|_| ask()).or_else(|_| ask())
    }
}

/// A pod of the matrix: the letter of its namespace, and its name.
type MatrixPod = (char, char);
type IsAllowed = fn(MatrixPod, MatrixPod, Protocol) -> bool;

#[test]
fn the_classic_cases_hold_among_three_pods_in_each_of_three_namespaces() -> Result<()> {
    let lab = Lab::shared()?;
    let api = lab.api()?;
    let namespaces = [
        lab.namespace("x")?,
        lab.namespace("y")?,
        lab.namespace("z")?,
    ];
    let mut pods = Vec::new();
    for (namespace, letter) in namespaces.iter().zip('x'..) {
        let running = namespace.run(
            [("a", "n1"), ("b", "n2"), ("c", "n1")].map(|(name, node)| namespace.pod(name, node)),
        )?;
        pods.extend(('a'..).map(|name| (letter, name)).zip(running));
    }
    let [x, y, _] = &namespaces;
    let in_y = json!({"matchLabels": {"kubernetes.io/metadata.name": y.name}});
    let to_a = |rule: Value| json!({"podSelector": app("a"), "ingress": [rule]});
    let all_but = |cidr, hole: IpAddr| json!({"ipBlock": {"cidr": cidr, "except": [ipnetwork::IpNetwork::from(hole)]}});
    let z_b = &pods[7].1.ips;
    let blocks = z_b
        .iter()
        .map(|&ip| all_but(if ip.is_ipv4() { "0.0.0.0/0" } else { "::/0" }, ip));
    const A: MatrixPod = ('x', 'a');
    let cases: [(&str, Value, IsAllowed); 9] = [
        // The case that allows everything comes first, since a probe must have been answered before
        // it can count as denied.
        ("allow all", json!({"ingress": [{}]}), |_, _, _| true),
        (
            "deny all ingress",
            json!({"policyTypes": ["Ingress"]}),
            |_, to, _| to.0 != 'x',
        ),
        (
            "deny all egress",
            json!({"policyTypes": ["Egress"]}),
            |from, _, _| from.0 != 'x',
        ),
        (
            "from a pod",
            to_a(json!({"from": [{"podSelector": app("b")}]})),
            |from, to, _| to != A || from == ('x', 'b'),
        ),
        (
            "from a pod in a namespace",
            to_a(json!({"from": [{"podSelector": app("b"), "namespaceSelector": in_y}]})),
            |from, to, _| to != A || from == ('y', 'b'),
        ),
        (
            "from a pod or a namespace",
            to_a(json!({"from": [{"podSelector": app("b")}, {"namespaceSelector": in_y}]})),
            |from, to, _| to != A || from == ('x', 'b') || from.0 == 'y',
        ),
        (
            "a named port",
            to_a(json!({"ports": [{"port": "http"}]})),
            |_, to, protocol| to != A || protocol == Protocol::Tcp,
        ),
        (
            "a range of UDP ports",
            to_a(json!({"ports": [{"protocol": "UDP", "port": PORT - 3, "endPort": PORT + 9}]})),
            |_, to, protocol| to != A || protocol == Protocol::Udp,
        ),
        (
            "to a block with an exception",
            json!({"podSelector": app("a"), "policyTypes": ["Egress"], "egress": [{"to": Vec::from_iter(blocks)}]}),
            |from, to, _| from != A || to != ('z', 'b'),
        ),
    ];
    for (what, spec, truth) in cases {
        api.create(&network_policy(&x.key("p"), spec))?;
        let mut probes = Vec::new();
        for (from, client) in &pods {
            for (to, server) in pods.iter().filter(|(to, _)| to != from) {
                for protocol in [Protocol::Tcp, Protocol::Udp] {
                    probes.extend(server.ips.iter().map(|&ip| Probe {
                        label: format!("{from:?} to {to:?}"),
                        from: &client.netns,
                        protocol,
                        to: SocketAddr::new(ip, PORT),
                        answered: truth(*from, *to, protocol),
                    }));
                }
            }
        }
        expect(what, &probes)?;
        api.delete(Kind::NETWORK_POLICY, &x.key("p"))?;
    }
    Ok(())
}

#[test]
fn isolation_spares_probes_and_hairpins_and_judges_a_service_by_its_backend() -> Result<()> {
    let lab = Lab::shared()?;
    let (api, namespace) = (lab.api()?, lab.namespace("isolated")?);
    api.annotate(
        Kind::NAMESPACE,
        &namespace.name,
        "k8s.ovn.org/acl-logging",
        Some(r#"{"allow":"notice","deny":"alert"}"#),
    )?;
    let deny = json!({"policyTypes": ["Ingress", "Egress"]});
    api.create(&network_policy(&namespace.key("deny"), deny))?;
    // It becomes ready only if the kubelet gets through.
    let mut web = namespace.pod("web", "n2");
    web["spec"]["containers"][0]["readinessProbe"] =
        json!({"httpGet": {"port": PORT}, "periodSeconds": 1});
    let [web, client] = namespace.run([web, namespace.pod("client", "n1")])?;
    let cluster_ips = namespace.expose(&namespace.service("web"))?;
    let verdicts = |what, client_answered| {
        let callers = [(&web, true), (&client, client_answered)];
        let probes = callers.into_iter().flat_map(|(pod, answered)| {
            cluster_ips.iter().map(move |&ip| Probe {
                label: pod.name.clone(),
                from: &pod.netns,
                protocol: Protocol::Tcp,
                to: SocketAddr::new(ip, 80),
                answered,
            })
        });
        expect(what, &Vec::from_iter(probes))
    };
    let ingress =
        json!({"podSelector": app("web"), "ingress": [{"from": [{"podSelector": app("client")}]}]});
    api.create(&network_policy(&namespace.key("in"), ingress))?;
    let egress = |port: u16| {
        let rule = json!({"to": [{"podSelector": app("web")}], "ports": [{"port": port}]});
        network_policy(
            &namespace.key("out"),
            json!({"podSelector": app("client")}).with(json!({"egress": [rule]})),
        )
    };
    api.create(&egress(PORT))?;
    verdicts("the backend's port to count", true)?;
    api.patch(Kind::NETWORK_POLICY, &namespace.key("out"), &egress(80))?;
    verdicts("the Service's port not to count", false)?;
    api.patch(Kind::NETWORK_POLICY, &namespace.key("out"), &egress(PORT))?;
    verdicts("the backend's port to count again", true)?;
    for name in ["in", "out"] {
        api.delete(Kind::NETWORK_POLICY, &namespace.key(name))?;
    }
    verdicts("only the hairpin", false)?;

    let name = &namespace.name;
    eventually("the verdicts in ovn-controller's log", || {
        let log = lab.host("n1").daemon("ovn-controller").log()?;
        for line in [
            format!("name=\"NP:{name}:Egress\", verdict=drop, severity=alert"),
            format!("name=\"NP:{name}:out:Egress:0\", verdict=allow, severity=notice"),
        ] {
            ensure!(log.contains(&line), "no {line}");
        }
        Ok(())
    })
}
