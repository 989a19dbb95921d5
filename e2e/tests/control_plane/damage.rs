//! Generates every way to corrupt a row. It works from the schema, so that it covers any table.

use serde_json::{Value, json};

use crate::observer::{Observer, elements};

const JUNK: &str = "damaged";

/// The deletion of a row, and for each column that has a value, emptying it and changing it.
/// Each is the operations of one transaction.
pub fn of_row(nb: &Observer, table: &str, uuid: &str) -> Vec<Vec<Value>> {
    let mut all = vec![deletion(nb, table, uuid)];
    for (column, datum) in filled_columns(&nb.rows[table][uuid]) {
        let kind = &nb.schema["tables"][table]["columns"][column]["type"];
        let emptied = (kind["min"] == 0).then(|| match datum[0].as_str() {
            Some("map") => json!(["map", []]),
            _ => json!(["set", []]),
        });
        for value in emptied.into_iter().chain(changed(datum, kind)) {
            let update = json!({"op": "update", "table": table, "where": only(uuid), "row": {column: value}});
            all.push(vec![update]);
        }
    }
    all
}

/// The columns of a row that hold more than their default, but for `up`, which is ovn-northd's.
pub fn filled_columns(row: &Value) -> impl Iterator<Item = (&String, &Value)> {
    let columns = row.as_object().into_iter().flatten();
    columns.filter(|(column, datum)| {
        let is_default =
            elements(datum).is_empty() || **datum == "" || **datum == 0 || **datum == false;
        !is_default && !["_version", "up"].contains(&column.as_str())
    })
}

fn only(uuid: &str) -> Value {
    json!([["_uuid", "==", ["uuid", uuid]]])
}

/// The operations that delete a row and every reference to it. A parent whose reference is required
/// is deleted too.
fn deletion(nb: &Observer, table: &str, uuid: &str) -> Vec<Value> {
    let reference = json!(["uuid", uuid]);
    let mut operations = vec![json!({"op": "delete", "table": table, "where": only(uuid)})];
    for (parent_table, parents) in &nb.rows {
        let columns = nb.schema["tables"][parent_table]["columns"].as_object();
        let columns = columns.into_iter().flatten();
        for (column, schema) in
            columns.filter(|(_, schema)| schema["type"]["key"]["refTable"] == table)
        {
            let refers = |(_, row): &(_, &Value)| elements(&row[column]).contains(&reference);
            for (parent, _) in parents.iter().filter(refers) {
                if schema["type"]["min"] == 0 {
                    let removal = json!([[column, "delete", ["set", [reference]]]]);
                    operations.push(json!({"op": "mutate", "table": parent_table, "where": only(parent), "mutations": removal}));
                } else {
                    operations.extend(deletion(nb, parent_table, parent));
                }
            }
        }
    }
    operations
}

fn changed(datum: &Value, kind: &Value) -> Option<Value> {
    let first = elements(datum).first()?;
    if datum[0] == "map" {
        let pairs = elements(datum).iter().map(|pair| json!([pair[0], JUNK]));
        return Some(json!(["map", pairs.collect::<Value>()]));
    }
    match (first, kind["key"].get("enum")) {
        (_, Some(choices)) => elements(choices)
            .iter()
            .find(|other| *other != first)
            .cloned(),
        (Value::String(_), _) => Some(JUNK.into()),
        (Value::Bool(truth), _) => Some((!truth).into()),
        (Value::Number(number), _) => number
            .as_i64()
            .map(|n| if n > 1 { n - 1 } else { 2 }.into()),
        // For a set of references, remove all but the first.
        _ => (elements(datum).len() > 1).then(|| first.clone()),
    }
}
