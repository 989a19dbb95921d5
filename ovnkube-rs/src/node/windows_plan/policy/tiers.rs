//! The policies that apply to one direction of a pod, as tiers of rules over addresses and port numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::rc::Rc;

use ipnetwork::IpNetwork;
use smol_str::SmolStr;

use super::addresses::Addresses;
use super::allowed::{Budget, Rule};
use crate::config::Config;
use crate::net::selector::Selector;
use crate::net::{Family, Subnet};
use crate::objects::admin_policy::{self, Action, RankedRule, Tier};
use crate::objects::cluster::Cluster;
use crate::objects::egress_firewall::{self, Destination};
use crate::objects::network_policy::{Direction, Peer, Port, PortName};
use crate::objects::{NetworkPolicy, ObjectKey, Pod};

pub(super) struct Tiers {
    /// In the order of evaluation. What none decides is allowed.
    pub rules: Vec<Vec<Rule>>,
    /// The node's own addresses that no admin rule denies. They stay admitted past any limit, so that
    /// kubelet's probes work.
    pub host: Addresses,
    /// The rules that fail closed.
    pub problems: BTreeSet<String>,
}

/// A set of peers that takes a search to find.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Search {
    InNamespace(SmolStr, Selector),
    /// The selectors of the namespaces and of their pods.
    Pods(Selector, Selector),
    Nodes(Selector),
    /// The addresses from which Linux hosts reach pods.
    ManagementPorts,
}

/// Makes each search once, however many pods and rules need it.
pub(super) struct Resolver<'a> {
    cluster: &'a Cluster,
    config: &'a Config,
    node: &'a str,
    found: BTreeMap<Search, Rc<Addresses>>,
    /// The pods that give each number to a named port.
    holders: BTreeMap<PortName, Rc<BTreeMap<u16, Addresses>>>,
    /// Whether a rule has depended on Pods or Nodes elsewhere.
    pub needs_peers: bool,
}

impl<'a> Resolver<'a> {
    pub fn new(cluster: &'a Cluster, config: &'a Config, node: &'a str) -> Self {
        Self {
            cluster,
            config,
            node,
            found: BTreeMap::new(),
            holders: BTreeMap::new(),
            needs_peers: false,
        }
    }

    pub fn tiers(&mut self, pod: &Pod, direction: Direction, budget: &mut Budget) -> Tiers {
        let node = (self.cluster.node(self.node)).filter(|_| direction == Direction::Ingress);
        let mut host = Addresses::of(node.into_iter().flat_map(|it| it.all_addresses()));
        let from_host = every_port(Action::Allow, host.clone());
        let mut side = SideResolver {
            resolver: self,
            pod,
            direction,
            budget,
            problems: BTreeSet::new(),
        };
        let admin = side.admin_tier(Tier::Admin);
        for rule in admin.iter().filter(|it| it.action == Action::Deny) {
            for peers in &rule.peers {
                host.subtract(&host.intersection(peers));
            }
        }
        let isolating = side.network_policies();
        let last = isolating.unwrap_or_else(|| side.admin_tier(Tier::Baseline));
        Tiers {
            rules: vec![side.firewall(), admin, vec![from_host], last],
            host,
            problems: side.problems,
        }
    }

    fn selects_namespace(&self, selector: &Selector, name: &str) -> bool {
        // A namespace that has not arrived yet is among all namespaces, whatever its labels are.
        let namespace = self.cluster.namespace(name);
        selector.is_empty() || namespace.is_some_and(|it| selector.matches(&it.labels))
    }

    fn find(&mut self, search: Search) -> Rc<Addresses> {
        self.needs_peers = true;
        if let Some(found) = self.found.get(&search) {
            return found.clone();
        }
        let Cluster { pods, nodes, .. } = self.cluster;
        let found = Rc::new(match &search {
            Search::InNamespace(name, selector) => addresses_of(pods.in_namespace(name), selector),
            Search::Pods(namespaces, selector) => {
                let names = (pods.namespaces()).filter(|it| self.selects_namespace(namespaces, it));
                addresses_of(names.flat_map(|name| pods.in_namespace(name)), selector)
            }
            Search::Nodes(selector) => {
                let selected = nodes.iter().filter(|node| selector.matches(&node.labels));
                Addresses::of(selected.flat_map(|node| node.policy_addresses()))
            }
            Search::ManagementPorts => {
                let subnets = nodes.iter().flat_map(|node| &node.subnets).flatten();
                Addresses::of(subnets.map(|subnet| subnet.management_address()))
            }
        });
        self.found.insert(search, found.clone());
        found
    }

