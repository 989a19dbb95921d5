//! AdminNetworkPolicy, BaselineAdminNetworkPolicy and ClusterNetworkPolicy, as one model.

mod wire;

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use ipnetwork::IpNetwork;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use super::acl_logging::AclLogging;
use super::annotations::Malformed;
use super::cluster::Cluster;
use super::network_policy::{Direction, Port};
use super::status::Status;
use super::warning::ObjectRef;
use super::{ObjectKey, Revision, Source, kind};
use crate::config::Config;
use crate::net::domain::DomainPattern;
use crate::net::selector::Selector;

/// An ACL's priority is at most 32,767, and each rule of a tier and a direction takes one.
pub(crate) const MOST_RULES_IN_A_TIER: usize = 32_000;

macro_rules! admin_kind {
    ($kind:ident, $name:literal, $api_version:literal, $plural:literal) => {
        #[derive(Debug, Clone, PartialEq, Deserialize)]
        #[serde(from = "wire::Policy")]
        pub(crate) struct $kind(AdminPolicy);

        kind! {
            $kind, $name, $api_version, $plural,

            const IS_OPTIONAL: bool = true;
            const IS_CLUSTER_SCOPED: bool = true;

            fn source(config: &Config) -> Source {
                Source::watched_if(config.features.admin_network_policy)
            }

            fn status(&self) -> Option<&Status> {
                Some(&self.0.status)
            }
        }

        impl From<wire::Policy> for $kind {
            fn from(wire: wire::Policy) -> Self {
                Self(wire.read(AdminKind::$kind))
            }
        }

        impl Deref for $kind {
            type Target = AdminPolicy;

            fn deref(&self) -> &AdminPolicy {
                &self.0
            }
        }
    };
}

admin_kind!(
    AdminNetworkPolicy,
    "AdminNetworkPolicy",
    "policy.networking.k8s.io/v1alpha1",
    "adminnetworkpolicies"
);
admin_kind!(
    BaselineAdminNetworkPolicy,
    "BaselineAdminNetworkPolicy",
    "policy.networking.k8s.io/v1alpha1",
    "baselineadminnetworkpolicies"
);
admin_kind!(
    ClusterNetworkPolicy,
    "ClusterNetworkPolicy",
    "policy.networking.k8s.io/v1alpha2",
    "clusternetworkpolicies"
);

/// In the order that settles a tie of priorities.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[expect(clippy::enum_variant_names, reason = "they are the names of the kinds")]
pub(crate) enum AdminKind {
    AdminNetworkPolicy,
    ClusterNetworkPolicy,
    BaselineAdminNetworkPolicy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) enum Tier {
    /// Before NetworkPolicy.
    Admin,
    /// After NetworkPolicy, for the pods that none isolates.
    Baseline,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct AdminPolicy {
    pub kind: AdminKind,
    pub key: ObjectKey,
    pub revision: Revision,
    pub generation: i64,
    pub spec: Arc<Spec>,
    pub status: Status,
}

/// All of a policy that its rows depend on.
#[derive(Debug, PartialEq)]
pub(crate) struct Spec {
    pub tier: Tier,
    /// The lowest comes first. A BaselineAdminNetworkPolicy has none, and comes after all that do.
    pub priority: u16,
    pub subject: PodSelector,
    ingress: Vec<Rule>,
    egress: Vec<Rule>,
    pub logging: AclLogging,
    /// What is wrong with the logging annotation. The policy is enforced all the same.
    pub malformed: Vec<Malformed>,
    /// The parts that could not be read, each with how it fails closed.
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct PodSelector {
    pub namespaces: Selector,
    pub pods: Selector,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rule {
    pub name: Option<SmolStr>,
    pub action: Action,
    /// `None` is every address, which only a rule that fails closed has.
    pub peers: Option<Vec<Peer>>,
    /// `None` is every port of every protocol.
    pub ports: Option<Vec<Port>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub(crate) enum Action {
    Allow,
    Deny,
    /// Skips the rest of the tier.
    Pass,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Peer {
    Pods(PodSelector),
    Nodes(Selector),
    Network(IpNetwork),
    DomainName(DomainPattern),
}

impl Tier {
    pub const ALL: [Self; 2] = [Self::Admin, Self::Baseline];
}

impl AdminKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::AdminNetworkPolicy => "AdminNetworkPolicy",
            Self::ClusterNetworkPolicy => "ClusterNetworkPolicy",
            Self::BaselineAdminNetworkPolicy => "BaselineAdminNetworkPolicy",
        }
    }

    /// As in the names of ACLs.
    pub fn abbreviation(self) -> &'static str {
        match self {
            Self::AdminNetworkPolicy => "ANP",
            Self::ClusterNetworkPolicy => "CNP",
            Self::BaselineAdminNetworkPolicy => "BANP",
        }
    }
}

impl Spec {
    pub fn rules(&self, direction: Direction) -> &[Rule] {
        direction.pick(&self.ingress, &self.egress)
    }
}

impl Rule {
    const MATCHES_NOTHING: &Self = &Self {
        name: None,
        action: Action::Allow,
        peers: Some(Vec::new()),
        ports: None,
    };
    const DENIES_EVERYTHING: &Self = &Self {
        name: None,
        action: Action::Deny,
        peers: None,
        ports: None,
    };

    /// What the API prescribes in place of a rule that cannot be enforced as it is written.
    fn failed_closed(action: Option<Action>) -> &'static Self {
        match action {
            Some(Action::Allow) => Self::MATCHES_NOTHING,
            _ => Self::DENIES_EVERYTHING,
        }
    }
}

