//! Keeps the node's way to the outside right: bridge, flows, routes, and what the Node says of them.

use std::net::IpAddr;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tracing::{debug, info};

use super::GatewayError;
use super::bridge::{self, Parts};
use super::entrances::Entrances;
use super::flows::{Bridge, Ports};
use super::openflow::Switch;
use super::routing::{self, HostEnd};
use crate::cluster::annotations::{GATEWAY_CONFIG, GatewayConfig};
use crate::config::{Config, GatewayMode};
use crate::names;
use crate::net::{Family, Masquerade, Subnet};
use crate::node::linux::host::{Readiness, waiting};
use crate::node::linux::netlink::Netlink;
use crate::node::linux::ovs::{INTEGRATION_BRIDGE, Ovs};
use crate::node::linux::{Agent, AgentError};
use crate::report::Report;

/// How often the flows are compared with the real table, for changes that no event announces.
const CHECK_INTERVAL: Duration = Duration::from_secs(120);
/// The next hops are probed soon after a change, and then ever less often.
const FIRST_PROBE_DELAY: Duration = Duration::from_millis(250);
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(10);

pub(super) struct Uplink {
    mode: GatewayMode,
    /// Chosen once, so that a default route that moves does not take the gateway along.
    interface: Option<String>,
    switch: Option<Switch>,
    connected_once: bool,
    /// A family of the pods in which the bridge has no address.
    lacking: Option<Family>,
    /// What `flows` were made from, with the version of the demands.
    source: Option<(HostEnd, Ports, Option<u64>)>,
    flows: String,
    next_check: Instant,
    next_probe: Instant,
    probe_delay: Duration,
}

impl Uplink {
    pub fn new(mode: GatewayMode) -> Self {
        Self {
            mode,
            interface: None,
            switch: None,
            connected_once: false,
            lacking: None,
            source: None,
            flows: String::new(),
            next_check: Instant::now() + CHECK_INTERVAL,
            next_probe: Instant::now(),
            probe_delay: FIRST_PROBE_DELAY,
        }
    }

    pub fn switch(&self) -> Option<&Switch> {
        self.switch.as_ref()
    }

    /// The addresses at which OVN may balance this node's node ports.
    pub fn node_port_ips(&self, config: &Config) -> Vec<IpAddr> {
        let network = &config.network;
        let stand_ins = (network.families())
            .filter(|_| self.mode == GatewayMode::Local)
            .map(|family| network.masquerade_address(family, Masquerade::LocalPolicy));
        let own = self.source.iter().flat_map(|(end, ..)| &end.host_ips);
        own.copied().chain(stand_ins).collect()
    }

