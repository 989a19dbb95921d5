//! Decides when a candidate may take, renew or release the Lease, and what it then writes.
//! It does no I/O and reads no clock.

#[cfg(test)]
mod tests;

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use smol_str::SmolStr;
use tokio::time::Instant;
use tracing::info;

use crate::config::Election;

/// An annotation that repeats the renewal time. Go ovnkube updates the time but not the annotation,
/// so the two differ whenever it wrote last, even under our name.
const RENEWAL_STAMP: &str = "k8s.ovn.org/renewed-by-ovnkube-rs";
/// How far two API servers' clocks may differ.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

pub(super) struct Elector {
    timing: Election,
    identity: SmolStr,
    /// The last `LeaseSpec` seen, and when we first saw it. Expiry counts from then, because the
    /// spec's own times come from another machine's clock.
    observed: Option<(Option<LeaseSpec>, Instant)>,
    /// The `acquireTime` that we wrote, which distinguishes us from another process with our
    /// identity.
    acquired: Option<MicroTime>,
    /// The last `LeaseSpec` read, if it had expired long before.
    long_expired: Option<LeaseSpec>,
}

impl Elector {
    pub fn new(timing: Election, identity: SmolStr) -> Self {
        Self {
            timing,
            identity,
            observed: None,
            acquired: None,
            long_expired: None,
        }
    }

    /// Notes whether `lease` expired long ago, in which case it can be taken without waiting. Two
    /// comparisons must both say so: its `renewTime` with our clock, and the time of its last write
    /// with the API server's clock.
    pub fn note_if_long_expired(
        &mut self,
        lease: &Lease,
        wall: Timestamp,
        server_time: Option<Timestamp>,
    ) {
        let writes = lease.metadata.managed_fields.iter().flatten();
        let written = writes
            .filter_map(|write| Some(write.time.as_ref()?.0))
            .max();
        let has_expired = |held: &&LeaseSpec| {
            let limit = SignedDuration::try_from(self.duration_of(held) + CLOCK_SKEW);
            let limit = limit.unwrap_or(SignedDuration::MAX);
            let renewed = held.renew_time.as_ref().map(|time| time.0);
            [renewed.zip(Some(wall)), written.zip(server_time)]
                .into_iter()
                .all(|times| times.is_some_and(|(then, now)| now.duration_since(then) >= limit))
        };
        self.long_expired = lease.spec.as_ref().filter(has_expired).cloned();
    }

    /// Whether `lease`, which has just been read, is ours or free. A missing Lease is the default one.
    pub fn may_take(&mut self, lease: &Lease, now: Instant) -> bool {
        // At start, a lease in our own name is from before this process restarted.
        self.is_own(lease)
            || (self.observed.is_none() && self.last_written_under_our_identity(lease))
            || self.is_free(&lease.spec.clone().unwrap_or_default(), now)
    }

    /// What to write to take or renew `lease`, if we may. It keeps the version that was read, so the
    /// write fails if another candidate was first.
    pub fn claim(&mut self, mut lease: Lease, now: Instant, wall: Timestamp) -> Option<Lease> {
        if !self.may_take(&lease, now) {
            return None;
        }
        let renews = self.is_own(&lease);
        let held = lease.spec.take().unwrap_or_default();
        let wall =
            MicroTime(Timestamp::from_microsecond(wall.as_microsecond()).unwrap_or_default());
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.insert(RENEWAL_STAMP.to_owned(), wall.0.to_string());
        // Round up, or a standby could consider the lease expired before our own deadline.
        let seconds = self.timing.lease_duration.as_millis().div_ceil(1000);
        let mut spec = LeaseSpec {
            holder_identity: Some(self.identity.to_string()),
            lease_duration_seconds: Some(seconds.try_into().unwrap_or(i32::MAX)),
            renew_time: Some(wall.clone()),
            ..held.clone()
        };
        if !renews {
            // Remember this before writing, since a write whose response is lost may still have
            // made us the holder.
            self.acquired = Some(wall);
            spec.acquire_time = self.acquired.clone();
            spec.lease_transitions = Some(
                held.lease_transitions
                    .map_or(0, |count| count.saturating_add(1)),
            );
        }
        lease.spec = Some(spec);
        Some(lease)
    }

    /// The API server has accepted the claim of the attempt that began at `requested_at`. Returns when we
    /// must stop leading, unless the lease is renewed first.
    pub fn claimed(&mut self, requested_at: Instant, now: Instant) -> Instant {
        self.observed = Some((None, now));
        // Count from the request, since a standby may have seen the write, and started its timer,
        // long before the response reached us.
        requested_at + self.timing.renew_deadline
    }

    /// Whether any write of ours may have made us the holder.
    pub fn has_claimed(&self) -> bool {
        self.acquired.is_some()
    }

    /// What to write to let a standby take over at once, if `lease` is still ours.
    pub fn release(&self, mut lease: Lease) -> Option<Lease> {
        let is_own = self.is_own(&lease);
        let spec = lease.spec.as_mut().filter(|_| is_own)?;
        spec.holder_identity = Some(String::new());
        spec.lease_duration_seconds = Some(1);
        Some(lease)
    }

    /// Whether an ovnkube-rs with our identity wrote `lease` last. Go ovnkube's writes do not
    /// count, even under the same identity.
    fn last_written_under_our_identity(&self, lease: &Lease) -> bool {
        let stamp = lease
            .metadata
            .annotations
            .as_ref()
            .and_then(|all| all.get(RENEWAL_STAMP));
        lease.spec.as_ref().is_some_and(|spec| {
            let renewed = spec.renew_time.as_ref().map(|time| time.0.to_string());
            spec.holder_identity.as_deref() == Some(&self.identity)
                && renewed.is_some_and(|renewed| Some(&renewed) == stamp)
        })
    }

    /// Whether nobody else has held `lease` since this process took it.
    pub fn is_own(&self, lease: &Lease) -> bool {
        let acquired = lease.spec.as_ref().map(|spec| &spec.acquire_time);
        self.last_written_under_our_identity(lease) && acquired == Some(&self.acquired)
    }

    fn is_free(&mut self, held: &LeaseSpec, now: Instant) -> bool {
        if self.long_expired.as_ref() == Some(held) {
            return true;
        }
        let holder = held.holder_identity.as_deref().unwrap_or_default();
        let since = match &self.observed {
            Some((Some(seen), since)) if seen == held => *since,
            previous => {
                let previous_holder = previous
                    .as_ref()
                    .and_then(|(seen, _)| seen.as_ref()?.holder_identity.as_deref());
                if !holder.is_empty() && previous_holder != Some(holder) {
                    info!("{holder} is the leader; standing by");
                }
                self.observed.insert((Some(held.clone()), now)).1
            }
        };
        holder.is_empty() || now - since >= self.duration_of(held)
    }

    fn duration_of(&self, held: &LeaseSpec) -> Duration {
        let seconds = held
            .lease_duration_seconds
            .and_then(|it| it.try_into().ok());
        seconds.map_or(self.timing.lease_duration, Duration::from_secs)
    }
}
