//! A database's rows with their UUIDs, as lines of text.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::wait::patience;
use crate::{Ovn, members};

/// One row. As text it is `TABLE UUID COLUMNS`.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Its table.
    pub table: String,
    /// Its UUID.
    pub uuid: String,
    /// An object in OVSDB's wire form, without the columns that have their default value.
    pub columns: Value,
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {} {}", self.table, self.uuid, self.columns)
    }
}

impl FromStr for Row {
    type Err = anyhow::Error;

    fn from_str(line: &str) -> Result<Self> {
        let (table, rest) = line.split_once(' ').context("there is no UUID")?;
        let (uuid, columns) = rest.split_once(' ').context("there are no columns")?;
        Ok(Self {
            table: table.to_owned(),
            uuid: uuid.to_owned(),
            columns: columns.parse()?,
        })
    }
}

/// One of OVN's databases, on a unix socket.
pub struct Database<'a> {
    address: &'a str,
    name: &'static str,
    global: &'static str,
}

impl<'a> Database<'a> {
    /// The northbound database of `ovn`.
    pub fn northbound(ovn: &'a Ovn) -> Self {
        Self {
            address: &ovn.nb,
            name: "OVN_Northbound",
            global: "NB_Global",
        }
    }

    /// The southbound database of `ovn`.
    pub fn southbound(ovn: &'a Ovn) -> Self {
        Self {
            address: &ovn.sb,
            name: "OVN_Southbound",
            global: "SB_Global",
        }
    }

    /// Every row at one instant, sorted by table and then by name.
    pub fn rows(&self) -> Result<Vec<Row>> {
        let tables = self.columns()?.into_keys();
        let everything: Value = tables.map(|table| (table, json!({}))).collect();
        // `monitor_cond` is used because it leaves out default values.
        let reply = self.call("monitor_cond", json!([self.name, null, everything]))?;
        let tables: BTreeMap<String, BTreeMap<String, Value>> = serde_json::from_value(reply)?;
        let mut rows = Vec::new();
        for (table, updates) in tables {
            rows.extend(updates.into_iter().map(|(uuid, mut update)| {
                let mut columns = update["initial"].take();
                columns.as_object_mut().map(|all| all.remove("_version"));
                let table = table.clone();
                Row {
                    table,
                    uuid,
                    columns,
                }
            }));
        }
        rows.sort_by_cached_key(|Row { table, columns, .. }| {
            let names = json!([columns["name"], columns["logical_port"], columns]);
            (table.clone(), names.to_string())
        });
        Ok(rows)
    }

    /// Fills a new database. As in `ovsdb-tool convert`, rows keep their UUIDs, new columns get
    /// their default values, and what the schema lacks is dropped.
    pub(super) fn fill(&self, rows: &[Row]) -> Result<()> {
        let schema = self.columns()?;
        let inserts = rows.iter().filter_map(|row| {
            let known = schema.get(&row.table)?;
            let mut columns = row.columns.as_object()?.clone();
            columns.retain(|column, _| known.get(column).is_some());
            Some(json!({"op": "insert", "table": row.table, "uuid": row.uuid, "row": columns}))
        });
        let clear = json!({"op": "delete", "table": self.global, "where": []});
        let params = [json!(self.name), clear].into_iter().chain(inserts);
        let results = self.call("transact", params.collect())?;
        let failure = members(&results).iter().find(|it| !it["error"].is_null());
        ensure!(failure.is_none(), "{}: {}", self.name, json!(failure));
        Ok(())
    }

    /// The schema's columns, by table.
    fn columns(&self) -> Result<BTreeMap<String, Value>> {
        let schema = self.call("get_schema", json!([self.name]))?;
        let tables = schema["tables"].as_object().context("no tables")?.iter();
        Ok(tables
            .map(|(name, table)| (name.clone(), table["columns"].clone()))
            .collect())
    }

    fn call(&self, method: &str, params: Value) -> Result<Value> {
        let mut stream = UnixStream::connect(self.address.trim_start_matches("unix:"))?;
        stream.set_read_timeout(Some(patience()))?;
        let request = json!({"id": 0, "method": method, "params": params});
        stream.write_all(request.to_string().as_bytes())?;
        let mut reader = serde_json::Deserializer::from_reader(BufReader::new(stream));
        let mut reply = Value::deserialize(&mut reader)?;
        ensure!(reply["error"].is_null(), "{method}: {}", reply["error"]);
        Ok(reply["result"].take())
    }
}
