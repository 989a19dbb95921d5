//! `--cleanup-node`: takes the host out of OVN. It needs no API server, and can be run again.

use tracing::info;

use super::listener::Listener;
use super::netlink::ActionContext;
use super::ovs::Ovs;
use super::userspace::UplinkFilter;
use super::{
    AgentError, chassis, dns_proxy, egress_addresses, egress_routing, firewall, flows, gateway,
    hybrid, management, nftables, spawn,
};
use crate::config::Config;
use crate::node::cni::config_file;

pub(in crate::node) async fn clean_up(config: &Config) -> Result<(), AgentError> {
    // Binding the CNI socket fails while an agent runs, which would undo the clean-up.
    let _no_agent = Listener::bind()?;
    let (ovs, task) = Ovs::new(&config.node.ovs_run_dir);
    let _task = spawn(task);

    config_file::remove(&config.node)?;
    nftables::remove("inet", gateway::NFT_TABLE).await?;
    nftables::remove("inet", management::NFT_TABLE).await?;
    nftables::remove("inet", dns_proxy::NFT_TABLE).await?;
    egress_addresses::clean_up().await?;
    egress_routing::remove().await?;
    UplinkFilter::remove().await?;
    (firewall::apply(None).await).attempt(|| "remove our rules from the host's firewall".into())?;
    gateway::remove_gateway(config, &ovs).await?;
    let leave = ovs.change("disconnect from OVN", |rows, changes| {
        if let Some((port, _)) = rows.port(management::NAME) {
            changes.remove_port(port);
        }
        hybrid::remove(rows, changes);
        chassis::undo(config, rows, changes);
    });
    leave.await?;
    flows::clean_up(config, &ovs).await?;
    info!("the node is cleaned up");
    Ok(())
}
