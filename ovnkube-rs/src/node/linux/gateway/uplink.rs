//! Reconciles the gateway bridge: its uplink port, its flows, the host's routes through it, and the
//! Node's gateway annotation.

use std::net::IpAddr;
use std::time::Duration;

use ipnetwork::IpNetwork;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info};

use super::bridge::{self, BridgeNames};
use super::external_routes::ExposedPods;
use super::flows::{Bridge, PodDatapath, Ports};
use super::fragmenter::{self, Fragmenter};
use super::openflow::FlowTable;
use super::routing::{self, BridgeRoutes, HostEnd};
use super::{GatewayError, ServiceSnapshot, internal_bridge};
use crate::config::{Config, GatewayMode};
use crate::net::{Family, Subnet};
use crate::node::linux::host::{Readiness, waiting};
use crate::node::linux::netlink::Netlink;
use crate::node::linux::ovs::{INTEGRATION_BRIDGE, Ovs};
use crate::node::linux::{Agent, AgentError, tunnel};
use crate::objects::annotations::{GATEWAY_CONFIG, GatewayConfig};
use crate::ovn::names;
use crate::report::Report;

/// How often the flows are compared with the real table, for changes that no event announces.
const CHECK_INTERVAL: Duration = Duration::from_secs(120);
/// The next hops are probed soon after a change, and then at doubling intervals.
const FIRST_PROBE_DELAY: Duration = Duration::from_millis(250);
const LONGEST_PROBE_DELAY: Duration = Duration::from_secs(10);

type FlowInputs = (
    HostEnd,
    Ports,
    Option<u64>,
    Vec<IpAddr>,
    Option<PodDatapath>,
);

pub(super) struct Uplink {
    mode: GatewayMode,
    /// The gateway interface. It is chosen once, so that the gateway does not follow a default
    /// route that moves.
    interface: Option<String>,
    switch: Option<FlowTable>,
    connected_once: bool,
    /// The host's interface on the bridge, once there is one.
    pub host_interface: Option<String>,
    /// The addresses that came to the uplink after it was taken over, and have been reported.
    reported_addresses: Vec<IpNetwork>,
    /// An IP family that pods use but in which the bridge has no address. It has been reported.
    missing_family: Option<Family>,
    /// The inputs from which `flows` was built, including the version of the `ServiceSnapshot`.
    flow_inputs: Option<FlowInputs>,
    exposed_pods: ExposedPods,
    pod_datapath: Option<PodDatapath>,
    fragmenter: Fragmenter,
    flows: String,
    next_check: Instant,
    next_probe: Instant,
    probe_delay: Duration,
}

impl Uplink {
    pub fn new(mode: GatewayMode, agent: &Agent) -> Self {
        Self {
            mode,
            interface: None,
            switch: None,
            connected_once: false,
            host_interface: None,
            reported_addresses: Vec::new(),
            missing_family: None,
            flow_inputs: None,
            exposed_pods: ExposedPods::start(agent),
            pod_datapath: None,
            fragmenter: Fragmenter::default(),
            flows: String::new(),
            next_check: Instant::now() + CHECK_INTERVAL,
            next_probe: Instant::now(),
            probe_delay: FIRST_PROBE_DELAY,
        }
    }

