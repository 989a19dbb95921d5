//! Tenants whose networks have one range: two that stay, and one that comes and goes with its namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use fastrand::Rng;
use http::Method;
use ovnkube_e2e::objects::{self, With, key_of};
use ovnkube_e2e::policy::Probe;
use ovnkube_e2e::recording::Traced;
use ovnkube_e2e::{ControlPlane, Kind};
use serde_json::{Value, json};

use super::churn::create_pod;
use crate::expect::{POD_NETWORKS, addresses_of};
use crate::isolation::open_ports;
use crate::networks::{address_on, labelled_namespace, layer2, layer3};
use crate::observer::{ByRow, elements, entry, table};

pub const FLAGS: [&str; 3] = [
    "--enable-network-segmentation",
    "--gateway-v4-masquerade-subnet=169.254.0.0/17",
    "--gateway-v6-masquerade-subnet=fd69::/112",
];
pub const KINDS: [Kind; 3] = [NETWORK, Kind::CLUSTER_NETWORK, DEFINITION];
pub const TRANSIENT_NETWORK: &str = "green_net";
/// The fate of a packet for an address that its sender's network lacks.
const NOWHERE: &str = "nowhere";
const NETWORK: Kind = Kind::USER_DEFINED_NETWORK;
const DEFINITION: Kind = Kind::ATTACHMENT_DEFINITION;
const TENANTS: [&str; 3] = ["red", "blue", "green"];
/// Of the first two tenants' Services.
const CLUSTER_IPS: [&str; 2] = ["172.30.0.31", "172.30.0.32"];

fn namespace(name: &str) -> Value {
    labelled_namespace(name, "k8s.ovn.org/primary-user-defined-network")
}

fn spec(is_routed: bool) -> Value {
    match is_routed {
        true => layer3("Primary", "10.5.0.0/22"),
        false => layer2("Primary", &["10.5.0.0/24"]),
    }
}

fn tenant_of(object: &Value) -> Option<&'static str> {
    TENANTS
        .into_iter()
        .find(|it| object["metadata"]["namespace"] == *it)
}

pub fn owns(object: &Value) -> bool {
    tenant_of(object).is_some()
}

fn is_deleted(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// Each lasting tenant gets a pod on both lasting nodes, and a Service in front of `web`.
pub fn populate(plane: &ControlPlane) -> Result<()> {
    let api = &plane.api;
    for ((name, cluster_ip), kind) in TENANTS
        .into_iter()
        .zip(CLUSTER_IPS)
        .zip(["NodePort", "ClusterIP"])
    {
        let key = |object: &str| format!("{name}/{object}");
        api.create(&namespace(name))?;
        api.put_spec(NETWORK, &key("net"), spec(name == "red"))?;
        for (node, pod) in (0..).zip(["web", "client"]) {
            create_pod(plane, &key(pod), node, "tenant")?;
            address_on(plane, &key(pod), &key("net"))?;
        }
        let backend = addresses_of(plane, &key("web"))?;
        api.patch_status(Kind::POD, &key("web"), &objects::running(&backend))?;
        api.create(
            &objects::service(&key("web"), &[cluster_ip]).with(json!({"spec": {"type": kind}})),
        )?;
        api.create(&objects::endpoint_slice(
            &key("web-1"),
            "web",
            &backend[..1],
        ))?;
    }
    Ok(())
}

pub fn step(plane: &ControlPlane, rng: &mut Rng) -> Result<()> {
    let (api, tenant) = (&plane.api, TENANTS[rng.usize(..4).min(2)]);
    let (pod, node) = (format!("{tenant}/pod-{}", rng.u8(..2)), rng.u16(..4));
    let (is_routed, ends) = (rng.bool(), rng.u8(..3) == 0);
    let key = format!("{tenant}/net");
    match api.find(NETWORK, &key)? {
        Some(network) if is_deleted(&network) => Ok(()),
        Some(_) if ends && tenant == "green" => {
            api.delete(NETWORK, &key)?;
            let pods = api.list(Kind::POD)?;
            let mut own = pods.iter().filter(|it| tenant_of(it) == Some(tenant));
            own.try_for_each(|it| api.delete(Kind::POD, &key_of(it)))
        }
        Some(_) if api.find(Kind::POD, &pod)?.is_some() => api.delete(Kind::POD, &pod),
        Some(_) => create_pod(plane, &pod, node, "tenant"),
        // No garbage collector runs here. The controller may finish the deletion at any moment.
        None if api.find(DEFINITION, &key)?.is_some() => {
            api.delete(DEFINITION, &key).ok();
            Ok(())
        }
        None => {
            let exists = api.find(Kind::NAMESPACE, tenant)?.is_some();
            if exists {
                delete_namespace(plane, tenant)?;
            }
            if !(exists && ends) {
                api.create(&namespace(tenant))?;
                api.put_spec(NETWORK, &key, spec(is_routed))?;
                create_pod(plane, &pod, node, "tenant")?;
            }
            Ok(())
        }
    }
}

/// No controller manager runs here to finish that.
fn delete_namespace(plane: &ControlPlane, name: &str) -> Result<()> {
    plane.api.delete(Kind::NAMESPACE, name)?;
    let emptied = (plane.api.get(Kind::NAMESPACE, name)?).with(json!({"spec": {"finalizers": []}}));
    let path = format!("{}/finalize", Kind::NAMESPACE.path(name));
    plane
        .api
        .request(Method::PUT, &path, Some(&emptied))
        .map(drop)
}

/// How many tenants' pods lack their network, and how many networks have yet to come or to go.
pub fn waiting(plane: &ControlPlane) -> Result<usize> {
    let api = &plane.api;
    let lacks_network = |pod: &&Value| {
        let entries = pod["metadata"]["annotations"][POD_NETWORKS].as_str();
        tenant_of(pod).is_some_and(|it| !entries.unwrap_or_default().contains(&format!("{it}/net")))
    };
    let definitions = api.list(DEFINITION)?;
    let has_id = |it: &&Value| it["metadata"]["annotations"]["k8s.ovn.org/network-id"].is_string();
    let built = BTreeSet::from_iter(definitions.iter().filter(has_id).map(key_of));
    let is_under_way = |it: &&Value| is_deleted(it) || !built.contains(&key_of(it));
    Ok(api.list(Kind::POD)?.iter().filter(lacks_network).count()
        + api.list(NETWORK)?.iter().filter(is_under_way).count())
}

/// The ports on the default network that are not locked, and the ports and load balancers that are
/// on another's network.
pub fn breaches(rows: &ByRow<Value>) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for tenant in TENANTS {
        let open = ["to-lport", "from-lport"]
            .into_iter()
            .flat_map(|it| open_ports(rows, tenant, it));
        found.extend(open.filter(|it| it.starts_with(&format!("{tenant}_"))));
    }
    let referred = |row: &Value, column: &str, table: &str| {
        let uuids = elements(&row[column])
            .iter()
            .filter_map(|it| it[1].as_str());
        Vec::from_iter(uuids.filter_map(|uuid| rows.get(table)?.get(uuid)))
    };
    for (_, datapath) in table(rows, "Logical_Switch").chain(table(rows, "Logical_Router")) {
        let network = entry(&datapath["external_ids"], "k8s.ovn.org/network");
        let tenant = network.and_then(|it| it.strip_suffix("_net"));
        let groups = referred(datapath, "load_balancer_group", "Load_Balancer_Group");
        let holders = groups.into_iter().chain([datapath]);
        let balancers = holders.flat_map(|it| referred(it, "load_balancer", "Load_Balancer"));
        for row in balancers.chain(referred(datapath, "ports", "Logical_Switch_Port")) {
            let id = |key| entry(&row["external_ids"], key);
            let namespace = match (id("k8s.ovn.org/owner"), id("pod")) {
                (Some(key), _) => key.split('/').next(),
                (_, Some(_)) => id("k8s.ovn.org/nad").and(id("namespace")),
                _ => continue,
            };
            if namespace.filter(|it| TENANTS.contains(it)) != tenant {
                found.insert(format!("{} on {}", row["name"], datapath["name"]));
            }
        }
    }
    found
}

