//! Has the integration bridge send IPFIX, sFlow and NetFlow records to the configured collectors.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ovnkube_ovsdb::{Condition, Datum, Mutation, Uuid};

use crate::config::Config;
use crate::config::flow_export::{Collector, FlowExport};
use crate::node::linux::ovs::{Changes, INTEGRATION_BRIDGE, Ipfix, NetFlow, Ovs, Rows, SFlow};
use crate::node::linux::{Agent, AgentError, management};
use crate::node::own_node::OwnNode;
use crate::node::reconcile::Reconciler;

/// The key and value in `external_ids` that make a row ours.
const OWNER: (&str, &str) = ("k8s.ovn.org/owner", "ovnkube-rs");
const NETFLOW_ACTIVE_TIMEOUT: i64 = 60;

type Columns = Vec<(&'static str, Datum)>;

#[derive(Clone, Copy)]
enum Format {
    Ipfix,
    SFlow,
    NetFlow,
}

/// The row that the bridge refers to.
struct Exporter {
    row: Uuid,
    is_ours: bool,
    targets: BTreeSet<String>,
    tuning: Columns,
}

impl Format {
    const ALL: [Self; 3] = [Self::Ipfix, Self::SFlow, Self::NetFlow];

    /// Its table, and the bridge's column, which is also the start of its flag.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Ipfix => ("IPFIX", "ipfix"),
            Self::SFlow => ("sFlow", "sflow"),
            Self::NetFlow => ("NetFlow", "netflow"),
        }
    }

    fn wanted(self, settings: &FlowExport) -> (&[Collector], Columns) {
        match self {
            Self::Ipfix => {
                let seconds = Some(settings.ipfix_cache_seconds);
                let numbers = [settings.ipfix_sampling, settings.ipfix_cache_flows, seconds];
                (&settings.ipfix, ipfix(numbers.map(|it| it.map(i64::from))))
            }
            Self::SFlow => (&settings.sflow, sflow(Some(management::NAME))),
            Self::NetFlow => (&settings.netflow, netflow(NETFLOW_ACTIVE_TIMEOUT)),
        }
    }

    fn actual(self, rows: Rows) -> Option<Exporter> {
        let bridge = rows.bridge(INTEGRATION_BRIDGE)?;
        let (row, ids, targets, tuning) = match self {
            Self::Ipfix => {
                let it: &Ipfix = rows.table().get(bridge.ipfix?)?;
                let tuning = ipfix([it.sampling, it.cache_max_flows, it.cache_active_timeout]);
                (bridge.ipfix?, &it.external_ids, &it.targets, tuning)
            }
            Self::SFlow => {
                let it: &SFlow = rows.table().get(bridge.sflow?)?;
                let tuning = sflow(it.agent.as_deref());
                (bridge.sflow?, &it.external_ids, &it.targets, tuning)
            }
            Self::NetFlow => {
                let it: &NetFlow = rows.table().get(bridge.netflow?)?;
                let tuning = netflow(it.active_timeout);
                (bridge.netflow?, &it.external_ids, &it.targets, tuning)
            }
        };
        Some(Exporter {
            row,
            is_ours: ids.get(OWNER.0).is_some_and(|it| it == OWNER.1),
            targets: targets.clone(),
            tuning,
        })
    }

    /// Changes the bridge's reference, unless someone else has changed it meanwhile.
    fn replace(self, old: Option<Uuid>, new: Datum, changes: &mut Changes) {
        let (_, column) = self.names();
        let bridge = [
            Condition::equal("name", INTEGRATION_BRIDGE),
            Condition::equal(column, Datum::set(old)),
        ];
        (changes.transaction).update("Bridge", &bridge, [(column, new)]);
    }

    fn remove(self, rows: Rows, changes: &mut Changes) {
        if let Some(ours) = self.actual(rows).filter(|it| it.is_ours) {
            self.replace(Some(ours.row), Datum::default(), changes);
        }
    }

    /// The error says why the records cannot be sent.
    fn plan(
        self,
        settings: &FlowExport,
        own_address: Option<IpAddr>,
        rows: Rows,
        changes: &mut Changes,
    ) -> Result<(), String> {
        let ((table, column), (collectors, tuning)) = (self.names(), self.wanted(settings));
        if collectors.is_empty() {
            self.remove(rows, changes);
            return Ok(());
        }
        let target = |it: &Collector| {
            Some(SocketAddr::new(it.address.or(own_address)?, it.port).to_string())
        };
        let targets: Option<BTreeSet<_>> = collectors.iter().map(target).collect();
        let targets = targets.ok_or_else(|| {
            format!("--{column}-targets has a port alone, and the Node has no InternalIP")
        })?;
        let mut row = tuning.clone();
        row.push(("targets", Datum::set(targets.iter().map(String::as_str))));
        match self.actual(rows) {
            None => {
                row.push(("external_ids", Datum::map([OWNER])));
                let added = changes.insert(table, row);
                self.replace(None, added.into(), changes);
            }
            Some(it) if it.is_ours && it.targets == targets && it.tuning == tuning => {}
            // Go ovnkube does not mark its rows, so one with the same collectors is taken over.
            Some(it) if it.is_ours || it.targets == targets => {
                let this = [Condition::uuid(it.row)];
                changes.transaction.update(table, &this, row);
                let mark = [
                    Mutation::delete("external_ids", OWNER.0),
                    Mutation::insert("external_ids", Datum::map([OWNER])),
                ];
                changes.transaction.mutate(table, &this, &mark);
            }
            Some(other) => {
                return Err(format!(
                    "--{column}-targets has no effect, because something else has set \
                     {INTEGRATION_BRIDGE} to send {table} to {:?}; remove the flag, or run \
                     `ovs-vsctl clear bridge {INTEGRATION_BRIDGE} {column}`",
                    Vec::from_iter(other.targets).join(",")
                ));
            }
        }
        Ok(())
    }
}

