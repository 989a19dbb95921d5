//! Reads where Open vSwitch sends IPFIX, sFlow and NetFlow records.

use super::ConfigError;
use super::sources::Sources;

#[derive(Debug, Clone)]
pub(crate) struct FlowExport {}

pub(super) fn read(_sources: &Sources) -> Result<FlowExport, ConfigError> {
    Ok(FlowExport {})
}
