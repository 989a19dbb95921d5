//! The controller against a real API server and real OVN databases, one module per subject.

mod allocation;
mod budget;
mod chaos;
mod chart;
mod clustered;
mod commands;
mod damage;
mod election;
mod expect;
mod harness;
mod hybrid;
mod isolation;
mod metrics;
mod observer;
mod outages;
mod policy;
mod raft;
mod ranges;
mod reachability;
mod repair;
mod scenery;
mod southbound;
mod take_over;
mod tenants;
mod upgrade;
mod zones;
