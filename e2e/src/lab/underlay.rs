//! The physical networks: each is a bridge in the host `underlay`, with a veth to every other host.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use ipnetwork::IpNetwork;

use super::{Datapath, Host, Lab, dhcp};

/// A NIC that every host has, and the network behind it.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Nic(u8);

pub(super) const ETH0: Nic = Nic(0);
pub(super) const ETH1: Nic = Nic(1);

impl Nic {
    pub fn device(self) -> String {
        format!("eth{}", self.0)
    }

    pub fn mac(self, host: &Host) -> Result<String> {
        Ok(format!("02:{}:00:00:00:{:02x}", 18 + self.0, number(host)?))
    }

    /// The other end of the host's veth, in `underlay`.
    fn switch_port(self, host: &Host) -> String {
        match self {
            ETH0 => host.name().to_owned(),
            Self(index) => format!("{}-eth{index}", host.name()),
        }
    }

    /// The IPv4 and the IPv6 address that end in the digits of `number`.
    pub fn networks(self, number: u8) -> Result<[IpNetwork; 2]> {
        let network = 18 + self.0;
        let v6: Ipv6Addr = format!("fd00:{network}::{number}").parse()?;
        Ok([
            IpNetwork::new(Ipv4Addr::new(172, network, 0, number).into(), 24)?,
            IpNetwork::new(v6.into(), 64)?,
        ])
    }
}

impl Lab {
    /// A host's addresses on the underlay, IPv4 first.
    pub fn addresses(&self, host: &Host) -> Result<Vec<IpAddr>> {
        Ok(networks(self, host, ETH0)?
            .iter()
            .map(IpNetwork::ip)
            .collect())
    }

    /// Boots `gw1` or `gw2`, a host beside the nodes that is no part of the cluster.
    pub fn add_outside_host(&self, name: &str) -> Result<Host> {
        let host = self.host(name);
        host.boot(false)?;
        plug_in(self, &host)?;
        Ok(host)
    }

    /// A host's addresses on `eth1`, IPv4 first.
    pub fn second_addresses(&self, host: &Host) -> Result<Vec<IpAddr>> {
        ensure!(
            self.options.second_nic,
            "the lab was started without --second-nic"
        );
        Ok(networks(self, host, ETH1)?
            .iter()
            .map(IpNetwork::ip)
            .collect())
    }

    /// Drops all that `host` sends or is sent. Its links keep their carrier, as behind a dead switch.
    pub fn cut_off(&self, host: &Host) -> Result<()> {
        self.set_switch_ports(host, |_| "nomaster".to_owned())
    }

    /// Undoes [`Lab::cut_off`].
    pub fn reconnect(&self, host: &Host) -> Result<()> {
        self.set_switch_ports(host, |Nic(index)| format!("master br{index}"))
    }

    fn set_switch_ports(&self, host: &Host, setting: impl Fn(Nic) -> String) -> Result<()> {
        let set = |&nic: &Nic| format!("ip link set {} {}\n", nic.switch_port(host), setting(nic));
        let script = String::from_iter(nics(self).iter().map(set));
        self.host("underlay").sh(&script).map(drop)
    }
}

fn nics(lab: &Lab) -> &'static [Nic] {
    match lab.options.second_nic {
        true => &[ETH0, ETH1],
        false => &[ETH0],
    }
}

/// Makes the bridges, and plugs in `ext` and `cp`.
pub(super) fn create(lab: &Lab) -> Result<()> {
    let mut script = "sysctl -eqw net.ipv6.conf.default.disable_ipv6=1 \
        net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=0"
        .to_owned();
    for Nic(index) in nics(lab) {
        script += &format!("\nip link add br{index} up type bridge mcast_snooping 0");
    }
    lab.host("underlay").sh(&script)?;
    plug_in(lab, &lab.host("ext"))?;
    plug_in(lab, &lab.host("cp"))
}

