//! The rest of the stack behind a controller: ovn-northd, and the first node's ovn-controller.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::objects::key_of;
use ovnkube_e2e::workload::Workload;
use ovnkube_e2e::{Chassis, Kind, Usage};
use ovnkube_ovsdb::{Client, Condition, Outcome, Transaction};
use serde_json::Value;

use crate::cluster::{Cluster, TIMEOUT, wait_until_idle};
use crate::controller::Controller;
use crate::figures::{Column, Figure};
use crate::observer::Milestone;

pub struct Stack<'a> {
    pub controller: &'a mut Controller,
    pub chassis: Chassis,
    northbound: Client,
}

/// What ovn-northd or ovn-controller has done.
#[derive(Clone, Copy)]
pub struct Work {
    pub cpu: Duration,
    pub recomputes: usize,
}

impl<'a> Stack<'a> {
    /// Starts OVN on the rows that the controller has written, with the first node's pods plugged
    /// in and every other node's chassis registered.
    pub fn start(controller: &'a mut Controller, column: &mut Column) -> Result<Self> {
        let cluster = &mut controller.cluster;
        let (workload, ovn) = (cluster.workload, cluster.databases.ovn());
        let (name, address) = Workload::chassis(0);
        let interconnect = format!("ovn-is-interconn={}", workload.zones);
        let chassis = Chassis::start(&ovn, &name, &address, &[&interconnect])?;
        // A zone's controller registers the other zones' chassis itself.
        if !workload.zones {
            let others = (1..workload.nodes).map(Workload::chassis);
            chassis.register_others(&Vec::from_iter(others))?;
        }
        let mut ports = vec![(format!("k8s-{}", Workload::node_name(0)), None)];
        for pod in (0..workload.pods).step_by(workload.nodes) {
            let pod = cluster.server.api.get(Kind::POD, &workload.pod_key(pod))?;
            ports.push(port_of(&pod));
        }
        chassis.plug(&ports)?;
        cluster.databases.start_northd()?;
        let northbound = cluster.connect(&ovn.nb)?;
        let stack = Self {
            controller,
            chassis,
            northbound,
        };
        for (port, _) in &ports {
            stack.chassis.wait_until_installed(port)?;
        }
        let [northd, node] = stack.settled_work()?;
        column.record_time(Figure("northd CPU, cold", "s"), northd.cpu);
        column.record_time(Figure("ovn-controller CPU, cold", "s"), node.cpu);

        let is_flow = |table: &str| table == "Logical_Flow";
        let flows = stack.cluster().rows(&ovn.sb, "OVN_Southbound", is_flow)?;
        column.record_count(Figure("Logical flows", ""), flows);
        let rows = stack.cluster().rows(&ovn.sb, "OVN_Southbound", |_| true)?;
        column.record_count(Figure("SB rows", ""), rows);
        let flows = stack.chassis.flows()?.lines().count();
        column.record_count(Figure("OpenFlow flows on one node", ""), flows);
        Ok(stack)
    }

    /// Records the memory of every process, and stops OVN's.
    pub fn stop(self, column: &mut Column) -> Result<()> {
        let (databases, chassis) = (&self.cluster().databases, &self.chassis);
        let mut sum = self.controller.usage().peak_mebibytes()?;
        for (name, process) in [
            ("Peak RSS of the NB server", Usage::of(&databases.nb)),
            ("Peak RSS of the SB server", Usage::of(&databases.sb)),
            ("Peak RSS of northd", self.northd()?),
            ("Peak RSS of ovn-controller", Usage::of(&chassis.controller)),
            ("Peak RSS of ovs-vswitchd", Usage::of(&chassis.switch)),
        ] {
            let peak = process.peak_mebibytes()?;
            column.record(Figure(name, "MiB"), peak);
            sum += peak;
        }
        column.record(Figure("Those five and the controller", "MiB"), sum);
        self.controller.cluster.databases.northd = None;
        Ok(())
    }

    pub fn cluster(&self) -> &Cluster {
        &self.controller.cluster
    }

    fn northd(&self) -> Result<Usage> {
        let northd = self.cluster().databases.northd.as_ref();
        Ok(Usage::of(northd.context("ovn-northd does not run")?))
    }

    /// What ovn-northd and ovn-controller have done so far, once both are idle.
    pub fn settled_work(&self) -> Result<[Work; 2]> {
        let processes = [self.northd()?, Usage::of(&self.chassis.controller)];
        let recomputes = || {
            let northd = self.cluster().databases.recomputes()?;
            anyhow::Ok([northd, self.chassis.recomputes()?])
        };
        // Each can give the other, or the southbound server, more to do.
        let mut counts = recomputes()?;
        loop {
            wait_until_idle(&Usage::of(&self.cluster().databases.sb))?;
            processes.iter().try_for_each(wait_until_idle)?;
            let before = std::mem::replace(&mut counts, recomputes()?);
            if before == counts {
                break;
            }
        }
        let work = |index: usize| {
            let (cpu, recomputes) = (processes[index].cpu()?, counts[index]);
            anyhow::Ok(Work { cpu, recomputes })
        };
        Ok([work(0)?, work(1)?])
    }

    /// Creates a pod on the first node, and does what its agent would, until the pod's flows are in.
    pub fn start_pod(&self, pod: &Value) -> Result<()> {
        let created = self.cluster().server.api.create(pod)?;
        (self.cluster()).wait_for(&[Milestone::Annotation(key_of(pod))], || Ok(()))?;
        let port = [port_of(&created)];
        self.chassis.plug(&port)?;
        self.chassis.wait_until_installed(&port[0].0)
    }

    /// Deletes such a pod, and waits until its port is gone.
    pub fn delete_pod(&self, pod: &Value) -> Result<()> {
        let (port, _) = port_of(pod);
        self.chassis.unplug(&port)?;
        self.cluster().server.api.delete(Kind::POD, &key_of(pod))?;
        self.wait_for_row("Logical_Switch_Port", &port, |row| row.is_none())
    }

    /// Polls a northbound row until `is_right` accepts its text, which is `None` if it is missing.
    pub fn wait_for_row(
        &self,
        table: &str,
        name: &str,
        is_right: impl Fn(Option<String>) -> bool,
    ) -> Result<()> {
        let (runtime, started) = (&self.cluster().sender.runtime, Instant::now());
        loop {
            let mut transaction = Transaction::new("OVN_Northbound");
            transaction.select(table, &[Condition::equal("name", name)], &[]);
            let outcomes = runtime.block_on(self.northbound.transact(transaction))?;
            if let [Outcome::Rows(rows)] = &outcomes[..]
                && is_right(rows.first().map(|row| format!("{row:?}")))
            {
                return Ok(());
            }
            ensure!(
                started.elapsed() < TIMEOUT,
                "waited {TIMEOUT:?} for {table} {name}"
            );
            sleep(Duration::from_millis(2));
        }
    }
}

/// The name of a pod's logical port, and the pod's UID.
fn port_of(pod: &Value) -> (String, Option<String>) {
    let uid = pod["metadata"]["uid"].as_str().map(str::to_owned);
    (key_of(pod).replace('/', "_"), uid)
}
