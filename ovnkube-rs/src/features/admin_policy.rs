//! AdminNetworkPolicy, BaselineAdminNetworkPolicy and ClusterNetworkPolicy as ACLs in OVN's tiers.
//!
//! All ACLs of a tier have one owner. Their priorities are the rules' positions in the tier, so an
//! edit of one policy can renumber the others, and that must be one transaction.

pub(crate) mod explain;
mod rules;
#[cfg(test)]
mod tests;
mod unknown_peers;

use std::collections::BTreeSet;
use std::ops::Deref;

use smol_str::{SmolStr, format_smolstr};

use crate::model::status::{EntryFormat, Report, StatusFormat};
use crate::model::{CommitStates, Feature, Marks};
use crate::net::domain::DomainPattern;
use crate::networks::{Network, NetworkRole, Subject, SubjectKind};
use crate::objects::admin_policy::{AdminKind, AdminPolicy, MOST_RULES_IN_A_TIER, Tier};
use crate::objects::cluster::ClusterDelta;
use crate::objects::network_policy::Direction;
use crate::objects::patch::Patch;
use crate::objects::store::{Delta, Store};
use crate::objects::warning::Warning;
use crate::objects::{DnsAnswers, Kind, ObjectId, ObjectKey};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::tables::PortGroup;
use crate::selections::{Role, Selection};
use crate::topology::Inputs;
use crate::topology::anchors::Anchors;
use crate::topology::dns_names::admin_policy_names;

static TIER: SubjectKind = SubjectKind {
    label: "the policy tier",
    object: |_, _| None,
};

static TIER_ANCHORS: SubjectKind = SubjectKind {
    label: "the anchors of the policy tier",
    object: |_, _| None,
};
/// An anchored rule costs ovn-northd its work on every switch, at each change of a load balancer.
/// So where switches are many, a tier with more rules than this has no anchors.
const MOST_ANCHORED_RULES: usize = 64;

const STATUS: StatusFormat = StatusFormat {
    entry: EntryFormat::Condition {
        success_reason: "SetupSucceeded",
        failure_reason: "SetupFailed",
    },
    success: "Setting up OVN DB plumbing was successful",
    summary: None,
};
const NO_TIERS: &str =
    "this policy is not enforced, because it needs ACL tiers; upgrade OVN to 23.06 or later";

fn key(tier: Tier) -> ObjectKey {
    ObjectKey::cluster_scoped(format_smolstr!("{tier:?}"))
}

fn subject(tier: Tier) -> Subject {
    TIER.subject(key(tier))
}

fn tier_of(of: &Subject) -> Option<Tier> {
    TIER.key_of(of)?;
    Tier::ALL.into_iter().find(|&tier| subject(tier) == *of)
}

/// Names an empty port group that is committed with the tier's ACLs, so that a pod's plan can wait
/// for them all.
fn marker_name(network: &Network, tier: Tier) -> SmolStr {
    network.scoped_set(match tier {
        Tier::Admin => "admin_tier",
        Tier::Baseline => "baseline_tier",
    })
}

#[derive(Debug, Default)]
pub(crate) struct AdminPolicies {
    /// The tiers whose selections must be declared again. That is done once for a batch of changes.
    changed: BTreeSet<Tier>,
    /// The patterns for which a pod's address sets came or went in this batch of changes.
    changed_names: BTreeSet<DomainPattern>,
    /// Each policy that has rules past the limit of its tier.
    over_limit: BTreeSet<(AdminKind, ObjectKey)>,
    anchors: Anchors,
}

impl Feature for AdminPolicies {
    fn serves(network: &Network) -> bool {
        network.role != NetworkRole::Secondary
    }

