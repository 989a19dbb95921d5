//! Which objects still depend on our rows, because Go ovnkube has not written its own for them.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use ovnkube_ovsdb::{Atom, Record};
use serde_json::Value;

use super::rows::{OWN_EGRESS_NAMES, is_unclaimed_firewall_acl, owner_of};
use crate::api_server::api::Api;
use crate::objects::{
    AdminNetworkPolicy, BaselineAdminNetworkPolicy, ClusterNetworkPolicy, EgressFirewall, EgressIp,
    EgressService, Kind, NetworkPolicy, ObjectKey, Pod,
};
use crate::ovn::names::HAND_BACK_MARKER;
use crate::ovn::reconcile::Actual;
use crate::ovn::rows::Table;
use crate::ovn::tables::{Acl, AddressSet, Nat, PortGroup, RouterPolicy, SwitchPort};

/// For each description, the URL paths of what must all still exist for it to count.
type Candidates = BTreeMap<String, Vec<String>>;

/// Go ovnkube makes a group for the marker once it has done nodes, Services and pods. A controller
/// of ours would delete that group.
pub(super) fn marker_group(actual: &Actual) -> Option<ovnkube_ovsdb::Uuid> {
    let name = format!("{}:{}", HAND_BACK_MARKER.0, HAND_BACK_MARKER.1);
    let mut groups = actual.records(PortGroup::TABLE);
    let found =
        groups.find(|(_, it)| owner_of(PortGroup::TABLE, it) == Some(("NetworkPolicy", &name)));
    found.map(|(uuid, _)| uuid)
}

pub(super) fn go_has_started(actual: &Actual) -> bool {
    marker_group(actual).is_some()
}

/// Whether the object at `path` exists, or the list there has an item.
pub(super) async fn exists(api: &Api, path: &str) -> Result<bool> {
    match api.get::<Value>(path).await {
        Err(error) if error.is_not_found() => Ok(false),
        found => Ok(found?["items"].as_array().is_none_or(|it| !it.is_empty())),
    }
}

/// The objects that Go ovnkube has no rows for. One that has been deleted since needs none.
pub(super) async fn missing(actual: &Actual, api: &Api) -> Result<Vec<String>> {
    let mut missing = Vec::new();
    'candidates: for (description, paths) in policies(actual).into_iter().chain(egress(actual)) {
        for path in paths {
            if !exists(api, &path).await? {
                continue 'candidates;
            }
        }
        missing.push(description);
    }
    Ok(missing)
}

fn rows<'a>(actual: &'a Actual, table: &'static Table) -> impl Iterator<Item = &'a Record> {
    actual.records(table).map(|(_, row)| row)
}

fn policies(actual: &Actual) -> Candidates {
    let groups = rows(actual, PortGroup::TABLE).filter_map(|it| owner_of(PortGroup::TABLE, it));
    // A firewall has no group of its own. Go ovnkube rewrites all its ACLs in one transaction.
    let firewalls = (rows(actual, Acl::TABLE).filter(|acl| !is_unclaimed_firewall_acl(acl)))
        .filter_map(|acl| owner_of(Acl::TABLE, acl).filter(|it| it.0 == EgressFirewall::KIND));
    let written: HashSet<_> = groups.chain(firewalls).collect();
    let owners = rows(actual, Acl::TABLE).filter_map(|acl| owner_of(Acl::TABLE, acl));
    let candidate = |(kind, name): (&str, &str)| {
        let whole = ObjectKey::cluster_scoped(name);
        let path = match kind {
            "NetworkPolicy" => {
                let (namespace, name) = name.split_once(':')?;
                NetworkPolicy::path(&ObjectKey::new(namespace, name))
            }
            "AdminNetworkPolicy" => AdminNetworkPolicy::path(&whole),
            "BaselineAdminNetworkPolicy" => BaselineAdminNetworkPolicy::path(&whole),
            "ClusterNetworkPolicy" => ClusterNetworkPolicy::path(&whole),
            "EgressFirewall" => EgressFirewall::path(&ObjectKey::new(name, "default")),
            _ => return None,
        };
        Some((format!("{kind} {}", name.replace(':', "/")), vec![path]))
    };
    (owners
        .filter(|it| !written.contains(it))
        .filter_map(candidate))
    .collect()
}

/// Go ovnkube has a policy for each pod of this zone that we reroute, and a NAT row for each pod
/// that we translate.
fn egress(actual: &Actual) -> Candidates {
    let (policy, nat) = (RouterPolicy::TABLE, Nat::TABLE);
    let reroutes =
        || rows(actual, policy).filter(|it| policy.text(it, "action") == Some("reroute"));
    let rerouted: HashSet<_> = reroutes()
        .filter_map(|it| Some(policy.text(it, "match")?.rsplit_once(".src == ")?.1))
        .collect();
    let translated: HashSet<_> =
        (rows(actual, nat).filter_map(|it| nat.text(it, "logical_ip"))).collect();
    // An object's addresses of the two families can be in different zones.
    let translating: HashSet<_> = rows(actual, nat)
        .filter_map(|it| {
            Some((
                owner_of(nat, it)?,
                nat.text(it, "external_ip")?.contains(':'),
            ))
        })
        .collect();
    let local: HashSet<_> = rows(actual, SwitchPort::TABLE)
        .filter_map(|port| SwitchPort::TABLE.text(port, "addresses"))
        .flat_map(str::split_whitespace)
        .collect();

    let mut candidates = Candidates::new();
    for set in rows(actual, AddressSet::TABLE) {
        let Some(owner @ (kind, name)) = owner_of(AddressSet::TABLE, set) else {
            continue;
        };
        let Some(name) = OWN_EGRESS_NAMES.iter().find_map(|it| name.strip_prefix(it)) else {
            continue;
        };
        let object = match name.split_once('/') {
            Some((namespace, name)) => EgressService::path(&ObjectKey::new(namespace, name)),
            None => EgressIp::path(&ObjectKey::cluster_scoped(name)),
        };
        let set_name = AddressSet::TABLE.text(set, "name").unwrap_or_default();
        let is_rerouted = rerouted.contains(format!("${set_name}").as_str());
        let members = AddressSet::TABLE.value(set, "addresses").into_iter();
        for ip in members.flat_map(|it| it.atoms()).filter_map(Atom::as_str) {
            if is_rerouted && local.contains(ip) && !rerouted.contains(ip)
                || translating.contains(&(owner, ip.contains(':'))) && !translated.contains(ip)
            {
                let pods = format!(
                    "{}?fieldSelector=status.podIP%3D{ip}",
                    Pod::collection_path("")
                );
                let description = format!("{kind} {name}, for the pod at {ip}");
                candidates.insert(description, vec![object.clone(), pods]);
            }
        }
    }
    candidates
}
