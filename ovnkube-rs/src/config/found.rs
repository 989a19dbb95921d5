//! Address ranges that are discovered from the cluster, and validated only once they are known.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::sources::Sources;
use super::{Config, ConfigError, Defaulted, network, table};

/// The ranges that the cluster reports. An agent caches them on disk, to start while the API server
/// is down.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FoundRanges {
    pub pods: Option<Origin>,
    pub services: Option<Origin>,
}

/// A setting's text, and the object that it was found in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub ranges: String,
    pub source: String,
}

impl Origin {
    pub fn new(ranges: String, source: String) -> Option<Self> {
        (!ranges.is_empty()).then_some(Self { ranges, source })
    }
}

/// The settings as they were given. `Debug` hides them, since they may hold a token.
#[derive(Clone)]
pub(super) struct GivenSources(pub Arc<Sources>);

impl fmt::Debug for GivenSources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

impl Config {
    /// Takes from `found` the ranges that no setting gave, and the defaults for the rest.
    pub(crate) fn with_ranges(&self, found: &FoundRanges) -> Result<Self, ConfigError> {
        let mut sources = Sources::clone(&self.given.0);
        sources.ranges_are_final = true;
        for (setting, origin) in [
            (table::CLUSTER_SUBNETS, &found.pods),
            (table::SERVICE_CIDRS, &found.services),
        ] {
            if let Some(Origin { ranges, source }) = origin {
                sources.supply(setting, ranges, source);
            }
        }
        Ok(Self {
            network: network::read(&sources)?,
            defaulted: Defaulted::of(&sources),
            ..self.clone()
        })
    }
}

impl Defaulted {
    pub(super) fn of(sources: &Sources) -> Self {
        Self {
            cluster_subnets: !sources.is_given(table::CLUSTER_SUBNETS),
            service_cidrs: !sources.is_given(table::SERVICE_CIDRS),
        }
    }

    pub fn any(self) -> bool {
        self.cluster_subnets || self.service_cidrs
    }
}
