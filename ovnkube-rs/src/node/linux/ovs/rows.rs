//! The columns that the agent reads, and the changes that it makes most often.

use std::collections::{BTreeMap, BTreeSet};

use ovnkube_ovsdb::{
    Atom, Condition, Datum, Index, Monitor, Mutation, Replica, Table, TableRequest, Transaction,
    TypedRow, Uuid, table,
};
use smol_str::format_smolstr;

use super::{DATABASE, INTEGRATION_BRIDGE};

pub(in crate::node::linux) type StringMap = BTreeMap<String, String>;

table! {
    /// The database's one root row.
    pub(in crate::node::linux) struct Root in "Open_vSwitch" {
        pub external_ids: StringMap,
        pub ssl: Option<Uuid>,
    }

    pub(in crate::node::linux) struct Ssl in "SSL" {
        pub private_key: String,
        pub certificate: String,
        pub ca_cert: String,
    }

    pub(in crate::node::linux) struct Bridge in "Bridge" {
        pub name: String,
        pub datapath_type: String,
        pub ports: BTreeSet<Uuid>,
        pub external_ids: StringMap,
        pub other_config: StringMap,
        pub ipfix: Option<Uuid>,
        pub sflow: Option<Uuid>,
        pub netflow: Option<Uuid>,
    }

    pub(in crate::node::linux) struct Ipfix in "IPFIX" {
        pub targets: BTreeSet<String>,
        pub sampling: Option<i64>,
        pub cache_max_flows: Option<i64>,
        pub cache_active_timeout: Option<i64>,
        pub external_ids: StringMap,
    }

    pub(in crate::node::linux) struct SFlow in "sFlow" {
        pub targets: BTreeSet<String>,
        pub agent: Option<String>,
        pub external_ids: StringMap,
    }

    pub(in crate::node::linux) struct NetFlow in "NetFlow" {
        pub targets: BTreeSet<String>,
        pub active_timeout: i64,
        pub external_ids: StringMap,
    }

    pub(in crate::node::linux) struct OvsPort in "Port" {
        pub name: String,
        pub interfaces: Vec<Uuid>,
        pub qos: Option<Uuid>,
        pub tag: Option<i64>,
        pub external_ids: StringMap,
    }

    pub(in crate::node::linux) struct Interface in "Interface" {
        pub name: String,
        pub kind as "type": String,
        pub mac: Option<String>,
        pub mtu_request: Option<i64>,
        /// Absent until ovs-vswitchd has seen the row; -1 if it cannot use the device.
        pub ofport: Option<i64>,
        pub error: Option<String>,
        pub options: StringMap,
        pub external_ids: StringMap,
    }

    pub(in crate::node::linux) struct Qos in "QoS" {
        pub external_ids: StringMap,
    }
}

const BY_NAME: Index = Index::column("name");

pub(super) fn monitor() -> Monitor {
    Monitor::new(DATABASE)
        .table(TableRequest::of::<Root>())
        .table(TableRequest::of::<Ssl>())
        .table(TableRequest::of::<Bridge>().index(BY_NAME))
        .table(TableRequest::of::<OvsPort>().index(BY_NAME))
        .table(TableRequest::of::<Interface>().index(BY_NAME))
        .table(TableRequest::of::<Qos>())
        .table(TableRequest::of::<Ipfix>())
        .table(TableRequest::of::<SFlow>())
        .table(TableRequest::of::<NetFlow>())
}

impl Interface {
    /// Whether ovn-controller has installed this interface's flows.
    pub fn is_installed(&self) -> bool {
        self.id("ovn-installed") == Some("true")
    }

    pub fn id(&self, key: &str) -> Option<&str> {
        self.external_ids.get(key).map(String::as_str)
    }
}

#[derive(Clone, Copy)]
pub(in crate::node::linux) struct Rows<'a>(&'a Replica);

impl<'a> Rows<'a> {
    pub(super) fn new(replica: &'a Replica) -> Self {
        Self(replica)
    }

