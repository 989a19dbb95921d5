//! Addresses and neighbours.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use rtnetlink::packet_route::RouteNetlinkMessage::{
    DelAddress, DelNeighbour, GetAddress, GetNeighbour, NewAddress, NewNeighbour,
};
use rtnetlink::packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage, AddressProtocol,
    AddressScope, CacheInfo,
};
use rtnetlink::packet_route::neighbour::{
    NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};

use super::{ActionContext, KernelError, Link, Netlink, address_family};
use crate::net::{Family, Mac, Subnet};

/// Marks an egress address. Go ovnkube uses the same protocol, and nmstate knows it.
const EGRESS_PROTOCOL: AddressAttribute = AddressAttribute::Protocol(AddressProtocol::Other(85));
/// Marks it before Linux 5.18, which keeps no protocol. With no prefix route, it has no other effect.
const EGRESS_METRIC: AddressAttribute = AddressAttribute::RoutePriority(858_585);

#[derive(Debug, Clone, PartialEq)]
pub(in crate::node::linux) struct Address {
    /// The index of its link.
    pub link: u32,
    pub cidr: IpNetwork,
    /// The kernel's full netlink message, for copying the address to another link.
    pub message: AddressMessage,
}

impl Address {
    fn read(message: AddressMessage) -> Option<Self> {
        let mut own = None;
        for attribute in &message.attributes {
            match attribute {
                // Where both are present, `Address` may be a point-to-point peer's.
                AddressAttribute::Local(ip) => own = Some(*ip),
                AddressAttribute::Address(ip) => own = own.or(Some(*ip)),
                _ => {}
            }
        }
        Some(Self {
            link: message.header.index,
            cidr: IpNetwork::new(own?, message.header.prefix_len).ok()?,
            message,
        })
    }

    /// Whether this is a deprecated, duplicate or temporary IPv6 address.
    pub fn is_transient(&self) -> bool {
        use AddressHeaderFlags as Flags;
        // IPv6 uses the flag of IPv4's secondary addresses for temporary ones.
        let transient = Flags::Deprecated | Flags::Dadfailed | Flags::Secondary;
        self.cidr.is_ipv6() && self.message.header.flags.intersects(transient)
    }

    /// Whether the address expires unless DHCP or a router advertisement renews it.
    pub fn is_leased(&self) -> bool {
        !(self.message.header.flags).contains(AddressHeaderFlags::Permanent)
    }

    /// Whether the address is neither loopback nor link-local.
    pub fn is_global(&self) -> bool {
        let scope = self.message.header.scope;
        matches!(scope, AddressScope::Universe | AddressScope::Site)
    }

    /// Whether it is a /32 or a /128.
    pub fn is_single(&self) -> bool {
        self.cidr.last_offset() == 0
    }

    /// Whether [`Netlink::add_egress_address`] made it.
    pub fn has_egress_metric(&self) -> bool {
        self.message.attributes.contains(&EGRESS_METRIC)
    }

    fn is_egress(&self) -> bool {
        let has_protocol = self.message.attributes.contains(&EGRESS_PROTOCOL);
        self.is_single() && (has_protocol || self.has_egress_metric())
    }
}

impl Netlink {
    /// The host's own addresses, on every link. Those that it holds for EgressIPs are left out.
    pub fn addresses(&mut self) -> Result<Vec<Address>, KernelError> {
        let mut addresses = self.all_addresses()?;
        addresses.retain(|address| !address.is_egress());
        Ok(addresses)
    }

    /// The addresses that the host holds for EgressIPs.
    pub fn egress_addresses(&mut self) -> Result<Vec<Address>, KernelError> {
        let mut addresses = self.all_addresses()?;
        addresses.retain(Address::is_egress);
        Ok(addresses)
    }

    fn all_addresses(&mut self) -> Result<Vec<Address>, KernelError> {
        let replies = self.dump(GetAddress(AddressMessage::default()));
        let replies = replies.attempt(|| "list the addresses".into())?;
        let addresses = replies.into_iter().filter_map(|reply| match reply {
            NewAddress(message) => Address::read(message),
            _ => None,
        });
        Ok(addresses.collect())
    }

    /// Adds an address that is usable at once, without duplicate address detection.
    pub fn add_address(&mut self, link: &Link, cidr: IpNetwork) -> Result<(), KernelError> {
        let mut message = address_message(link, cidr);
        match cidr {
            IpNetwork::V4(cidr) if cidr.prefix() < 31 => {
                let broadcast = AddressAttribute::Broadcast(cidr.broadcast());
                message.attributes.push(broadcast);
            }
            IpNetwork::V4(_) => {}
            IpNetwork::V6(_) => message.header.flags = AddressHeaderFlags::Nodad,
        }
        let outcome = self.request(NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE);
        outcome
            .map(drop)
            .attempt(|| format!("add address {cidr} to {}", link.name))
    }

