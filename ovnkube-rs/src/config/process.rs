//! The settings that concern the process rather than a role.

use std::path::PathBuf;
use std::time::Duration;

use super::sources::Sources;
use super::{ConfigError, parse, table};

/// Logging and the pid file. The library acts on none of these: they are for the program.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ProcessSettings {
    /// `--pidfile`.
    pub pid_file: Option<PathBuf>,
    /// `--windows-service`; never true on another system.
    pub windows_service: bool,
    /// `--loglevel`, on Go ovnkube's scale: 5 or more asks for debug messages.
    pub log_level: u8,
    /// `--log-format`.
    pub log_format: LogFormat,
    /// `--logfile`.
    pub log_file: Option<PathBuf>,
    /// `--logfile-maxsize`, in bytes.
    pub log_max_size: u64,
    /// `--logfile-maxbackups`; `None` is no limit.
    pub log_max_backups: Option<u32>,
    /// `--logfile-maxage`; `None` is no limit.
    pub log_max_age: Option<Duration>,
}

/// How a log line is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum LogFormat {
    /// For people.
    Text,
    /// One JSON object a line.
    Json,
}

pub(super) fn read(sources: &Sources) -> Result<ProcessSettings, ConfigError> {
    const DAY: Duration = Duration::from_secs(24 * 60 * 60);
    /// Go ovnkube uses this size when the setting is 0.
    const DEFAULT_MIB: u32 = 100;
    let formats = [("text", LogFormat::Text), ("json", LogFormat::Json)];
    let max_mib = sources.get(table::LOG_MAX_SIZE, parse::limit)?;
    let max_days = sources.get(table::LOG_MAX_AGE, parse::limit)?;
    let windows_service = sources.get(table::WINDOWS_SERVICE, parse::boolean)?;
    if windows_service && !cfg!(windows) {
        return Err(sources.error(table::WINDOWS_SERVICE, "works only on Windows"));
    }
    Ok(ProcessSettings {
        pid_file: sources.given_text(table::PID_FILE).map(Into::into),
        windows_service,
        log_level: sources.get(table::LOG_LEVEL, parse::number(0..=u8::MAX))?,
        log_format: sources.get(table::LOG_FORMAT, parse::one_of(&formats))?,
        log_file: sources.given_text(table::LOG_FILE).map(Into::into),
        log_max_size: u64::from(max_mib.unwrap_or(DEFAULT_MIB)) << 20,
        log_max_backups: sources.get(table::LOG_MAX_BACKUPS, parse::limit)?,
        log_max_age: max_days.map(|days| DAY * days),
    })
}
