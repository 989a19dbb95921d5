//! Warnings that `kubectl describe` shows on the object they are about.

use smol_str::SmolStr;

use super::{Kind, ObjectKey};

/// The object that a warning is about.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Subject {
    pub kind: &'static str,
    pub api_version: &'static str,
    pub key: ObjectKey,
    pub uid: SmolStr,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Warning {
    pub subject: Subject,
    /// One word in CamelCase.
    pub reason: &'static str,
    pub message: String,
}

impl Warning {
    pub fn about<K: Kind>(object: &K, reason: &'static str, message: impl ToString) -> Self {
        let subject = Subject {
            kind: K::KIND,
            api_version: K::API_VERSION,
            key: object.key().clone(),
            uid: object.revision().uid.clone(),
        };
        Self {
            subject,
            reason,
            message: message.to_string(),
        }
    }
}

impl std::fmt::Display for Warning {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} {}: {}",
            self.subject.kind, self.subject.key, self.message
        )
    }
}
