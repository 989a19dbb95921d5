//! Keeps a take-over from removing the routes that Go ovnkube made for its annotations of external
//! gateways. They look like a policy's routes, so only the annotations tell.

use ovnkube_ovsdb::Record;

use crate::objects::ObjectId;
use crate::objects::cluster::Cluster;
use crate::objects::{Namespace, Pod};
use crate::ovn::reconcile::Actual;
use crate::ovn::rows::ID_TAG;
use crate::ovn::tables::Route;

#[derive(Debug, thiserror::Error)]
#[error(
    "the northbound database has Go ovnkube's routes to external gateways, and {object} has the \
     annotation k8s.ovn.org/{annotation}, which this controller lacks; replace it with an \
     AdminPolicyBasedExternalRoute while Go ovnkube still leads"
)]
pub(crate) struct AnnotatedGateways {
    object: ObjectId,
    annotation: &'static str,
}

/// Whether a route leads from a gateway router to an external gateway.
pub(super) fn is_gateway_route(route: &Record) -> bool {
    Route::TABLE.entry(route, "options", "ecmp_symmetric_reply") == Some("true")
        && (Route::TABLE.text(route, "output_port")).is_some_and(|it| it.starts_with("rtoe-GR_"))
}

pub(super) fn check(actual: &Actual, cluster: &Cluster) -> Result<(), AnnotatedGateways> {
    let is_gos = |route| {
        is_gateway_route(route) && Route::TABLE.entry(route, "external_ids", ID_TAG).is_none()
    };
    if !actual.records(Route::TABLE).any(|(_, route)| is_gos(route)) {
        return Ok(());
    }
    let namespaces = (cluster.namespaces.iter().filter(|it| it.names_gateways)).map(|it| {
        (
            ObjectId::new::<Namespace>(it.key.clone()),
            "routing-external-gws",
        )
    });
    let pods = (cluster.pods.iter().filter(|it| it.names_routed_namespaces))
        .map(|it| (ObjectId::new::<Pod>(it.key.clone()), "routing-namespaces"));
    match namespaces.chain(pods).next() {
        Some((object, annotation)) => Err(AnnotatedGateways { object, annotation }),
        None => Ok(()),
    }
}
