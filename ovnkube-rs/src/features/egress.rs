//! EgressIP and EgressService: selected pods leave the cluster through a chosen node, with a chosen
//! address, and never with another.
//!
//! The cluster manager chooses the nodes, and records them in the objects' statuses. Each zone plans
//! its rows from those statuses alone.
//!
//! On a primary network the egress node's gateway router only marks a packet for its address, and
//! the host translates it.

mod exemptions;
pub(crate) mod explain;
mod ip_routes;
mod manager;
mod reroute;
mod service_routes;
mod tenant_routes;
#[cfg(test)]
mod tenant_tests;
#[cfg(test)]
mod tests;

pub(crate) use manager::{Manager, Obstacle};

/// The rows.
pub(crate) type Egress = (
    exemptions::Exemptions,
    (
        ip_routes::EgressIpRoutes,
        (
            service_routes::EgressServiceRoutes,
            tenant_routes::TenantRoutes,
        ),
    ),
);
