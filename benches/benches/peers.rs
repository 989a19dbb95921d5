//! Our OVSDB client beside others, on one real server.
#![allow(clippy::unwrap_used, reason = "a failure ends the benchmark")]

mod ports;

use std::collections::{BTreeMap, HashMap};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, SamplingMode};
use futures::future::try_join_all;
use ovnkube_e2e::{Databases, Run, Usage, program};
use ovnkube_ovsdb::{Client, Monitor, Options, Replica, TableRequest, Transaction};
use ovsdb_client::rpc::{RpcClient, connect_unix};
use ovsdb_client::schema::MonitorRequest;
use serde_json::json;
use tokio::runtime::Runtime;
use tokio::time::timeout;

use ports::{DATABASE, SNAPSHOT_ROWS, TABLE, port, switch_with};

const ROUND_TRIPS: usize = 1000;
/// A client whose single iteration takes longer than this is left out of the benchmark.
const TIMEOUT: Duration = Duration::from_secs(8);

struct Bench {
    criterion: Criterion,
    runtime: Runtime,
    address: String,
    server: Usage,
}

fn main() {
    let databases = Databases::start().unwrap();
    let mut bench = Bench {
        criterion: Criterion::default().sample_size(10).configure_from_args(),
        runtime: Runtime::new().unwrap(),
        address: databases.ovn().nb,
        server: Usage::of(&databases.nb),
    };
    encoding(&mut bench.criterion);
    round_trips(&mut bench);
    snapshots(&mut bench, SNAPSHOT_ROWS / 50);
    snapshots(&mut bench, SNAPSHOT_ROWS);
    bench.criterion.final_summary();
}

async fn ours(address: &str) -> Client {
    let (endpoint, options) = (address.parse().unwrap(), Options::default());
    Client::connect(&endpoint, &options).await.unwrap().0
}

/// Connects a `rovs-ovsdb` client, which cannot connect without loading a table.
async fn rovs(address: &str, table: &str) -> rovs_ovsdb::Client {
    let config = rovs_ovsdb::ClientConfig::default().database(DATABASE);
    let connecting =
        rovs_ovsdb::Client::connect_with_config(address, config.tables(vec![table.into()]));
    connecting.await.unwrap()
}

/// Times `work`, without the time to drop its result, and prints how busy the server was meanwhile.
fn time<T>(
    group: &mut BenchmarkGroup<WallTime>,
    (runtime, server): (&Runtime, &Usage),
    name: &str,
    mut work: impl AsyncFnMut() -> T,
) {
    if runtime
        .block_on(async { timeout(TIMEOUT, work()).await })
        .is_err()
    {
        return println!("{name}: not done after {TIMEOUT:?}\n");
    }
    let (mut total, cpu) = (Duration::ZERO, server.cpu().unwrap());
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|iterations| {
            let once = |_| {
                let started = Instant::now();
                let _kept = runtime.block_on(work());
                started.elapsed()
            };
            let taken = (0..iterations).map(once).sum();
            total += taken;
            taken
        });
    });
    let share = (server.cpu().unwrap() - cpu).div_duration_f64(total);
    println!(
        "{name}: the server's CPU time was {:.0}% of that\n",
        share * 100.0
    );
}

fn encoding(criterion: &mut Criterion) {
    let ports: Vec<_> = (0..1000).map(port).collect();
    let rows: Vec<_> = ports
        .iter()
        .map(|port| json!(BTreeMap::from(port.clone())))
        .collect();
    let mut group = criterion.benchmark_group("encode 1,000 inserts");
    group.bench_function("ovnkube-ovsdb", |bencher| {
        bencher.iter(|| switch_with(&ports))
    });
    group.bench_function("rovs-ovsdb", |bencher| {
        let encode = |rows: Vec<_>| {
            let mut transaction = rovs_ovsdb::Transaction::new(DATABASE);
            let members: Vec<_> = (rows
                .into_iter()
                .map(|row| transaction.insert(TABLE, row).to_json()))
            .collect();
            transaction.insert("Logical_Switch", json!({"ports": ["set", members]}));
            transaction.build().to_string()
        };
        bencher.iter_batched(|| rows.clone(), encode, criterion::BatchSize::PerIteration);
    });
}

