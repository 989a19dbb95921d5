//! Lets the pods' and Services' traffic through a host firewall that drops what is forwarded.
//!
//! In nftables any table's drop is final, so the rules must go into the firewall's own chain. They
//! go at its end, after the operator's own, and use only what iptables can read back: Docker and
//! ufw refuse to touch a table that holds anything else.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use ipnetwork::IpNetwork;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use serde_json::{Value, json};
use tokio::sync::watch;
use tracing::{info, warn};

use super::netlink::Notifications;
use super::nftables::nft;
use super::{management, program};
use crate::net::Subnet;
use crate::node::changed;
use crate::node::own_node::OwnNode;
use crate::report::Report;

/// The prefix of the comments that mark our rules.
const MARK: &str = "ovnkube-rs: ";
/// The prefix of our own tables' names.
const OWN_TABLES: &str = "ovnkube-rs-";
/// A firewall that is loaded rule by rule gets time to finish.
const PAUSE: Duration = Duration::from_millis(500);
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;

/// What the host forwards for us, besides the management port's traffic.
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct AllowedForwarding {
    /// The host's interface on the gateway bridge, with the ranges that lie behind it.
    pub gateway: Option<(String, Vec<IpNetwork>)>,
}

impl AllowedForwarding {
    /// Each rule's comment and matches, for a table of `family`.
    fn rules(&self, family: &str) -> Vec<(String, Vec<Value>)> {
        let equal = |left, right| json!({"match": {"op": "==", "left": left, "right": right}});
        let interface = |key, name: &str| equal(json!({"meta": {"key": key}}), json!(name));
        let mut rules = Vec::new();
        for (word, key, field) in [("from", "iifname", "saddr"), ("to", "oifname", "daddr")] {
            // The management port's own table drops what must not reach a pod.
            rules.push((
                format!("{MARK}{word} pods"),
                vec![interface(key, management::NAME)],
            ));
            let Some((name, ranges)) = &self.gateway else {
                continue;
            };
            for range in ranges {
                let protocol = range.family().pick("ip", "ip6");
                if family == protocol || family == "inet" {
                    let prefix =
                        json!({"prefix": {"addr": range.network(), "len": range.prefix()}});
                    let address = equal(
                        json!({"payload": {"protocol": protocol, "field": field}}),
                        prefix,
                    );
                    rules.push((
                        format!("{MARK}{word} {range} on {name}"),
                        vec![interface(key, name), address],
                    ));
                }
            }
        }
        rules
    }
}

/// Another program's chain on the forward hook.
struct Chain {
    head: Value,
    rules: Vec<Value>,
}

impl Chain {
    async fn all() -> io::Result<Vec<Self>> {
        let mut chains = Vec::new();
        for head in list(json!({"chains": null}), "chain").await? {
            let is_ours = head["table"]
                .as_str()
                .is_some_and(|it| it.starts_with(OWN_TABLES));
            let is_ip = ["ip", "ip6", "inet"].iter().any(|it| head["family"] == *it);
            if head["hook"] == "forward" && head["type"] == "filter" && is_ip && !is_ours {
                let name =
                    json!({"family": head["family"], "table": head["table"], "name": head["name"]});
                let rules = list(json!({"chain": name}), "rule").await?;
                chains.push(Self { head, rules });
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
            let steps = rule["expr"].as_array().and_then(|steps| steps.split_last());
            steps.is_some_and(|(last, before)| refuses(last) && before.iter().all(only_counts))
        })
    }

    /// Describes the rule or policy that blocks forwarding, so that an operator can find it.
    fn obstacle(&self) -> Option<String> {
        let [family, table, name] =
            ["family", "table", "name"].map(|key| self.head[key].as_str().unwrap_or_default());
        let chain = format!("nftables chain `{family} {table} {name}`");
        match self.catch_all() {
            Some(rule) => Some(format!(
                "the rule with handle {} of {chain}",
                rule["handle"]
            )),
            None => (self.head["policy"] == "drop").then(|| format!("the drop policy of {chain}")),
        }
    }

    fn our_rules(&self) -> impl Iterator<Item = (&str, &Value)> {
        let commented = self
            .rules
            .iter()
            .filter_map(|rule| Some((rule["comment"].as_str()?, rule)));
        commented.filter(|(comment, _)| comment.starts_with(MARK))
    }

