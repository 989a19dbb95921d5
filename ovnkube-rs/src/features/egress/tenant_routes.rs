//! Drops what a tenant's pods send out while an AdminPolicyBasedExternalRoute selects them.
//!
//! A primary network cannot use such next hops, and its pods must not go past them. The policy's own
//! status says so.

use std::collections::BTreeSet;
use std::mem::replace;

use smol_str::SmolStr;

use super::reroute::Reroute;
use crate::model::{Feature, Marks};
use crate::networks::{Network, NetworkRole, Subject, SubjectKind};
use crate::objects::cluster::ClusterDelta;
use crate::objects::{ExternalRoute, ObjectKey};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::priorities::EXTERNAL_GATEWAY_STEERING;
use crate::topology::Inputs;

static DROP: SubjectKind = SubjectKind {
    label: "the pods that have external routes",
    object: |_, _| None,
};

#[derive(Debug, Default)]
pub(crate) struct TenantRoutes {
    /// The network's namespaces that a policy selects.
    selected: BTreeSet<SmolStr>,
}

impl Feature for TenantRoutes {
    fn serves(network: &Network) -> bool {
        network.role == NetworkRole::Primary
    }

    fn on_change(&mut self, delta: &ClusterDelta, inputs: Inputs, marks: &mut Marks) {
        if !matches!(
            delta,
            ClusterDelta::ExternalRoute(_) | ClusterDelta::Namespace(_)
        ) {
            return;
        }
        let cluster = inputs.cluster;
        let selected = (inputs.tenant_namespaces()).filter(|it| {
            !ExternalRoute::of_namespace(&cluster.external_routes, &it.labels).is_empty()
        });
        let before = replace(
            &mut self.selected,
            selected.map(|it| it.key.name.clone()).collect(),
        );
        for namespace in before.symmetric_difference(&self.selected) {
            marks.stale.insert(DROP.subject(ObjectKey::default()));
            let pods = cluster.pods.in_namespace(namespace);
            (marks.stale).extend(pods.map(|pod| Subject::Pod(pod.key.clone())));
        }
    }

    fn plan(&self, subject: &Subject, inputs: Inputs, plan: &mut Plan) {
        let reroute = || Reroute {
            identity: inputs.network.identity("ExternalGateways", "dropped-pods"),
            priorities: [EXTERNAL_GATEWAY_STEERING; 2],
        };
        if let Subject::Pod(key) = subject
            && self.selected.contains(&key.namespace)
            && let Some(pod) = inputs.cluster.pods.get(key)
            && inputs.index.local_nodes.contains(&pod.node)
        {
            for &address in inputs.pod_ips(pod) {
                reroute().add_member(plan, inputs, address);
            }
        } else if DROP.key_of(subject).is_some() && !self.selected.is_empty() {
            plan.stage = Stage::Foundation;
            for family in inputs.network.families() {
                reroute().add_rows(plan, inputs, family, &[]);
            }
        }
    }
}
