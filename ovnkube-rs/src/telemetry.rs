//! Metrics, readiness and health reports, and the HTTP server that shows them.

mod controller;
#[cfg(target_os = "linux")]
mod exporter;
#[cfg(target_os = "linux")]
pub(crate) mod flows;
mod health;
mod node;
mod publisher;
mod registrar;
pub(crate) mod reports;
mod server;
#[cfg(test)]
mod tests;
#[cfg(target_os = "linux")]
mod unixctl;

pub(crate) use controller::{ControllerMetrics, set};
pub use health::Readiness;
pub(crate) use health::{Health, Problem, RoleHealth};
pub(crate) use node::NodeMetrics;
pub(crate) use publisher::Publisher;
pub(crate) use registrar::Registrar;
pub(crate) use server::{MetricsServer, export_until};
#[cfg(target_os = "linux")]
pub(crate) use unixctl::ControlSocket;
