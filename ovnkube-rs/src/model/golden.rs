//! Our plans beside what Go ovnkube v1.3.0 wrote for the same cluster.

use std::collections::{BTreeMap, BTreeSet};

use ovnkube_ovsdb::Datum;
use serde_json::{Value, json};

use crate::fixtures::Simulation;
use crate::objects::annotations::POD_NETWORKS;
use crate::ovn::rows::{Element, ID_TAG, Identity, Row, RowKey, Table};
use crate::ovn::tables::NORTHBOUND;
use crate::topology::pod_network;

const RECORDINGS: [(&str, &str); 2] = [
    (
        "ipv4",
        "--cluster-subnets=10.128.0.0/14/23 --k8s-service-cidrs=172.30.0.0/16",
    ),
    (
        "dual",
        "--cluster-subnets=10.128.0.0/14/23,fd00:10:128::/48/64 --k8s-service-cidrs=172.30.0.0/16,fd00:172:30::/112",
    ),
];

fn recorded(folder: &str, file: &str) -> Value {
    let path = format!(
        "{}/tests/data/go-v1.3.0/{folder}/{file}.json",
        env!("CARGO_MANIFEST_DIR")
    );
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn recorded_cluster(folder: &str, ranges: &str) -> Simulation {
    let files = [
        "nodes",
        "pods",
        "services",
        "endpointslices",
        "namespaces",
        "networkpolicies",
    ];
    let objects = files
        .iter()
        .flat_map(|file| recorded(folder, file)["items"].as_array().cloned().unwrap());
    Simulation::new(
        &format!("{ranges} --gateway-mode=shared --nodeport"),
        objects,
    )
}

/// A column as the recording shows it: a set of one is its element.
fn plain(datum: &Datum) -> Value {
    match datum.atoms() {
        _ if datum.is_map() => datum
            .pairs()
            .iter()
            .map(|(key, value)| (key.as_str().unwrap(), json!(value)))
            .collect(),
        [only] => json!(only),
        atoms => atoms.iter().map(|atom| json!(atom)).collect(),
    }
}

fn plain_row(row: &Row) -> Value {
    let names = row.key.table.columns.iter().map(|column| column.name);
    let values = names
        .zip(&row.values)
        .filter(|(_, value)| !value.is_empty() && value.as_str() != Some(""));
    values.map(|(name, value)| (name, plain(value))).collect()
}

/// A row's values, one line each, without the tag that only we give to rows that have no name.
fn facts(key: &RowKey, row: &Value) -> BTreeSet<String> {
    let mut facts = BTreeSet::new();
    for column in key.table.columns.iter().filter(|column| !column.is_set()) {
        match &row[column.name] {
            Value::Null => {}
            Value::Object(map) => {
                let pairs = map
                    .iter()
                    .filter(|(name, _)| *name != ID_TAG || key.table.name == "ACL");
                facts.extend(pairs.map(|(name, value)| format!("{}:{name}={value}", column.name)));
            }
            value => drop(facts.insert(format!("{}={value}", column.name))),
        }
    }
    facts
}

/// Every row of a database by name, or by its content where it has none.
#[derive(Default)]
struct Listing(BTreeMap<String, BTreeSet<String>>);

impl Listing {
    fn label(key: &RowKey, row: &Value) -> String {
        match key.table.identity {
            Identity::Tag if key.table.name != "ACL" => format!(
                "{} {}",
                key.table.name,
                Vec::from_iter(facts(key, row)).join(" ")
            ),
            _ => format!("{key:?}"),
        }
    }

    fn add(&mut self, key: &RowKey, row: &Value) -> &mut BTreeSet<String> {
        self.0
            .entry(Self::label(key, row))
            .or_insert_with(|| facts(key, row))
    }

    fn of_plans(cluster: &Simulation) -> Self {
        let rows = cluster.plans.values().flat_map(|plan| &plan.rows);
        let rows: foldhash::HashMap<_, _> = rows.map(|row| (&row.key, plain_row(row))).collect();
        let mut listing = Self::default();
        for (key, row) in &rows {
            listing.add(key, row);
        }
        for member in cluster.plans.values().flat_map(|plan| &plan.members) {
            let element = match &member.element {
                Element::Row(key) => Self::label(key, &rows[key]),
                Element::Text(text) => text.to_string(),
            };
            let (parent, column) = (&member.set.row, member.set.column);
            listing.add(parent, &rows[parent]).insert(format!(
                "{} has {element}",
                parent.table.columns[column].name
            ));
        }
        listing
    }

    fn of_recording(tables: &Value) -> Self {
        let key = |table: &'static Table, row: &Value| match table.identity {
            Identity::Tag => table.key(row["external_ids"][ID_TAG].as_str().unwrap_or_default()),
            Identity::Columns(names) => table
                .key(Vec::from_iter(names.iter().filter_map(|name| row[name].as_str())).join(" ")),
        };
        let mut listing = Self::default();
        for &table in NORTHBOUND.iter().filter(|table| !table.borrowed) {
            for row in tables[table.name].as_array().into_iter().flatten() {
                let facts = listing.add(&key(table, row), row);
                for column in table.columns.iter().filter(|column| column.is_set()) {
                    let set = &row[column.name];
                    for element in set
                        .as_array()
                        .map_or(std::slice::from_ref(set), Vec::as_slice)
                    {
                        let holds = |table: &&&Table| {
                            tables[table.name]
                                .as_array()
                                .is_some_and(|rows| rows.contains(element))
                        };
                        let label = match (element.as_str(), NORTHBOUND.iter().find(holds)) {
                            (Some(text), _) if column.name == "addresses" => text.to_owned(),
                            (Some(reference), _) => reference.replacen(':', " ", 1),
                            (None, Some(table)) => Self::label(&key(table, element), element),
                            (None, None) => continue,
                        };
                        facts.insert(format!("{} has {label}", column.name));
                    }
                }
            }
        }
        listing
    }

    /// `-` is what only Go has, and `+` what only we have.
    fn differences(go: &Self, ours: &Self) -> String {
        let mut lines = Vec::new();
        for label in go.0.keys().chain(ours.0.keys()).collect::<BTreeSet<_>>() {
            match (go.0.get(label), ours.0.get(label)) {
                (Some(go), Some(ours)) if go != ours => {
                    lines.push(format!("  {label}"));
                    lines.extend(go.difference(ours).map(|fact| format!("    - {fact}")));
                    lines.extend(ours.difference(go).map(|fact| format!("    + {fact}")));
                }
                (Some(_), None) => lines.push(format!("- {label}")),
                (None, Some(ours)) => {
                    lines.push(format!("+ {label}"));
                    lines.extend(
                        ours.iter()
                            .filter(|fact| !label.contains(*fact))
                            .map(|fact| format!("    + {fact}")),
                    );
                }
                _ => {}
            }
        }
        lines.join("\n")
    }
}

/// Each line of these snapshots is a deliberate difference.
#[test]
fn rows_are_those_of_go_ovnkube_but_for_the_listed_differences() {
    for (folder, ranges) in RECORDINGS {
        let ours = Listing::of_plans(&recorded_cluster(folder, ranges));
        let go = Listing::of_recording(&recorded(folder, "nb-by-name"));
        insta::assert_snapshot!(folder, Listing::differences(&go, &ours));
    }
}

#[test]
fn pod_annotations_are_those_of_go_ovnkube() {
    for (folder, ranges) in RECORDINGS {
        let cluster = recorded_cluster(folder, ranges);
        let inputs = cluster.inputs();
        assert_eq!(inputs.cluster.pods.iter().count(), 5);
        for pod in inputs.cluster.pods.iter() {
            let object = cluster.object("Pod", &pod.key.to_string()).unwrap();
            let go: Value = serde_json::from_str(
                object["metadata"]["annotations"][POD_NETWORKS]
                    .as_str()
                    .unwrap(),
            )
            .unwrap();
            assert_eq!(json!({"default": pod_network(inputs, pod)}), go);
        }
    }
}
