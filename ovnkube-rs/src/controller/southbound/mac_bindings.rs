//! Removes the `Static_MAC_Binding` rows whose router is gone.
//!
//! Before OVN 25.09, ovn-northd never moves such a row to the datapath of a router that was made
//! again. The row's strong reference then keeps it from deleting the old datapath, and so from
//! committing anything at all. Once the row is gone, ovn-northd writes a new one if it is wanted.

use foldhash::{HashMap, HashSet};
use ovnkube_ovsdb::{Condition, Datum, Record, Transaction, Uuid};
use smol_str::SmolStr;
use tracing::info;

use crate::ovn::names::CLUSTER_ROUTER;
use crate::ovn::reconcile::Actual;
use crate::ovn::tables::{DatapathBinding, Router, SouthboundMacBinding};
use crate::topology::NodeChassis;

/// The northbound routers to which ovn-northd gives a datapath.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Routers {
    uuids: HashSet<Uuid>,
    names: HashSet<SmolStr>,
}

impl Routers {
    pub fn of(northbound: &Actual) -> Self {
        let (mut routers, disabled) = (Self::default(), Datum::from(false));
        for (uuid, record) in northbound.records(Router::TABLE) {
            if Router::TABLE.value(record, "enabled") != Some(&disabled) {
                routers.uuids.insert(uuid);
                let name = Router::TABLE.text(record, "name");
                routers.names.extend(name.map(SmolStr::from));
            }
        }
        routers
    }
}

/// The UUID of the datapath's northbound router, or `None` for a switch's datapath.
fn router_of(datapath: &Record) -> Option<Uuid> {
    let text = DatapathBinding::TABLE.entry(datapath, "external_ids", "logical-router")?;
    text.parse().ok()
}

pub(super) fn has_only_unknown_routers(southbound: &Actual, routers: &Routers) -> bool {
    let datapaths = southbound.records(DatapathBinding::TABLE);
    let mut found = datapaths.filter_map(|(_, row)| router_of(row)).peekable();
    found.peek().is_some() && !found.any(|router| routers.uuids.contains(&router))
}

/// Returns whether it added anything to `transaction`.
pub(super) fn remove_stale(
    southbound: &Actual,
    routers: &Routers,
    nodes: &HashMap<SmolStr, NodeChassis>,
    transaction: &mut Transaction,
) -> bool {
    // Skip the routers that we are about to create, since ovn-northd may see one before our replica
    // does.
    let gateways = nodes.values().filter_map(|it| it.gateway_router.as_deref());
    let being_made: HashSet<&str> = (gateways.chain([CLUSTER_ROUTER]))
        .filter(|name| !routers.names.contains(*name))
        .collect();
    let table = SouthboundMacBinding::TABLE;
    let stale_router = |binding: &Record| {
        let uuid = table.value(binding, "datapath")?.as_atom()?.as_uuid()?;
        let datapath = southbound.record(DatapathBinding::TABLE, uuid)?;
        let name = DatapathBinding::TABLE.entry(datapath, "external_ids", "name");
        let name = name.unwrap_or_default();
        let is_gone = !routers.uuids.contains(&router_of(datapath)?);
        (is_gone && !being_made.contains(name)).then_some(name)
    };
    let mut affected = HashSet::default();
    for (uuid, binding) in southbound.records(table) {
        if let Some(router) = stale_router(binding) {
            transaction.delete(table.name, &[Condition::uuid(uuid)]);
            if affected.insert(router) {
                info!("removing the southbound static MAC bindings of the former router {router}");
            }
        }
    }
    !affected.is_empty()
}
