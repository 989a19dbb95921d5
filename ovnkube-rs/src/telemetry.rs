//! Metrics and readiness, and the HTTP server that shows them.

mod controller;
#[cfg(target_os = "linux")]
pub(crate) mod flows;
mod health;
mod node;
mod registrar;
mod server;
#[cfg(test)]
mod tests;

pub(crate) use controller::{ControllerMetrics, set};
pub use health::Readiness;
pub(crate) use health::{Health, RoleHealth};
pub(crate) use node::NodeMetrics;
pub(crate) use registrar::Registrar;
pub(crate) use server::MetricsServer;
