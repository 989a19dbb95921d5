//! HCN's ACL policies. The lowest priority is tried first, and the first match decides.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::addresses::Addresses;
use super::allowed::{Allowed, Ports, PortsByPeers};
use crate::net::Protocol;
use crate::node::windows_plan::schema::{Policy, protocol_number};
use crate::objects::limit::Limit;
use crate::objects::network_policy::Direction;

const POLICY_TYPE: &str = "ACL";
const FIRST_PRIORITY: u16 = 1000;
const SCTP: u32 = 132;
/// How Windows may show a rule that was given no protocol.
const ANY_PROTOCOL: &str = "256";
/// Microsoft advises no more than a few thousand addresses or ports in one ACL.
const ENTRIES_IN_AN_ACL: usize = 4000;
static ALLOWING_ACLS: Limit = Limit {
    most: 1000,
    what: "ACLs",
};
static ENTRIES: Limit = Limit {
    most: 100_000,
    what: "CIDRs and port ranges",
};

/// An empty field matches anything.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(in crate::node) struct Acl {
    rule_type: String,
    direction: String,
    action: String,
    #[serde(skip_serializing_if = "is_zero")]
    priority: u16,
    #[serde(skip_serializing_if = "String::is_empty")]
    protocols: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    remote_addresses: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    local_ports: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    remote_ports: String,
}

fn is_zero(priority: &u16) -> bool {
    *priority == 0
}

impl Acl {
    /// The ACLs among an endpoint's policies. One that cannot be read equals none of ours.
    pub fn among(policies: &[Policy]) -> Vec<Self> {
        let acls = policies.iter().filter(|it| it.r#type == POLICY_TYPE);
        let read = |policy: &Policy| {
            let mut acl = Self::deserialize(&policy.settings).unwrap_or_default();
            if acl.protocols == ANY_PROTOCOL {
                acl.protocols.clear();
            }
            acl
        };
        acls.map(read).collect()
    }

    pub(super) fn allow(direction: Direction) -> Self {
        Self {
            rule_type: "Switch".to_owned(),
            direction: direction.pick("In", "Out").to_owned(),
            action: "Allow".to_owned(),
            ..Self::default()
        }
    }

    fn block(direction: Direction) -> Self {
        Self {
            action: "Block".to_owned(),
            ..Self::allow(direction)
        }
    }

    /// `cidrs` must not be empty, since that would match every address.
    pub(super) fn with_addresses(mut self, cidrs: &[String]) -> Self {
        if cidrs != ["0.0.0.0/0"] {
            self.remote_addresses = cidrs.join(",");
        }
        self
    }
}

/// `policies` with `acls` in place of the ACLs that it has.
pub(in crate::node) fn with_acls(mut policies: Vec<Policy>, acls: &[Acl]) -> Vec<Policy> {
    policies.retain(|it| it.r#type != POLICY_TYPE);
    policies.extend(acls.iter().map(|acl| Policy::new(POLICY_TYPE, json!(acl))));
    policies
}

pub(in crate::node) fn block_everything() -> Vec<Acl> {
    numbered(Direction::ALL.map(|it| vec![Acl::block(it)]))
}

/// Gives each direction's ACLs rising priorities, and leaves every decision to the switch by opening
/// the host's firewall.
pub(super) fn numbered(lists: impl IntoIterator<Item = Vec<Acl>>) -> Vec<Acl> {
    let with_priorities = |list: Vec<Acl>| {
        let ranked = list.into_iter().zip(FIRST_PRIORITY..);
        ranked.map(|(acl, priority)| Acl { priority, ..acl })
    };
    let host = Direction::ALL.map(|direction| Acl {
        rule_type: "Host".to_owned(),
        ..Acl::allow(direction)
    });
    let switch = lists.into_iter().flat_map(with_priorities);
    switch.chain(host).collect()
}

/// One direction's ACLs, in order. Each protocol's end in one that blocks the rest of it, so leaving
/// out an ACL that allows can only block more.
pub(super) fn of(
    allowed: &Allowed,
    blocked: Option<Addresses>,
    direction: Direction,
    problems: &mut BTreeSet<String>,
) -> Vec<Acl> {
    let mut list = List {
        direction,
        acls: Vec::from_iter(blocked.map(|it| Acl::block(direction).with_addresses(&it.cidrs()))),
        allowing: 0,
        entries: 0,
        passed: None,
    };
    for (protocol, by_peers) in &allowed.protocols {
        let number = protocol_number(*protocol).unwrap_or(SCTP).to_string();
        if *protocol == Protocol::Sctp {
            if by_peers.len() > 1 {
                problems.insert(format!(
                    "Windows cannot match SCTP ports, so SCTP {direction} is blocked for each peer \
                     that is not allowed on all of them"
                ));
            }
            list.allow(&number, &on_every_port(by_peers), &[1..=u16::MAX]);
        } else {
            for (peers, ports) in by_peers {
                list.allow(&number, peers, ports);
            }
        }
        list.acls.push(Acl {
            protocols: number,
            ..Acl::block(direction)
        });
    }
    list.allow("", &allowed.otherwise, &[1..=u16::MAX]);
    list.acls.push(Acl::block(direction));
    problems.extend(list.passed.map(|limit| {
        format!(
            "its {direction} policies need {limit} on a Windows node, so some of what they allow is \
             blocked; use fewer different ports or peers"
        )
    }));
    list.acls
}

fn on_every_port(by_peers: &PortsByPeers) -> Addresses {
    (by_peers.keys()).fold(Addresses::all(), |common, it| common.intersection(it))
}

struct List {
    direction: Direction,
    acls: Vec<Acl>,
    allowing: usize,
    entries: usize,
    /// The limit because of which ACLs were left out.
    passed: Option<&'static Limit>,
}

impl List {
    fn allow(&mut self, protocol: &str, peers: &Addresses, ports: &[Ports]) {
        if self.passed.is_some() {
            return;
        }
        for cidrs in peers.cidrs().chunks(ENTRIES_IN_AN_ACL) {
            for ports in ports.chunks(ENTRIES_IN_AN_ACL) {
                self.allowing += 1;
                self.entries += cidrs.len() + ports.len();
                let within = (ALLOWING_ACLS.check(self.allowing)).and(ENTRIES.check(self.entries));
                if let Err(limit) = within {
                    self.passed = Some(limit);
                    return;
                }
                let mut acl = Acl::allow(self.direction).with_addresses(cidrs);
                acl.protocols = protocol.to_owned();
                *(self.direction).pick(&mut acl.local_ports, &mut acl.remote_ports) = text(ports);
                self.acls.push(acl);
            }
        }
    }
}

fn text(ports: &[Ports]) -> String {
    let range = |ports: &Ports| match (*ports.start(), *ports.end()) {
        (1, u16::MAX) => String::new(),
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    Vec::from_iter(ports.iter().map(range)).join(",")
}
