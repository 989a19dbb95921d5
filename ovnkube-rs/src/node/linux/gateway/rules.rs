//! The host's nftables rules for Services and host ports, and for what it forwards from pods and
//! from the router.

use std::net::SocketAddr;

use super::host_hops::HAS_OUR_MARK;
use super::internal_bridge::NAME as INTERNAL_BRIDGE;
use super::relays::Relays;
use super::service_rules::{Forwarding, Frontend, ServiceRule, ServiceRules};
use super::tenants::BRIDGE as TENANT_BRIDGE;
use crate::config::Config;
use crate::net::{Family, Mac, Masquerade};
use crate::node::linux::management::NAME as MANAGEMENT_INTERFACE;
use crate::node::linux::nftables::{TableContent, chain, hook, ranges, rule_lines};

/// The verdict maps that lead to each frontend's chain, in the order in which they are tried.
#[derive(Clone, Copy, PartialEq)]
enum VerdictMap {
    /// External IPs and load balancer addresses.
    External,
    /// Host ports with a `hostIP`, which counts only while it is the host's.
    HostIp,
    /// Node ports and host ports, which are served at every address of the host.
    Port,
    /// Cluster IPs, for the host's own calls.
    Internal,
}

impl VerdictMap {
    const ALL: [Self; 4] = [Self::External, Self::HostIp, Self::Port, Self::Internal];

    fn of(frontend: &Frontend, forwarding: &Forwarding) -> Self {
        match (frontend.address, forwarding) {
            (None, _) => Self::Port,
            (_, Forwarding::HostPort(_)) => Self::HostIp,
            (_, Forwarding::InternalLocal(_)) => Self::Internal,
            _ => Self::External,
        }
    }

    fn name(self, family: Family) -> &'static str {
        match self {
            Self::External => family.pick("outer4", "outer6"),
            Self::HostIp => family.pick("host-ips4", "host-ips6"),
            Self::Port => family.pick("ports4", "ports6"),
            Self::Internal => family.pick("internal4", "internal6"),
        }
    }

    fn declaration(self, family: Family) -> String {
        let address = match self {
            Self::Port => "",
            _ => family.pick("ipv4_addr . ", "ipv6_addr . "),
        };
        let name = self.name(family);
        format!("map {name} {{ type {address}inet_proto . inet_service : verdict; }}\n")
    }

    fn look_up(self, family: Family) -> String {
        let ip = ip_word(family);
        let key = match self {
            // Loopback addresses are left out, since a pod could not reply to a loopback source.
            Self::Port => format!(
                "fib daddr type local {ip} daddr != {}",
                family.pick("127.0.0.0/8", "::1")
            ),
            Self::HostIp => format!("fib daddr type local {ip} daddr ."),
            Self::External | Self::Internal => format!("{ip} daddr ."),
        };
        format!("{key} meta l4proto . th dport vmap @{}", self.name(family))
    }
}

/// The content of the gateway's table.
pub(super) fn table(
    config: &Config,
    service_rules: &ServiceRules,
    relays: &Relays,
) -> TableContent {
    let mut content =
        TableContent::from(base_chains_and_maps(config, serves_loopback(service_rules)));
    for (frontend, service_rule) in service_rules {
        let (protocol, port) = (frontend.protocol.as_str(), frontend.port);
        let (place, key) = match frontend.address {
            Some(ip) => (
                ip.to_string().replace(':', "_"),
                format!("{ip} . {protocol} . {port}"),
            ),
            None => (frontend.family.to_string(), format!("{protocol} . {port}")),
        };
        let name = format!("to-{place}-{protocol}-{port}");
        let map = VerdictMap::of(frontend, &service_rule.forwarding).name(frontend.family);
        content
            .elements
            .insert((map, key), Some(format!("goto {name}")));
        content.chains.insert(
            name,
            rule_lines(&chain_rules(config, frontend, service_rule, relays)),
        );
    }
    content
}

