//! Which OVN the rows are for, so that a work-around is planned only where it is needed.

/// A release of OVN, as far as the planners tell them apart. Each variant covers the releases up
/// to the next one.
///
/// It is read from the northbound schema, which is upgraded together with ovn-northd. OVN requires
/// every ovn-controller to be at least as new as that.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum OvnRelease {
    V23_03,
    V23_06,
    V23_09,
    V24_03,
    V24_09,
    /// Assumed where there is no database to ask.
    #[default]
    V25_03,
    V25_09,
}

impl OvnRelease {
    /// A version that cannot be read gets every work-around, since those are right on all releases.
    pub fn of_northbound_schema(version: &str) -> Self {
        let mut numbers = version.split('.').map(|number| number.parse::<u32>().ok());
        let [major, minor, patch] = [(); 3].map(|()| numbers.next().flatten());
        match major.zip(minor).unwrap_or_default() {
            (8.., _) | (7, 12..) => Self::V25_09,
            (7, 11) => Self::V25_03,
            (7, 6..) => Self::V24_09,
            (7, 3..) => Self::V24_03,
            (7, 1..) => Self::V23_09,
            (7, 0) if patch >= Some(4) => Self::V23_06,
            _ => Self::V23_03,
        }
    }

    /// Whether ACLs have a `tier` and the action `pass`.
    pub fn has_acl_tiers(self) -> bool {
        self >= Self::V23_06
    }

    /// Whether a load balancer's `skip_snat` is ignored for a client that has an affinity session.
    pub fn sessions_ignore_skip_snat(self) -> bool {
        self < Self::V23_09
    }

    /// Whether an ICMP error that a router raises after its NAT quotes the packet as it was sent.
    pub fn translates_late_icmp_errors(self) -> bool {
        self >= Self::V24_03
    }

    /// Whether ovn-northd follows a change to a load balancer without computing all logical flows again.
    pub fn follows_load_balancers(self) -> bool {
        self >= Self::V24_03
    }

    /// Whether ovn-northd follows a new port, but computes all logical flows again if that is a port
    /// group's first member on its switch.
    pub fn recomputes_when_a_group_reaches_a_switch(self) -> bool {
        (Self::V24_03..Self::V25_09).contains(&self)
    }

    /// Whether template load balancers are used. Older releases have them too, but are untested.
    pub fn has_usable_templates(self) -> bool {
        self >= Self::V25_03
    }

    /// Whether a QoS row can set `pkt.mark`.
    pub fn has_qos_marks(self) -> bool {
        self >= Self::V24_03
    }

    /// Whether a load balancer can choose its backend by the client's IPv6 address.
    pub fn hashes_ipv6_addresses(self) -> bool {
        self >= Self::V25_03
    }

    /// Whether a packet that waited for ARP or neighbour discovery is sent on without its NAT.
    pub fn buffered_packets_lose_nat(self) -> bool {
        self < Self::V24_09
    }

    /// Whether a NAT row can have a `match` and a `priority`.
    pub fn has_conditional_nat(self) -> bool {
        self >= Self::V24_09
    }

    /// Whether a route with `ecmp_symmetric_reply` is an ECMP group even if it is the only one.
    pub fn groups_a_lone_symmetric_route(self) -> bool {
        self >= Self::V25_03
    }

    /// Whether ovn-controller writes no hairpin flows when an existing load balancer is attached
    /// to one more switch.
    pub fn misses_late_hairpin_flows(self) -> bool {
        self < Self::V25_09
    }
}

#[cfg(test)]
mod tests {
    use super::OvnRelease::{self, *};

    #[test]
    fn each_release_is_known_by_its_schema() {
        for (schema, release) in [
            ("7.0.0", V23_03),
            ("7.0.4", V23_06),
            ("7.1.0", V23_09),
            ("7.3.0", V24_03),
            ("7.6.0", V24_09),
            ("7.11.0", V25_03),
            ("7.12.0", V25_09),
            ("8.0.0", V25_09),
            ("6.3.0", V23_03),
            ("", V23_03),
        ] {
            assert_eq!(
                OvnRelease::of_northbound_schema(schema),
                release,
                "{schema}"
            );
        }
    }
}
