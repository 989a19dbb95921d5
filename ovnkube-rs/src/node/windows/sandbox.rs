//! The CNI commands on Windows.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnetwork::{IpNetwork, Ipv4Network};
use ovnkube_cni::{Attachment, Code, Error, Expected, Network as CniNetwork, Reply, Sandbox};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::policy::PlannedAcls;
use super::{Agent, AgentError, hcn};
use crate::net::Subnet;
use crate::node::changed;
use crate::node::cni::{Backend, CniServer};
use crate::node::windows_plan::Overlay;
use crate::node::windows_plan::sandbox::{SandboxRecord, namespace_of};
use crate::node::windows_plan::schema::Network;
use crate::objects::annotations::{POD_NETWORKS, PodRole};
use crate::report::Report;

/// The pause before ADD tries again after finding the overlay network missing.
const REPAIR_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Sandboxes(pub Agent);

impl Backend for Sandboxes {
    async fn add(&self, sandbox: &Sandbox, abandoned: &CancellationToken) -> Result<Reply, Error> {
        refuse_other_network(sandbox)?;
        namespace_of(sandbox)?;
        let deadline = tokio::time::Instant::now() + sandbox.timeout;
        let mut is_missing = false;
        loop {
            let (overlay, record) = tokio::select! {
                prepared = self.prepare(sandbox, is_missing) => prepared?,
                () = tokio::time::sleep_until(deadline) => return Err(self.timeout_error(sandbox, is_missing)),
                () = abandoned.cancelled() => {
                    return Err(Error::new(Code::TRY_AGAIN, "the runtime gave up this ADD"));
                }
            };
            let reply = reply(sandbox, &record, &overlay);
            let connected = self.connect(record, overlay).await;
            // Wake the reconciler: either load balancers can now use the new endpoint, or the
            // network needs repair.
            self.0.recheck.notify_one();
            if connected? {
                info!("connected pod {}/{}", sandbox.namespace, sandbox.name);
                return Ok(reply);
            }
            is_missing = true;
        }
    }

    async fn del(&self, network: &CniNetwork, attachment: &Attachment) -> Result<(), Error> {
        if *network != CniNetwork::Default {
            return Ok(());
        }
        let attachment = attachment.clone();
        let removed = self.0.host.with(move |host| host.disconnect(&attachment));
        removed.await?;
        self.0.recheck.notify_one();
        Ok(())
    }

    async fn check(&self, sandbox: &Sandbox, expected: &Expected) -> Result<(), Error> {
        refuse_other_network(sandbox)?;
        let (attachment, namespace) = (sandbox.attachment.clone(), namespace_of(sandbox)?);
        let endpoint = self.0.host.with(move |host| host.endpoint_of(&attachment));
        let annotated = self.0.pods.of(sandbox);
        let annotated = annotated.and_then(|pod| pod.network.clone().ok()?);
        let problem = match endpoint.await? {
            None => "has no endpoint",
            Some(it) if it.host_compute_namespace != Some(namespace) => "is not in its namespace",
            Some(endpoint) => {
                let has = |address: &IpNetwork| Some(address.ip()) == endpoint.address();
                if !expected.addresses.iter().all(has) {
                    "lacks its address"
                } else if annotated.is_some_and(|network| !network.addresses.iter().any(has)) {
                    "has another address than its pod"
                } else {
                    return Ok(());
                }
            }
        };
        let message = format!("{} {problem}", sandbox.attachment);
        Err(Error::new(Code::DAMAGED, message))
    }

    async fn attachments(&self, network: &CniNetwork) -> Result<Vec<Attachment>, Error> {
        if *network != CniNetwork::Default {
            return Ok(Vec::new());
        }
        Ok(self.0.host.with(|host| host.attachments()).await?)
    }

    fn status(&self) -> Result<(), Error> {
        match &*self.0.readiness.borrow() {
            Ok(_) => Ok(()),
            Err(reason) => Err(Error::new(Code::UNAVAILABLE, reason)),
        }
    }
}

