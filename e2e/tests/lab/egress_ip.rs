//! EgressIP through the gateway router, with real packets.
//!
//! `n2` is in shared mode and `n3` in local mode, and they take turns to hold the addresses. All the
//! while a selected pod on each node sends to the outside, where every packet's source is checked.
//! It needs OVN 24.09 or later, without which replies and packets to nodes are not all exempt.

mod host;
mod ownership;
mod scene;
mod traffic;

use anyhow::{Context, Result};
use ovnkube_e2e::lab::{Lab, Options};

use self::scene::Scene;
pub use self::scene::{Chatter, OUTSIDE};

/// How many seconds the agents give their peers, and then the API server.
const AGENT_TIMEOUT: u64 = 4;
const HEALTH_PORT: u16 = 9107;

type Stage = fn(&Scene) -> Result<()>;

/// Each starts with the addresses on `n2`, and `n3` not assignable, unless it says otherwise.
const STAGES: [(&str, Stage); 12] = [
    ("shared mode", |it| traffic::leaves_through(it, "n2")),
    ("the host", host::only_answers_for_the_addresses),
    ("new pods", traffic::new_pods_never_use_another_address),
    ("no address", traffic::is_dropped_without_an_address),
    ("several addresses", traffic::uses_each_address),
    ("a rival", ownership::a_rival_claim_is_answered),
    ("restarts", ownership::restarts_move_nothing),
    ("a dead link", host::a_dead_link_moves_its_address),
    ("a cut", ownership::a_node_that_is_cut_off_lets_go),
    ("local mode", |it| traffic::leaves_through(it, "n3")),
    ("stale state", ownership::a_stale_node_stays_silent),
    ("the end", host::gives_up_when_it_must),
];

#[test]
fn selected_pods_leave_only_with_their_addresses_which_one_node_holds() -> Result<()> {
    let timeout = "--egressip-reachability-total-timeout";
    let lab = Lab::start(Options {
        nodes: 3,
        kubelets: false,
        second_nic: true,
        flags: vec![
            "--enable-egress-ip".into(),
            format!("--egressip-node-healthcheck-port={HEALTH_PORT}"),
            format!("{timeout}={AGENT_TIMEOUT}"),
            format!("cp:{timeout}=6"),
            "n3:--gateway-mode=local".into(),
        ],
        ..Options::default()
    })?;
    let run = || {
        let scene = Scene::set_up(&lab)?;
        STAGES.into_iter().try_for_each(|(name, stage)| {
            let outcome = stage(&scene).and_then(|()| scene.checked_capture());
            outcome.map(drop).context(name)
        })
    };
    run().inspect_err(|_| lab.show_logs())
}
