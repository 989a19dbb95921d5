//! Checks that the dashboard, the alerts and docs/metrics.md name the metrics that exist.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

use super::*;
use crate::config::Config;

fn existing() -> BTreeSet<String> {
    let (config, health) = (Config::for_test(""), Health::default());
    let mut registrar = Registrar::new(prometheus::Registry::new());
    ControllerMetrics::new(&config, &mut registrar, &health).unwrap();
    NodeMetrics::new(&config, &mut registrar, &health).unwrap();
    registrar.names().into_iter().collect()
}

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

fn named_in(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter(|word| word.starts_with("ovnkube_") && !word.ends_with('_'));
    let family = |name: &str| {
        name.replace("_bucket", "")
            .replace("seconds_count", "seconds")
    };
    names.map(family).collect()
}

#[test]
fn the_dashboard_and_the_alerts_name_only_metrics_that_exist() {
    for file in ["dashboard.json", "alerts.yaml"] {
        let document: Value =
            serde_saphyr::from_str(&read(&format!("deploy/monitoring/{file}"))).unwrap();
        let named = named_in(&document.to_string());
        assert!(named.len() > 5, "{file}: {named:?}");
        assert_eq!(&named - &existing(), BTreeSet::new(), "{file}");
    }
}

#[test]
fn the_manual_lists_every_metric_and_no_other() {
    assert_eq!(named_in(&read("docs/metrics.md")), existing());
}

#[test]
fn each_alert_links_to_its_own_section_of_the_manual() {
    let rules: Value = serde_saphyr::from_str(&read("deploy/monitoring/alerts.yaml")).unwrap();
    let mut alerts = BTreeSet::new();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let name = rule["alert"].as_str().unwrap();
        let link = format!("docs/alerts.md#{}", name.to_lowercase());
        assert_eq!(rule["annotations"]["runbook"], link);
        alerts.insert(name);
    }
    let manual = read("docs/alerts.md");
    let sections = manual.lines().filter_map(|line| line.strip_prefix("## "));
    assert_eq!(BTreeSet::from_iter(sections), alerts);
}