impl Sandboxes {
    /// Waits for the network, for the pod's address, and for its ACLs.
    async fn prepare(
        &self,
        sandbox: &Sandbox,
        is_missing: bool,
    ) -> Result<(Overlay, SandboxRecord), Error> {
        if is_missing {
            tokio::time::sleep(REPAIR_PAUSE).await;
        }
        let mut readiness = self.0.readiness.clone();
        let overlay = loop {
            let ready = readiness.borrow_and_update().clone().ok();
            match ready {
                Some(overlay) => break overlay,
                None => changed(&mut readiness).await,
            }
        };
        let (pod, network) = self.0.pods.addressed(sandbox).await?;
        if network.role == PodRole::InfrastructureLocked {
            let message = format!(
                "pod {} has a primary user-defined network, which Windows lacks; run it on a Linux node",
                pod.key
            );
            return Err(Error::new(Code::UNSUPPORTED_FIELD, message));
        }
        let record = SandboxRecord::new(sandbox, &network)?;
        if !overlay.subnet.contains(record.address.ip()) {
            let message = format!(
                "pod {} has {}, outside this node's subnet {}; delete the pod",
                pod.key, record.address, overlay.subnet
            );
            return Err(Error::new(Code::INVALID_CONFIG, message));
        }
        let mut acls = self.0.acls.clone();
        let is_planned = |planned: &PlannedAcls| {
            let planned = planned.as_ref().ok();
            let planned = planned.and_then(|it| it.get(&record.address.ip()));
            planned.is_some_and(|it| it.uid == pod.revision.uid)
        };
        while !is_planned(&acls.borrow_and_update()) {
            changed(&mut acls).await;
        }
        Ok((overlay, record))
    }

    /// Creates the pod's endpoint. Returns false if the overlay network no longer exists.
    async fn connect(&self, record: SandboxRecord, overlay: Overlay) -> Result<bool, Error> {
        let connected = self.0.host.with(move |host| {
            let attachment = record.attachment();
            let is_sibling = |other: &Attachment| {
                other.container == attachment.container && other.interface != attachment.interface
            };
            let refusal = if host.records().any(|it| is_sibling(&it.attachment())) {
                let message = "the sandbox has its interface already, and a pod gets only one";
                Error::new(Code::INVALID_CONFIG, message)
            } else if !hcn::namespace_exists(record.namespace)? {
                let message = format!("network namespace {} does not exist", record.namespace);
                Error::new(Code::UNKNOWN_CONTAINER, message)
            } else if !hcn::ids::<Network>()?.contains(&overlay.id) {
                return Ok(Ok(false));
            } else {
                return host.connect(&record, &overlay).map(|()| Ok(true));
            };
            Ok(Err(refusal))
        });
        connected.await?
    }

    fn timeout_error(&self, sandbox: &Sandbox, is_missing: bool) -> Error {
        let reason = match self.0.readiness.borrow().clone() {
            Err(reason) => reason,
            Ok(_) if is_missing => {
                "the overlay network is gone and is not back yet; see the Node's Events".to_owned()
            }
            Ok(_) if self.0.pods.of(sandbox).is_some_and(|pod| pod.is_confirmed) => {
                "the pod's ACLs are not planned yet; see the Node's Events".to_owned()
            }
            Ok(_) => self.0.pods.refusal(sandbox).unwrap_or_else(|| {
                format!("the controller has not written {POD_NETWORKS}; is it running?")
            }),
        };
        let seconds = sandbox.timeout.as_secs();
        Error::new(Code::TRY_AGAIN, format!("after {seconds} s: {reason}"))
    }
}

fn refuse_other_network(sandbox: &Sandbox) -> Result<(), Error> {
    let CniNetwork::Named(name) = &sandbox.network else {
        return Ok(());
    };
    let message = format!(
        "network {name:?} has a \"topology\", and Windows has only the default network; run the pod on a Linux node"
    );
    Err(Error::new(Code::UNSUPPORTED_FIELD, message))
}

fn reply(sandbox: &Sandbox, record: &SandboxRecord, overlay: &Overlay) -> Reply {
    let gateway = Some(overlay.subnet.router_address());
    let mut reply = Reply::default();
    let mac = record.mac.to_string();
    reply.sandbox_interface(sandbox, &mac, overlay.pod_mtu, [(record.address, gateway)]);
    if let Ok(everywhere) = Ipv4Network::new(Ipv4Addr::UNSPECIFIED, 0) {
        reply.route(everywhere.into(), gateway);
    }
    reply
}

/// Runs once at start, and removes the endpoints of pods that were deleted while no agent ran.
pub(super) async fn collect_orphans(server: &CniServer<Sandboxes>) {
    let agent = &server.backend().0;
    // Read the records before the pods. A pod is known before it gets a record, so a new pod is
    // never taken for an orphan.
    let records = (agent.host).with(|host| Ok(host.records().cloned().collect::<Vec<_>>()));
    let records = records.await.unwrap_or_default();
    let alive: HashSet<_> = (agent.pods.all().await.iter())
        .map(|pod| pod.key.clone())
        .collect();
    let orphans: HashSet<_> = (records.iter())
        .filter(|it| !alive.contains(&it.pod()))
        .map(SandboxRecord::attachment)
        .collect();
    if let Err(error) = server
        .collect(&CniNetwork::Default, |it| orphans.contains(it))
        .await
    {
        warn!("cannot collect the endpoints of deleted pods: {error}");
    }
}

impl From<AgentError> for Error {
    fn from(error: AgentError) -> Self {
        Self::new(Code::TRY_AGAIN, Report(&error))
    }
}
