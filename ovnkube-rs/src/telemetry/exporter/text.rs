//! Reads what the daemons' control commands print. Whatever is not understood is left out.

use super::{Labels, Samples};

/// The number that is the first word of `text`.
pub(super) fn number(text: &str) -> Option<f64> {
    text.split_whitespace().next()?.parse().ok()
}

/// The rest of the first line of the form `KEY: VALUE`.
pub(super) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let value = |line: &'a str| line.trim_start().strip_prefix(key)?.strip_prefix(':');
    text.lines().find_map(value).map(str::trim)
}

/// The value of the first word of the form `KEY:VALUE`.
pub(super) fn word<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    (text.split_whitespace()).find_map(|word| word.strip_prefix(key)?.strip_prefix(':'))
}

/// From `version`: the last word of a line.
pub(super) fn version(text: &str, line: usize) -> &str {
    let line = text.lines().nth(line).unwrap_or_default();
    line.split_whitespace().last().unwrap_or_default()
}

/// `coverage/show`. Each of `counters` is a counter's name, or `METRIC=COUNTER+COUNTER...`.
/// A counter that was never hit is not printed, and is 0.
pub(super) fn coverage(
    samples: &Samples,
    prefix: &str,
    labels: &Labels,
    counters: &str,
    text: &str,
) {
    let total = |counter: &str| {
        let mut lines = text.lines();
        let line = lines.find(|line| line.split_whitespace().next() == Some(counter))?;
        number(line.split_once("total:")?.1)
    };
    for entry in counters.split_whitespace() {
        let (name, parts) = entry.split_once('=').unwrap_or((entry, entry));
        let sum = parts
            .split('+')
            .filter_map(total)
            .fold(0.0, |sum, it| sum + it);
        samples.add(&format!("{prefix}_{name}"), labels, sum);
    }
}

/// `stopwatch/show`. The times are in milliseconds.
pub(super) fn stopwatches(samples: &Samples, prefix: &str, text: &str) {
    let blocks = text.split("Statistics for '");
    for (name, block) in blocks.filter_map(|block| block.split_once('\'')) {
        for (key, suffix) in [
            ("Total samples", "total_samples"),
            ("Maximum", "maximum"),
            ("Minimum", "minimum"),
            ("95th percentile", "95th_percentile"),
            ("Short term average", "short_term_avg"),
            ("Long term average", "long_term_avg"),
        ] {
            let metric = format!("{prefix}_{}_{suffix}", name.replace('-', "_"));
            samples.add_text(&metric, &[], field(block, key));
        }
    }
}

/// `dpctl/show`, which has a line such as `system@ovs-system:` above each datapath.
pub(super) fn datapaths(samples: &Samples, text: &str) {
    let mut blocks: Vec<(&str, &str, String)> = Vec::new();
    for line in text.lines() {
        let heading = (line.strip_suffix(':')).filter(|_| !line.starts_with([' ', '\t']));
        match (heading.and_then(|it| it.split_once('@')), blocks.last_mut()) {
            (Some((kind, name)), _) => blocks.push((kind, name, String::new())),
            (None, Some((.., block))) => block.extend([line, "\n"]),
            (None, None) => {}
        }
    }
    samples.add("ovs_vswitchd_dp_total", &[], blocks.len() as f64);
    for (kind, name, block) in &blocks {
        let labels = [("datapath", *name)];
        samples.add("ovs_vswitchd_dp", &[labels[0], ("type", kind)], 1.0);
        let value = |line, key| number(word(field(block, line)?, key)?);
        let (hit, missed) = (value("lookups", "hit"), value("lookups", "missed"));
        let ports = block
            .lines()
            .filter(|it| it.trim_start().starts_with("port "));
        for (suffix, value) in [
            ("flows_lookup_hit", hit),
            ("flows_lookup_missed", missed),
            ("flows_lookup_lost", value("lookups", "lost")),
            (
                "packets_total",
                hit.zip(missed).map(|(hit, missed)| hit + missed),
            ),
            ("flows_total", field(block, "flows").and_then(number)),
            ("masks_hit", value("masks", "hit")),
            ("masks_total", value("masks", "total")),
            ("masks_hit_ratio", value("masks", "hit/pkt")),
            ("if_total", Some(ports.count() as f64)),
        ] {
            if let Some(value) = value {
                samples.add(&format!("ovs_vswitchd_dp_{suffix}"), &labels, value);
            }
        }
    }
}

