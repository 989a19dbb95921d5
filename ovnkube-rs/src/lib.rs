//! OVN-Kubernetes in Rust: the controller and the node agent.
//!
//! [`Config::builder`] or [`Config::from_args`] gives the settings, and a [`Runner`] runs the roles
//! that they name.
//! [`Planner`] and [`Allocator`] are the controller's pure parts, which need no server, and
//! [`Inspection`] runs the program's subcommands.

mod api_server;
mod backoff;
mod config;
mod controller;
mod features;
#[cfg(test)]
mod fixtures;
#[cfg(fuzzing)]
pub mod fuzzing;
mod http_server;
mod inspect;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod ipam;
#[cfg(test)]
mod layering;
mod model;
mod net;
mod networks;
mod node;
mod objects;
mod offline;
mod ovn;
mod report;
mod runner;
mod selections;
mod telemetry;
mod topology;

pub use config::{Config, ConfigBuilder, ConfigError, GatewayMode, LogFormat, ProcessSettings};
pub use inspect::{Findings, Inspection, InspectionError};
pub use offline::{
    AllocationError, AllocationErrorKind, Allocator, PlannedRow, Planner, PlannerError, Problem,
};
pub use runner::{RunError, RunErrorKind, Runner};
pub use telemetry::Readiness;
pub use {ipnetwork, kube, prometheus};