    fn on_change(&mut self, delta: &ClusterDelta, inputs: Inputs, marks: &mut Marks) {
        let cluster = inputs.cluster;
        match delta {
            ClusterDelta::AdminNetworkPolicy(it) => {
                self.on_policy(it, &cluster.admin_policies, marks)
            }
            ClusterDelta::BaselineAdminNetworkPolicy(it) => {
                self.on_policy(it, &cluster.baseline_policies, marks)
            }
            ClusterDelta::ClusterNetworkPolicy(it) => {
                self.on_policy(it, &cluster.cluster_policies, marks)
            }
            ClusterDelta::DnsAnswers(Delta { key, old }) => {
                let [old, new] = [old.as_deref(), cluster.dns_answers.get(key)];
                if !DnsAnswers::have_same_acls(old, new) {
                    let names = old.into_iter().chain(new).flat_map(|it| it.names.keys());
                    self.changed_names.extend(names.cloned());
                }
            }
            // A tenant's network has only the policies that select its namespaces.
            ClusterDelta::Namespace(_) if !inputs.network.is_default() => {
                (cluster.all_admin_policies())
                    .for_each(|it| self.mark_changed(it.spec.tier, marks));
            }
            ClusterDelta::Node(it) if inputs.may_have_lost_a_zone(it) => {
                cluster
                    .all_admin_policies()
                    .for_each(|it| mark_status(it, marks));
            }
            _ => {}
        }
    }

    fn on_ovn_change(&mut self, marks: &mut Marks) {
        Tier::ALL
            .into_iter()
            .for_each(|tier| self.mark_changed(tier, marks));
    }

    fn on_allocated(&mut self, inputs: Inputs, marks: &mut Marks) {
        let names = std::mem::take(&mut self.changed_names);
        if !names.is_empty() {
            let policies = (inputs.cluster.all_admin_policies())
                .filter(|it| admin_policy_names(it).any(|name| names.contains(name)));
            marks.stale.extend(policies.map(|it| subject(it.spec.tier)));
        }
        let anchors_changed = self.anchors.update(&marks.stale, inputs);
        for tier in Tier::ALL {
            let mut policies = inputs.cluster.all_admin_policies();
            if self.changed.contains(&tier)
                || (anchors_changed && policies.any(|it| it.spec.tier == tier))
            {
                marks.declare(TIER_ANCHORS.subject(key(tier)), self.anchored(tier, inputs));
            }
        }
        if self.changed.is_empty() {
            return;
        }
        let cluster = inputs.cluster;
        for tier in std::mem::take(&mut self.changed) {
            let selections = inputs
                .ovn
                .has_acl_tiers()
                .then(|| rules::selections(inputs, tier));
            marks.declare_with_handover(subject(tier), selections.unwrap_or_default());
        }
        let rules = Tier::ALL
            .into_iter()
            .flat_map(|tier| Direction::ALL.map(|it| cluster.rules_of_tier(tier, it)));
        let over_limit = rules.flat_map(|rules| rules.skip(MOST_RULES_IN_A_TIER));
        self.over_limit = over_limit
            .map(|it| (it.policy.kind, it.policy.key.clone()))
            .collect();
    }

    fn plan(&self, subject: &Subject, inputs: Inputs, plan: &mut Plan) {
        if let Some(tier) = tier_of(subject) {
            *plan = self.plan_tier(tier, inputs);
        } else if TIER_ANCHORS.key_of(subject).is_some() {
            *plan = self.anchors.plan_declared(subject, inputs);
        } else if let Subject::Pod(_) = subject
            && inputs.config.features.admin_network_policy
            && !plan.rows.is_empty()
        {
            let markers = Tier::ALL.map(|tier| marker_name(inputs.network, tier));
            plan.guards
                .extend(markers.map(|name| PortGroup::TABLE.key(name)));
        }
    }

    fn on_commit_state(
        &mut self,
        subject: &Subject,
        inputs: Inputs,
        _: &CommitStates,
        marks: &mut Marks,
    ) {
        if let Some(tier) = tier_of(subject) {
            let policies = inputs.cluster.all_admin_policies();
            policies
                .filter(|it| it.spec.tier == tier)
                .for_each(|it| mark_status(it, marks));
        }
    }

    fn patch(&self, object: &ObjectId, inputs: Inputs, commits: &CommitStates) -> Option<Patch> {
        let cluster = inputs.cluster;
        (self.status_patch(object, &cluster.admin_policies, inputs, commits))
            .or_else(|| self.status_patch(object, &cluster.baseline_policies, inputs, commits))
            .or_else(|| self.status_patch(object, &cluster.cluster_policies, inputs, commits))
    }
}

fn mark_status(policy: &AdminPolicy, marks: &mut Marks) {
    marks.write(ObjectId {
        kind: policy.kind.as_str(),
        key: policy.key.clone(),
    });
}