/// `ovsdb-client` has no transactions, and `rovs-ovsdb` sends one request at a time.
fn round_trips(bench: &mut Bench) {
    let (runtime, address) = (&bench.runtime, &bench.address);
    let on = (runtime, &bench.server);
    let mut group = bench.criterion.benchmark_group("1,000 small transactions");
    let client = runtime.block_on(ours(address));
    let transact = |_| {
        let mut transaction = Transaction::new(DATABASE);
        transaction.select("NB_Global", &[], &["nb_cfg"]);
        client.transact(transaction)
    };
    time(&mut group, on, "ovnkube-ovsdb, pipelined", async || {
        try_join_all((0..ROUND_TRIPS).map(transact)).await.unwrap()
    });
    time(&mut group, on, "ovnkube-ovsdb, one at a time", async || {
        for request in (0..ROUND_TRIPS).map(transact) {
            request.await.unwrap();
        }
    });
    let mut client = runtime.block_on(rovs(address, "NB_Global"));
    time(&mut group, on, "rovs-ovsdb, one at a time", async || {
        for _ in 0..ROUND_TRIPS {
            let select =
                json!([{"op": "select", "table": "NB_Global", "where": [], "columns": ["nb_cfg"]}]);
            client.transact(select).await.unwrap();
        }
    });
}

/// Each client connects, and loads every column of the table.
fn snapshots(bench: &mut Bench, rows: usize) {
    let (runtime, address) = (&bench.runtime, &bench.address);
    let on = (runtime, &bench.server);
    let schema = runtime.block_on(async {
        let (client, mut emptying) = (ours(address).await, Transaction::new(DATABASE));
        emptying.delete("Logical_Switch", &[]);
        client.transact(emptying).await.unwrap();
        for ports in (0..rows).map(port).collect::<Vec<_>>().chunks(1000) {
            client.transact(switch_with(ports)).await.unwrap();
        }
        client.get_schema(DATABASE).await.unwrap()
    });
    let columns = schema.table(TABLE).unwrap().columns.keys();
    let columns: Vec<_> = columns
        .map(ToString::to_string)
        .filter(|name| !name.starts_with('_'))
        .collect();

    let mut group = bench.criterion.benchmark_group(format!("load {rows} rows"));
    let mut monitor = Monitor::new(DATABASE);
    let ports = monitor.add(TableRequest::records(TABLE, &columns));
    time(&mut group, on, "ovnkube-ovsdb", async || {
        let (client, mut replica) = (ours(address).await, Replica::new(&monitor));
        let schema = client.get_schema(DATABASE).await.unwrap();
        let (_, update) = client
            .monitor_cond_since(&monitor, &schema, None)
            .await
            .unwrap();
        replica.apply(update, |_| {}).unwrap();
        assert_eq!(replica.records(ports).len(), rows);
        replica
    });
    // With Open vSwitch's `ovsdb-client`, `monitor` never exits and `dump` sorts and formats a
    // table, so use the command that does the least extra work.
    let select =
        json!([DATABASE, {"op": "select", "table": TABLE, "where": [], "columns": columns}]);
    let mut command = Command::new(program("ovsdb-client").unwrap());
    command
        .args(["query", address, &select.to_string()])
        .stdout(Stdio::null());
    time(&mut group, on, "Open vSwitch's ovsdb-client", async || {
        command.run().unwrap()
    });
    time(&mut group, on, "rovs-ovsdb", async || {
        let client = rovs(address, TABLE).await;
        assert_eq!(client.idl().rows(TABLE).count(), rows);
        client
    });
    time(&mut group, on, "ovsdb-client", async || {
        let client = connect_unix(address.trim_start_matches("unix:"))
            .await
            .unwrap();
        let request = MonitorRequest {
            columns: Some(columns.clone()),
            select: None,
        };
        let tables = client
            .monitor(DATABASE, None, HashMap::from([(TABLE.into(), request)]))
            .await
            .unwrap();
        assert_eq!(tables[TABLE].len(), rows);
        tables
    });
}
