//! The OVSDB client's own work, with no server.
#![allow(clippy::unwrap_used, reason = "a failure ends the benchmark")]

mod ports;

use std::collections::BTreeMap;
use std::fs;

use criterion::{BatchSize, Criterion, SamplingMode, Throughput};
use ovnkube_ovsdb::internals::{Snapshot, frame};
use ovnkube_ovsdb::{Index, Monitor, Replica, Schema, TableRequest};
use serde_json::json;

use ports::{DATABASE, SNAPSHOT_ROWS, TABLE, port, switch_with};

fn main() {
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let rows = (0..SNAPSHOT_ROWS).map(|index| {
        let uuid = format!(
            "{:08x}-0000-4000-8000-000000000000",
            index.reverse_bits() >> 32
        );
        (
            uuid,
            BTreeMap::from([("initial", BTreeMap::from(port(index)))]),
        )
    });
    let tables = BTreeMap::from([(TABLE, rows.collect::<BTreeMap<_, _>>())]);
    let result =
        serde_json::to_string(&(false, "00000000-0000-0000-0000-000000000000", tables)).unwrap();
    framing(&mut criterion, &result);
    applying(&mut criterion, result);

    let ports: Vec<_> = (0..1000).map(port).collect();
    criterion.bench_function("encode 1,000 inserts", |bencher| {
        bencher.iter(|| switch_with(&ports))
    });
    criterion.final_summary();
}

fn framing(criterion: &mut Criterion, result: &str) {
    let snapshot = format!(r#"{{"id":1,"result":{result},"error":null}}"#);
    let reply = json!({"id": 1, "result": [{"count": 1}], "error": null}).to_string();
    let mut group = criterion.benchmark_group("frame");
    group.sampling_mode(SamplingMode::Flat);
    for (name, stream, messages) in [
        ("a snapshot of 100,000 rows", snapshot, 1),
        ("100,000 replies", reply.repeat(100_000), 100_000),
    ] {
        group.throughput(Throughput::Bytes(stream.len() as u64));
        group.bench_function(name, |bencher| {
            bencher.iter(|| assert_eq!(frame(stream.as_bytes()).unwrap(), messages));
        });
    }
}

fn applying(criterion: &mut Criterion, result: String) {
    let schema = fs::read(ovnkube_e2e::schema("ovn-nb").unwrap()).unwrap();
    let schema: Schema = serde_json::from_slice(&schema).unwrap();
    let request = TableRequest::records(TABLE, port(0).map(|(column, _)| column));
    let mut monitor = Monitor::new(DATABASE);
    let ports = monitor.add(request.index(Index::column("name")));
    let snapshot = Snapshot::new(&monitor, &schema, result).unwrap();
    let apply = |replica: &mut Replica| {
        replica.apply(snapshot.update().unwrap(), |_| {}).unwrap();
        assert_eq!(replica.records(ports).len(), SNAPSHOT_ROWS);
    };
    let mut group = criterion.benchmark_group("decode, apply and index");
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function("a snapshot of 100,000 rows", |bencher| {
        bencher.iter_batched_ref(|| Replica::new(&monitor), apply, BatchSize::PerIteration);
    });
}
