//! Real packets between real pods, one module per subject. The tests share one lab, and need root.

mod agent;
mod agent_bandwidth;
mod agent_services;
mod agent_watches;
mod cluster_ip;
mod cni;
mod cni_ordering;
mod cni_runtime;
mod cni_trust;
mod crashes;
mod demo;
mod equipment;
mod gateway;
mod hosts;
mod hybrid;
mod old_guides;
mod operations;
mod pods;
mod policy;
mod roles;
mod survival;
mod zones;
