//! What a controller writes into a custom resource's status, in Go ovnkube's formats.
//!
//! The cluster manager reports on the object itself, once. A zone writes an entry only while it
//! fails to program the object, so that success in 5,000 zones costs one write.

#[cfg(test)]
mod tests;

use std::cell::LazyCell;

use foldhash::HashSet;
use serde_json::{Value, json};

use super::CommitState;
use crate::config::GLOBAL_ZONE;
use crate::objects::Kind;
use crate::objects::patch::Patch;
use crate::objects::status::Status;
use crate::topology::Inputs;

/// Go ovnkube's field manager for the summary. A cluster manager that programs no zone also uses
/// it in place of a zone's name.
const CLUSTER_MANAGER: &str = "cluster-manager";
const ZONE_CONDITION: &str = "Ready-In-Zone-";
const CLUSTER_CONDITION: &str = "Ready";

/// The strings of one kind's status.
pub(crate) struct StatusFormat {
    pub entry: EntryFormat,
    /// The entry's text when all is well.
    pub success: &'static str,
    pub summary: Option<Summary>,
}

pub(crate) enum EntryFormat {
    Condition {
        success_reason: &'static str,
        failure_reason: &'static str,
    },
    /// `ZONE: text` in `messages`.
    Message,
    /// The same, with these words before the cause of a failure, and the time in `lastTransitionTime`.
    TimedMessage { failure: &'static str },
}

pub(crate) struct Summary {
    pub success: &'static str,
    pub failure: &'static str,
}

/// What this controller knows of one object.
pub(crate) struct Report<'a> {
    pub status: &'a Status,
    pub generation: i64,
    /// What is wrong with the object, which is the same in every zone.
    pub problems: &'a [String],
    /// Why this zone cannot program it, such as an OVN that is too old.
    pub zone_problem: Option<&'a str>,
    pub rows: &'a CommitState,
}

#[derive(PartialEq)]
struct Entry<'a> {
    zone: &'a str,
    /// `None` for success.
    failure: Option<&'a str>,
    /// Whether it is about the object's current spec, as far as its format tells.
    is_current: bool,
}

impl StatusFormat {
    /// The next write that `object` needs, if any.
    pub fn patch<K: Kind>(&self, object: &K, report: &Report, inputs: Inputs) -> Option<Patch> {
        self.patch_with_success(self.success, object, report, inputs)
    }

    /// For a kind whose text of success differs from object to object.
    pub fn patch_with_success<K: Kind>(
        &self,
        success: &str,
        object: &K,
        report: &Report,
        inputs: Inputs,
    ) -> Option<Patch> {
        let duties = &inputs.config.roles.duties;
        let refusal = match report.rows {
            CommitState::Pending => return None,
            CommitState::Committed => None,
            CommitState::Refused(cause) => Some(cause.as_str()),
        };
        let problems = report.problems.iter().filter(|_| duties.manages_cluster);
        let causes = problems.map(String::as_str).chain(report.zone_problem);
        let causes = Vec::from_iter(causes.chain(refusal)).join("; ");
        let zone = match duties.programs_zone {
            true => inputs.config.network.zone.as_str(),
            false => CLUSTER_MANAGER,
        };
        let own = Entry {
            zone,
            failure: Some(causes.as_str()).filter(|it| !it.is_empty()),
            is_current: true,
        };
        let entries = Self::entries(success, report);
        let has_entry = |zone| entries.iter().any(|entry| entry.zone == zone);
        let apply = |manager, entry: Option<&Entry>, summary: Option<&str>| {
            let mut status = self.to_json(success, entry, report.generation);
            if let Some(summary) = summary {
                status["status"] = summary.into();
            }
            Some(Patch::apply_status(object, manager, status))
        };
        if !duties.manages_cluster {
            return match own.failure {
                Some(_) if !entries.contains(&own) => apply(zone, Some(&own), None),
                None if has_entry(zone) => apply(zone, None, None),
                _ => None,
            };
        }

        let zones = LazyCell::new(|| {
            let nodes = inputs.cluster.nodes.iter();
            HashSet::from_iter(nodes.map(|node| node.zone.as_deref().unwrap_or(GLOBAL_ZONE)))
        });
        let others = entries.iter().filter(|entry| entry.zone != zone);
        let (live, gone): (Vec<_>, Vec<_>) = others.partition(|entry| zones.contains(entry.zone));
        let has_failed = own.failure.is_some() || live.iter().any(|it| it.failure.is_some());
        let summary =
            (self.summary.as_ref()).map(|it| if has_failed { it.failure } else { it.success });
        let is_summarised = report.status.summary.as_deref() == summary;
        if zone == CLUSTER_MANAGER && !(entries.contains(&own) && is_summarised) {
            apply(zone, Some(&own), summary)
        } else if !entries.contains(&own) {
            apply(zone, Some(&own), None)
        } else if !is_summarised {
            apply(CLUSTER_MANAGER, None, summary)
        } else {
            apply(gone.first()?.zone, None, None)
        }
    }

    fn entries<'a>(success: &str, report: &Report<'a>) -> Vec<Entry<'a>> {
        let conditions = report.status.conditions.iter().filter_map(|condition| {
            Some(Entry {
                zone: match condition.r#type.as_str() {
                    CLUSTER_CONDITION => CLUSTER_MANAGER,
                    other => other.strip_prefix(ZONE_CONDITION)?,
                },
                failure: (condition.status != "True").then_some(&condition.message),
                is_current: condition.observed_generation == report.generation,
            })
        });
        let messages = report.status.messages.iter().filter_map(|message| {
            let (zone, text) = message.split_once(": ")?;
            let cause = text.split_once(": ").map_or(text, |(_, cause)| cause);
            Some(Entry {
                zone,
                failure: (text != success).then_some(cause),
                is_current: true,
            })
        });
        conditions.chain(messages).collect()
    }

    /// Applying a status with no entry removes the field manager's earlier one.
    fn to_json(&self, success: &str, entry: Option<&Entry>, generation: i64) -> Value {
        let EntryFormat::Condition {
            success_reason,
            failure_reason,
        } = self.entry
        else {
            let failed = match self.entry {
                EntryFormat::TimedMessage { failure } => failure,
                _ => self.summary.as_ref().map_or("failed", |it| it.failure),
            };
            let message = entry.map(|Entry { zone, failure, .. }| match failure {
                None => format!("{zone}: {success}"),
                Some(cause) => format!("{zone}: {failed}: {cause}"),
            });
            let mut status = json!({"messages": message.as_slice()});
            if let (EntryFormat::TimedMessage { .. }, Some(_)) = (&self.entry, entry) {
                // The client fills it in.
                status["lastTransitionTime"] = Value::Null;
            }
            return status;
        };
        let condition = entry.map(|Entry { zone, failure, .. }| {
            json!({
                "type": match *zone {
                    CLUSTER_MANAGER => CLUSTER_CONDITION.to_owned(),
                    zone => format!("{ZONE_CONDITION}{zone}"),
                },
                "status": failure.map_or("True", |_| "False"),
                "reason": failure.map_or(success_reason, |_| failure_reason),
                "message": failure.unwrap_or(success),
                "observedGeneration": generation,
            })
        });
        json!({"conditions": condition.as_slice()})
    }
}
