//! EgressIP and EgressService where the host does the SNAT, with real packets. The outside host
//! records the source of every packet that reaches it.
//!
//! `n1` is in shared mode, and `n2` in local mode with no uplink in its bridge. Both have a second
//! NIC with a strict `rp_filter`, and a firewall that drops what is forwarded and masquerades the rest.

mod addresses;
mod outside;
mod services;

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::lab::{Lab, Options, Uplink};
use ovnkube_e2e::objects::app;
use ovnkube_e2e::{Kind, eventually, members};
use serde_json::json;

use self::outside::Outside;

/// The link that has a node's addresses on the second network.
const SECOND_LINK: &str = "br-tunnel";

#[test]
fn selected_pods_leave_the_host_with_their_address_or_not_at_all() -> Result<()> {
    let flags = [
        "--enable-egress-ip",
        "--enable-egress-service",
        // Addresses move only when a test moves them.
        "--egressip-reachability-total-timeout=0",
        "n2:--gateway-mode=local",
    ];
    let lab = Lab::start(Options {
        kubelets: false,
        uplink: Uplink::Nic,
        second_nic: true,
        tunnel_bridge: true,
        flags: flags.map(str::to_owned).into(),
        ..Options::default()
    })?;
    run(&lab).inspect_err(|_| lab.show_logs())
}

fn run(lab: &Lab) -> Result<()> {
    (lab.api()?).install_crds(&[Kind::EGRESS_IP, Kind::EGRESS_SERVICE])?;
    for node in lab.nodes() {
        node.wait_for_agent()?;
        node.sh(&format!(
            "ip route add default via 172.19.0.1 dev {SECOND_LINK} metric 5000
             ip route add default via fd00:19::1 dev {SECOND_LINK} metric 5000
             sysctl -qw net.ipv4.conf.{SECOND_LINK}.rp_filter=1
             nft 'add table inet firewall
                add chain inet firewall forward {{ type filter hook forward priority 0; policy drop; }}
                add chain inet firewall nat {{ type nat hook postrouting priority 100; }}
                add rule inet firewall nat iifname ovn-k8s-mp0 masquerade'"
        ))?;
    }
    // The userspace datapath reads only a copy of each frame, and the host must not get the original.
    eventually("both of n1's bridges to hide their uplinks", || {
        let filter = "nft list table netdev ovnkube-rs-uplinks";
        (lab.host("n1")).sh(&format!("{filter} | grep eth0 && {filter} | grep eth1"))
    })?;
    let outside = Outside::start(lab)?;
    services::run(lab, &outside).context("EgressService")?;
    addresses::run(lab, &outside).context("EgressIP")
}

/// An IPv4 and an IPv6 address on the first or the second network, which end in these digits.
fn on_network(index: u8, last: u8) -> Result<Vec<IpAddr>> {
    let network = 18 + index;
    let texts = [
        format!("172.{network}.0.{last}"),
        format!("fd00:{network}::{last}"),
    ];
    texts.iter().map(|text| Ok(text.parse()?)).collect()
}

/// Creates the EgressIP `name`, for the pods that are labelled `app=NAME`.
fn create_egress_ip(lab: &Lab, name: &str, addresses: &[IpAddr]) -> Result<()> {
    let spec = json!({"egressIPs": addresses, "namespaceSelector": {}, "podSelector": app(name)});
    lab.api()?.put_spec(Kind::EGRESS_IP, name, spec).map(drop)
}

/// Lets only `chosen` hold addresses, and waits until it alone has those of every EgressIP.
fn assign_to(lab: &Lab, chosen: Option<&str>) -> Result<()> {
    let api = lab.api()?;
    for node in lab.nodes() {
        let value = (Some(node.name()) == chosen).then_some("");
        let labels = json!({"metadata": {"labels": {"k8s.ovn.org/egress-assignable": value}}});
        api.patch(Kind::NODE, node.name(), &labels)?;
    }
    eventually(&format!("the addresses to go to {chosen:?}"), || {
        for object in api.list(Kind::EGRESS_IP)? {
            let items = members(&object["status"]["items"]).iter();
            let holders = Vec::from_iter(items.map(|item| item["node"].as_str()));
            ensure!(holders == vec![chosen; chosen.map_or(0, |_| 2)], "{object}");
            for node in lab.nodes().iter().filter(|it| Some(it.name()) != chosen) {
                let listing = node.sh("ip -brief address")?;
                for address in members(&object["spec"]["egressIPs"])
                    .iter()
                    .filter_map(|it| it.as_str())
                {
                    ensure!(!listing.contains(&format!("{address}/")), "{listing}");
                }
            }
        }
        Ok(())
    })
}
