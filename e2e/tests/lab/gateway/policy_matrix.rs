//! Each kind of client, on each interface, through each way into a pod, against policies and `explain`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use ipnetwork::IpNetwork;
use ovnkube_e2e::lab::{PORT, Protocol};
use ovnkube_e2e::objects::{app, network_policy};
use ovnkube_e2e::{Kind, eventually, ovn_version, product, side_by_side};
use serde_json::{Value, json};

use super::policies::external_local;
use super::retransmission;
use super::scene::{PROTOCOLS, PodOrHost, Scene};

const HOST_PORT: u16 = 7100;
const HOST_NETWORK_NAMESPACE: &str = "kube-public";

/// The address that the pod must see.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Seen {
    Client,
    /// The management port of the pod's node, which every policy admits.
    OwnNode,
    /// One that a node has put in the client's place, which no policy here admits.
    Translated,
}

struct Call<'a> {
    client: &'a PodOrHost,
    to: SocketAddr,
    seen: Seen,
}

struct Matrix<'a> {
    scene: &'a Scene<'a>,
    calls: Vec<Call<'a>>,
}

pub fn only_the_node_itself_passes_as_the_node(scene: &Scene) -> Result<()> {
    let Scene {
        api,
        ns,
        client,
        far,
        n1,
        n2,
        ext,
        ..
    } = scene;
    let pod = scene.run_with_host_port("matrix", HOST_PORT)?;
    let backend = &PodOrHost::of_pod(pod.clone());
    let plain = scene.service("matrix", json!({}), &[backend])?;
    let local = scene.service("matrix-local", external_local(), &[backend])?;
    let mut interfaces = vec![n1.clone()];
    if scene.lab.options.second_nic {
        interfaces.push(scene.on_second_network(n1)?);
    }

    use Seen::{Client, OwnNode, Translated};
    let (clients, mut calls) = ([n1, n2, client, far, ext], Vec::new());
    // One entry for each of `clients` that can take this way.
    let mut add = |addresses: &[SocketAddr], row: &[Seen]| {
        for (client, &seen) in clients.into_iter().zip(row) {
            calls.extend(addresses.iter().map(|&to| Call { client, to, seen }));
        }
    };
    add(&backend.at(PORT), &[OwnNode, Translated, Client, Client]);
    add(
        &plain.cluster_ips,
        &[Translated, Translated, Client, Client],
    );
    add(
        &plain.outer,
        &[Translated, Translated, Client, Client, Translated],
    );
    add(
        &local.outer,
        &[Translated, Translated, Client, Client, Client],
    );
    for node in &interfaces {
        add(
            &plain.node_port(node)?,
            &[Translated, Translated, Client, Translated, Translated],
        );
        add(
            &local.node_port(node)?,
            &[Translated, Client, Client, Translated, Client],
        );
        add(
            &node.at(HOST_PORT),
            &[OwnNode, Client, Client, Translated, Client],
        );
    }
    let matrix = Matrix { scene, calls };
    matrix.ensure_sources()?;

    let key = ns.key("matrix");
    let policy = |rules| {
        network_policy(
            &key,
            json!({"podSelector": app("matrix"), "ingress": rules}),
        )
    };
    api.create(&policy(json!([])))?;
    matrix.ensure_verdicts(None).context("under deny-all")?;
    for admitted in [n2, client, far, ext] {
        let rules = json!([{"from": matrix.peers_for(admitted)?}]);
        api.patch(Kind::NETWORK_POLICY, &key, &policy(rules))?;
        (matrix.ensure_verdicts(Some(admitted)))
            .with_context(|| format!("admitting {} alone", admitted.name))?;
    }
    // Older releases cannot give the hosts' connections to Services an address of their own.
    if has_host_network_namespace(scene) && ovn_version()? >= (24, 9) {
        // A host is an outside client at another node's ports.
        let of_n1 = Vec::from_iter(interfaces.iter().flat_map(|node| node.ips.clone()));
        let is_hosts_own = |call: &Call| {
            call.client.name == n1.name
                || call.client.name == n2.name && !of_n1.contains(&call.to.ip())
        };
        // The host forwards this for a pod, since no load balancer of the switch has the address.
        let management = PodOrHost {
            ips: management_addresses(n1)?,
            ..n1.clone()
        };
        let forwarded = plain.node_port(&management)?;
        api.patch(Kind::NETWORK_POLICY, &key, &policy(json!([{}])))?;
        client.reaches(backend, &forwarded)?;

        let hosts = json!({"matchLabels": {"kubernetes.io/metadata.name": HOST_NETWORK_NAMESPACE}});
        api.patch(
            Kind::NETWORK_POLICY,
            &key,
            &policy(json!([{"from": [{"namespaceSelector": hosts}]}])),
        )?;
        client.is_denied(&forwarded)?;
        matrix
            .ensure_packets(is_hosts_own, |_| false)
            .context("admitting the hosts' namespace")?;
        let by_ipv4 = matrix.calls.iter().filter(|call| call.to.is_ipv4());
        for call in by_ipv4.filter(|call| is_host(call.client)) {
            matrix.explain(call, is_hosts_own(call))?;
        }
    }
    api.delete(Kind::NETWORK_POLICY, &key)?;
    ns.delete(&pod)
}

