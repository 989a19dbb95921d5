//! A selected pod's routes on its node's gateway router, and the BFD sessions that watch their hops.
//!
//! A router policy could match a set of pods, but OVN keeps a connection with its hop only for a
//! route, and a route matches one prefix.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnetwork::IpNetwork;
use ovnkube_ovsdb::{Atom, Datum};
use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use super::node_rows;
use super::reach::Reach;
use crate::net::Family;
use crate::objects::Pod;
use crate::objects::external_route::Hops;
use crate::ovn::names::Link;
use crate::ovn::plan::Plan;
use crate::ovn::rows::{Map, Row};
use crate::ovn::tables::{AddressSet, Bfd, NorthboundGlobal, Route, Router};
use crate::topology::Inputs;
use crate::topology::gateway::Gateway;

/// The name of a node's gateway router, if that can send to next hops.
fn router_of<'a>(inputs: Inputs<'a>, node: &str) -> Option<(SmolStr, Reach<'a>)> {
    let reach = Reach::of(inputs.cluster.node(node)?, inputs.config, inputs.ovn).ok()?;
    Some((Gateway::of(inputs, node)?.router(), reach))
}

pub(super) fn add_pod(plan: &mut Plan, inputs: Inputs, pod: &Pod, hops: &Hops) {
    let router = router_of(inputs, &pod.node);
    for &address in inputs.pod_ips(pod) {
        let family = Family::of(address);
        if !inputs.network.families().any(|it| it == family) {
            continue;
        }
        let selected = node_rows::selected_pods(inputs, family);
        plan.join(AddressSet::addresses(selected), address.to_smolstr());
        (plan.guards).push(node_rows::steering_policy(inputs, &pod.node, family));
        if let Some((router, reach)) = &router {
            for hop in reach.usable(hops, family) {
                add_route(plan, inputs, router, address, hop);
            }
        }
    }
}

fn add_route(
    plan: &mut Plan,
    inputs: Inputs,
    router: &SmolStr,
    source: IpAddr,
    (hop, has_bfd): (IpAddr, bool),
) {
    let port = Link::external(router).router_port;
    let (prefix, next_hop) = (IpNetwork::from(source).to_smolstr(), hop.to_smolstr());
    // With two copies, the last hop that is up still forms an ECMP group.
    let copies = match inputs.ovn.groups_a_lone_symmetric_route() {
        true => &["0"][..],
        false => &["0", "1"],
    };
    for &copy in copies {
        let parts = [router.as_str(), &prefix, &next_hop, copy];
        let id = inputs.network.row_id("ExternalRoute", parts);
        let route = Route {
            ip_prefix: prefix.clone(),
            nexthop: next_hop.clone(),
            policy: Some("src-ip"),
            output_port: Some(port.clone()),
            options: Map::of("ecmp_symmetric_reply", true),
            external_ids: Map::tagged(&id),
            ..Route::default()
        };
        plan.add_to(Router::static_routes(router.clone()), route);
        if has_bfd {
            let session = Bfd::TABLE.key(format_smolstr!("{port} {hop}"));
            plan.join(Route::bfd(id), session);
        }
    }
}

/// OVN leaves a session idle until a route refers to it.
pub(super) fn add_sessions<'a>(
    plan: &mut Plan,
    inputs: Inputs,
    node: &str,
    policies: impl Iterator<Item = &'a Hops>,
) {
    let Some((router, reach)) = router_of(inputs, node) else {
        return;
    };
    let mut watched = BTreeSet::new();
    for hops in policies {
        let usable = (inputs.network.families()).flat_map(|family| reach.usable(hops, family));
        watched.extend(usable.filter_map(|(hop, has_bfd)| has_bfd.then_some(hop)));
    }
    let port = Link::external(&router).router_port;
    for hop in watched.into_iter().map(|hop| hop.to_smolstr()) {
        plan.add(Bfd {
            logical_port: port.clone(),
            external_ids: Map::tagged(inputs.network.row_id("Bfd", [port.as_str(), &hop])),
            dst_ip: hop,
        });
    }
}

/// Has ovn-controller forget the connections that are pinned to a hop, once that is removed or down.
pub(super) fn add_hop_monitor(plan: &mut Plan, inputs: Inputs) {
    if !inputs.ovn.flushes_lost_hops() {
        return;
    }
    let option = ["ecmp_nexthop_monitor_enable", "true"]
        .map(Atom::from)
        .into();
    let table = NorthboundGlobal::TABLE;
    let global = plan.rows.iter_mut().find(|row| row.key.table == table);
    // `options` is the first column. A row of that alone leaves a central database its name.
    match global.and_then(|row| row.values.first_mut()) {
        Some(options) => *options = Datum::map(options.pairs().iter().cloned().chain([option])),
        None => drop(plan.add(Row::new(table, vec![Datum::map([option])]))),
    }
}
