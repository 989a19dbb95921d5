//! The metrics of this host's OVN and Open vSwitch daemons, under Go ovnkube's names. They are
//! gathered during a scrape, so nothing runs while nobody asks.

mod daemons;
mod process;
mod switch;
mod text;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::proto::MetricFamily;
use prometheus::{Counter, Gauge, Opts, Registry};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::config::Config;

/// A daemon that has not answered by then is left out. Prometheus gives up after 10 s by default.
const TIMEOUT: Duration = Duration::from_secs(4);
/// Scrapes need no authentication, so the daemons are asked at most this often.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

type Labels<'a> = [(&'a str, &'a str)];

#[derive(Clone)]
pub(super) struct Exporter(Arc<Shared>);

struct Shared {
    ovs_dir: PathBuf,
    northbound_dir: PathBuf,
    southbound_dir: PathBuf,
    includes_ovs: bool,
    latest: Mutex<Option<(Instant, Vec<MetricFamily>)>>,
}

impl Exporter {
    pub fn new(config: &Config) -> Self {
        Self(Arc::new(Shared {
            ovs_dir: config.node.ovs_run_dir.clone(),
            northbound_dir: config.northbound.run_dir().into(),
            southbound_dir: config.southbound.run_dir().into(),
            includes_ovs: config.metrics_export.includes_ovs,
            latest: Mutex::default(),
        }))
    }

    pub async fn gather(&self) -> Vec<MetricFamily> {
        let mut latest = self.0.latest.lock().await;
        if let Some((time, families)) = &*latest
            && time.elapsed() < MIN_INTERVAL
        {
            return families.clone();
        }
        let samples = Samples::default();
        let _ = timeout(TIMEOUT, self.0.ask_all(&samples)).await;
        let families = samples.0.gather();
        *latest = Some((Instant::now(), families.clone()));
        families
    }
}

impl Shared {
    /// A daemon that does not run on this host has no metrics, which is no error.
    async fn ask_all(&self, samples: &Samples) {
        let (north, south, ovs) = (&self.northbound_dir, &self.southbound_dir, &self.ovs_dir);
        let open_vswitch = async {
            if self.includes_ovs {
                let _ = tokio::join!(
                    daemons::vswitchd(samples, ovs),
                    daemons::ovs_database(samples, ovs)
                );
            }
        };
        let _ = tokio::join!(
            daemons::ovn_controller(samples, south),
            daemons::northd(samples, north),
            daemons::databases(samples, north, south),
            switch::gather(samples, ovs, self.includes_ovs),
            open_vswitch,
        );
    }
}

/// The `process_*` metrics of this process.
pub(super) fn own_process() -> Vec<MetricFamily> {
    let samples = Samples::default();
    process::add(&samples, "process", "self");
    samples.0.gather()
}

/// The values of one scrape.
#[derive(Default)]
struct Samples(Registry);

impl Samples {
    /// As in Go ovnkube, all but CPU time are gauges. A name that is not valid is left out.
    fn add(&self, name: &str, labels: &Labels, value: f64) {
        let options = Opts::new(name, "See docs/metrics.md");
        let options = (labels.iter()).fold(options, |it, (key, text)| it.const_label(*key, *text));
        let sample = || -> prometheus::Result<Box<dyn Collector>> {
            if name.ends_with("_cpu_seconds_total") {
                let counter = Counter::with_opts(options)?;
                counter.inc_by(value);
                return Ok(Box::new(counter));
            }
            let gauge = Gauge::with_opts(options)?;
            gauge.set(value);
            Ok(Box::new(gauge))
        };
        let _ = sample().and_then(|sample| self.0.register(sample));
    }

    /// Adds the number that `text` begins with, if it does.
    fn add_text(&self, name: &str, labels: &Labels, text: Option<&str>) {
        if let Some(value) = text.and_then(text::number) {
            self.add(name, labels, value);
        }
    }
}
