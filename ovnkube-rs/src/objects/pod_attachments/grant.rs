//! What an attachment has been given, as a pod's annotation and its status record it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;

use crate::net::Mac;
use crate::objects::annotations::{PodRole, PodRoute};
use crate::objects::pod_status::condition;

/// The pod condition that confirms the annotation's entries for other networks.
pub(crate) const CONDITION: &str = "k8s.ovn.org/AttachmentsAssigned";

/// By attachment key: `NAMESPACE/DEFINITION`, followed by `/1` and so on for further uses.
pub(crate) type Grants = BTreeMap<SmolStr, Grant>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub mac: Mac,
    /// Each with its subnet's prefix length. Empty on a network without address management.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub addresses: Vec<IpNetwork>,
    /// The port's key on a switch that zones share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel_id: Option<u16>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_primary: bool,
}

impl Grant {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> + Clone {
        self.addresses.iter().map(IpNetwork::ip)
    }
}

/// An attachment's entry in `k8s.ovn.org/pod-networks`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct AttachmentEntry {
    pub ip_addresses: Option<Vec<IpNetwork>>,
    pub mac_address: Mac,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gateway_ips: Vec<IpAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<PodRoute>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tunnel_id: Option<u16>,
    pub role: Option<PodRole>,
}

impl AttachmentEntry {
    pub fn to_grant(&self) -> Grant {
        Grant {
            mac: self.mac_address,
            addresses: self.ip_addresses.clone().unwrap_or_default(),
            tunnel_id: self.tunnel_id,
            is_primary: self.role == Some(PodRole::Primary),
        }
    }
}

/// The network on which an attachment was given its grant. No author of a definition can forge it,
/// so it shows whose a network's name and id are.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct JoinedNetwork {
    pub name: SmolStr,
    pub id: Option<u16>,
    /// The latest version of the attachment's definition that led to this network.
    pub definition_version: Option<SmolStr>,
}

/// By attachment key.
pub(crate) type JoinedNetworks = BTreeMap<SmolStr, JoinedNetwork>;

#[derive(Serialize, Deserialize)]
struct Confirmation {
    /// `None` for what Go ovnkube gave on a network that is not built yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    network: Option<SmolStr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    network_id: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    definition_version: Option<SmolStr>,
    #[serde(flatten)]
    grant: Grant,
}

pub(super) fn from_message(message: &str) -> (Grants, JoinedNetworks) {
    let all: BTreeMap<SmolStr, Confirmation> = serde_json::from_str(message).unwrap_or_default();
    let (mut grants, mut networks) = (Grants::new(), JoinedNetworks::new());
    for (key, confirmation) in all {
        if let Some(name) = confirmation.network {
            let network = JoinedNetwork {
                name,
                id: confirmation.network_id,
                definition_version: confirmation.definition_version,
            };
            networks.insert(key.clone(), network);
        }
        grants.insert(key, confirmation.grant);
    }
    (grants, networks)
}

pub(crate) fn to_condition(grants: Grants, networks: &JoinedNetworks, uid: &str) -> Value {
    let all = BTreeMap::from_iter(grants.into_iter().map(|(key, grant)| {
        let network = networks.get(&key);
        let confirmation = Confirmation {
            network: network.map(|it| it.name.clone()),
            network_id: network.and_then(|it| it.id),
            definition_version: network.and_then(|it| it.definition_version.clone()),
            grant,
        };
        (key, confirmation)
    }));
    // Every key is a string, so this cannot fail.
    let text = serde_json::to_string(&all).unwrap_or_default();
    condition(CONDITION, "True", &text, uid)
}
