//! Look-ups that spare planners a scan of the cluster.

use std::collections::BTreeSet;

use foldhash::HashMap;
use smol_str::SmolStr;

use super::chassis::ChassisClaims;
use crate::features::network_policy::PolicyIndex;
use crate::objects::cluster::Cluster;
use crate::objects::{AddressClaims, EndpointSlice, ObjectKey};

#[derive(Debug, Default)]
pub(crate) struct Index {
    /// The nodes of this zone, which may be one among thousands.
    pub local_nodes: BTreeSet<SmolStr>,
    pub chassis: ChassisClaims,
    pub policies: PolicyIndex,
    pub claims: AddressClaims,
    pub pods_with_host_ports: BTreeSet<ObjectKey>,
    slices_by_service: HashMap<ObjectKey, BTreeSet<ObjectKey>>,
}

impl Index {
    pub fn slices_of<'a>(
        &'a self,
        service: &ObjectKey,
        cluster: &'a Cluster,
    ) -> impl Iterator<Item = &'a EndpointSlice> + use<'a> {
        let keys = self.slices_by_service.get(service).into_iter().flatten();
        keys.filter_map(|key| cluster.endpoint_slices.get(key))
    }

    pub fn move_slice(
        &mut self,
        slice: &ObjectKey,
        from: Option<&ObjectKey>,
        to: Option<&ObjectKey>,
    ) {
        if let Some(service) = from
            && let Some(slices) = self.slices_by_service.get_mut(service)
        {
            slices.remove(slice);
            if slices.is_empty() {
                self.slices_by_service.remove(service);
            }
        }
        if let Some(service) = to {
            self.slices_by_service
                .entry(service.clone())
                .or_default()
                .insert(slice.clone());
        }
    }
}
