//! What agents ask of the API server, which has one of them for every node.

use anyhow::Result;
use ovnkube_e2e::lab::OVNKUBE;
use ovnkube_e2e::{Kind, eventually_eq};

use crate::cni_runtime::{BarePod, idle_bare_lab};

#[test]
fn an_agent_hears_only_of_its_own_nodes_pods_central_only() -> Result<()> {
    const CHANGES: u8 = 20;
    let lab = idle_bare_lab()?;
    let (api, namespace) = (lab.api()?, lab.namespace("watches")?);
    for node in ["n1", "n2"] {
        BarePod::create(&lab, &namespace, node, node)?.add()?;
    }
    // That leaves the two agents to watch pods, and the API server itself.
    for daemon in [OVNKUBE, "kube-controller-manager"] {
        lab.host("cp").daemon(daemon).stop()?;
    }
    let watches = [("resource", "pods"), ("verb", "WATCH")];
    eventually_eq("the watches on pods", 3.0, || {
        api.metric("apiserver_longrunning_requests", &watches)
    })?;

    let sent = || api.metric("apiserver_watch_events_total", &[("resource", "pods")]);
    let before = sent()?;
    for change in 0..CHANGES {
        api.annotate(
            Kind::POD,
            &namespace.key("n1"),
            "change",
            Some(&change.to_string()),
        )?;
    }
    // The server counts bookmarks too, of which each watch gets one a minute.
    let copies = || Ok(((sent()? - before) / f64::from(CHANGES)).round());
    eventually_eq("a copy for n1 and one for the server", 2.0, copies)
}
