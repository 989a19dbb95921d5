//! An endpoint's ACLs: which lists are accepted, and what they let through. The tests on Linux
//! include this file, to judge packets by the ACLs that the stand-in holds.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::Value;

const ANY_PROTOCOL: u32 = 256;
const MOST_ENTRIES: usize = 4000;

/// Seen from the endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum Direction {
    /// To the endpoint.
    In,
    /// From the endpoint.
    Out,
}

/// The first packet of a connection. ACLs are stateful, so the rest follow it.
#[derive(Clone, Copy, Debug)]
pub struct Packet {
    /// Who opens the connection.
    pub direction: Direction,
    /// The number of the IP protocol.
    pub protocol: u32,
    /// The endpoint's own address and port.
    pub local: (Ipv4Addr, u16),
    /// The peer's address and port.
    pub remote: (Ipv4Addr, u16),
}

#[derive(PartialEq, Deserialize)]
enum Action {
    Allow,
    Block,
}

#[derive(PartialEq, Deserialize)]
enum RuleType {
    Host,
    Switch,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "PascalCase")]
struct Settings {
    rule_type: RuleType,
    direction: Direction,
    action: Action,
    priority: Option<u16>,
    protocols: Option<String>,
    local_addresses: Option<String>,
    remote_addresses: Option<String>,
    local_ports: Option<String>,
    remote_ports: Option<String>,
}

/// An empty list matches anything.
type Ranges = Vec<RangeInclusive<u32>>;

struct Rule {
    settings: Settings,
    /// The protocol, the local and remote addresses, and the local and remote ports.
    conditions: [Ranges; 5],
}

/// The ACLs of one endpoint, in the order of their priorities.
pub struct Acls(Vec<Rule>);

impl Acls {
    /// Reads the ACLs among an endpoint's `Policies`. It refuses what Windows might take in more than
    /// one way, such as equal priorities.
    pub fn read(policies: &Value) -> Result<Self, String> {
        let all = policies.as_array().into_iter().flatten();
        let acls = all.filter(|policy| policy["Type"] == "ACL");
        let rules: Result<Vec<_>, _> = acls.map(|acl| Rule::read(&acl["Settings"])).collect();
        let mut rules = rules?;
        rules.sort_by_key(|rule| rule.settings.priority);
        for direction in [Direction::In, Direction::Out] {
            let settings = rules.iter().map(|rule| &rule.settings);
            let switch = settings.filter(|it| it.rule_type == RuleType::Switch);
            let priorities = (switch.filter(|it| it.direction == direction)).map(|it| it.priority);
            if !priorities.is_sorted_by(|one, next| one < next) {
                return Err(format!("two {direction:?} ACLs have the same priority"));
            }
        }
        Ok(Self(rules))
    }

    /// An endpoint without ACLs is open. With any, both the host's firewall and the switch must have
    /// a rule that allows the packet.
    pub fn allow(&self, packet: Packet) -> bool {
        let passes = |layer| {
            let mut rules = self.0.iter().filter(|it| it.settings.rule_type == layer);
            let first = rules.find(|rule| rule.matches(packet));
            first.is_some_and(|rule| rule.settings.action == Action::Allow)
        };
        self.0.is_empty() || (passes(RuleType::Host) && passes(RuleType::Switch))
    }
}

impl Rule {
    fn read(document: &Value) -> Result<Self, String> {
        let settings = Settings::deserialize(document).map_err(|error| error.to_string())?;
        let conditions = [
            list(&settings.protocols, protocol)?,
            list(&settings.local_addresses, addresses)?,
            list(&settings.remote_addresses, addresses)?,
            list(&settings.local_ports, ports)?,
            list(&settings.remote_ports, ports)?,
        ];
        let has_ports = settings.local_ports.is_some() || settings.remote_ports.is_some();
        if has_ports && !matches!(settings.protocols.as_deref(), Some("6" | "17")) {
            return Err("only TCP and UDP have ports".to_owned());
        }
        let has_priority = settings
            .priority
            .is_some_and(|it| (100..65500).contains(&it));
        if settings.rule_type == RuleType::Switch && !has_priority {
            return Err("a switch's ACL needs a priority from 100 to 65499".to_owned());
        }
        Ok(Self {
            settings,
            conditions,
        })
    }

    fn matches(&self, packet: Packet) -> bool {
        let values = [
            packet.protocol,
            packet.local.0.to_bits(),
            packet.remote.0.to_bits(),
            packet.local.1.into(),
            packet.remote.1.into(),
        ];
        let holds = |(ranges, value): (&Ranges, u32)| {
            ranges.is_empty() || ranges.iter().any(|range| range.contains(&value))
        };
        self.settings.direction == packet.direction && self.conditions.iter().zip(values).all(holds)
    }
}

fn list(
    text: &Option<String>,
    read: fn(&str) -> Option<RangeInclusive<u32>>,
) -> Result<Ranges, String> {
    let items = Vec::from_iter(text.iter().flat_map(|text| text.split(',')));
    if items.len() > MOST_ENTRIES {
        return Err(format!("an ACL lists {} entries", items.len()));
    }
    let read = |item| read(item).ok_or_else(|| format!("{item:?} is not valid in an ACL"));
    items.into_iter().map(read).collect()
}

fn protocol(text: &str) -> Option<RangeInclusive<u32>> {
    match text.parse().ok()? {
        ANY_PROTOCOL => Some(0..=255),
        number => (number < ANY_PROTOCOL).then_some(number..=number),
    }
}

fn addresses(text: &str) -> Option<RangeInclusive<u32>> {
    let (address, prefix) = text.split_once('/').unwrap_or((text, "32"));
    let first = address.parse::<Ipv4Addr>().ok()?.to_bits();
    let prefix = prefix.parse().ok().filter(|bits| *bits <= 32)?;
    let host_mask = u32::MAX.checked_shr(prefix).unwrap_or(0);
    (first & host_mask == 0).then_some(first..=first | host_mask)
}

fn ports(text: &str) -> Option<RangeInclusive<u32>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let (first, last) = (first.parse::<u16>().ok()?, last.parse::<u16>().ok()?);
    (0 < first && first <= last).then_some(first.into()..=last.into())
}
