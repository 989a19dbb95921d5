//! The hybrid overlay, against a host whose kernel speaks VXLAN in place of Windows.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::Protocol::{Tcp, Udp};
use ovnkube_e2e::lab::{Host, HybridNode, Lab, Namespace, Netns, OVNKUBE, Options, PORT, Pod};
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{Kind, eventually, eventually_eq, repaired};
use serde_json::{Value, json};

const NODE_PORT: u16 = 30_080;

/// A cluster with one pod on each Linux node, started before the Windows node joined, and two pods
/// on the Windows node.
struct MixedCluster<'a> {
    lab: &'a Lab,
    ns: Namespace<'a>,
    node: HybridNode<'a>,
    linux: [Pod; 2],
    web: Pod,
    other: Pod,
}

#[test]
fn a_windows_node_joins_a_running_cluster_with_no_flag_and_leaves_it() -> Result<()> {
    let lab = start("shared", &[])?;
    let n1 = lab.host("n1");
    let mixed = MixedCluster::start(&lab, 4789)?;
    mixed.check_pods_and_hosts()?;
    mixed.check_services()?;
    mixed.check_sources()?;
    mixed.check_repair(&n1)?;
    mixed.check_policies()?;

    lab.api()?.delete(Kind::NODE, "win")?;
    eventually_eq("the overlay to go", false, || has_overlay(&n1))?;
    let [a, b] = &mixed.linux;
    expect(&a.netns, (b.ips[0], PORT), &b.name, a.ips[0])
}

#[test]
fn go_ovnkubes_flags_give_it_a_range_and_a_port_of_its_own() -> Result<()> {
    let flags = [
        "--enable-hybrid-overlay",
        "--no-hostsubnet-nodes=kubernetes.io/os=windows",
        "--hybrid-overlay-cluster-subnets=10.132.0.0/14/23",
        "--hybrid-overlay-vxlan-port=9898",
    ];
    let lab = start("local", &flags)?;
    // An operator's bridge of the same name is neither taken nor removed.
    let n1 = lab.host("n1");
    n1.sh(
        "ovs-vsctl add-br br-ext -- set bridge br-ext datapath_type=netdev \
           -- add-port br-ext theirs -- set interface theirs type=internal",
    )?;
    let mixed = MixedCluster::start(&lab, 9898)?;
    assert_eq!(mixed.node.subnet.to_string(), "10.132.0.0/23");
    wait_for_event(&lab, Kind::NODE, "n1", "HybridOverlayFailed")?;
    assert_eq!(n1.sh("ovs-vsctl list-ports br-ext")?.trim(), "theirs");
    n1.sh("ovs-vsctl del-br br-ext")?;

    mixed.check_pods_and_hosts()?;
    mixed.check_services()?;

    let agent = n1.daemon(OVNKUBE);
    agent.stop()?;
    let program = ovnkube_e2e::product("ovnkube-rs")?;
    n1.sh(&format!("'{}' --cleanup-node n1", program.display()))?;
    assert!(!has_overlay(&n1)?);
    Ok(())
}

fn start(gateway_mode: &str, flags: &[&str]) -> Result<Lab> {
    Lab::start(Options {
        kubelets: false,
        gateway_mode: gateway_mode.to_owned(),
        flags: flags.iter().map(|&flag| flag.to_owned()).collect(),
        ..Options::default()
    })
}

impl<'a> MixedCluster<'a> {
    fn start(lab: &'a Lab, vxlan_port: u16) -> Result<Self> {
        let ns = lab.namespace("hybrid")?;
        let linux = ns.run([ns.pod("linux-a", "n1"), ns.pod("linux-b", "n2")])?;
        assert!(!has_overlay(&lab.host("n2"))?);
        let node = lab.add_hybrid_node(vxlan_port)?;
        Ok(Self {
            web: node.run(&ns.pod("web", "win"))?,
            other: node.run(&ns.pod("other", "win"))?,
            lab,
            ns,
            node,
            linux,
        })
    }

    fn check_pods_and_hosts(&self) -> Result<()> {
        let web = &self.web;
        let windows_host = self.node.subnet.nth(2).context("no second address")?;
        for (pod, host) in self.linux.iter().zip(self.lab.nodes()) {
            let (to_linux, to_web) = ((pod.ips[0], PORT), (web.ips[0], PORT));
            expect(&pod.netns, to_web, "web", pod.ips[0])?;
            expect(&web.netns, to_linux, &pod.name, web.ips[0])?;
            expect(&host.netns()?, to_web, "web", in_subnet_of(pod, 2))?;
            expect(
                &self.node.host.netns()?,
                to_linux,
                &pod.name,
                windows_host.into(),
            )?;
            // A packet of the pods' full size, each way.
            let ping = format!("busybox ping -c 1 -W 5 -s 1372 {}", web.ips[0]);
            eventually("a full packet", || pod.netns.sh(&ping))?;
        }
        Ok(())
    }

    fn check_services(&self) -> Result<()> {
        let mut service = self.ns.service("web");
        service["spec"]["type"] = "NodePort".into();
        for port in [0, 1] {
            service["spec"]["ports"][port]["nodePort"] = NODE_PORT.into();
        }
        let cluster_ip = (self.ns.expose(&service)?[0], 80);
        let outside = self.lab.host("ext").netns()?;
        for (pod, host) in self.linux.iter().zip(self.lab.nodes()) {
            // The pod has the subnet's third address, so the overlay gets the fourth.
            let overlay = in_subnet_of(pod, 4);
            let node_port = (self.lab.addresses(&host)?[0], NODE_PORT);
            expect(&pod.netns, cluster_ip, "web", pod.ips[0])?;
            expect(&host.netns()?, cluster_ip, "web", overlay)?;
            expect(&outside, node_port, "web", overlay)?;
        }
        Ok(())
    }

