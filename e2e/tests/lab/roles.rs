//! The controller and an agent in one process.

use anyhow::Result;
use ovnkube_e2e::lab::OVNKUBE;

use crate::cni_runtime::idle_bare_lab;
use crate::pods::assert_full_mesh;

#[test]
fn one_process_can_be_master_and_node_central_only() -> Result<()> {
    let lab = idle_bare_lab()?;
    lab.host("cp").daemon(OVNKUBE).stop()?;
    lab.host("n1")
        .daemon(OVNKUBE)
        .restart_with(&["--init-master=n1"])?;
    lab.host("n1").wait_for_agent()?;

    let ns = lab.namespace("both-roles")?;
    assert_full_mesh(&ns.run([ns.pod("a", "n1"), ns.pod("b", "n2")])?)
}
