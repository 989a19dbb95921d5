//! Which endpoint to try next, and when.

use std::time::Duration;

use tokio::time::Instant;

use crate::{Endpoint, Options};

/// A connection that ends sooner than this counts as a failed attempt, so that a server that
/// accepts and hangs up is not hammered.
const STABLE_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Rotation {
    endpoints: Vec<Endpoint>,
    place: usize,
    failures: usize,
    connected_at: Option<Instant>,
    min_backoff: Duration,
    max_backoff: Duration,
}

impl Rotation {
    pub fn new(endpoints: Vec<Endpoint>, options: &Options) -> Self {
        Self {
            endpoints,
            place: 0,
            failures: 0,
            connected_at: None,
            min_backoff: options.min_backoff,
            max_backoff: options.max_backoff,
        }
    }

    pub fn place(&self) -> usize {
        self.place
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoints[self.place]
    }

    pub fn connected(&mut self) {
        self.connected_at = Some(Instant::now());
    }

    /// Leaves the present endpoint, which gets its next turn after all the others.
    pub fn advance(&mut self) {
        self.place = (self.place + 1) % self.endpoints.len();
        self.failures = match self.connected_at.take() {
            Some(start) if start.elapsed() >= STABLE_AFTER => 0,
            _ => self.failures + 1,
        };
    }

    /// The pause before the next attempt. There is one only between rounds.
    pub fn delay(&self) -> Duration {
        let rounds = self.failures / self.endpoints.len();
        if rounds == 0 || !self.failures.is_multiple_of(self.endpoints.len()) {
            return Duration::ZERO;
        }
        let doubled = self.min_backoff.saturating_mul(1 << (rounds - 1).min(31));
        let backoff = doubled.min(self.max_backoff);
        backoff - (backoff / 2).mul_f64(fastrand::f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_round_of_failures_causes_a_backoff() {
        let endpoints = (1..=3).map(|port| Endpoint::Tcp("db".into(), port));
        let mut rotation = Rotation::new(endpoints.collect(), &Options::default());
        assert_eq!(rotation.delay(), Duration::ZERO);
        for longest in [100, 200, 400, 800, 1600].into_iter().chain([2000; 80]) {
            for place in [1, 2] {
                // Connections that end at once do not reset the backoff.
                rotation.connected();
                rotation.advance();
                assert_eq!(
                    (rotation.place(), rotation.delay()),
                    (place, Duration::ZERO)
                );
            }
            rotation.advance();
            assert!((longest / 2..=longest).contains(&rotation.delay().as_millis()));
        }
        rotation.connected_at = Some(Instant::now() - STABLE_AFTER);
        rotation.advance();
        assert_eq!((rotation.failures, rotation.delay()), (0, Duration::ZERO));
    }
}
