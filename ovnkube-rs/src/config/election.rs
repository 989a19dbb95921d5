//! Reads the three timers of the leader election. A timer that is not given is derived from those
//! that are.

use super::sources::Sources;
use super::{ConfigError, Election, parse, table};

pub(super) fn read(sources: &Sources) -> Result<Election, ConfigError> {
    let given = |setting| sources.optional(setting, parse::duration);
    let given_or_default = |setting| sources.get(setting, parse::duration);
    let (lease, retry) = (given(table::LEASE_DURATION)?, given(table::RETRY_PERIOD)?);
    let renew_deadline = match (given(table::RENEW_DEADLINE)?, lease, retry) {
        (Some(renew), ..) => renew,
        (None, Some(lease), Some(retry)) => (lease * 2 / 3).max((lease + retry) / 2),
        (None, Some(lease), None) => lease * 2 / 3,
        (None, None, retry) => {
            given_or_default(table::RENEW_DEADLINE)?.max(retry.unwrap_or_default() * 4)
        }
    };
    let least_lease = given_or_default(table::LEASE_DURATION)?;
    let election = Election {
        lease_duration: lease.unwrap_or(least_lease.max(renew_deadline * 3 / 2)),
        renew_deadline,
        retry_period: retry.unwrap_or(renew_deadline / 5),
    };
    for (shorter, longer) in [
        (table::RENEW_DEADLINE, table::LEASE_DURATION),
        (table::RETRY_PERIOD, table::RENEW_DEADLINE),
        (table::RETRY_PERIOD, table::LEASE_DURATION),
    ] {
        if let (Some(short), Some(long)) = (given(shorter)?, given(longer)?)
            && short >= long
        {
            let longer = sources.name(longer);
            let problem = format!("{short:?} must be less than the {long:?} of {longer}");
            return Err(sources.error(shorter, problem));
        }
    }
    Ok(election)
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn timers_that_are_not_given_follow_those_that_are() {
        for (given, expected) in [
            ("", "15s 10s 2s"),
            ("lease-duration=300", "300s 200s 40s"),
            ("lease-duration=3", "3s 2s 400ms"),
            ("renew-deadline=100", "150s 100s 20s"),
            ("renew-deadline=5", "15s 5s 1s"),
            ("retry-period=26", "156s 104s 26s"),
            ("retry-period=1", "15s 10s 1s"),
            ("lease-duration=120 retry-period=100", "120s 110s 100s"),
            (
                "lease-duration=137 renew-deadline=107 retry-period=26",
                "137s 107s 26s",
            ),
        ] {
            let flags = given.split_whitespace();
            let flags = Vec::from_iter(flags.map(|flag| format!("--ha-election-{flag}")));
            let it = Config::for_test(&flags.join(" ")).election;
            let (lease, renew, retry) = (it.lease_duration, it.renew_deadline, it.retry_period);
            assert_eq!(format!("{lease:?} {renew:?} {retry:?}"), expected);
        }
    }
}
