//! The backends that a Service would choose, and the source address that they would see.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::view::ClusterView;
use super::{DestinationPort, Path};

use crate::model::explain::{EntryPoint, FlowEnd, FlowEndKind};
use crate::net::Family;
use crate::objects::network_policy::PortName;
use crate::objects::{Backends, EndpointSlice, Node, Pod, Service, ServicePort};
use crate::topology::gateway::has_host_join_addresses;

/// A Service, and the frontend at which it is called.
pub(super) struct CalledService<'a> {
    pub service: &'a Service,
    /// `None` for each of its cluster IPs.
    address: Option<IpAddr>,
    frontend: FrontendKind<'a>,
}

#[derive(Clone, Copy)]
enum FrontendKind<'a> {
    ClusterIp,
    /// An external IP, or a load balancer's address.
    External,
    NodePort(&'a Node),
}

impl<'a> CalledService<'a> {
    pub fn named(service: &'a Service) -> Self {
        Self {
            service,
            address: None,
            frontend: FrontendKind::ClusterIp,
        }
    }

    /// The Service that answers at `address`, which may be that of `node`.
    pub fn at(
        view: &'a ClusterView,
        address: IpAddr,
        node: Option<&'a Node>,
        port: Option<DestinationPort>,
    ) -> Option<Self> {
        view.cluster.services.iter().find_map(|service| {
            let called_service = |frontend| Self {
                service,
                address: Some(address),
                frontend,
            };
            if service.cluster_ips.contains(&address) {
                return Some(called_service(FrontendKind::ClusterIp));
            }
            let external =
                service.external_ips.contains(&address) || service.ingress_ips.contains(&address);
            let frontends = external
                .then_some(FrontendKind::External)
                .into_iter()
                .chain(node.map(FrontendKind::NodePort));
            frontends.map(called_service).find(|called_service| {
                let is_refused = |port| {
                    matches!(called_service.frontend, FrontendKind::External)
                        && (view.claims).refuses(service, port, address, &view.config)
                };
                let port = port.and_then(|port| called_service.port(port));
                service.is_served() && port.is_some_and(|port| !is_refused(port))
            })
        })
    }

    /// The address that is called to reach `backend`. `None` for a headless Service.
    pub fn address_for(&self, backend: IpAddr) -> Option<IpAddr> {
        let mut cluster_ips = self.service.cluster_ips.iter().copied();
        (self.address).or_else(|| cluster_ips.find(|ip| Family::of(*ip) == Family::of(backend)))
    }

    /// Whether callers get its pods' own addresses. In manifests any Service may lack a cluster IP.
    pub fn is_headless(&self, view: &ClusterView) -> bool {
        self.service.cluster_ips.is_empty() && !view.is_offline
    }

    /// An outside client that is only said to call the Service is taken to use an outside address.
    pub fn is_by_cluster_ip(&self, source: &FlowEnd) -> bool {
        let is_from_outside = self.address.is_none() && matches!(source.kind, FlowEndKind::Outside);
        matches!(self.frontend, FrontendKind::ClusterIp) && !is_from_outside
    }

