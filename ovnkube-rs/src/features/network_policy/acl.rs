//! The form that all policy rows share: actions, logging, and pieces of a match.

use crate::net::Family;
use crate::networks::Identity;
use crate::objects::network_policy::Direction;
use crate::ovn::priorities::{NETWORK_POLICY_ALLOW, NETWORK_POLICY_DROP, TIER_NETWORK_POLICY};
use crate::ovn::rows::Map;
use crate::ovn::tables::Acl;

pub(super) const METER: &str = "acl-logging";
const LONGEST_NAME: usize = 63;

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
        Verdict::Allow => ("allow-related", NETWORK_POLICY_ALLOW),
        Verdict::AllowPacket => ("allow", NETWORK_POLICY_ALLOW),
        Verdict::Drop => ("drop", NETWORK_POLICY_DROP),
    };
    Acl {
        direction: direction.pick("to-lport", "from-lport"),
        tier: TIER_NETWORK_POLICY,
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
