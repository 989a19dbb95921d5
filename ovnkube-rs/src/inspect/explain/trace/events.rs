//! Reads what matters to a user out of `ovn-trace --detailed`.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;

use super::leg::Leg;
use crate::ovn::names::{self, CLUSTER_ROUTER, Link};

/// ovn-northd adds this to an ACL's priority. Its own flows in those stages are below or far above.
const ACL_OFFSET: i64 = 1000;
const HIGHEST_ACL: i64 = 32_767;
/// The types of the ports that lead on to another switch or router.
const LINKS: [&str; 3] = ["patch", "l3gateway", "chassisredirect"];
/// Each of these headings starts the trace of an answer that OVN makes itself.
const REFUSALS: [&str; 5] = ["tcp_reset", "sctp_abort", "icmp4", "icmp6", "reject"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Event {
    Entered {
        datapath: SmolStr,
        port: SmolStr,
    },
    Balanced {
        backends: Vec<SocketAddr>,
    },
    /// `row` is null if the northbound database has no such ACL, and empty if it does not answer.
    Acl {
        flow: AclFlow,
        row: Value,
    },
    Rerouted,
    SourceNat {
        address: IpAddr,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct AclFlow {
    pub is_to_port: bool,
    /// As in the northbound database.
    pub priority: i64,
    pub r#match: String,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Ending {
    Delivered {
        port: SmolStr,
    },
    /// Through a management port, an uplink or the hybrid overlay.
    Left {
        port: SmolStr,
    },
    /// Through the tunnel to another zone.
    Remote {
        node: SmolStr,
    },
    /// Through the tunnel, to a pod that is on the same switch in another zone.
    RemotePod {
        port: SmolStr,
    },
    /// A gateway router first asks for its next hop's MAC.
    Resolving {
        router: SmolStr,
    },
    Dropped {
        stage: SmolStr,
    },
    Rejected,
    /// The cluster router knows no port with the destination's address.
    NoNeighbour,
    NoPort {
        port: SmolStr,
    },
    NoBackend {
        backend: SocketAddr,
    },
    Unknown {
        why: String,
    },
}

impl AclFlow {
    /// ovn-northd puts an ACL's match last, in parentheses, and its tier first.
    pub fn comes_from(&self, r#match: &str, tier: Option<i64>) -> bool {
        let own_tier = between(&self.r#match, "reg8[30..31] == ", " ");
        let own_tier = own_tier.and_then(|it| it.parse::<i64>().ok());
        let is_same_tier = own_tier.zip(tier).is_none_or(|(own, other)| own == other);
        is_same_tier
            && (self.r#match == r#match || self.r#match.ends_with(&format!("({})", r#match)))
    }
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> Option<&'a str> {
    Some(text.split_once(start)?.1.split_once(end)?.0)
}

/// The stage of a line such as ` 4. ls_out_acl (northd.c:1): MATCH, priority 2001, uuid 1a2b3c4d`,
/// and its match and priority unless no flow matches.
fn table_line(line: &str) -> Option<(&str, Option<(&str, i64)>)> {
    let (number, rest) = line.split_once(". ")?;
    number.parse::<u8>().ok()?;
    let (name, rest) = rest.split_once(": ")?;
    let flow = rest
        .rsplit_once(", priority ")
        .and_then(|(r#match, rest)| Some((r#match, rest.split(',').next()?.parse().ok()?)));
    Some((name.split(' ').next()?, flow))
}

fn acl_flow(stage: &str, (r#match, priority): (&str, i64)) -> Option<AclFlow> {
    let name = stage.trim_end_matches("_eval");
    let is_acl = ["ls_in_acl", "ls_in_acl_after_lb", "ls_out_acl"].contains(&name);
    let priority = priority.checked_sub(ACL_OFFSET)?;
    (is_acl && (0..=HIGHEST_ACL).contains(&priority)).then(|| AclFlow {
        is_to_port: name == "ls_out_acl",
        priority,
        r#match: r#match.to_owned(),
    })
}

fn output(port: &str, kind: &str) -> Ending {
    // Another network's name comes first, and no node's name has an underscore.
    let unscoped = port.rsplit('_').next().unwrap_or(port);
    let remote = unscoped.strip_prefix(Link::transit("").switch_port.as_str());
    match remote {
        Some(node) if kind == "remote" => Ending::Remote { node: node.into() },
        None if kind == "remote" => Ending::RemotePod { port: port.into() },
        // Only a pod's port has an underscore, apart from an uplink.
        _ if kind.is_empty() && port.contains('_') => Ending::Delivered { port: port.into() },
        _ => Ending::Left { port: port.into() },
    }
}

pub(super) fn read(text: &str) -> Result<Leg> {
    let mut events = Vec::new();
    let (mut datapath, mut stage, mut is_dropped) = ("", "", false);
    for line in text.lines().map(str::trim) {
        let mut ending = None;
        if let Some(name) = line.strip_prefix("ingress(dp=\"") {
            datapath = name.split('"').next().unwrap_or_default();
            let port = between(line, "inport=\"", "\"").unwrap_or_default().into();
            let datapath = datapath.into();
            events.push(Event::Entered { datapath, port });
        } else if let Some((name, flow)) = table_line(line) {
            // A flow that drops by an ACL's verdict may have no action that says so.
            (stage, is_dropped) = (name, flow.is_none() || name.contains("_acl"));
            let row = Value::Null;
            let acl = flow.and_then(|flow| acl_flow(name, flow));
            events.extend(acl.map(|flow| Event::Acl { flow, row }));
        } else if line == "drop;" {
            is_dropped = true;
        } else if stage == "lr_in_policy" && line.starts_with("eth.src = ") {
            events.push(Event::Rerouted);
        } else if let Some(list) = between(line, "(backends=", ")") {
            let list = list.split(';').next().unwrap_or_default().split(',');
            let backends = list.filter_map(|it| it.parse().ok()).collect();
            events.push(Event::Balanced { backends });
        } else if line.starts_with("ct_snat") {
            let address = between(line, ".src=", ")").and_then(|it| it.parse().ok());
            events.extend(address.map(|address| Event::SourceNat { address }));
        } else if REFUSALS.contains(&line) {
            ending = Some(Ending::Rejected);
        } else if line == "arp" || line == "nd_ns" {
            ending = Some(match datapath {
                _ if datapath.ends_with(CLUSTER_ROUTER) => Ending::NoNeighbour,
                _ if datapath.starts_with(names::gateway_router("").as_str()) => {
                    let router = datapath.into();
                    Ending::Resolving { router }
                }
                _ => unknown(stage),
            });
        } else if let Some(port) = between(line, "/* output to \"", "\"") {
            let kind = between(line, ", type \"", "\"").unwrap_or_default();
            ending = (!LINKS.contains(&kind)).then(|| output(port, kind));
        }
        if let Some(ending) = ending {
            return Ok(Leg { events, ending });
        }
    }
    let complaint = text.lines().next().unwrap_or_default();
    ensure!(!events.is_empty(), "ovn-trace refused it: {complaint}");
    let stage = stage.into();
    let ending = match is_dropped {
        true => Ending::Dropped { stage },
        false => unknown(&stage),
    };
    Ok(Leg { events, ending })
}

/// ovn-trace cannot carry out every action. That must never be read as a drop.
fn unknown(stage: &str) -> Ending {
    let why = format!("ovn-trace stops in the stage {stage}");
    Ending::Unknown { why }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: &str = "ingress(dp=\"GR_a\", inport=\"rtoj-GR_a\")\n";

    #[test]
    fn a_trace_that_breaks_off_is_no_drop() {
        let ending = |rest: &str| read(&format!("{START}{rest}")).unwrap().ending;
        let table = " 4. lr_in_unsnat (northd.c:1): ip, priority 90, uuid 0\n";
        assert_eq!(ending(&format!("{table}ct_snat;")), unknown("lr_in_unsnat"));
        let stage = "lr_in_unsnat".into();
        assert_eq!(ending(&format!("{table}drop;")), Ending::Dropped { stage });
        assert!(read("error parsing flow").is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_output_makes_it_panic(words in prop::collection::vec(prop::sample::select(vec![
            "1. ", "ls_out_acl", ": ", ", priority ", "-9223372036854775808", "2001", ",", "\n", "é",
            "\"", ")", "(backends=", "[::1]:1", "ct_snat", ".src=", "/* output to \"", "arp", START,
        ]), 0..40)) {
            let text = words.concat();
            prop_assert!(read(&format!("{START}{text}")).is_ok(), "{}", text);
        }
    }
}
