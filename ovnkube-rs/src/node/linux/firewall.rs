//! Lets the pods' and Services' traffic through a host firewall that drops what is forwarded.
//!
//! In nftables any table's drop is final, so the rules must go into the firewall's own chain. They
//! go at its end, after the operator's own, and use only what iptables can read back: Docker and
//! ufw refuse to touch a table that holds anything else.

mod legacy;

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use ipnetwork::IpNetwork;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::{info, warn};

pub(super) use self::legacy::tables as legacy_tables;
use super::gateway::tenants;
use super::management;
use super::netlink::Notifications;
use super::nftables::nft;
use crate::net::Subnet;
use crate::node::changed;
use crate::node::own_node::OwnNode;
use crate::report::Report;

/// The prefix of the comments that mark our rules.
const COMMENT_PREFIX: &str = "ovnkube-rs: ";
/// The prefix of our own tables' names.
const OWN_TABLES: &str = "ovnkube-rs-";
/// How long to wait after a change, so that a firewall that is loaded rule by rule can finish.
const RELOAD_DELAY: Duration = Duration::from_millis(500);
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;

/// What the host forwards for us, besides the management port's traffic.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct AllowedForwarding {
    /// The host's interface on the gateway bridge, with the ranges that lie behind it.
    pub gateway: Option<(String, Vec<IpNetwork>)>,
    /// Whether the host has the bridge of primary networks.
    pub has_tenants: bool,
}

/// A rule that accepts forwarded packets.
struct AcceptRule<'a> {
    comment: String,
    /// Whether `interface` and `range` are where a packet comes from, not where it goes.
    is_source: bool,
    interface: &'a str,
    range: Option<IpNetwork>,
}

impl AllowedForwarding {
    /// The rules for a table of the nftables `family`: `ip`, `ip6` or `inet`.
    fn rules(&self, family: &str) -> Vec<AcceptRule<'_>> {
        let mut rules = Vec::new();
        for (word, is_source) in [("from", true), ("to", false)] {
            // The management port's own table drops what must not reach a pod.
            rules.push(AcceptRule {
                comment: format!("{COMMENT_PREFIX}{word} pods"),
                is_source,
                interface: management::NAME,
                range: None,
            });
            // So does that of the primary networks' bridge.
            rules.extend(self.has_tenants.then(|| AcceptRule {
                comment: format!("{COMMENT_PREFIX}{word} primary networks"),
                is_source,
                interface: tenants::BRIDGE,
                range: None,
            }));
            let Some((interface, ranges)) = &self.gateway else {
                continue;
            };
            for range in ranges {
                if family == range.family().pick("ip", "ip6") || family == "inet" {
                    rules.push(AcceptRule {
                        comment: format!("{COMMENT_PREFIX}{word} {range} on {interface}"),
                        is_source,
                        interface,
                        range: Some(*range),
                    });
                }
            }
        }
        rules
    }
}

impl AcceptRule<'_> {
    /// The rule's matches and verdict, in nft's JSON.
    fn statements(&self) -> Vec<Value> {
        let equal = |left, right| json!({"match": {"op": "==", "left": left, "right": right}});
        let (key, field) = match self.is_source {
            true => ("iifname", "saddr"),
            false => ("oifname", "daddr"),
        };
        let mut statements = vec![equal(json!({"meta": {"key": key}}), json!(self.interface))];
        statements.extend(self.range.map(|range| {
            let protocol = range.family().pick("ip", "ip6");
            equal(
                json!({"payload": {"protocol": protocol, "field": field}}),
                json!({"prefix": {"addr": range.network(), "len": range.prefix()}}),
            )
        }));
        statements.push(json!({"accept": null}));
        statements
    }
}

/// Another program's chain on the forward hook.
struct ForwardChain {
    header: Value,
    rules: Vec<Value>,
}

