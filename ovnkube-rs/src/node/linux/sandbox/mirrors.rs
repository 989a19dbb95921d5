//! Keeps a static pod connected when its mirror Pod is deleted and made again.
//!
//! The new mirror has another UID, and so has its logical port. ovn-controller binds the running
//! sandbox's interface only if that names the same UID.

use ovnkube_ovsdb::Condition;
use tracing::warn;

use super::port::{POD_UID, PodPort, STATIC_POD};
use crate::backoff::Backoff;
use crate::config::Config;
use crate::networks::Network;
use crate::node::linux::Agent;
use crate::node::pods::Pod;
use crate::ovn::names;
use crate::report::Report;

/// The controller gives a new mirror the addresses that its sandbox runs with, where it can.
fn is_for(port: &PodPort, mirror: &Pod, config: &Config) -> bool {
    let is_named = |name: &str| port.logical_port.as_deref() == Some(name);
    if port.is_default() {
        return is_named(&names::pod_port(&mirror.key))
            && (mirror.network.iter().flatten()).any(|it| it.addresses == port.addresses);
    }
    mirror.attachments.as_ref().is_some_and(|own| {
        let keys = own.granted_keys();
        let named = keys.filter(|key| is_named(&Network::attachment_port(key, &mirror.key)));
        let mut grants = named.filter_map(|key| own.grant(key, config));
        grants.any(|it| Some(it.mac) == port.mac && it.addresses == port.addresses)
    })
}

/// Runs for as long as the agent does.
pub(in crate::node::linux) async fn rebind_static_pods(agent: &Agent) {
    let (mut pods, mut backoff) = (agent.pods.clone(), Backoff::default());
    let mut bound = Vec::new();
    loop {
        let mut mirrors = pods.all().await;
        mirrors.retain(|pod| pod.is_mirror() && pod.is_confirmed);
        mirrors.sort_by(|a, b| a.key.cmp(&b.key));
        if mirrors == bound {
            pods.changed().await;
            continue;
        }
        agent.ovs.until(|rows| rows.root().map(drop)).await;
        let rebind = agent
            .ovs
            .change("follow a static pod's new mirror", |rows, changes| {
                for port in PodPort::all(rows) {
                    let mirror = mirrors.iter().find(|pod| is_for(&port, pod, &agent.config));
                    if let Some((mirror, interface)) = mirror.zip(rows.interface(&port.name)) {
                        let row = [Condition::equal("name", port.name.as_str())];
                        let ids = [
                            (POD_UID, Some(mirror.revision.uid.to_string())),
                            (STATIC_POD, Some("true".to_owned())),
                        ];
                        changes.set_keys(
                            ("Interface", &row),
                            "external_ids",
                            &interface.external_ids,
                            &ids,
                        );
                    }
                }
            });
        match rebind.await {
            Ok(()) => {
                backoff.reset();
                bound = mirrors;
            }
            Err(error) => {
                warn!("{}; will retry", Report(&error));
                backoff.wait().await;
            }
        }
    }
}