    pub fn table<R: TypedRow>(self) -> &'a Table<R> {
        self.0.table()
    }

    /// The `Open_vSwitch` row. It is absent until `ovs-vsctl init` has run.
    pub fn root(self) -> Option<&'a Root> {
        self.table().iter().next().map(|(_, root)| root)
    }

    /// One of the root row's `external_ids`.
    pub fn setting(self, key: &str) -> Option<&'a str> {
        self.root()?.external_ids.get(key).map(String::as_str)
    }

    pub fn bridge(self, name: &str) -> Option<&'a Bridge> {
        self.named(name).map(|(_, bridge)| bridge)
    }

    pub fn port(self, name: &str) -> Option<(Uuid, &'a OvsPort)> {
        self.named(name)
    }

    pub fn interface(self, name: &str) -> Option<&'a Interface> {
        self.named(name).map(|(_, interface)| interface)
    }

    /// The bridge that has the port `name`.
    pub fn bridge_of(self, name: &str) -> Option<&'a Bridge> {
        let (port, _) = self.port(name)?;
        let mut bridges = self.table::<Bridge>().iter().map(|(_, bridge)| bridge);
        bridges.find(|bridge| bridge.ports.contains(&port))
    }

    pub fn interfaces_of(self, bridge: &'a Bridge) -> impl Iterator<Item = &'a Interface> {
        (bridge.ports.iter())
            .filter_map(move |port| self.table::<OvsPort>().get(*port))
            .flat_map(|port| &port.interfaces)
            .filter_map(move |interface| self.table().get(*interface))
    }

    /// The `datapath_type` that ovn-controller gives the integration bridge, and so the one
    /// that every bridge patched to it needs.
    pub fn datapath_type(self) -> &'a str {
        let existing = || Some(self.bridge(INTEGRATION_BRIDGE)?.datapath_type.as_str());
        let wanted = self.setting("ovn-bridge-datapath-type");
        wanted.or_else(existing).unwrap_or_default()
    }

    pub fn is_userspace(self) -> bool {
        self.datapath_type() == "netdev"
    }

    fn named<R: TypedRow>(self, name: &str) -> Option<(Uuid, &'a R)> {
        self.table::<R>().find(BY_NAME, name).next()
    }
}

/// A transaction being built. Names are unique in OVS, so a repeated insert fails harmlessly.
pub(in crate::node::linux) struct Changes {
    pub transaction: Transaction,
}

type Columns = Vec<(&'static str, Datum)>;

impl Changes {
    pub(super) fn new(transaction: Transaction) -> Self {
        Self { transaction }
    }

    /// Inserts a row, and returns the named UUID by which other operations can refer to it.
    pub fn insert(&mut self, table: &str, row: Columns) -> Atom {
        let name = format_smolstr!("row{}", self.transaction.len());
        self.transaction.insert_named(table, &name, row);
        Atom::NamedUuid(name.as_str().into())
    }

    /// Adds a bridge with its internal port, which gets the columns of `interface`.
    pub fn add_bridge(&mut self, name: &str, mut bridge: Columns, mut interface: Columns) {
        interface.push(("type", "internal".into()));
        let port = self.insert_port(name, Vec::new(), interface);
        bridge.extend([("name", name.into()), ("ports", port.into())]);
        let bridge = self.insert("Bridge", bridge);
        let add_reference = [Mutation::insert("bridges", bridge)];
        self.transaction.mutate(DATABASE, &[], &add_reference);
    }

    pub fn remove_bridge(&mut self, rows: Rows, name: &str) {
        if let Some((bridge, _)) = rows.named::<Bridge>(name) {
            let remove_reference = [Mutation::delete("bridges", bridge)];
            self.transaction.mutate(DATABASE, &[], &remove_reference);
        }
    }

    /// Adds a port with one interface of the same name.
    pub fn add_port(&mut self, bridge: &str, name: &str, port: Columns, interface: Columns) {
        let bridge = [Condition::equal("name", bridge)];
        self.transaction.require_present("Bridge", &bridge);
        let port = self.insert_port(name, port, interface);
        let add_reference = [Mutation::insert("ports", port)];
        self.transaction.mutate("Bridge", &bridge, &add_reference);
    }

    pub fn remove_port(&mut self, port: Uuid) {
        let owner = [Condition::includes("ports", port)];
        let remove_reference = [Mutation::delete("ports", port)];
        self.transaction.mutate("Bridge", &owner, &remove_reference);
    }

    /// Changes the keys of a map column from `current` to `wanted`, where `None` removes a key.
    /// Other keys stay.
    pub fn set_keys(
        &mut self,
        (table, row): (&str, &[Condition]),
        column: &str,
        current: &StringMap,
        wanted: &[(&str, Option<String>)],
    ) {
        let differing = (wanted.iter()).filter(|(key, value)| current.get(*key) != value.as_ref());
        let keys = Datum::set(differing.clone().map(|(key, _)| *key));
        if !keys.is_empty() {
            let pairs = differing.filter_map(|(key, value)| Some((*key, value.as_deref()?)));
            let replace = [
                Mutation::delete(column, keys),
                Mutation::insert(column, Datum::map(pairs)),
            ];
            self.transaction.mutate(table, row, &replace);
        }
    }

    /// [`Self::set_keys`] for the root row's `external_ids`.
    pub fn set_settings(&mut self, rows: Rows, wanted: &[(&str, Option<String>)]) {
        if let Some(root) = rows.root() {
            self.set_keys((DATABASE, &[]), "external_ids", &root.external_ids, wanted);
        }
    }

    fn insert_port(&mut self, name: &str, mut port: Columns, mut interface: Columns) -> Atom {
        interface.push(("name", name.into()));
        let interface = self.insert("Interface", interface);
        port.extend([("name", name.into()), ("interfaces", interface.into())]);
        self.insert("Port", port)
    }
}
