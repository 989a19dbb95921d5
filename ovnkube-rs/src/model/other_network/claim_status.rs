//! The status that an IPAMClaim of this network should have.

use serde_json::json;

use super::OtherNetwork;
use crate::objects::IpamClaim;
use crate::objects::ipam_claim::ALLOCATED_CONDITION;
use crate::objects::patch::Patch;
use crate::topology::Inputs;

impl<F> OtherNetwork<F> {
    pub(super) fn claim_patch(
        &self,
        claim: &IpamClaim,
        Inputs {
            cluster, config, ..
        }: Inputs,
    ) -> Option<Patch> {
        let wanted = self
            .state
            .members
            .attachments
            .claim_status(claim, cluster)?;
        let success = (
            "SuccessfulAllocation",
            "its addresses are allocated".to_owned(),
        );
        let status = if wanted.problem.is_some() {
            "False"
        } else {
            "True"
        };
        let (reason, message) = wanted.problem.unwrap_or(success);
        let is_current = (&claim.ips, &claim.owner_pod) == (&wanted.ips, &wanted.owner_pod)
            && (claim.allocated.as_ref()).is_some_and(|it| {
                it.status == status && (status == "True" || it.message == message)
            });
        let status = json!({
            "ips": wanted.ips,
            "ownerPod": {"name": wanted.owner_pod},
            "conditions": [{"type": ALLOCATED_CONDITION, "status": status, "reason": reason, "message": message}],
        });
        (!is_current && config.roles.duties.manages_cluster)
            .then(|| Patch::apply_status(claim, "cluster-manager", status))
    }
}
