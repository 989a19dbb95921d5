//! The error for settings that cannot be used.

use std::fmt::Display;

/// Settings that cannot be used. It displays as one line that names the setting.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct ConfigError(Kind);

#[derive(Debug, thiserror::Error)]
enum Kind {
    #[error("{setting}: {problem}")]
    Invalid { setting: String, problem: String },
    #[error("{0}")]
    Requested(String),
}

impl ConfigError {
    /// The text to print if the flags asked for `--help` or `--version`, which is no failure.
    pub fn requested_text(&self) -> Option<&str> {
        match &self.0 {
            Kind::Requested(text) => Some(text),
            Kind::Invalid { .. } => None,
        }
    }

    /// The flag, key or variable that is wrong, as the message names it.
    pub fn setting(&self) -> Option<&str> {
        match &self.0 {
            Kind::Invalid { setting, .. } => Some(setting),
            Kind::Requested(_) => None,
        }
    }

    pub(crate) fn new(setting: impl Display, problem: impl Display) -> Self {
        let one_line = |text: &dyn Display| text.to_string().replace(char::is_control, " ");
        Self(Kind::Invalid {
            setting: one_line(&setting),
            problem: one_line(&problem),
        })
    }

    pub(super) fn requested(text: String) -> Self {
        Self(Kind::Requested(text))
    }
}
