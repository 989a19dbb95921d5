//! Finds the rows of features that this controller would break by taking over: those that
//! ovnkube-rs lacks, and those whose flag is not given.
//!
//! Go ovnkube writes some rows as soon as a feature is switched on. Only those count here that it
//! writes for an object that uses the feature.

use std::collections::BTreeMap;
use std::fmt;

use ovnkube_ovsdb::{Atom, Condition, Datum, Monitor, Record, Replica, TableRequest};

use crate::config::FeatureFlags;
use crate::ovn::priorities::EGRESS_EXEMPTION;
use crate::ovn::rows::{ID_TAG, joined};

const OWNER_TYPE: &str = "k8s.ovn.org/owner-type";
const COLUMNS: [&str; 5] = ["name", "priority", "output_port", "options", "external_ids"];

/// How the rows of a feature are recognised.
enum RowTest {
    OwnerType(&'static str),
    /// The server must send the whole table for this, so use it only for tables that stay small.
    Predicate(fn(FoundRow) -> bool),
}

/// Each table with its features.
#[rustfmt::skip]
const FEATURE_ROWS: &[(&str, &[(&str, RowTest)])] = &[
    ("ACL", &[
        ("AdminNetworkPolicy", RowTest::OwnerType("AdminNetworkPolicy")),
        ("BaselineAdminNetworkPolicy", RowTest::OwnerType("BaselineAdminNetworkPolicy")),
        ("ClusterNetworkPolicy", RowTest::OwnerType("ClusterNetworkPolicy")),
        ("EgressFirewall", RowTest::OwnerType("EgressFirewall")),
        ("multicast", RowTest::OwnerType("MulticastNS")),
    ]),
    ("NAT", &[("EgressIP", RowTest::OwnerType("EgressIP"))]),
    ("QoS", &[
        ("EgressQoS", RowTest::OwnerType("EgressQoS")),
        ("NetworkQoS", RowTest::OwnerType("NetworkQoS")),
    ]),
    ("Logical_Router_Policy", &[
        ("EgressIP", RowTest::Predicate(|row| row.id(OWNER_TYPE) == Some("EgressIP") && row.priority() != Some(EGRESS_EXEMPTION))),
        ("EgressService", RowTest::Predicate(|row| row.id("EgressSVC").is_some() || row.id(OWNER_TYPE) == Some("EgressService"))),
        ("KubeVirt live migration", RowTest::OwnerType("VirtualMachine")),
    ]),
    ("Logical_Router_Static_Route", &[
        ("external gateways", RowTest::Predicate(|row| {
            row.entry("options", "ecmp_symmetric_reply") == Some("true") && row.text("output_port").starts_with("rtoe-GR_")
        })),
        ("--exgw-interface", RowTest::Predicate(|row| row.text("output_port").starts_with("exgw-rtoe-GR_"))),
    ]),
    ("Logical_Switch", &[
        ("secondary or user-defined networks", RowTest::Predicate(|row| row.id("k8s.ovn.org/network").is_some_and(|name| name != "default"))),
    ]),
];

/// A row with [`COLUMNS`], those that its table lacks being empty.
#[derive(Clone, Copy)]
struct FoundRow<'a>(&'a Record);

impl<'a> FoundRow<'a> {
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

impl RowTest {
    fn matches(&self, row: FoundRow) -> bool {
        match self {
            Self::OwnerType(owner) => row.id(OWNER_TYPE) == Some(owner),
            Self::Predicate(test) => test(row),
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

/// The flag of a feature that ovnkube-rs has, and whether it is given.
fn flag_of(feature: &str, flags: FeatureFlags) -> Option<(&'static str, bool)> {
    Some(match feature {
        "AdminNetworkPolicy" | "BaselineAdminNetworkPolicy" | "ClusterNetworkPolicy" => {
            ("--enable-admin-network-policy", flags.admin_network_policy)
        }
        "EgressFirewall" => ("--enable-egress-firewall", flags.egress_firewall),
        "multicast" => ("--enable-multicast", flags.multicast),
        "EgressQoS" => ("--enable-egress-qos", flags.egress_qos),
        "NetworkQoS" => ("--enable-network-qos", flags.network_qos),
        "EgressIP" => ("--enable-egress-ip", flags.egress_ip),
        "EgressService" => ("--enable-egress-service", flags.egress_service),
        "external gateways" => ("--enable-multi-external-gateway", flags.external_gateways),
        _ => return None,
    })
}

/// The features in use, each with one of its rows and what to do.
#[derive(Debug, thiserror::Error)]
pub(crate) struct Unsupported(BTreeMap<&'static str, String>);

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let features = self
            .0
            .iter()
            .map(|(feature, advice)| format!("{feature} {advice}"));
        let features = joined(features, "; ");
        write!(
            f,
            "the northbound database uses features that this controller lacks: {features}"
        )
    }
}

pub(super) fn monitor(database: &str) -> Monitor {
    let request = |(table, tests): &(&str, &[(&str, RowTest)])| {
        let all = TableRequest::records(*table, COLUMNS).optional();
        let all = COLUMNS.into_iter().fold(all, TableRequest::optional_column);
        let conditions: Option<Vec<_>> = tests.iter().map(|(_, test)| test.condition()).collect();
        (conditions.into_iter().flatten()).fold(all, TableRequest::condition)
    };
    (FEATURE_ROWS.iter().map(request)).fold(Monitor::new(database), Monitor::table)
}

/// Examines the replica of [`monitor`].
pub(super) fn check(replica: &Replica, flags: FeatureFlags) -> Result<(), Unsupported> {
    let mut features = BTreeMap::new();
    for (table, tests) in FEATURE_ROWS.iter() {
        let Some(handle) = replica.handle(table) else {
            continue;
        };
        for (feature, test) in *tests {
            let advice = match flag_of(feature, flags) {
                Some((_, true)) => continue,
                Some((flag, false)) => format!(
                    "give {flag}, or first delete its objects while a controller has that flag"
                ),
                None => {
                    "delete its objects while Go ovnkube still leads, or stay with it".to_owned()
                }
            };
            let mut rows = replica.records(handle).iter();
            if let Some((uuid, row)) = rows.find(|(_, row)| test.matches(FoundRow(row))) {
                let row = FoundRow(row);
                let example = match row.id(ID_TAG).unwrap_or(row.text("name")) {
                    "" => format!("{table} {uuid}"),
                    name => format!("{table} {name:?}"),
                };
                features
                    .entry(*feature)
                    .or_insert(format!("({example}): {advice}"));
            }
        }
    }
    if features.is_empty() {
        Ok(())
    } else {
        Err(Unsupported(features))
    }
}
