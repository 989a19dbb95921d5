//! Which egress addresses a node can hold, and by which path their traffic leaves it. The cluster
//! manager, the zones and the agents must agree on this.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::Deserialize;

use super::Node;

/// Whatever its value, this label lets a node hold egress addresses.
pub(crate) const ASSIGNABLE_LABEL: &str = "k8s.ovn.org/egress-assignable";

/// The networks of a node that has [`ASSIGNABLE_LABEL`]. A malformed annotation gives none.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct EgressNetworks {
    /// From `node-primary-ifaddr` and `host-cidrs`.
    pub subnets: Vec<IpNetwork>,
    /// From `cloud.network.openshift.io/egress-ipconfig`.
    pub cloud: Option<CloudInterface>,
}

/// The interface to which a cloud can route more addresses.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(crate) struct CloudInterface {
    /// Its subnet in each family.
    pub ifaddr: BTreeMap<String, IpNetwork>,
    pub capacity: Capacity,
}

/// How many more addresses the interface can take, of each family and in all. `None` is no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
pub(crate) struct Capacity {
    pub ipv4: Option<usize>,
    pub ipv6: Option<usize>,
    pub ip: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum EgressPath {
    /// The gateway router does the SNAT, and the packet leaves by the bridge's uplink.
    Router,
    /// The packet goes to the management port, and the host does the SNAT and the routing.
    Host,
}

impl EgressNetworks {
    pub(super) fn read(primary: Option<&str>, host_cidrs: &str, cloud: Option<&str>) -> Self {
        let primary = primary.and_then(|it| serde_json::from_str(it).ok());
        let primary: BTreeMap<String, IpNetwork> = primary.unwrap_or_default();
        let others: Vec<IpNetwork> = serde_json::from_str(host_cidrs).unwrap_or_default();
        let cloud = cloud.and_then(|it| serde_json::from_str::<Vec<CloudInterface>>(it).ok());
        Self {
            subnets: primary.into_values().chain(others).collect(),
            cloud: cloud.and_then(|interfaces| interfaces.into_iter().next()),
        }
    }
}

impl Node {
    /// The subnet in which it could hold `address`; `None` also if it lacks the label.
    pub fn egress_subnet(&self, address: IpAddr) -> Option<IpNetwork> {
        let EgressNetworks { subnets, cloud } = self.egress_networks.as_deref()?;
        let candidates = match cloud {
            Some(interface) => Vec::from_iter(interface.ifaddr.values()),
            None => Vec::from_iter(subnets),
        };
        let holding = candidates.into_iter().filter(|it| it.contains(address));
        holding.max_by_key(|it| it.prefix()).copied()
    }

    /// `None` if it cannot hold `address`.
    pub fn egress_path(&self, address: IpAddr) -> Option<EgressPath> {
        let subnet = self.egress_subnet(address)?;
        let mut uplink = self
            .gateway_config()
            .into_iter()
            .flat_map(|it| &it.addresses);
        Some(match uplink.any(|it| subnet.contains(it.ip())) {
            true => EgressPath::Router,
            false => EgressPath::Host,
        })
    }
}
