//! The settings that describe the whole cluster. The cluster manager publishes them, so that
//! `status` on a workstation judges objects as the controllers do.

use std::collections::BTreeMap;

use super::setting::Setting;
use super::sources::{Host, Sources};
use super::{Config, ConfigError, read, table};

/// None of these may hold a secret, a path, or an address to connect to.
const PUBLISHED: &[&Setting] = &[
    table::CLUSTER_SUBNETS,
    table::SERVICE_CIDRS,
    table::V4_JOIN,
    table::V6_JOIN,
    table::V4_MASQUERADE,
    table::V6_MASQUERADE,
    table::V4_TRANSIT,
    table::V6_TRANSIT,
    table::INTERCONNECT,
    table::MTU,
    table::GATEWAY_MODE,
    table::INIT_GATEWAYS,
    table::GATEWAY_LOCAL,
    table::NODE_PORT,
    table::EPHEMERAL_PORTS,
    table::HOST_NETWORK_NAMESPACE,
    table::NO_HOST_SUBNET_NODES,
    table::HYBRID_OVERLAY,
    table::HYBRID_SUBNETS,
    table::ADMIN_NETWORK_POLICY,
    table::EGRESS_FIREWALL,
    table::DNS_NAME_RESOLVER,
    table::MULTICAST,
    table::EGRESS_QOS,
    table::NETWORK_QOS,
    table::EGRESS_IP,
    table::EGRESS_SERVICE,
    table::EXTERNAL_GATEWAYS,
    table::EGRESS_PROBE_TIMEOUT,
    table::PLATFORM_TYPE,
    table::MULTI_NETWORK,
    table::MULTI_NETWORK_POLICY,
    table::PERSISTENT_IPS,
    table::SHARED_NAMESPACES,
    table::NETWORK_SEGMENTATION,
    table::PRECONFIGURED_ADDRESSES,
    table::ALLOWED_DEFAULT_SERVICES,
    table::DNS_SERVICE_NAMESPACE,
    table::DNS_SERVICE_NAME,
];

impl Config {
    /// The text of each such setting that was given, by its flag.
    pub(crate) fn cluster_settings(&self) -> BTreeMap<String, String> {
        let given = PUBLISHED.iter().filter_map(|setting| {
            let text = self.given.0.given_text(setting)?;
            Some((setting.flag.to_owned(), text.to_owned()))
        });
        given.collect()
    }

    /// Takes from `published` the settings that were not given here.
    pub(crate) fn with_cluster_settings(
        &self,
        published: &BTreeMap<String, String>,
    ) -> Result<Self, ConfigError> {
        let mut sources = Sources::clone(&self.given.0);
        for setting in PUBLISHED {
            if let Some(text) = published.get(setting.flag) {
                let name = format!("the cluster manager's --{}", setting.flag);
                sources.supply(setting, text, &name);
            }
        }
        Ok(Self {
            api_access: self.api_access.clone(),
            ..read::config(sources, &Host::current())?
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_settings_pass_and_given_ones_win() {
        let flags = "--cluster-subnets=10.8.0.0/16/26 --mtu=1300 --nb-address=tcp:192.0.2.1:6641";
        let mut published = Config::for_test(flags).cluster_settings();
        assert!(!published.contains_key("nb-address"));
        published.insert("sb-address".into(), "tcp:192.0.2.1:6642".into());
        let own = Config::for_test("--mtu=1350");
        let merged = own.with_cluster_settings(&published).unwrap();
        assert_eq!(merged.network.cluster_subnets[0].host_prefix, 26);
        assert_eq!(merged.network.mtu, Some(1350));
        assert_eq!(merged.southbound.addresses, own.southbound.addresses);
    }
}
