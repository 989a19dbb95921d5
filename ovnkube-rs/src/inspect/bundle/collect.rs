//! The half of `bundle` that runs in a pod: it prints the files of its host or of its databases.
//!
//! Secrets are taken out here, before anything leaves the node.

#[cfg(target_os = "linux")]
mod linux;

use std::io::{self, Write};

use anyhow::Result;
use clap::Args;
use ovnkube_ovsdb::{Client, Datum, Endpoint, Options, Outcome, Transaction};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::redact::{REDACTED, Redactor, is_secret_name};
use crate::config::Config;
use crate::controller::{northbound, southbound};
use crate::inspect::databases::{first_that_answers, with_timeout};
use crate::inspect::{Findings, check};
use crate::offline::plain;
use crate::report::Report;

const CHUNK_BYTES: usize = 64 << 10;
/// It says where the keys are, and some operators paste the keys themselves.
const SECRET_TABLE: &str = "SSL";

#[derive(Debug, Args)]
pub(in crate::inspect) struct Arguments {
    #[arg(long)]
    host: bool,
    #[arg(long)]
    databases: bool,
}

/// One line of the output.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Record {
    /// Starts a file.
    File(String),
    Text(String),
    Problem {
        file: String,
        problem: String,
    },
}

impl Record {
    fn send(&self) -> Result<()> {
        let line = serde_json::to_string(self)? + "\n";
        Ok(io::stdout().write_all(line.as_bytes())?)
    }
}

/// Sends one file's text in chunks.
#[derive(Default)]
struct FileWriter {
    /// Until its start has been sent.
    name: Option<String>,
    pending: String,
}

impl FileWriter {
    fn write(&mut self, text: &str) -> Result<()> {
        self.pending.push_str(text);
        match self.pending.len() < CHUNK_BYTES {
            true => Ok(()),
            false => self.flush(),
        }
    }

    fn flush(&mut self) -> Result<()> {
        if let Some(name) = self.name.take() {
            Record::File(name).send()?;
        }
        Record::Text(std::mem::take(&mut self.pending)).send()
    }
}

/// Fails only if the output is closed.
async fn file(name: &str, fill: impl AsyncFnOnce(&mut FileWriter) -> Result<()>) -> Result<()> {
    let mut writer = FileWriter {
        name: Some(name.to_owned()),
        ..FileWriter::default()
    };
    let outcome = fill(&mut writer).await;
    if outcome.is_ok() || !writer.pending.is_empty() {
        writer.flush()?;
    }
    outcome.or_else(|error| {
        let problem = Redactor::default().text(&Report(&*error).to_string());
        let file = name.to_owned();
        Record::Problem { file, problem }.send()
    })
}

pub(in crate::inspect) async fn run(arguments: Arguments, config: Config) -> Result<Findings> {
    // The settings' debug form hides every credential, unlike the file and the flags.
    let settings = Redactor::default().text(&format!("{config:#?}\n"));
    file("settings.txt", async |out| out.write(&settings)).await?;
    if arguments.host {
        let checks = Redactor::default().text(&check::of_this_host(&config).await);
        file("check.txt", async |out| out.write(&checks)).await?;
        #[cfg(target_os = "linux")]
        linux::send_files(&config.node.ovs_run_dir).await?;
    }
    if arguments.databases {
        for (name, kind, database) in [
            ("northbound.jsonl", &northbound::KIND, &config.northbound),
            ("southbound.jsonl", &southbound::KIND, &config.southbound),
        ] {
            file(name, async |out| {
                let endpoint = first_that_answers(kind, database).await?;
                dump(&endpoint, &database.options(), kind.name, out).await
            })
            .await?;
        }
    }
    Ok(Findings::new(String::new(), 0))
}

/// One row on each line. Tables are read one by one, to keep this process small.
async fn dump(
    endpoint: &Endpoint,
    options: &Options,
    name: &str,
    out: &mut FileWriter,
) -> Result<()> {
    let (client, _notifications) = Client::connect(endpoint, options).await?;
    let schema = with_timeout(client.get_schema(name)).await??;
    for table in schema.tables.keys().filter(|it| *it != SECRET_TABLE) {
        let mut query = Transaction::new(name);
        query.select(table, &[], &[]);
        let Some(Outcome::Rows(rows)) = with_timeout(client.transact(query)).await??.pop() else {
            continue;
        };
        for mut row in rows {
            row.retain(|column, datum| column != "_version" && !datum.is_empty());
            let mut row =
                Value::from_iter(row.iter().map(|(it, datum)| (it.as_str(), cell(datum))));
            row["_table"] = table.as_str().into();
            out.write(&format!("{row}\n"))?;
        }
    }
    Ok(())
}

/// Operators and other programs keep their own keys in maps, such as an IPsec tunnel's `psk`.
fn cell(datum: &Datum) -> Value {
    let mut value = plain(datum);
    for (key, value) in value.as_object_mut().into_iter().flatten() {
        if is_secret_name(key) {
            *value = REDACTED.into();
        } else if let Value::String(text) = value {
            *text = Redactor::default().text(text);
        }
    }
    value
}
