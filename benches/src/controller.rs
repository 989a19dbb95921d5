//! One controller's run on a cluster of its own: a cold start, a restart, and pods one at a time.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ovnkube_e2e::workload::Workload;
use ovnkube_e2e::{Daemon, Usage, eventually, scratch_dir};
use tempfile::TempDir;

use crate::cluster::{Cluster, wait_until_idle};
use crate::figures::*;
use crate::observer::Milestone;
use crate::requests::create;

/// How many samples make up each latency figure.
pub const SAMPLES: usize = 200;

pub struct Controller {
    daemon: Daemon,
    pub cluster: Cluster,
    /// The index of the latest pod.
    last_pod: usize,
    _logs: TempDir,
}

/// What a controller has used, or what one step cost it.
#[derive(Clone, Copy)]
pub struct Cost {
    pub cpu: Duration,
    pub transactions: usize,
}

impl Controller {
    pub fn cold_start(cluster: Cluster, command: &[String], column: &mut Column) -> Result<Self> {
        let (program, own_flags) = command.split_first().context("the command is empty")?;
        let (workload, logs) = (cluster.workload, scratch_dir()?);
        let flags = [own_flags, &flags(&cluster)].concat();
        if workload.zones {
            let zone = Workload::node_name(0);
            let names = [format!("name={zone}"), format!("options:name={zone}")];
            (cluster.databases.ovn()).nbctl(&["set", "NB_Global", ".", &names[0], &names[1]])?;
        }
        let milestones = all_milestones(workload);
        let servers = [&cluster.server.process, &cluster.databases.nb].map(Usage::of);
        let api_cpu = servers[0].cpu()?;
        let started = Instant::now();
        let mut controller = Self {
            daemon: Daemon::spawn(
                logs.path().join("controller.log"),
                Path::new(program),
                flags,
            )?,
            cluster,
            last_pod: workload.pods + 10,
            _logs: logs,
        };
        column.record_time(COLD, controller.wait_for(&milestones)? - started);
        let cost = controller.wait_until_settled()?;
        column.record_time(COLD_CPU, cost.cpu);
        column.record_time(API_CPU, servers[0].cpu()? - api_cpu);
        column.record_time(Figure("NB server CPU, cold", "s"), servers[1].cpu()?);
        column.record_count(COLD_TRANSACTIONS, cost.transactions);

        let cluster = &controller.cluster;
        let northbound = cluster.databases.ovn().nb;
        column.record_count(ROWS, cluster.rows(&northbound, "OVN_Northbound", |_| true)?);
        let mut writes = 0.0;
        for verb in ["PATCH", "PUT"] {
            let labels = [("resource", "pods"), ("verb", verb)];
            writes += cluster
                .server
                .api
                .metric("apiserver_request_total", &labels)?;
        }
        column.record(Figure("Pod writes, cold", ""), writes);
        Ok(controller)
    }

    pub fn warm_start(&mut self, column: &mut Column) -> Result<()> {
        let cold_peak = self.usage().peak_mebibytes()?;
        self.daemon.stop()?;
        let (workload, pod) = (self.cluster.workload, self.next_pod());
        let app = Workload::app_of(pod);
        for object in [
            workload.pod(pod),
            workload.service(app),
            workload.slice(app),
            workload.policy(app),
        ] {
            self.cluster.sender.send(create(object))?;
        }
        let [annotation, port] = pod_milestones(workload, pod);
        let milestones = [
            annotation,
            port,
            Milestone::Balancer(workload.app_key(app)),
            Milestone::Rule(app),
        ];

        let (transactions, started) = (self.cluster.relay.transactions(), Instant::now());
        self.daemon.restart()?;
        column.record_time(WARM, self.wait_for(&milestones)? - started);
        let cost = self.wait_until_settled()?;
        column.record_time(Figure("Controller CPU, warm", "s"), cost.cpu);
        column.record_count(WARM_TRANSACTIONS, cost.transactions - transactions);
        column.record(PEAK_MEMORY, self.usage().peak_mebibytes()?.max(cold_peak));
        Ok(())
    }

    pub fn add_pods(&mut self, column: &mut Column) -> Result<()> {
        let before = self.cost()?;
        let times: Vec<_> = (0..SAMPLES)
            .map(|_| self.add_pod())
            .collect::<Result<_>>()?;
        column.record_time(LATENCY, percentile(&times, 50));
        column.record_time(Figure("Added latency, p99", "ms"), percentile(&times, 99));
        let cpu = self.cost_since(before)?.cpu / SAMPLES as u32;
        column.record_time(Figure("Controller CPU for one more pod", "ms"), cpu);
        Ok(())
    }

