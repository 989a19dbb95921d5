//! nftables tables that the agent owns outright. Each change is one transaction.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::io;

use futures::FutureExt;
use ipnetwork::IpNetwork;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use tokio::task::unconstrained;

use super::netlink::{ActionContext, KernelError, Notifications, ruleset};
use super::program;

const ATTEMPTS: usize = 4;

/// All that a table holds, in nft's syntax. Text from users must go through [`quoted`].
#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct TableContent {
    /// The declarations of sets, maps and base chains. They seldom change; if they do, the whole
    /// table is written again.
    pub frame: String,
    /// The rules of the other chains, by chain name. Only verdicts in `elements` may refer to them.
    pub chains: BTreeMap<String, String>,
    /// The elements of sets and maps, by the set's name and the element's key. Only a map's elements
    /// have a value.
    pub elements: BTreeMap<(&'static str, String), Option<String>>,
}

impl From<String> for TableContent {
    fn from(frame: String) -> Self {
        Self {
            frame,
            ..Self::default()
        }
    }
}

impl TableContent {
    /// The commands that turn `old`, which has the same frame, into this.
    fn commands_since(&self, old: &Self, table: &str) -> String {
        // Writing to a string cannot fail.
        let mut script = String::new();
        for (entry @ (set, key), verdict) in &old.elements {
            if self.elements.get(entry) != Some(verdict) {
                let _ = writeln!(script, "delete element {table} {set} {{ {key} }}");
            }
        }
        for (name, rules) in &old.chains {
            if self.chains.get(name) != Some(rules) {
                let _ = writeln!(script, "flush chain {table} {name}");
            }
            if !self.chains.contains_key(name) {
                let _ = writeln!(script, "delete chain {table} {name}");
            }
        }
        for (name, rules) in &self.chains {
            if old.chains.get(name) != Some(rules) {
                let _ = writeln!(script, "table {table} {{\nchain {name} {{\n{rules}}}\n}}");
            }
        }
        for (entry @ (set, key), verdict) in &self.elements {
            if old.elements.get(entry) != Some(verdict) {
                let verdict = verdict.iter().map(|it| format!(" : {it}"));
                let verdict = String::from_iter(verdict);
                let _ = writeln!(script, "add element {table} {set} {{ {key}{verdict} }}");
            }
        }
        script
    }

    /// The commands that delete and recreate the whole table.
    pub fn commands(&self, table: &str) -> String {
        // Declaring the table first lets the deletion succeed where there is none.
        let (frame, rest) = (&self.frame, self.commands_since(&Self::default(), table));
        format!("table {table}\ndelete table {table}\ntable {table} {{\n{frame}\n}}\n{rest}")
    }
}

/// One of the agent's tables. Dropping this value leaves the table in the kernel.
pub(super) struct Table {
    family: &'static str,
    name: &'static str,
    /// `None` while it is not known what the table holds.
    installed: Option<TableContent>,
    notifications: Notifications,
}

impl Table {
    pub fn new(family: &'static str, name: &'static str) -> Result<Self, KernelError> {
        let groups = [libc::NFNLGRP_NFTABLES as u32];
        Ok(Self {
            family,
            name,
            installed: None,
            notifications: Notifications::subscribe(NETLINK_NETFILTER, &groups)?,
        })
    }

    /// Writes what differs. Starts no process if neither `content` nor the table has changed.
    pub async fn ensure(&mut self, content: &TableContent) -> Result<(), KernelError> {
        // Check for outside changes first: an incremental update is right only if the table is as
        // we left it.
        unconstrained(self.changed_externally()).now_or_never();
        if self.installed.as_ref() == Some(content) {
            return Ok(());
        }
        let table = format!("{} {}", self.family, self.name);
        let action = || format!("write the nftables table {table}");
        let mut known = self.installed.take().filter(|it| it.frame == content.frame);
        let mut earlier_listing = None;
        for _ in 0..ATTEMPTS {
            let generation = ruleset::generation()?;
            if let Some(known) = known.take() {
                let script = content.commands_since(&known, &table);
                if nft(&["-f", "-"], &script).await.is_err() {
                    continue;
                }
            } else {
                (nft(&["-f", "-"], &content.commands(&table)).await).attempt(action)?;
            }
            self.notifications.discard();
            // Use the ruleset's generation to detect another writer during our write. Notifications
            // cannot show one, since those for a large table overflow their socket.
            let mut is_verified = ruleset::generation()? == generation.wrapping_add(1);
            if !is_verified {
                let listing = self.list().await.ok();
                is_verified = listing.is_some() && listing == earlier_listing;
                earlier_listing = listing;
            }
            if is_verified {
                self.installed = Some(content.clone());
                return Ok(());
            }
        }
        Err(io::Error::other("another program keeps changing it")).attempt(action)
    }

