//! The tier, priorities and actions of NetworkPolicy's ACLs.

use crate::networks::Identity;
use crate::objects::network_policy::Direction;
use crate::ovn::priorities::{NETWORK_POLICY_ALLOW, NETWORK_POLICY_DROP, TIER_NETWORK_POLICY};
use crate::ovn::tables::Acl;
use crate::topology::acls;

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
        tier: TIER_NETWORK_POLICY,
        priority,
        action,
        ..acls::new(identity, direction, r#match)
    }
}
