//! The settings of EgressIP, EgressService and external gateways.

use std::time::Duration;

use super::parse::{boolean, number};
use super::sources::Sources;
use super::{ConfigError, table};

/// The values of `--platform-type` for which a cloud must route an address to its node.
const CLOUDS: [&str; 4] = ["AWS", "Azure", "GCP", "OpenStack"];

#[derive(Debug, Clone, Copy)]
pub(crate) struct Egress {
    /// Whether a selected pod leaves with its node's address while no node holds its own.
    pub falls_back_to_node: bool,
    /// How long an egress node may answer no probe. `None` turns probes off.
    pub probe_timeout: Option<Duration>,
    /// Where agents serve gRPC health checks, if they do.
    pub health_port: Option<u16>,
    /// Whether each address needs a CloudPrivateIPConfig.
    pub is_in_cloud: bool,
    /// `--disable-snat-multiple-gws`.
    pub shows_pods_to_gateways: bool,
}

impl Egress {
    /// The TCP port of probes. Nothing need listen there, since a refusal is an answer too.
    pub fn probe_port(self) -> u16 {
        self.health_port.unwrap_or(9)
    }
}

pub(super) fn read(sources: &Sources) -> Result<Egress, ConfigError> {
    let seconds = sources.get(table::EGRESS_PROBE_TIMEOUT, number(0..=3600))?;
    let port = sources.get(table::EGRESS_HEALTH_PORT, number(0..=u16::MAX))?;
    let platform = sources.given_text(table::PLATFORM_TYPE).unwrap_or_default();
    Ok(Egress {
        falls_back_to_node: sources.get(table::EGRESS_FALL_BACK, boolean)?,
        probe_timeout: (seconds > 0).then(|| Duration::from_secs(seconds)),
        health_port: (port > 0).then_some(port),
        is_in_cloud: CLOUDS.iter().any(|it| it.eq_ignore_ascii_case(platform)),
        shows_pods_to_gateways: sources.get(table::DISABLE_GATEWAY_SNAT, boolean)?,
    })
}
