//! Gives running pods the node's pod MTU whenever that changes.

use std::collections::HashMap;
use std::time::Duration;

use tracing::{info, warn};

use super::port::PodPort;
use crate::backoff::Backoff;
use crate::node::linux::Agent;
use crate::node::linux::host::Readiness;
use crate::node::linux::netlink::{ActionContext, KernelError, Link, Namespace, Netlink};
use crate::report::Report;

/// The least time between two checks, since every pod that starts or stops triggers one.
const MIN_INTERVAL: Duration = Duration::from_millis(500);

/// Runs for as long as the agent does.
pub(in crate::node::linux) async fn sync_pod_mtu(mut agent: Agent) {
    let mut backoff = Backoff::default();
    // New ports are checked too, since their ADD may have begun with the old MTU.
    let (mut checked_mtu, mut checked_ports) = (0, Vec::new());
    loop {
        let readiness = agent.readiness.borrow_and_update().clone();
        if let Readiness::Ready { pod_mtu } = readiness {
            let mut ports = agent.ovs.read(PodPort::all);
            ports.retain(|port| port.follows_node_mtu);
            let names = Vec::from_iter(ports.into_iter().map(|port| port.name));
            let mut new = names.clone();
            new.retain(|name| checked_mtu != pod_mtu || !checked_ports.contains(name));
            if !new.is_empty()
                && let Err(error) = Netlink::run(move |host| set_mtu(host, &new, pod_mtu)).await
            {
                warn!("{}; will retry", Report(&error));
                backoff.wait().await;
                continue;
            }
            backoff.reset();
            (checked_mtu, checked_ports) = (pod_mtu, names);
        }
        tokio::time::sleep(MIN_INTERVAL).await;
        tokio::select! {
            () = crate::node::changed(&mut agent.readiness) => {}
            () = agent.ovs.changed() => {}
        }
    }
}

/// Sets the MTU of each named veth pair. It tries them all before it reports a failure.
fn set_mtu(host: &mut Netlink, names: &[String], mtu: u32) -> Result<(), KernelError> {
    let mut veths = Vec::new();
    for name in names {
        veths.extend(host.link(name)?.filter(|it| it.is_veth && it.mtu != mtu));
    }
    if veths.is_empty() {
        return Ok(());
    }
    let namespaces = Namespace::find_all(host)?;
    let outcomes = veths
        .iter()
        .map(|it| set_both_ends(host, it, &namespaces, mtu));
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

/// Changes the pod's end first, since a later check reads only the host's end to see whether the
/// work is done.
fn set_both_ends(
    host: &mut Netlink,
    veth: &Link,
    namespaces: &HashMap<i32, Namespace>,
    mtu: u32,
) -> Result<(), KernelError> {
    let pod_end = (veth.peer).and_then(|(id, index)| Some((namespaces.get(&id)?, index)));
    let (namespace, index) = (pod_end.ok_or(nix::Error::ENOENT))
        .attempt(|| format!("find the pod behind {} to change its MTU", veth.name))?;
    namespace.enter(|pod| match pod.link_at(index)? {
        Some(link) => pod.change_link(&link, |link| link.mtu(mtu)),
        None => Ok(()),
    })?;
    host.change_link(veth, |link| link.mtu(mtu))?;
    info!(
        "changed the MTU of the pod behind {} from {} to {mtu}",
        veth.name, veth.mtu
    );
    Ok(())
}