/// `cluster/status` of a RAFT member.
pub(super) fn cluster(samples: &Samples, database: &str, text: &str) {
    // An id reads `9128 (91284a09-...)`.
    let id = |key| {
        let full = field(text, key).and_then(|it| it.split_once('(')?.1.strip_suffix(')'));
        full.unwrap_or_default()
    };
    let labels = [
        ("db_name", database),
        ("cluster_id", id("Cluster ID")),
        ("server_id", id("Server ID")),
    ];
    let name = |suffix: &str| format!("ovn_db_cluster_{suffix}");
    samples.add(&name("id"), &labels[..2], 1.0);
    samples.add(&name("server_id"), &labels, 1.0);
    for (label, key) in [
        ("server_status", "Status"),
        ("server_role", "Role"),
        ("server_vote", "Vote"),
    ] {
        let own = [(label, field(text, key).unwrap_or_default())];
        samples.add(&name(label), &[&labels[..], &own].concat(), 1.0);
    }
    let log = field(text, "Log").and_then(|it| it.trim_matches(['[', ']']).split_once(','));
    for (suffix, value) in [
        ("term", field(text, "Term")),
        ("election_timer", field(text, "Election timer")),
        ("log_index_start", log.map(|it| it.0)),
        ("log_index_next", log.map(|it| it.1)),
        (
            "log_not_committed",
            field(text, "Entries not yet committed"),
        ),
        ("log_not_applied", field(text, "Entries not yet applied")),
    ] {
        samples.add_text(&name(suffix), &labels, value);
    }
    // A connection that is down is in parentheses.
    let connections = field(text, "Connections").unwrap_or_default();
    for (suffix, start) in [
        ("inbound_connections_total", "<-"),
        ("outbound_connections_total", "->"),
        ("inbound_connections_error_total", "(<-"),
        ("outbound_connections_error_total", "(->"),
    ] {
        let count = connections.split(' ').filter(|it| it.starts_with(start));
        samples.add(&name(suffix), &labels, count.count() as f64);
    }
}

#[cfg(test)]
mod tests {
    use prometheus::TextEncoder;
    use proptest::prelude::*;

    use super::*;

    const KERNEL_DATAPATH: &str = "system@ovs-system:\n  lookups: hit:70 missed:5 lost:1\n  \
        flows: 12\n  masks: hit:300 total:4 hit/pkt:4.00\n  cache: hit:9 hit-rate:12.00%\n  \
        caches:\n    masks-cache: size:256\n  port 0: ovs-system (internal)\n  port 1: eth0\n";
    const FOLLOWER: &str = "c1bf\nName: OVN_Northbound\nCluster ID: 9128 (9128-c)\n\
        Server ID: c1bf (c1bf-s)\nStatus: cluster member\nRole: follower\nTerm: 7\nVote: 46ac\n\
        Log: [2, 22]\nEntries not yet applied: 3\nConnections: ->0000 (->56d7) <-46ac <-56d7\n";

    fn read_as_every_command(text: &str) -> String {
        let samples = Samples::default();
        datapaths(&samples, text);
        cluster(&samples, "nb", text);
        stopwatches(&samples, "d", text);
        coverage(&samples, "d", &[], "txn never both=txn+txn_error", text);
        (TextEncoder::new().encode_to_string(&samples.0.gather())).unwrap()
    }

    #[test]
    fn it_reads_what_a_lab_on_the_userspace_datapath_does_not_print() {
        let counters = "txn_error 0.0/sec total: 2\ntxn 0.0/sec total: 5\n";
        let found = read_as_every_command(&[KERNEL_DATAPATH, FOLLOWER, counters].concat());
        let member = r#"cluster_id="9128-c",db_name="nb",server_id="c1bf-s""#;
        for line in [
            r#"ovs_vswitchd_dp{datapath="ovs-system",type="system"} 1"#,
            r#"ovs_vswitchd_dp_packets_total{datapath="ovs-system"} 75"#,
            r#"ovs_vswitchd_dp_masks_hit{datapath="ovs-system"} 300"#,
            r#"ovs_vswitchd_dp_masks_hit_ratio{datapath="ovs-system"} 4"#,
            r#"ovs_vswitchd_dp_if_total{datapath="ovs-system"} 2"#,
            &format!(r#"ovn_db_cluster_server_role{{{member},server_role="follower"}} 1"#),
            &format!("ovn_db_cluster_log_index_next{{{member}}} 22"),
            &format!("ovn_db_cluster_inbound_connections_total{{{member}}} 2"),
            &format!("ovn_db_cluster_outbound_connections_error_total{{{member}}} 1"),
            "d_txn 5",
            "d_never 0",
            "d_both 7",
        ] {
            assert!(found.lines().any(|it| it == line), "{line}\n{found}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(19),
            failure_persistence: None,
            ..ProptestConfig::with_cases(64)
        })]

        #[test]
        fn damaged_output_gives_only_valid_lines(
            at in 0..KERNEL_DATAPATH.len() + FOLLOWER.len(),
            junk in "(Statistics for '|Maximum: 1|[@:()'\"\n é{]){0,12}",
        ) {
            let mut text = [KERNEL_DATAPATH, FOLLOWER].concat();
            text.insert_str(at, &junk);
            for line in read_as_every_command(&text).lines().filter(|it| !it.starts_with('#')) {
                let (series, value) = line.rsplit_once(' ').unwrap();
                let name = series.split('{').next().unwrap();
                prop_assert!(name.chars().all(|it| it.is_ascii_alphanumeric() || "_:".contains(it)));
                prop_assert!(value.parse::<f64>().is_ok());
            }
        }
    }
}
