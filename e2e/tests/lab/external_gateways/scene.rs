//! A lab with two gateways beside the default one, which all answer at the same outside addresses.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyhow::{Result, ensure};
use ovnkube_e2e::lab::{Host, Lab, Namespace, OVNKUBE, Options, PORT, Pod, Protocol};
use ovnkube_e2e::objects::With;
use ovnkube_e2e::{Kind, eventually, side_by_side};
use serde_json::{Value, json};

pub const OUTSIDE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1)),
];
pub const GATEWAYS: [&str; 2] = ["gw1", "gw2"];
pub const POLICY: &str = "gateways";
const LABEL: &str = "routed";
/// Half are TCP, which is spread over the hops. The userspace datapath hashes no UDP port.
const PROBES: usize = 16;

pub const NODES: [&str; 3] = ["n1", "n2", "n3"];

/// `n1` is in shared mode, and `n2` in local mode on a bridge with an uplink. The gateway bridge of
/// `n3` has none, and its host has a strict `rp_filter` and a firewall.
pub fn start_lab() -> Result<Lab> {
    let flags = [
        "--enable-multi-external-gateway",
        "--enable-egress-ip",
        "n2:--gateway-mode=local",
        "n3:--gateway-mode=local",
        "n3:--gateway-interface=eth1",
    ];
    let lab = Lab::start(Options {
        nodes: 3,
        kubelets: false,
        second_nic: true,
        flags: flags.map(str::to_owned).into(),
        ..Options::default()
    })?;
    (lab.api()?).install_crds(&[Kind::EXTERNAL_ROUTE, Kind::EGRESS_IP])?;
    let n3 = lab.host("n3");
    eventually("the bridge with no uplink", || {
        n3.sh("ip link show br-ovnkube")
    })?;
    n3.sh(
        "sysctl -qw net.ipv4.conf.all.rp_filter=1
        nft 'add table inet firewall
            add chain inet firewall forward { type filter hook forward priority 0; policy drop; }'",
    )?;
    for name in GATEWAYS {
        let gateway = lab.add_outside_host(name)?;
        for address in OUTSIDE {
            gateway.sh(&format!("ip address add {address} dev lo"))?;
        }
        start_bfd(&lab, &gateway)?;
    }
    for name in GATEWAYS.into_iter().chain(["ext"]) {
        lab.serve_at(
            &lab.host(name),
            "outside",
            &OUTSIDE.map(|ip| (ip, PORT).into()),
        )?;
    }
    for node in lab.nodes() {
        lab.serve(&node, PORT)?;
    }
    Ok(lab)
}

fn start_bfd(lab: &Lab, gateway: &Host) -> Result<()> {
    let mut config = format!("router id {};\n", lab.addresses(gateway)?[0]);
    config += "protocol device {}\nprotocol bfd {\n  interface \"*\" { interval 1 s; };\n";
    for node in lab.nodes() {
        for address in lab.addresses(&node)? {
            config += &format!("  neighbor {address} dev \"eth0\";\n");
        }
    }
    let file = gateway.dir().join("bird.conf");
    fs::write(&file, config + "}\n")?;
    let file = file.display().to_string();
    (gateway.daemon("bird")).create(["bird", "-f", "-c", &file, "-s", "/run/bird.ctl"])
}

pub struct Scene<'a> {
    pub lab: &'a Lab,
    pub routed: Namespace<'a>,
    pub plain: Namespace<'a>,
    /// The pods of `routed`, one on each of [`NODES`].
    pub selected: [Pod; 3],
    pub others: [Pod; 3],
    /// For each selected pod, its cluster IPs and its node ports by either traffic policy.
    services: Vec<(Vec<IpAddr>, [u16; 2])>,
}

