//! Who talks to whom: connections summed by application, port and verdict.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};

use super::record::{End, Record, Verdict, counted};

const MOST_EDGES: usize = 10_000;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Edge {
    source: String,
    destination: String,
    verdict: Verdict,
    reason: String,
}

#[derive(Default)]
pub(super) struct Map {
    /// With their connections, or for drops their packets.
    edges: BTreeMap<Edge, u64>,
    left_out: u64,
}

fn group(end: &End) -> String {
    (end.group.as_ref()).map_or_else(|| end.to_string(), ToString::to_string)
}

impl Map {
    pub fn add(&mut self, record: Record) {
        let (destination, port) = match &record.service {
            Some(service) => (format!("svc/{}", service.name), Some(service.port)),
            None => (group(&record.destination), record.destination.port),
        };
        let edge = Edge {
            source: group(&record.source),
            destination: format!("{destination} {}", record.port_and_protocol(port)),
            verdict: record.verdict,
            reason: record.reason,
        };
        if self.edges.len() >= MOST_EDGES && !self.edges.contains_key(&edge) {
            self.left_out += 1;
            return;
        }
        let count = self.edges.entry(edge).or_default();
        *count = count.saturating_add(record.dropped_packets.unwrap_or(1));
    }
}

impl Display for Map {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let widest = self.edges.keys().map(|it| it.destination.len()).max();
        let (width, mut previous) = (widest.unwrap_or(0), None);
        for (edge, &count) in &self.edges {
            let Edge {
                source,
                destination,
                verdict,
                reason,
            } = edge;
            if previous.replace(source) != Some(source) {
                writeln!(f, "{source}")?;
            }
            let count = match verdict {
                Verdict::Dropped => counted(count, "packet"),
                _ => counted(count, "connection"),
            };
            writeln!(
                f,
                "  -> {destination:width$}  {verdict:<10} {count}: {reason}"
            )?;
        }
        if self.left_out > 0 {
            let more = counted(self.left_out, "more connection");
            writeln!(f, "The map is full, and lacks {more}.")?;
        }
        Ok(())
    }
}
