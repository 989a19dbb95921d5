//! A shared gateway's flows for node ports, external and load balancer IPs, and host ports.

use std::collections::BTreeSet;

use super::{
    CLASSIFY, FlowWriter, MARK_HOST, MARK_RELAYED, MARK_ROUTER, NODE_PORTS, SERVED_SOURCE,
    SERVICE_RULES, TO_ROUTER, commit, ip_word,
};
use crate::net::{Family, Masquerade, Protocol, Subnet};
use crate::node::linux::gateway::relays::Relays;
use crate::node::linux::gateway::service_rules::{Forwarding, Frontend, ServiceRule, ServiceRules};

/// Above the source ports that Linux and the router choose by default.
const FIRST_SPARE_PORT: u32 = 61_000;

impl FlowWriter<'_> {
    pub(super) fn service_rules(&mut self, service_rules: &ServiceRules) {
        let end = self.bridge.end;
        for &address in &end.host_ips {
            let ip = ip_word(Family::of(address));
            let onward = format!("goto_table:{NODE_PORTS}");
            self.flows.add(
                SERVICE_RULES,
                50,
                format_args!("{ip},{ip}_dst={address}"),
                onward,
            );
        }
        for (frontend, service_rule) in service_rules {
            let is_here = match service_rule.forwarding {
                Forwarding::InternalLocal(_) => false,
                Forwarding::HostPort(_) => {
                    frontend.address.is_none_or(|ip| end.host_ips.contains(&ip))
                }
                _ => true,
            };
            if is_here && end.shared.iter().any(|it| it.family() == frontend.family) {
                self.service_rule(frontend, service_rule);
                self.divert_served_source_port(frontend, &service_rule.forwarding);
            }
        }
        self.spare_source_ports(service_rules);
    }

    fn service_rule(&mut self, frontend: &Frontend, service_rule: &ServiceRule) {
        let Self {
            flows,
            to_host,
            to_router,
            check_size,
            zone,
            ..
        } = self;
        let ip = ip_word(frontend.family);
        let onward = match &service_rule.forwarding {
            Forwarding::Local { on_host: true, .. } | Forwarding::Tenant { .. } => {
                format!("ct({}),{to_host}", commit(*zone, MARK_HOST))
            }
            // This goes through the router, so that the pod and its policies see the client's address.
            Forwarding::HostPort(pod) => {
                format!(
                    "ct(nat(dst={pod}),{},table={TO_ROUTER})",
                    commit(*zone, MARK_ROUTER)
                )
            }
            _ => format!("ct({}),{check_size}{to_router}", commit(*zone, MARK_ROUTER)),
        };
        let port = format!(
            "{},tp_dst={}",
            protocol_word(frontend.protocol, frontend.family),
            frontend.port
        );
        let (table, matches) = match frontend.address {
            Some(address) => (SERVICE_RULES, format!("{port},{ip}_dst={address}")),
            None => (NODE_PORTS, port),
        };
        let Some(admitted) = &service_rule.admitted else {
            return flows.add(table, 100, matches, onward);
        };
        flows.add(table, 100, &matches, "drop");
        for range in admitted {
            flows.add(
                table,
                110,
                format_args!("{matches},{ip}_src={range}"),
                &onward,
            );
        }
    }

    /// Every incoming UDP packet for a frontend goes to the side that serves it, host or router. If
    /// the other side sends from that port, its source port is rewritten so that it still gets its
    /// replies.
    fn divert_served_source_port(&mut self, frontend: &Frontend, forwarding: &Forwarding) {
        let is_own = |ip| self.bridge.end.own_ips.contains(&ip);
        if frontend.protocol != Protocol::Udp || !frontend.address.is_none_or(is_own) {
            return;
        }
        let (host, router) = ((&self.from_host, ""), (&self.from_router, self.untag));
        let callers = match forwarding {
            Forwarding::Local { on_host: true, .. } | Forwarding::Tenant { .. } => vec![router],
            Forwarding::HostPort(_) => vec![host, router],
            _ => vec![host],
        };
        let (ip, udp) = (
            ip_word(frontend.family),
            protocol_word(Protocol::Udp, frontend.family),
        );
        let source = frontend
            .address
            .map(|it| format!(",{ip}_src={it}"))
            .unwrap_or_default();
        for (caller, untag) in callers {
            let matches = format!("{caller},{udp},tp_src={}{source}", frontend.port);
            self.flows.add(
                CLASSIFY,
                103,
                matches,
                format_args!("{untag}goto_table:{SERVED_SOURCE}"),
            );
        }
    }

    /// SNATs diverted UDP to the widest range of high ports that has no frontend.
    fn spare_source_ports(&mut self, service_rules: &ServiceRules) {
        let served = service_rules
            .keys()
            .filter(|it| it.protocol == Protocol::Udp);
        let mut bounds =
            BTreeSet::from_iter(served.map(|it| u32::from(it.port))).split_off(&FIRST_SPARE_PORT);
        bounds.extend([FIRST_SPARE_PORT - 1, 1 << 16]);
        let gaps = bounds.iter().zip(bounds.iter().skip(1));
        let widest = gaps
            .filter(|(low, high)| **high > **low + 1)
            .max_by_key(|(low, high)| **high - **low);
        let senders = [
            (self.from_host.clone(), MARK_HOST, "NORMAL"),
            (
                format!("in_port={}", self.patch),
                MARK_ROUTER,
                &self.to_outside,
            ),
        ];
        for (from, mark, onward) in senders {
            let commit = commit(self.zone, mark);
            for family in Family::ALL {
                let matches = format!("{from},{}", ip_word(family));
                self.flows.add(
                    SERVED_SOURCE,
                    0,
                    matches,
                    format_args!("ct({commit}),{onward}"),
                );
            }
            for (&address, (low, high)) in self.bridge.end.own_ips.iter().zip(widest.iter().cycle())
            {
                let ip = ip_word(Family::of(address));
                let first = std::net::SocketAddr::new(address, (**low + 1) as u16);
                let translate = format!("ct(nat(src={first}-{}),{commit}),{onward}", **high - 1);
                self.flows.add(
                    SERVED_SOURCE,
                    100,
                    format_args!("{from},{ip},{ip}_src={address}"),
                    translate,
                );
            }
        }
    }

    pub(super) fn relays(&mut self, relays: &Relays) {
        let (from_host, zone) = (&self.from_host, self.zone);
        for shared in &self.bridge.end.shared {
            let (network, ip) = (&self.bridge.config.network, ip_word(shared.family()));
            let relay = network.masquerade_address(shared.family(), Masquerade::Relay);
            // Conntrack alone translates ICMP errors, later fragments, and connections whose relay
            // has gone or changed its port.
            let by_conntrack = format!("ct(zone={zone},nat,table={TO_ROUTER})");
            self.flows.add(
                CLASSIFY,
                500,
                format_args!("{from_host},{ip},{ip}_dst={relay}"),
                by_conntrack,
            );
            self.flows.add(
                TO_ROUTER,
                100,
                format_args!("{ip},{ip}_dst={relay}"),
                "drop",
            );
        }
        for (protocol, relay, pod) in relays.iter() {
            let family = Family::of(pod.ip());
            let (ip, protocol) = (ip_word(family), protocol_word(protocol, family));
            let matches = format!(
                "{from_host},{protocol},{ip}_dst={},tp_dst={}",
                relay.ip(),
                relay.port()
            );
            let onward = format!(
                "ct(nat(dst={pod}),{},table={TO_ROUTER})",
                commit(zone, MARK_RELAYED)
            );
            self.flows.add(CLASSIFY, 510, matches, onward);
        }
    }
}

fn protocol_word(protocol: Protocol, family: Family) -> String {
    format!("{}{}", protocol.as_str(), family.pick("", "6"))
}
