//! The node's side of the gateway and of Services: the bridge and its flows, the host's routes and
//! rules, host ports and health checks.
//!
//! As in `host`, any change leads to one more pass, and a pass that finds everything right writes
//! nothing. The bridge needs no API server, which may be reachable only through it.

mod bridge;
mod flows;
mod health;
mod internal_bridge;
mod managers;
mod openflow;
mod relays;
mod routing;
mod rules;
mod service_cidr;
mod service_rules;
mod service_state;
mod stale_flows;
#[cfg(test)]
mod tests;
mod transfer;
mod uplink;
mod userspace_conntrack;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ipnetwork::IpNetwork;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;
use tracing::warn;

use self::health::HealthServers;
pub(super) use self::openflow::Switch;
use self::relays::Relays;
use self::service_rules::{ServiceRules, UdpBackends};
use self::service_state::{ServiceCache, ServiceWatcher};
use self::uplink::Uplink;
pub(super) use self::uplink::dismantle;
use super::firewall::AllowedForwarding;
use super::netlink::{Netlink, set_sysctl};
use super::nftables::{Content, Table};
use super::retry::Retry;
use super::{Agent, AgentError, management};
use crate::config::Config;
use crate::net::Protocol;
use crate::node::proxy_health::ProxyHealth;
use crate::node::spawn;
use crate::objects::warning::Warning;
use crate::report::Report;

pub(super) const NFT_TABLE: &str = "ovnkube-rs-gateway";
/// The least time between passes, so that one pass handles a burst of changes.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub(crate) enum GatewayError {
    #[error(
        "the host has no default route with one next hop to find the gateway interface by; give --gateway-interface"
    )]
    NoDefaultRoute,
    #[error(
        "gateway interface {0} is not Ethernet, or is a port of a bond, bridge or VRF; give --gateway-interface another"
    )]
    NotPlain(String),
    #[error(
        "bridge {bridge} has another use, so it cannot be the gateway for {interface}; make a bridge, and give it as --gateway-interface"
    )]
    BridgeInUse { bridge: String, interface: String },
    #[error(
        "bridge {bridge} has {candidates} ports that could be its uplink; name one with `ovs-vsctl br-set-external-id {bridge} bridge-uplink PORT`"
    )]
    NoUplink { bridge: String, candidates: usize },
    #[error(
        "not taking over {nic}, since {conflict}; use --gateway-mode=local, which leaves it alone, or make an OVS bridge for it in the host's network configuration, as docs/gateway.md shows"
    )]
    Managed { nic: String, conflict: String },
    #[error("Open vSwitch cannot use {nic}: {cause}")]
    Refused { nic: String, cause: String },
    #[error("cannot take over {nic}, which has its addresses and routes back")]
    TakeOverFailed {
        nic: String,
        #[source]
        cause: Box<AgentError>,
    },
}

/// What this node must serve, as of one version of the `ServiceCache`.
#[derive(Default)]
struct ServiceSnapshot {
    version: u64,
    service_rules: ServiceRules,
    relays: Relays,
    udp_backends: UdpBackends,
    service_ranges: Vec<IpNetwork>,
}

impl ServiceSnapshot {
    fn new(known: &ServiceCache, config: &Config) -> Self {
        let service_rules = known.service_rules();
        Self {
            version: known.version,
            relays: Relays::new(config, &service_rules),
            service_rules,
            udp_backends: known.udp_backends(),
            service_ranges: known.service_ranges().0,
        }
    }
}

struct Gateway {
    agent: Agent,
    watcher: ServiceWatcher,
    /// `None` on a node without a gateway, which still has host ports.
    uplink: Option<Uplink>,
    table: Table,
    health: HealthServers,
    /// `None` until everything has been listed.
    served: Option<Arc<ServiceSnapshot>>,
    rules: Content,
    /// The snapshot that was last sent to the task that deletes stale conntrack entries.
    swept: Option<Arc<ServiceSnapshot>>,
    sweep: mpsc::UnboundedSender<(Arc<ServiceSnapshot>, stale_flows::Changes)>,
    openings: watch::Sender<Option<AllowedForwarding>>,
    warned: HashSet<Warning>,
}