/// The flag that makes the hosts members of a namespace that every cluster has.
pub fn host_network_namespace_flag() -> String {
    format!("--host-network-namespace={HOST_NETWORK_NAMESPACE}")
}

fn has_host_network_namespace(scene: &Scene) -> bool {
    scene
        .lab
        .options
        .flags
        .contains(&host_network_namespace_flag())
}

fn management_addresses(node: &PodOrHost) -> Result<Vec<IpAddr>> {
    let list = "ip -o address show ovn-k8s-mp0 scope global | awk '{print $4}' | cut -d/ -f1";
    node.netns
        .sh(list)?
        .lines()
        .map(|ip| Ok(ip.parse()?))
        .collect()
}

/// The caller's policy names only the backend, and no address of the node.
pub fn egress_through_the_own_nodes_ports_is_judged_on_the_backend(scene: &Scene) -> Result<()> {
    let Scene {
        api, ns, near, n1, ..
    } = scene;
    let pod = scene.run_with_host_port("wanted", HOST_PORT + 1)?;
    let [caller] = ns.run([ns.pod("confined", "n1")])?;
    let (backend, confined) = (
        PodOrHost::of_pod(pod.clone()),
        PodOrHost::of_pod(caller.clone()),
    );
    let wanted = scene.service("wanted", json!({}), &[&backend])?;
    let unwanted = scene.service("unwanted", json!({}), &[near])?;
    confined.reaches(near, &unwanted.node_port(n1)?)?;
    confined.reaches(n1, &n1.at(PORT))?;

    let rule = json!({"to": [{"podSelector": app("wanted")}], "ports": [{"port": PORT}, {"port": PORT, "protocol": "UDP"}]});
    let spec = json!({"podSelector": app("confined"), "policyTypes": ["Egress"], "egress": [rule]});
    api.create(&network_policy(&ns.key("confined"), spec))?;
    confined.is_denied(&[unwanted.node_port(n1)?, n1.at(PORT)].concat())?;
    let ways = [wanted.node_port(n1)?, n1.at(HOST_PORT + 1)].concat();
    confined.reaches_as(Some(&confined.ips), &backend, &ways)?;
    api.delete(Kind::NETWORK_POLICY, &ns.key("confined"))?;
    ns.delete(&caller)?;
    ns.delete(&pod)
}

