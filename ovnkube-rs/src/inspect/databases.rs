//! Reads OVN's databases once. Unlike a controller, it fails if they do not answer in time.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use ovnkube_ovsdb::{Atom, Client, Condition, Datum, Endpoint, Outcome, Transaction};
use serde::Serialize;
use smol_str::SmolStr;
use tokio::time::timeout;

use crate::config::{Config, Database};
use crate::controller::northbound::{self, Northbound};
use crate::ovn::connection::{Connection, Kind};
use crate::report::Report;

/// Long enough to download the largest database.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(120);
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Rows = Vec<BTreeMap<SmolStr, Datum>>;

/// The status that one database server reports.
#[derive(Serialize)]
pub(super) struct ServerStatus {
    pub database: &'static str,
    pub address: String,
    /// `standalone`, `leader`, `follower` or `relay`.
    pub role: Option<String>,
    pub problem: Option<String>,
}

pub(super) async fn with_timeout<T>(work: impl Future<Output = T>) -> Result<T> {
    let outcome = timeout(DOWNLOAD_TIMEOUT, work).await;
    outcome.with_context(|| format!("the database did not answer in {DOWNLOAD_TIMEOUT:?}"))
}

/// A read-only replica of the northbound database.
pub(super) async fn northbound(config: &Config) -> Result<Northbound> {
    let mut connection = Connection::new(&northbound::KIND, &config.northbound, "")?;
    with_timeout(connection.load()).await??;
    Ok(connection)
}

pub(super) async fn servers(kind: &Kind, database: &Database) -> Vec<ServerStatus> {
    let ask = async |endpoint: Endpoint| {
        let role = timeout(STATUS_TIMEOUT, role(kind, database, &endpoint)).await;
        let role = role.unwrap_or_else(|_| Err(anyhow!("it does not answer in time")));
        let explain = |error: &anyhow::Error| format!("{} (see {})", Report(&**error), kind.flag);
        ServerStatus {
            database: kind.label,
            address: endpoint.to_string(),
            problem: role.as_ref().err().map(explain),
            role: role.ok(),
        }
    };
    join_all(database.endpoints().into_iter().map(ask)).await
}

async fn role(kind: &Kind, database: &Database, endpoint: &Endpoint) -> Result<String> {
    let mut query = Transaction::new("_Server");
    let named = [Condition::equal("name", kind.name)];
    query.select("Database", &named, &["model", "connected", "leader"]);
    let row = select(database, endpoint, query).await?.concat().pop();
    let row = row.with_context(|| format!("it does not serve {}", kind.name))?;
    let is = |column| row.get(column).and_then(Datum::as_atom) == Some(&Atom::Boolean(true));
    anyhow::ensure!(is("connected"), "it is cut off from its cluster");
    Ok(match row.get("model").and_then(Datum::as_str) {
        Some("clustered") if is("leader") => "leader".to_owned(),
        Some("clustered") => "follower".to_owned(),
        model => model.unwrap_or_default().to_owned(),
    })
}

/// The first server that is connected to its cluster.
pub(super) async fn first_that_answers(kind: &Kind, database: &Database) -> Result<Endpoint> {
    let mut problems = Vec::new();
    for endpoint in database.endpoints() {
        match timeout(STATUS_TIMEOUT, role(kind, database, &endpoint)).await {
            Ok(Ok(_)) => return Ok(endpoint),
            Ok(Err(error)) => problems.push(format!("{endpoint}: {}", Report(&*error))),
            Err(_) => problems.push(format!("{endpoint}: it does not answer in time")),
        }
    }
    let (label, problems) = (kind.label, problems.join("; "));
    Err(anyhow!("no {label} server answers ({problems})"))
}

/// The rows that each of `query`'s selects finds.
pub(super) async fn select(
    database: &Database,
    endpoint: &Endpoint,
    query: Transaction,
) -> Result<Vec<Rows>> {
    let (client, _notifications) = Client::connect(endpoint, &database.options()).await?;
    let outcomes = with_timeout(client.transact(query)).await??.into_iter();
    let found = outcomes.filter_map(|outcome| match outcome {
        Outcome::Rows(rows) => Some(rows),
        _ => None,
    });
    Ok(found.collect())
}