    /// Waits until someone may have changed the table; [`Self::ensure`] then repairs it.
    /// Cancel safe.
    pub async fn changed_externally(&mut self) {
        let name = self.name.as_bytes();
        let mentions_table = |bytes: &[u8]| bytes.windows(name.len()).any(|window| window == name);
        self.notifications.changed_matching(mentions_table).await;
        self.installed = None;
    }

    async fn list(&self) -> io::Result<Vec<u8>> {
        nft(
            &["--stateless", "list", "table", self.family, self.name],
            "",
        )
        .await
    }
}

pub(super) fn hook(kind: &str, hook: &str, priority: i32) -> String {
    format!("type {kind} hook {hook} priority {priority};")
}

pub(super) fn rule_lines(rules: &[String]) -> String {
    rules.iter().map(|rule| format!("\t{rule}\n")).collect()
}

pub(super) fn chain(name: &str, rules: &[String]) -> String {
    format!("chain {name} {{\n{}}}\n", rule_lines(rules))
}

/// Formats an anonymous set. It leaves out any range that another contains, since nft refuses an
/// overlap.
pub(super) fn ranges(ranges: impl IntoIterator<Item = IpNetwork>) -> impl Display {
    let mut ranges = Vec::from_iter(ranges);
    ranges.sort_unstable_by_key(|range| (range.network(), range.prefix()));
    ranges.dedup_by(|next, kept| kept.contains(next.network()));
    let texts = Vec::from_iter(ranges.iter().map(ToString::to_string));
    format!("{{ {} }}", texts.join(", "))
}

/// An interface name as an nft string. `None` if nft has no way to write it.
pub(super) fn quoted(name: &str) -> Option<String> {
    let plain = |c: char| c.is_ascii_graphic() && !"\"\\*".contains(c);
    name.chars().all(plain).then(|| format!("\"{name}\""))
}

pub(super) async fn exists(family: &str, name: &str) -> bool {
    let arguments = ["--terse", "list", "table", family, name];
    nft(&arguments, "").await.is_ok()
}

/// Deletes a table, if there is one.
pub(super) async fn remove(family: &str, name: &str) -> Result<(), KernelError> {
    let table = format!("table {family} {name}");
    let removed = nft(&["-f", "-"], &format!("{table}\ndelete {table}\n")).await;
    removed
        .map(drop)
        .attempt(|| format!("remove the nftables {table}"))
}

pub(super) async fn nft(arguments: &[&str], input: &str) -> io::Result<Vec<u8>> {
    program::run("nft", arguments, input).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_written_and_nothing_leads_to_a_missing_chain() {
        let content = |chains: &[(u16, &str)]| TableContent {
            frame: String::new(),
            chains: (chains.iter())
                .map(|(port, rule)| (format!("c{port}"), format!("{rule}\n")))
                .collect(),
            elements: (chains.iter())
                .map(|(port, _)| (("ports", port.to_string()), Some(format!("goto c{port}"))))
                .collect(),
        };
        let old = content(&[(1, "accept"), (2, "accept"), (3, "accept")]);
        let new = content(&[(1, "accept"), (2, "drop"), (4, "drop")]);
        assert_eq!(
            new.commands_since(&old, "inet t"),
            "delete element inet t ports { 3 }\nflush chain inet t c2\nflush chain inet t c3\n\
             delete chain inet t c3\ntable inet t {\nchain c2 {\ndrop\n}\n}\n\
             table inet t {\nchain c4 {\ndrop\n}\n}\nadd element inet t ports { 4 : goto c4 }\n"
        );
    }
}