    fn holders(&mut self, name: &PortName) -> Rc<BTreeMap<u16, Addresses>> {
        self.needs_peers = true;
        let holders = self.holders.entry(name.clone()).or_insert_with(|| {
            let mut holders = BTreeMap::<_, Addresses>::new();
            for pod in self.cluster.pods.iter().filter(|it| it.is_on_pod_network()) {
                if let Some(number) = pod.port_number(name) {
                    let addresses = Addresses::of(pod.proven_ips().iter().copied());
                    holders.entry(number).or_default().add(&addresses);
                }
            }
            Rc::new(holders)
        });
        holders.clone()
    }

    /// Whether the policy is past a limit of the controller's, and so allows nothing on Linux either.
    fn is_refused(&self, policy: &NetworkPolicy) -> bool {
        let numbers = |_, selector: Option<&Selector>, port: &PortName| {
            let pods = self.cluster.pods.in_namespace(&policy.key.namespace);
            let pods = pods.filter(|pod| {
                pod.is_on_pod_network() && selector.is_none_or(|it| it.matches(&pod.labels))
            });
            BTreeSet::from_iter(pods.filter_map(|pod| pod.port_number(port))).len()
        };
        policy.refusal(numbers).is_some()
    }
}

fn addresses_of<'a>(pods: impl Iterator<Item = &'a Pod>, selector: &Selector) -> Addresses {
    let selected = pods.filter(|pod| pod.is_on_pod_network() && selector.matches(&pod.labels));
    Addresses::of(selected.flat_map(Pod::proven_ips).copied())
}

fn every_port(action: Action, peers: Addresses) -> Rule {
    Rule {
        action,
        peers: vec![Rc::new(peers)],
        ports: None,
    }
}

/// Resolves the rules of one direction of one pod.
struct SideResolver<'a, 'b> {
    resolver: &'b mut Resolver<'a>,
    pod: &'b Pod,
    direction: Direction,
    budget: &'b mut Budget,
    problems: BTreeSet<String>,
}

impl SideResolver<'_, '_> {
    /// Both the firewall and the policies must allow a connection, so the firewall is the first tier
    /// and its Allow is a Pass.
    fn firewall(&mut self) -> Vec<Rule> {
        let key = ObjectKey::new(self.pod.key.namespace.clone(), egress_firewall::NAME);
        let firewall = self.resolver.cluster.egress_firewalls.get(&key);
        let Some(firewall) = firewall.filter(|_| self.direction == Direction::Egress) else {
            return Vec::new();
        };
        let multicast = IpNetwork::new(Ipv4Addr::new(224, 0, 0, 0).into(), 4);
        let exempt = (self.resolver.config.network.pod_ranges(Family::V4)).chain(multicast);
        let mut rules = vec![every_port(Action::Pass, Addresses::of(exempt))];
        for (index, rule) in firewall.spec.rules.iter().enumerate() {
            let peers = match &rule.to {
                Destination::Network(cidr) => Rc::new(Addresses::of([*cidr])),
                Destination::Nodes(selector) => self.resolver.find(Search::Nodes(selector.clone())),
                Destination::DomainName(_) => {
                    self.domain_name(format!("EgressFirewall {key}"), index, rule.allows)
                }
                Destination::Nothing => continue,
                Destination::Everything => Rc::new(Addresses::all()),
            };
            let action = match rule.allows {
                true => Action::Pass,
                false => Action::Deny,
            };
            self.push(&mut rules, action, vec![peers], rule.ports.as_deref());
        }
        rules
    }

    fn admin_tier(&mut self, tier: Tier) -> Vec<Rule> {
        let mut rules = Vec::new();
        for ranked in self.resolver.cluster.rules_of_tier(tier, self.direction) {
            let RankedRule { policy, rule, .. } = ranked;
            let subject = &policy.spec.subject;
            if !subject.pods.matches(&self.pod.labels)
                || !(self.resolver).selects_namespace(&subject.namespaces, &self.pod.key.namespace)
            {
                continue;
            }
            let mut action = rule.action;
            let resolve = |peer: &admin_policy::Peer| match peer {
                admin_policy::Peer::Pods(it) => {
                    (self.resolver).find(Search::Pods(it.namespaces.clone(), it.pods.clone()))
                }
                admin_policy::Peer::Nodes(it) => self.resolver.find(Search::Nodes(it.clone())),
                admin_policy::Peer::Network(cidr) => Rc::new(Addresses::of([*cidr])),
                admin_policy::Peer::DomainName(_) => {
                    if action == Action::Pass {
                        action = Action::Deny;
                    }
                    self.domain_name(policy.to_string(), ranked.index, action == Action::Allow)
                }
            };
            let peers = match &rule.peers {
                Some(peers) => peers.iter().map(resolve).collect(),
                None => vec![Rc::new(Addresses::all())],
            };
            self.push(&mut rules, action, peers, rule.ports.as_deref());
        }
        rules
    }

