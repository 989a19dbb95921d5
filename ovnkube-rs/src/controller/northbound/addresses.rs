//! What the northbound database says about pod addresses, for the allocator.

use std::net::IpAddr;
use std::sync::Arc;

use foldhash::HashMap;
use ovnkube_ovsdb::{Atom, Change, ChangeKind, Datum, Record, Uuid};
use smol_str::SmolStr;

use crate::ipam::{ExistingPort, ExistingPorts, NetworkAddress, Reservation};
use crate::networks::Network;
use crate::objects::{ObjectKey, PodAddresses};
use crate::ovn::connection::ReplicaIndex;
use crate::ovn::names;
use crate::ovn::reconcile::Actual;
use crate::ovn::rows::Table;
use crate::ovn::tables::{NORTHBOUND, SwitchPort};

/// The column has this name in both ports and address sets.
const COLUMN: &str = "addresses";

/// How often each address occurs in a port or an address set. One that occurs is not handed out, so
/// a new pod never inherits what was allowed to an old one.
#[derive(Debug, Default)]
pub(crate) struct AddressRefCounts {
    counts: HashMap<NetworkAddress, u32>,
    /// The network of each row that is not the default network's, as it was when the row appeared.
    networks: HashMap<Uuid, SmolStr>,
    /// The addresses whose count has fallen to zero. `None` on a standby, which has no use for
    /// them.
    released: Option<Vec<NetworkAddress>>,
}

fn network_of(table: &Table, record: &Record) -> Option<SmolStr> {
    let id = |key| table.entry(record, "external_ids", key);
    let controller = || id(names::CONTROLLER_KEY)?.strip_suffix(names::CONTROLLER_SUFFIX);
    let name = id(names::NETWORK_KEY).or_else(controller)?;
    (name != "default").then(|| name.into())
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
        self.networks.clear();
        let all = self.counts.drain().map(|(address, _)| address);
        if let Some(released) = &mut self.released {
            released.extend(all);
        }
    }

    fn observe(&mut self, change: &Change) {
        let table = NORTHBOUND.get(change.table.index());
        let column = table.and_then(|table| table.column_index(COLUMN));
        let (Some(table), Some(column), Some(record)) = (table, column, change.row::<Record>())
        else {
            return;
        };
        match change.kind {
            ChangeKind::Modified(columns) => {
                let network = self.networks.get(&change.uuid).cloned();
                for changed in columns.iter().filter(|changed| changed.column == column) {
                    self.add(&network, &changed.added);
                    self.remove(&network, &changed.removed);
                }
            }
            ChangeKind::Deleted => {
                let network = self.networks.remove(&change.uuid);
                self.remove(&network, &record[column]);
            }
            _ => {
                let network = network_of(table, record);
                self.add(&network, &record[column]);
                self.networks.extend(network.map(|it| (change.uuid, it)));
            }
        }
    }
}

impl AddressRefCounts {
    fn add(&mut self, network: &Option<SmolStr>, datum: &Datum) {
        for address in ips(datum) {
            *self.counts.entry((network.clone(), address)).or_default() += 1;
        }
    }

    fn remove(&mut self, network: &Option<SmolStr>, datum: &Datum) {
        for address in ips(datum).map(|address| (network.clone(), address)) {
            if let Some(count @ 2..) = self.counts.get_mut(&address) {
                *count -= 1;
            } else if let (Some(_), Some(released)) =
                (self.counts.remove(&address), &mut self.released)
            {
                released.push(address);
            }
        }
    }

    pub fn take_released(&mut self) -> Vec<NetworkAddress> {
        self.released.replace(Vec::new()).unwrap_or_default()
    }
}

pub(super) struct Ports<'a> {
    pub actual: &'a Actual,
    pub addresses: &'a AddressRefCounts,
    pub network: Arc<Network>,
}

impl ExistingPorts for Ports<'_> {
    fn port(&self, pod: &ObjectKey) -> Option<ExistingPort> {
        let table = SwitchPort::TABLE;
        let record = self.actual.find(&table.key(self.network.pod_port(pod)))?;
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

    fn reserved_address(&self, reservation: &Reservation, node: &str) -> Option<IpAddr> {
        let table = SwitchPort::TABLE;
        let record = self
            .actual
            .find(&table.key((reservation.port)(&self.network.scoped(node))))?;
        ips(table.value(record, COLUMN)?).next()
    }

    fn holds_address(&self, address: IpAddr) -> bool {
        let network = self.network.row_label().cloned();
        self.addresses.counts.contains_key(&(network, address))
    }

    fn holds_address_on(&self, network: &SmolStr, address: IpAddr) -> bool {
        (self.addresses.counts).contains_key(&(Some(network.clone()), address))
    }
}
