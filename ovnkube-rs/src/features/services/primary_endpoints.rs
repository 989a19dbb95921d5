//! A Service's endpoints on a primary user-defined network.
//!
//! Kubernetes knows a pod only by its address on the default network, and puts that in its slices.

use std::collections::BTreeSet;
use std::net::IpAddr;

use super::SERVICE;
use crate::model::Marks;
use crate::net::Family;
use crate::networks::Subject;
use crate::objects::cluster::{Cluster, ClusterDelta};
use crate::objects::store::Delta;
use crate::objects::{Endpoint, EndpointSlice, ObjectKey, Pod};
use crate::topology::Inputs;

/// Objects by an address on the default network.
type ByAddress = BTreeSet<(IpAddr, ObjectKey)>;

#[derive(Debug, Default)]
pub(super) struct PrimaryEndpoints {
    pods: ByAddress,
    slices: ByAddress,
}

fn at(index: &ByAddress, address: IpAddr) -> impl Iterator<Item = &ObjectKey> {
    let onward = index.range((address, ObjectKey::default())..);
    onward
        .take_while(move |(it, _)| *it == address)
        .map(|(_, key)| key)
}

fn addresses_of(pod: Option<&Pod>) -> &[IpAddr] {
    pod.filter(|it| it.is_on_pod_network())
        .map_or(&[], Pod::proven_ips)
}

impl PrimaryEndpoints {
    pub fn note(&mut self, delta: &ClusterDelta, cluster: &Cluster, marks: &mut Marks) {
        match delta {
            ClusterDelta::Pod(Delta { key, old }) => {
                for &address in addresses_of(old.as_deref()) {
                    self.pods.remove(&(address, key.clone()));
                    marks.stale.extend(self.services_at(address, cluster));
                }
                let now = addresses_of(cluster.pods.get(key));
                self.pods
                    .extend(now.iter().map(|&address| (address, key.clone())));
            }
            ClusterDelta::EndpointSlice(Delta { key, old }) => {
                for endpoint in old.iter().flat_map(|it| &it.endpoints) {
                    self.slices.remove(&(endpoint.ip, key.clone()));
                }
                let now = cluster
                    .endpoint_slices
                    .get(key)
                    .into_iter()
                    .flat_map(|it| &it.endpoints);
                self.slices
                    .extend(now.map(|endpoint| (endpoint.ip, key.clone())));
            }
            _ => {}
        }
    }

    fn services_at(&self, address: IpAddr, cluster: &Cluster) -> impl Iterator<Item = Subject> {
        let slices = at(&self.slices, address).filter_map(|key| cluster.endpoint_slices.get(key));
        slices.filter_map(|slice| Some(SERVICE.subject(slice.service.clone()?)))
    }

    pub fn mark_services_of_stale_pods(&self, cluster: &Cluster, marks: &mut Marks) {
        let pods = marks
            .stale
            .iter()
            .take_while(|_| !self.slices.is_empty())
            .filter_map(|subject| match subject {
                Subject::Pod(key) => cluster.pods.get(key),
                _ => None,
            });
        let addresses = pods.flat_map(|pod| addresses_of(Some(pod)));
        let services =
            Vec::from_iter(addresses.flat_map(|&address| self.services_at(address, cluster)));
        marks.stale.extend(services);
    }

    /// A pod that is not on this network is left out. Any other address, as in a slice that is made
    /// by hand, stays as it is.
    pub fn translated(&self, slice: &EndpointSlice, inputs: Inputs) -> EndpointSlice {
        let translate = |endpoint: &mut Endpoint| {
            let family = Family::of(endpoint.ip);
            if !inputs
                .config
                .network
                .pod_ranges(family)
                .any(|it| it.contains(endpoint.ip))
            {
                return true;
            }
            let pods = at(&self.pods, endpoint.ip).filter_map(|key| inputs.cluster.pods.get(key));
            let own = pods
                .flat_map(|pod| inputs.pod_ips(pod))
                .find(|ip| Family::of(**ip) == family);
            own.map(|&ip| endpoint.ip = ip).is_some()
        };
        let mut slice = slice.clone();
        slice.endpoints.retain_mut(translate);
        slice.unready.clear();
        slice
    }
}
