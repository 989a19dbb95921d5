//! Measured values, and their table.

use std::time::Duration;

/// A row of the table: what was measured, and its unit.
#[derive(Clone, Copy, PartialEq)]
pub struct Figure(pub &'static str, pub &'static str);

pub const COLD: Figure = Figure("Cold start", "s");
pub const COLD_CPU: Figure = Figure("Controller CPU, cold", "s");
pub const API_CPU: Figure = Figure("API server CPU, cold", "s");
pub const COLD_TRANSACTIONS: Figure = Figure("NB transactions, cold", "");
pub const ROWS: Figure = Figure("NB rows", "");
pub const WARM: Figure = Figure("Warm start", "s");
pub const WARM_TRANSACTIONS: Figure = Figure("NB transactions, warm", "");
pub const PEAK_MEMORY: Figure = Figure("Peak RSS, cold or warm", "MiB");
pub const LATENCY: Figure = Figure("Added latency", "ms");

/// The names of the figures for a new pod under some objects: its latency, and whose CPU it takes.
macro_rules! latency_under {
    ($objects:literal) => {
        [
            concat!("Added latency under ", $objects),
            concat!("Controller CPU for a pod under ", $objects),
            concat!("NB server CPU for a pod under ", $objects),
        ]
    };
}
pub(crate) use latency_under;

/// One column of the table: the values of one controller, or of the API server alone.
pub struct Column {
    pub name: String,
    values: Vec<(Figure, f64)>,
}

impl Column {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            values: Vec::new(),
        }
    }

    pub fn record(&mut self, figure: Figure, value: f64) {
        eprintln!("{}: {}: {}", self.name, figure.0, figure.show(value));
        self.values.push((figure, value));
    }

    pub fn record_time(&mut self, figure: Figure, time: Duration) {
        let per_second = if figure.1 == "ms" { 1000.0 } else { 1.0 };
        self.record(figure, time.as_secs_f64() * per_second);
    }

    pub fn record_count(&mut self, figure: Figure, count: usize) {
        self.record(figure, count as f64);
    }

    pub fn get(&self, figure: Figure) -> Option<f64> {
        let found = self.values.iter().find(|(known, _)| *known == figure);
        found.map(|&(_, value)| value)
    }
}

impl Figure {
    pub fn show(self, value: f64) -> String {
        let decimals = match value {
            _ if self.1.is_empty() => 0,
            100.0.. => 0,
            10.0.. => 1,
            _ => 2,
        };
        format!("{value:.decimals$} {}", self.1).trim_end().into()
    }
}

/// The time that `percent` of `times` do not exceed.
pub fn percentile(times: &[Duration], percent: usize) -> Duration {
    let mut sorted = times.to_vec();
    sorted.sort_unstable();
    let rank = (sorted.len() * percent).div_ceil(100).saturating_sub(1);
    sorted.get(rank).copied().unwrap_or_default()
}

/// The figures of the first column, beside those of the others.
pub fn table(columns: &[Column]) -> String {
    let figures = columns.iter().take(1).flat_map(|first| &first.values);
    let rows = figures.map(|&(figure, _)| {
        let cell = |column: &Column| column.get(figure).map(|value| figure.show(value));
        let cells = columns.iter().map(cell).map(Option::unwrap_or_default);
        [figure.0.to_owned()].into_iter().chain(cells).collect()
    });
    let names = columns.iter().map(|column| column.name.as_str());
    markdown(&[""].into_iter().chain(names).collect::<Vec<_>>(), rows)
}

pub fn markdown(heading: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let rule = "---|".repeat(heading.len());
    let rows: String = rows
        .map(|row| format!("| {} |\n", row.join(" | ")))
        .collect();
    format!("| {} |\n|{rule}\n{rows}", heading.join(" | "))
}
