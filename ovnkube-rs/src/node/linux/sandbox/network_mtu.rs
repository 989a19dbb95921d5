//! Whether this node can carry the MTU that a network asks for.
//!
//! OVS drops a packet that does not fit and tells nobody, so such a pod would seem to work until it
//! sent a large one.

use crate::node::linux::netlink::{KernelError, Netlink};
use crate::node::linux::tunnel::{self, TunnelEndpoint};
use crate::node::linux::{Agent, chassis};
use crate::objects::attachment_definition::{NetworkConfig, TopologyKind};

/// The largest MTU that fits, and what sets that.
type Limit = (u32, String);

/// Why pods on this node cannot have the MTU of `network`, if they cannot.
pub(super) async fn problem(
    agent: &Agent,
    network: &NetworkConfig,
    pod_mtu: u32,
) -> Result<Option<String>, KernelError> {
    let Some(mtu) = network.mtu else {
        return Ok(None);
    };
    let limit = match network.topology {
        TopologyKind::Localnet => of_bridge(agent, &network.physical_network).await?,
        // The node's own pods fit through its tunnels.
        _ if mtu <= pod_mtu => None,
        _ if network.is_primary => Some((pod_mtu, "its pod MTU (--mtu)".to_owned())),
        _ => of_tunnels(agent).await?,
    };
    Ok(limit.filter(|(most, _)| mtu > *most).map(|(most, cause)| {
        format!(
            "its mtu is {mtu}, and node {} can carry at most {most}; lower it, or raise {cause}",
            agent.name
        )
    }))
}

async fn of_tunnels(agent: &Agent) -> Result<Option<Limit>, KernelError> {
    let node = agent.node.get();
    let own = node.map(|it| tunnel::addresses(&agent.config, &it.internal_ips));
    Netlink::run(move |host| {
        let mut limits = Vec::new();
        for found in host.addresses()? {
            let address = found.cidr.ip();
            if own.iter().flatten().any(|it| *it == address)
                && let Some(link) = host.link_at(found.link)?
            {
                let cause = format!("the MTU of the tunnel interface {}", link.name);
                limits.push((TunnelEndpoint { address, link }.room(), cause));
            }
        }
        Ok(limits.into_iter().min())
    })
    .await
}

/// Any of the bridge's devices may be the one that leads to the physical network.
async fn of_bridge(agent: &Agent, physical_network: &str) -> Result<Option<Limit>, KernelError> {
    let devices = agent.ovs.read(|rows| {
        let bridge = chassis::mapped_bridge(physical_network, rows).and_then(|it| rows.bridge(it));
        let interfaces = bridge.into_iter().flat_map(|it| rows.interfaces_of(it));
        let devices = interfaces.filter(|it| matches!(it.kind.as_str(), "" | "system"));
        Vec::from_iter(devices.map(|it| it.name.clone()))
    });
    Netlink::run(move |host| {
        let mut limits = Vec::new();
        for name in devices {
            let link = host.link(&name)?;
            limits.extend(link.map(|it| (it.mtu, format!("the MTU of {name}"))));
        }
        Ok(limits.into_iter().max())
    })
    .await
}
