//! This node's pods as Open vSwitch knows them, so that a watcher needs no API server.

use std::net::IpAddr;

use foldhash::HashMap;
use ipnetwork::IpNetwork;
use smol_str::{SmolStr, format_smolstr};

use crate::config::Config;
use crate::net::{Family, Masquerade};
use crate::node::linux::ovs::{INTEGRATION_BRIDGE, Rows};
use crate::ovn::names::NETWORK_KEY;

/// Each pod is named `NAMESPACE/NAME`.
#[derive(Default)]
pub(super) struct LocalPods {
    pub by_address: HashMap<IpAddr, SmolStr>,
    /// By the conntrack zone in which OVN applies the pod's policies.
    pub by_zone: HashMap<u16, SmolStr>,
    pub hairpin_sources: Vec<IpAddr>,
}

impl LocalPods {
    pub fn of(rows: Rows, config: &Config) -> Self {
        let hairpin = |family| (config.network).masquerade_address(family, Masquerade::Hairpin);
        let mut pods = Self {
            hairpin_sources: Family::ALL.map(hairpin).into(),
            ..Self::default()
        };
        let Some(bridge) = rows.bridge(INTEGRATION_BRIDGE) else {
            return pods;
        };
        for interface in rows.interfaces_of(bridge) {
            let ids = interface.id("iface-id").zip(interface.id("ip_addresses"));
            // The addresses of other networks are not unique.
            let Some((port, addresses)) = ids.filter(|_| interface.id(NETWORK_KEY).is_none())
            else {
                continue;
            };
            let Some((namespace, name)) = port.split_once('_') else {
                continue;
            };
            let pod = format_smolstr!("{namespace}/{name}");
            let addresses = addresses.split(',').flat_map(str::parse::<IpNetwork>);
            (pods.by_address).extend(addresses.map(|it| (it.ip(), pod.clone())));
            let zone = bridge.external_ids.get(&format!("ct-zone-{port}"));
            (pods.by_zone).extend(zone.and_then(|it| Some((it.parse().ok()?, pod))));
        }
        pods
    }

    pub fn at(&self, address: IpAddr) -> Option<SmolStr> {
        self.by_address.get(&address).cloned()
    }
}
