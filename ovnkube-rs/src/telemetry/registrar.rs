//! Makes metrics, and keeps them in a registry for as long as the roles run.

use prometheus::core::Collector;
use prometheus::{
    Gauge, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts,
    Registry, Result, exponential_buckets,
};

/// Dropping it takes the metrics out again, so that a program can start the roles anew.
pub(crate) struct Registrar {
    registry: Registry,
    registered: Vec<Box<dyn Collector>>,
}

impl Registrar {
    pub fn new(registry: Registry) -> Self {
        Self {
            registry,
            registered: Vec::new(),
        }
    }

    fn add<C: Collector + Clone + 'static>(&mut self, metric: C) -> Result<C> {
        self.registry.register(Box::new(metric.clone()))?;
        self.registered.push(Box::new(metric.clone()));
        Ok(metric)
    }

    pub(super) fn gauge(&mut self, name: &str, help: &str) -> Result<IntGauge> {
        self.add(IntGauge::new(name, help)?)
    }

    pub(super) fn counter(&mut self, name: &str, help: &str) -> Result<IntCounter> {
        self.add(IntCounter::new(name, help)?)
    }

    pub(super) fn seconds(&mut self, name: &str, help: &str) -> Result<Gauge> {
        self.add(Gauge::new(name, help)?)
    }

    pub(super) fn gauges(
        &mut self,
        name: &str,
        labels: &[&str],
        help: &str,
    ) -> Result<IntGaugeVec> {
        self.add(IntGaugeVec::new(Opts::new(name, help), labels)?)
    }

    pub(super) fn counters(
        &mut self,
        name: &str,
        labels: &[&str],
        help: &str,
    ) -> Result<IntCounterVec> {
        self.add(IntCounterVec::new(Opts::new(name, help), labels)?)
    }

    /// Each of the `count` buckets is twice the one before.
    pub(super) fn histograms(
        &mut self,
        name: &str,
        labels: &[&str],
        (first, count): (f64, usize),
        help: &str,
    ) -> Result<HistogramVec> {
        let buckets = exponential_buckets(first, 2.0, count)?;
        self.add(HistogramVec::new(
            HistogramOpts::new(name, help).buckets(buckets),
            labels,
        )?)
    }

    /// The metrics that every role has. Returns the two for [`super::Health::role`].
    pub(super) fn role(&mut self, prefix: &str) -> Result<(IntGauge, Gauge)> {
        let build = format!("{prefix}_build_info");
        let build = self.gauges(&build, &["version"], "1, labelled with the version")?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        Ok((
            self.gauge(&format!("{prefix}_ready"), "1 while this role is ready")?,
            self.seconds(
                &format!("{prefix}_ready_duration_seconds"),
                "Time from start until this role was first ready",
            )?,
        ))
    }

    /// The gauges that count a role's problems, for [`super::Health::role`].
    pub(super) fn problems(&mut self, prefix: &str) -> Result<IntGaugeVec> {
        let help = "Problems that this role reports now, by their reason";
        self.gauges(&format!("{prefix}_problems"), &["reason"], help)
    }

    #[cfg(test)]
    pub(super) fn names(&self) -> Vec<String> {
        let descriptions = self.registered.iter().flat_map(|metric| metric.desc());
        descriptions.map(|it| it.fq_name.clone()).collect()
    }
}

impl Drop for Registrar {
    fn drop(&mut self) {
        for metric in self.registered.drain(..) {
            // It fails only if the registry's owner has taken the metric out already.
            let _ = self.registry.unregister(metric);
        }
    }
}

/// The first bound and the number of buckets: Go ovnkube's buckets from 0.1 s up, and six smaller
/// ones.
pub(super) const LATENCY_BUCKETS: (f64, usize) = (0.1 / 64.0, 21);
