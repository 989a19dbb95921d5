//! The Windows programs under Wine, against a real API server and a stand-in for the host's network.

#[path = "../../windows-stand-in/src/acl.rs"]
mod acl;
mod cluster;
mod cni;
mod machine;
mod network;
mod policy;
mod program;
mod recovery;
mod services;
mod truth_tables;
mod wine;
