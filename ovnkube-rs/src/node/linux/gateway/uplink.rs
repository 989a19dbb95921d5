//! Reconciles the node's uplink: the bridge, its flows, the routes, and the Node's gateway
//! annotation.

use std::time::Duration;

use ipnetwork::IpNetwork;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info};

use super::bridge::{self, BridgeNames};
use super::flows::{Bridge, Ports};
use super::openflow::Switch;
use super::routing::{self, BridgeRoutes, HostEnd};
use super::{GatewayError, ServiceSnapshot, internal_bridge};
use crate::config::{Config, GatewayMode};
use crate::net::{Family, Subnet};
use crate::node::linux::host::{Readiness, waiting};
use crate::node::linux::netlink::Netlink;
use crate::node::linux::ovs::{INTEGRATION_BRIDGE, Ovs};
use crate::node::linux::{Agent, AgentError};
use crate::objects::annotations::{GATEWAY_CONFIG, GatewayConfig};
use crate::ovn::names;
use crate::report::Report;

/// How often the flows are compared with the real table, for changes that no event announces.
const CHECK_INTERVAL: Duration = Duration::from_secs(120);
/// The next hops are probed soon after a change, and then ever less often.
const FIRST_PROBE_DELAY: Duration = Duration::from_millis(250);
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(10);

