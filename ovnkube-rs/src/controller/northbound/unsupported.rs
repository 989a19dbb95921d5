//! Finds the rows of Go ovnkube's features that ovnkube-rs lacks, and would break by taking over.
//!
//! Go ovnkube writes some rows as soon as a feature is switched on. Only those count here that it
//! writes for an object that uses the feature.

use std::collections::BTreeMap;
use std::fmt;

use ovnkube_ovsdb::{Atom, Condition, Datum, Monitor, Record, Replica, TableRequest};

use crate::ovn::rows::ID_TAG;

const OWNER_TYPE: &str = "k8s.ovn.org/owner-type";
const COLUMNS: [&str; 5] = ["name", "priority", "output_port", "options", "external_ids"];

/// How the rows of a feature are known.
enum Sign {
    OwnerType(&'static str),
    /// Has the server send the whole table, which must not grow with the pods.
    Test(fn(Found) -> bool),
}

/// Each table with its features.
#[rustfmt::skip]
const SIGNS: &[(&str, &[(&str, Sign)])] = &[
    ("ACL", &[
        ("AdminNetworkPolicy", Sign::OwnerType("AdminNetworkPolicy")),
        ("BaselineAdminNetworkPolicy", Sign::OwnerType("BaselineAdminNetworkPolicy")),
        ("EgressFirewall", Sign::OwnerType("EgressFirewall")),
        ("multicast", Sign::OwnerType("MulticastNS")),
    ]),
    ("NAT", &[("EgressIP", Sign::OwnerType("EgressIP"))]),
    ("QoS", &[
        ("EgressQoS", Sign::OwnerType("EgressQoS")),
        ("NetworkQoS", Sign::OwnerType("NetworkQoS")),
    ]),
    ("Logical_Router_Policy", &[
        ("EgressIP", Sign::Test(|row| row.id(OWNER_TYPE) == Some("EgressIP") && row.priority() == Some(100))),
        ("EgressService", Sign::Test(|row| row.id("EgressSVC").is_some())),
        ("KubeVirt live migration", Sign::OwnerType("VirtualMachine")),
    ]),
    ("Logical_Router_Static_Route", &[
        ("external gateways", Sign::Test(|row| {
            row.entry("options", "ecmp_symmetric_reply") == Some("true") && row.text("output_port").contains("rtoe-GR_")
        })),
    ]),
    ("Logical_Switch", &[
        ("secondary or user-defined networks", Sign::Test(|row| row.id("k8s.ovn.org/network").is_some_and(|name| name != "default"))),
    ]),
];

/// A row with [`COLUMNS`], those that its table lacks being empty.
#[derive(Clone, Copy)]
struct Found<'a>(&'a Record);

impl<'a> Found<'a> {
    fn value(self, column: &str) -> Option<&'a Datum> {
        let place = COLUMNS.iter().position(|name| *name == column)?;
        self.0.columns().get(place)
    }

    fn text(self, column: &str) -> &'a str {
        self.value(column).and_then(Datum::as_str).unwrap_or("")
    }

    fn entry(self, column: &str, key: &str) -> Option<&'a str> {
        self.value(column)?.get(key).and_then(Atom::as_str)
    }

    fn id(self, key: &str) -> Option<&'a str> {
        self.entry("external_ids", key)
    }

    fn priority(self) -> Option<i64> {
        self.value("priority")?.as_atom()?.as_integer()
    }
}

impl Sign {
    fn marks(&self, row: Found) -> bool {
        match self {
            Self::OwnerType(owner) => row.id(OWNER_TYPE) == Some(owner),
            Self::Test(test) => test(row),
        }
    }

    fn condition(&self) -> Option<Condition> {
        let Self::OwnerType(owner) = self else {
            return None;
        };
        let entry = Datum::map([(OWNER_TYPE, *owner)]);
        Some(Condition::includes("external_ids", entry))
    }
}

/// The features in use, each with one of its rows.
#[derive(Debug, thiserror::Error)]
pub(crate) struct Unsupported(BTreeMap<&'static str, String>);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the northbound database uses features that ovnkube-rs lacks: ")?;
        for (feature, row) in &self.0 {
            write!(f, "{feature} ({row}); ")?;
        }
        f.write_str("delete their objects while Go ovnkube still leads, or stay with it")
    }
}

pub(super) fn monitor(database: &str) -> Monitor {
    let request = |(table, signs): &(&str, &[(&str, Sign)])| {
        let all = TableRequest::records(*table, COLUMNS).optional();
        let all = COLUMNS.into_iter().fold(all, TableRequest::optional_column);
        let conditions: Option<Vec<_>> = signs.iter().map(|(_, sign)| sign.condition()).collect();
        (conditions.into_iter().flatten()).fold(all, TableRequest::condition)
    };
    (SIGNS.iter().map(request)).fold(Monitor::new(database), Monitor::table)
}

/// Examines the replica of [`monitor`].
pub(super) fn check(replica: &Replica) -> Result<(), Unsupported> {
    let mut features = BTreeMap::new();
    for (table, signs) in SIGNS.iter() {
        let Some(handle) = replica.handle(table) else {
            continue;
        };
        for (feature, sign) in *signs {
            let mut rows = replica.records(handle).iter();
            if let Some((uuid, row)) = rows.find(|(_, row)| sign.marks(Found(row))) {
                let row = Found(row);
                let example = match row.id(ID_TAG).unwrap_or(row.text("name")) {
                    "" => format!("{table} {uuid}"),
                    name => format!("{table} {name:?}"),
                };
                features.entry(*feature).or_insert(example);
            }
        }
    }
    if features.is_empty() {
        Ok(())
    } else {
        Err(Unsupported(features))
    }
}
