//! Warnings that `kubectl describe` shows on the object they are about.

use smol_str::SmolStr;

use super::{Kind, ObjectKey};

/// The object that a warning is about.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct ObjectRef {
    pub kind: &'static str,
    pub api_version: &'static str,
    pub key: ObjectKey,
    pub uid: SmolStr,
}

impl ObjectRef {
    pub fn of<K: Kind>(object: &K) -> Self {
        Self {
            kind: K::KIND,
            api_version: K::API_VERSION,
            key: object.key().clone(),
            uid: object.revision().uid.clone(),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Warning {
    pub subject: ObjectRef,
    /// One word in CamelCase.
    pub reason: &'static str,
    pub message: String,
    /// Only this zone can know of it, so this zone raises it, and not the cluster manager.
    pub is_zone_local: bool,
}

impl Warning {
    pub fn about<K: Kind>(object: &K, reason: &'static str, message: impl ToString) -> Self {
        Self::new(ObjectRef::of(object), reason, message)
    }

    pub fn new(subject: ObjectRef, reason: &'static str, message: impl ToString) -> Self {
        Self {
            subject,
            reason,
            message: message.to_string(),
            is_zone_local: false,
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
