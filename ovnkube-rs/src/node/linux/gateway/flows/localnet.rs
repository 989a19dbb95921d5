//! Localnet networks that share the gateway bridge.
//!
//! Their patch ports need no flows of their own: what they send to the shared MAC counts as from the
//! outside, and the rest is switched, with or without a tag. The router's frames must be switched
//! too, since they would otherwise all go to the uplink.

use super::{CLASSIFY, FlowWriter, Ports};
use crate::node::linux::chassis::LOCALNET_PATCH_SUFFIX;
use crate::node::linux::ovs::Rows;

pub(in crate::node::linux::gateway) fn has_localnet(bridge: &str, rows: Rows) -> bool {
    let bridge = rows.bridge(bridge).into_iter();
    let mut interfaces = bridge.flat_map(|bridge| rows.interfaces_of(bridge));
    interfaces.any(|it| it.kind == "patch" && it.name.ends_with(LOCALNET_PATCH_SUFFIX))
}

/// The actions that send out an untagged frame of the router's. They must come last in a flow.
pub(super) fn to_outside(ports: Ports, tag: &str) -> String {
    match ports.has_localnet {
        // Switched as if the host had sent it, so that the bridge keeps the shared MAC on the host's
        // port. That port's VLAN is the gateway's.
        true => format!("load:{}->NXM_OF_IN_PORT[],NORMAL", ports.host),
        false => format!("{tag}output:{}", ports.uplink),
    }
}

impl FlowWriter<'_> {
    /// Frames for the shared MAC are not switched, so the bridge would not learn where a neighbour
    /// is, and would flood what is sent to it. The host gets these few frames twice.
    pub(super) fn learn_neighbours(&mut self) {
        if !self.bridge.ports.has_localnet {
            return;
        }
        let actions = format!("NORMAL,{}{},{}", self.untag, self.to_host, self.to_router);
        for (priority, kind) in [
            (13, "arp"),
            (602, "icmp6,icmp_type=135"),
            (602, "icmp6,icmp_type=136"),
        ] {
            let matches = format!("{},{kind}", self.from_outside);
            self.flows.add(CLASSIFY, priority, matches, &actions);
        }
    }

    /// The actions that send out a frame as it came from the router, with its tag.
    pub(super) fn forward_outside(&self) -> String {
        match self.bridge.ports.has_localnet {
            true => format!("{}{}", self.untag, self.to_outside),
            false => format!("output:{}", self.bridge.ports.uplink),
        }
    }
}
