//! Reads which nodes have no OVN switch, and how they are reached.

use std::collections::BTreeSet;

use smol_str::SmolStr;

use super::parse::{Parsed, boolean, number};
use super::sources::Sources;
use super::{ConfigError, Hybrid, table};
use crate::net::selector::{Requirement, Selector, Test};

pub(super) fn read(sources: &Sources) -> Result<Hybrid, ConfigError> {
    Ok(Hybrid {
        vxlan_port: sources.get(table::HYBRID_VXLAN_PORT, number(1..=u16::MAX))?,
        switchless: sources.optional(table::NO_HOST_SUBNET_NODES, selector)?,
        joins_switchless: sources.get(table::HYBRID_OVERLAY, boolean)?,
    })
}

/// Parses a label selector in the syntax of `kubectl --selector`.
fn selector(text: &str) -> Parsed<Selector> {
    let mut in_list = false;
    let separates = |c| {
        in_list = c == '(' || (in_list && c != ')');
        c == ',' && !in_list
    };
    let parse = |text: &str| {
        requirement(text.trim()).ok_or_else(|| {
            format!(
                "{text:?} is not KEY, !KEY, KEY=VALUE, KEY!=VALUE, KEY in (VALUES) or KEY notin (VALUES)"
            )
        })
    };
    text.split(separates).map(parse).collect()
}

fn requirement(text: &str) -> Option<Requirement> {
    let (key, test) = if let Some((head, list)) = text.split_once('(') {
        let values = list.strip_suffix(')')?.split(',').map(word);
        let values = Box::from_iter(values.collect::<Option<BTreeSet<_>>>()?);
        match head.trim_end().rsplit_once(' ')? {
            (key, "in") => (key, Test::In(values)),
            (key, "notin") => (key, Test::NotIn(values)),
            _ => return None,
        }
    } else if let Some((key, value)) = text.split_once("!=") {
        (key, Test::NotIn([word(value)?].into()))
    } else if let Some((key, value)) = text.split_once("==").or(text.split_once('=')) {
        (key, Test::In([word(value)?].into()))
    } else if let Some(key) = text.strip_prefix('!') {
        (key, Test::DoesNotExist)
    } else {
        (text, Test::Exists)
    };
    let key = word(key).filter(|key| !key.is_empty())?;
    Some(Requirement { key, test })
}

fn word(text: &str) -> Option<SmolStr> {
    let text = text.trim();
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    text.chars().all(plain).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_read_as_kubectl_reads_them() {
        for (text, read) in [
            ("kubernetes.io/os=windows", "kubernetes.io/os=windows"),
            (" a == b , !c,d ", "a=b,!c,d"),
            ("b notin (y, x),a in(1,2)", "a in (1,2),b notin (x,y)"),
            ("a!=b,empty=", "a notin (b),empty="),
        ] {
            assert_eq!(selector(text).unwrap().to_string(), read);
        }
        for text in ["a,", "=b", "a b", "a in (b", "a on (b)", "a=b=c", "!a=b"] {
            assert!(selector(text).is_err(), "{text}");
        }
    }
}
