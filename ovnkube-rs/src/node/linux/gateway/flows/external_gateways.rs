//! The flows between the gateway router and the next hops of AdminPolicyBasedExternalRoutes.

use std::net::IpAddr;

use super::{CLASSIFY, FlowWriter, MARK_ROUTER, MARK_TO_POD, OUTBOUND, commit, ip_word};
use crate::net::Family;
use crate::ovn::marks::TO_EXTERNAL_GATEWAY;

const BFD_PORT: u16 = 3784;

impl FlowWriter<'_> {
    pub(super) fn external_gateways(&mut self, shared_ip: IpAddr) {
        let (config, family) = (self.bridge.config, Family::of(shared_ip));
        let (ip, udp) = (ip_word(family), family.pick("udp", "udp6"));
        let Self {
            flows,
            from_router,
            from_outside,
            untag,
            to_host,
            to_router,
            to_outside,
            check_size,
            zone,
            ..
        } = self;

        // The host may run BFD too, and each side ignores the other's sessions.
        let bfd = format!("{udp},tp_dst={BFD_PORT}");
        let incoming = format!("{from_outside},{bfd},{ip}_dst={shared_ip}");
        flows.add(
            CLASSIFY,
            65,
            incoming,
            format_args!("{untag}{to_host},{to_router}"),
        );
        // A pod's datagram to that port has passed two routers, so it has a lower TTL.
        let outgoing = format!("{from_router},{bfd},{ip}_src={shared_ip},nw_ttl=255");
        flows.add(CLASSIFY, 107, outgoing, format_args!("{untag}{to_outside}"));

        // The router has chosen the hop, so these never go by the host's routes.
        let marked = format!("{from_router},pkt_mark={TO_EXTERNAL_GATEWAY},{ip}");
        let send = format!("{untag}ct({}),{to_outside}", commit(*zone, MARK_ROUTER));
        flows.add(
            CLASSIFY,
            106,
            format_args!("{marked},{ip}_src={shared_ip}"),
            &send,
        );
        if !config.egress.shows_pods_to_gateways {
            return;
        }
        for range in config.network.pod_ranges(family) {
            flows.add(
                CLASSIFY,
                111,
                format_args!("{marked},{ip}_src={range}"),
                &send,
            );
        }

        // These rank below the drop of packets that claim an inner source.
        let admit = format!(
            "{untag}ct({}),{check_size}{to_router}",
            commit(*zone, MARK_TO_POD)
        );
        for pod in (self.bridge.exposed_pods.iter()).filter(|it| Family::of(**it) == family) {
            flows.add(
                CLASSIFY,
                66,
                format_args!("{from_outside},{ip},{ip}_dst={pod}"),
                &admit,
            );
            let replies = format!("{ip},{ip}_src={pod},ct_state=+trk+rpl,ct_mark={MARK_TO_POD}");
            flows.add(OUTBOUND, 105, replies, &to_outside);
        }
    }
}