/// From each tenant's pod to every address that a tenant's pod or Service has, and between the tenants
/// and the default network, each with the fate that it must have.
pub fn probes(plane: &ControlPlane) -> Result<Vec<Traced>> {
    let default: IpAddr = addresses_of(plane, "default/web")?[0].parse()?;
    let (mut pods, mut ports) = (Vec::new(), BTreeMap::new());
    for pod in plane.api.list(Kind::POD)? {
        let Some(tenant) = tenant_of(&pod) else {
            continue;
        };
        let key = key_of(&pod);
        let own: IpAddr = address_on(plane, &key, &format!("{tenant}/net"))?.parse()?;
        let locked: IpAddr = addresses_of(plane, &key)?[0].parse()?;
        let port = key.replace('/', "_");
        ports.insert(
            (tenant, SocketAddr::new(own, 8080)),
            format!("{tenant}.net_{port}"),
        );
        pods.push((tenant, port, own, locked));
    }
    for (tenant, ip) in TENANTS.into_iter().zip(CLUSTER_IPS) {
        ports.insert(
            (tenant, SocketAddr::new(ip.parse()?, 80)),
            format!("{tenant}.net_{tenant}_web"),
        );
    }
    let mut destinations = BTreeSet::from_iter(ports.keys().map(|(_, to)| *to));
    destinations.insert((default, 8080).into());
    let traced = |port: &str, source, destination, fate: &str| Traced {
        port: port.to_owned(),
        probe: Probe {
            source,
            destination,
            protocol: "tcp",
        },
        fate: fate.to_owned(),
    };
    let mut probes = Vec::new();
    for (tenant, port, own, locked) in pods {
        probes.push(traced(
            "default_web",
            default,
            (locked, 8080).into(),
            "dropped",
        ));
        probes.push(traced(&port, locked, (default, 8080).into(), "dropped"));
        let port = format!("{tenant}.net_{port}");
        for &to in &destinations {
            let fate = ports.get(&(tenant, to)).map_or(NOWHERE, String::as_str);
            probes.extend((fate != port).then(|| traced(&port, own, to, fate)));
        }
    }
    Ok(probes)
}

/// A router asks its own network's pods for an address that it does not know, and a trace shows
/// them as the packet's fate.
pub fn allows(expected: &Traced, fate: &str) -> bool {
    let network = |port: &str| port.split_once('_').map(|(it, _)| it.to_owned());
    let is_own = |port| network(port) == network(&expected.port);
    match expected.fate.as_str() {
        NOWHERE => ["dropped", "gateway"].contains(&fate) || fate.split(',').all(is_own),
        exact => exact == fate,
    }
}
