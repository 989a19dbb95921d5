//! Reads which metrics of OVN and Open vSwitch are served, and how.

use std::path::PathBuf;

use super::sources::Sources;
use super::{ConfigError, table};

#[derive(Debug, Clone)]
pub(crate) struct MetricsExport {
    /// Where the metrics of this host's OVN daemons are served.
    #[cfg(target_os = "linux")]
    pub ovn_address: Option<super::BindAddress>,
    /// Whether those of Open vSwitch are served there too.
    #[cfg(target_os = "linux")]
    pub includes_ovs: bool,
    pub tls: Option<ServerTls>,
}

#[derive(Debug, Clone)]
pub(crate) struct ServerTls {
    pub private_key: PathBuf,
    pub certificate: PathBuf,
}

pub(super) fn read(sources: &Sources) -> Result<MetricsExport, ConfigError> {
    let (key, certificate) = (table::METRICS_KEY, table::METRICS_CERTIFICATE);
    // Go ovnkube serves plain HTTP if only one is given, although its user has asked for TLS.
    let needs = |given, missing| sources.error(given, format!("needs {}", sources.name(missing)));
    let tls = match (sources.given_text(key), sources.given_text(certificate)) {
        (Some(private_key), Some(certificate)) => Some(ServerTls {
            private_key: private_key.into(),
            certificate: certificate.into(),
        }),
        (Some(_), None) => return Err(needs(key, certificate)),
        (None, Some(_)) => return Err(needs(certificate, key)),
        (None, None) => None,
    };
    Ok(MetricsExport {
        #[cfg(target_os = "linux")]
        ovn_address: sources.optional(table::OVN_METRICS_ADDRESS, super::BindAddress::parse)?,
        #[cfg(target_os = "linux")]
        includes_ovs: sources.get(table::EXPORT_OVS_METRICS, super::parse::boolean)?,
        tls,
    })
}
