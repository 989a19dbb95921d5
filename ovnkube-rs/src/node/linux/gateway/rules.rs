//! The host's nftables rules for entrances, and for pods' traffic in local gateway mode.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::SocketAddr;

use ipnetwork::IpNetwork;

use super::entrances::{Entrance, Entrances, Frontend, Way};
use crate::config::{Config, GatewayMode};
use crate::net::{Family, Masquerade};
use crate::node::linux::management::NAME as MANAGEMENT_INTERFACE;

/// The content of the gateway's table.
pub(super) fn table(config: &Config, entrances: &Entrances) -> String {
    let mut chains = Vec::new();
    // By whether only the host may enter, whether every address does, and family.
    let mut maps = BTreeMap::<(bool, bool, Family), Vec<String>>::new();
    for (number, (frontend, entrance)) in entrances.iter().enumerate() {
        let name = format!("entrance-{number}");
        chains.push(chain(&name, &entrance_rules(frontend, entrance)));
        let address = frontend
            .address
            .map(|ip| format!("{ip} . "))
            .unwrap_or_default();
        let element = format!(
            "{address}{} . {} : goto {name}",
            frontend.protocol.as_str(),
            frontend.port
        );
        let hosts_only = matches!(entrance.way, Way::OwnBackends(_));
        maps.entry((hosts_only, frontend.address.is_none(), frontend.family))
            .or_default()
            .push(element);
    }

    let mut for_all = Vec::new();
    let mut output = vec![hook("nat", "output", -100)];
    for ((hosts_only, every_address, family), elements) in maps {
        let ip = ip_word(family);
        let key = match every_address {
            // Loopback is left alone: its packets could not be answered from anywhere else.
            true => format!(
                "fib daddr type local {ip} daddr != {}",
                family.pick("127.0.0.0/8", "::1")
            ),
            false => format!("{ip} daddr ."),
        };
        let rules = if hosts_only {
            &mut output
        } else {
            &mut for_all
        };
        rules.push(format!(
            "{key} meta l4proto . th dport vmap {}",
            set(elements)
        ));
    }
    output.push("jump entrances".into());

    let mut prerouting = vec![hook("nat", "prerouting", -100)];
    for family in config.network.families() {
        // The gateway router has balanced this already, to a backend on the host.
        let router = config.network.masquerade_address(family, Masquerade::Ovn);
        prerouting.push(format!("{} saddr {router} return", ip_word(family)));
    }
    prerouting.push("jump entrances".into());

    chains.extend([
        chain("entrances", &for_all),
        chain("prerouting", &prerouting),
        chain("output", &output),
    ]);
    if config.gateway.mode == Some(GatewayMode::Local) {
        chains.push(chain("postrouting", &local_mode_rules(config)));
    }
    if serves_loopback(entrances) {
        chains.push(chain("loopback-guard", &loopback_guard_rules()));
    }
    chains.concat()
}

/// Whether a host port names an IPv4 loopback address, which the kernel must then let leave the host.
pub(super) fn serves_loopback(entrances: &Entrances) -> bool {
    let mut addresses = entrances.keys().filter_map(|frontend| frontend.address);
    addresses.any(|address| address.is_ipv4() && address.is_loopback())
}

/// That permission works both ways, and pods must not reach what listens on the host's loopback.
fn loopback_guard_rules() -> Vec<String> {
    let from_pods =
        |field| format!("iifname \"{MANAGEMENT_INTERFACE}\" ip {field} 127.0.0.0/8 drop");
    vec![
        hook("filter", "prerouting", -300),
        from_pods("daddr"),
        from_pods("saddr"),
    ]
}

/// Runs before the management port's SNAT, and the first translation that is chosen stands.
fn local_mode_rules(config: &Config) -> Vec<String> {
    let mut rules = vec![hook("nat", "postrouting", 90)];
    for family in config.network.families() {
        let (ip, pods) = (ip_word(family), set(config.network.pod_ranges(family)));
        // Pods answer outsiders through the management port anyway, so these keep their address.
        let outsider = format!("ct status dnat {ip} saddr != {pods} fib saddr type != local");
        rules.push(format!(
            "oifname \"{MANAGEMENT_INTERFACE}\" {outsider} snat {ip} to {ip} saddr"
        ));
        rules.push(format!(
            "oifname != {{ \"{MANAGEMENT_INTERFACE}\", \"lo\" }} {ip} saddr {pods} masquerade"
        ));
    }
    rules
}

fn entrance_rules(frontend: &Frontend, entrance: &Entrance) -> Vec<String> {
    let ip = ip_word(frontend.family);
    let translate = |target: &SocketAddr| {
        format!(
            "meta l4proto {} dnat {ip} to {target}",
            frontend.protocol.as_str()
        )
    };
    let spread = |targets: &[SocketAddr], if_none: &str| {
        let count = targets.len();
        let rule = |(index, target)| match count - index {
            1 => translate(target),
            _ if entrance.sticky => format!(
                "jhash {ip} saddr mod {count} seed 0 == {index} {}",
                translate(target)
            ),
            left => format!("numgen random mod {left} == 0 {}", translate(target)),
        };
        match count {
            0 => vec![if_none.to_owned()],
            _ => targets.iter().enumerate().map(rule).collect(),
        }
    };

    let mut rules = Vec::from_iter(entrance.admitted.as_ref().map(|ranges| {
        match ranges.as_slice() {
            [] => "drop".to_owned(),
            // A set, since the kernel refuses a rule with more than some dozens of comparisons.
            ranges => format!("{ip} saddr != {} drop", set(outermost(ranges))),
        }
    }));
    match &entrance.way {
        Way::Cluster(target) | Way::HostPort(target) => rules.push(translate(target)),
        Way::OwnBackends(targets) => rules.extend(spread(targets, "reject")),
        Way::Local {
            cluster_ip,
            targets,
            ..
        } => {
            rules.push(format!("fib saddr type local {}", translate(cluster_ip)));
            rules.push(format!(
                "iifname \"{MANAGEMENT_INTERFACE}\" {}",
                translate(cluster_ip)
            ));
            rules.extend(spread(targets, "drop"));
        }
    }
    rules
}

/// The ranges that no other holds, since nft refuses a set whose ranges overlap.
fn outermost(ranges: &[IpNetwork]) -> Vec<IpNetwork> {
    let mut ranges = ranges.to_vec();
    ranges.sort_unstable_by_key(|range| (range.network(), range.prefix()));
    ranges.dedup_by(|next, kept| kept.contains(next.network()));
    ranges
}

fn hook(kind: &str, hook: &str, priority: i32) -> String {
    format!("type {kind} hook {hook} priority {priority};")
}

fn chain(name: &str, rules: &[String]) -> String {
    let rules: String = rules.iter().map(|rule| format!("\t{rule}\n")).collect();
    format!("chain {name} {{\n{rules}}}\n")
}

fn set(elements: impl IntoIterator<Item = impl Display>) -> String {
    let elements: Vec<_> = elements
        .into_iter()
        .map(|element| element.to_string())
        .collect();
    format!("{{ {} }}", elements.join(", "))
}

fn ip_word(family: Family) -> &'static str {
    family.pick("ip", "ip6")
}
