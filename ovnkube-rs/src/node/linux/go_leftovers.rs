//! Removes what Go ovnkube left on the host.

use super::Agent;

pub(super) async fn run(_agent: Agent) {}
