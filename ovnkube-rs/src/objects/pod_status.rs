//! What a Pod's status says of its addresses.
//!
//! Whoever creates or edits a pod can write its annotations, but not its status, which the API
//! server also clears on creation. So only the status can confirm the `pod-networks` annotation.

use std::fmt;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::{Value, json};
use smallvec::SmallVec;
use smol_str::SmolStr;

use super::annotations::PodNetwork;
use crate::net::Mac;

/// The pod condition that the controller writes together with the annotation.
const CONDITION: &str = "k8s.ovn.org/AddressesAssigned";
/// Ends the condition's message, so that a status restored from a backup confirms nothing.
const FOR_UID: &str = "; pod UID ";

pub(crate) type PodIps = SmallVec<[IpAddr; 2]>;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PodAddresses {
    pub ips: PodIps,
    pub mac: Mac,
}

impl PodAddresses {
    /// With the MAC that goes with `ips`; `None` if there are none.
    pub fn derived(ips: &[IpAddr]) -> Option<Self> {
        let mac = Mac::of_port(ips.iter().copied())?;
        let ips = ips.into();
        Some(Self { ips, mac })
    }

    /// Whether its IP addresses are just these, in any order.
    pub fn has_ips(&self, ips: &[IpAddr]) -> bool {
        self.ips.len() == ips.len() && ips.iter().all(|ip| self.ips.contains(ip))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let mac = words.next()?.parse().ok()?;
        let ips: PodIps = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
        (!ips.is_empty()).then_some(Self { ips, mac })
    }
}

/// As in a logical switch port's `addresses`.
impl fmt::Display for PodAddresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.mac)?;
        self.ips.iter().try_for_each(|ip| write!(f, " {ip}"))
    }
}

impl From<&PodNetwork> for PodAddresses {
    fn from(network: &PodNetwork) -> Self {
        Self {
            ips: network.addresses.iter().map(|cidr| cidr.ip()).collect(),
            mac: network.mac,
        }
    }
}

/// What the controller has decided for a pod.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum AddressCondition {
    Assigned(PodAddresses),
    /// Why the pod gets no addresses.
    Refused(SmolStr),
}

impl AddressCondition {
    pub fn assigned(&self) -> Option<&PodAddresses> {
        match self {
            Self::Assigned(addresses) => Some(addresses),
            Self::Refused(_) => None,
        }
    }

    /// The `status` of a strategic merge patch, which leaves the pod's other conditions alone.
    pub fn to_status(&self, uid: &str) -> Value {
        let (status, text) = match self {
            Self::Assigned(addresses) => ("True", addresses.to_string()),
            Self::Refused(cause) => ("False", cause.to_string()),
        };
        json!({"conditions": [condition(CONDITION, status, &text, uid)]})
    }
}

/// A condition that holds only for the pod with this UID.
pub(super) fn condition(r#type: &str, status: &str, text: &str, uid: &str) -> Value {
    json!({"type": r#type, "status": status, "message": format!("{text}{FOR_UID}{uid}")})
}

/// A Pod's `status` on the wire.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PodStatus {
    phase: SmolStr,
    #[serde(rename = "podIP")]
    pod_ip: SmolStr,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIp>,
    conditions: Vec<Condition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodIp {
    ip: SmolStr,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Condition {
    r#type: SmolStr,
    status: SmolStr,
    message: SmolStr,
}

impl PodStatus {
    /// Succeeded or failed: the pod's sandbox is gone.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn is_ready(&self) -> bool {
        let mut conditions = self.conditions.iter();
        !self.is_finished() && conditions.any(|it| it.r#type == "Ready" && it.status == "True")
    }

    /// The addresses that kubelet has reported for the pod's sandbox, IPv4 first.
    pub fn running_ips(&self) -> PodIps {
        let texts = self.pod_ips.iter().map(|it| &it.ip).chain([&self.pod_ip]);
        let mut ips: PodIps = texts.filter_map(|text| text.parse().ok()).collect();
        ips.sort_by_key(IpAddr::is_ipv6);
        ips.dedup_by_key(|ip| ip.is_ipv6());
        ips
    }

    /// `None` for a pod that is new, or that Go ovnkube or an earlier release has addressed.
    pub fn address_condition(&self, uid: &str) -> Option<AddressCondition> {
        let text = self.message_for(CONDITION, uid)?;
        let mut conditions = self.conditions.iter();
        match conditions.any(|it| it.r#type == CONDITION && it.status == "True") {
            true => PodAddresses::parse(text).map(AddressCondition::Assigned),
            false => Some(AddressCondition::Refused(text.into())),
        }
    }

    /// The text of one of our conditions, if it was written for the pod with this UID.
    pub(super) fn message_for(&self, r#type: &str, uid: &str) -> Option<&str> {
        let condition = self.conditions.iter().find(|it| it.r#type == r#type)?;
        condition.message.strip_suffix(uid)?.strip_suffix(FOR_UID)
    }
}