fn ipfix(numbers: [Option<i64>; 3]) -> Columns {
    let columns = ["sampling", "cache_max_flows", "cache_active_timeout"];
    columns.into_iter().zip(numbers.map(Datum::set)).collect()
}

fn sflow(agent: Option<&str>) -> Columns {
    vec![("agent", Datum::set(agent))]
}

fn netflow(active_timeout: i64) -> Columns {
    vec![("active_timeout", active_timeout.into())]
}

/// Stops the exports that are ours.
pub(super) fn remove(rows: Rows, changes: &mut Changes) {
    for format in Format::ALL {
        format.remove(rows, changes);
    }
}

pub(super) struct Exporters {
    config: Arc<Config>,
    ovs: Ovs,
    node: OwnNode,
    problems: BTreeSet<String>,
}

impl Exporters {
    pub fn new(agent: &Agent) -> Self {
        Self {
            config: agent.config.clone(),
            ovs: agent.ovs.clone(),
            node: agent.node.clone(),
            problems: BTreeSet::new(),
        }
    }
}

impl Reconciler for Exporters {
    const EVENT_REASON: &'static str = "FlowExportFailed";

    async fn reconcile(&mut self) -> Result<(), AgentError> {
        let has_bridge = self.ovs.read(|it| it.bridge(INTEGRATION_BRIDGE).is_some());
        let is_ready = has_bridge && self.ovs.is_connected();
        let Some(node) = self.node.get().filter(|_| is_ready) else {
            return Ok(());
        };
        let (settings, address) = (&self.config.flow_export, node.internal_ips.first().copied());
        let plan = |rows: Rows, changes: &mut Changes| {
            let outcomes = Format::ALL.map(|it| it.plan(settings, address, rows, changes));
            self.problems = outcomes.into_iter().filter_map(Result::err).collect();
        };
        Ok(self.ovs.change("set the export of flows", plan).await?)
    }

    async fn changed(&mut self) {
        tokio::select! {
            () = self.ovs.changed() => {}
            () = self.node.changed() => {}
        }
    }

    fn take_problems(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.problems)
    }
}
