//! IPAMClaims. An address is free only once its claim and its pods have all gone.

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use super::holdings::{Holder, Standing};
use super::problem::AttachmentProblem;
use super::{Attachment, AttachmentAllocator, AttachmentContext};
use crate::net::Mac;
use crate::objects::cluster::Cluster;
use crate::objects::pod_attachments::{Grant, Request};
use crate::objects::{IpamClaim, ObjectKey};

/// What a claim's status should say.
pub(crate) struct ClaimStatus {
    pub ips: Vec<IpNetwork>,
    pub owner_pod: SmolStr,
    /// A reason and a message.
    pub problem: Option<(&'static str, String)>,
}

/// A claim is sought in the pod's namespace, and then in the definition's.
pub(super) fn possible_claims(
    pod: &ObjectKey,
    request: &Request,
) -> impl Iterator<Item = ObjectKey> + use<> {
    let keys = request.claim.as_ref().map(|name| {
        [&pod.namespace, &request.definition.namespace]
            .map(|it| ObjectKey::new(it.clone(), name.clone()))
    });
    keys.into_iter().flatten()
}

impl AttachmentAllocator {
    /// The claim `key` has come, gone or changed.
    pub fn queue_claim(&mut self, key: &ObjectKey) {
        let users = Vec::from_iter(self.holdings.users_of(key).map(|it| it.object.clone()));
        self.queued_pods.extend(users);
        // A pod that already runs may name it too.
        let naming = self.by_claim.get(key).into_iter().flatten();
        self.queued_pods.extend(naming.cloned());
        self.queued_claims.insert(key.clone());
        self.retries_waiting = true;
    }

    /// The claim of this network that a pod's request leads to.
    pub(super) fn claim_named_by(&self, pod: &ObjectKey, request: &Request) -> Option<ObjectKey> {
        possible_claims(pod, request).find(|key| self.claims.contains_key(key))
    }

    pub(super) fn update_claim(&mut self, key: &ObjectKey, context: AttachmentContext) {
        self.refused_claims.remove(key);
        if let Some(Ok(lease)) = self.claims.remove(key) {
            self.holdings.release(&lease);
        }
        let claim = context.cluster.ipam_claims.get(key);
        let is_allowed = context
            .network
            .segment()
            .is_some_and(|it| it.allows_persistent_ips);
        let Some(claim) = claim.filter(|it| is_allowed && it.network == context.network.name)
        else {
            return;
        };
        let holder = Holder {
            standing: Standing::Claim,
            created: claim.created.clone(),
            object: key.clone(),
            attachment: SmolStr::default(),
            machine: None,
            claim: Some(key.clone()),
        };
        let outcome =
            (context.checked(&claim.ips, &context.segment_subnets())).and_then(|addresses| {
                let grant = Grant {
                    mac: Mac([0; 6]),
                    addresses,
                    tunnel_id: None,
                    is_primary: false,
                };
                self.hold(holder, grant)
            });
        self.refused_claims
            .extend(outcome.is_err().then(|| key.clone()));
        self.claims.insert(key.clone(), outcome);
    }

    pub(super) fn claimed_addresses(
        &self,
        key: &ObjectKey,
    ) -> Result<Vec<IpNetwork>, AttachmentProblem> {
        match self.claims.get(key) {
            Some(Ok(lease)) => Ok(lease.grant.addresses.clone()),
            Some(Err(problem)) => Err(problem.clone()),
            None => Err(AttachmentProblem::NoClaim(key.name.clone())),
        }
    }

    /// `None` for a claim that has no addresses and that no pod has tried to use.
    pub fn claim_status(&self, claim: &IpamClaim, cluster: &Cluster) -> Option<ClaimStatus> {
        let owner = self.holdings.users_of(&claim.key).find_map(|user| {
            let pod = cluster.pods.get(&user.object)?;
            let attachment = self
                .of(&pod.key)
                .iter()
                .find(|it| it.request.key == user.attachment);
            let grant = attachment.and_then(Attachment::recorded)?;
            (!self.is_on_standby(pod, grant, cluster)).then_some((&pod.key.name, grant))
        });
        let refusal_of_a_pod = || {
            let naming = self.by_claim.get(&claim.key)?.iter();
            naming
                .filter(|it| self.waiting.contains(*it))
                .find_map(|pod| {
                    let names_it = |it: &&Attachment| {
                        self.claim_named_by(pod, &it.request).as_ref() == Some(&claim.key)
                    };
                    self.of(pod).iter().find(names_it)?.outcome.as_ref().err()
                })
        };
        let problem = match self.claims.get(&claim.key)? {
            Err(problem) => Some(problem),
            Ok(_) if owner.is_some() => None,
            Ok(_) => refusal_of_a_pod(),
        };
        let ips = owner.map_or(&claim.ips, |(_, grant)| &grant.addresses);
        (problem.is_some() || !ips.is_empty()).then(|| ClaimStatus {
            ips: ips.clone(),
            owner_pod: owner.map(|(name, _)| name.clone()).unwrap_or_default(),
            problem: problem.map(|it| (it.reason(), it.to_string())),
        })
    }
}
