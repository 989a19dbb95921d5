//! `make demo`, which is the first thing that a newcomer runs.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use ovnkube_e2e::Run;

#[test]
fn the_demo_crosses_nodes_and_cleans_up() -> Result<()> {
    let output = Command::new(env!("CARGO_BIN_EXE_lab")).arg("demo").run()?;
    for shown in [
        "on n1 saw 10.",
        "on n2 saw 10.",
        "on n2 saw fd00:",
        "http://172.30.",
        " x web-",
        ".svc.cluster.local  web-",
        "Z DROPPED    demo-",
        "/frontend-only, and no ingress rule matches",
        "DENIED: isolated by",
        "matches the port, but not the source",
        "red   has the pod 10.200.0.3,",
        "blue  has the pod 10.200.0.3,",
        " blue answers",
    ] {
        assert!(output.contains(shown), "no {shown:?} in:\n{output}");
    }
    let dir = output
        .split(' ')
        .find(|word| word.contains("/ovnkube-demo-"));
    assert!(!Path::new(dir.context("it names no folder")?).exists());
    Ok(())
}
