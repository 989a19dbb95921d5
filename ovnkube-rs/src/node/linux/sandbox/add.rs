//! CNI ADD. It waits for the node's set-up, the pod's addresses and the port's flows; a long wait
//! raises an Event that says what is missing.

use std::time::Duration;

use ovnkube_cni::{Code, Error, Network, Reply, Sandbox};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{Sandboxes, open_namespace, port, veth};
use crate::net::{Family, Subnet};
use crate::node::cni::Backend;
use crate::node::linux::host::Readiness;
use crate::node::linux::netlink::Netlink;
use crate::node::linux::ovs::OvsError;
use crate::node::linux::{Agent, southbound};
use crate::node::pods::Pod;
use crate::node::{changed, publish};
use crate::objects::PodAddresses;
use crate::objects::annotations::{POD_NETWORKS, PodNetwork};
use crate::objects::warning::Warning;
use crate::ovn::names;

/// After waiting this long in one stage, the pod gets an Event.
const EVENT_DELAY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
enum Stage<'a> {
    Node,
    Addresses,
    Flows(&'a Pod),
    EgressRules,
}

struct AddCall<'a> {
    agent: &'a Agent,
    sandbox: &'a Sandbox,
    /// The name of the veth's host end, and of the OVS port.
    name: String,
    deadline: Instant,
    abandoned: &'a CancellationToken,
}

pub(super) async fn add(
    sandboxes: &Sandboxes,
    sandbox: &Sandbox,
    abandoned: &CancellationToken,
) -> Result<Reply, Error> {
    let (agent, started) = (&sandboxes.agent, Instant::now());
    let add = AddCall {
        agent,
        sandbox,
        name: veth::name(&sandbox.attachment),
        deadline: started + sandbox.timeout,
        abandoned,
    };
    let namespace = open_namespace(sandbox)?;
    let mtu = add.wait(Stage::Node, add.pod_mtu()).await?;
    let addressed = agent.pods.addressed(sandbox);
    let (pod, network) = add.wait(Stage::Addresses, addressed).await?;

    let working = Instant::now();
    add.refuse_second_interface(sandboxes).await?;
    let veth_spec = veth::VethSpec {
        name: add.name.clone(),
        inner_name: sandbox.attachment.interface.clone(),
        network: network.clone(),
        mtu,
        egress_limit: sandbox.bandwidth.egress,
        userspace: agent.ovs.read(|rows| rows.is_userspace()),
    };
    Netlink::run(move |host| veth_spec.create(host, &namespace)).await?;

    let connected = async {
        let plug = agent.ovs.change("add a pod's port", |rows, changes| {
            port::plan_addition(&add.name, sandbox, (&pod, &network), rows, changes);
        });
        plug.await?;
        let plugged = Instant::now();
        add.wait(Stage::Flows(&pod), add.installed(&pod)).await?;
        if !pod.is_confirmed {
            add.compare_with_binding(&pod, &network).await?;
        }
        add.wait(Stage::EgressRules, add.egress_rules(&pod)).await?;
        Ok(plugged)
    };
    match connected.await {
        Ok(plugged) => {
            info!(
                address_wait_us = (working - started).as_micros(),
                work_us = (plugged - working).as_micros(),
                ovn_wait_us = plugged.elapsed().as_micros(),
                "connected pod {} as {}",
                pod.key,
                add.name
            );
            Ok(add.reply(&network, mtu))
        }
        Err(error) => {
            if let Err(error) = sandboxes.del(&Network::Default, &sandbox.attachment).await {
                warn!("cannot undo the ADD of pod {}: {error}", pod.key);
            }
            Err(error)
        }
    }
}