    /// Runs one pass. `snapshot` is `None` until every kind has been listed.
    pub async fn reconcile(
        &mut self,
        agent: &Agent,
        snapshot: Option<&ServiceSnapshot>,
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
        let pod_datapath = routes.as_ref().map(|it| PodDatapath {
            mtu: it.pod_mtu,
            is_userspace: it.is_userspace,
        });
        let Some(bridge_names) = self.connect(agent).await? else {
            let switch = self.switch_for(config, internal_bridge::NAME);
            let gateway = internal_bridge::ensure(agent, switch, &service_ranges, routes).await?;
            self.host_interface = Some(internal_bridge::NAME.to_owned());
            publish(agent, &gateway);
            return Ok(());
        };
        self.host_interface = Some(bridge_names.host.clone());
        let ports = ovs.read(|rows| bridge_names.ports(name, rows));
        let ports = ports.ok_or_else(|| {
            waiting(format!(
                "ovs-vswitchd to add {} to {}",
                bridge_names.uplink, bridge_names.bridge
            ))
        })?;

        let node = agent.node.get();
        let node_ips = node
            .as_ref()
            .map(|node| node.internal_ips.clone())
            .unwrap_or_default();
        let (shared_config, interface) = (config.clone(), bridge_names.host.clone());
        let host_end = Netlink::run(move |netlink| {
            let host_end = HostEnd::read(netlink, &interface, &shared_config, &node_ips)?;
            if let Some(routes) = routes.filter(|_| host_end.link.up) {
                routes.ensure(netlink, &shared_config, &host_end.link, &host_end.shared)?;
            }
            Ok::<_, AgentError>(host_end)
        });
        let host_end = host_end.await?;
        let no_address = |family| {
            waiting(format!(
                "gateway interface {} to have an {family} address",
                bridge_names.host
            ))
        };
        let missing_family = config.network.families().find(|family| {
            host_end
                .shared
                .iter()
                .all(|address| address.family() != *family)
        });
        let Some(mac) = host_end.link.mac.filter(|_| !host_end.shared.is_empty()) else {
            return missing_family.map(no_address).map_or(Ok(()), Err);
        };

        self.follow_pod_datapath(pod_datapath, &host_end, ovs);

        // The shared address depends on the Node's addresses, so the first flows wait for the Node
        // too.
        let snapshot = snapshot.filter(|_| node.is_some() || self.flow_inputs.is_some());
        self.write_flows(config, &host_end, ports, snapshot, &service_ranges)
            .await?;
        ovs.change("map the gateway bridge", |rows, changes| {
            bridge::map(Some(&bridge_names.bridge), rows, changes);
            changes.remove_bridge(rows, internal_bridge::NAME);
        })
        .await?;
        if node.is_some() {
            let gateway = GatewayConfig {
                mode: self.mode,
                bridge: bridge_names.bridge.as_str().into(),
                interface_id: names::localnet_port(&bridge_names.bridge, name),
                mac,
                addresses: host_end.shared,
                next_hops: host_end.next_hops,
                node_port: config.gateway.node_port,
                vlan_id: config.gateway.vlan_id,
                userspace: ovs.read(|rows| rows.is_userspace()),
            };
            publish(agent, &gateway);
        }
        // This is only a warning, because the other family still works.
        if let Some(family) = missing_family.filter(|_| self.missing_family != missing_family) {
            agent
                .node
                .warn("GatewayAddressMissing", &no_address(family).to_string())
                .await;
        }
        self.missing_family = missing_family;
        Ok(())
    }

    /// Waits until the flows may need writing, and probes the next hops meanwhile. Cancel safe.
    pub async fn changed(&mut self) {
        let Some(switch) = &mut self.switch else {
            return std::future::pending().await;
        };
        loop {
            tokio::select! {
                () = switch.flows_lost() => return,
                () = self.exposed_pods.changed() => return,
                () = sleep_until(self.next_check) => {
                    self.next_check = Instant::now() + CHECK_INTERVAL;
                    return switch.invalidate();
                }
                () = sleep_until(self.next_probe) => {}
            }
            self.probe_delay = LONGEST_PROBE_DELAY.min(self.probe_delay * 2);
            self.next_probe = Instant::now() + self.probe_delay;
            if let Some((host_end, ..)) = &self.flow_inputs {
                probe_next_hops(host_end.clone()).await;
            }
        }
    }

