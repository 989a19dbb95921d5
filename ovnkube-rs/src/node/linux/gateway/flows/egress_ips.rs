//! The flows that keep the gateway router from claiming an egress address.

use super::{CLASSIFY, FlowWriter};
use crate::net::{Family, Subnet};

impl FlowWriter<'_> {
    /// OVN answers ARP and solicitations for every address in a NAT row, also from a database that
    /// is out of date. The host answers for the egress addresses that it holds, so the router may
    /// speak only for the shared address, and for the link-local one that it solicits from.
    pub(super) fn egress_ips(&mut self) {
        if !self.bridge.config.features.egress_ip {
            return;
        }
        let uplink = self.forward_outside();
        let arp = format!("{},arp", self.from_router);
        let advertisement = format!("{},icmp6,icmp_type=136", self.from_router);
        self.flows.add(CLASSIFY, 602, &arp, "drop");
        self.flows.add(CLASSIFY, 602, &advertisement, "drop");
        let mut allow = |matches: String| self.flows.add(CLASSIFY, 603, matches, &uplink);
        allow(format!("{advertisement},icmp_code=0,nd_target=fe80::/10"));
        for shared in &self.bridge.end.shared {
            allow(match shared.family() {
                Family::V4 => format!("{arp},arp_spa={}", shared.ip()),
                Family::V6 => format!("{advertisement},icmp_code=0,nd_target={}", shared.ip()),
            });
        }
    }
}