impl ForwardChain {
    async fn all() -> io::Result<Vec<Self>> {
        let mut chains = Vec::new();
        for header in list(json!({"chains": null}), "chain").await? {
            let is_ours = header["table"]
                .as_str()
                .is_some_and(|it| it.starts_with(OWN_TABLES));
            let is_ip = ["ip", "ip6", "inet"]
                .iter()
                .any(|it| header["family"] == *it);
            if header["hook"] == "forward" && header["type"] == "filter" && is_ip && !is_ours {
                let [family, table, name] = ["family", "table", "name"].map(|key| &header[key]);
                let name = json!({"family": family, "table": table, "name": name});
                let rules = list(json!({"chain": name}), "rule").await?;
                chains.push(Self { header, rules });
            }
        }
        Ok(chains)
    }

    /// The first rule that drops or rejects every packet.
    fn catch_all(&self) -> Option<&Value> {
        let refuses = |it: &Value| {
            ["drop", "reject"].iter().any(|key| it.get(key).is_some())
                || it["xt"]["name"] == "REJECT"
        };
        let only_counts = |it: &Value| ["counter", "log"].iter().any(|key| it.get(key).is_some());
        self.rules.iter().find(|rule| {
            let statements = rule["expr"]
                .as_array()
                .and_then(|statements| statements.split_last());
            statements.is_some_and(|(last, before)| refuses(last) && before.iter().all(only_counts))
        })
    }

    /// Describes the rule or policy that blocks forwarding, so that an operator can find it.
    fn blocking_rule(&self) -> Option<String> {
        let [family, table, name] =
            ["family", "table", "name"].map(|key| self.header[key].as_str().unwrap_or_default());
        let chain = format!("nftables chain `{family} {table} {name}`");
        match self.catch_all() {
            Some(rule) => Some(format!(
                "the rule with handle {} of {chain}",
                rule["handle"]
            )),
            None => {
                (self.header["policy"] == "drop").then(|| format!("the drop policy of {chain}"))
            }
        }
    }

    fn our_rules(&self) -> impl Iterator<Item = (&str, &Value)> {
        let commented = self
            .rules
            .iter()
            .filter_map(|rule| Some((rule["comment"].as_str()?, rule)));
        commented.filter(|(comment, _)| comment.starts_with(COMMENT_PREFIX))
    }

    /// The commands after which the chain has exactly our rules for `allowed`, or none if it
    /// blocks nothing.
    fn changes(&self, allowed: Option<&AllowedForwarding>) -> Vec<Value> {
        let family = self.header["family"].as_str().unwrap_or_default();
        let wanted = allowed.filter(|_| self.blocking_rule().is_some());
        let mut wanted = wanted.map(|it| it.rules(family)).unwrap_or_default();
        let (table, chain) = (&self.header["table"], &self.header["name"]);
        let place = || json!({"family": family, "table": table, "chain": chain});
        let catch_all = self.catch_all();
        let position = |rule: &Value| self.rules.iter().position(|other| other == rule);
        let mut commands = Vec::new();
        for (comment, rule) in self.our_rules() {
            let is_reached = catch_all.is_none_or(|end| position(rule) < position(end));
            match wanted
                .iter()
                .position(|it| it.comment == comment && is_reached)
            {
                Some(index) => drop(wanted.remove(index)),
                None => {
                    let mut old = place();
                    old["handle"] = rule["handle"].clone();
                    commands.push(json!({"delete": {"rule": old}}));
                }
            }
        }
        for rule in wanted {
            let mut new = place();
            (new["expr"], new["comment"]) = (rule.statements().into(), rule.comment.into());
            commands.push(match catch_all {
                Some(end) => {
                    new["handle"] = end["handle"].clone();
                    json!({"insert": {"rule": new}})
                }
                None => json!({"add": {"rule": new}}),
            });
        }
        commands
    }
}

/// Runs nft with JSON input, so that another program's table or chain name cannot inject syntax.
async fn nft_json(commands: Vec<Value>) -> io::Result<Vec<u8>> {
    nft(
        &["--json", "-f", "-"],
        &json!({"nftables": commands}).to_string(),
    )
    .await
}

