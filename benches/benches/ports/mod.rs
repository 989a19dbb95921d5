//! Pods' logical switch ports, the rows of which a northbound database has most.

use ovnkube_ovsdb::{Atom, Datum, Transaction};

pub const DATABASE: &str = "OVN_Northbound";
pub const TABLE: &str = "Logical_Switch_Port";
pub const SNAPSHOT_ROWS: usize = 100_000;

pub type PortRow = [(&'static str, Datum); 5];

pub fn port(index: usize) -> PortRow {
    let [.., a, b, c] = index.to_be_bytes();
    let address = format!("0a:58:0a:{a:02x}:{b:02x}:{c:02x} 10.{a}.{b}.{c}");
    let uuid = format!("00000000-0000-4000-8000-{index:012x}");
    [
        ("name", format!("team_app-7c9d5b8f64-{index:06}").into()),
        ("addresses", address.as_str().into()),
        ("port_security", address.into()),
        (
            "options",
            Datum::map([("iface-id-ver", &*uuid), ("requested-chassis", &*uuid)]),
        ),
        (
            "external_ids",
            Datum::map([("namespace", "team"), ("pod", "true")]),
        ),
    ]
}

/// Inserts `ports`, and a switch that holds them.
pub fn switch_with(ports: &[PortRow]) -> Transaction {
    let mut transaction = Transaction::new(DATABASE);
    let insert = |(index, port): (usize, &PortRow)| {
        let name = format!("p{index}");
        transaction.insert_named(
            TABLE,
            &name,
            port.iter().map(|(column, value)| (column, value)),
        );
        Atom::NamedUuid(name.as_str().into())
    };
    let members = Datum::set(ports.iter().enumerate().map(insert));
    transaction.insert("Logical_Switch", [("ports", members)]);
    transaction
}
