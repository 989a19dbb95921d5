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
    pub verdict: Verdict,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
pub(crate) struct Verdict {
    pub is_alive: bool,
    /// Whether the node is Ready, once that has not changed for a while.
    pub steady_readiness: Option<bool>,
}

/// A node to probe.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ProbeTarget {
    pub node: SmolStr,
    /// The address of its management port, which is reached through the tunnel.
    pub management: Option<IpAddr>,
    /// Its InternalIP.
    pub direct: Option<IpAddr>,
    pub is_ready: bool,
}

impl ProbeTarget {
    pub fn has_addresses_of(&self, other: &Self) -> bool {
        (self.management, self.direct) == (other.management, other.direct)
    }
}

kind! {
    Reachability, "Reachability", "internal.ovnkube-rs/v1", "reachabilities",

    const IS_CLUSTER_SCOPED: bool = true;
    const MAY_BE_IN_EFFECT: bool = false;

    fn source(_: &Config) -> Source {
        Source::ThisProcess
    }
}

impl Reachability {
    pub fn new(node: SmolStr, verdict: Verdict) -> Self {
        Self {
            key: ObjectKey::cluster_scoped(node),
            revision: Revision::default(),
            verdict,
        }
    }
}

#[derive(Deserialize)]
struct Wire {
    metadata: Meta,
    verdict: Verdict,
}

impl From<Wire> for Reachability {
    fn from(wire: Wire) -> Self {
        Self::new(wire.metadata.name, wire.verdict)
    }
}
