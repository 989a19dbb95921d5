//! The form that all policy rows share: identities, priorities, and pieces of a match.

use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use crate::net::Family;
use crate::objects::network_policy::Direction;
use crate::ovn::names;
use crate::ovn::rows::Map;
use crate::ovn::tables::Acl;

pub(super) const METER: &str = "acl-logging";
/// Tier 1 is kept for admin policies, and tier 3 for their baseline.
const TIER: i64 = 2;
const LONGEST_NAME: usize = 63;

/// A row's external ids, in Go ovnkube's form.
#[derive(Clone)]
pub(super) struct Identity {
    id: String,
    keys: Map,
}

impl Identity {
    pub fn new(kind: &str, name: impl ToSmolStr) -> Self {
        let name = name.to_smolstr();
        Self {
            id: names::row_id(kind, [name.as_str()]).into(),
            keys: Map::of("k8s.ovn.org/owner-controller", names::CONTROLLER)
                .with("k8s.ovn.org/owner-type", kind)
                .with("k8s.ovn.org/name", name),
        }
    }

    pub fn with(self, key: &str, value: impl ToSmolStr) -> Self {
        let value = value.to_smolstr();
        Self {
            id: format!("{}:{value}", self.id),
            keys: self.keys.with(key, value),
        }
    }

    pub fn external_ids(&self) -> Map {
        self.keys.clone().with(crate::ovn::rows::ID_TAG, &self.id)
    }

    /// Go ovnkube's name for a group: the 64-bit FNV-1a hash of its id.
    pub fn hashed_name(&self) -> SmolStr {
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        format_smolstr!("a{}", self.id.bytes().fold(0xcbf2_9ce4_8422_2325, step))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Verdict {
    /// The connection, with its replies.
    Allow,
    AllowPacket,
    Drop,
}

pub(super) fn new(
    identity: &Identity,
    direction: Direction,
    verdict: Verdict,
    r#match: &str,
) -> Acl {
    let (action, priority) = match verdict {
        Verdict::Allow => ("allow-related", 1001),
        Verdict::AllowPacket => ("allow", 1001),
        Verdict::Drop => ("drop", 1000),
    };
    Acl {
        direction: direction.pick("to-lport", "from-lport"),
        tier: TIER,
        priority,
        r#match: r#match.into(),
        action,
        meter: Some(METER),
        // Egress is judged on the backend that a Service chose.
        options: Map::default().with_some("apply-after-lb", direction.pick(None, Some(true))),
        external_ids: identity.external_ids(),
        ..Acl::default()
    }
}

/// `name` is only a label for the log, so it may be cut.
pub(super) fn logged(acl: Acl, name: &str, severity: Option<&'static str>) -> Acl {
    Acl {
        name: Some(name[..name.floor_char_boundary(LONGEST_NAME)].into()),
        log: severity.is_some(),
        severity,
        ..acl
    }
}

pub(super) fn subjects(direction: Direction, port_group: &str) -> String {
    format!("{} == @{port_group}", direction.pick("outport", "inport"))
}

pub(super) fn ip(family: Family) -> &'static str {
    family.pick("ip4", "ip6")
}

/// Matches what any of `terms` does; empty if there are none.
pub(super) fn either(terms: impl IntoIterator<Item = String>) -> String {
    let terms = Vec::from_iter(terms);
    match terms.len() {
        0 | 1 => terms.concat(),
        _ => format!("({})", terms.join(" || ")),
    }
}
