//! This host's HCN objects, and the pods' endpoints among them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ovnkube_cni::Attachment;
use tokio::sync::Mutex;
use tracing::{info, warn};

use super::cache::ObjectCache;
use super::networks::Networks;
use super::stored::StateFile;
use super::{AgentError, hcn};
use crate::config::Config;
use crate::node::windows_plan::Overlay;
use crate::node::windows_plan::sandbox::{self, SandboxRecord};
use crate::node::windows_plan::schema::{Guid, HcnEndpoint, LoadBalancer};
use crate::node::windows_plan::services::HcnChange;
use crate::report::Report;

/// The host behind a first-in, first-out lock, so that a long pass over the Services does not
/// starve an ADD.
#[derive(Clone)]
pub(super) struct SharedHost(Arc<Mutex<Host>>);

impl SharedHost {
    pub fn new(config: &Arc<Config>) -> Self {
        Self(Arc::new(Mutex::new(Host {
            config: config.clone(),
            networks: Networks::new(config),
            endpoints: ObjectCache::default(),
            balancers: ObjectCache::default(),
            records: StateFile::load(config, "sandboxes.json"),
        })))
    }

    /// Runs `work` on a blocking thread, with the lock held. Once started, it is not cancelled.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Host) -> Result<T, AgentError> + Send + 'static,
    ) -> Result<T, AgentError> {
        let mut host = self.0.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || work(&mut host)).await?
    }
}

pub(super) struct Host {
    config: Arc<Config>,
    pub networks: Networks,
    pub endpoints: ObjectCache<HcnEndpoint>,
    pub balancers: ObjectCache<LoadBalancer>,
    /// The record of each pod's endpoint, by the endpoint's name.
    records: StateFile<BTreeMap<String, SandboxRecord>>,
}

impl Host {
    pub fn records(&self) -> impl Iterator<Item = &SandboxRecord> {
        self.records.get().values()
    }

    pub fn attachments(&mut self) -> Result<Vec<Attachment>, AgentError> {
        self.endpoints.refresh()?;
        let unrecorded = (self.endpoints.objects.values())
            .filter(|endpoint| !self.records.get().contains_key(&endpoint.name))
            .filter_map(sandbox::attachment_of);
        Ok((self
            .records()
            .map(SandboxRecord::attachment)
            .chain(unrecorded))
        .collect())
    }

    /// The attachment's endpoint as Windows shows it now.
    pub fn endpoint_of(
        &mut self,
        attachment: &Attachment,
    ) -> Result<Option<HcnEndpoint>, AgentError> {
        self.endpoints.refresh()?;
        let id = self.ids_named(&sandbox::endpoint_name(attachment)).pop();
        Ok(id.map(hcn::get).transpose()?.flatten())
    }

    /// Creates and attaches the pod's endpoint, after removing any older endpoint with the same
    /// address. A failure is rolled back.
    pub fn connect(&mut self, record: &SandboxRecord, overlay: &Overlay) -> Result<(), AgentError> {
        self.endpoints.refresh()?;
        let wanted = record.endpoint(overlay, &self.config);
        let name = wanted.name.clone();
        let conflicting = self.endpoints.objects.iter().filter(|(_, it)| {
            let is_here = it.host_compute_network == wanted.host_compute_network;
            it.name == name || (is_here && it.address() == wanted.address())
        });
        let conflicting: Vec<_> = conflicting.map(|(id, _)| *id).collect();
        let mut records = self.records.get().clone();
        records.retain(|key, other| *key != name && other.address != record.address);
        self.records.set(records.clone())?;
        (conflicting.into_iter()).try_for_each(|id| self.remove_endpoint(id))?;

        records.insert(name, record.clone());
        let id = self.endpoints.create(wanted)?;
        let connected =
            (self.attach(id, record.namespace)).and_then(|()| self.records.set(records));
        if connected.is_err()
            && let Err(error) = self.remove_endpoint(id)
        {
            warn!("cannot undo an ADD: {}", Report(&error));
        }
        connected
    }

