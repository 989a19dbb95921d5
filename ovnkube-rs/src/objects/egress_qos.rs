//! What is kept of an EgressQoS, and the rules that it shares with NetworkQoS. Each rule is read by
//! itself, and a bad one is left out.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::limit::{Limit, MOST_WARNINGS};
use super::network_policy::{IpBlock, Peer, Port, plain_cidr};
use super::status::Status;
use super::{Meta, ObjectKey, Revision, Source, kind};
use crate::config::Config;
use crate::net::selector::Selector;

/// The only name that counts, so that a namespace has one EgressQoS.
const NAME: &str = "default";
static RULES: Limit = Limit {
    most: 1000,
    what: "rules",
};
/// Each has a port group.
static POD_SELECTORS: Limit = Limit {
    most: 100,
    what: "different pod selectors",
};

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
pub(crate) struct EgressQos {
    pub key: ObjectKey,
    pub revision: Revision,
    pub qos: QosObject,
}

kind! {
    EgressQos, "EgressQoS", "k8s.ovn.org/v1", "egressqoses",

    const IS_OPTIONAL: bool = true;

    fn source(config: &Config) -> Source {
        Source::watched_if(config.features.egress_qos)
    }

    fn status(&self) -> Option<&Status> {
        Some(&self.qos.status)
    }
}

/// What an EgressQoS and a NetworkQoS both come down to.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct QosObject {
    pub generation: i64,
    pub spec: Arc<Spec>,
    pub status: Status,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Spec {
    /// Always 0 in an EgressQoS.
    pub priority: i64,
    pub rules: Vec<Rule>,
    /// What has been left out, and why.
    pub problems: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Rule {
    /// Its place in `egress`, counting the rules that have been left out.
    pub index: usize,
    /// The senders, among the pods of the object's namespace.
    pub pods: Selector,
    /// `None` is every destination.
    pub to: Option<Vec<Peer>>,
    /// `None` is every port of every protocol. No port is named.
    pub ports: Option<Vec<Port>>,
    pub dscp: i64,
    pub bandwidth: Option<Bandwidth>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Bandwidth {
    /// In kbit/s.
    pub rate: i64,
    /// In kbit.
    pub burst: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Wire {
    pub metadata: Meta,
    pub spec: Value,
    status: Value,
}

impl Wire {
    /// A spec that is bad as a whole has no rules.
    pub fn with_spec(&self, spec: Result<Spec, String>) -> QosObject {
        let spec = spec.unwrap_or_else(|problem| Spec {
            problems: vec![format!("{problem}, so no rule is applied")],
            ..Spec::default()
        });
        QosObject {
            generation: self.metadata.generation,
            spec: Arc::new(spec),
            status: Status::deserialize(&self.status).unwrap_or_default(),
        }
    }
}

impl From<Wire> for EgressQos {
    fn from(wire: Wire) -> Self {
        let mut selectors = BTreeSet::new();
        let spec = match wire.metadata.name == NAME {
            true => Spec::read(&wire.spec, &RULES, |index, rule| {
                read_rule(index, rule, &mut selectors)
            }),
            false => Err(format!("its name is not {NAME}")),
        };
        Self {
            key: wire.metadata.key(),
            revision: wire.metadata.revision(),
            qos: wire.with_spec(spec),
        }
    }
}

impl Spec {
    pub(super) fn read(
        wire: &Value,
        limit: &'static Limit,
        mut read_rule: impl FnMut(usize, &Value) -> Result<Rule, String>,
    ) -> Result<Self, String> {
        let (rules, mut spec) = (list(wire, "egress")?, Self::default());
        if let Err(limit) = limit.check(rules.len()) {
            (spec.problems).push(format!("it has {limit}, so the rest are not applied"));
        }
        for (index, rule) in rules.iter().take(limit.most).enumerate() {
            match read_rule(index, rule) {
                Ok(rule) => spec.rules.push(rule),
                Err(problem) => (spec.problems).push(format!(
                    "egress[{index}]: {problem}, so this rule is not applied"
                )),
            }
        }
        spec.problems.truncate(MOST_WARNINGS);
        Ok(spec)
    }
}

fn read_rule(
    index: usize,
    wire: &Value,
    selectors: &mut BTreeSet<Selector>,
) -> Result<Rule, String> {
    let dscp = dscp(wire)?;
    let cidr = match &wire["dstCIDR"] {
        Value::Null => None,
        other => Some(plain_cidr(
            other.as_str().ok_or("dstCIDR is not a string")?,
        )?),
    };
    let pods = Selector::read(&wire["podSelector"])?;
    if !selectors.contains(&pods) {
        (POD_SELECTORS.check(selectors.len() + 1)).map_err(|limit| format!("there are {limit}"))?;
        selectors.insert(pods.clone());
    }
    let except = Vec::new();
    Ok(Rule {
        index,
        pods,
        to: cidr.map(|cidr| vec![Peer::Block(IpBlock { cidr, except })]),
        ports: None,
        dscp,
        bandwidth: None,
    })
}

pub(super) fn dscp(rule: &Value) -> Result<i64, String> {
    Ok(integer(rule, "dscp", 0..=63)?.ok_or("it has no dscp")?)
}

/// `None` if `parent` lacks the field.
pub(super) fn integer(
    parent: &Value,
    field: &str,
    range: RangeInclusive<i64>,
) -> Result<Option<i64>, String> {
    match (&parent[field], range.start(), range.end()) {
        (Value::Null, ..) => Ok(None),
        (value, least, most) => (value.as_i64().filter(|it| range.contains(it)).map(Some))
            .ok_or_else(|| format!("{field} is not a number from {least} to {most}")),
    }
}

/// Empty if `parent` lacks the field.
pub(super) fn list<'a>(parent: &'a Value, field: &str) -> Result<&'a [Value], String> {
    match &parent[field] {
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        _ => Err(format!("{field} is not a list")),
    }
}
