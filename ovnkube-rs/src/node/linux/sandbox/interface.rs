//! One interface of a sandbox, as ADD is to make it.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use ovnkube_cni::{Reply, Sandbox};
use smol_str::SmolStr;

use super::veth;
use crate::net::{Family, Mac, Subnet};
use crate::node::linux::netlink::Route;
use crate::node::pods::Pod;
use crate::objects::annotations::{PodNetwork, PodRoute};
use crate::ovn::names;

/// The pod's interface on its primary user-defined network.
pub(super) const PRIMARY_INTERFACE: &str = "ovn-udn1";

#[derive(Clone)]
pub(super) struct PodInterface {
    /// The call, with this interface's name, network and bandwidth.
    pub sandbox: Sandbox,
    pub logical_port: SmolStr,
    /// The attachment key. The default network's interface has none.
    pub key: Option<SmolStr>,
    pub mac: Mac,
    pub addresses: Vec<IpNetwork>,
    pub gateways: Vec<IpAddr>,
    pub routes: Vec<PodRoute>,
    pub mtu: u32,
    /// Whether `mtu` is the node's pod MTU, and so changes with it.
    pub follows_node_mtu: bool,
    /// On a localnet, the OVS port by which its frames leave OVN.
    pub patch_port: Option<String>,
}

impl PodInterface {
    pub fn on_default_network(
        sandbox: &Sandbox,
        pod: &Pod,
        network: &PodNetwork,
        mtu: u32,
    ) -> Self {
        Self {
            sandbox: sandbox.clone(),
            logical_port: names::pod_port(&pod.key),
            key: None,
            mac: network.mac,
            addresses: network.addresses.clone(),
            gateways: network.gateways.clone(),
            routes: network.routes.clone(),
            mtu,
            follows_node_mtu: true,
            patch_port: None,
        }
    }

    /// Its name inside the pod.
    pub fn name(&self) -> &str {
        &self.sandbox.attachment.interface
    }

    /// The name of the veth's host end, and of the OVS port.
    pub fn host_name(&self) -> String {
        veth::name(&self.sandbox.attachment)
    }

    /// Its routes, the default ones last, as a destination and a next hop.
    pub fn all_routes(&self) -> impl Iterator<Item = (IpNetwork, Option<IpAddr>)> {
        let listed = self.routes.iter().map(|it| (it.destination, it.next_hop));
        let gateways = self.gateways.iter();
        listed.chain(gateways.map(|ip| (Route::default_destination(Family::of(*ip)), Some(*ip))))
    }

    pub fn add_to(&self, reply: &mut Reply) {
        let addresses = self.addresses.iter().map(|address| {
            let mut gateways = self.gateways.iter().copied();
            (
                *address,
                gateways.find(|ip| Family::of(*ip) == address.family()),
            )
        });
        reply.host_interface(&self.host_name());
        reply.sandbox_interface(&self.sandbox, &self.mac.to_string(), self.mtu, addresses);
        (self.all_routes()).for_each(|(destination, hop)| reply.route(destination, hop));
    }
}
