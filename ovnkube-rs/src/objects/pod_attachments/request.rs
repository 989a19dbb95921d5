//! The annotations in which a pod asks for interfaces, in the formats of Multus.

use std::net::IpAddr;

use ipnetwork::IpNetwork;
use serde::Deserialize;
use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use crate::net::Mac;
use crate::objects::ObjectKey;
use crate::objects::annotations::{self, Malformed};

const SECONDARY_NETWORKS: &str = "k8s.v1.cni.cncf.io/networks";
const PRIMARY_NETWORK: &str = "v1.multus-cni.io/default-network";
const MOST_REQUESTS: usize = 128;
const MOST_USES_OF_A_DEFINITION: usize = 16;
const MOST_ADDRESSES: usize = 16;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Request {
    pub definition: ObjectKey,
    /// The attachment key.
    pub key: SmolStr,
    pub interface: SmolStr,
    pub mac: Option<Mac>,
    pub addresses: Vec<IpNetwork>,
    /// The gateways of the default routes that it takes from the pod's primary interface.
    pub default_route: Vec<IpAddr>,
    /// The name of an IPAMClaim.
    pub claim: Option<SmolStr>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Element {
    name: SmolStr,
    namespace: SmolStr,
    interface: SmolStr,
    mac: SmolStr,
    ips: Vec<IpNetwork>,
    default_route: Vec<IpAddr>,
    ipam_claim_reference: SmolStr,
}

fn elements(annotation: &'static str, text: &str) -> Result<Vec<Element>, Malformed> {
    let short = |item: &str| {
        let (item, interface) = item.split_once('@').unwrap_or((item, ""));
        let (namespace, name) = item.split_once('/').unwrap_or(("", item));
        Element {
            name: name.trim().into(),
            namespace: namespace.trim().into(),
            interface: interface.trim().into(),
            ..Element::default()
        }
    };
    let elements: Vec<Element> = match text.contains(['[', '{', '"']) {
        true => annotations::parse(annotation, text)?,
        false => (text.split(',').filter(|it| !it.trim().is_empty()))
            .map(short)
            .collect(),
    };
    if elements.len() > MOST_REQUESTS {
        let cause = format!("it asks for more than {MOST_REQUESTS} interfaces");
        return Err(Malformed::new(annotation, cause));
    }
    Ok(elements)
}

fn is_object_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    (1..=253).contains(&name.len()) && name.chars().all(is_allowed)
}

fn is_interface_name(name: &str) -> bool {
    name.len() <= 15
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

impl Element {
    fn read(self, annotation: &'static str) -> Result<Request, Malformed> {
        let mac = (!self.mac.is_empty()).then(|| self.mac.parse::<Mac>());
        let mac = mac
            .transpose()
            .map_err(|error| Malformed::new(annotation, error))?;
        if let Some(mac) = mac.filter(|Mac(bytes)| bytes[0] & 1 == 1 || *bytes == [0; 6]) {
            return Err(Malformed::new(
                annotation,
                format!("{mac} is not a unicast MAC"),
            ));
        }
        if self.ips.len().max(self.default_route.len()) > MOST_ADDRESSES {
            let cause =
                format!("an interface has more than {MOST_ADDRESSES} addresses or gateways");
            return Err(Malformed::new(annotation, cause));
        }
        Ok(Request {
            definition: ObjectKey::new(self.namespace, self.name),
            key: SmolStr::default(),
            interface: self.interface,
            mac,
            addresses: self.ips,
            default_route: self.default_route,
            claim: Some(self.ipam_claim_reference).filter(|it| !it.is_empty()),
        })
    }
}

pub(super) fn secondary(
    text: Option<&str>,
    namespace: &SmolStr,
) -> Result<Vec<Request>, Malformed> {
    let mut requests = Vec::<Request>::new();
    for element in elements(SECONDARY_NETWORKS, text.unwrap_or_default())? {
        let mut request = element.read(SECONDARY_NETWORKS)?;
        let Request {
            definition,
            interface,
            ..
        } = &mut request;
        if definition.namespace.is_empty() {
            definition.namespace = namespace.clone();
        }
        if interface.is_empty() {
            *interface = format_smolstr!("net{}", requests.len() + 1);
        }
        let earlier = requests
            .iter()
            .filter(|it| it.definition == *definition)
            .count();
        let problem = if !is_object_name(&definition.namespace) || !is_object_name(&definition.name)
        {
            format!(
                "{:?} is not the name of a NetworkAttachmentDefinition",
                definition.to_string()
            )
        } else if !is_interface_name(interface) {
            format!("{interface:?} is not the name of an interface")
        } else if requests.iter().any(|it| it.interface == *interface) {
            format!("two interfaces are named {interface}")
        } else if earlier >= MOST_USES_OF_A_DEFINITION {
            format!("it asks for {definition} more than {MOST_USES_OF_A_DEFINITION} times")
        } else {
            request.key = match earlier {
                0 => definition.to_smolstr(),
                earlier => format_smolstr!("{definition}/{earlier}"),
            };
            requests.push(request);
            continue;
        };
        return Err(Malformed::new(SECONDARY_NETWORKS, problem));
    }
    Ok(requests)
}

/// `claim` is the older annotation, which names only an IPAMClaim.
pub(super) fn primary(
    text: Option<&str>,
    claim: Option<&str>,
) -> Result<Option<Request>, Malformed> {
    let first = elements(PRIMARY_NETWORK, text.unwrap_or_default())?
        .into_iter()
        .next();
    let mut request = first.map(|it| it.read(PRIMARY_NETWORK)).transpose()?;
    if let Some(claim) = claim.filter(|it| !it.is_empty()) {
        request
            .get_or_insert_default()
            .claim
            .get_or_insert(claim.into());
    }
    Ok(request)
}