    /// `demands` is `None` until the API server has told them all.
    pub async fn pass(
        &mut self,
        agent: &Agent,
        demands: Option<(u64, &Entrances)>,
    ) -> Result<(), AgentError> {
        let Agent {
            name, config, ovs, ..
        } = agent;
        if !ovs.is_connected() || ovs.read(|rows| rows.root().is_none()) {
            return Err(waiting("Open vSwitch to make the gateway in"));
        }
        let parts = self.connect(config, ovs).await?;
        let ports = ovs.read(|rows| parts.ports(name, rows));
        let ports = ports.ok_or_else(|| {
            waiting(format!(
                "ovs-vswitchd to add {} to {}",
                parts.uplink, parts.bridge
            ))
        })?;

        let node = agent.node.get();
        let node_ips = node
            .as_ref()
            .map(|node| node.internal_ips.clone())
            .unwrap_or_default();
        let pod_mtu = match *agent.readiness.borrow() {
            Readiness::Ready { pod_mtu } => Some(pod_mtu),
            Readiness::NotReady(_) => None,
        };
        let (shared_config, interface) = (config.clone(), parts.host.clone());
        let end = Netlink::run(move |netlink| {
            let network = &shared_config.network;
            let end = HostEnd::read(netlink, &interface, &shared_config, &node_ips)?;
            if let Some(pod_mtu) = pod_mtu.filter(|_| end.link.up) {
                routing::enable_forwarding(netlink, network)?;
                end.add_routes(netlink, network, pod_mtu)?;
            }
            Ok::<_, AgentError>(end)
        });
        let end = end.await?;
        let no_address = |family| {
            waiting(format!(
                "gateway interface {} to have an {family} address",
                parts.host
            ))
        };
        let lacking = config
            .network
            .families()
            .find(|family| end.shared.iter().all(|address| address.family() != *family));
        let Some(mac) = end.link.mac.filter(|_| !end.shared.is_empty()) else {
            return lacking.map(no_address).map_or(Ok(()), Err);
        };

        // The Node has a say in which address is shared, so the first flows wait for it too.
        let demands = demands.filter(|_| node.is_some() || self.source.is_some());
        self.write_flows(config, &end, ports, demands).await?;
        ovs.change("map the gateway bridge", |rows, changes| {
            bridge::map(Some(&parts.bridge), rows, changes)
        })
        .await?;
        if node.is_some() {
            let gateway = GatewayConfig {
                mode: self.mode,
                bridge: parts.bridge.as_str().into(),
                interface_id: names::localnet_port(&parts.bridge, name),
                mac,
                addresses: end.shared,
                next_hops: end.next_hops,
                node_port: config.gateway.node_port,
                vlan_id: config.gateway.vlan_id,
                userspace: ovs.read(|rows| rows.is_userspace()),
            };
            agent.node.publish([(
                GATEWAY_CONFIG,
                Some(GatewayConfig::to_annotation(Some(&gateway))),
            )]);
        }
        // The other family works meanwhile.
        if let Some(family) = lacking.filter(|_| self.lacking != lacking) {
            agent
                .node
                .warn("GatewayAddressMissing", &no_address(family).to_string())
                .await;
        }
        self.lacking = lacking;
        Ok(())
    }

    /// Waits until the flows may need writing, and keeps the next hops known meanwhile. Cancel safe.
    pub async fn needs_pass(&mut self) {
        let Some(switch) = &mut self.switch else {
            return std::future::pending().await;
        };
        loop {
            tokio::select! {
                () = switch.disturbed() => return,
                () = sleep_until(self.next_check) => {
                    self.next_check = Instant::now() + CHECK_INTERVAL;
                    return switch.doubt();
                }
                () = sleep_until(self.next_probe) => {}
            }
            self.probe_delay = LONGEST_PROBE_DELAY.min(self.probe_delay * 2);
            self.next_probe = Instant::now() + self.probe_delay;
            if let Some((end, ..)) = &self.source {
                probe_next_hops(end.clone()).await;
            }
        }
    }

    async fn connect(&mut self, config: &Config, ovs: &Ovs) -> Result<Parts, AgentError> {
        let interface = match self
            .interface
            .take()
            .or_else(|| config.gateway.interface.clone())
        {
            Some(interface) => interface,
            None => default_interface(config)
                .await?
                .ok_or(GatewayError::NoDefaultRoute)?,
        };
        let interface = self.interface.insert(interface);
        let parts = ovs.read(|rows| Parts::around(interface, rows))?;
        self.switch.take_if(|switch| switch.name() != parts.bridge);
        let switch = self
            .switch
            .get_or_insert_with(|| Switch::new(&config.node.ovs_run_dir, &parts.bridge));

        let nic = parts.prepare(ovs, switch).await?;
        let taking_over = nic.is_some() && !self.connected_once;
        match parts.connect(config, ovs, nic).await {
            Err(cause) if taking_over => {
                info!("giving {} back: {}", parts.uplink, Report(&cause));
                parts.give_back(ovs).await?;
                return Err(GatewayError::TakeOverFailed {
                    nic: parts.uplink,
                    cause: Box::new(cause),
                }
                .into());
            }
            outcome => outcome?,
        }
        self.connected_once = true;
        Ok(parts)
    }

