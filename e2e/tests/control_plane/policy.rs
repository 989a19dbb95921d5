//! NetworkPolicy, judged by what `ovn-trace` does with a packet and by each commit to the database.

mod cases;
pub mod explain;
mod transitions;
mod truth_tables;
