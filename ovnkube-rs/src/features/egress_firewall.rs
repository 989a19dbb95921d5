//! EgressFirewall: which addresses outside the pod network a namespace's pods may connect to.
//!
//! Its ACLs are `to-lport`, and egress policies are `from-lport`, so a connection needs both to allow it.

pub(crate) mod explain;
mod rules;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::mem::{replace, take};

use crate::model::status::{EntryFormat, Report, StatusFormat, Summary};
use crate::model::{CommitStates, Feature, LocalNamespaces, Marks};
use crate::net::domain::DomainPattern;
use crate::networks::{Network, NetworkRole, Subject, SubjectKind};
use crate::objects::cluster::ClusterDelta;
use crate::objects::egress_firewall::{EgressFirewall, NAME};
use crate::objects::patch::Patch;
use crate::objects::store::Delta;
use crate::objects::warning::{ObjectRef, Warning};
use crate::objects::{DnsAnswers, ObjectId, ObjectKey};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::tables::PortGroup;
use crate::topology::Inputs;
use crate::topology::dns_names::firewall_names;

static FIREWALL: SubjectKind = SubjectKind {
    label: "EgressFirewall",
    object: |cluster, key| cluster.egress_firewalls.get(key).map(ObjectRef::of),
};

const APPLIED: &str = "EgressFirewall Rules applied";
const STATUS: StatusFormat = StatusFormat {
    entry: EntryFormat::Message,
    success: APPLIED,
    summary: Some(Summary {
        success: APPLIED,
        failure: "EgressFirewall Rules not correctly applied",
    }),
};

#[derive(Debug, Default)]
pub(crate) struct EgressFirewalls {
    local_namespaces: LocalNamespaces,
    /// The names that have gained or lost a DNSNameResolver in this batch of changes.
    changed_names: BTreeSet<DomainPattern>,
    had_inherited_addresses: bool,
}

impl Feature for EgressFirewalls {
    fn serves(network: &Network) -> bool {
        network.role != NetworkRole::Secondary
    }

    fn on_change(&mut self, delta: &ClusterDelta, inputs: Inputs, marks: &mut Marks) {
        let cluster = inputs.cluster;
        match delta {
            ClusterDelta::EgressFirewall(Delta { key, old }) => {
                match (old, cluster.egress_firewalls.get(key)) {
                    (Some(old), Some(new))
                        if old.spec == new.spec && old.revision.is_same_object(&new.revision) =>
                    {
                        mark_status(key, marks);
                    }
                    _ => self.declare(key, inputs, marks),
                }
            }
            ClusterDelta::Namespace(Delta { key, old }) => {
                let logging = cluster.namespaces.get(key).map(|it| it.logging);
                if old.as_ref().map(|it| it.logging) != logging {
                    let firewalls = cluster.egress_firewalls.in_namespace(&key.name);
                    marks
                        .stale
                        .extend(firewalls.map(|it| FIREWALL.subject(it.key.clone())));
                }
            }
            ClusterDelta::DnsAnswers(Delta { key, old })
                if !DnsAnswers::have_same_acls(old.as_deref(), cluster.dns_answers.get(key)) =>
            {
                let firewalls = cluster.egress_firewalls.in_namespace(&key.namespace);
                (marks.stale).extend(firewalls.map(|it| FIREWALL.subject(it.key.clone())));
            }
            ClusterDelta::DnsNameResolver(Delta { key, old }) => {
                let versions = [old.as_deref(), cluster.dns_name_resolvers.get(key)];
                let [old, new] = versions.map(|it| it.and_then(|it| it.pattern.clone()));
                if old != new {
                    self.changed_names.extend(old.into_iter().chain(new));
                }
            }
            ClusterDelta::Node(delta) if inputs.may_have_lost_a_zone(delta) => {
                cluster
                    .egress_firewalls
                    .iter()
                    .for_each(|it| mark_status(&it.key, marks));
            }
            _ => {}
        }
    }

    fn on_allocated(&mut self, inputs: Inputs, marks: &mut Marks) {
        let has_inherited = !inputs.inherited.is_empty();
        let all_changed =
            replace(&mut self.had_inherited_addresses, has_inherited) != has_inherited;
        let changed = take(&mut self.changed_names);
        if all_changed || !changed.is_empty() {
            let firewalls = (inputs.cluster.egress_firewalls.iter())
                .filter(|it| firewall_names(it).any(|name| all_changed || changed.contains(name)));
            (marks.stale).extend(firewalls.map(|it| FIREWALL.subject(it.key.clone())));
        }
        for namespace in self.local_namespaces.update(marks, inputs) {
            for firewall in inputs.cluster.egress_firewalls.in_namespace(&namespace) {
                self.declare(&firewall.key, inputs, marks);
            }
        }
    }

    fn plan(&self, subject: &Subject, inputs: Inputs, plan: &mut Plan) {
        let firewalls = &inputs.cluster.egress_firewalls;
        if let Some(firewall) = FIREWALL.key_of(subject).and_then(|key| firewalls.get(key)) {
            plan.stage = Stage::Policy;
            let warning = |problem| Warning::about(firewall, "InvalidEgressFirewall", problem);
            let problems = firewall
                .spec
                .problems
                .iter()
                .filter(|_| inputs.network.is_default());
            plan.warnings.extend(problems.map(warning));
            if self.has_rows(&firewall.key, inputs) {
                rules::add_rows(plan, inputs, firewall);
            }
        } else if let Subject::Pod(pod) = subject
            && !plan.rows.is_empty()
            && inputs.covers(&pod.namespace)
            && firewalls
                .get(&ObjectKey::new(pod.namespace.clone(), NAME))
                .is_some()
        {
            let group = rules::port_group(inputs.network, &pod.namespace).hashed_name();
            plan.guards.push(PortGroup::TABLE.key(group));
        }
    }

    fn on_commit_state(
        &mut self,
        subject: &Subject,
        _: Inputs,
        _: &CommitStates,
        marks: &mut Marks,
    ) {
        if let Some(key) = FIREWALL.key_of(subject) {
            mark_status(key, marks);
        }
    }

    fn patch(&self, object: &ObjectId, inputs: Inputs, commits: &CommitStates) -> Option<Patch> {
        let firewall = (inputs.cluster.egress_firewalls).get(object.key_of::<EgressFirewall>()?)?;
        let report = Report {
            status: &firewall.status,
            generation: 0,
            problems: &firewall.spec.problems,
            zone_problem: None,
            rows: commits.of(&FIREWALL.subject(firewall.key.clone())),
        };
        STATUS.patch(firewall, &report, inputs)
    }
}

fn mark_status(key: &ObjectKey, marks: &mut Marks) {
    marks.write(ObjectId::new::<EgressFirewall>(key.clone()));
}

impl EgressFirewalls {
    fn has_rows(&self, firewall: &ObjectKey, inputs: Inputs) -> bool {
        firewall.name == NAME && (self.local_namespaces).covers(&firewall.namespace, inputs)
    }

    fn declare(&self, key: &ObjectKey, inputs: Inputs, marks: &mut Marks) {
        let firewall =
            (inputs.cluster.egress_firewalls.get(key)).filter(|_| self.has_rows(key, inputs));
        let selections = firewall.map(|it| rules::selections(it, inputs.network));
        marks.declare_with_handover(
            FIREWALL.subject(key.clone()),
            selections.unwrap_or_default(),
        );
    }
}
