//! From Kubernetes objects to northbound rows.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use foldhash::HashMap;
use ipnetwork::IpNetwork;
use ovnkube_ovsdb::Datum;
use serde::Serialize;
use serde_json::{Value, json};

use super::Projection;
use crate::config::{Config, ConfigError, FoundRanges};
use crate::ipam::NoPorts;
use crate::objects::cluster::{Cluster, ClusterChange};
use crate::objects::store::Change;
use crate::objects::{ObjectKey, misspelling};
use crate::ovn::release::OvnRelease;
use crate::ovn::rows::{Member, Row};

/// Gives the addresses and the northbound rows that a controller would, and does no I/O.
///
/// ```
/// use ovnkube_rs::{Config, Planner};
/// use serde_json::json;
///
/// let config = Config::builder().cluster_subnet("10.244.0.0/16".parse()?, 24).build()?;
/// let objects = [
///     json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "a"}}),
///     json!({"apiVersion": "v1", "kind": "Pod",
///            "metadata": {"namespace": "shop", "name": "web"}, "spec": {"nodeName": "a"}}),
/// ];
/// let planner = Planner::new(&config, objects)?;
/// assert_eq!(planner.node_subnets("a")[0].to_string(), "10.244.0.0/24");
/// assert_eq!(planner.pod_addresses("shop", "web")[0].to_string(), "10.244.0.3");
///
/// let rows = planner.rows();
/// let port = rows.iter().find(|row| row.name == "shop_web").ok_or("no port")?;
/// assert_eq!(port.columns["addresses"], "0a:58:0a:f4:00:03 10.244.0.3");
/// assert!(planner.problems().is_empty());
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Planner(pub(crate) Projection);

/// One row of OVN's northbound database. Its text is for reading: a release may plan otherwise.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PlannedRow {
    /// Such as `Logical_Switch`.
    pub table: &'static str,
    /// Its name, or its `k8s.ovn.org/id` where the table has no names.
    pub name: String,
    /// What it exists for, such as `Pod shop/web`.
    pub owner: String,
    /// The columns that are not empty. A set of one value is that value, and a set of rows is a
    /// list of their names.
    pub columns: BTreeMap<&'static str, Value>,
}

/// Settings or an object that cannot be planned with. It displays as one line.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlannerError {
    /// The address ranges, with the defaults filled in, do not fit together.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// An object does not decode, or its kind is misspelt.
    #[error("cannot read object {number}: {cause}")]
    #[non_exhaustive]
    Object {
        /// Its position among the objects, from 1.
        number: usize,
        /// What is wrong with it.
        cause: serde_json::Error,
    },
}

/// Why an object is not programmed as it asks. A controller would raise this as a warning Event.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The object's kind, such as `Pod`.
    pub kind: &'static str,
    /// Its namespace; `None` for a Node or a Namespace.
    pub namespace: Option<String>,
    /// Its name.
    pub name: String,
    /// The Event's reason, such as `PodAddressesExhausted`.
    pub reason: &'static str,
    /// The Event's message.
    pub message: String,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            name,
            message,
            ..
        } = self;
        match &self.namespace {
            Some(namespace) => write!(f, "{kind} {namespace}/{name}: {message}"),
            None => write!(f, "{kind} {name}: {message}"),
        }
    }
}