impl AddCall<'_> {
    async fn pod_mtu(&self) -> Result<u32, Error> {
        let mut readiness = self.agent.readiness.clone();
        loop {
            if let Readiness::Ready { pod_mtu } = *readiness.borrow_and_update() {
                return Ok(pod_mtu);
            }
            changed(&mut readiness).await;
        }
    }

    /// Fails if the sandbox is connected already. A pod has one logical port, so a second interface
    /// would cut off the first.
    async fn refuse_second_interface(&self, sandboxes: &Sandboxes) -> Result<(), Error> {
        let container = &self.sandbox.attachment.container;
        let mut ports = sandboxes.ports().await?.into_iter();
        match ports.find(|port| port.attachment.container == *container || port.name == self.name) {
            None => Ok(()),
            Some(port) => Err(Error::new(
                Code::INVALID_ENVIRONMENT,
                format!("CNI_CONTAINERID: {} is connected already", port.attachment),
            )),
        }
    }

    async fn installed(&self, pod: &Pod) -> Result<(), Error> {
        let installed = self.agent.ovs.until(|rows| {
            let interface = rows.interface(&self.name);
            match interface.filter(|it| it.id(port::LOGICAL_PORT).is_some()) {
                Some(interface) => interface.is_installed().then_some(Ok(())),
                None => Some(Err(Error::new(
                    Code::TRY_AGAIN,
                    "the pod's OVS port was removed, or taken by a newer sandbox, during ADD",
                ))),
            }
        });
        tokio::select! {
            outcome = installed => outcome,
            error = self.agent.pods.lost(pod) => Err(error),
        }
    }

    async fn egress_rules(&self, pod: &Pod) -> Result<(), Error> {
        tokio::select! {
            biased;
            () = self.agent.egress_routing.wait_for_rules(pod) => Ok(()),
            error = self.agent.pods.lost(pod) => Err(error),
        }
    }

    /// Checks an unconfirmed annotation against the pod's `Port_Binding`. If a pod is created with
    /// its own annotation, the controller writes the logical port before it replaces the
    /// annotation. A sandbox that started in between would run with addresses that the pod's author
    /// chose.
    async fn compare_with_binding(&self, pod: &Pod, network: &PodNetwork) -> Result<(), Error> {
        let (database, port) = (&self.agent.config.southbound, names::pod_port(&pod.key));
        let problem = match southbound::bound_addresses(database, &port, &pod.revision.uid).await {
            Ok(Some(ips)) if PodAddresses::from(network).has_ips(&ips) => return Ok(()),
            Ok(_) => "its logical port has others".to_owned(),
            Err(unreachable) => unreachable.to_string(),
        };
        let message = format!(
            "the addresses in pod {}'s {POD_NETWORKS} are unconfirmed: {problem}",
            pod.key
        );
        Err(Error::new(Code::TRY_AGAIN, message))
    }

    async fn wait<T>(
        &self,
        stage: Stage<'_>,
        goal: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let raise_event = async {
            sleep(EVENT_DELAY).await;
            if let Some(pod) = self.agent.pods.of(self.sandbox) {
                let warning = Warning::about(&*pod, "NetworkDelayed", self.explain(stage).await);
                warn!("{warning}");
                publish(&self.agent.api, warning).await;
            }
            std::future::pending::<()>().await;
        };
        let give_up = async {
            let _ = timeout_at(self.deadline, raise_event).await;
            let seconds = self.sandbox.timeout.as_secs();
            format!("gave up after {seconds} s: {}", self.explain(stage).await)
        };
        let reason = tokio::select! {
            biased;
            () = self.abandoned.cancelled() => "the runtime abandoned the call".to_owned(),
            outcome = goal => return outcome,
            reason = give_up => reason,
        };
        Err(Error::new(Code::TRY_AGAIN, reason))
    }

    async fn explain(&self, stage: Stage<'_>) -> String {
        if let Some(refusal) = self.agent.pods.refusal(self.sandbox) {
            return refusal;
        }
        match stage {
            Stage::Node => match &*self.agent.readiness.borrow() {
                Readiness::NotReady(reason) => format!("the node is not set up: {reason}"),
                Readiness::Ready { .. } => "the node has only just been set up".to_owned(),
            },
            Stage::Addresses if self.agent.pods.of(self.sandbox).is_none() => {
                "the API server has not shown the pod to this node's agent".to_owned()
            }
            Stage::Addresses => format!(
                "the controller (--init-master) has not given the pod an address in {POD_NETWORKS}; \
                 check that it is running, and the pod's events"
            ),
            Stage::Flows(pod) => self.explain_missing_flows(pod).await,
            Stage::EgressRules => format!(
                "the agent of node {} has no egress rules for the pod yet; check the node's events, \
                 and that the agent may list EgressIPs, EgressServices, Namespaces, Pods and Nodes",
                self.agent.name
            ),
        }
    }

    async fn explain_missing_flows(&self, pod: &Pod) -> String {
        let Agent { ovs, config, .. } = self.agent;
        let name = &self.name;
        if !ovs.is_connected() {
            return OvsError::Unreachable.to_string();
        }
        let interface = ovs
            .read(|rows| rows.interface(name).cloned())
            .unwrap_or_default();
        if interface.ofport.is_none_or(|number| number < 0) {
            let cause = (interface.error).unwrap_or_else(|| "check that it is running".to_owned());
            return format!("ovs-vswitchd has not opened port {name}; {cause}");
        }
        let port = names::pod_port(&pod.key);
        match southbound::bound_addresses(&config.southbound, &port, &pod.revision.uid).await {
            Ok(None) if !pod.is_confirmed => format!(
                "the controller (--init-master) has not confirmed the pod's {POD_NETWORKS}, and port \
                 {port} is not in the southbound database; `ovnkube-rs status` names the missing step"
            ),
            Ok(None) => format!(
                "ovn-northd has not copied port {port} to the southbound database; check that it \
                 is running and connected to both databases"
            ),
            Ok(Some(_)) => format!(
                "ovn-controller on node {} has not installed port {port}, which is in the \
                 southbound database; check that it is running and connected",
                self.agent.name
            ),
            Err(unreachable) => format!("port {port} has no flows yet, and {unreachable}"),
        }
    }

    fn reply(&self, network: &PodNetwork, mtu: u32) -> Reply {
        let addresses = network.addresses.iter().map(|address| {
            let mut gateways = network.gateways.iter().copied();
            (
                *address,
                gateways.find(|ip| Family::of(*ip) == address.family()),
            )
        });
        let mut reply = Reply::default();
        reply.host_interface(&self.name);
        reply.sandbox_interface(self.sandbox, &network.mac.to_string(), mtu, addresses);
        veth::routes(network).for_each(|(destination, hop)| reply.route(destination, hop));
        reply
    }
}
