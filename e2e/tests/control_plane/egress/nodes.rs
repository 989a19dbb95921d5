//! Nodes whose InternalIPs are on loopback, so that a test decides what becomes of a probe.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use ovnkube_e2e::objects::{self, With};
use ovnkube_e2e::{ControlPlane, ReservedPort};
use serde_json::{Value, json};
use socket2::{Domain, SockFilter, Socket, Type};

/// A socket filter's instruction to keep no byte of a packet.
const DROP_ALL: SockFilter = SockFilter::new(0x06, 0, 0, 0);

fn internal_ip(index: u16) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(127, 0, 0, 10).to_bits() + u32::from(index))
}

/// A patch that puts `node{index}` on loopback.
pub fn on_loopback(index: u16) -> Value {
    json!({"status": {"addresses": [{"type": "InternalIP", "address": internal_ip(index)}]}})
}

/// `node{index}`, labelled to hold addresses.
pub fn egress_node(plane: &ControlPlane, index: u16) -> Value {
    objects::node(&format!("node{index}"), index, plane.families)
        .with(json!({"metadata": {"labels": {"k8s.ovn.org/egress-assignable": ""}}}))
        .with(on_loopback(index))
}

/// At first nothing listens, so each node refuses probes, which counts as an answer.
pub struct Nodes {
    port: ReservedPort,
    listeners: BTreeMap<u16, Socket>,
}

impl Nodes {
    pub fn new() -> Result<Self> {
        Ok(Self {
            port: ReservedPort::reserve()?,
            listeners: BTreeMap::new(),
        })
    }

    pub fn port_flag(&self) -> String {
        let port = self.port.address().port();
        format!("--egressip-node-healthcheck-port={port}")
    }

    /// Has the node drop every probe.
    pub fn silence(&mut self, index: u16) -> Result<()> {
        self.open(index, Some(DROP_ALL))
    }

    /// Has the node complete connections, for as many minutes as its backlog lasts.
    pub fn listen(&mut self, index: u16) -> Result<()> {
        self.open(index, None)
    }

    pub fn revive(&mut self, index: u16) {
        self.listeners.remove(&index);
    }

    fn open(&mut self, index: u16, filter: Option<SockFilter>) -> Result<()> {
        self.revive(index);
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_port(true)?;
        if let Some(filter) = filter {
            socket.attach_filter(&[filter])?;
        }
        socket.bind(&SocketAddr::from((internal_ip(index), self.port.address().port())).into())?;
        socket.listen(4096)?;
        self.listeners.insert(index, socket);
        Ok(())
    }
}
