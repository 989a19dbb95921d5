//! The performance targets. Times vary from run to run, so each is compared with another figure of
//! the same run.

use ovnkube_e2e::workload::Workload;

use crate::figures::*;

/// A warm start may need one transaction for the leader's epoch, and one each for the new pod,
/// Service and policy.
const MAX_WARM_TRANSACTIONS: f64 = 4.0;

pub fn table(ours: &Column, floors: &Column, peer: Option<&Column>, workload: Workload) -> String {
    let mut rows = Vec::new();
    let mut at_most = |figure: Figure, limit: Option<f64>, basis: &str| {
        if let Some((value, limit)) = ours.get(figure).zip(limit) {
            let verdict = if value <= limit { "met" } else { "**missed**" };
            let (value, limit) = (figure.show(value), figure.show(limit));
            rows.push(
                [figure.0, basis, &limit, &value, verdict]
                    .map(String::from)
                    .into(),
            );
        }
    };
    let scaled = |column: &Column, figure, factor: f64| Some(column.get(figure)? * factor);
    at_most(COLD, scaled(floors, COLD, 1.1), "1.1 x the floor");
    at_most(
        COLD_CPU,
        scaled(ours, API_CPU, 0.2),
        "0.2 x the API server's",
    );
    at_most(WARM, scaled(floors, COLD, 0.18), "0.18 x the cold floor");
    at_most(LATENCY, scaled(floors, LATENCY, 1.75), "1.75 x one patch");
    at_most(
        WARM_TRANSACTIONS,
        Some(MAX_WARM_TRANSACTIONS),
        "the epoch and the new objects",
    );
    if workload == Workload::of_nodes(250) {
        for (figure, limit) in [
            (PEAK_MEMORY, 100.0),
            (COLD_TRANSACTIONS, 1800.0),
            (ROWS, 21_000.0),
        ] {
            at_most(figure, Some(limit), "fixed");
        }
    }
    if let Some(peer) = peer {
        for (figure, times) in [(COLD_CPU, 15.0), (WARM, 20.0), (PEAK_MEMORY, 10.0)] {
            let basis = format!("{} / {times}", peer.name);
            at_most(figure, scaled(peer, figure, 1.0 / times), &basis);
        }
    }
    markdown(
        &["Target", "At most", "Limit", "Measured", ""],
        rows.into_iter(),
    )
}