    /// `None` if no policy isolates the pod.
    fn network_policies(&mut self) -> Option<Vec<Rule>> {
        let (pod, mut rules) = (self.pod, None);
        let policies = (self.resolver.cluster.network_policies).in_namespace(&pod.key.namespace);
        for policy in policies.filter(|it| it.subjects.matches(&pod.labels)) {
            let Some(written) = policy.rules(self.direction) else {
                continue;
            };
            let rules = rules.get_or_insert_with(Vec::new);
            if self.resolver.is_refused(policy) {
                continue;
            }
            for rule in written {
                let peers = match &rule.peers {
                    Some(peers) => peers.iter().flat_map(|it| self.peer(it)).collect(),
                    None => vec![Rc::new(Addresses::all())],
                };
                self.push(rules, Action::Allow, peers, rule.ports.as_deref());
            }
        }
        (rules.as_mut()?).push(every_port(Action::Deny, Addresses::all()));
        rules
    }

    fn peer(&mut self, peer: &Peer) -> Vec<Rc<Addresses>> {
        let (namespaces, pods) = match peer {
            Peer::Pods { namespaces, pods } => (namespaces, pods),
            Peer::Block(block) => {
                let mut addresses = Addresses::of([block.cidr]);
                addresses.subtract(&Addresses::of(block.except.iter().copied()));
                return vec![Rc::new(addresses)];
            }
        };
        let selector = pods.clone().unwrap_or_default();
        let Some(namespaces) = namespaces else {
            let own = self.pod.key.namespace.clone();
            return vec![self.resolver.find(Search::InNamespace(own, selector))];
        };
        let mut found = vec![(self.resolver).find(Search::Pods(namespaces.clone(), selector))];
        let hosts = self.resolver.config.policy.host_network_namespace.as_ref();
        if pods.is_none() && hosts.is_some_and(|it| self.resolver.selects_namespace(namespaces, it))
        {
            found.push(self.resolver.find(Search::ManagementPorts));
        }
        found
    }

    /// A Windows node does not see its pods' DNS answers, so a name could stand for any address.
    fn domain_name(&mut self, policy: String, index: usize, allows: bool) -> Rc<Addresses> {
        let (effect, peers) = match allows {
            true => ("allow nothing", Addresses::default()),
            false => ("deny every destination", Addresses::all()),
        };
        self.problems.insert(format!(
            "Windows cannot match DNS names, so those in egress[{index}] of {policy} {effect}"
        ));
        Rc::new(peers)
    }

    /// Adds a rule. On egress, a named port adds one more for each number that the peers give it.
    fn push(
        &mut self,
        rules: &mut Vec<Rule>,
        action: Action,
        peers: Vec<Rc<Addresses>>,
        ports: Option<&[Port]>,
    ) {
        let mut numbered = Vec::new();
        for port in ports.into_iter().flatten() {
            match port {
                Port::Numbered(protocol, numbers) => numbered.push((*protocol, numbers.clone())),
                Port::Named(name) if self.direction == Direction::Ingress => {
                    let number = self.pod.port_number(name);
                    numbered.extend(number.map(|it| (name.protocol, it..=it)));
                }
                Port::Named(name) => {
                    for (&number, holders) in self.resolver.holders(name).iter() {
                        let steps = peers.len().saturating_mul(holders.range_count());
                        // Once the budget is spent nothing is allowed, so no rule is missed.
                        if self.budget.spend(steps).is_none() {
                            return;
                        }
                        let common = peers.iter().map(|it| holders.intersection(it));
                        let peers = Vec::from_iter(common.filter(|it| !it.is_empty()).map(Rc::new));
                        rules.extend((!peers.is_empty()).then(|| Rule {
                            action,
                            peers,
                            ports: Some(vec![(name.protocol, number..=number)]),
                        }));
                    }
                }
            }
        }
        rules.push(Rule {
            action,
            peers,
            ports: ports.map(|_| numbered),
        });
    }
}
