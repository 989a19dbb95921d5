//! The agent's counts of dropped packets.

use prometheus::Result;

use super::Registrar;

#[derive(Clone)]
pub(crate) struct FlowMetrics {}

impl FlowMetrics {
    pub fn new(_registrar: &mut Registrar) -> Result<Self> {
        Ok(Self {})
    }
}
