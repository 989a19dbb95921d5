//! DNS names as policies write them.

use std::fmt;

use smol_str::SmolStr;

const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;

/// What a leading `*.` stands for, which differs between the APIs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Wildcard {
    /// As in an EgressFirewall.
    OneLabel,
    /// As in an admin policy.
    OneOrMoreLabels,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct DomainPattern {
    pub wildcard: Option<Wildcard>,
    /// In lower case, without the wildcard and without a final dot.
    pub domain: SmolStr,
}

/// A DNS name in lower case and without its final dot; `None` if it is not a host name.
pub(crate) fn normalised_name(text: &str) -> Option<SmolStr> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=LONGEST_LABEL).contains(&label.len())
            && (label.bytes()).all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it))
    };
    (name.len() <= LONGEST_NAME && name.split('.').all(is_label))
        .then(|| name.to_ascii_lowercase().into())
}

impl DomainPattern {
    pub fn parse(text: &str, wildcard: Wildcard) -> Result<Self, String> {
        let rest = text.strip_prefix("*.");
        let domain = normalised_name(rest.unwrap_or(text));
        Ok(Self {
            wildcard: rest.map(|_| wildcard),
            domain: domain.ok_or_else(|| format!("{text:?} is not a DNS name"))?,
        })
    }

    /// Reads what [`fmt::Display`] wrote.
    pub fn from_display(text: &str) -> Option<Self> {
        match text.strip_prefix('*').filter(|it| it.starts_with("*.")) {
            Some(rest) => Self::parse(rest, Wildcard::OneOrMoreLabels).ok(),
            None => Self::parse(text, Wildcard::OneLabel).ok(),
        }
    }

    /// `name` comes from [`normalised_name`]. A wildcard never matches the bare domain.
    pub fn matches(&self, name: &str) -> bool {
        let labels = (name.strip_suffix(self.domain.as_str())).and_then(|it| it.strip_suffix('.'));
        match self.wildcard {
            None => name == self.domain,
            Some(Wildcard::OneLabel) => labels.is_some_and(|it| !it.contains('.')),
            Some(Wildcard::OneOrMoreLabels) => labels.is_some(),
        }
    }
}

/// Different patterns never read alike, so a wildcard for several labels is written `**.`.
impl fmt::Display for DomainPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let wildcard = match self.wildcard {
            None => "",
            Some(Wildcard::OneLabel) => "*.",
            Some(Wildcard::OneOrMoreLabels) => "**.",
        };
        write!(f, "{wildcard}{}", self.domain)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_whole_labels_and_never_for_none() {
        let names = ["a.org", "x.a.org", "y.x.a.org", "xa.org"];
        for (text, wildcard, expected) in [
            ("A.org.", Wildcard::OneLabel, [true, false, false, false]),
            ("*.a.org", Wildcard::OneLabel, [false, true, false, false]),
            (
                "*.a.org",
                Wildcard::OneOrMoreLabels,
                [false, true, true, false],
            ),
        ] {
            let pattern = DomainPattern::parse(text, wildcard).unwrap();
            assert_eq!(names.map(|name| pattern.matches(name)), expected, "{text}");
            let shown = pattern.to_string();
            assert_eq!(DomainPattern::from_display(&shown), Some(pattern));
        }
    }

    #[test]
    fn text_that_is_no_host_name_is_refused() {
        for text in [
            "",
            ".",
            "*.",
            "a..org",
            "a.*.org",
            "a org",
            "a\".org",
            &"a".repeat(64),
        ] {
            assert!(
                DomainPattern::parse(text, Wildcard::OneLabel).is_err(),
                "{text}"
            );
        }
    }
}