    async fn write_flows(
        &mut self,
        config: &Config,
        end: &HostEnd,
        ports: Ports,
        demands: Option<(u64, &Entrances)>,
    ) -> Result<(), AgentError> {
        let (Some(switch), Some(mac)) = (&mut self.switch, end.link.mac) else {
            return Ok(());
        };
        // An earlier agent's flows serve Services that this one has yet to hear of.
        if demands.is_none() && self.source.is_none() && switch.is_programmed().await? {
            return Ok(());
        }
        let (version, entrances) = demands.unzip();
        let source = Some((end.clone(), ports, version));
        if self.source != source {
            if self
                .source
                .as_ref()
                .is_none_or(|(known, known_ports, _)| (known, *known_ports) != (end, ports))
            {
                self.probe_delay = FIRST_PROBE_DELAY;
                self.next_probe = Instant::now();
            }
            let shared_ips: Vec<IpAddr> = end.shared.iter().map(|address| address.ip()).collect();
            let bridge = Bridge {
                config,
                ports,
                mac,
                shared_ips: &shared_ips,
                host_ips: &end.host_ips,
            };
            self.flows = bridge.flows(entrances.unwrap_or(&Entrances::new()));
            self.source = source;
        }
        Ok(switch.ensure(&self.flows).await?)
    }
}

/// The bridge copies the answers to the gateway router, which learns from them. It then seldom holds
/// a packet back to ask for itself, which before OVN 24.09 loses its NAT, and it follows a router
/// that changes.
async fn probe_next_hops(end: HostEnd) {
    let probes = Netlink::run(move |netlink| {
        end.next_hops
            .iter()
            .try_for_each(|hop| netlink.probe_neighbour(&end.link, *hop))
    });
    if let Err(error) = probes.await {
        debug!("{}", Report(&error));
    }
}

async fn default_interface(config: &Config) -> Result<Option<String>, AgentError> {
    let network = config.network.clone();
    Ok(Netlink::run(move |netlink| routing::default_interface(netlink, &network)).await?)
}

/// Undoes all of it. A bridge that an agent made goes, and any other becomes an ordinary switch again.
pub(in crate::node::linux) async fn dismantle(
    config: &Config,
    ovs: &Ovs,
) -> Result<(), AgentError> {
    let network = config.network.clone();
    Netlink::run(move |netlink| routing::remove_routes(netlink, &network)).await?;
    let mapped = ovs.current(bridge::mapped).await?;
    // A take-over that was interrupted has mapped nothing yet.
    let interface = match mapped.clone().or_else(|| config.gateway.interface.clone()) {
        Some(interface) => Some(interface),
        None => default_interface(config).await?,
    };
    let parts =
        interface.and_then(|interface| ovs.read(|rows| Parts::around(&interface, rows)).ok());
    if let Some(parts) = parts.filter(|parts| ovs.read(|rows| rows.bridge(&parts.bridge).is_some()))
    {
        if parts.ours {
            parts.give_back(ovs).await?;
        } else if mapped.is_some() {
            Switch::new(&config.node.ovs_run_dir, &parts.bridge)
                .replace("priority=0 actions=NORMAL")
                .await?;
        }
    }
    let unmap = ovs.change("unmap the gateway bridge", |rows, changes| {
        bridge::map(None, rows, changes);
        let Some(mapped) = &mapped else { return };
        let interfaces = [mapped.as_str(), INTEGRATION_BRIDGE]
            .into_iter()
            .filter_map(|name| rows.bridge(name));
        let localnet_port = names::localnet_port(mapped, "");
        for patch in interfaces.flat_map(|bridge| rows.interfaces_of(bridge)) {
            if patch.kind == "patch"
                && patch.name.contains(localnet_port.as_str())
                && let Some((port, _)) = rows.port(&patch.name)
            {
                changes.remove_port(port);
            }
        }
    });
    Ok(unmap.await?)
}