/// Gives `host` its NICs, with the addresses that it does not get by DHCP.
pub(super) fn plug_in(lab: &Lab, host: &Host) -> Result<()> {
    host.sh("
        sysctl -qw net.ipv6.conf.default.accept_dad=0 net.ipv6.conf.all.accept_dad=0
        ip link set lo up")?;
    if host.name() == "ext" {
        // `ext` is every host's default gateway, and forwards nowhere. These off-link addresses
        // stand for the internet.
        host.sh("ip address add 198.51.100.1/32 dev lo; ip address add 2001:db8::1/128 dev lo")?;
    }
    for &nic in nics(lab) {
        let (port, mac, mtu) = (nic.switch_port(host), nic.mac(host)?, lab.options.mtu);
        let (bridge, device) = (format!("br{}", nic.0), nic.device());
        // Create the veth from the machine's mount namespace, where both hosts' namespace files are
        // visible.
        lab.host("underlay").netns()?.sh(&format!(
            "ip link add {port} up mtu {mtu} master {bridge} type veth \
                peer name {device} mtu {mtu} address {mac} netns {}",
            host.netns()?.path().display(),
        ))?;
        if lab.options.datapath == Datapath::Userspace {
            // OVS reads frames from a packet socket, where offloaded checksums are still blank.
            host.sh(&format!("ethtool -K {device} tx off"))?;
        }
        configure(lab, host, nic, &device)?;
    }
    filter_sources(lab, host)
}

/// Removes the host's NICs. The kernel would do so only once nothing holds the host's namespace
/// open.
pub(super) fn unplug(lab: &Lab, host: &Host) -> Result<()> {
    for nic in nics(lab) {
        let port = nic.switch_port(host);
        let delete = format!("ip link delete {port} || ! ip link show {port}");
        lab.host("underlay").sh(&delete)?;
    }
    Ok(())
}

/// With `--anti-spoofing`, a node's `eth0` may use only its own addresses, and the two ranges that
/// tests give to load balancers.
pub(super) fn filter_sources(lab: &Lab, node: &Host) -> Result<()> {
    if !lab.options.anti_spoofing || !node.is_node() {
        return Ok(());
    }
    let (name, mac) = (node.name(), ETH0.mac(node)?);
    let [v4, v6] = both_networks(lab, node, ETH0)?.map(|network| network.ip());
    let rules = format!(
        "add table netdev {name}
        delete table netdev {name}
        table netdev {name} {{
            chain sources {{
                type filter hook ingress device {name} priority 0; policy drop;
                ether saddr != {mac} drop
                arp saddr ether {mac} arp saddr ip {v4} accept
                udp sport 68 udp dport 67 accept
                ip saddr {{ {v4}, 203.0.113.0/24 }} accept
                ip6 saddr {{ ::, fe80::/64, {v6}, 2001:db8:1::/64 }} accept
            }}
        }}"
    );
    let load = format!("echo '{rules}' | nft -f -");
    lab.host("underlay").sh(&load).map(drop)
}

/// Puts the static addresses of the host's `nic` on `device`, and those of `eth0` its default routes.
pub(super) fn configure(lab: &Lab, host: &Host, nic: Nic, device: &str) -> Result<()> {
    let mut script = vec![format!("ip link set {device} up")];
    let routers = lab.addresses(&lab.host("ext"))?;
    for (network, router) in networks(lab, host, nic)?.into_iter().zip(routers) {
        if nic == ETH0 && dhcp::is_leased(lab, host, network.ip()) {
            continue;
        }
        script.push(format!("ip address add {network} dev {device}"));
        if nic == ETH0 && network.ip() != router {
            script.push(format!(
                "ip route replace default via {router} dev {device}"
            ));
        }
    }
    host.sh(&script.join("\n")).map(drop)
}

/// The host's addresses in the lab's families, with their prefix lengths.
fn networks(lab: &Lab, host: &Host, nic: Nic) -> Result<Vec<IpNetwork>> {
    let [v4, v6] = both_networks(lab, host, nic)?;
    Ok(lab.options.families.pick(v4, v6))
}

fn both_networks(lab: &Lab, host: &Host, nic: Nic) -> Result<[IpNetwork; 2]> {
    let mut networks = nic.networks(number(host)?)?;
    if nic == ETH0
        && let Some(number) = dhcp::new_number(host)?
    {
        for (network, new) in networks.iter_mut().zip(nic.networks(number)?) {
            if dhcp::is_leased(lab, host, new.ip()) {
                *network = new;
            }
        }
    }
    Ok(networks)
}

/// The last digits of the host's MACs, and of its addresses unless it has been renumbered.
fn number(host: &Host) -> Result<u8> {
    let node = |name: &str| name.strip_prefix('n')?.parse::<u8>().ok()?.checked_add(10);
    match host.name() {
        "ext" => Ok(1),
        "cp" => Ok(2),
        "win" => Ok(3),
        "gw1" => Ok(4),
        "gw2" => Ok(5),
        name => node(name).with_context(|| format!("{name} has no address")),
    }
}
