//! The lab, and the tests that run real binaries against real servers.
//!
//! [`ControlPlane`] gives a test an API server and OVN's databases, and needs no privilege.
//! [`lab::Lab`] adds nodes that run real pods, and needs root.
//! Every call blocks, so tests are plain `#[test]` functions that return [`anyhow::Result`].

mod api;
mod background;
mod chart;
mod control_plane;
mod crds;
mod daemon;
mod families;
pub mod lab;
mod node_identity;
pub mod objects;
mod ovn;
mod pki;
pub mod policy;
mod probe;
mod programs;
pub mod recording;
mod relay;
mod scratch;
mod usage;
mod wait;
pub mod workload;

pub use api::{Api, Kind};
pub use chart::Chart;
pub use control_plane::{ApiServer, Chassis, ControlPlane, Databases};
pub use daemon::Daemon;
pub use families::Families;
pub use node_identity::Authority;
pub use ovn::{Dump, Ovn, Trace, Tracer, Verdict, members};
pub use probe::{http_get, scrape};
pub use programs::{Run, ovn_version, product, program, schema};
pub use relay::Relay;
pub use scratch::{ReservedPort, scratch_dir};
pub use usage::Usage;
pub use wait::{eventually, eventually_eq, repaired, side_by_side, within};
