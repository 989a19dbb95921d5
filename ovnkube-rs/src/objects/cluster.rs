//! Everything that the controller watches, as one value.

use smol_str::SmolStr;

use super::store::{Change, Delta, Store};
use super::{
    AdminNetworkPolicy, BaselineAdminNetworkPolicy, ClusterNetworkPolicy, DnsAnswers,
    DnsNameResolver, EgressFirewall, EgressIp, EgressQos, EgressService, EndpointSlice,
    ExternalRoute, Kind, Namespace, NetworkPolicy, NetworkQos, Node, ObjectKey, Pod, Service,
};
use super::{
    AttachmentDefinition, CloudAddress, ClusterUserDefinedNetwork, IpamClaim, MultiNetworkPolicy,
    Reachability, UserDefinedNetwork,
};

/// The one list of watched kinds. It is handed to a macro that declares something for each.
macro_rules! with_watched_kinds {
    ($declare:ident) => {
        $declare! {
            nodes: Node,
            pods: Pod,
            services: Service,
            endpoint_slices: EndpointSlice,
            namespaces: Namespace,
            network_policies: NetworkPolicy,
            admin_policies: AdminNetworkPolicy,
            baseline_policies: BaselineAdminNetworkPolicy,
            cluster_policies: ClusterNetworkPolicy,
            egress_firewalls: EgressFirewall,
            dns_answers: DnsAnswers,
            dns_name_resolvers: DnsNameResolver,
            egress_qoses: EgressQos,
            network_qoses: NetworkQos,
            cloud_addresses: CloudAddress,
            reachability: Reachability,
            egress_ips: EgressIp,
            egress_services: EgressService,
            external_routes: ExternalRoute,
            attachment_definitions: AttachmentDefinition,
            multi_network_policies: MultiNetworkPolicy,
            ipam_claims: IpamClaim,
            user_defined_networks: UserDefinedNetwork,
            cluster_networks: ClusterUserDefinedNetwork,
        }
    };
}
pub(crate) use with_watched_kinds;

macro_rules! stores {
    ($($field:ident: $kind:ident),* $(,)?) => {
        #[derive(Debug, Clone, Default)]
        pub(crate) struct Cluster {
            $(pub $field: Store<$kind>,)*
        }

        #[derive(Debug)]
        #[allow(clippy::large_enum_variant, reason = "passed on at once, never stored")]
        pub(crate) enum ClusterChange {
            $($kind(Change<$kind>),)*
        }

        #[derive(Debug)]
        pub(crate) enum ClusterDelta {
            $($kind(Delta<$kind>),)*
        }

        $(impl From<Change<$kind>> for ClusterChange {
            fn from(change: Change<$kind>) -> Self {
                Self::$kind(change)
            }
        })*

        impl ClusterDelta {
            pub fn key(&self) -> &ObjectKey {
                match self {
                    $(Self::$kind(delta) => &delta.key,)*
                }
            }
        }

        impl ClusterChange {
            /// Each kind with its `apiVersion`.
            pub const KINDS: &[(&str, &str)] = &[$(($kind::KIND, $kind::API_VERSION)),*];

            pub fn is_watched(api_version: &str, kind: &str) -> bool {
                Self::KINDS.contains(&(kind, api_version))
            }

            pub fn is_cluster_scoped(kind: &str) -> bool {
                [$($kind::IS_CLUSTER_SCOPED.then_some($kind::KIND)),*].contains(&Some(kind))
            }

            /// The kind that has changed, and the object's key unless the change is a whole list.
            pub fn target(&self) -> (&'static str, Option<&ObjectKey>) {
                match self {
                    $(Self::$kind(change) => ($kind::KIND, change.key()),)*
                }
            }

            /// The change that a manifest stands for; `None` where its kind is not watched.
            pub fn applied(object: &serde_json::Value) -> serde_json::Result<Option<Self>> {
                match object["kind"].as_str() {
                    $(Some($kind::KIND) => {
                        serde::Deserialize::deserialize(object).map(|object| Some(Self::$kind(Change::Applied(object))))
                    })*
                    _ => Ok(None),
                }
            }

            #[cfg(test)]
            pub fn deleted(kind: &str, key: ObjectKey) -> Option<Self> {
                match kind {
                    $($kind::KIND => Some(Self::$kind(Change::Deleted(key))),)*
                    _ => None,
                }
            }
        }

        impl Cluster {
            /// Whether every kind has been listed. Until then, an object that is missing here may exist.
            pub fn is_listed(&self) -> bool {
                self.loading_kinds().next().is_none()
            }

            /// The plural names of the kinds that have not been listed yet.
            pub fn loading_kinds(&self) -> impl Iterator<Item = &'static str> {
                [$((!self.$field.is_listed()).then_some($kind::PLURAL)),*].into_iter().flatten()
            }

            pub fn apply(&mut self, change: ClusterChange) -> Vec<ClusterDelta> {
                match change {
                    $(ClusterChange::$kind(change) => {
                        self.$field.apply(change).into_iter().map(ClusterDelta::$kind).collect()
                    })*
                }
            }

            /// The kind and the verb of `change`, as metric labels; `None` for a whole list.
            pub fn event_of(&self, change: &ClusterChange) -> Option<[&'static str; 2]> {
                match change {
                    $(ClusterChange::$kind(change) => {
                        Some([$kind::KIND, self.$field.event_of(change)?])
                    })*
                }
            }

            /// The deltas that would add the objects in `namespace`.
            pub fn contents_of(&self, namespace: &SmolStr) -> Vec<ClusterDelta> {
                let keys = std::iter::empty()$(.chain(self.$field.in_namespace(namespace).map(|it| {
                    ClusterDelta::$kind(Delta::addition(it.key()))
                })))*;
                keys.collect()
            }

            /// The deltas that would fill an empty cluster to this state.
            pub fn contents(&self) -> Vec<ClusterDelta> {
                std::iter::empty()$(.chain(self.$field.contents().map(ClusterDelta::$kind)))*.collect()
            }
        }
    };
}

with_watched_kinds!(stores);

impl Cluster {
    /// The deltas that would add the objects that apply to pods of any namespace.
    pub fn contents_across_namespaces(&self) -> impl Iterator<Item = ClusterDelta> {
        (self
            .admin_policies
            .contents()
            .map(ClusterDelta::AdminNetworkPolicy))
        .chain(
            self.baseline_policies
                .contents()
                .map(ClusterDelta::BaselineAdminNetworkPolicy),
        )
        .chain(
            self.cluster_policies
                .contents()
                .map(ClusterDelta::ClusterNetworkPolicy),
        )
        .chain(self.egress_ips.contents().map(ClusterDelta::EgressIp))
        .chain(
            self.external_routes
                .contents()
                .map(ClusterDelta::ExternalRoute),
        )
        .chain(
            self.dns_name_resolvers
                .contents()
                .map(ClusterDelta::DnsNameResolver),
        )
    }

    pub fn namespace(&self, name: &str) -> Option<&Namespace> {
        self.namespaces.get(&ObjectKey::cluster_scoped(name))
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(&ObjectKey::cluster_scoped(name))
    }
}