    fn port(&self, wanted: DestinationPort) -> Option<&'a ServicePort> {
        self.service.ports.iter().find(|port| {
            let number = match self.frontend {
                FrontendKind::NodePort(_) => port.node_port,
                _ => Some(port.port),
            };
            port.protocol == wanted.protocol && number == Some(wanted.number)
        })
    }

    fn slices(&self, view: &'a ClusterView) -> Vec<&'a EndpointSlice> {
        let slices = view
            .cluster
            .endpoint_slices
            .in_namespace(&self.service.key.namespace);
        slices
            .filter(|slice| slice.service.as_ref() == Some(&self.service.key))
            .collect()
    }

    /// The pods that its manifest selects.
    fn selected(&self, view: &'a ClusterView) -> impl Iterator<Item = &'a Pod> {
        let key = &self.service.key;
        let selector = view
            .service_specs
            .get(key)
            .and_then(|spec| spec.selector.as_ref());
        let selector = selector.filter(|selector| !selector.is_empty());
        view.cluster
            .pods
            .in_namespace(&key.namespace)
            .filter(move |pod| {
                let holds = |(key, value): (&String, &String)| {
                    pod.labels.get(key).is_some_and(|own| own == value)
                };
                !pod.finished && selector.is_some_and(|selector| selector.iter().all(holds))
            })
    }

    /// The Service's backends, for when it is named as the source.
    pub fn members(&self, view: &'a ClusterView) -> Result<Vec<FlowEnd<'a>>> {
        let slices = self.slices(view);
        let members: Vec<_> = if slices.is_empty() {
            self.selected(view)
                .flat_map(|pod| view.ends_of(pod))
                .collect()
        } else {
            let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
            let addresses = BTreeSet::from_iter(endpoints.map(|endpoint| endpoint.ip));
            addresses
                .into_iter()
                .map(|address| view.end_at(address))
                .collect()
        };
        ensure!(
            !members.is_empty(),
            "the Service {} has no pod in {} to connect from",
            self.service.key,
            view.place()
        );
        Ok(members)
    }

    /// Why the controller gives it no backends, if it is too large.
    fn refusal(&self, view: &'a ClusterView) -> Option<String> {
        let spec = view.service_specs.get(&self.service.key);
        let awaits_ip = spec.is_some_and(|spec| spec.cluster_ip.is_none());
        // The settings here may lack the cluster's ranges.
        let is_pod = |ip| view.pod_at(ip).is_some() || view.config.network.is_pod_address(ip);
        let refusal = self.service.refusal(&self.slices(view), is_pod);
        refusal.filter(|_| self.service.is_served() || awaits_ip)
    }

    /// `None` where it has no backend, and empty where it admits no source.
    pub fn paths(
        &self,
        view: &'a ClusterView,
        sources: &[FlowEnd<'a>],
        called: DestinationPort,
        notes: &mut BTreeSet<String>,
    ) -> Result<Option<Vec<Path<'a>>>> {
        let key = &self.service.key;
        let port = self.port(called).with_context(|| {
            let ports = self
                .service
                .ports
                .iter()
                .map(|port| format!("{}/{}", port.port, port.protocol.as_str()));
            format!(
                "the Service {key} has no port {called}; it has [{}]",
                Vec::from_iter(ports).join(", ")
            )
        })?;
        let own_addresses = self
            .address
            .as_ref()
            .map_or(&self.service.cluster_ips[..], std::slice::from_ref);
        let has = |family: &Family| {
            own_addresses.is_empty() || own_addresses.iter().any(|&ip| Family::of(ip) == *family)
        };
        let families = Vec::from_iter(Family::ALL.into_iter().filter(has));
        let sources = Vec::from_iter(sources.iter().filter(|source| {
            families
                .iter()
                .any(|&family| source.has_family(Some(family)))
        }));
        ensure!(
            !sources.is_empty(),
            "the source and the Service {key} have no address family in common"
        );

        if let Some(refusal) = self.refusal(view) {
            notes.insert(format!("The Service {key} is too large: {refusal}."));
            return Ok(None);
        }

        let (mut paths, mut admitted) = (Vec::new(), false);
        for source in sources {
            let (source, first_hop) = &match (self.frontend, self.address) {
                (FrontendKind::NodePort(node), Some(ip)) => source.calling(node, ip, called, view),
                _ => (source.clone(), None),
            };
            if !self.admits(source) {
                notes.insert(format!(
                    "The loadBalancerSourceRanges of {key} leave out the source."
                ));
                continue;
            }
            admitted = true;
            for (destination, number) in self.backends(view, source, port, &families) {
                paths.push(Path {
                    source: self.translated(view, source, &destination, notes),
                    destination,
                    port: DestinationPort { number, ..called },
                    first_hop: first_hop.clone(),
                });
            }
        }
        if admitted && paths.is_empty() {
            notes.insert(format!(
                "The Service {key} has no backend in {} for this source.",
                view.place()
            ));
            return Ok(None);
        }
        Ok(Some(paths))
    }

    fn admits(&self, source: &FlowEnd) -> bool {
        let ranges = self
            .address
            .and_then(|address| self.service.admitted(address));
        ranges.is_none_or(|ranges| {
            source
                .address
                .is_some_and(|ip| ranges.iter().any(|range| range.contains(ip)))
        })
    }

    /// The node that balances the connection, where that is known.
    fn balancing_node(&self, view: &'a ClusterView, source: &FlowEnd) -> Option<&'a Node> {
        match self.frontend {
            FrontendKind::NodePort(node) => Some(node),
            _ => view.cluster.node(source.node()?),
        }
    }

    fn stays_local(&self, source: &FlowEnd) -> bool {
        let is_from_outside = match self.frontend {
            FrontendKind::ClusterIp => return self.service.internal_local,
            FrontendKind::External => matches!(source.kind, FlowEndKind::Outside),
            FrontendKind::NodePort(node) => !source.is_on(node),
        };
        self.service.external_local && is_from_outside
    }

    fn backends(
        &self,
        view: &'a ClusterView,
        source: &FlowEnd,
        port: &ServicePort,
        families: &[Family],
    ) -> Vec<(FlowEnd<'a>, u16)> {
        let families = Vec::from_iter(
            families
                .iter()
                .copied()
                .filter(|&family| source.has_family(Some(family))),
        );
        let slices = self.slices(view);
        if slices.is_empty() {
            let numbered = self
                .selected(view)
                .filter_map(|pod| Some((pod, self.target_port(view, port, pod)?)));
            let ends = numbered.flat_map(|(pod, number)| {
                view.ends_of(pod).into_iter().map(move |end| (end, number))
            });
            return ends
                .filter(|(end, _)| families.iter().any(|&family| end.has_family(Some(family))))
                .collect();
        }
        let chosen = families.into_iter().flat_map(|family| {
            let backends = Backends::new(slices.iter().copied(), port, family);
            match self.balancing_node(view, source) {
                Some(node) if self.stays_local(source) => backends.on(node.name()),
                Some(node) => backends.near(node.name(), node.topology_zone.as_deref()),
                None => backends.anywhere(),
            }
        });
        chosen
            .map(|backend| (view.end_at(backend.ip()), backend.port()))
            .collect()
    }

    fn target_port(&self, view: &ClusterView, port: &ServicePort, pod: &Pod) -> Option<u16> {
        let index = self.service.ports.iter().position(|other| other == port)?;
        match &view
            .service_specs
            .get(&self.service.key)?
            .ports
            .as_ref()?
            .get(index)?
            .target_port
        {
            None | Some(IntOrString::Int(0)) => Some(port.port),
            Some(IntOrString::Int(number)) => u16::try_from(*number).ok(),
            Some(IntOrString::String(name)) => pod.port_number(&PortName {
                name: name.into(),
                protocol: port.protocol,
            }),
        }
    }

    /// The source as the backend sees it. Traffic that is not from a pod is SNATed by the node
    /// where it enters.
    fn translated(
        &self,
        view: &'a ClusterView,
        source: &FlowEnd<'a>,
        backend: &FlowEnd,
        notes: &mut BTreeSet<String>,
    ) -> FlowEnd<'a> {
        let is_inside = matches!(
            source.kind,
            FlowEndKind::Pod(_) | FlowEndKind::HostInside(..)
        );
        let is_headless = self.is_headless(view);
        if self.stays_local(source) && !matches!(self.frontend, FrontendKind::ClusterIp) {
            return source.clone();
        }
        if is_inside || self.stays_local(source) || is_headless || backend.pod().is_none() {
            return source.arriving_at(backend, view);
        }
        if matches!(source.kind, FlowEndKind::Outside) {
            if self.address.is_none() && self.service.external_local {
                return source.clone();
            }
            let note = "The backend sees the address of a node, not the source's; externalTrafficPolicy: Local would keep it.";
            notes.insert(note.to_owned());
        }
        let node = self.balancing_node(view, source);
        let is_own_host = matches!(source.kind, FlowEndKind::Host(_))
            && node.is_none_or(|node| source.is_on(node));
        let network = &view.config.network;
        let has_own_address = (network.families())
            .filter(|&family| source.has_family(Some(family)))
            .all(|family| has_host_join_addresses(&view.config, network.join[family]));
        let entry_point = match node.map(Node::gateway_config) {
            Some(None) => EntryPoint::ManagementPort,
            _ if is_own_host && has_own_address => EntryPoint::HostJoinAddress,
            _ => EntryPoint::GatewayRouter,
        };
        source.through(node, entry_point, view)
    }
}
