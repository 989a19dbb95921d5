//! The fields that the agent uses of a ServiceCIDR, a range from which the API server allocates
//! cluster IPs.

use ipnetwork::IpNetwork;
use serde::Deserialize;

use crate::net::Subnet;
use crate::objects::{Meta, ObjectKey, Revision, kind};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "ServiceCidrJson")]
pub(super) struct ServiceCidr {
    key: ObjectKey,
    revision: Revision,
    pub ranges: Vec<IpNetwork>,
}

kind!(
    ServiceCidr,
    "ServiceCIDR",
    "networking.k8s.io/v1",
    "servicecidrs",
    /// ServiceCIDR exists only since Kubernetes 1.33, and Go ovnkube's RBAC does not allow reading
    /// it.
    const IS_OPTIONAL: bool = true;
);

#[derive(Default, Deserialize)]
#[serde(default)]
struct ServiceCidrJson {
    metadata: Meta,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    cidrs: Vec<String>,
}

impl From<ServiceCidrJson> for ServiceCidr {
    fn from(ServiceCidrJson { metadata, spec }: ServiceCidrJson) -> Self {
        let ranges = spec
            .cidrs
            .iter()
            .filter_map(|text| text.parse::<IpNetwork>().ok());
        Self {
            key: metadata.key(),
            revision: metadata.revision(),
            ranges: ranges.map(Subnet::truncated).collect(),
        }
    }
}
