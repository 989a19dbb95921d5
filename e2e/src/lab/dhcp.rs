//! dnsmasq on `ext`, which reserves an address for each node, and dhcpcd on the nodes.

use std::fs;
use std::net::IpAddr;

use anyhow::{Result, ensure};

use super::underlay::{self, ETH0};
use super::{Host, Lab, Uplink, kubernetes};
use crate::Families;

const SERVER: &str = "dnsmasq";
pub(super) const CLIENT: &str = "dhcpcd";
const LEASES: &str = "/var/lib/dnsmasq.leases";
/// The file in a renumbered node's folder that holds the last number of its addresses.
const NUMBER: &str = "number";
/// dnsmasq grants no shorter lease, in seconds.
const SHORTEST_LEASE: u32 = 120;

/// Whether the host gets its `eth0` address of the family of `ip` by DHCP.
pub(super) fn is_leased(lab: &Lab, host: &Host, ip: IpAddr) -> bool {
    let covers = |families: Families| families.pick(ip.is_ipv4(), ip.is_ipv6()).contains(&true);
    host.is_node() && covers(lab.options.families) && lab.options.dhcp.is_some_and(covers)
}

/// The number that [`Lab::renumber`] last gave the host.
pub(super) fn new_number(host: &Host) -> Result<Option<u8>> {
    let file = host.dir().join(NUMBER);
    file.exists()
        .then(|| Ok(fs::read_to_string(file)?.parse()?))
        .transpose()
}

/// Reserves the node's addresses, starts its client, and waits until it has them.
pub(super) fn start_on_node(lab: &Lab, node: &Host) -> Result<()> {
    let leased = leased_addresses(lab, node)?;
    let family = match leased.as_slice() {
        [] => return Ok(()),
        [IpAddr::V4(_)] => "ipv4only",
        [IpAddr::V6(_)] => "ipv6only",
        _ => "",
    };
    restart_server(lab)?;
    // A host has no udev, and no hook is wanted. The delays and ARP probes would only cost time.
    let config = format!("nodev\nscript /bin/true\nnodelay\nnoarp\nnoipv4ll\n{family}\n");
    fs::write(node.path("/etc/dhcpcd.conf")?, config)?;
    let bridged = lab.options.ovn && lab.options.uplink == Uplink::Bridge;
    let device = if bridged { "br-ex" } else { "eth0" };
    node.daemon(CLIENT)
        .create([CLIENT, "--nobackground", "--manager", device])?;
    wait_for_lease(lab, node)
}

impl Lab {
    /// Has the DHCP server give `node` addresses that end in `number`, and waits until it has them.
    /// Its static addresses and its MAC stay. Its kubelet is restarted with the new addresses.
    pub fn renumber(&self, node: &Host, number: u8) -> Result<()> {
        ensure!(
            node.dir().exists() && !leased_addresses(self, node)?.is_empty(),
            "{} holds no lease: only the nodes of a lab with --dhcp can be renumbered",
            node.name()
        );
        ensure!(
            (4..=254).contains(&number),
            "the number must be from 4 to 254"
        );
        let wanted = ETH0.networks(number)?.map(|network| network.ip());
        for other in self.nodes() {
            let taken = self.addresses(&other)?.iter().any(|ip| wanted.contains(ip));
            ensure!(
                !taken || other.name() == node.name(),
                "{} has the number {number}",
                other.name()
            );
        }
        let old_v6 = leased_addresses(self, node)?
            .into_iter()
            .find(IpAddr::is_ipv6);
        fs::write(node.dir().join(NUMBER), number.to_string())?;
        underlay::filter_sources(self, node)?;
        if let Some(old) = old_v6 {
            // dnsmasq would renew the old IPv6 lease for ever, so both ends must forget it.
            let ext = self.host("ext");
            node.daemon(CLIENT).stop()?;
            node.sh("rm -f /var/lib/dhcpcd/*.lease6")?;
            ext.daemon(SERVER).kill()?;
            ext.sh(&format!("sed -i '/ {old} /d' {LEASES}"))?;
            restart_server(self)?;
            node.daemon(CLIENT).restart()?;
        } else {
            restart_server(self)?;
            node.sh("dhcpcd --renew")?;
        }
        wait_for_lease(self, node)?;
        kubernetes::follow_addresses(self, node)
    }
}

pub(super) fn wait_for_lease(lab: &Lab, node: &Host) -> Result<()> {
    leased_addresses(lab, node)?.iter().try_for_each(|ip| {
        let family = if ip.is_ipv4() { "-4" } else { "-6" };
        let script = format!(
            "ip -oneline address show to {ip} | grep .; ip {family} route show default | grep ."
        );
        let what = format!("{} to lease {ip}", node.name());
        lab.wait_until(&what, || node.sh(&script).map(drop))
    })
}

fn leased_addresses(lab: &Lab, node: &Host) -> Result<Vec<IpAddr>> {
    let mut addresses = lab.addresses(node)?;
    addresses.retain(|&ip| is_leased(lab, node, ip));
    Ok(addresses)
}

/// Starts the server with a reservation for every node. It keeps its leases in a file.
fn restart_server(lab: &Lab) -> Result<()> {
    let asked = lab.options.dhcp_lease;
    let (lease, renew, rebind) = (asked.max(SHORTEST_LEASE), asked / 2, asked - asked / 4);
    let mut config = format!(
        "keep-in-foreground\nlog-facility=-\npid-file\nuser=root\ngroup=root\n\
         port=0\ninterface=eth0\nno-ping\ndhcp-authoritative\n\
         dhcp-leasefile={LEASES}\n\
         dhcp-option=option:T1,{renew}\ndhcp-option=option:T2,{rebind}\n"
    );
    for ip in leased_addresses(lab, &lab.host("n1"))? {
        config += &match ip {
            IpAddr::V4(_) => format!("dhcp-range=172.18.0.0,static,{lease}\n"),
            IpAddr::V6(_) => format!("dhcp-range=fd00:18::,static,64,{lease}\nenable-ra\n"),
        };
    }
    for node in lab.nodes() {
        config += &format!("dhcp-host={}", ETH0.mac(&node)?);
        for ip in leased_addresses(lab, &node)? {
            config += &match ip {
                IpAddr::V4(ip) => format!(",{ip}"),
                IpAddr::V6(ip) => format!(",[{ip}]"),
            };
        }
        config += "\n";
    }
    let ext = lab.host("ext");
    fs::write(ext.path("/etc/dnsmasq.conf")?, config)?;
    let server = ext.daemon(SERVER);
    server.kill()?;
    let before = server.log().unwrap_or_default().len();
    server.create([SERVER, "--conf-file=/etc/dnsmasq.conf"])?;
    // Wait until the server listens, since a client whose first request is lost waits four seconds.
    lab.wait_until("the DHCP server", || {
        ensure!(server.log()?.split_off(before).contains("started"));
        Ok(())
    })
}
