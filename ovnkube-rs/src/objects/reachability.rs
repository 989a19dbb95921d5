//! Whether a node answers the cluster manager's probes. This is measured, and stored nowhere.

use std::net::IpAddr;

use serde::Deserialize;
use smol_str::SmolStr;

use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;

/// Named after its node. A node has none until probes have shown it to be alive or dead.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct Reachability {
    pub key: ObjectKey,
    revision: Revision,
    pub is_alive: bool,
}

/// A node to probe.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ProbeTarget {
    pub node: SmolStr,
    /// The address of its management port, which is reached through the tunnel.
    pub management: Option<IpAddr>,
    /// Its InternalIP.
    pub direct: Option<IpAddr>,
}

kind! {
    Reachability, "Reachability", "internal.ovnkube-rs/v1", "reachabilities",

    const IS_CLUSTER_SCOPED: bool = true;

    fn source(_: &Config) -> Source {
        Source::ThisProcess
    }
}

impl Reachability {
    pub fn new(node: SmolStr, is_alive: bool) -> Self {
        Self {
            key: ObjectKey::cluster_scoped(node),
            revision: Revision::default(),
            is_alive,
        }
    }
}

#[derive(Deserialize)]
struct Wire {
    metadata: Meta,
    alive: bool,
}

impl From<Wire> for Reachability {
    fn from(wire: Wire) -> Self {
        Self::new(wire.metadata.name, wire.alive)
    }
}