impl Matrix<'_> {
    fn addresses_of(&self, client: &PodOrHost) -> Result<Vec<IpAddr>> {
        let mut addresses = client.ips.clone();
        if is_host(client) && self.scene.lab.options.second_nic {
            addresses.extend(self.scene.on_second_network(client)?.ips);
        }
        if client.name == self.scene.ext.name {
            addresses.extend(&self.scene.internet);
        }
        Ok(addresses)
    }

    fn peers_for(&self, client: &PodOrHost) -> Result<Value> {
        let block = |ip| json!({"ipBlock": {"cidr": IpNetwork::from(ip)}});
        Ok(match is_host(client) {
            true => self.addresses_of(client)?.into_iter().map(block).collect(),
            false => json!([{"podSelector": app(&client.name)}]),
        })
    }

    fn ensure_sources(&self) -> Result<()> {
        let management = management_addresses(&self.scene.n1)?;
        side_by_side(&self.calls, |call| {
            let own = self.addresses_of(call.client)?;
            PROTOCOLS.into_iter().try_for_each(|protocol| {
                let what = format!("{} to arrive by {protocol:?} {}", call.client.name, call.to);
                eventually(&what, || {
                    let source = call.client.netns.ask(protocol, call.to)?.client;
                    let seen = match management.contains(&source) {
                        true => Seen::OwnNode,
                        false if own.contains(&source) => Seen::Client,
                        false => Seen::Translated,
                    };
                    ensure!(seen == call.seen, "as {source}, not {:?}", call.seen);
                    Ok(())
                })
            })
        })
    }

    fn ensure_verdicts(&self, admitted: Option<&PodOrHost>) -> Result<()> {
        // A pod of another node calls this node's ports from its own node's address.
        let is_allowed = |call: &Call| {
            let is_masqueraded =
                call.client.name == self.scene.far.name && self.keeps_node_address(call);
            call.seen == Seen::OwnNode
                || admitted.is_some_and(|admitted| {
                    call.seen == Seen::Client && call.client.name == admitted.name
                        || is_masqueraded && admitted.name == call.client.node
                })
        };
        let stalls = retransmission::stalls(self.scene)?;
        let may_stall =
            |call: &Call| stalls && admitted.is_some_and(|it| it.name == call.client.node);
        self.ensure_packets(is_allowed, may_stall)?;

        // Each answer takes a process, so the two kinds of policy share the families between them.
        let families = self.scene.client.ips.len();
        let asked = self
            .calls
            .iter()
            .enumerate()
            .filter(|(index, call)| match admitted {
                None => index % families == 0,
                Some(admitted) => {
                    index % families == families - 1 && call.client.node == admitted.node
                }
            });
        asked
            .into_iter()
            .try_for_each(|(_, call)| self.explain(call, is_allowed(call)))
    }

    fn ensure_packets(
        &self,
        is_allowed: impl Fn(&Call) -> bool + Sync,
        may_stall: impl Fn(&Call) -> bool + Sync,
    ) -> Result<()> {
        let calls = self.calls.iter();
        let probes = calls.flat_map(|call| PROTOCOLS.map(|protocol| (call, protocol)));
        let (allowed, denied): (Vec<_>, Vec<_>) = probes.partition(|(call, _)| is_allowed(call));
        let probe = |call: &Call, protocol: Protocol| {
            let netns = &call.client.netns;
            eventually(&format!("the verdict for {}", call.client.name), || {
                if is_allowed(call) {
                    return netns.ask(protocol, call.to).map(drop);
                }
                match netns.ensure_denied(protocol, call.to) {
                    // The second SYN kept the client's address, and the rest was SNATed again.
                    Err(error)
                        if may_stall(call)
                            && format!("{error:#}").contains("connected, and then") =>
                    {
                        Ok(())
                    }
                    outcome => outcome,
                }
            })
        };
        // What is allowed shows that the policy has arrived, so the denials are this policy's.
        for probes in [allowed, denied] {
            side_by_side(probes, |(call, protocol)| probe(call, protocol))?;
        }
        Ok(())
    }

    /// Whether the caller's node would keep its own address if it called the same destination.
    fn keeps_node_address(&self, call: &Call) -> bool {
        self.calls.iter().any(|other| {
            (other.to, other.seen, &other.client.name) == (call.to, Seen::Client, &call.client.node)
        })
    }

    fn explain(&self, call: &Call, is_allowed: bool) -> Result<()> {
        let Scene { lab, ns, .. } = self.scene;
        let source = match is_host(call.client) {
            true => {
                let route = format!("ip route get {} | grep -o 'src [^ ]*'", call.to.ip());
                let own = self.addresses_of(call.client)?;
                let routed: IpAddr = call.client.netns.sh(&route)?.replace("src ", "").parse()?;
                let same_family = own.iter().find(|ip| ip.is_ipv4() == call.to.is_ipv4());
                let chosen = own.iter().find(|ip| **ip == routed).or(same_family);
                chosen.context("no address")?.to_string()
            }
            false => ns.key(&call.client.name),
        };
        let output = (lab.host("cp").command(product("ovnkube-rs")?)?)
            .args(["explain", &source, &call.to.ip().to_string()])
            .arg(format!("--port={}", call.to.port()))
            .arg(format!("--k8s-kubeconfig={}", lab.kubeconfig()))
            .arg(format!(
                "--cluster-subnets={}",
                lab.options.families.cluster_subnets()
            ))
            .arg(format!(
                "--k8s-service-cidrs={}",
                lab.options.families.service_cidrs()
            ))
            .args(has_host_network_namespace(self.scene).then(host_network_namespace_flag))
            .output()?;
        ensure!(
            output.status.code() == Some(i32::from(!is_allowed)),
            "explain disagrees about {source} to {}:\n{}{}",
            call.to,
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}

fn is_host(pod_or_host: &PodOrHost) -> bool {
    pod_or_host.name == pod_or_host.node
}