/// Reconciles the gateway. It returns only if a NIC could not be moved into the bridge, because
/// each retry would cut the host off again.
pub(super) async fn keep(
    agent: Agent,
    proxy_health: ProxyHealth,
    openings: watch::Sender<Option<AllowedForwarding>>,
) -> Result<(), AgentError> {
    let mut kernel = Netlink::notifications()?;
    let (sweep, updates) = mpsc::unbounded_channel();
    let _sweeping = spawn(stale_flows::sweep(agent.clone(), updates));
    let mut gateway = Gateway {
        watcher: ServiceWatcher::start(&agent),
        uplink: agent.config.gateway.mode.map(Uplink::new),
        table: Table::new("inet", NFT_TABLE)?,
        health: HealthServers::new(proxy_health.clone()),
        served: None,
        rules: Content::default(),
        swept: None,
        sweep,
        openings,
        warned: HashSet::new(),
        agent,
    };
    let mut retry = Retry::new("GatewaySetupFailed");
    loop {
        proxy_health.update_begins();
        match gateway
            .pass()
            .await
            .inspect(|_| proxy_health.update_succeeded())
        {
            Ok(Outcome::Done) => retry.succeeded(),
            Ok(Outcome::PortInUse) => retry.schedule(),
            Err(
                error @ AgentError::Gateway(
                    GatewayError::TakeOverFailed { .. } | GatewayError::Managed { .. },
                ),
            ) => {
                let message = Report(&error).to_string();
                gateway
                    .agent
                    .node
                    .warn("GatewaySetupFailed", &message)
                    .await;
                return Err(error);
            }
            Err(error) => retry.failed(&error, &gateway.agent.node).await,
        }
        sleep(PAUSE).await;
        let uplink_needs_pass = async {
            match &mut gateway.uplink {
                Some(uplink) => uplink.needs_pass().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = gateway.agent.node.changed() => {}
            () = gateway.agent.ovs.changed() => {}
            () = crate::node::changed(&mut gateway.agent.readiness) => {}
            () = gateway.watcher.changed() => {}
            () = kernel.changed() => {}
            () = gateway.table.touched() => {}
            () = uplink_needs_pass => {}
            () = retry.due() => {}
        }
    }
}

enum Outcome {
    Done,
    /// A health check's port is taken. No event says when it is free, so the pass is retried.
    PortInUse,
}

impl Gateway {
    /// Trouble with the bridge does not hold up the host's rules, nor the other way round.
    async fn pass(&mut self) -> Result<Outcome, AgentError> {
        self.watcher.apply_pending();
        let (known, config) = (&self.watcher.known, &self.agent.config);
        if known.is_complete() && self.served.as_ref().map(|it| it.version) != Some(known.version) {
            let served = ServiceSnapshot::new(known, config);
            self.rules = rules::table(config, &served.service_rules, &served.relays);
            self.served = Some(Arc::new(served));
        }
        let ranges = known.service_ranges();
        // A health check needs no rule, so it does not wait for one.
        let outcome = match self.served {
            Some(_) => self.serve_health_checks().await,
            None => Outcome::Done,
        };
        let bridge = match &mut self.uplink {
            Some(uplink) => {
                uplink
                    .pass(&self.agent, self.served.as_deref(), ranges)
                    .await
            }
            None => Ok(()),
        };
        let Some(served) = self.served.clone() else {
            return bridge.map(|()| outcome);
        };
        let rules = self.write_rules(&served.service_rules).await;
        bridge.and(rules)?;
        self.open_firewall(&served);
        self.sweep_stale_flows(served);
        Ok(outcome)
    }

    fn open_firewall(&self, served: &ServiceSnapshot) {
        let network = &self.agent.config.network;
        let masquerade = network.families().map(|family| network.masquerade[family]);
        let ranges = served
            .service_ranges
            .iter()
            .copied()
            .chain(masquerade)
            .collect();
        let interface = self
            .uplink
            .as_ref()
            .and_then(|it| it.host_interface.clone());
        let wanted = Some(AllowedForwarding {
            gateway: interface.map(|interface| (interface, ranges)),
        });
        (self.openings)
            .send_if_modified(|openings| std::mem::replace(openings, wanted) != *openings);
    }

    fn sweep_stale_flows(&mut self, served: Arc<ServiceSnapshot>) {
        if self
            .swept
            .as_ref()
            .is_some_and(|it| it.version == served.version)
        {
            return;
        }
        let mut changes = self.watcher.known.take_udp_changes();
        if let Some(before) = self.swept.replace(served.clone()) {
            let (old, new) = (&before.service_rules, &served.service_rules);
            let frontends = old
                .keys()
                .chain(new.keys())
                .filter(|it| it.protocol == Protocol::Udp);
            // A changed rule can send a flow to another OVN address before OVN has programmed that
            // address.
            changes.extend(
                frontends
                    .filter(|it| old.get(it) != new.get(it))
                    .map(|it| (*it, true)),
            );
        }
        // Sending cannot fail, because the receiving task lives as long as this one.
        let _ = self.sweep.send((served, changes));
    }

    async fn write_rules(&mut self, service_rules: &ServiceRules) -> Result<(), AgentError> {
        let loopback = rules::serves_loopback(service_rules);
        let path = format!("ipv4/conf/{}/route_localnet", management::NAME);
        let allow_loopback = |value| match set_sysctl(&path, value) {
            // The management port does not exist yet. Its creation triggers another pass.
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        };
        // `route_localnet` may be on only while the rules that protect the host's loopback exist.
        if !loopback {
            allow_loopback("0")?;
        }
        self.table.ensure(&self.rules).await?;
        if loopback {
            allow_loopback("1")?;
        }
        if self.uplink.is_none() && !service_rules.is_empty() {
            let config = self.agent.config.clone();
            Netlink::run(move |netlink| routing::enable_forwarding(netlink, &config.network))
                .await?;
        }
        Ok(())
    }

    async fn serve_health_checks(&mut self) -> Outcome {
        let known = &self.watcher.known;
        let failures = self.health.update(known.health_checks());
        let outcome = if failures.is_empty() {
            Outcome::Done
        } else {
            Outcome::PortInUse
        };
        let warnings = failures.into_iter().filter_map(|(key, port, error)| {
            let message = format!(
                "node {} cannot answer healthCheckNodePort {port}: {error}",
                self.agent.name
            );
            Some(Warning::about(
                known.service(key)?,
                "HealthCheckPortUnavailable",
                message,
            ))
        });
        let warnings: HashSet<_> = warnings.chain(known.pod_warnings()).collect();
        for warning in warnings.difference(&self.warned) {
            warn!("{warning}");
            crate::node::publish(&self.agent.api, warning.clone()).await;
        }
        self.warned = warnings;
        outcome
    }
}