impl<'a> Scene<'a> {
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let (routed, plain) = (lab.namespace("routed")?, lab.namespace("plain")?);
        let selected = routed.run(NODES.map(|node| routed.pod(&format!("at{node}"), node)))?;
        let others = plain.run(NODES.map(|node| plain.pod(&format!("other-{node}"), node)))?;
        let mut services = Vec::new();
        for Pod { name, .. } in &selected {
            let node_port = |policy: &str| {
                let spec = json!({"type": "NodePort", "externalTrafficPolicy": policy, "selector": {"app": name}});
                let service = routed.service(&format!("{name}-{}", policy.to_lowercase()));
                let mut service = lab.api()?.create(&service.with(json!({"spec": spec})))?;
                anyhow::Ok(serde_json::from_value(
                    service["spec"]["ports"][0]["nodePort"].take(),
                )?)
            };
            let node_ports = [node_port("Cluster")?, node_port("Local")?];
            services.push((routed.expose(&routed.service(name))?, node_ports));
        }
        // With these routes, only the bridge keeps a gateway from any pod.
        for pod in selected.iter().chain(&others) {
            for (ip, node) in pod.ips.iter().zip(lab.addresses(&node_of(lab, pod))?) {
                for name in GATEWAYS {
                    lab.host(name)
                        .sh(&format!("ip route add {ip} via {node}"))?;
                }
            }
        }
        let scene = Self {
            lab,
            routed,
            plain,
            selected,
            others,
            services,
        };
        scene.select(true)?;
        Ok(scene)
    }

    /// Gives the namespace the label that the policy selects, or takes it away.
    pub fn select(&self, is_selected: bool) -> Result<()> {
        let labels = json!({"metadata": {"labels": {LABEL: is_selected.then_some("yes")}}});
        (self
            .lab
            .api()?
            .patch(Kind::NAMESPACE, &self.routed.name, &labels))
        .map(drop)
    }

    pub fn selector() -> Value {
        json!({"matchLabels": {LABEL: "yes"}})
    }

    pub fn set_hops(&self, hops: Value) -> Result<()> {
        let spec = json!({"from": {"namespaceSelector": Self::selector()}, "nextHops": hops});
        (self.lab.api()?.put_spec(Kind::EXTERNAL_ROUTE, POLICY, spec)).map(drop)
    }

    pub fn set_static_hops(&self, gateways: &[&str], has_bfd: bool) -> Result<()> {
        let mut hops = Vec::new();
        for name in gateways {
            let addresses = self.lab.addresses(&self.lab.host(name))?.into_iter();
            hops.extend(addresses.map(|ip| json!({"ip": ip, "bfdEnabled": has_bfd})));
        }
        self.set_hops(json!({"static": hops}))
    }

    pub fn restart_with(&self, flags: &[&str]) -> Result<()> {
        for name in ["cp"].into_iter().chain(NODES) {
            let daemon = self.lab.host(name).daemon(OVNKUBE);
            daemon.stop()?;
            daemon.restart_with(flags)?;
        }
        Ok(())
    }

    /// Waits until the connections of each pod, in each family, reach just `servers`. They must
    /// come from the pod's own address if `has_own_address`, and otherwise from its node's.
    pub fn expect_exits(
        &self,
        pods: &[Pod],
        servers: &[&str],
        has_own_address: bool,
    ) -> Result<()> {
        side_by_side(in_each_family(pods), |(pod, family)| {
            let source = match has_own_address {
                true => pod.ips[family],
                false => self.lab.addresses(&node_of(self.lab, pod))?[family],
            };
            eventually(
                &format!("{} to leave by {servers:?} with {source}", pod.name),
                || {
                    let mut seen = BTreeSet::new();
                    for protocol in [Protocol::Tcp, Protocol::Udp].repeat(PROBES / 2) {
                        let answer = pod.netns.ask(protocol, (OUTSIDE[family], PORT))?;
                        ensure!(answer.client == source, "{answer:?}");
                        seen.insert(answer.server);
                    }
                    ensure!(seen.iter().eq(servers), "it reached {seen:?}");
                    Ok(())
                },
            )
        })
    }

    /// Waits until no selected pod gets out. The default gateway must not answer meanwhile.
    pub fn expect_no_exit(&self) -> Result<()> {
        side_by_side(in_each_family(&self.selected), |(pod, family)| {
            let to = SocketAddr::new(OUTSIDE[family], PORT);
            eventually(
                &format!("{} to be cut off from {to}", pod.name),
                || match pod.netns.ensure_denied(Protocol::Udp, to) {
                    Err(error) if error.to_string().starts_with("ext answered") => Ok(Err(error)),
                    outcome => outcome.map(Ok),
                },
            )?
        })
    }

    /// The selected pods exchange traffic with pods, Services and nodes, as any pod does.
    pub fn expect_the_cluster_unaffected(&self) -> Result<()> {
        let (lab, nodes) = (self.lab, self.lab.nodes());
        let mut probes = Vec::new();
        for (index, (pod, (cluster_ips, node_ports))) in
            self.selected.iter().zip(&self.services).enumerate()
        {
            let next = (index + 1) % nodes.len();
            let (own, other) = (&nodes[index], &nodes[next]);
            for (family, &cluster_ip) in cluster_ips.iter().enumerate() {
                let [own_ip, other_ip] =
                    [lab.addresses(own)?[family], lab.addresses(other)?[family]];
                let (peer, neighbour) = (&self.others[next], &self.selected[next]);
                let service = self.services[next].0[family];
                let mut add = |from: &str, netns, to: (IpAddr, u16), server: &str, client| {
                    probes.push((
                        format!("{from} to {to:?}"),
                        netns,
                        to,
                        server.to_owned(),
                        client,
                    ));
                };
                add(
                    &pod.name,
                    pod.netns.clone(),
                    (peer.ips[family], PORT),
                    &peer.name,
                    Some(pod.ips[family]),
                );
                add(
                    &pod.name,
                    pod.netns.clone(),
                    (service, 80),
                    &neighbour.name,
                    Some(pod.ips[family]),
                );
                add(
                    &pod.name,
                    pod.netns.clone(),
                    (own_ip, PORT),
                    own.name(),
                    None,
                );
                add(
                    &pod.name,
                    pod.netns.clone(),
                    (other_ip, PORT),
                    other.name(),
                    Some(own_ip),
                );
                for host in [own, other] {
                    add(
                        host.name(),
                        host.netns()?,
                        (cluster_ip, 80),
                        &pod.name,
                        None,
                    );
                }
                for host in [&lab.host("ext"), other] {
                    let client = lab.addresses(host)?[family];
                    add(
                        host.name(),
                        host.netns()?,
                        (own_ip, node_ports[0]),
                        &pod.name,
                        None,
                    );
                    add(
                        host.name(),
                        host.netns()?,
                        (own_ip, node_ports[1]),
                        &pod.name,
                        Some(client),
                    );
                }
                add(
                    "ext",
                    lab.host("ext").netns()?,
                    (other_ip, node_ports[0]),
                    &pod.name,
                    None,
                );
            }
        }
        side_by_side(probes, |(what, from, to, server, client)| {
            eventually(&what, || {
                let answer = from.ask(Protocol::Tcp, to)?;
                ensure!(
                    answer.server == server && client.is_none_or(|it| it == answer.client),
                    "{answer:?}"
                );
                Ok(())
            })
        })
    }
}

pub fn in_each_family(pods: &[Pod]) -> impl Iterator<Item = (&Pod, usize)> {
    pods.iter().flat_map(|pod| [(pod, 0), (pod, 1)])
}

fn node_of(lab: &Lab, pod: &Pod) -> Host {
    lab.host(pod.object["spec"]["nodeName"].as_str().unwrap_or_default())
}
