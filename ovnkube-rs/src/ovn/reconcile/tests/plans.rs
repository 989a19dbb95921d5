//! A small cluster whose plans have the shapes of the real ones. Every name of ours starts with `our`.

use std::collections::BTreeMap;

use smol_str::{SmolStr, format_smolstr};

use crate::networks::Subject;
use crate::objects::ObjectKey;
use crate::ovn::plan::{Plan, Stage};
use crate::ovn::rows::{Element, Map, Member, Row, SetKey};
use crate::ovn::tables::{Acl, AddressSet, PortGroup, Switch, SwitchPort};

pub const DENY_GROUP: &str = "our-deny";
pub const DROP_RULE: &str = "our-drop";
pub const ALLOW_GROUP: &str = "our-allow";
pub const ALLOW_RULE: &str = "our-rule";
pub const PEERS: &str = "our-peers";

#[derive(Debug, Clone, Copy, Default)]
pub struct Pod {
    pub node: usize,
    /// Two pods with one address want the same member of the address set.
    pub address: usize,
    /// Its port has a value that the schema does not allow.
    pub invalid: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Cluster {
    /// Each node's subnet.
    pub nodes: [Option<usize>; 2],
    pub pods: [Option<Pod>; 4],
    /// The priority of the rule that isolates every pod. The schema allows up to 32767.
    pub isolation: Option<i64>,
    /// The priority of a rule that names the address set of all pods.
    pub policy: Option<i64>,
}

pub fn pod_owner(index: usize) -> Subject {
    Subject::Pod(ObjectKey::new("a", index.to_string()))
}

pub fn isolation_owner() -> Subject {
    Subject::Host("a".into())
}

fn switch(node: usize) -> SmolStr {
    format_smolstr!("our-node{node}")
}

fn at(stage: Stage) -> Plan {
    Plan {
        stage,
        ..Plan::default()
    }
}

fn join(plan: &mut Plan, set: SetKey, element: impl Into<Element>) {
    let element = element.into();
    plan.members.push(Member { set, element });
}

fn group_with_rule(stage: Stage, group: &str, rule: &str, priority: i64) -> Plan {
    let mut plan = at(stage);
    let acl = Acl {
        direction: "to-lport",
        priority,
        r#match: "ip".into(),
        action: "drop",
        external_ids: Map::tagged(rule),
        ..Acl::default()
    };
    let port_group = PortGroup {
        name: group.into(),
        ..PortGroup::default()
    };
    plan.rows = vec![port_group.into(), acl.into()];
    join(&mut plan, PortGroup::acls(group), Acl::TABLE.key(rule));
    plan
}

impl Cluster {
    /// Two isolated pods on a node, and a policy.
    pub fn small() -> Self {
        let pod = |address| Pod {
            address,
            ..Pod::default()
        };
        Self {
            nodes: [Some(0), None],
            pods: [Some(pod(0)), Some(pod(1)), None, None],
            isolation: Some(1000),
            policy: Some(1001),
        }
    }

    /// The plan of every owner that wants anything.
    pub fn plans(&self) -> BTreeMap<Subject, Plan> {
        let mut plans = BTreeMap::new();
        for (index, subnet) in self.nodes.iter().enumerate() {
            let Some(subnet) = subnet else { continue };
            let mut plan = at(Stage::Foundation);
            let other_config = Map::of("subnet", format!("10.{subnet}.0.0/24"))
                .with_some("exclude_ips", (*subnet == 1).then_some("10.1.0.2"));
            let name = switch(index);
            plan.rows.push(
                Switch {
                    name,
                    other_config,
                    ..Switch::default()
                }
                .into(),
            );
            plans.insert(Subject::Node(switch(index)), plan);
        }
        for (index, pod) in self.pods.iter().enumerate() {
            if let Some(pod) = pod.filter(|pod| self.nodes[pod.node].is_some()) {
                plans.insert(pod_owner(index), self.pod_plan(index, pod));
            }
        }
        // These use stages after the pods', so that only dependency ordering can commit them first.
        if let Some(priority) = self.isolation {
            let plan = group_with_rule(Stage::Policy, DENY_GROUP, DROP_RULE, priority);
            plans.insert(isolation_owner(), plan);
        }
        if let Some(priority) = self.policy {
            let mut rule = group_with_rule(Stage::Foundation, ALLOW_GROUP, ALLOW_RULE, priority);
            rule.needs.push(AddressSet::TABLE.key(PEERS));
            plans.insert(Subject::Pod(ObjectKey::new("a", "allow")), rule);
            let mut peers = at(Stage::Service);
            peers.rows.push(Row::from(AddressSet {
                name: PEERS.into(),
                ..AddressSet::default()
            }));
            plans.insert(Subject::Host("peers".into()), peers);
        }
        plans
    }

    fn pod_plan(&self, index: usize, pod: Pod) -> Plan {
        let mut plan = at(Stage::NewPod);
        let address = format_smolstr!("10.0.0.{}", pod.address);
        let port = Row::from(SwitchPort {
            name: format_smolstr!("our-pod{index}"),
            addresses: Some(address.clone()),
            tag_request: pod.invalid.then_some(5000),
            options: Map::of("requested-chassis", pod.node),
            ..SwitchPort::default()
        });
        join(&mut plan, Switch::ports(switch(pod.node)), port.key.clone());
        if self.isolation.is_some() {
            join(&mut plan, PortGroup::ports(DENY_GROUP), port.key.clone());
        }
        if self.policy.is_some() {
            join(&mut plan, AddressSet::addresses(PEERS), address);
        }
        plan.rows.push(port);
        plan
    }

    /// The owners whose rows the database refuses, and those that build on them.
    pub fn blocked(&self) -> Vec<Subject> {
        let isolation_is_refused = self.isolation.is_some_and(|priority| priority > 32_767);
        let pods = (0..self.pods.len()).filter(|&index| {
            self.pods[index].is_some_and(|pod| pod.invalid || isolation_is_refused)
        });
        let guard = isolation_is_refused.then(isolation_owner);
        pods.map(pod_owner).chain(guard).collect()
    }

    pub fn make_valid(&mut self) {
        self.isolation = self.isolation.map(|priority| priority.min(32_767));
        (self.pods.iter_mut().flatten()).for_each(|pod| pod.invalid = false);
    }
}