    /// The commands after which the chain has exactly our rules for `openings`, or none if it
    /// blocks nothing.
    fn changes(&self, openings: Option<&AllowedForwarding>) -> Vec<Value> {
        let family = self.head["family"].as_str().unwrap_or_default();
        let wanted = openings.filter(|_| self.obstacle().is_some());
        let mut wanted = wanted.map(|it| it.rules(family)).unwrap_or_default();
        let place =
            || json!({"family": family, "table": self.head["table"], "chain": self.head["name"]});
        let catch_all = self.catch_all();
        let position = |rule: &Value| self.rules.iter().position(|other| other == rule);
        let mut commands = Vec::new();
        for (comment, rule) in self.our_rules() {
            let is_reached = catch_all.is_none_or(|end| position(rule) < position(end));
            match wanted.iter().position(|it| it.0 == comment && is_reached) {
                Some(index) => drop(wanted.remove(index)),
                None => {
                    let mut old = place();
                    old["handle"] = rule["handle"].clone();
                    commands.push(json!({"delete": {"rule": old}}));
                }
            }
        }
        for (comment, mut steps) in wanted {
            steps.push(json!({"accept": null}));
            let mut new = place();
            (new["comment"], new["expr"]) = (comment.into(), steps.into());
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
async fn run(commands: Vec<Value>) -> io::Result<Vec<u8>> {
    nft(
        &["--json", "-f", "-"],
        &json!({"nftables": commands}).to_string(),
    )
    .await
}

async fn list(what: Value, kind: &str) -> io::Result<Vec<Value>> {
    let mut listing: Value = serde_json::from_slice(&run(vec![json!({"list": what})]).await?)?;
    let items = listing["nftables"].as_array_mut().into_iter().flatten();
    Ok(items
        .filter_map(|item| Some(item.get_mut(kind)?.take()))
        .collect())
}

/// The DROP policies in iptables-legacy, whose tables are outside nftables and send no
/// notifications.
async fn legacy_obstacles() -> Vec<String> {
    let mut obstacles = Vec::new();
    for (tables, tool) in [
        ("ip_tables_names", "iptables-legacy"),
        ("ip6_tables_names", "ip6tables-legacy"),
    ] {
        let tables = std::fs::read_to_string(format!("/proc/net/{tables}")).unwrap_or_default();
        if tables.lines().any(|table| table == "filter")
            && let Ok(rules) = program::run(tool, &["--wait", "--list-rules", "FORWARD"], "").await
        {
            let rules = String::from_utf8_lossy(&rules);
            if rules.contains("-P FORWARD DROP") && !rules.contains(management::NAME) {
                obstacles.push(format!("the DROP policy of {tool}'s FORWARD chain"));
            }
        }
    }
    obstacles
}

/// Gives each chain the rules for `openings`, or removes ours. Returns what still blocks
/// forwarding.
pub(super) async fn apply(openings: Option<&AllowedForwarding>) -> io::Result<BTreeSet<String>> {
    let mut obstacles = BTreeSet::from_iter(legacy_obstacles().await);
    for chain in Chain::all().await? {
        let changes = chain.changes(openings);
        if changes.is_empty() {
            continue;
        }
        match (
            run(changes).await,
            chain.obstacle().filter(|_| openings.is_some()),
        ) {
            (Ok(_), Some(obstacle)) => info!("letting pods and Services past {obstacle}"),
            (Err(error), Some(obstacle)) => drop(obstacles.insert(format!("{obstacle} ({error})"))),
            (outcome, None) => drop(outcome?),
        }
    }
    Ok(obstacles)
}

/// For `check`: what blocks forwarding now.
pub(super) async fn obstacles() -> io::Result<Vec<String>> {
    let chains = Chain::all().await?;
    let closed = chains
        .iter()
        .filter(|chain| chain.our_rules().next().is_none());
    Ok(closed
        .filter_map(Chain::obstacle)
        .chain(legacy_obstacles().await)
        .collect())
}

pub(super) fn advice(obstacle: &str) -> String {
    format!(
        "{obstacle} drops what this node forwards for pods and Services; allow forwarding to and \
         from {} and the gateway bridge there",
        management::NAME
    )
}

/// Runs for as long as the agent does. It leaves the rules alone while `wanted` is `None`.
pub(super) async fn keep_open(
    node: OwnNode,
    mut wanted: watch::Receiver<Option<AllowedForwarding>>,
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
        let openings = wanted.borrow_and_update().clone();
        if let Some(openings) = openings {
            match apply(Some(&openings)).await {
                Ok(obstacles) => {
                    for obstacle in obstacles.difference(&reported) {
                        node.warn("FirewallBlocksForwarding", &advice(obstacle))
                            .await;
                    }
                    reported = obstacles;
                }
                // This happens if a chain is deleted between two listings. That sends a
                // notification, so another pass follows.
                Err(error) => warn!("cannot read the host's firewall: {error}"),
            }
        }
        tokio::select! {
            () = changed(&mut wanted) => {}
            () = notifications.changed_where(is_foreign) => tokio::time::sleep(PAUSE).await,
        }
        notifications.discard();
    }
}
