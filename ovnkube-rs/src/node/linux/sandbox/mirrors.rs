//! Keeps a static pod connected when its mirror Pod is deleted and made again.
//!
//! The new mirror has another UID, and so has its logical port. ovn-controller binds the running
//! sandbox's interface only if that names the same UID.

use ovnkube_ovsdb::Condition;
use tracing::warn;

use super::port::{POD_UID, PodPort, STATIC_POD};
use crate::backoff::Backoff;
use crate::node::linux::Agent;
use crate::ovn::names;
use crate::report::Report;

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
                    // The controller gives a new mirror the addresses that its sandbox runs with.
                    let mirror = mirrors.iter().find(|pod| {
                        port.logical_port.as_deref() == Some(&names::pod_port(&pod.key))
                            && pod
                                .network
                                .iter()
                                .flatten()
                                .any(|it| it.addresses == port.addresses)
                    });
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
