//! Finds the running pods that would lose something which Go ovnkube gave them.
//!
//! This needs no database, so the cluster manager, which takes over first, can refuse for all zones.

use std::collections::BTreeMap;

use super::unsupported::{DELETE_OR_STAY, GOS_PRIMARY_NETWORKS, LIVE_MIGRATION};
use crate::config::Config;
use crate::networks::Catalog;
use crate::objects::Pod;
use crate::objects::cluster::Cluster;
use crate::objects::pod_attachments::definition_of;

/// Keeps the refusal readable where many definitions are at fault.
const MOST_NAMED: usize = 20;

/// Describes each loss with one of its pods. It is only for the first take-over, since a tenant's
/// pod must not keep a controller from starting.
pub(crate) fn losses(cluster: &Cluster, config: &Config) -> Vec<String> {
    let (catalog, mut losses) = (Catalog::of(cluster, config), BTreeMap::new());
    let is_running_under_go = |pod: &&Pod| {
        pod.is_on_pod_network() && !pod.running_ips.is_empty() && pod.address_condition.is_none()
    };
    for pod in cluster.pods.iter().filter(is_running_under_go) {
        let mut note = |what: &str, advice: &str| {
            let text = || format!("{what} (Pod {}): {advice}", pod.key);
            losses.entry(what.to_owned()).or_insert_with(text);
        };
        // Elsewhere the rows tell, and a pod's author may have written these annotations.
        let is_gos = cluster.node(&pod.node).is_some_and(|it| it.is_in_go_zone);
        if is_gos && pod.is_migratable {
            note(LIVE_MIGRATION, DELETE_OR_STAY);
        }
        let Some(own) = &pod.attachments else {
            continue;
        };
        let wanted = catalog.attachments_of(pod, cluster, config);
        for key in (own.annotated.keys()).filter(|key| !own.confirmed.contains_key(*key)) {
            let definition =
                definition_of(key).and_then(|it| cluster.attachment_definitions.get(&it));
            let refusal = wanted.iter().find(|it| it.request.key == *key);
            if is_gos && own.grant(key, config).is_some_and(|it| it.is_primary) {
                note(GOS_PRIMARY_NETWORKS, DELETE_OR_STAY);
            } else if is_gos && !config.networks.multi_network {
                note("secondary networks", "give --enable-multi-network");
            } else if let Some(definition) = definition
                && let Some(refusal) = refusal.and_then(|it| it.network.as_ref().err())
            {
                let problem = catalog.problem_of(definition, cluster, config);
                let what = format!("the NetworkAttachmentDefinition {}", definition.key);
                note(&what, problem.as_ref().unwrap_or(refusal));
            }
        }
    }
    losses.into_values().take(MOST_NAMED).collect()
}
