//! The rows that send an EgressService's pods to its host, whose agent does the SNAT.

use std::collections::BTreeSet;

use smol_str::{SmolStr, format_smolstr};

use super::reroute::{Hop, Reroute};
use crate::model::{Feature, Marks};
use crate::networks::{Subject, SubjectKind};
use crate::objects::cluster::ClusterDelta;
use crate::objects::egress_node::EgressPath;
use crate::objects::egress_service::SourceIpBy;
use crate::objects::store::Delta;
use crate::objects::warning::{ObjectRef, Warning};
use crate::objects::{EgressService, ObjectKey};
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::priorities::{EGRESS_SERVICE_ARRIVAL, EGRESS_SERVICE_REROUTE};
use crate::topology::Inputs;

static ROUTES: SubjectKind = SubjectKind {
    label: "EgressService",
    object: |cluster, key| cluster.egress_services.get(key).map(ObjectRef::of),
};

#[derive(Debug, Default)]
pub(crate) struct EgressServiceRoutes;

impl Feature for EgressServiceRoutes {
    fn on_change(&mut self, delta: &ClusterDelta, inputs: Inputs, marks: &mut Marks) {
        let (cluster, objects) = (inputs.cluster, &inputs.cluster.egress_services);
        let namespace = match delta {
            ClusterDelta::EgressService(Delta { key, old }) => {
                marks.stale.insert(ROUTES.subject(key.clone()));
                let [old, new] = [old.as_deref(), objects.get(key)]
                    .map(|it| it.map(|it| (it.rank(), it.source)));
                if old != new {
                    mark_pods(&key.namespace, inputs, marks);
                }
                &key.namespace
            }
            ClusterDelta::Service(Delta { key, .. }) if objects.get(key).is_some() => {
                mark_pods(&key.namespace, inputs, marks);
                &key.namespace
            }
            ClusterDelta::EndpointSlice(Delta { key, old }) => {
                let versions = [old.as_deref(), cluster.endpoint_slices.get(key)];
                let mut services = versions.into_iter().flatten().flat_map(|it| &it.service);
                if !services.any(|service| objects.get(service).is_some()) {
                    return;
                }
                &key.namespace
            }
            _ => return,
        };
        // A pod that one object gains or loses may be another's of that namespace too.
        let neighbours = objects.in_namespace(namespace);
        (marks.stale).extend(neighbours.map(|it| ROUTES.subject(it.key.clone())));
    }

    fn on_allocated(&mut self, inputs: Inputs, marks: &mut Marks) {
        let nodes: BTreeSet<&SmolStr> = (marks.stale.iter())
            .filter_map(|subject| match subject {
                Subject::Node(name) => Some(name),
                _ => None,
            })
            .collect();
        if !nodes.is_empty() {
            let hosted = (inputs.cluster.egress_services.iter())
                .filter(|it| it.host.as_ref().is_some_and(|host| nodes.contains(host)));
            let subjects = Vec::from_iter(hosted.map(|it| ROUTES.subject(it.key.clone())));
            marks.stale.extend(subjects);
        }
    }

    fn plan(&self, subject: &Subject, inputs: Inputs, plan: &mut Plan) {
        let cluster = inputs.cluster;
        let objects = &cluster.egress_services;
        if let Subject::Pod(key) = subject {
            return add_pod(plan, inputs, key);
        }
        let Some(object) = ROUTES.key_of(subject).and_then(|key| objects.get(key)) else {
            return;
        };
        plan.stage = Stage::Foundation;
        let warning = |problem| Warning::about(object, "InvalidEgressService", problem);
        plan.warnings.extend(object.problem.iter().map(warning));
        let (Some(service), SourceIpBy::LoadBalancerIp) =
            (object.service(&cluster.services), object.source)
        else {
            return;
        };
        let reroute = reroute(inputs, object);
        let host = object.host.as_ref().and_then(|name| cluster.node(name));
        for family in inputs.network.families() {
            let host = host.filter(|_| EgressService::source_address(service, family).is_some());
            let hop = host.and_then(|node| Hop::of(inputs, node, EgressPath::Host, family));
            reroute.add_rows(plan, inputs, family, hop.as_slice());
        }
        let claims = EgressService::claims(
            &object.key.namespace,
            (objects, &cluster.services),
            &cluster.endpoint_slices,
            &inputs.config.network,
        );
        for (address, _) in claims.iter().filter(|(_, it)| it.object.key == object.key) {
            reroute.add_member(plan, inputs, *address);
        }
    }
}

fn mark_pods(namespace: &SmolStr, inputs: Inputs, marks: &mut Marks) {
    let pods = inputs.cluster.pods.in_namespace(namespace);
    (marks.stale).extend(pods.map(|pod| Subject::Pod(pod.key.clone())));
}

/// A pod of this zone is in its object's set for as long as it has its port.
fn add_pod(plan: &mut Plan, inputs: Inputs, key: &ObjectKey) {
    let cluster = inputs.cluster;
    let stores = (&cluster.egress_services, &cluster.services);
    if let Some(pod) = cluster.pods.get(key)
        && let Some(claim) = EgressService::claim_by_selector(&key.namespace, stores, &pod.labels)
        && claim.object.source == SourceIpBy::LoadBalancerIp
        && inputs.index.local_nodes.contains(&pod.node)
    {
        let reroute = reroute(inputs, claim.object);
        for &address in inputs.pod_ips(pod) {
            reroute.add_member(plan, inputs, address);
        }
    }
}

fn reroute(inputs: Inputs, object: &EgressService) -> Reroute {
    let name = format_smolstr!("egressservices/{}", object.key);
    Reroute {
        identity: inputs.network.identity("EgressService", name),
        priorities: [EGRESS_SERVICE_REROUTE, EGRESS_SERVICE_ARRIVAL],
    }
}
