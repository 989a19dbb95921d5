//! The protocol between the CNI plugin `ovn-k8s-cni-overlay` and the node agent.
//!
//! The plugin posts a [`Request`] to `/` over HTTP on [`SOCKET`]. The agent answers 200 with a
//! [`Reply`], or 400 with an [`Error`]. These are Go ovnkube's formats, so that either side can be
//! upgraded first.

mod call;
mod error;
mod reply;
mod request;

pub use call::{Attachment, Bandwidth, Call, Dns, Expected, Network, PortMapping, Sandbox};
pub use error::{Code, Error};
pub use ipnetwork;
pub use reply::Reply;
pub use request::Request;

/// Where the agent listens.
#[cfg(unix)]
pub const SOCKET: &str = "/var/run/ovn-kubernetes/cni/ovn-cni-server.sock";
/// Where the agent listens. Only administrators can make a pipe with this prefix, so nobody else
/// can pose as the agent while it is down.
#[cfg(windows)]
pub const SOCKET: &str = r"\\.\pipe\ProtectedPrefix\Administrators\ovn-cni-server";

/// The versions of the CNI specification that the plugin speaks, oldest first.
pub const VERSIONS: [&str; 4] = ["0.3.1", "0.4.0", "1.0.0", "1.1.0"];

/// The largest network configuration, in bytes.
pub const CONFIG_LIMIT: usize = 1 << 20;
