//! Keeps a take-over from removing the routes that Go ovnkube made for its annotations of external
//! gateways. They look like a policy's routes, so only the annotations tell.

use ovnkube_ovsdb::Record;

use crate::objects::ObjectId;
use crate::objects::cluster::Cluster;
use crate::objects::{Namespace, Pod};
use crate::ovn::reconcile::Actual;
use crate::ovn::rows::ID_TAG;
use crate::ovn::tables::Route;

/// Whether a route leads from a gateway router to an external gateway.
pub(super) fn is_gateway_route(route: &Record) -> bool {
    Route::TABLE.entry(route, "options", "ecmp_symmetric_reply") == Some("true")
        && (Route::TABLE.text(route, "output_port")).is_some_and(|it| it.starts_with("rtoe-GR_"))
}

/// Describes each of the two annotations that is in use, with one of its objects.
pub(super) fn in_use(actual: &Actual, cluster: &Cluster) -> Vec<String> {
    let is_gos = |route| {
        is_gateway_route(route) && Route::TABLE.entry(route, "external_ids", ID_TAG).is_none()
    };
    if !actual.records(Route::TABLE).any(|(_, route)| is_gos(route)) {
        return Vec::new();
    }
    let namespace = (cluster.namespaces.iter().find(|it| it.names_gateways)).map(|it| {
        (
            ObjectId::new::<Namespace>(it.key.clone()),
            "routing-external-gws",
        )
    });
    let pod = (cluster.pods.iter().find(|it| it.names_routed_namespaces))
        .map(|it| (ObjectId::new::<Pod>(it.key.clone()), "routing-namespaces"));
    let describe = |(object, annotation)| {
        format!(
            "gateways by annotation ({object} has the annotation k8s.ovn.org/{annotation}): replace \
             it with an AdminPolicyBasedExternalRoute while Go ovnkube still leads"
        )
    };
    namespace.into_iter().chain(pod).map(describe).collect()
}