    /// Records the median latency of the pods that `add` makes, and whose CPU time they take.
    pub fn record_latency(
        &mut self,
        column: &mut Column,
        [latency, own_cpu, server_cpu]: [&'static str; 3],
        add: impl Fn(&mut Self) -> Result<Duration>,
    ) -> Result<()> {
        let (before, server) = (
            self.wait_until_settled()?,
            Usage::of(&self.cluster.databases.nb),
        );
        let server_before = server.cpu()?;
        let times: Vec<_> = (0..SAMPLES).map(|_| add(self)).collect::<Result<_>>()?;
        let cpu = self.cost_since(before)?.cpu;
        column.record_time(Figure(latency, "ms"), percentile(&times, 50));
        for (name, cpu) in [(own_cpu, cpu), (server_cpu, server.cpu()? - server_before)] {
            column.record_time(Figure(name, "ms"), cpu / SAMPLES as u32);
        }
        Ok(())
    }

    /// The time from the reply to a new pod's POST until it has its annotation and its port.
    pub fn add_pod(&mut self) -> Result<Duration> {
        let (workload, pod) = (self.cluster.workload, self.next_pod());
        self.cluster.sender.send(create(workload.pod(pod)))?;
        let created = Instant::now();
        Ok(self.wait_for(&pod_milestones(workload, pod))? - created)
    }

    /// Like [`Self::add_pod`], for the workload's next pod that is in `namespace`.
    pub fn add_pod_in(&mut self, namespace: &str) -> Result<Duration> {
        let prefix = format!("{namespace}/");
        while !(self.cluster.workload.pod_key(self.last_pod + 1)).starts_with(&prefix) {
            self.last_pod += 1;
        }
        self.add_pod()
    }

    fn next_pod(&mut self) -> usize {
        self.last_pod += 1;
        while !self.cluster.workload.is_local(self.last_pod) {
            self.last_pod += 1;
        }
        self.last_pod
    }

    pub fn wait_for(&mut self, milestones: &[Milestone]) -> Result<Instant> {
        self.cluster
            .wait_for(milestones, || self.daemon.ensure_running())
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        self.daemon.ensure_running()
    }

    pub fn usage(&self) -> Usage {
        Usage::of(&self.daemon)
    }

    pub fn cost(&self) -> Result<Cost> {
        Ok(Cost {
            cpu: self.usage().cpu()?,
            transactions: self.cluster.relay.transactions(),
        })
    }

    pub fn cost_since(&self, before: Cost) -> Result<Cost> {
        let after = self.wait_until_settled()?;
        Ok(Cost {
            cpu: after.cpu - before.cpu,
            transactions: after.transactions - before.transactions,
        })
    }

    /// Waits until the controller is idle, and returns what it has used so far.
    pub fn wait_until_settled(&self) -> Result<Cost> {
        eventually("the controller to fall silent", || {
            let before = self.cluster.relay.transactions();
            wait_until_idle(&self.usage())?;
            let cost = self.cost()?;
            ensure!(cost.transactions == before, "it still sends transactions");
            Ok(cost)
        })
    }
}

fn flags(cluster: &Cluster) -> Vec<String> {
    let node = Workload::node_name(0);
    let mut flags = if cluster.workload.zones {
        vec![
            format!("--init-ovnkube-controller={node}"),
            "--enable-interconnect".into(),
            format!("--zone={node}"),
        ]
    } else {
        vec!["--init-master=master".into()]
    };
    flags.extend([
        format!(
            "--k8s-kubeconfig={}",
            cluster.server.api.kubeconfig().display()
        ),
        format!("--nb-address={}", cluster.relay.ovsdb_address()),
        format!("--sb-address={}", cluster.southbound_relay.ovsdb_address()),
    ]);
    flags.extend(Workload::FLAGS.map(String::from));
    flags
}

fn pod_milestones(workload: Workload, pod: usize) -> [Milestone; 2] {
    let key = workload.pod_key(pod);
    [
        Milestone::PortRow(key.replace('/', "_")),
        Milestone::Annotation(key),
    ]
}

/// The milestones that show that the whole workload is in place.
pub fn all_milestones(workload: Workload) -> Vec<Milestone> {
    let local_pods = || (0..workload.pods).filter(|&pod| workload.is_local(pod));
    // A zone needs no rule for an app that has no pod in it.
    let guarded = local_pods()
        .map(Workload::app_of)
        .filter(|&app| app < workload.policies);
    (local_pods().flat_map(|pod| pod_milestones(workload, pod)))
        .chain((0..workload.services).map(|app| Milestone::Balancer(workload.app_key(app))))
        .chain(guarded.map(Milestone::Rule))
        .collect()
}
