//! What the northbound database says about pod addresses, for the allocator.

use std::net::IpAddr;

use foldhash::HashMap;
use ovnkube_ovsdb::{Atom, Change, ChangeKind, Datum, Record};

use crate::ipam::{ExistingPort, ExistingPorts};
use crate::objects::{ObjectKey, PodAddresses};
use crate::ovn::connection::ReplicaIndex;
use crate::ovn::names;
use crate::ovn::reconcile::Actual;
use crate::ovn::tables::{NORTHBOUND, SwitchPort};

/// The column has this name in both ports and address sets.
const COLUMN: &str = "addresses";

/// How often each address occurs in a port or an address set. One that occurs is not handed out, so
/// a new pod never inherits what was allowed to an old one.
#[derive(Debug, Default)]
pub(crate) struct AddressRefCounts {
    counts: HashMap<IpAddr, u32>,
    /// The addresses whose count has fallen to zero. `None` on a standby, which has no use for
    /// them.
    released: Option<Vec<IpAddr>>,
}

fn ips(datum: &Datum) -> impl Iterator<Item = IpAddr> {
    let words = datum
        .atoms()
        .iter()
        .filter_map(Atom::as_str)
        .flat_map(str::split_whitespace);
    words.filter_map(|word| word.parse().ok())
}

impl ReplicaIndex for AddressRefCounts {
    fn clear(&mut self) {
        let all = self.counts.drain().map(|(address, _)| address);
        if let Some(released) = &mut self.released {
            released.extend(all);
        }
    }

    fn observe(&mut self, change: &Change) {
        let column = NORTHBOUND
            .get(change.table.index())
            .and_then(|table| table.column_index(COLUMN));
        let (Some(column), Some(record)) = (column, change.row::<Record>()) else {
            return;
        };
        match change.kind {
            ChangeKind::Modified(columns) => {
                for changed in columns.iter().filter(|changed| changed.column == column) {
                    self.add(&changed.added);
                    self.remove(&changed.removed);
                }
            }
            ChangeKind::Deleted => self.remove(&record[column]),
            _ => self.add(&record[column]),
        }
    }
}

impl AddressRefCounts {
    fn add(&mut self, datum: &Datum) {
        for address in ips(datum) {
            *self.counts.entry(address).or_default() += 1;
        }
    }

    fn remove(&mut self, datum: &Datum) {
        for address in ips(datum) {
            if let Some(count @ 2..) = self.counts.get_mut(&address) {
                *count -= 1;
            } else if let (Some(_), Some(released)) =
                (self.counts.remove(&address), &mut self.released)
            {
                released.push(address);
            }
        }
    }

    pub fn take_released(&mut self) -> Vec<IpAddr> {
        self.released.replace(Vec::new()).unwrap_or_default()
    }
}

pub(super) struct Ports<'a> {
    pub actual: &'a Actual,
    pub addresses: &'a AddressRefCounts,
}

impl ExistingPorts for Ports<'_> {
    fn port(&self, pod: &ObjectKey) -> Option<ExistingPort> {
        let table = SwitchPort::TABLE;
        let record = self.actual.find(&table.key(names::pod_port(pod)))?;
        let addresses = table.value(record, COLUMN)?;
        let mac = addresses
            .as_str()?
            .split_whitespace()
            .next()?
            .parse()
            .ok()?;
        Some(ExistingPort {
            pod_uid: table
                .entry(record, "options", "iface-id-ver")
                .map(Into::into),
            addresses: PodAddresses {
                ips: ips(addresses).collect(),
                mac,
            },
        })
    }

    fn overlay_address(&self, node: &str) -> Option<IpAddr> {
        let table = SwitchPort::TABLE;
        let record = self.actual.find(&table.key(names::overlay_port(node)))?;
        ips(table.value(record, COLUMN)?).next()
    }

    fn holds_address(&self, address: IpAddr) -> bool {
        self.addresses.counts.contains_key(&address)
    }
}