    /// Adds an address for which the host answers ARP or ND, and which it never chooses as a source.
    /// In IPv4 a /32 matches no next hop, and in IPv6 the address is deprecated from the start.
    pub fn add_egress_address(&mut self, link: &Link, ip: IpAddr) -> Result<(), KernelError> {
        let mut message = address_message(link, ip.into());
        let mut flags = AddressFlags::Noprefixroute;
        if ip.is_ipv6() {
            flags |= AddressFlags::Nodad;
            let mut lifetimes = CacheInfo::default();
            lifetimes.ifa_valid = u32::MAX;
            (message.attributes).push(AddressAttribute::CacheInfo(lifetimes));
        }
        let flags = AddressAttribute::Flags(flags);
        (message.attributes).extend([flags, EGRESS_PROTOCOL, EGRESS_METRIC]);
        let outcome = self.request(NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE);
        outcome
            .map(drop)
            .attempt(|| format!("add egress address {ip} to {}", link.name))
    }

    pub fn delete_address(&mut self, link: &Link, cidr: IpNetwork) -> Result<(), KernelError> {
        let outcome = self.delete(DelAddress(address_message(link, cidr)));
        outcome.attempt(|| format!("remove address {cidr} from {}", link.name))
    }

    /// Makes a permanent neighbour entry, in place of any other for `ip`.
    pub fn set_neighbour(&mut self, link: &Link, ip: IpAddr, mac: Mac) -> Result<(), KernelError> {
        let mut message = neighbour_message(link, ip);
        message.header.state = NeighbourState::Permanent;
        let mac = NeighbourAttribute::LinkLayerAddress(mac.0.to_vec());
        message.attributes.push(mac);
        let outcome = self.request(NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE);
        outcome
            .map(drop)
            .attempt(|| format!("set neighbour {ip} on {}", link.name))
    }

    pub fn delete_neighbour(&mut self, link: &Link, ip: IpAddr) -> Result<(), KernelError> {
        let outcome = self.delete(DelNeighbour(neighbour_message(link, ip)));
        outcome.attempt(|| format!("remove neighbour {ip} from {}", link.name))
    }

    /// Makes the kernel send ARP or ND for `ip` now, even if it has an entry. A permanent entry is
    /// left alone.
    pub fn probe_neighbour(&mut self, link: &Link, ip: IpAddr) -> Result<(), KernelError> {
        use NeighbourState::{Delay, Noarp, Permanent, Probe, Reachable, Stale};
        let mut message = neighbour_message(link, ip);
        let known = self
            .request(GetNeighbour(message.clone()), 0)
            .unwrap_or_default();
        let state = known.iter().find_map(|reply| match reply {
            NewNeighbour(entry) => Some(entry.header.state),
            _ => None,
        });
        match state {
            Some(Permanent | Noarp | Probe) => Ok(()),
            Some(Reachable | Stale | Delay) => {
                message.header.state = Probe;
                let outcome = self.request(NewNeighbour(message), NLM_F_REPLACE).map(drop);
                outcome.attempt(|| format!("probe neighbour {ip} on {}", link.name))
            }
            _ => self.resolve_neighbour(link, ip),
        }
    }

    /// The MAC that the kernel has for `ip`.
    pub fn neighbour_mac(&mut self, link: &Link, ip: IpAddr) -> Option<Mac> {
        let known = self.request(GetNeighbour(neighbour_message(link, ip)), 0);
        let Some(NewNeighbour(entry)) = known.ok()?.pop() else {
            return None;
        };
        entry.attributes.into_iter().find_map(|it| match it {
            NeighbourAttribute::LinkLayerAddress(mac) => mac.try_into().ok().map(Mac),
            _ => None,
        })
    }

    /// Has the kernel find the MAC of `ip`, as if a packet were waiting for it.
    pub fn resolve_neighbour(&mut self, link: &Link, ip: IpAddr) -> Result<(), KernelError> {
        let mut message = neighbour_message(link, ip);
        message.header.flags = NeighbourFlags::Use;
        let outcome = self.request(NewNeighbour(message), NLM_F_CREATE);
        outcome
            .map(drop)
            .attempt(|| format!("resolve neighbour {ip} on {}", link.name))
    }
}

fn address_message(link: &Link, cidr: IpNetwork) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.family = address_family(cidr.family());
    message.header.index = link.index;
    message.header.prefix_len = cidr.prefix();
    message.attributes = vec![
        AddressAttribute::Address(cidr.ip()),
        AddressAttribute::Local(cidr.ip()),
    ];
    message
}

fn neighbour_message(link: &Link, ip: IpAddr) -> NeighbourMessage {
    let mut message = NeighbourMessage::default();
    message.header.family = address_family(Family::of(ip));
    message.header.ifindex = link.index;
    message.attributes = vec![NeighbourAttribute::Destination(ip.into())];
    message
}
