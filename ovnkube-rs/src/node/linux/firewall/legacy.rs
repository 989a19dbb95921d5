//! The FORWARD chains of iptables' legacy back end. They are outside nftables and send no
//! notifications, so they are polled.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use tokio::time::sleep;
use tracing::{debug, info, warn};

use super::{AcceptRule, AllowedForwarding, COMMENT_PREFIX};
use crate::node::linux::program;

const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// How often a host that has no legacy filter table is checked for one.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(120);
/// How long iptables may wait for the lock that its writers share.
const LOCK_WAIT: [&str; 2] = ["--wait", "5"];

/// The tool and the nftables family for each legacy filter table that exists. Running a tool for a
/// table that does not exist would create it.
fn tools() -> impl Iterator<Item = (&'static str, &'static str)> {
    let all = [("iptables-legacy", "ip"), ("ip6tables-legacy", "ip6")];
    (all.into_iter()).filter(|(_, family)| tables(family).iter().any(|table| table == "filter"))
}

/// The legacy tables that exist in the nftables `family`, `ip` or `ip6`.
pub(in crate::node::linux) fn tables(family: &str) -> Vec<String> {
    let names = std::fs::read_to_string(format!("/proc/net/{family}_tables_names"));
    names
        .unwrap_or_default()
        .lines()
        .map(str::to_owned)
        .collect()
}

/// Waits until the chains should be read again.
pub(super) async fn next_poll() {
    let has_tables = tools().next().is_some();
    sleep(if has_tables {
        POLL_INTERVAL
    } else {
        DISCOVERY_INTERVAL
    })
    .await;
}

/// Gives each chain the rules for `allowed`, or removes ours. Returns what still blocks forwarding.
pub(super) async fn apply(allowed: Option<&AllowedForwarding>) -> BTreeSet<String> {
    let mut blocking_rules = BTreeSet::new();
    for chain in ForwardChain::all().await {
        let outcome = chain.update(allowed).await;
        match (outcome, chain.blocking_rule()) {
            (Ok(true), Some(blocking_rule)) if allowed.is_some() => {
                info!("letting pods and Services past {blocking_rule}");
            }
            (Ok(_), _) => {}
            (Err(error), Some(blocking_rule)) => {
                blocking_rules.insert(format!("{blocking_rule} ({error})"));
            }
            (Err(error), None) => warn!("cannot remove our rules with {}: {error}", chain.tool),
        }
    }
    blocking_rules
}

/// What blocks forwarding in the chains that have none of our rules.
pub(super) async fn blocking_rules() -> Vec<String> {
    let mut chains = ForwardChain::all().await;
    chains.retain(|chain| chain.rules.iter().all(|rule| !rule.is_ours()));
    chains
        .iter()
        .filter_map(ForwardChain::blocking_rule)
        .collect()
}

/// A rule as `iptables --list-rules` prints it, split into arguments.
#[derive(Debug, PartialEq)]
struct Rule(Vec<String>);

impl Rule {
    /// A comment is one argument, which iptables prints in quotes if it has spaces.
    fn parse(text: &str) -> Self {
        let quoted = (text.split_once('"')).and_then(|(a, rest)| Some((a, rest.rsplit_once('"')?)));
        let arguments = match quoted {
            Some((before, (comment, after))) => Vec::from_iter(
                (before.split_whitespace().chain([comment])).chain(after.split_whitespace()),
            ),
            None => Vec::from_iter(text.split_whitespace()),
        };
        Self(arguments.into_iter().map(str::to_owned).collect())
    }

    /// The arguments are in the order in which iptables prints them, so that rules compare equal.
    fn accepting(rule: &AcceptRule) -> io::Result<Self> {
        let interface = rule.interface;
        // iptables takes `+` for a wildcard, and escapes quotes when it prints a comment.
        if !(interface.chars()).all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it)) {
            let message = format!("iptables cannot name the interface {interface:?}");
            return Err(io::Error::other(message));
        }
        let (address_flag, interface_flag) = match rule.is_source {
            true => ("-s", "-i"),
            false => ("-d", "-o"),
        };
        let range = (rule.range).map(|it| format!("{}/{}", it.network(), it.prefix()));
        let address = range.iter().flat_map(|range| [address_flag, range]);
        let comment = ["-m", "comment", "--comment", &rule.comment];
        let arguments = address.chain([interface_flag, interface]).chain(comment);
        let arguments = arguments.chain(["-j", "ACCEPT"]);
        Ok(Self(arguments.map(str::to_owned).collect()))
    }

    fn is_ours(&self) -> bool {
        self.0
            .iter()
            .any(|argument| argument.starts_with(COMMENT_PREFIX))
    }

    /// Whether the rule drops or rejects every packet.
    fn is_catch_all(&self) -> bool {
        let arguments = Vec::from_iter(self.0.iter().map(String::as_str));
        let (["-m", "comment", "--comment", _, rest @ ..] | rest) = arguments.as_slice();
        matches!(rest, ["-j", "DROP" | "REJECT", ..])
    }
}

struct ForwardChain {
    tool: &'static str,
    family: &'static str,
    has_drop_policy: bool,
    rules: Vec<Rule>,
}

impl ForwardChain {
    async fn all() -> Vec<Self> {
        let mut chains = Vec::new();
        for (tool, family) in tools() {
            match iptables(tool, &["--list-rules", "FORWARD"]).await {
                Ok(listing) => chains.push(Self::parse(tool, family, &listing)),
                Err(error) => debug!("cannot read the legacy FORWARD chain: {error}"),
            }
        }
        chains
    }