    /// In local mode the host fragments. `found` is `None` while the pod MTU is not known.
    fn follow_pod_datapath(&mut self, found: Option<PodDatapath>, host_end: &HostEnd, ovs: &Ovs) {
        let has_ipv4 = host_end.shared.iter().any(IpNetwork::is_ipv4);
        let is_needed = self.mode == GatewayMode::Shared && has_ipv4;
        self.pod_datapath = found.or(self.pod_datapath).filter(|_| is_needed);
        let settings = self.pod_datapath.map(|pods| fragmenter::Settings {
            link: host_end.link.index,
            link_mtu: host_end.link.mtu,
            pod_mtu: pods.mtu,
            peers: ovs.read(tunnel::peers),
        });
        self.fragmenter.ensure(settings);
    }

    fn switch_for(&mut self, config: &Config, bridge: &str) -> &mut FlowTable {
        self.switch.take_if(|switch| switch.name() != bridge);
        (self.switch).get_or_insert_with(|| FlowTable::new(&config.node.ovs_run_dir, bridge))
    }

    /// Finds the node's bridge with an uplink. In shared mode it may be one that must still be
    /// created.
    async fn find_bridge(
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
        let names_for =
            |interface: &str| ovs.read(|rows| BridgeNames::for_interface(interface, rows));
        let exists = |bridge_names: &BridgeNames| {
            ovs.read(|rows| rows.bridge(&bridge_names.bridge).is_some())
        };
        if !is_local {
            let interface = self
                .interface
                .insert(interface.ok_or(GatewayError::NoDefaultRoute)?);
            return Ok(Some(names_for(interface)?));
        }
        // At boot the default route may appear after the agent starts, so also try the bridge that
        // `ovn-bridge-mappings` already names.
        let earlier =
            mapped.filter(|it| it != internal_bridge::NAME && config.gateway.interface.is_none());
        for interface in interface.into_iter().chain(earlier) {
            if let Some(bridge_names) = Some(names_for(&interface)?).filter(exists) {
                self.interface = Some(interface);
                return Ok(Some(bridge_names));
            }
        }
        Ok(None)
    }

    /// Finds or creates the gateway bridge, and moves the NIC's addresses to it. Returns `None` in
    /// local mode on a node that has no bridge with an uplink.
    async fn connect(&mut self, agent: &Agent) -> Result<Option<BridgeNames>, AgentError> {
        let Agent { config, ovs, .. } = agent;
        let Some(bridge_names) = self.find_bridge(agent).await? else {
            return Ok(None);
        };
        let addresses = bridge_names.nic_addresses(ovs).await?;
        if let Some(nic) = addresses.nic.clone().filter(|_| addresses.is_before_move) {
            // The NIC has all the addresses, as after a reboot. Local mode can then leave it alone,
            // unless the userspace datapath needs the tunnel address on a bridge.
            let needs_no_bridge =
                self.mode == GatewayMode::Local && !ovs.read(|rows| rows.is_userspace());
            if needs_no_bridge && bridge_names.ours {
                bridge_names.restore_nic(ovs).await?;
                self.interface = None;
                return Ok(None);
            }
            if let Err(refusal) = bridge_names.ensure_unmanaged(nic).await {
                bridge_names.restore_nic(ovs).await?;
                return Err(refusal);
            }
        }
        for address in addresses
            .added_later
            .iter()
            .filter(|it| !self.reported_addresses.contains(it))
        {
            let BridgeNames { uplink, host, .. } = &bridge_names;
            let message = format!(
                "{address} cannot be reached on {uplink}, which is a port of the gateway bridge; \
                 have its owner put it on {host}"
            );
            agent.node.warn("AddressOnUplink", &message).await;
        }
        self.reported_addresses.clone_from(&addresses.added_later);

        let switch = self.switch_for(config, &bridge_names.bridge);
        bridge_names
            .prepare(ovs, switch, addresses.nic.as_ref())
            .await?;
        let taking_over = addresses.nic.is_some() && !self.connected_once;
        match bridge_names.connect(config, ovs, addresses).await {
            Err(cause) if taking_over => {
                info!("giving {} back: {}", bridge_names.uplink, Report(&cause));
                bridge_names.restore_nic(ovs).await?;
                return Err(GatewayError::TakeOverFailed {
                    nic: bridge_names.uplink,
                    cause: Box::new(cause),
                }
                .into());
            }
            outcome => outcome?,
        }
        self.connected_once = true;
        Ok(Some(bridge_names))
    }