fn base_chains_and_maps(config: &Config, serves_loopback: bool) -> String {
    let mut parts = Vec::new();
    let mut frontend_lookups = Vec::new();
    let mut output = vec![hook("nat", "output", -100)];
    for map in VerdictMap::ALL {
        for family in Family::ALL {
            parts.push(map.declaration(family));
            let rules = if map == VerdictMap::Internal {
                &mut output
            } else {
                &mut frontend_lookups
            };
            rules.push(map.look_up(family));
        }
    }
    output.push("jump frontends".into());

    let mut prerouting = vec![hook("nat", "prerouting", -100)];
    let mut postrouting = vec![hook("nat", "postrouting", 90)];
    // A connection to the host's own node port starts with another source than the bridge's.
    postrouting.push(format!(
        "oifname \"{INTERNAL_BRIDGE}\" fib saddr type local masquerade"
    ));
    let mut forward = vec![hook("filter", "forward", -10)];
    for family in config.network.families() {
        let ip = ip_word(family);
        let [router, host, next_hop, forwarded] = [
            Masquerade::Ovn,
            Masquerade::Host,
            Masquerade::NextHop,
            Masquerade::Relay,
        ]
        .map(|role| config.network.masquerade_address(family, role));
        // The router takes any source of the host's for one of its processes, and
        // `--host-network-namespace` trusts those. So no forwarded packet may claim or get one.
        let to_router = format!("rt {ip} nexthop {next_hop}");
        forward.push(format!("{to_router} fib saddr type local drop"));
        forward.push(format!("{to_router} {ip} saddr {host} drop"));
        if config.features.external_gateways {
            // The router has chosen an external gateway, and nothing has marked the packet for it.
            let (protocol, usual) = (family.pick("ipv4", "ipv6"), Mac::derived_from(next_hop));
            forward.push(format!(
                "iifname \"{INTERNAL_BRIDGE}\" meta nfproto {protocol} ether saddr != {usual} meta {} drop",
                HAS_OUR_MARK.replace("==", "!=")
            ));
        }
        let not_own = format!(
            "{to_router} {ip} daddr != {} fib saddr type != local",
            config.network.masquerade[family]
        );
        let pods = ranges(config.network.pod_ranges(family));
        postrouting.push(format!(
            "{not_own} {ip} saddr {pods} snat {ip} to {forwarded}"
        ));
        // This changes nothing, and so keeps a firewall's later masquerade rule from applying.
        postrouting.push(format!("{not_own} snat {ip} to {ip} saddr"));
        // The gateway router has already chosen a backend for its packets, so skip the DNAT.
        prerouting.push(format!("{ip} saddr {router} return"));
        let masqueraded = ranges(config.network.pod_ranges(family).chain([router.into()]));
        postrouting.push(format!(
            "oifname != {{ \"{MANAGEMENT_INTERFACE}\", \"lo\" }} {ip} saddr {masqueraded} masquerade"
        ));
    }
    prerouting.push("jump frontends".into());

    parts.extend([
        chain("frontends", &frontend_lookups),
        chain("prerouting", &prerouting),
        chain("output", &output),
    ]);
    if config.gateway.mode.is_some() {
        parts.push(chain("postrouting", &postrouting));
        parts.push(chain("forward", &forward));
    }
    if serves_loopback {
        parts.push(chain("loopback-guard", &loopback_guard_rules()));
    }
    parts.concat()
}

/// Whether a host port names an IPv4 loopback address, which the kernel must then let leave the host.
pub(super) fn serves_loopback(service_rules: &ServiceRules) -> bool {
    let mut addresses = service_rules.keys().filter_map(|frontend| frontend.address);
    addresses.any(|address| address.is_ipv4() && address.is_loopback())
}

/// `route_localnet` also lets packets in, and pods must not reach what listens on the host's
/// loopback.
fn loopback_guard_rules() -> Vec<String> {
    let from_pods =
        |field| format!("iifname \"{MANAGEMENT_INTERFACE}\" ip {field} 127.0.0.0/8 drop");
    vec![
        hook("filter", "prerouting", -300),
        from_pods("daddr"),
        from_pods("saddr"),
    ]
}

fn chain_rules(
    config: &Config,
    frontend: &Frontend,
    service_rule: &ServiceRule,
    relays: &Relays,
) -> Vec<String> {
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
            _ if service_rule.sticky => format!(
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

    let relayed = |target: &SocketAddr| relays.towards(frontend.protocol, *target);

    let mut rules = Vec::from_iter(service_rule.admitted.as_deref().map(
        |admitted| match admitted {
            [] => "drop".to_owned(),
            // A set, since the kernel refuses a rule with more than some dozens of comparisons.
            _ => format!("{ip} saddr != {} drop", ranges(admitted.iter().copied())),
        },
    ));
    // A traffic policy of `Local` binds neither the host nor pods.
    let from_inside = |target: &SocketAddr| {
        let tenants = config.networks.segmentation.then_some(TENANT_BRIDGE);
        let interfaces = [MANAGEMENT_INTERFACE].into_iter().chain(tenants);
        let pods = interfaces.map(|name| format!("iifname \"{name}\""));
        let clients = ["fib saddr type local".to_owned()].into_iter().chain(pods);
        Vec::from_iter(clients.map(|client| format!("{client} {}", translate(target))))
    };
    match &service_rule.forwarding {
        Forwarding::Tenant { inside, outside } => {
            if inside != outside {
                rules.extend(from_inside(inside));
            }
            rules.push(translate(outside));
        }
        Forwarding::Cluster(target) => rules.push(translate(target)),
        Forwarding::HostPort(pod) => {
            rules.push(format!("fib saddr type local {}", translate(pod)));
            rules.push(translate(&relayed(pod)));
        }
        Forwarding::InternalLocal(targets) => rules.extend(spread(targets, "reject")),
        Forwarding::Local {
            cluster_ip,
            targets,
            ..
        } => {
            rules.extend(from_inside(cluster_ip));
            rules.extend(spread(&Vec::from_iter(targets.iter().map(relayed)), "drop"));
        }
    }
    rules
}

fn ip_word(family: Family) -> &'static str {
    family.pick("ip", "ip6")
}
