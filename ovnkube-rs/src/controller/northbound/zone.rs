//! Keeps a controller off the database of another zone, whose nodes it would take for remote ones.

use ovnkube_ovsdb::{Condition, Monitor, Replica, TableRequest};
use smol_str::SmolStr;

use crate::config::GLOBAL_ZONE;
use crate::ovn::names::{CLUSTER_ROUTER, TRANSIT_SWITCH};

#[derive(Debug, thiserror::Error)]
#[error(
    "the northbound database belongs to zone {found}, and this is zone {zone}; correct --zone, \
     --enable-interconnect or --nb-address, or start with an empty database"
)]
pub(crate) struct OtherZone {
    found: SmolStr,
    zone: SmolStr,
}

pub(super) fn monitor(database: &str) -> Monitor {
    let named = |table, name| {
        TableRequest::records(table, ["name"]).condition(Condition::equal("name", name))
    };
    Monitor::new(database)
        .table(TableRequest::records("NB_Global", ["name"]))
        .table(named("Logical_Switch", TRANSIT_SWITCH))
        .table(named("Logical_Router", CLUSTER_ROUTER))
}

pub(super) fn check(replica: &Replica, zone: &SmolStr) -> Result<(), OtherZone> {
    let first_row = |table| replica.records(replica.handle(table)?).iter().next();
    let name = first_row("NB_Global").and_then(|(_, global)| global[0].as_str());
    let has_transit_switch = first_row("Logical_Switch").is_some();
    let has_router = first_row("Logical_Router").is_some();
    // Without a transit switch the database is central, whatever its operator has named it.
    let found = name
        .filter(|name| has_transit_switch && !name.is_empty())
        .unwrap_or(GLOBAL_ZONE);
    if has_router && found != zone {
        return Err(OtherZone {
            found: found.into(),
            zone: zone.clone(),
        });
    }
    Ok(())
}
