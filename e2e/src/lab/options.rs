//! What can differ between two labs.

use anyhow::{Result, ensure};
use clap::{ArgAction, Parser, ValueEnum};
use serde::{Deserialize, Serialize};

use crate::Families;

/// How to build a lab. These are also the flags of `lab up`.
#[derive(Clone, Debug, PartialEq, Parser, Serialize, Deserialize)]
pub struct Options {
    /// The IP families of pods, Services and the underlay
    #[arg(long, value_enum, default_value_t)]
    pub families: Families,
    /// How many nodes to start
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=100))]
    pub nodes: u8,
    /// Make each node a zone, with OVN databases of its own; also if $OVNKUBE_LAB_ZONES is set
    #[arg(long, default_value_t = std::env::var_os("OVNKUBE_LAB_ZONES").is_some())]
    pub zones: bool,
    /// The datapath of Open vSwitch; $OVNKUBE_DATAPATH gives the default
    #[arg(long, value_enum, default_value = default_datapath())]
    pub datapath: Datapath,
    /// Where a node's address is when its agent first starts
    #[arg(long, value_enum, default_value_t)]
    pub uplink: Uplink,
    /// The MTU of the underlay
    #[arg(long, default_value_t = 1500)]
    pub mtu: u16,
    /// Drop each frame that a node sends from another MAC or address than its own, as clouds do
    #[arg(long)]
    pub anti_spoofing: bool,
    /// Give every host an eth1, on a second network
    #[arg(long)]
    #[serde(default)]
    pub second_nic: bool,
    /// Tunnel from the OVS bridge br-tunnel, around eth1, so that the userspace datapath can leave eth0 alone
    #[arg(long, requires = "second_nic")]
    #[serde(default)]
    pub tunnel_bridge: bool,
    /// Have the nodes lease their addresses of these families from a DHCP server on ext
    #[arg(long, value_enum, value_name = "FAMILIES", num_args = 0..=1, default_missing_value = "v4")]
    #[serde(default)]
    pub dhcp: Option<Families>,
    /// How long a lease lasts. One under 120 lasts 120, but in IPv4 is renewed as often as asked
    #[arg(long, value_name = "SECONDS", default_value_t = 3600, value_parser = clap::value_parser!(u32).range(6..))]
    #[serde(default)]
    pub dhcp_lease: u32,
    /// Run no cluster DNS. There is none without kubelets or a gateway either
    #[arg(long = "no-dns", action = ArgAction::SetFalse)]
    #[serde(default)]
    pub dns: bool,
    /// The gateway mode of ovnkube-rs, which also gets --nodeport; empty for neither
    #[arg(long, default_value = "shared")]
    pub gateway_mode: String,
    /// One more flag for every ovnkube-rs, or for that of HOST. It replaces the lab's own of that name
    #[arg(long = "flag", value_name = "[HOST:]FLAG", allow_hyphen_values = true)]
    pub flags: Vec<String>,
    /// Run no kubelet, containerd or scheduler: pods are then bare network namespaces
    #[arg(long = "no-kubelets", action = ArgAction::SetFalse)]
    pub kubelets: bool,
    /// Do not start ovnkube-rs, so that it can be installed some other way
    #[arg(long = "no-product", action = ArgAction::SetFalse)]
    pub product: bool,
    /// Do not start OVN and Open vSwitch either, which leaves them to the chart
    #[arg(long = "no-ovn", action = ArgAction::SetFalse, requires = "product")]
    pub ovn: bool,
}

/// As `lab up` with no flags, but without cluster DNS, which few tests need.
impl Default for Options {
    fn default() -> Self {
        Self::parse_from(["lab", "--no-dns"])
    }
}

impl Options {
    /// The extra flags of ovnkube-rs on `host`. Its own come last, where they win.
    pub(super) fn flags_of(&self, host: &str) -> Vec<&str> {
        let scoped = |wanted| {
            let flags = self.flags.iter().map(|flag| split_host(flag));
            flags.filter_map(move |(host, flag)| (host == wanted).then_some(flag))
        };
        scoped(None).chain(scoped(Some(host))).collect()
    }

    pub(super) fn validate(&self) -> Result<()> {
        for host in self.flags.iter().filter_map(|flag| split_host(flag).0) {
            // A node above `nodes` may be added later.
            let is_node = (1..=100).any(|number| host == format!("n{number}"));
            ensure!(
                is_node || host == "cp",
                "--flag names the host {host}, but ovnkube-rs runs on cp, n1, n2 and so on"
            );
        }
        let shared =
            |dhcp| [dhcp, self.families].contains(&Families::Dual) || dhcp == self.families;
        ensure!(
            self.dhcp.is_none_or(shared),
            "--dhcp names no family that --families has"
        );
        Ok(())
    }
}

/// Splits `n1:--flag`. A colon in a flag's value names no host.
fn split_host(text: &str) -> (Option<&str>, &str) {
    match text.split_once(':') {
        Some((host, flag)) if !host.starts_with('-') && flag.starts_with('-') => (Some(host), flag),
        _ => (None, text),
    }
}

fn default_datapath() -> String {
    let chosen = std::env::var("OVNKUBE_DATAPATH").ok();
    (chosen.filter(|name| !name.is_empty())).unwrap_or_else(|| "userspace".into())
}

/// A datapath of Open vSwitch.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Datapath {
    /// In ovs-vswitchd, which needs no kernel module
    #[default]
    Userspace,
    /// In the openvswitch module, as on real clusters
    Kernel,
}

/// The interface that holds a node's address.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
pub enum Uplink {
    /// The OVS bridge br-ex, of which eth0 is a port
    #[default]
    Bridge,
    /// A plain eth0
    Nic,
}
