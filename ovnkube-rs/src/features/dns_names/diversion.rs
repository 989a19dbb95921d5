//! The cluster router's policies that lead to the agents' DNS proxies, and that tell an agent when
//! the flows for an answer are installed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use smol_str::{SmolStr, ToSmolStr, format_smolstr};

use super::sets;
use crate::net::{Family, Subnet};
use crate::networks::{Network, host_link};
use crate::objects::dns_answers::{cluster_dns, serial_mac};
use crate::objects::warning::Warning;
use crate::objects::{DnsAnswers, Pod};
use crate::ovn::names::Link;
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::priorities::{DNS_SERIALS, REROUTE_TO_DNS_PROXY};
use crate::ovn::rows::{Map, joined};
use crate::ovn::tables::{AddressSet, Router, RouterPolicy};
use crate::topology::gateway::Gateway;
use crate::topology::{Inputs, acls};

fn clients_set(network: &Network, family: Family) -> SmolStr {
    network.scoped(family.pick("dns_clients_4", "dns_clients_6"))
}

fn servers_set(network: &Network, family: Family) -> SmolStr {
    network.scoped(family.pick("dns_servers_4", "dns_servers_6"))
}

fn serials_set(network: &Network) -> SmolStr {
    network.scoped_set("dns_serials")
}

/// The pods behind the cluster's DNS Service. The router sees a query after load balancing.
pub(super) fn servers(inputs: Inputs) -> impl Iterator<Item = IpAddr> {
    let service = cluster_dns();
    let slices = (inputs
        .cluster
        .endpoint_slices
        .in_namespace(&service.namespace))
    .filter(|it| it.service.as_ref() == Some(&service));
    let ips = slices.flat_map(|it| &it.endpoints).map(|it| it.ip);
    let is_pod = |&ip: &IpAddr| inputs.network.is_default() && inputs.network.is_pod_address(ip);
    BTreeSet::from_iter(ips.filter(is_pod)).into_iter()
}

pub(super) fn plan_sets(inputs: Inputs) -> Plan {
    let (network, mut plan) = (inputs.network, Plan::at(Stage::Foundation));
    let names = (network.families().filter(|_| network.is_default()))
        .flat_map(|family| [clients_set(network, family), servers_set(network, family)]);
    for name in names.chain([serials_set(network)]) {
        let external_ids = network.identity("DNSProxy", &name).external_ids();
        plan.add(AddressSet { name, external_ids });
    }
    for ip in servers(inputs) {
        let set = AddressSet::addresses(servers_set(network, Family::of(ip)));
        plan.join(set, ip.to_smolstr());
    }
    let policy = RouterPolicy {
        priority: DNS_SERIALS,
        r#match: format_smolstr!("eth.src == ${}", serials_set(network)),
        action: "drop",
        nexthops: Vec::new(),
        options: Map::default(),
        external_ids: Map::tagged(network.row_id("DNSProxy", ["serials"])),
    };
    plan.add_to(Router::policies(network.cluster_router()), policy);
    plan
}

/// A serial becomes an OpenFlow flow that is easy to watch for. Its stage follows those of the sets
/// and the ACLs, so once that flow exists, so do theirs.
pub(super) fn plan_serial(inputs: Inputs, answers: &DnsAnswers) -> Plan {
    let mut plan = Plan::at(Stage::GuardedPod);
    if sets::is_current(inputs, answers) {
        let mac = joined(
            serial_mac(answers.serial).map(|it| format!("{it:02x}")),
            ":",
        );
        let set = AddressSet::addresses(serials_set(inputs.network));
        plan.join(set, SmolStr::from(mac));
    }
    plan
}

pub(super) fn add_client(plan: &mut Plan, inputs: Inputs, ips: &[IpAddr]) {
    for &ip in ips {
        let set = AddressSet::addresses(clients_set(inputs.network, Family::of(ip)));
        plan.join(set, ip.to_smolstr());
    }
}

/// The host sees one source for a whole primary network, so a mark tells it which pod asks. It takes
/// only the queries for the cluster's DNS, and only if it has a proxy.
pub(super) fn add_tenant_client(
    plan: &mut Plan,
    inputs: Inputs,
    pod: &Pod,
    default_ips: &[IpAddr],
) {
    let queries = acls::either(inputs.pod_ips(pod).iter().filter_map(|&address| {
        let family = Family::of(address);
        let (ip, services) = (
            acls::ip(family),
            inputs.config.network.service_cidr(family)?,
        );
        Some(format!("({ip}.src == {address} && {ip}.dst == {services})"))
    }));
    if let Some(gateway) = Gateway::of(inputs, &pod.node).filter(|_| !queries.is_empty()) {
        let identity = inputs.network.identity("DNSReroute", &pod.key);
        let mark = (REROUTE_TO_DNS_PROXY, host_link::dns_mark(default_ips));
        let condition = format!("{queries} && (udp.dst == 53 || tcp.dst == 53)");
        gateway.add_mark(plan, &identity.with("node", &pod.node), mark, &condition);
    }
}

/// A host whose agent has no proxy would drop the queries, so its pods are not diverted.
pub(super) fn add_reroutes(plan: &mut Plan, inputs: Inputs, name: &str, has_servers: bool) {
    let Some((node, allocation)) = inputs
        .local_node(name)
        .filter(|_| inputs.network.is_default())
    else {
        return;
    };
    let has_proxy = inputs.dns_proxy_of(name).is_some();
    let problem = match (has_proxy, has_servers) {
        (false, _) => Some(
            "its agent has announced no DNS proxy; that needs the DNSAnswers CRD, a gateway, and \
             the same --enable flags as the controller"
                .to_owned(),
        ),
        (_, false) => Some(format!("the Service {} has no pods", cluster_dns())),
        _ => None,
    };
    plan.warnings.extend(problem.map(|problem| {
        let message = format!("policies learn no addresses of DNS names on this node: {problem}");
        Warning {
            is_zone_local: true,
            ..Warning::about(node, "DnsAnswersNotSeen", message)
        }
    }));
    let network = inputs.network;
    let router_port = Link::node(&network.node_switch(name)).router_port;
    for subnet in allocation.subnets().filter(|_| has_proxy) {
        let (family, ip) = (subnet.family(), acls::ip(subnet.family()));
        let (clients, servers) = (clients_set(network, family), servers_set(network, family));
        let policy = RouterPolicy {
            priority: REROUTE_TO_DNS_PROXY,
            r#match: format_smolstr!(
                "inport == \"{router_port}\" && {ip}.src == ${clients} && {ip}.dst == ${servers} \
                 && (udp.dst == 53 || tcp.dst == 53)"
            ),
            action: "reroute",
            nexthops: vec![subnet.management_address().to_smolstr()],
            options: Map::default(),
            external_ids: Map::tagged(network.row_id("DNSReroute", [name, ip])),
        };
        plan.add_to(Router::policies(network.cluster_router()), policy);
        (plan.needs).extend([clients, servers].map(|it| AddressSet::TABLE.key(it)));
    }
}
