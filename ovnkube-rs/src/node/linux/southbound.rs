//! The agent's few requests to the southbound database, each on a new connection.

use std::net::IpAddr;
use std::time::Duration;

use ovnkube_ovsdb::{Atom, Client, Condition, Datum, Mutation, Outcome, Transaction};
use tracing::warn;

use super::Agent;
use crate::backoff::Backoff;
use crate::config::Database;
use crate::report::Report;

const DATABASE: &str = "OVN_Southbound";
const DEFAULT_ENCAP_PORT: u16 = 6081;
const TIMEOUT: Duration = Duration::from_secs(5);
/// How often the port is written again. ovn-controller may recreate its Encap rows at any time,
/// without it.
const ENCAP_RECHECK: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
#[error("the southbound database does not answer at {0}")]
pub(super) struct Unreachable(String);

/// The addresses in the `Port_Binding` of the pod with this UID, if ovn-northd has created it.
pub(super) async fn bound_addresses(
    database: &Database,
    port: &str,
    uid: &str,
) -> Result<Option<Vec<IpAddr>>, Unreachable> {
    let mut query = Transaction::new(DATABASE);
    let row = [Condition::equal("logical_port", port)];
    query.select("Port_Binding", &row, &["options", "mac"]);
    let Some(Outcome::Rows(rows)) = transact(database, query).await?.pop() else {
        return Ok(None);
    };
    let binding = rows.iter().find(|row| {
        let version = row.get("options").and_then(|it| it.get("iface-id-ver"));
        version.is_none_or(|version| version.as_str() == Some(uid))
    });
    Ok(binding.and_then(|row| row.get("mac")).map(|entries| {
        let entries = entries.atoms().iter().filter_map(Atom::as_str);
        let words = entries.flat_map(str::split_whitespace);
        words.filter_map(|word| word.parse().ok()).collect()
    }))
}

/// ovn-controller has no setting for the tunnel's UDP port: peers read it from our Encap rows.
pub(super) async fn publish_encap_port(agent: &Agent) {
    let port = agent.config.node.encap_port;
    if port == DEFAULT_ENCAP_PORT {
        return;
    }
    let mut backoff = Backoff::default();
    loop {
        let chassis = agent
            .ovs
            .until(|rows| rows.setting("system-id").map(str::to_owned));
        let ours = [Condition::equal("chassis_name", chassis.await)];
        let replace = [
            Mutation::delete("options", "dst_port"),
            Mutation::insert("options", Datum::map([("dst_port", port.to_string())])),
        ];
        let mut change = Transaction::new(DATABASE);
        change.mutate("Encap", &ours, &replace);
        match transact(&agent.config.southbound, change).await.as_deref() {
            Ok([Outcome::Count(1..)]) => {
                backoff.reset();
                tokio::time::sleep(ENCAP_RECHECK).await;
            }
            Ok(_) => {}
            Err(error) => warn!("cannot publish --encap-port, will retry: {error}"),
        }
        backoff.wait().await;
    }
}

/// Tries each address in turn, so the transaction must be safe to repeat.
pub(super) async fn transact(
    database: &Database,
    transaction: Transaction,
) -> Result<Vec<Outcome>, Unreachable> {
    let mut failures = Vec::new();
    for endpoint in database.endpoints() {
        let attempt = async {
            let (client, _notifications) = Client::connect(&endpoint, &database.options()).await?;
            anyhow::Ok(client.transact(transaction.clone()).await?)
        };
        let cause = match tokio::time::timeout(TIMEOUT, attempt).await {
            Ok(Ok(outcomes)) => return Ok(outcomes),
            Ok(Err(error)) => Report(error.as_ref()).to_string(),
            Err(_) => "timed out".to_owned(),
        };
        failures.push(format!("{endpoint} ({cause})"));
    }
    Err(Unreachable(failures.join(", ")))
}
