//! One library that tests install as both `computenetwork.dll` and `iphlpapi.dll`.
//!
//! It keeps a made-up host in `C:\host\state.json`, which outlives the process that loaded it. It
//! shares no code with the product, and refuses any field that Microsoft's schema does not have.
//! It shows that the calls are well formed and in a workable order, not how Windows answers them.

#[cfg(windows)]
pub mod acl;
#[cfg(windows)]
mod compute_network;
#[cfg(windows)]
mod host;
#[cfg(windows)]
mod ip_helper;
#[cfg(windows)]
mod schema;
#[cfg(windows)]
mod service;