impl Planner {
    /// Takes Nodes, Pods, Services, EndpointSlices, Namespaces and NetworkPolicies, as JSON or as
    /// `k8s-openapi`'s types, and passes over other kinds and other API groups. A misspelt kind is
    /// an error. Subnets and addresses that are in their annotations are kept.
    pub fn new(
        config: &Config,
        objects: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<Self, PlannerError> {
        let mut cluster = Cluster::default();
        for (object, number) in objects.into_iter().zip(1..) {
            let change = serde_json::to_value(object).and_then(|it| change_for(&it));
            let unreadable = |cause| PlannerError::Object { number, cause };
            if let Some(change) = change.map_err(unreadable)? {
                cluster.apply(change);
            }
        }
        Ok(Self::of(config, &FoundRanges::default(), cluster)?)
    }

    pub(crate) fn of(
        config: &Config,
        found: &FoundRanges,
        mut cluster: Cluster,
    ) -> Result<Self, ConfigError> {
        let unproven = cluster
            .pods
            .iter()
            .filter(|pod| pod.proven_ips().is_empty());
        for mut pod in Vec::from_iter(unproven.cloned()) {
            pod.trust_annotation();
            if let Some(own) = pod
                .attachments
                .as_mut()
                .filter(|it| it.confirmed.is_empty())
            {
                let entries = own.annotated.iter();
                own.confirmed = entries
                    .map(|(key, it)| (key.clone(), it.to_grant()))
                    .collect();
            }
            cluster.apply(Change::Applied(pod).into());
        }
        let config = config.with_ranges(found)?;
        let ovn = OvnRelease::default();
        Ok(Self(Projection::new(config, cluster, &NoPorts, ovn)))
    }

    /// IPv4 first. Empty for a node that is unknown, or for which none is left.
    pub fn node_subnets(&self, node: &str) -> Vec<IpNetwork> {
        let allocation = self.0.inputs().nodes.get(node);
        allocation.iter().flat_map(|it| it.subnets()).collect()
    }

    /// IPv4 first. Empty for a pod that is not on the pod network, or has a problem.
    pub fn pod_addresses(&self, namespace: &str, name: &str) -> Vec<IpAddr> {
        let assignment = self.0.inputs().pods.get(&ObjectKey::new(namespace, name));
        assignment.map_or_else(Vec::new, |it| it.addresses.ips.to_vec())
    }

    /// Sorted by table and name.
    pub fn rows(&self) -> Vec<PlannedRow> {
        let mut rows = HashMap::default();
        let mut sets: HashMap<_, Vec<_>> = HashMap::default();
        for (owner, plan) in self.0.plans() {
            for row in plan.rows {
                let planned = PlannedRow {
                    table: row.key.table.name,
                    name: row.key.id.to_string(),
                    owner: owner.to_string(),
                    columns: plain_columns(&row),
                };
                rows.insert(row.key, planned);
            }
            for Member { set, element } in plan.members {
                sets.entry(set).or_default().push(element.name().clone());
            }
        }
        for (set, mut names) in sets {
            names.sort();
            names.dedup();
            if let Some(row) = rows.get_mut(&set.row) {
                let column = set.row.table.columns[set.column].name;
                row.columns.insert(column, json!(names));
            }
        }
        let mut rows = Vec::from_iter(rows.into_values());
        rows.sort_by(|a, b| (a.table, &a.name).cmp(&(b.table, &b.name)));
        rows
    }

    /// What a controller would raise as Events.
    pub fn problems(&self) -> Vec<Problem> {
        let warnings = self.0.plans().flat_map(|(_, plan)| plan.warnings);
        let problems = warnings.map(|warning| {
            let ObjectKey { namespace, name } = &warning.subject.key;
            Problem {
                kind: warning.subject.kind,
                namespace: (!namespace.is_empty()).then(|| namespace.to_string()),
                name: name.to_string(),
                reason: warning.reason,
                message: warning.message,
            }
        });
        problems.collect()
    }
}

/// An object without `apiVersion` is taken to be Kubernetes' own.
fn change_for(object: &Value) -> serde_json::Result<Option<ClusterChange>> {
    if let (Some(version), Some(kind)) = (object["apiVersion"].as_str(), object["kind"].as_str()) {
        misspelling::check(version, kind)
            .map_err(<serde_json::Error as serde::de::Error>::custom)?;
        if !ClusterChange::is_watched(version, kind) {
            return Ok(None);
        }
    }
    ClusterChange::applied(object)
}

pub(crate) fn plain_columns(row: &Row) -> BTreeMap<&'static str, Value> {
    let names = row.key.table.columns.iter().map(|column| column.name);
    (names.zip(&row.values))
        .filter(|(_, value)| !value.is_empty() && value.as_str() != Some(""))
        .map(|(name, value)| (name, plain(value)))
        .collect()
}

/// A column as ordinary JSON.
pub(crate) fn plain(datum: &Datum) -> Value {
    match datum.atoms() {
        _ if datum.is_map() => (datum.pairs().iter())
            .map(|(key, value)| (key.as_str().unwrap_or_default(), json!(value)))
            .collect(),
        [only] => json!(only),
        atoms => json!(atoms),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kubernetes_own_policies_are_planned_and_a_misspelt_one_is_an_error() {
        let rows = |version: &str, kind: &str| {
            let metadata = json!({"namespace": "a", "name": "p"});
            let policy = json!({"apiVersion": version, "kind": kind, "metadata": metadata});
            let planner = Planner::new(&Config::for_test(""), [policy]);
            planner.map(|planner| planner.rows().len())
        };
        let none = rows("v1", "ConfigMap").unwrap();
        assert!(rows("networking.k8s.io/v1", "NetworkPolicy").unwrap() > none);
        assert_eq!(rows("projectcalico.org/v3", "NetworkPolicy").unwrap(), none);
        let misspelt = rows("networking.k8s.io/v1", "Networkpolicy");
        assert!(matches!(
            misspelt,
            Err(PlannerError::Object { number: 1, .. })
        ));
    }

    #[test]
    fn a_problem_names_its_object_and_reason() {
        let metadata = json!({"name": "a", "annotations": {"k8s.ovn.org/node-id": "two"}});
        let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata});
        let problems = Planner::new(&Config::for_test(""), [node])
            .unwrap()
            .problems();
        let [problem] = &problems[..] else {
            panic!("{problems:?}")
        };
        assert_eq!(
            (
                problem.kind,
                &problem.namespace,
                &*problem.name,
                problem.reason
            ),
            ("Node", &None, "a", "MalformedAnnotation")
        );
        assert_eq!(problem.to_string(), format!("Node a: {}", problem.message));
    }
}
