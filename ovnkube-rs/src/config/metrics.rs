//! Reads which metrics of OVN and Open vSwitch are served, and how.

use super::ConfigError;
use super::sources::Sources;

#[derive(Debug, Clone)]
pub(crate) struct MetricsExport {}

pub(super) fn read(_sources: &Sources) -> Result<MetricsExport, ConfigError> {
    Ok(MetricsExport {})
}