pub(super) struct Uplink {
    mode: GatewayMode,
    /// The interface is chosen once, so that the gateway stays put if the default route moves.
    interface: Option<String>,
    switch: Option<Switch>,
    connected_once: bool,
    /// The host's interface on the bridge, once there is one.
    pub host_interface: Option<String>,
    /// The addresses that came to the uplink after it was taken over, and have been reported.
    reported: Vec<IpNetwork>,
    /// A family of the pods in which the bridge has no address.
    lacking: Option<Family>,
    /// The inputs from which `flows` was built, including the version of the `ServiceSnapshot`.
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
            host_interface: None,
            reported: Vec::new(),
            lacking: None,
            source: None,
            flows: String::new(),
            next_check: Instant::now() + CHECK_INTERVAL,
            next_probe: Instant::now(),
            probe_delay: FIRST_PROBE_DELAY,
        }
    }

    /// `served` is `None` until every kind has been listed.
    pub async fn reconcile(
        &mut self,
        agent: &Agent,
        served: Option<&ServiceSnapshot>,
        (service_ranges, has_all_ranges): (Vec<IpNetwork>, bool),
    ) -> Result<(), AgentError> {
        let Agent {
            name, config, ovs, ..
        } = agent;
        if !ovs.is_connected() || ovs.read(|rows| rows.root().is_none()) {
            return Err(waiting("Open vSwitch to make the gateway in"));
        }
        let routes = match *agent.readiness.borrow() {
            Readiness::Ready { pod_mtu } => Some(BridgeRoutes {
                service_ranges: service_ranges.clone(),
                has_all_ranges,
                pod_mtu,
                is_userspace: ovs.read(|rows| rows.is_userspace()),
            }),
            Readiness::NotReady(_) => None,
        };
        let Some(parts) = self.connect(agent).await? else {
            let switch = self.switch_for(config, internal_bridge::NAME);
            let gateway = internal_bridge::ensure(agent, switch, &service_ranges, routes).await?;
            self.host_interface = Some(internal_bridge::NAME.to_owned());
            publish(agent, &gateway);
            return Ok(());
        };
        self.host_interface = Some(parts.host.clone());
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
        let (shared_config, interface) = (config.clone(), parts.host.clone());
        let end = Netlink::run(move |netlink| {
            let end = HostEnd::read(netlink, &interface, &shared_config, &node_ips)?;
            if let Some(routes) = routes.filter(|_| end.link.up) {
                routes.ensure(netlink, &shared_config, &end.link, &end.shared)?;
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

        // The shared address depends on the Node's addresses, so the first flows wait for the Node
        // too.
        let served = served.filter(|_| node.is_some() || self.source.is_some());
        self.write_flows(config, &end, ports, served, &service_ranges)
            .await?;
        ovs.change("map the gateway bridge", |rows, changes| {
            bridge::map(Some(&parts.bridge), rows, changes);
            changes.remove_bridge(rows, internal_bridge::NAME);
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
            publish(agent, &gateway);
        }
        // This is only a warning, because the other family still works.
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
    pub async fn changed(&mut self) {
        let Some(switch) = &mut self.switch else {
            return std::future::pending().await;
        };
        loop {
            tokio::select! {
                () = switch.disturbed() => return,
                () = sleep_until(self.next_check) => {
                    self.next_check = Instant::now() + CHECK_INTERVAL;
                    return switch.invalidate();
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

    fn switch_for(&mut self, config: &Config, bridge: &str) -> &mut Switch {
        self.switch.take_if(|switch| switch.name() != bridge);
        (self.switch).get_or_insert_with(|| Switch::new(&config.node.ovs_run_dir, bridge))
    }

    /// The bridge with an uplink that the node has, or in shared mode is to get.
    async fn find_parts(
        &mut self,
        Agent { config, ovs, .. }: &Agent,
    ) -> Result<Option<BridgeNames>, AgentError> {
        let (is_local, mapped) = (self.mode == GatewayMode::Local, ovs.read(bridge::mapped));
        let mut interface = (self.interface.clone()).or_else(|| config.gateway.interface.clone());
        if interface.is_none() && is_local && mapped.as_deref() == Some(internal_bridge::NAME) {
            return Ok(None);
        } else if interface.is_none() {
            interface = default_interface(config).await?;
        }
        let parts = |interface: &str| ovs.read(|rows| BridgeNames::around(interface, rows));
        let exists = |parts: &BridgeNames| ovs.read(|rows| rows.bridge(&parts.bridge).is_some());
        if !is_local {
            let interface = self
                .interface
                .insert(interface.ok_or(GatewayError::NoDefaultRoute)?);
            return Ok(Some(parts(interface)?));
        }
        // At boot the default route may come later than the agent.
        let earlier =
            mapped.filter(|it| it != internal_bridge::NAME && config.gateway.interface.is_none());
        for interface in interface.into_iter().chain(earlier) {
            if let Some(parts) = Some(parts(&interface)?).filter(exists) {
                self.interface = Some(interface);
                return Ok(Some(parts));
            }
        }
        Ok(None)
    }

    /// `None` in local mode on a node that has no bridge with an uplink.
    async fn connect(&mut self, agent: &Agent) -> Result<Option<BridgeNames>, AgentError> {
        let Agent { config, ovs, .. } = agent;
        let Some(parts) = self.find_parts(agent).await? else {
            return Ok(None);
        };
        let addresses = parts.nic_addresses(ovs).await?;
        if let Some(nic) = addresses.nic.clone().filter(|_| addresses.is_untouched) {
            // A boot has given the NIC its addresses back. Only the userspace datapath's tunnels
            // still need them on a bridge.
            let can_do_without =
                self.mode == GatewayMode::Local && !ovs.read(|rows| rows.is_userspace());
            if can_do_without && parts.ours {
                parts.restore_nic(ovs).await?;
                self.interface = None;
                return Ok(None);
            }
            if let Err(refusal) = parts.ensure_unmanaged(nic).await {
                parts.restore_nic(ovs).await?;
                return Err(refusal);
            }
        }
        for later in addresses
            .later
            .iter()
            .filter(|it| !self.reported.contains(it))
        {
            let BridgeNames { uplink, host, .. } = &parts;
            let message = format!(
                "{later} cannot be reached on {uplink}, which is a port of the gateway bridge; \
                 have its owner put it on {host}"
            );
            agent.node.warn("AddressOnUplink", &message).await;
        }
        self.reported.clone_from(&addresses.later);

        let switch = self.switch_for(config, &parts.bridge);
        parts.prepare(ovs, switch, addresses.nic.as_ref()).await?;
        let taking_over = addresses.nic.is_some() && !self.connected_once;
        match parts.connect(config, ovs, addresses).await {
            Err(cause) if taking_over => {
                info!("giving {} back: {}", parts.uplink, Report(&cause));
                parts.restore_nic(ovs).await?;
                return Err(GatewayError::TakeOverFailed {
                    nic: parts.uplink,
                    cause: Box::new(cause),
                }
                .into());
            }
            outcome => outcome?,
        }
        self.connected_once = true;
        Ok(Some(parts))
    }

    async fn write_flows(
        &mut self,
        config: &Config,
        end: &HostEnd,
        ports: Ports,
        served: Option<&ServiceSnapshot>,
        service_ranges: &[IpNetwork],
    ) -> Result<(), AgentError> {
        let (Some(switch), Some(mac)) = (&mut self.switch, end.link.mac) else {
            return Ok(());
        };
        // Keep the previous agent's flows until Services are listed, since they may serve some not
        // known yet.
        if served.is_none() && self.source.is_none() && switch.is_programmed().await? {
            return Ok(());
        }
        let source = Some((end.clone(), ports, served.map(|it| it.version)));
        if self.source != source {
            if self
                .source
                .as_ref()
                .is_none_or(|(known, known_ports, _)| (known, *known_ports) != (end, ports))
            {
                self.probe_delay = FIRST_PROBE_DELAY;
                self.next_probe = Instant::now();
            }
            let bridge = Bridge {
                config,
                ports,
                mac,
                end,
                service_ranges,
            };
            let nothing = ServiceSnapshot::default();
            let ServiceSnapshot {
                service_rules,
                relays,
                ..
            } = served.unwrap_or(&nothing);
            self.flows = bridge.flows(service_rules, relays);
            self.source = source;
        }
        Ok(switch.ensure(&self.flows).await?)
    }
}

fn publish(agent: &Agent, gateway: &GatewayConfig) {
    let annotation = GatewayConfig::to_annotation(Some(gateway));
    agent.node.publish([(GATEWAY_CONFIG, Some(annotation))]);
}

/// Sends ARP or ND for the next hops. The bridge copies the replies to the gateway router, which so
/// follows a changed next hop and seldom has to buffer a packet for its own lookup. Before OVN
/// 24.09 a buffered packet loses its NAT.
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

/// Removes the gateway. A bridge that an agent created is deleted, and any other becomes an
/// ordinary switch again.
pub(in crate::node::linux) async fn dismantle(
    config: &Config,
    ovs: &Ovs,
) -> Result<(), AgentError> {
    let network = config.network.clone();
    Netlink::run(move |netlink| routing::remove_routes(netlink, &network)).await?;
    let mapped = ovs.current(bridge::mapped).await?;
    // A take-over that was interrupted has mapped nothing yet.
    let with_uplink = mapped
        .clone()
        .filter(|bridge| bridge != internal_bridge::NAME);
    let interface = match with_uplink
        .clone()
        .or_else(|| config.gateway.interface.clone())
    {
        Some(interface) => Some(interface),
        None => default_interface(config).await?,
    };
    let parts =
        interface.and_then(|interface| ovs.read(|rows| BridgeNames::around(&interface, rows)).ok());
    if let Some(parts) = parts.filter(|parts| ovs.read(|rows| rows.bridge(&parts.bridge).is_some()))
    {
        if parts.ours {
            parts.restore_nic(ovs).await?;
        } else if with_uplink.is_some() {
            Switch::new(&config.node.ovs_run_dir, &parts.bridge)
                .replace("priority=0 actions=NORMAL")
                .await?;
        }
    }
    let unmap = ovs.change("unmap the gateway bridge", |rows, changes| {
        bridge::map(None, rows, changes);
        changes.remove_bridge(rows, internal_bridge::NAME);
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
