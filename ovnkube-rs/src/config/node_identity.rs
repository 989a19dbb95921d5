//! Reads how an agent gets its node's certificate.

use super::ConfigError;
use super::sources::Sources;

#[derive(Debug, Clone)]
pub(crate) struct NodeIdentity {}

pub(super) fn read(_sources: &Sources) -> Result<NodeIdentity, ConfigError> {
    Ok(NodeIdentity {})
}
