//! Everyday events, each from its request to the API server until the first node has its flows.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use ovnkube_e2e::Kind;
use ovnkube_e2e::objects::key_of;
use ovnkube_e2e::workload::Workload;

use crate::figures::{Figure, markdown, percentile};
use crate::observer::Milestone;
use crate::stack::{Stack, Work};

/// One event's time, and the work of ovn-northd and of ovn-controller for it.
type Sample = (Duration, [Work; 2]);

struct Events<'a> {
    stack: &'a Stack<'a>,
    /// What the two daemons had done before the next event.
    before: [Work; 2],
    samples: Vec<(&'static str, Vec<Sample>)>,
}

/// A table with the median of each event's times, and the most recomputes.
pub fn measure(stack: &Stack, name: &str, repeats: usize) -> Result<String> {
    let mut events = Events {
        stack,
        before: stack.settled_work()?,
        samples: Vec::new(),
    };
    for round in 0..repeats {
        events.pods(round)?;
        events.services(round)?;
        events.rare_events(round)?;
    }
    let time =
        |times: Vec<Duration>| Figure("", "ms").show(percentile(&times, 50).as_secs_f64() * 1000.0);
    let rows = events.samples.iter().map(|(event, samples)| {
        let mut row = vec![event.to_string()];
        row.push(time(samples.iter().map(|it| it.0).collect()));
        for daemon in 0..2 {
            let work = samples.iter().map(|it| it.1[daemon]);
            row.push(time(work.clone().map(|it| it.cpu).collect()));
            row.push(work.map(|it| it.recomputes).max().unwrap_or(0).to_string());
        }
        row
    });
    let heading = [
        name,
        "Until the flows are in",
        "northd's CPU",
        "Its recomputes",
        "ovn-controller's CPU",
        "Its recomputes",
    ];
    Ok(markdown(&heading, rows))
}

/// The apps that have no pod on the first node, beginning with those whose namespace has one.
pub fn absent_apps(workload: Workload) -> Vec<usize> {
    let pods = (0..workload.pods).step_by(workload.nodes);
    let present = BTreeSet::from_iter(pods.map(Workload::app_of));
    let namespaces = BTreeSet::from_iter(present.iter().map(|app| app % workload.namespaces));
    let mut apps = Vec::from_iter((0..workload.policies).filter(|app| !present.contains(app)));
    apps.sort_by_key(|app| !namespaces.contains(&(app % workload.namespaces)));
    apps
}

impl Events<'_> {
    /// `event` returns once the first node has its flows.
    fn sample(&mut self, name: &'static str, event: impl FnOnce() -> Result<()>) -> Result<()> {
        let started = Instant::now();
        event()?;
        let time = started.elapsed();
        let after = self.stack.settled_work()?;
        let work = [0, 1].map(|daemon| Work {
            cpu: after[daemon].cpu - self.before[daemon].cpu,
            recomputes: after[daemon].recomputes - self.before[daemon].recomputes,
        });
        self.before = after;
        eprintln!("{name}: {time:.2?}");
        match self.samples.iter_mut().find(|(known, _)| *known == name) {
            Some((_, samples)) => samples.push((time, work)),
            None => self.samples.push((name, vec![(time, work)])),
        }
        Ok(())
    }

    /// `event` returns once its rows are in the northbound database.
    fn sample_rows(&mut self, name: &'static str, event: impl Fn() -> Result<()>) -> Result<()> {
        let chassis = &self.stack.chassis;
        self.sample(name, || event().and_then(|()| chassis.sync()))
    }

    fn pods(&mut self, round: usize) -> Result<()> {
        let (stack, workload) = (self.stack, self.stack.cluster().workload);
        // This app is in the first node's namespace, and no policy names it.
        let unknown = workload.pods * workload.namespaces;
        let pod = workload.pod_of(unknown, &format!("plain{round}"), 0);
        self.sample("A pod that no policy selects", || stack.start_pod(&pod))?;

        let apps = absent_apps(workload);
        let app = apps.first().copied().unwrap_or(0);
        let pod = workload.pod_of(app, &format!("guarded{round}"), 0);
        self.sample("A policy's first pod on the node", || stack.start_pod(&pod))?;
        self.sample_rows("That pod is deleted", || stack.delete_pod(&pod))?;

        let app = apps.last().copied().unwrap_or(0);
        let pod = workload.pod_of(app, &format!("stranger{round}"), 0);
        self.sample("The same, and its namespace's first", || {
            stack.start_pod(&pod)
        })?;
        self.sample_rows("That one is deleted", || stack.delete_pod(&pod))
    }

    fn services(&mut self, round: usize) -> Result<()> {
        let (stack, workload) = (self.stack, self.stack.cluster().workload);
        let api = &stack.cluster().server.api;
        // Every tenth Service has a node port.
        let first = (Workload::app_of(workload.pods) + 10).next_multiple_of(10) + 10 * round;
        for (app, [made, changed, deleted]) in [
            (
                first,
                ["A new Service", "One of its endpoints", "It is deleted"],
            ),
            (
                first + 9,
                [
                    "A new Service with a node port",
                    "One of that one's endpoints",
                    "That Service is deleted",
                ],
            ),
        ] {
            let key = workload.app_key(app);
            let wait_for_backend = |pod: Option<usize>| {
                let backend = pod.map(|pod| format!("{}:", workload.pod_address(pod)));
                let name = format!("Service_{key}_TCP_cluster");
                stack.wait_for_row("Load_Balancer", &name, |row| match (row, &backend) {
                    (Some(row), Some(backend)) => row.contains(backend),
                    (row, backend) => row.is_none() && backend.is_none(),
                })
            };
            self.sample_rows(made, || {
                api.create(&workload.slice_of(app, "", 0..10))?;
                api.create(&workload.service(app))?;
                wait_for_backend(Some(0))
            })?;
            self.sample_rows(changed, || {
                let slice = workload.slice_of(app, "", 1..11);
                api.patch(Kind::ENDPOINT_SLICE, &key_of(&slice), &slice)?;
                wait_for_backend(Some(10))
            })?;
            self.sample_rows(deleted, || {
                api.delete(Kind::SERVICE, &key)?;
                wait_for_backend(None)
            })?;
        }
        Ok(())
    }

    /// The events at which every release of ovn-northd so far recomputes.
    fn rare_events(&mut self, round: usize) -> Result<()> {
        let (stack, cluster) = (self.stack, self.stack.cluster());
        let (workload, api) = (cluster.workload, &cluster.server.api);
        let wait_for = |milestone| cluster.wait_for(&[milestone], || Ok(())).map(drop);

        // An unused number in the first app's namespace, for a second policy on that app.
        let first = (workload.services + 10).next_multiple_of(workload.namespaces);
        let app = first + round * workload.namespaces;
        let mut policy = workload.policy(app);
        policy["spec"]["podSelector"] = workload.policy(0)["spec"]["podSelector"].take();
        self.sample_rows("A new policy", || {
            api.create(&policy)?;
            wait_for(Milestone::Rule(app))
        })?;

        let node = workload.nodes + 100 + round;
        if !workload.zones {
            self.sample_rows("A chassis registers", || {
                stack.chassis.register_others(&[Workload::chassis(node)])
            })?;
        }
        self.sample_rows("A node joins", || {
            api.create(&workload.node(node))?;
            let prefix = if workload.zones { "tstor-" } else { "jtor-GR_" };
            let port = format!("{prefix}{}", Workload::node_name(node));
            wait_for(Milestone::PortRow(port))
        })?;
        self.sample_rows("One full recompute", || cluster.databases.recompute())
    }
}
