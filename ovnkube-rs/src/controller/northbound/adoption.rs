//! Whether a database that does not say which cluster it is for, such as Go ovnkube's, fits this one.
//!
//! Two clusters can have the same node names and subnets, so pod UIDs and chassis ids count first.

use foldhash::HashSet;

use crate::objects::cluster::Cluster;
use crate::objects::{Node, Pod};
use crate::ovn::names::Link;
use crate::ovn::reconcile::Actual;
use crate::ovn::tables::{GatewayChassis, Router, RouterPort, SwitchPort};

/// A node that shows the database to be another cluster's. `None` if the database has no node, or
/// shares a node or a pod with `cluster`.
pub(super) fn node_of_another_cluster<'a>(
    actual: &'a Actual,
    cluster: &Cluster,
) -> Option<&'a str> {
    let rows = |table| actual.records(table).map(|(_, record)| record);
    let nodes = rows(RouterPort::TABLE)
        .filter_map(|port| RouterPort::TABLE.text(port, "name")?.strip_prefix("rtos-"));
    let first = nodes.min()?;

    let pinned = rows(GatewayChassis::TABLE)
        .filter_map(|pin| GatewayChassis::TABLE.text(pin, "chassis_name"));
    let gateways =
        rows(Router::TABLE).filter_map(|router| Router::TABLE.entry(router, "options", "chassis"));
    let chassis: HashSet<&str> = pinned.chain(gateways).collect();
    let has_node = |node: &Node| {
        let link = RouterPort::TABLE.key(Link::node(node.name()).router_port);
        let Some(port) = actual.find(&link) else {
            return false;
        };
        if let Some(id) = node.chassis_id().filter(|_| !chassis.is_empty()) {
            return chassis.contains(id.as_str());
        }
        let networks = RouterPort::TABLE.value(port, "networks").into_iter();
        let mut networks = (networks.flat_map(|set| set.atoms()))
            .filter_map(|text| text.as_str()?.parse::<ipnetwork::IpNetwork>().ok());
        networks.any(|it| {
            node.subnets
                .iter()
                .flatten()
                .any(|subnet| subnet.contains(it.ip()))
        })
    };
    if cluster.nodes.iter().any(has_node) {
        return None;
    }

    let uids: HashSet<&str> = rows(SwitchPort::TABLE)
        .filter_map(|port| SwitchPort::TABLE.entry(port, "options", "iface-id-ver"))
        .collect();
    let has_pod = |pod: &Pod| uids.contains(pod.revision.uid.as_str());
    (!cluster.pods.iter().any(has_pod)).then_some(first)
}
