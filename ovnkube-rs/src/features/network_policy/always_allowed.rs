//! The ACLs for what no NetworkPolicy can forbid.

use smol_str::SmolStr;

use super::acl::{self, Verdict};
use crate::net::{Family, Masquerade, Subnet};
use crate::networks::NetworkRole;
use crate::objects::network_policy::Direction;
use crate::ovn::plan::Plan;
use crate::ovn::tables::{PortGroup, Switch};
use crate::topology::parts::add_meter;
use crate::topology::{Inputs, acls};

/// Allows a pod's call to itself through a Service, ARP and NDP.
pub(super) fn add_network_rows(plan: &mut Plan, inputs: Inputs) {
    let network = &inputs.config.network;
    if inputs.network.is_default() {
        let rate = inputs.config.policy.acl_logging_rate_limit;
        add_meter(plan, inputs.network, acls::METER, rate);
    }
    let group = inputs.network.cluster_port_group().hashed_name();
    let hairpin = acls::either(inputs.network.families().map(|family| {
        let source = network.masquerade_address(family, Masquerade::Hairpin);
        format!("{}.src == {source}", acls::ip(family))
    }));
    for direction in Direction::ALL {
        for (name, verdict, r#match) in [
            ("allow-hairpinning", Verdict::Allow, hairpin.as_str()),
            ("allow-neighbors", Verdict::AllowPacket, "arp || nd"),
        ] {
            // A secondary network has no Services, and anyone on a localnet could use that source.
            if r#match == hairpin && inputs.network.role == NetworkRole::Secondary {
                continue;
            }
            let identity = inputs
                .network
                .identity("NetpolDefault", name)
                .with("direction", direction.as_str());
            let acl = acl::new(&identity, direction, verdict, r#match);
            plan.add_to(PortGroup::acls(group.clone()), acl);
        }
    }
}

/// A node may always reach its own pods, as the kubelet's probes must.
pub(super) fn add_node_rows(plan: &mut Plan, inputs: Inputs, node: &SmolStr) {
    let Some((_, allocation)) = inputs
        .local_node(node)
        .filter(|_| inputs.network.is_default())
    else {
        return;
    };
    for address in allocation.subnets().map(Subnet::management_address) {
        let identity = inputs
            .network
            .identity("NetpolNode", node)
            .with("ip", address);
        let r#match = format!("{}.src=={address}", acls::ip(Family::of(address)));
        let acl = acl::new(&identity, Direction::Ingress, Verdict::Allow, &r#match);
        plan.add_to(Switch::acls(inputs.network.node_switch(node)), acl);
    }
}
