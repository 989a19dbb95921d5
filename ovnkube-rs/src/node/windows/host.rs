//! This host's HCN objects, and the pods' endpoints among them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ovnkube_cni::Attachment;
use tokio::sync::{Mutex, watch};
use tracing::{debug, info, warn};

use super::cache::ObjectCache;
use super::networks::Networks;
use super::policy::PlannedAcls;
use super::stored::StateFile;
use super::{AgentError, hcn};
use crate::config::Config;
use crate::node::windows_plan::Overlay;
use crate::node::windows_plan::policy::{self, Acl, PodAcls};
use crate::node::windows_plan::sandbox::{self, SandboxRecord};
use crate::node::windows_plan::schema::{Guid, HcnEndpoint, LoadBalancer};
use crate::node::windows_plan::services::HcnChange;
use crate::report::Report;

/// The host behind a first-in, first-out lock, so that a long pass over the Services does not
/// starve an ADD.
#[derive(Clone)]
pub(super) struct SharedHost(Arc<Mutex<Host>>);

impl SharedHost {
    pub fn new(config: &Arc<Config>, acls: watch::Receiver<PlannedAcls>) -> Self {
        Self(Arc::new(Mutex::new(Host {
            config: config.clone(),
            acls,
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
    /// It is read with the lock held, so no endpoint is given an older plan than it has.
    acls: watch::Receiver<PlannedAcls>,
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
        let wanted = self.wanted_endpoint(record, overlay);
        let wanted = wanted.ok_or_else(|| AgentError::Unplanned(record.pod().to_string()))?;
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
                    // The pass that follows the pod's plan restores it.
                    let Some(wanted) = self.wanted_endpoint(&record, overlay) else {
                        return Ok(());
                    };
                    info!("restoring the endpoint of pod {}", record.pod());
                    (self.ids_named(&name).into_iter())
                        .try_for_each(|it| self.remove_endpoint(it))?;
                    let id = self.endpoints.create(wanted)?;
                    self.attach(id, record.namespace)
                }
            }
        };
        let outcomes = records.into_iter().map(restore);
        outcomes.filter_map(Result::err).collect()
    }

    /// The endpoints whose ACLs are not the planned ones.
    pub fn with_outdated_acls(&mut self) -> Result<Vec<Guid>, AgentError> {
        self.endpoints.refresh()?;
        let is_outdated = |endpoint: &HcnEndpoint| {
            let planned = self.planned_for(endpoint);
            planned.is_some_and(|it| !has_acls(endpoint, &it.acls))
        };
        let outdated = self.endpoints.objects.iter().filter(|it| is_outdated(it.1));
        Ok(outdated.map(|(id, _)| *id).collect())
    }

    /// Gives an endpoint its planned ACLs. If Windows refuses them the pod is cut off, since its old
    /// ones may allow too much.
    pub fn update_acls(&mut self, id: Guid) -> Result<(), AgentError> {
        let endpoint = self.endpoints.objects.get(&id);
        let Some(planned) = endpoint.and_then(|it| self.planned_for(it)) else {
            return Ok(());
        };
        self.set_acls(id, &planned.acls).map_err(|cause| {
            let effect = match self.set_acls(id, &policy::block_everything()) {
                Ok(()) => "is cut off until Windows accepts its ACLs",
                Err(_) => "keeps its old ACLs until Windows accepts a change",
            };
            let pod = planned.key.to_string();
            AgentError::Acls { pod, effect, cause }
        })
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

    /// The pod's endpoint with its ACLs; `None` until they are planned.
    fn wanted_endpoint(&self, record: &SandboxRecord, overlay: &Overlay) -> Option<HcnEndpoint> {
        let planned = self.acls.borrow();
        let planned = planned.as_ref().ok()?.get(&record.address.ip());
        let planned = planned.filter(|it| it.key == record.pod())?;
        let mut endpoint = record.endpoint(overlay, &self.config);
        endpoint.policies = policy::with_acls(endpoint.policies, &planned.acls);
        Some(endpoint)
    }

    /// The plan is found by address, so that it covers an endpoint whose record is lost or that
    /// another plugin made. An endpoint that outlives its pod does not get the next pod's ACLs.
    fn planned_for(&self, endpoint: &HcnEndpoint) -> Option<Arc<PodAcls>> {
        let address = endpoint.address().filter(|_| !endpoint.is_remote())?;
        let planned = self.acls.borrow().as_ref().ok()?.get(&address)?.clone();
        let record = self.records.get().get(&endpoint.name);
        (record.is_none_or(|it| it.pod() == planned.key)).then_some(planned)
    }

    fn set_acls(&mut self, id: Guid, acls: &[Acl]) -> Result<(), hcn::HcnError> {
        let cached = self.endpoints.objects.get_mut(&id);
        let Some(cached) = cached.filter(|it| !has_acls(it, acls)) else {
            return Ok(());
        };
        // An update replaces every policy, so the others are sent back as Windows shows them now.
        let Some(current) = hcn::get::<HcnEndpoint>(id)? else {
            return Ok(());
        };
        let policies = policy::with_acls(current.policies, acls);
        hcn::replace_policies(id, &policies)?;
        debug!("updated the ACLs of endpoint {}", cached.name);
        cached.policies = policies;
        Ok(())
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

/// The order is not compared, because the priorities decide and Windows may list ACLs in any.
fn has_acls(endpoint: &HcnEndpoint, wanted: &[Acl]) -> bool {
    let actual = Acl::among(&endpoint.policies);
    actual.len() == wanted.len() && BTreeSet::from_iter(&actual) == BTreeSet::from_iter(wanted)
}