/// The items of one `kind` in nft's listing of `what`.
pub(super) async fn list(what: Value, kind: &str) -> io::Result<Vec<Value>> {
    let mut listing: Value = serde_json::from_slice(&nft_json(vec![json!({"list": what})]).await?)?;
    let items = listing["nftables"].as_array_mut().into_iter().flatten();
    Ok(items
        .filter_map(|item| Some(item.get_mut(kind)?.take()))
        .collect())
}

/// Gives each chain the rules for `allowed`, or removes ours. Returns what still blocks
/// forwarding.
pub(super) async fn apply(allowed: Option<&AllowedForwarding>) -> io::Result<BTreeSet<String>> {
    let mut blocking_rules = legacy::apply(allowed).await;
    for chain in ForwardChain::all().await? {
        let changes = chain.changes(allowed);
        if changes.is_empty() {
            continue;
        }
        match (
            nft_json(changes).await,
            chain.blocking_rule().filter(|_| allowed.is_some()),
        ) {
            (Ok(_), Some(blocking_rule)) => info!("letting pods and Services past {blocking_rule}"),
            (Err(error), Some(blocking_rule)) => {
                blocking_rules.insert(format!("{blocking_rule} ({error})"));
            }
            (outcome, None) => drop(outcome?),
        }
    }
    Ok(blocking_rules)
}

/// Describes each rule or policy that blocks our forwarding now, for `ovnkube-rs check`.
pub(super) async fn blocking_rules() -> io::Result<Vec<String>> {
    let chains = ForwardChain::all().await?;
    let closed = chains
        .iter()
        .filter(|chain| chain.our_rules().next().is_none());
    Ok(closed
        .filter_map(ForwardChain::blocking_rule)
        .chain(legacy::blocking_rules().await)
        .collect())
}

pub(super) fn advice(blocking_rule: &str) -> String {
    format!(
        "{blocking_rule} drops what this node forwards for pods and Services; allow \
         forwarding to and from {} and the gateway bridge there",
        management::NAME
    )
}

/// Keeps our rules in the host's firewall for as long as the agent runs. It changes nothing while
/// `wanted` is `None`. `is_applied` turns true after the first pass that is not.
pub(super) async fn run(
    node: OwnNode,
    mut wanted: watch::Receiver<Option<AllowedForwarding>>,
    is_applied: watch::Sender<bool>,
) {
    let groups = [libc::NFNLGRP_NFTABLES as u32];
    let mut notifications = match Notifications::subscribe(NETLINK_NETFILTER, &groups) {
        Ok(notifications) => notifications,
        Err(error) => return warn!("the host's firewall will not be opened: {}", Report(&error)),
    };
    let is_foreign = |message: &[u8]| {
        let is_ours = (message.windows(OWN_TABLES.len())).any(|it| it == OWN_TABLES.as_bytes());
        !is_ours && message.get(4..6) != Some(&NEW_GENERATION.to_ne_bytes())
    };
    let mut reported = BTreeSet::new();
    loop {
        let allowed = wanted.borrow_and_update().clone();
        if let Some(allowed) = allowed {
            match apply(Some(&allowed)).await {
                Ok(blocking_rules) => {
                    for blocking_rule in blocking_rules.difference(&reported) {
                        node.warn("FirewallBlocksForwarding", &advice(blocking_rule))
                            .await;
                    }
                    reported = blocking_rules;
                    is_applied.send_replace(true);
                }
                // This happens if a chain is deleted between two listings. That sends a
                // notification, so another pass follows.
                Err(error) => warn!("cannot read the host's firewall: {error}"),
            }
        }
        tokio::select! {
            () = changed(&mut wanted) => {}
            () = notifications.changed_matching(is_foreign) => {
                tokio::time::sleep(RELOAD_DELAY).await;
            }
            () = legacy::next_poll() => {}
        }
        notifications.discard();
    }
}