    /// The address of a Linux node's management port is one that every policy admits.
    fn check_sources(&self) -> Result<()> {
        let pod = &self.linux[0];
        let server = pod.netns.enter(|| Ok(UdpSocket::bind("0.0.0.0:0")?))?;
        let target = (pod.ips[0], server.local_addr()?.port());
        let (wrong, right) = (in_subnet_of(&self.linux[1], 2), self.node.subnet.nth(2));
        let right = IpAddr::from(right.context("no second address")?);
        let host = &self.node.host;
        host.sh(&format!("ip address add {wrong}/32 dev lo"))?;
        for source in [wrong, right] {
            let send = || Ok(UdpSocket::bind((source, 0))?.send_to(b"?", target)?);
            host.netns()?.enter(send)?;
        }
        host.sh(&format!("ip address delete {wrong}/32 dev lo"))?;
        server.set_read_timeout(Some(Duration::from_secs(60)))?;
        assert_eq!(server.recv_from(&mut [0])?.1.ip(), right);
        Ok(())
    }

    fn check_repair(&self, n1: &Host) -> Result<()> {
        let pod = &self.linux[0];
        // Flows of one priority are listed in an order that depends on how they were added.
        let dump = "ovs-ofctl -O OpenFlow13 --names --no-stats dump-flows br-ext";
        let flows = || anyhow::Ok(sorted_lines(&n1.sh(dump)?));
        let right = flows()?;
        n1.daemon(OVNKUBE).kill()?;
        expect(&pod.netns, (self.web.ips[0], PORT), "web", pod.ips[0])?;
        n1.daemon(OVNKUBE).restart()?;
        for damage in [
            "ovs-ofctl del-flows br-ext",
            "ovs-vsctl del-port ext-vxlan",
            "ovs-vsctl del-br br-ext -- del-port int",
        ] {
            n1.sh(damage)?;
            repaired(damage, right.clone(), flows)?;
        }
        expect(&pod.netns, (self.web.ips[0], PORT), "web", pod.ips[0])
    }

    fn check_policies(&self) -> Result<()> {
        let (pod, web, other) = (&self.linux[0], &self.web, &self.other);
        let app = |name| json!({"podSelector": {"matchLabels": {"app": name}}});
        let policy = |name, spec: Value| {
            let policy = objects::named(Kind::NETWORK_POLICY, &self.ns.key(name));
            self.lab.api()?.create(&policy.with(json!({"spec": spec})))
        };
        let rules =
            json!({"ingress": [{"from": [app("web")]}], "egress": [{"to": [app("other")]}]});
        expect(&other.netns, (pod.ips[0], PORT), &pod.name, other.ips[0])?;
        policy("linux", app("linux").with(rules))?;
        wait_until_denied(&other.netns, (pod.ips[0], PORT))?;
        wait_until_denied(&pod.netns, (web.ips[0], PORT))?;
        expect(&web.netns, (pod.ips[0], PORT), &pod.name, web.ips[0])?;
        expect(&pod.netns, (other.ips[0], PORT), "other", pod.ips[0])?;
        (self.lab.api()?).delete(Kind::NETWORK_POLICY, &self.ns.key("linux"))
    }
}

/// Over TCP and UDP, `server` answers at `to`, and sees the address `client`.
fn expect(from: &Netns, to: (IpAddr, u16), server: &str, client: IpAddr) -> Result<()> {
    for protocol in [Tcp, Udp] {
        let answer = from.reach(protocol, to)?;
        let seen = (answer.server.as_str(), answer.client);
        ensure!(
            seen == (server, client),
            "{protocol:?} to {to:?}: {answer:?}"
        );
    }
    Ok(())
}

fn wait_until_denied(from: &Netns, to: (IpAddr, u16)) -> Result<()> {
    eventually("a probe to be denied", || from.ensure_denied(Tcp, to))
}

fn wait_for_event(lab: &Lab, kind: Kind, key: &str, reason: &str) -> Result<()> {
    eventually(reason, || {
        let events = lab.api()?.events(kind, key)?;
        ensure!(
            events.iter().any(|event| event["reason"] == reason),
            "{events:?}"
        );
        Ok(())
    })
}

/// An address at the start of the subnet of a node's first pod.
fn in_subnet_of(pod: &Pod, offset: u8) -> IpAddr {
    match pod.ips[0] {
        IpAddr::V4(ip) => Ipv4Addr::from_bits(ip.to_bits() & !0xff | u32::from(offset)).into(),
        other => other,
    }
}

fn has_overlay(host: &Host) -> Result<bool> {
    let ports = host.sh("ovs-vsctl --bare --columns=name list Port")?;
    let ours = ["br-ext", "ext", "int", "ext-vxlan"];
    Ok(ports.split_whitespace().any(|port| ours.contains(&port)))
}

fn sorted_lines(text: &str) -> Vec<String> {
    let mut lines = Vec::from_iter(text.lines().map(|line| line.trim().to_owned()));
    lines.sort();
    lines
}
