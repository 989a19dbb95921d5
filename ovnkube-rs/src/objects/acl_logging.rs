//! The annotation that turns on logging for a namespace's policies or for one admin policy.

use serde::Deserialize;
use smol_str::SmolStr;

use super::annotations::{self, Malformed};

const ACL_LOGGING: &str = "k8s.ovn.org/acl-logging";
const SEVERITIES: [&str; 5] = ["alert", "warning", "notice", "info", "debug"];

/// The severity at which each verdict is logged, if it is.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct AclLogging {
    pub allow: Option<&'static str>,
    pub deny: Option<&'static str>,
    pub pass: Option<&'static str>,
}

/// Go ovnkube reads the keys in any letter case.
#[derive(Default, Deserialize)]
struct Wire {
    #[serde(alias = "Allow", alias = "ALLOW")]
    allow: Option<SmolStr>,
    #[serde(alias = "Deny", alias = "DENY")]
    deny: Option<SmolStr>,
    #[serde(alias = "Pass", alias = "PASS")]
    pass: Option<SmolStr>,
}

impl AclLogging {
    /// Also returns what is wrong with the annotation. A bad part logs nothing.
    pub fn read(annotation: Option<&str>) -> (Self, Vec<Malformed>) {
        let mut malformed = Vec::new();
        let text = annotation.filter(|text| !text.is_empty()).unwrap_or("{}");
        let wanted = annotations::parse(ACL_LOGGING, text).unwrap_or_else(|error| {
            malformed.push(error);
            Wire::default()
        });
        let [allow, deny, pass] = [wanted.allow, wanted.deny, wanted.pass].map(|word| {
            let word = word.filter(|word| !word.is_empty())?;
            let known = SEVERITIES.into_iter().find(|severity| word == *severity);
            if known.is_none() {
                let problem = format!("{word:?} is not one of {}", SEVERITIES.join(", "));
                malformed.push(Malformed::new(ACL_LOGGING, problem));
            }
            known
        });
        (Self { allow, deny, pass }, malformed)
    }
}
