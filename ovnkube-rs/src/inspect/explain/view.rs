//! The objects that `explain` reads, including those that manifests only imply, such as a
//! Deployment's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use foldhash::HashMap;
use k8s_openapi::api::core::v1::ServiceSpec;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::Config;
use crate::inspect::manifests::{Manifest, Manifests};
use crate::objects::attachment_definition::NetworkConfig;
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::misspelling::WORKLOADS;
use crate::objects::store::Change;
use crate::objects::{AddressClaims, ObjectKey, Pod, Service};

pub(super) struct ClusterView {
    pub cluster: Cluster,
    pub config: Config,
    pub claims: AddressClaims,
    pub is_offline: bool,
    /// The Services among the manifests, whose selectors stand in for EndpointSlices.
    pub service_specs: BTreeMap<ObjectKey, ServiceSpec>,
    /// The pods that stand for all replicas of a workload.
    pub workloads: BTreeSet<ObjectKey>,
    pub notes: BTreeSet<String>,
    /// The network of the question, unless that is the default one.
    pub network: Option<NetworkConfig>,
    pub pods_by_address: HashMap<IpAddr, ObjectKey>,
}

/// A pod's addresses: from its status, or else from its annotation, which is all that a manifest
/// has.
pub(super) fn addresses_of(pod: &Pod) -> impl Iterator<Item = IpAddr> {
    let addresses = match (pod.proven_ips(), pod.annotated_addresses()) {
        ([], Some(annotated)) => &annotated.ips,
        (proven, _) => proven,
    };
    addresses.iter().copied()
}

impl ClusterView {
    pub fn live(cluster: Cluster, config: Config) -> Self {
        let mut running = Vec::from_iter(cluster.pods.iter());
        running.retain(|pod| !pod.finished && !pod.host_network);
        // Pods whose status confirms an address come last and so win, in case another pod's
        // annotation claims it.
        running.sort_by_key(|pod| !pod.proven_ips().is_empty());
        let addressed =
            (running.iter()).flat_map(|pod| addresses_of(pod).map(|ip| (ip, pod.key.clone())));
        let mut claims = AddressClaims::default();
        for node in cluster.nodes.iter() {
            claims.update_node([None, Some(node)]);
        }
        for slice in cluster.endpoint_slices.iter() {
            claims.update_slice([None, Some(slice)]);
        }
        for service in cluster.services.iter() {
            claims.update_service([None, Some(service)], &config);
        }
        let forbidden = Vec::from_iter(cluster.loading_kinds()).join(", ");
        let note = format!("These may not be listed, so any that exist are left out: {forbidden}.");
        Self {
            notes: BTreeSet::from_iter((!forbidden.is_empty()).then_some(note)),
            pods_by_address: addressed.collect(),
            claims,
            network: None,
            cluster,
            config,
            is_offline: false,
            service_specs: BTreeMap::new(),
            workloads: BTreeSet::new(),
        }
    }

    pub fn offline(manifests: &Manifests, config: Config) -> Result<Self> {
        let mut view = Self::live(manifests.cluster()?, config);
        view.is_offline = true;
        view.notes.clear();
        view.config.networks.preconfigured_addresses = true;
        for manifest in manifests.iter() {
            view.imply(manifest)
                .with_context(|| format!("{manifest} is invalid"))?;
        }
        Ok(view)
    }

    fn imply(&mut self, manifest: &Manifest) -> Result<()> {
        let Manifest { key, object, .. } = manifest;
        if self.cluster.pods.get(key).is_none()
            && let Some(pod) = template_pod(&manifest.kind, key, object)?
        {
            self.cluster.pods.apply(Change::Applied(pod));
            self.workloads.insert(key.clone());
        }
        if manifest.is::<Service>() {
            let spec = Option::<ServiceSpec>::deserialize(&object["spec"])?;
            self.service_specs
                .insert(key.clone(), spec.unwrap_or_default());
        }
        if manifest.kind.to_lowercase().contains("networkpolicy")
            && !ClusterChange::is_watched(&manifest.api_version, &manifest.kind)
        {
            self.notes.insert(format!(
                "{manifest} is left out: it is not a networking.k8s.io/v1 NetworkPolicy."
            ));
        }
        Ok(())
    }

    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        self.cluster.pods.get(self.pods_by_address.get(&address)?)
    }

    /// Says where the objects come from, for messages about one that is missing.
    pub fn place(&self) -> &'static str {
        if self.is_offline {
            "the manifests"
        } else {
            "the cluster"
        }
    }
}

/// A pod with the workload's own name, made from its template. `None` if `object` is no workload.
pub(super) fn template_pod(kind: &str, key: &ObjectKey, object: &Value) -> Result<Option<Pod>> {
    let path = WORKLOADS.iter().find(|(known, _)| *known == kind);
    let Some(template) = path.and_then(|(_, path)| object.pointer(path)) else {
        return Ok(None);
    };
    let labels = &template["metadata"]["labels"];
    let mut metadata = json!({"namespace": key.namespace, "name": key.name, "labels": labels});
    for name in [
        "k8s.v1.cni.cncf.io/networks",
        "k8s.ovn.org/open-default-ports",
    ] {
        metadata["annotations"][name] = template["metadata"]["annotations"][name].clone();
    }
    let pod = json!({"metadata": metadata, "spec": template["spec"]});
    Ok(Some(Pod::deserialize(pod)?))
}
