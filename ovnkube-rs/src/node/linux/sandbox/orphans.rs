//! Removes the ports, veths and QoS rows of sandboxes whose DEL never came.

use std::collections::HashSet;
use std::time::Duration;

use ovnkube_cni::Error;
use tracing::{info, warn};

use super::port::{self, PodPort};
use super::{Sandboxes, veth};
use crate::backoff::Backoff;
use crate::node::cni::CniServer;
use crate::node::linux::netlink::{self, KernelError, Netlink};
use crate::node::linux::ovs::{OvsPort, Qos, Rows};
use crate::ovn::names;
use crate::report::Report;

/// The delay after a link is deleted. It gives the runtime time to send DEL, and lets one search
/// serve many deletions.
const GRACE: Duration = Duration::from_secs(1);

/// Runs for as long as the agent does.
pub(in crate::node::linux) async fn collect_orphans(server: &CniServer<Sandboxes>) {
    let without_veth = async {
        if let Err(error) = server.backend().collect_ports_without_veth().await {
            warn!("dead ports will not be collected: {}", Report(&error));
        }
    };
    tokio::join!(collect_ports_without_pod(server), without_veth);
}

/// Runs once at start, and removes the ports of pods that were deleted while no agent ran.
async fn collect_ports_without_pod(server: &CniServer<Sandboxes>) {
    let sandboxes = server.backend();
    // Read the ports before the pods. A pod is known before it gets a port, so a new pod is never
    // taken for an orphan.
    let mut orphans = sandboxes
        .agent
        .ovs
        .until(|rows| Some(PodPort::all(rows)))
        .await;
    let pods = sandboxes.agent.pods.all().await;
    let alive: HashSet<_> = pods.iter().map(|pod| names::pod_port(&pod.key)).collect();
    orphans.retain(|port| {
        port.pod_port()
            .is_none_or(|it| !alive.contains(it) && !port.is_static)
    });
    let is_orphan = |attachment: &_| orphans.iter().any(|port| port.attachment == *attachment);
    for network in HashSet::<_>::from_iter(orphans.iter().map(|port| &port.network)) {
        if let Err(error) = server.collect(network, is_orphan).await {
            warn!("cannot collect the ports of deleted pods: {error}");
        }
    }
}

impl Sandboxes {
    /// Deletes veths that have no OVS port because an agent died during ADD, and the QoS rows of
    /// ports that OVS dropped at boot. No ADD may be under way.
    pub async fn remove_leftovers(&self) {
        let ovs = self.agent.ovs.clone();
        ovs.until(|rows| rows.root().map(drop)).await;
        let veths = Netlink::run(move |host| {
            for link in host
                .links()?
                .iter()
                .filter(|link| veth::is_unattached(link))
            {
                if ovs.read(|rows| rows.interface(&link.name).is_none()) {
                    info!("collecting veth {}, which has no OVS port", link.name);
                    host.delete_link(link)?;
                }
            }
            Ok::<_, Error>(())
        });
        let limits = self
            .agent
            .ovs
            .change("remove unused QoS rows", |rows, changes| {
                unused_qos(rows).for_each(|qos| port::plan_qos_removal(qos, changes));
            });
        if let Err(error) = veths.await.and(limits.await.map_err(Error::from)) {
            warn!("cannot collect orphans: {error}");
        }
    }

    /// Removes ports whose veth is gone, at start and after any link is deleted. It watches netlink
    /// because the userspace datapath never reports a lost device.
    async fn collect_ports_without_veth(&self) -> Result<(), KernelError> {
        let mut links = Netlink::link_notifications()?;
        let mut backoff = Backoff::default();
        loop {
            while let Err(error) = self.remove_dead_ports().await {
                warn!("cannot collect ports that have no veth, will retry: {error}");
                backoff.wait().await;
            }
            backoff.reset();
            links.changed_matching(netlink::is_link_deletion).await;
            tokio::time::sleep(GRACE).await;
        }
    }

    async fn remove_dead_ports(&self) -> Result<(), Error> {
        // Read the ports before the links. A veth is created before its port, so a new port is
        // never taken for an orphan.
        let mut ports = self.agent.ovs.until(|rows| Some(PodPort::all(rows))).await;
        let links = Netlink::run(Netlink::links).await?;
        let names: HashSet<_> = links.iter().map(|link| &link.name).collect();
        ports.retain(|port| !names.contains(&port.name));
        for port in &ports {
            info!(
                "collecting the port of {}, which has no veth",
                port.attachment
            );
        }
        self.remove(&ports, Vec::new()).await
    }
}

fn unused_qos(rows: Rows) -> impl Iterator<Item = ovnkube_ovsdb::Uuid> {
    let ports = rows.table::<OvsPort>().iter();
    let used: HashSet<_> = ports.filter_map(|(_, port)| port.qos).collect();
    let rows = rows.table::<Qos>().iter();
    rows.filter(move |(uuid, qos)| port::belongs_to_sandbox(qos) && !used.contains(uuid))
        .map(|(uuid, _)| uuid)
}
