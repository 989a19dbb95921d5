//! `-net-controller`: in old installation guides, the master itself makes the databases listen.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use futures::future::join_all;
use ovnkube_ovsdb::{Atom, Client, Datum, Endpoint, Mutation, Options, Transaction};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::backoff::Backoff;
use crate::config::{Config, Database};
use crate::report::Report;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Schema {
    database: &'static str,
    root: &'static str,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Connection(#[from] ovnkube_ovsdb::Error),
    #[error(transparent)]
    Transaction(#[from] ovnkube_ovsdb::TransactionError),
    #[error("no answer in time")]
    TimedOut(#[from] tokio::time::error::Elapsed),
}

/// Ends once each plain `tcp` address of the two databases answers, has been opened, or has turned
/// out to be another host's.
pub(crate) async fn open(config: &Config) {
    let databases = [
        (&config.northbound, "OVN_Northbound", "NB_Global"),
        (&config.southbound, "OVN_Southbound", "SB_Global"),
    ];
    let mut ports = Vec::new();
    for (settings, database, root) in databases {
        for endpoint in settings.endpoints() {
            if let Endpoint::Tcp(host, port) = endpoint {
                ports.push(keep_trying(settings, Schema { database, root }, host, port));
            }
        }
    }
    join_all(ports).await;
}

async fn keep_trying(settings: &Database, schema: Schema, host: String, port: u16) {
    let (mut backoff, mut complaint) = (Backoff::default(), String::new());
    loop {
        let attempt = timeout(PATIENCE, open_if_due(settings, schema, &host, port)).await;
        let Err(failure) = attempt.map_err(Failure::from).flatten() else {
            return;
        };
        let cause = Report(&failure).to_string();
        if cause != complaint {
            let socket = settings.local_socket.display();
            warn!("cannot open port {port} of {host} through {socket}, will retry: {cause}");
            complaint = cause;
        }
        backoff.wait().await;
    }
}

async fn open_if_due(
    settings: &Database,
    schema: Schema,
    host: &str,
    port: u16,
) -> Result<(), Failure> {
    let Some(address) = lookup_host((host, port)).await?.find(is_this_hosts) else {
        info!("--net-controller does not open port {port}: {host} is not an address of this host");
        return Ok(());
    };
    match TcpStream::connect(address).await {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
        answer => {
            answer?;
            info!("--net-controller opens nothing: something answers at {address}");
            return Ok(());
        }
    }
    let local = Endpoint::Unix(settings.local_socket.clone());
    let (client, _notifications) = Client::connect(&local, &Options::default()).await?;
    client.transact(listen_on(address, schema)).await?;
    warn!(
        "--net-controller made {} listen on {address}. Plain tcp has no authentication: whoever \
         reaches that port controls the cluster's network",
        schema.database
    );
    Ok(())
}

fn is_this_hosts(address: &SocketAddr) -> bool {
    !address.ip().is_unspecified() && TcpListener::bind((address.ip(), 0)).is_ok()
}

/// Adds a listener beside those that the database has.
fn listen_on(address: SocketAddr, Schema { database, root }: Schema) -> Transaction {
    let target = match address {
        SocketAddr::V4(v4) => format!("ptcp:{}:{}", v4.port(), v4.ip()),
        SocketAddr::V6(v6) => format!("ptcp:{}:[{}]", v6.port(), v6.ip()),
    };
    let mut transaction = Transaction::new(database);
    transaction.require_present(root, &[]);
    transaction.insert_named(
        "Connection",
        "new",
        [("target", Datum::from(target.as_str()))],
    );
    let connection = Datum::set([Atom::NamedUuid("new".into())]);
    transaction.mutate(root, &[], &[Mutation::insert("connections", connection)]);
    transaction
}
