//! The names that the controller, the agent and Go ovnkube must agree on, as the default network
//! has them. A planner takes its names from its network instead.

use smol_str::{SmolStr, format_smolstr};

use crate::objects::ObjectKey;

pub(crate) const CLUSTER_ROUTER: &str = "ovn_cluster_router";
pub(crate) const JOIN_SWITCH: &str = "join";
pub(crate) const TRANSIT_SWITCH: &str = "transit_switch";
/// The provider network that the gateway bridge is mapped to.
pub(crate) const PHYSICAL_NETWORK: &str = "physnet";

pub(crate) const CONTROL_PLANE_PROTECTION: &str = "ovnkube-default";

/// The load balancer group of every node switch and gateway router.
pub(crate) const CLUSTER_BALANCERS: &str = "clusterLBGroup";
/// The load balancer group of the node switches alone.
pub(crate) const SWITCH_BALANCERS: &str = "clusterSwitchLBGroup";
/// The load balancer group of the gateway routers alone.
pub(crate) const ROUTER_BALANCERS: &str = "clusterRouterLBGroup";
/// These two start the names of the groups that one node's switch and router have to themselves.
pub(crate) const NODE_SWITCH_BALANCERS: &str = "nodeSwitchLBGroup_";
pub(crate) const NODE_ROUTER_BALANCERS: &str = "nodeRouterLBGroup_";

/// External ids of a load balancer: the kind and the key of the object that it serves.
pub(crate) const KIND_KEY: &str = "k8s.ovn.org/kind";
pub(crate) const OWNER_KEY: &str = "k8s.ovn.org/owner";

/// External ids that tell which network a port or an address set is of.
pub(crate) const NETWORK_KEY: &str = "k8s.ovn.org/network";
pub(crate) const ROLE_KEY: &str = "k8s.ovn.org/role";
pub(crate) const ATTACHMENT_KEY: &str = "k8s.ovn.org/nad";
pub(crate) const CONTROLLER_KEY: &str = "k8s.ovn.org/owner-controller";

/// External ids by which Go ovnkube finds the rows of an object.
pub(crate) const OWNER_TYPE_KEY: &str = "k8s.ovn.org/owner-type";
pub(crate) const OWNER_NAME_KEY: &str = "k8s.ovn.org/name";

/// The namespace and name of the NetworkPolicy that exists only during a hand-back to Go ovnkube.
pub(crate) const HAND_BACK_MARKER: (&str, &str) = ("kube-system", "ovnkube-rs-hand-back");

/// Follows a network's name at the start of the id of each of its rows.
pub(crate) const CONTROLLER_SUFFIX: &str = "-network-controller";

/// A pod's logical port, and the `iface-id` of its OVS interface.
pub(crate) fn pod_port(pod: &ObjectKey) -> SmolStr {
    format_smolstr!("{}_{}", pod.namespace, pod.name)
}

pub(crate) fn management_port(node: &str) -> SmolStr {
    format_smolstr!("k8s-{node}")
}

/// The port through which a node reaches the hybrid overlay.
pub(crate) fn overlay_port(node: &str) -> SmolStr {
    format_smolstr!("int-{node}")
}

pub(crate) fn gateway_router(node: &str) -> SmolStr {
    format_smolstr!("GR_{node}")
}

pub(crate) fn external_switch(node: &str) -> SmolStr {
    format_smolstr!("ext_{node}")
}

/// The localnet port that joins a node's external switch to its gateway bridge.
#[cfg(target_os = "linux")]
pub(crate) fn localnet_port(bridge: &str, node: &str) -> SmolStr {
    format_smolstr!("{bridge}_{node}")
}

/// The two ends of the link between a router and a switch.
pub(crate) struct Link {
    pub router_port: SmolStr,
    pub switch_port: SmolStr,
}

impl Link {
    fn new(switch_letters: &str, suffix: &str) -> Self {
        Self {
            router_port: format_smolstr!("rto{switch_letters}-{suffix}"),
            switch_port: format_smolstr!("{switch_letters}tor-{suffix}"),
        }
    }

    /// From the cluster router to a node's switch.
    pub fn node(node: &str) -> Self {
        Self::new("s", node)
    }

    /// From a router to the join switch.
    pub fn join(router: &str) -> Self {
        Self::new("j", router)
    }

    /// From the cluster router to the transit switch, for one node.
    pub fn transit(node: &str) -> Self {
        Self::new("ts", node)
    }

    /// From a gateway router to its external switch.
    pub fn external(router: &str) -> Self {
        Self::new("e", router)
    }
}
