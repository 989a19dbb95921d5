//! Where a node stands, as this controller sees it. Central mode is the case where every node with a
//! switch is local.

use crate::config::Config;
use crate::objects::Node;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Placement {
    /// In this controller's zone: its switch is ours to build, and its pods ours to address.
    Local,
    /// In another zone, or in none yet.
    #[default]
    Remote,
    /// It has no switch and is in no zone. Every other node reaches it over VXLAN.
    Hybrid,
    /// Something else gives it a network.
    Unmanaged,
}

impl Placement {
    pub fn of(node: &Node, config: &Config) -> Self {
        let (network, hybrid) = (&config.network, &config.hybrid);
        let switchless = hybrid.switchless.as_ref();
        let switchless = switchless.is_some_and(|selector| selector.matches(&node.labels));
        // Until its agent names a zone a node is nobody's, or two controllers could address its pods.
        let in_zone = !network.interconnect || node.zone.as_ref() == Some(&network.zone);
        if switchless && !hybrid.joins_switchless {
            Self::Unmanaged
        } else if switchless || node.runs_windows() {
            Self::Hybrid
        } else if config.roles.duties.programs_zone && in_zone {
            Self::Local
        } else {
            Self::Remote
        }
    }

    /// Whether it has a switch in some zone.
    pub fn has_switch(self) -> bool {
        matches!(self, Self::Local | Self::Remote)
    }

    /// Whether this controller gives the node's pods their addresses.
    pub fn addresses_pods(self, config: &Config) -> bool {
        self == Self::Local || (self == Self::Hybrid && config.roles.duties.manages_cluster)
    }
}