    fn parse(tool: &'static str, family: &'static str, listing: &str) -> Self {
        let rules = (listing.lines()).filter_map(|line| line.strip_prefix("-A FORWARD"));
        Self {
            tool,
            family,
            has_drop_policy: listing.lines().any(|line| line == "-P FORWARD DROP"),
            rules: rules.map(Rule::parse).collect(),
        }
    }

    /// Describes the rule or policy that blocks forwarding, so that an operator can find it.
    fn blocking_rule(&self) -> Option<String> {
        let chain = format!("{}'s FORWARD chain", self.tool);
        match self.rules.iter().position(Rule::is_catch_all) {
            Some(index) => Some(format!("rule {} of {chain}", index + 1)),
            None => (self.has_drop_policy).then(|| format!("the DROP policy of {chain}")),
        }
    }

    /// The iptables commands after which the chain has exactly our rules for `allowed`, or none of
    /// ours if it blocks nothing.
    fn commands(&self, allowed: Option<&AllowedForwarding>) -> io::Result<Vec<Vec<String>>> {
        let desired = allowed.filter(|_| self.blocking_rule().is_some());
        let desired = desired.map(|it| it.rules(self.family)).unwrap_or_default();
        let mut missing: Vec<_> =
            (desired.iter().map(Rule::accepting)).collect::<Result<_, _>>()?;
        let catch_all = self.rules.iter().position(Rule::is_catch_all);
        let command = |verb: &[&str], rule: &Rule| {
            let verb = verb.iter().map(|it| (*it).to_owned());
            Vec::from_iter(verb.chain(rule.0.iter().cloned()))
        };
        // Rules are deleted by their text, since another program may renumber them meanwhile.
        let (mut commands, mut deleted_before_catch_all) = (Vec::new(), 0);
        for (index, rule) in self.rules.iter().enumerate().filter(|it| it.1.is_ours()) {
            let is_reached = catch_all.is_none_or(|end| index < end);
            match missing.iter().position(|it| it == rule && is_reached) {
                Some(position) => drop(missing.remove(position)),
                None => {
                    commands.push(command(&["--delete", "FORWARD"], rule));
                    deleted_before_catch_all += usize::from(is_reached);
                }
            }
        }
        let number = catch_all.map(|index| (index + 1 - deleted_before_catch_all).to_string());
        commands.extend(missing.iter().map(|rule| match &number {
            Some(number) => command(&["--insert", "FORWARD", number], rule),
            None => command(&["--append", "FORWARD"], rule),
        }));
        Ok(commands)
    }

    /// Returns whether the chain had to change.
    async fn update(&self, allowed: Option<&AllowedForwarding>) -> io::Result<bool> {
        let commands = self.commands(allowed)?;
        for command in &commands {
            let arguments = Vec::from_iter(command.iter().map(String::as_str));
            iptables(self.tool, &arguments).await?;
        }
        Ok(!commands.is_empty())
    }
}

async fn iptables(tool: &str, arguments: &[&str]) -> io::Result<String> {
    let output = program::run(tool, &[&LOCK_WAIT, arguments].concat(), "").await?;
    Ok(String::from_utf8_lossy(&output).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const FROM_PODS: &str =
        r#"-i ovn-k8s-mp0 -m comment --comment "ovnkube-rs: from pods" -j ACCEPT"#;
    const TO_PODS: &str = r#"-o ovn-k8s-mp0 -m comment --comment "ovnkube-rs: to pods" -j ACCEPT"#;

    fn commands(
        policy: &str,
        rules: &[&str],
        allowed: &AllowedForwarding,
    ) -> io::Result<Vec<String>> {
        let rules = String::from_iter(rules.iter().map(|it| format!("-A FORWARD {it}\n")));
        let chain = ForwardChain::parse("", "ip", &format!("-P FORWARD {policy}\n{rules}"));
        let commands = chain.commands(Some(allowed))?;
        Ok(commands.iter().map(|it| it.join(" ")).collect())
    }

    #[test]
    fn our_rules_go_before_the_final_drop_and_only_while_there_is_one() {
        let commands =
            |policy, rules| commands(policy, rules, &AllowedForwarding::default()).unwrap();
        let command = |verb: &str, rule: &str| format!("{verb} {}", rule.replace('"', ""));
        assert!(commands("DROP", &[FROM_PODS, TO_PODS]).is_empty());
        assert_eq!(
            commands("DROP", &[FROM_PODS]),
            [command("--append FORWARD", TO_PODS)]
        );
        assert_eq!(
            commands("ACCEPT", &["-s 192.0.2.1/32 -j DROP", TO_PODS]),
            [command("--delete FORWARD", TO_PODS)]
        );
        let reject =
            r#"-m comment --comment "the end" -j REJECT --reject-with icmp-host-prohibited"#;
        let rules = [FROM_PODS, FROM_PODS, reject, TO_PODS];
        assert_eq!(
            commands("ACCEPT", &rules),
            [
                command("--delete FORWARD", FROM_PODS),
                command("--delete FORWARD", TO_PODS),
                command("--insert FORWARD 2", TO_PODS),
            ]
        );
    }

    #[test]
    fn an_interface_name_never_becomes_a_wildcard() {
        let gateway = Some(("br+".to_owned(), vec!["172.30.0.0/16".parse().unwrap()]));
        let allowed = AllowedForwarding {
            gateway,
            has_tenants: false,
        };
        commands("DROP", &[], &allowed).unwrap_err();
    }
}