    async fn write_flows(
        &mut self,
        config: &Config,
        host_end: &HostEnd,
        ports: Ports,
        snapshot: Option<&ServiceSnapshot>,
        service_ranges: &[IpNetwork],
    ) -> Result<(), AgentError> {
        let (Some(switch), Some(mac)) = (&mut self.switch, host_end.link.mac) else {
            return Ok(());
        };
        // Keep the previous agent's flows until Services and exposed pods are listed, since they may
        // serve some not known yet.
        let exposed_pods = self.exposed_pods.addresses();
        let is_listed = snapshot.is_some() && exposed_pods.is_some();
        if !is_listed && self.flow_inputs.is_none() && switch.is_programmed().await? {
            return Ok(());
        }
        let (version, exposed_pods) = (
            snapshot.map(|it| it.version),
            exposed_pods.unwrap_or_default(),
        );
        let flow_inputs = Some((
            host_end.clone(),
            ports,
            version,
            exposed_pods.clone(),
            self.pod_datapath,
        ));
        if self.flow_inputs != flow_inputs {
            if self
                .flow_inputs
                .as_ref()
                .is_none_or(|(known, known_ports, ..)| (known, *known_ports) != (host_end, ports))
            {
                self.probe_delay = FIRST_PROBE_DELAY;
                self.next_probe = Instant::now();
            }
            let bridge = Bridge {
                config,
                ports,
                mac,
                end: host_end,
                service_ranges,
                exposed_pods: &exposed_pods,
                pod_datapath: self.pod_datapath,
            };
            let nothing = ServiceSnapshot::default();
            let ServiceSnapshot {
                service_rules,
                relays,
                ..
            } = snapshot.unwrap_or(&nothing);
            self.flows = bridge.flows(service_rules, relays);
            self.flow_inputs = flow_inputs;
        }
        Ok(switch.ensure(&self.flows).await?)
    }
}

fn publish(agent: &Agent, gateway: &GatewayConfig) {
    let annotation = GatewayConfig::to_annotation(Some(gateway));
    agent.node.publish([(GATEWAY_CONFIG, Some(annotation))]);
}

/// Sends ARP or ND for the next hops. The bridge copies the replies to the gateway router, which
/// therefore learns a changed MAC and seldom has to buffer a packet for its own lookup. Before OVN
/// 24.09 a buffered packet loses its NAT.
async fn probe_next_hops(host_end: HostEnd) {
    let probes = Netlink::run(move |netlink| {
        host_end
            .next_hops
            .iter()
            .try_for_each(|hop| netlink.probe_neighbour(&host_end.link, *hop))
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
pub(in crate::node::linux) async fn remove_gateway(
    config: &Config,
    ovs: &Ovs,
) -> Result<(), AgentError> {
    let network = config.network.clone();
    Netlink::run(move |netlink| routing::remove_routes(netlink, &network)).await?;
    let mapped = ovs.current(bridge::mapped).await?;
    // If a take-over was interrupted, `ovn-bridge-mappings` names no bridge yet, so fall back to
    // the gateway interface.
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
    let bridge_names = interface.and_then(|interface| {
        ovs.read(|rows| BridgeNames::for_interface(&interface, rows))
            .ok()
    });
    if let Some(bridge_names) = bridge_names
        .filter(|bridge_names| ovs.read(|rows| rows.bridge(&bridge_names.bridge).is_some()))
    {
        if bridge_names.ours {
            bridge_names.restore_nic(ovs).await?;
        } else if with_uplink.is_some() {
            FlowTable::new(&config.node.ovs_run_dir, &bridge_names.bridge)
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