impl AdminPolicy {
    pub fn object_ref(&self, cluster: &Cluster) -> Option<ObjectRef> {
        match self.kind {
            AdminKind::AdminNetworkPolicy => {
                cluster.admin_policies.get(&self.key).map(ObjectRef::of)
            }
            AdminKind::ClusterNetworkPolicy => {
                cluster.cluster_policies.get(&self.key).map(ObjectRef::of)
            }
            AdminKind::BaselineAdminNetworkPolicy => {
                cluster.baseline_policies.get(&self.key).map(ObjectRef::of)
            }
        }
    }
}

impl fmt::Display for AdminPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.as_str(), self.key)
    }
}

/// A rule with its place in its tier.
#[derive(Clone, Copy)]
pub(crate) struct RankedRule<'a> {
    pub policy: &'a AdminPolicy,
    /// Its position in the policy, from 0.
    pub index: usize,
    /// Its position in the tier, from 0. All rules past [`MOST_RULES_IN_A_TIER`] share that rank.
    pub rank: usize,
    pub rule: &'a Rule,
}

impl Cluster {
    pub fn all_admin_policies(&self) -> impl Iterator<Item = &AdminPolicy> {
        (self.admin_policies.iter().map(Deref::deref))
            .chain(self.cluster_policies.iter().map(Deref::deref))
            .chain(self.baseline_policies.iter().map(Deref::deref))
    }

    /// In the order of evaluation, which is the same in every zone.
    pub fn policies_of_tier(&self, tier: Tier) -> Vec<&AdminPolicy> {
        let mut policies =
            Vec::from_iter(self.all_admin_policies().filter(|it| it.spec.tier == tier));
        policies.sort_by_key(|policy| (policy.spec.priority, policy.kind, &policy.key));
        policies
    }

    /// In the order of evaluation. The first that matches a connection decides.
    pub fn rules_of_tier(
        &self,
        tier: Tier,
        direction: Direction,
    ) -> impl Iterator<Item = RankedRule<'_>> {
        let rules = self
            .policies_of_tier(tier)
            .into_iter()
            .flat_map(move |policy| {
                let rules = policy.spec.rules(direction).iter().enumerate();
                rules.map(move |(index, rule)| (policy, index, rule))
            });
        rules
            .enumerate()
            .map(|(rank, (policy, index, rule))| RankedRule {
                policy,
                index,
                rank: rank.min(MOST_RULES_IN_A_TIER),
                rule: match rank < MOST_RULES_IN_A_TIER {
                    true => rule,
                    false => Rule::failed_closed(Some(rule.action)),
                },
            })
    }
}
