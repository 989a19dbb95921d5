//! What unit tests share.

mod committed;
#[cfg(target_os = "linux")]
mod database;
pub mod objects;
mod simulation;

use proptest::test_runner::{Config, RngSeed};

#[cfg(target_os = "linux")]
pub use database::{TestDatabase, patiently, runtime};
pub use simulation::Simulation;

/// The same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
