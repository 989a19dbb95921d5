//! Where the load balancers go that serve only some nodes.
//!
//! ovn-northd computes all logical flows again when a switch or a router loses a load balancer, even
//! by its deletion. It does not when a deleted load balancer leaves a group.

use smol_str::SmolStr;

use crate::networks::Network;
use crate::ovn::plan::Plan;
use crate::ovn::rows::SetKey;
use crate::ovn::tables::{LoadBalancerGroup, Router, Switch};
use crate::topology::Inputs;
use crate::topology::gateway::Gateway;

/// Where a node balances: its switch serves its pods, and its gateway router everyone else.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attachment {
    Switch,
    Router,
}

#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub(super) enum Holders {
    /// The switches and routers themselves. With few nodes a recompute is cheap, and Go ovnkube keeps
    /// these when it is given the cluster back, while it detaches groups that it does not know.
    #[default]
    Datapaths,
    /// The network's groups, in a zone that is one node.
    SharedGroups,
    /// Two groups for each node. ovn-northd's memory for one grows with the number of all switches
    /// and routers, so only the default network has them.
    OwnGroups,
}

impl Holders {
    pub fn of(inputs: Inputs) -> Self {
        let nodes = &inputs.index.local_nodes;
        if !inputs.ovn.follows_load_balancers() {
            Self::Datapaths
        } else if nodes.len() == 1 && nodes.contains(&*inputs.config.network.zone) {
            Self::SharedGroups
        } else if nodes.len() > Inputs::FEW_NODES && inputs.network.is_default() {
            Self::OwnGroups
        } else {
            Self::Datapaths
        }
    }

    pub fn set(self, network: &Network, node: &str, attachment: Attachment) -> SetKey {
        let group = match (self, attachment) {
            (Self::Datapaths, Attachment::Switch) => {
                return Switch::load_balancer(network.node_switch(node));
            }
            (Self::Datapaths, Attachment::Router) => {
                return Router::load_balancer(network.gateway_router(node));
            }
            (Self::SharedGroups, Attachment::Switch) => network.switch_balancers(),
            (Self::SharedGroups, Attachment::Router) => network.router_balancers(),
            (Self::OwnGroups, _) => own_group(network, node, attachment),
        };
        LoadBalancerGroup::load_balancer(group)
    }
}

fn own_group(network: &Network, node: &str, attachment: Attachment) -> SmolStr {
    match attachment {
        Attachment::Switch => network.node_switch_balancers(node),
        Attachment::Router => network.node_router_balancers(node),
    }
}

pub(super) fn add_own_groups(plan: &mut Plan, inputs: Inputs, node: &str) {
    let group = |attachment| LoadBalancerGroup {
        name: own_group(inputs.network, node, attachment),
    };
    let switch = Switch::load_balancer_group(inputs.network.node_switch(node));
    plan.add_to(switch, group(Attachment::Switch));
    if let Some(gateway) = Gateway::of(inputs, node) {
        let router = Router::load_balancer_group(gateway.router());
        plan.add_to(router, group(Attachment::Router));
    }
}
