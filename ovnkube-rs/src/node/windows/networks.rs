//! Creates the overlay networks, and restores the host routes that Windows drops when it does so.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use tracing::{info, warn};

use super::adapter::{Adapter, Route};
use super::stored::StateFile;
use super::{ActionContext, AgentError, hcn};
use crate::config::Config;
use crate::node::windows_plan::Overlay;
use crate::node::windows_plan::network::{self, BASE, OVERLAY};
use crate::node::windows_plan::schema::{Guid, Network};

/// Outer Ethernet, IPv4, UDP and VXLAN headers.
const VXLAN_OVERHEAD: u32 = 50;

pub(super) struct Networks {
    port: u16,
    /// The host's routes, by the address of their adapter. They are saved to disk because routes
    /// added through the IP Helper API are lost at a reboot.
    routes: StateFile<BTreeMap<IpAddr, Vec<Route>>>,
    must_restore_routes: bool,
}

impl Networks {
    pub fn new(config: &Config) -> Self {
        Self {
            port: config.hybrid.vxlan_port,
            routes: StateFile::load(config, "host-routes.json"),
            must_restore_routes: true,
        }
    }

    /// Returns the overlay network as Windows shows it.
    pub fn ensure(
        &mut self,
        subnet: IpNetwork,
        address: IpAddr,
    ) -> Result<(Overlay, Network), AgentError> {
        let port = self.port;
        let made = (self.ensure_one(address, |adapter| network::base(adapter, port)))
            .and_then(|_| self.ensure_one(address, |it| network::overlay(subnet, it, port)));
        // Even a failed creation may have moved the address to a virtual adapter, which drops its
        // routes.
        self.restore_routes(address);
        let (id, network) = made?;
        let adapter = adapter(address)?;
        let overlay = Overlay {
            id,
            subnet,
            address,
            host_mac: adapter.mac,
            pod_mtu: adapter.mtu.saturating_sub(VXLAN_OVERHEAD),
        };
        Ok((overlay, network))
    }

    /// Deletes both networks.
    pub fn remove(&mut self) -> Result<(), AgentError> {
        for name in [OVERLAY, BASE] {
            if let Some((id, _)) = find(name)? {
                hcn::delete::<Network>(id)?;
            }
        }
        let addresses: Vec<_> = self.routes.get().keys().copied().collect();
        for address in addresses {
            self.restore_routes(address);
        }
        Ok(())
    }

    fn ensure_one(
        &mut self,
        address: IpAddr,
        plan: impl Fn(&str) -> Network,
    ) -> Result<(Guid, Network), AgentError> {
        let before = adapter(address)?;
        let wanted = plan(&before.name);
        let name = &wanted.name;
        let found = match find(name)? {
            Some((id, actual)) if network::is_compatible(&actual, &wanted) => {
                return Ok((id, actual));
            }
            found => found,
        };
        self.save_routes(address, &before)?;
        if let Some((id, _)) = found {
            warn!("network {name} has another type, subnet or VXLAN port, and is replaced");
            hcn::delete::<Network>(id)?;
        }
        info!("creating network {name}, which may cut this host off for up to a minute");
        // Deleting the last network gives the address back to the physical adapter.
        let id = hcn::create(&plan(&adapter(address)?.name))?;
        let made = hcn::get(id)?.map(|network| (id, network));
        made.ok_or_else(|| AgentError::Waiting(format!("network {name} to appear")))
    }

    fn save_routes(&mut self, address: IpAddr, adapter: &Adapter) -> Result<(), AgentError> {
        let mut routes = routes_of(adapter)?;
        if self.must_restore_routes {
            routes.extend(self.lost_routes(address, &routes));
        }
        self.routes.set([(address, routes)].into())?;
        self.must_restore_routes = true;
        Ok(())
    }

    fn lost_routes(&self, address: IpAddr, present: &[Route]) -> Vec<Route> {
        let saved = self.routes.get().get(&address).into_iter().flatten();
        let is_missing =
            |route: &Route| !(present.iter()).any(|it| it.destination == route.destination);
        saved.copied().filter(is_missing).collect()
    }

    /// A route that cannot be added is tried again in the next pass, and stops nothing else.
    fn restore_routes(&mut self, address: IpAddr) {
        if !self.must_restore_routes {
            return;
        }
        let Ok((present, adapter)) = adapter(address).and_then(|it| Ok((routes_of(&it)?, it)))
        else {
            return;
        };
        self.must_restore_routes = false;
        for route in self.lost_routes(address, &present) {
            let (destination, name) = (route.destination, &adapter.name);
            match adapter.add_route(&route) {
                Ok(()) => info!("restored the route to {destination} on {name}"),
                Err(error) => {
                    warn!("cannot restore the route to {destination} on {name}: {error}");
                    self.must_restore_routes = true;
                }
            }
        }
    }
}

pub(super) fn find(name: &str) -> Result<Option<(Guid, Network)>, AgentError> {
    for id in hcn::ids::<Network>()? {
        match hcn::get::<Network>(id) {
            Ok(Some(network)) if network.name == name => return Ok(Some((id, network))),
            Err(error) if !error.is_unreadable() => return Err(error.into()),
            _ => {}
        }
    }
    Ok(None)
}

fn adapter(address: IpAddr) -> Result<Adapter, AgentError> {
    let none = || io::Error::other("no adapter has it; check kubelet's --node-ip");
    (Adapter::with_address(address).and_then(|adapter| adapter.ok_or_else(none)))
        .attempt(|| format!("use the Node's InternalIP {address}"))
}

fn routes_of(adapter: &Adapter) -> Result<Vec<Route>, AgentError> {
    (adapter.routes()).attempt(|| format!("list the routes of {}", adapter.name))
}
