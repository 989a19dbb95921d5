//! The two bandwidth annotations, from kubelet to real packets.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use ovnkube_e2e::lab::{Lab, PORT, Pod, Protocol};
use ovnkube_e2e::objects::With;
use serde_json::json;

/// This many bytes take four seconds at the limit of 1 Mbit/s.
const BYTES: usize = 500_000;

fn transfer(from: &Pod, to: &Pod) -> Result<Duration> {
    from.netns.reach(Protocol::Tcp, (to.ips[0], PORT))?;
    let listener = to.netns.enter(|| Ok(TcpListener::bind((to.ips[0], 0))?))?;
    let address = listener.local_addr()?;
    let mut sending = from.netns.enter(|| Ok(TcpStream::connect(address)?))?;
    let (mut receiving, _) = listener.accept()?;
    receiving.set_read_timeout(Some(Duration::from_secs(120)))?;
    let started = Instant::now();
    let sender = thread::spawn(move || sending.write_all(&vec![0; BYTES]));
    assert_eq!(io::copy(&mut receiving, &mut io::sink())?, BYTES as u64);
    sender
        .join()
        .map_err(|_| anyhow!("the sender panicked"))??;
    Ok(started.elapsed())
}

/// A busy machine can only slow a transfer down, so the lower bound is safe.
#[test]
fn each_annotation_limits_its_direction() -> Result<()> {
    let lab = Lab::shared()?;
    let namespace = lab.namespace("bandwidth")?;
    let limited = |direction: &str| {
        let annotations = json!({format!("kubernetes.io/{direction}-bandwidth"): "1M"});
        (namespace.pod(direction, "n1")).with(json!({"metadata": {"annotations": annotations}}))
    };
    let plain = namespace.pod("plain", "n1");
    let [ingress, egress, plain] = namespace.run([limited("ingress"), limited("egress"), plain])?;
    for (from, to) in [(&plain, &ingress), (&egress, &plain)] {
        let took = transfer(from, to)?;
        assert!(
            took > Duration::from_secs(3),
            "{} to {} took {took:?}",
            from.name,
            to.name
        );
    }
    // Nothing limits what the other pod sends.
    assert!(!ingress.netns.sh("tc qdisc show dev eth0")?.contains("tbf"));
    assert!(
        egress
            .netns
            .sh("tc qdisc show dev eth0")?
            .contains("rate 1Mbit")
    );
    Ok(())
}