impl AdminPolicies {
    fn on_policy<K>(&mut self, delta: &Delta<K>, store: &Store<K>, marks: &mut Marks)
    where
        K: Kind + PartialEq + Deref<Target = AdminPolicy>,
    {
        let versions = [delta.old.as_deref(), store.get(&delta.key)];
        match versions {
            [Some(old), Some(new)]
                if old.spec == new.spec && old.revision.is_same_object(&new.revision) =>
            {
                mark_status(new, marks);
            }
            _ => versions
                .into_iter()
                .flatten()
                .for_each(|it| self.mark_changed(it.spec.tier, marks)),
        }
    }

    fn mark_changed(&mut self, tier: Tier, marks: &mut Marks) {
        self.changed.insert(tier);
        marks.stale.insert(subject(tier));
    }

    /// The selections whose port groups are kept on every switch.
    fn anchored(&self, tier: Tier, inputs: Inputs) -> Vec<Selection> {
        let rules = Direction::ALL.map(|it| inputs.cluster.rules_of_tier(tier, it).count());
        let is_too_large = rules.iter().sum::<usize>() > MOST_ANCHORED_RULES;
        if self.anchors.is_empty() || (self.anchors.are_many() && is_too_large) {
            return Vec::new();
        }
        let mut selections = rules::selections(inputs, tier);
        selections.retain(|it| it.role == Role::Subject);
        selections
    }

    fn problems(&self, policy: &AdminPolicy) -> Vec<String> {
        let over_limit = self.over_limit.contains(&(policy.kind, policy.key.clone())).then(|| {
            format!(
                "its tier has more than {MOST_RULES_IN_A_TIER} rules in one direction, so its last \
                 rules allow nothing, or deny everything"
            )
        });
        policy
            .spec
            .problems
            .iter()
            .cloned()
            .chain(over_limit)
            .collect()
    }

    fn plan_tier(&self, tier: Tier, inputs: Inputs) -> Plan {
        let mut plan = Plan::at(Stage::Policy);
        let policies = inputs.cluster.policies_of_tier(tier);
        let mut previous: Option<&AdminPolicy> = None;
        for &policy in policies.iter().filter(|_| inputs.network.is_default()) {
            let Some(object) = policy.object_ref(inputs.cluster) else {
                continue;
            };
            let warning = |reason, message: &dyn ToString| {
                Warning::new(object.clone(), reason, message.to_string())
            };
            let problems = self.problems(policy);
            plan.warnings
                .extend(problems.iter().map(|it| warning("InvalidAdminPolicy", it)));
            plan.warnings.extend(
                policy
                    .spec
                    .malformed
                    .iter()
                    .map(|it| warning("MalformedAnnotation", it)),
            );
            if let Some(first) = previous
                .replace(policy)
                .filter(|it| it.spec.priority == policy.spec.priority)
            {
                let message = format!("{first} has the same priority, and is evaluated first");
                plan.warnings
                    .push(warning("ANPWithDuplicatePriority", &message));
            }
            if !inputs.ovn.has_acl_tiers() {
                plan.warnings.push(Warning {
                    is_zone_local: true,
                    ..warning("AdminPolicyNotEnforced", &NO_TIERS)
                });
            }
        }
        if !policies.is_empty() && inputs.ovn.has_acl_tiers() {
            let name = marker_name(inputs.network, tier);
            let external_ids = (inputs.network.identity("AdminPolicyTier", &name)).external_ids();
            plan.add(PortGroup { name, external_ids });
            rules::add_acls(&mut plan, inputs, tier);
            unknown_peers::add_acls(&mut plan, inputs, tier);
        }
        plan
    }

    fn status_patch<K>(
        &self,
        object: &ObjectId,
        store: &Store<K>,
        inputs: Inputs,
        commits: &CommitStates,
    ) -> Option<Patch>
    where
        K: Kind + PartialEq + Deref<Target = AdminPolicy>,
    {
        let object = store.get(object.key_of::<K>()?)?;
        let policy: &AdminPolicy = object;
        let report = Report {
            status: &policy.status,
            generation: policy.generation,
            problems: &self.problems(policy),
            zone_problem: (!inputs.ovn.has_acl_tiers()).then_some(NO_TIERS),
            rows: commits.of(&subject(policy.spec.tier)),
        };
        STATUS.patch(object, &report, inputs)
    }
}