    pub fn disconnect(&mut self, attachment: &Attachment) -> Result<(), AgentError> {
        // Delete the record first, so that a later pass does not restore the endpoint.
        let name = sandbox::endpoint_name(attachment);
        let mut records = self.records.get().clone();
        records.remove(&name);
        let forgotten = self.records.set(records);
        self.endpoints.refresh()?;
        (self.ids_named(&name).into_iter()).try_for_each(|id| self.remove_endpoint(id))?;
        forgotten
    }

    /// Gives running pods back the endpoints that Windows lost. Returns what failed.
    pub fn restore(
        &mut self,
        overlay: &Overlay,
        is_current: impl Fn(&SandboxRecord) -> bool,
    ) -> Vec<AgentError> {
        let records = self.records.get().clone();
        let restore = |(name, record): (String, SandboxRecord)| {
            let endpoints = self.endpoints.objects.iter();
            let mut here = endpoints.filter(|(_, it)| it.host_compute_network == Some(overlay.id));
            match here.find(|(_, endpoint)| endpoint.name == name) {
                Some((_, it)) if it.host_compute_namespace == Some(record.namespace) => Ok(()),
                _ if !is_current(&record) || !hcn::namespace_exists(record.namespace)? => {
                    self.disconnect(&record.attachment())
                }
                Some((&id, _)) => self.attach(id, record.namespace),
                None => {
                    let (namespace, pod) = (&record.pod_namespace, &record.pod_name);
                    info!("restoring the endpoint of pod {namespace}/{pod}");
                    (self.ids_named(&name).into_iter())
                        .try_for_each(|it| self.remove_endpoint(it))?;
                    let id = (self.endpoints).create(record.endpoint(overlay, &self.config))?;
                    self.attach(id, record.namespace)
                }
            }
        };
        let outcomes = records.into_iter().map(restore);
        outcomes.filter_map(Result::err).collect()
    }

    pub fn apply(&mut self, change: HcnChange) -> Result<(), AgentError> {
        Ok(match change {
            HcnChange::CreateEndpoint(endpoint) => self.endpoints.create(*endpoint).map(drop),
            HcnChange::DeleteEndpoint(id) => self.endpoints.delete(id),
            HcnChange::CreateBalancer(balancer) => self.balancers.create(balancer).map(drop),
            HcnChange::DeleteBalancer(id) => self.balancers.delete(id),
        }?)
    }

    /// Removes the endpoints of `network`, and the load balancers that lead to them.
    pub fn remove_endpoints_of(&mut self, network: Guid) -> Result<(), AgentError> {
        self.endpoints.refresh()?;
        self.balancers.refresh()?;
        let mut endpoints = self.endpoints.objects.clone();
        endpoints.retain(|_, endpoint| endpoint.host_compute_network == Some(network));
        for (id, balancer) in self.balancers.objects.clone() {
            if (balancer.host_compute_endpoints.iter()).any(|id| endpoints.contains_key(id)) {
                self.balancers.delete(id)?;
            }
        }
        (endpoints.into_keys()).try_for_each(|id| self.remove_endpoint(id))
    }

    fn ids_named(&self, name: &str) -> Vec<Guid> {
        let endpoints = self.endpoints.objects.iter();
        let named = endpoints.filter(|(_, endpoint)| endpoint.name == name);
        named.map(|(id, _)| *id).collect()
    }

    fn attach(&mut self, id: Guid, namespace: Guid) -> Result<(), AgentError> {
        hcn::attach(id, namespace)?;
        if let Some(endpoint) = self.endpoints.objects.get_mut(&id) {
            endpoint.host_compute_namespace = Some(namespace);
        }
        Ok(())
    }

    fn remove_endpoint(&mut self, id: Guid) -> Result<(), AgentError> {
        let endpoint = self.endpoints.objects.get(&id);
        let namespace = endpoint.and_then(|it| it.host_compute_namespace);
        if let Some(namespace) = namespace.filter(|it| it.as_u128() != 0)
            && let Err(error) = hcn::detach(id, namespace)
        {
            warn!("{}; deleting it all the same", Report(&error));
        }
        Ok(self.endpoints.delete(id)?)
    }
}
